"""pyhf's likelihood, minimised with batched gradients.

pyhf's own `upper_limit` differentiates one parameter at a time and repeats five fits at every
point, which takes minutes for a few channels. The likelihood and the answers are the same.
"""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyhf
from iminuit import Minuit
from scipy.optimize import brentq
from scipy.special import log_ndtr

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError

__all__ = ["Likelihood"]

_BATCH = 32
_MOST_CALLS = 5000
_STEP = 1e-5
_LEVEL = math.log(0.05)
_MOST_DOUBLINGS = 20

# pyhf warns of the clipping that we ask it for.
logging.getLogger("pyhf.pdf").addFilter(lambda record: not record.getMessage().startswith("Clipping expected data"))


class Likelihood:
    """Of a workspace with one signal strength, μ."""

    def __init__(self, specification: Mapping[str, Any]) -> None:
        workspace = pyhf.Workspace(specification)
        # As in Combine, rates stop at zero: a bin without data would reward a negative one.
        self._model, self._batched = (workspace.model(batch_size=size, clip_bin_data=1e-6) for size in (None, _BATCH))
        config = self._model.config
        self._data, self._at = np.array(workspace.data(self._model)), config.poi_index
        samples = (sample for channel in specification["channels"] for sample in channel["samples"])
        scaled = (s["name"] for s in samples if any(each["name"] == config.poi_name for each in s["modifiers"]))
        self.signals = tuple(dict.fromkeys(scaled))
        self._start, self._units = np.array(config.suggested_init()), np.ones(config.npars)
        background, both = (self._model.expected_actualdata(self._with(self._start, mu)) for mu in (0, 1))
        self.asimov = bool(np.allclose(self._data[: len(background)], background, rtol=1e-9))
        signal = both - background
        self._units[self._at] = float(np.sum(signal**2 / (background + 1))) ** -0.5  # μ's error from counting alone
        self._bounds = np.array(config.suggested_bounds(), np.float64)
        self._bounds[self._at] = -0.9 * np.min(background[signal > 0] / signal[signal > 0]), np.inf

    def fit(self) -> tuple[float, float]:
        """The best μ, which may be negative, and its error."""
        best = self._minimum(self._data, None)
        with np.errstate(invalid="ignore", divide="ignore"):
            best.hesse()
        return best.values[self._at], best.errors[self._at]

    def limits(self, mu: float, error: float) -> tuple[float, tuple[float, ...]]:
        """Upper limits at 95% CL around that fit: observed, and expected at −2σ to +2σ.

        They use CLs with the asymptotic formulae for q̃ (arXiv:1007.1727).
        """
        null = np.array(self._minimum(self._data, 0.0).values)
        asimov = self._model.expected_data(null)
        floors = self._minimum(self._data, max(mu, 0.0)).fval, self._cost(null, asimov)

        def root_q(point: float, *, expected: bool) -> float:
            if not expected and point <= mu:
                return 0.0
            rise = self._minimum(asimov if expected else self._data, point).fval - floors[expected]
            return math.sqrt(max(rise, 1e-12))

        def log_cls(point: float, sigmas: int | None) -> float:
            reach = root_q(point, expected=True)
            if sigmas is not None:
                return float(log_ndtr(sigmas - reach) - log_ndtr(sigmas))
            seen = root_q(point, expected=False)
            seen = seen if seen <= reach else (seen**2 + reach**2) / (2 * reach)
            return float(log_ndtr(-seen) - log_ndtr(reach - seen))

        def limit(sigmas: int | None) -> float:
            known = {0.0: 0.0}

            def margin(point: float) -> float:  # nearly linear in μ
                if point not in known:
                    known[point] = log_cls(point, sigmas)
                return math.sqrt(max(0.0, -known[point])) - math.sqrt(-_LEVEL)

            high = 2.5 * error + (max(mu, 0.0) if sigmas is None else 0.6 * sigmas * error)
            for _ in range(_MOST_DOUBLINGS):
                if margin(high) > 0:
                    return float(brentq(margin, 0.0, high, xtol=0.005 * error))
                high *= 2
            raise InputError("These data set no limit on the signal: its templates may be too uncertain.")

        expected = tuple(map(limit, range(-2, 3)))
        return expected[2] if self.asimov else limit(None), expected

    def _with(self, parameters: Floats, mu: float) -> Floats:
        return np.where(np.arange(len(parameters)) == self._at, mu, parameters)

    def _cost(self, parameters: Floats, data: Floats) -> float:
        return float(-2 * self._model.logpdf(parameters, data)[0])

    def _gradient(self, parameters: Floats, data: Floats) -> Floats:
        steps = np.diag(_STEP * self._units)
        trials = np.clip(parameters + np.r_[steps, -steps], *self._bounds.T)
        batches = np.resize(trials, (math.ceil(len(trials) / _BATCH), _BATCH, len(parameters)))
        logs = np.concatenate([self._batched.logpdf(batch, data) for batch in batches])
        up, down = logs[: len(trials)].reshape(2, -1)
        slopes: Floats = -2 * (up - down) / np.diag(np.subtract(*np.split(trials, 2)))
        return np.nan_to_num(slopes, posinf=0, neginf=0)

    def _minimum(self, data: Floats, mu: float | None) -> Any:
        start = self._with(self._start, self._units[self._at] if mu is None else mu)
        minuit = Minuit(lambda at: self._cost(at, data), start, grad=lambda at: self._gradient(at, data))
        minuit.limits, minuit.errors = self._bounds, 0.1 * self._units
        minuit.fixed = self._model.config.suggested_fixed()
        minuit.fixed[self._at] = mu is not None
        minuit.tol = 0.001 if mu is None else 0.1
        for strategy in (0, 1, 2):  # ever more careful, and slower
            minuit.strategy = strategy
            with np.errstate(invalid="ignore", divide="ignore"):
                if minuit.migrad(_MOST_CALLS, iterate=1).valid:
                    return minuit
        raise InputError("The fit did not converge. Nearly empty bins are the usual cause: use fewer.")
