"""A signal strength and its limit, from a workspace, through pyhf."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.columns import Floats
from coffea_abcdnn.errors import InputError
from coffea_abcdnn.fit.export import WORKSPACE
from coffea_abcdnn.fit.model import PLACEHOLDER

__all__ = ["Measurement", "measure", "signal_strength"]

_MOST_POINTS = 20


@dataclass(frozen=True)
class Measurement:
    """The fitted signal strength, and its upper limits at 95% CL (asymptotic CLs).

    `expected_limits` are at −2σ, −1σ, the median, +1σ and +2σ.
    """

    mu: float
    error: float
    limit: float
    expected_limits: tuple[float, ...]
    signals: tuple[str, ...]
    asimov: bool

    def __str__(self) -> str:
        lowest, low, median, high, highest = (f"{limit:.3g}" for limit in self.expected_limits)
        signals = ", ".join(self.signals)
        if self.signals == (PLACEHOLDER,):
            signals += " (no signal sample was given: a 1σ excess with the background's shape)"
        digits = max(0, 1 - math.floor(math.log10(self.error)))
        return (
            f"Signal: {signals}\n"
            f"Data: {'Asimov, background only (blind)' if self.asimov else 'observed'}\n"
            f"Signal strength: {self.mu:z.{digits}f} ± {self.error:.{digits}f}\n"
            + ("" if self.asimov else f"Observed limit at 95% CL: {self.limit:.3g}\n")
            + f"Expected limit at 95% CL: {median} (68%: {low} to {high}; 95%: {lowest} to {highest})"
        )


def measure(location: str | os.PathLike[str]) -> Measurement:
    """Fit a workspace, given as its file, its folder or the folder of a run."""
    import pyhf

    places = (Path(location, "fit", WORKSPACE), Path(location, WORKSPACE))
    path = next((place for place in places if place.is_file()), Path(location))
    if path.is_dir():
        raise InputError(f"{location} holds no {WORKSPACE}. Give the output folder of a run.")
    try:
        likelihood = _Likelihood(json.loads(storage.read_bytes(path)))
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, pyhf.exceptions.InvalidSpecification) as error:
        raise InputError(f"{path} is not a pyhf workspace: {str(error).strip().splitlines()[0]}") from error
    with _minuit():
        mu, error = likelihood.fit()
        limit, expected = likelihood.limits(mu, error)
    return Measurement(mu, error, limit, expected, likelihood.signals, likelihood.asimov)


def signal_strength(workspace: Mapping[str, Any]) -> tuple[float, float]:
    """The best fit, which may be negative, and its error."""
    likelihood = _Likelihood(workspace)
    with _minuit():
        return likelihood.fit()


@contextmanager
def _minuit() -> Iterator[None]:
    import pyhf

    before = pyhf.get_backend()
    pyhf.set_backend("numpy", pyhf.optimize.minuit_optimizer(tolerance=0.01))
    try:
        with np.errstate(invalid="ignore", divide="ignore"):  # Minuit steps back from a negative rate by itself
            yield
    except pyhf.exceptions.FailedMinimization as error:
        raise InputError("The fit did not converge. Nearly empty bins are the usual cause: use fewer.") from error
    finally:
        pyhf.set_backend(*before)


class _Likelihood:
    def __init__(self, specification: Mapping[str, Any]) -> None:
        import pyhf

        workspace = pyhf.Workspace(specification)
        self._pyhf, self._model = pyhf, workspace.model()
        self._data, self._config = workspace.data(self._model), self._model.config
        samples = (sample for channel in specification["channels"] for sample in channel["samples"])
        scaled = (s["name"] for s in samples if any(each["name"] == self._config.poi_name for each in s["modifiers"]))
        self.signals = tuple(dict.fromkeys(scaled))
        background, both = (self._model.expected_actualdata(self._start(mu)) for mu in (0, 1))
        self.asimov = bool(np.allclose(self._data[: len(background)], background, rtol=1e-9))
        signal = both - background
        self._lowest = -0.9 * float(np.min(background[signal > 0] / signal[signal > 0]))
        self._counting_error = float(np.sum(signal**2 / (background + 1))) ** -0.5

    def _start(self, mu: float) -> list[float]:
        start: list[float] = self._config.suggested_init()
        start[self._config.poi_index] = mu
        return start

    def fit(self) -> tuple[float, float]:
        at, bounds = self._config.poi_index, self._config.suggested_bounds()
        bounds[at] = (self._lowest, bounds[at][1])
        start = self._start(min(self._counting_error, bounds[at][1] / 2))
        mu, error = self._pyhf.infer.mle.fit(self._data, self._model, start, bounds, return_uncertainties=True)[at]
        return float(mu), float(error)

    def limits(self, mu: float, error: float) -> tuple[float, tuple[float, ...]]:
        """Interpolated in √(−ln CLs), which is nearly linear in μ: a root finder would need five times the fits."""
        level, scan = math.sqrt(-math.log(0.05)), {0.0: np.zeros(6)}

        def crossings() -> list[float]:
            points = sorted(scan)
            curves = np.maximum.accumulate([scan[point] for point in points]).T
            return [float(np.interp(level, curve, points)) for curve in curves]

        while scan[last := max(scan)].min() < level:
            if len(scan) > _MOST_POINTS:
                raise InputError("These data set no limit on the signal: its templates may be too uncertain.")
            point = 1.5 * last or 0.8 * error
            scan[point] = self._exclusion(point, mu + 5 * error)
        for _ in range(2):  # the observed curve bends at the best fit
            point = crossings()[0]
            scan[point] = self._exclusion(point, mu + 5 * error)
        limit, *band = crossings()
        return limit, tuple(band)

    def _exclusion(self, mu: float, reach: float) -> Floats:
        """√(−ln CLs): observed, then the expected band."""
        bounds = self._config.suggested_bounds()
        bounds[self._config.poi_index] = (0.0, 2 * max(mu, reach))
        observed, expected = self._pyhf.infer.hypotest(
            mu, self._data, self._model, self._start(mu), bounds, return_expected_set=True
        )
        return np.asarray(np.sqrt(-np.log(np.clip([observed, *expected], 1e-300, 1))), np.float64)
