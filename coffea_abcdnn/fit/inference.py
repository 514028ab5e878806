"""A signal strength and its limit, from a workspace, through pyhf."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text

from coffea_abcdnn import storage
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.fit.export import WORKSPACE
from coffea_abcdnn.fit.model import PLACEHOLDER

__all__ = ["Measurement", "measure"]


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

    def __rich__(self) -> Text:
        return Text(str(self))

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

    from coffea_abcdnn.fit.likelihood import Likelihood

    places = (Path(location, "fit", WORKSPACE), Path(location, WORKSPACE))
    path = next((place for place in places if place.is_file()), Path(location))
    if path.is_dir():
        raise InputError(f"{location} holds no {WORKSPACE}. Give the output folder of a run.")
    try:
        likelihood = Likelihood(json.loads(storage.read_bytes(path)))
    except (json.JSONDecodeError, UnicodeDecodeError, AttributeError, pyhf.exceptions.InvalidSpecification) as cause:
        raise InputError(f"{path} is not a pyhf workspace: {str(cause).strip().splitlines()[0]}") from cause
    mu, error = likelihood.fit()
    return Measurement(mu, error, *likelihood.limits(mu, error), likelihood.signals, likelihood.asimov)
