"""A signal strength, its limits and its significance, for each signal hypothesis."""

import math
import os
from dataclasses import dataclass, field

from rich.text import Text

from coffea_abcdnn.fit import asymptotics
from coffea_abcdnn.fit.about import About
from coffea_abcdnn.fit.hypotheses import Hypothesis, hypotheses, hypothesis
from coffea_abcdnn.fit.likelihood import Likelihood
from coffea_abcdnn.fit.model import PLACEHOLDER

__all__ = ["PLACEHOLDER_NOTE", "Measurement", "infer", "limit_text", "limits", "measure"]

PLACEHOLDER_NOTE = "no signal sample was given: a 1σ excess with the background's shape"


def limit_text(limit: float) -> str:
    """Write a limit for a reader.

    Args:
        limit: Its value.

    Returns:
        Three digits, or "none" for an infinite one.
    """
    return f"{limit:#.3g}".rstrip(".") if math.isfinite(limit) else "none"


@dataclass(frozen=True)
class Measurement:
    """What the data say of one signal. `fit.asymptotics` has the formulae.

    Attributes:
        mu: The best signal strength, which may be negative.
        error: Half the length of its 68% profile-likelihood interval.
        limit: Its upper limit at 95% CL, by asymptotic CLs. On Asimov data, the expected one. It is infinite where
            the data exclude no μ, as when the signal's template rests on a few simulated events.
        expected_limits: Those expected without signal, at −2σ, −1σ, the median, +1σ and +2σ.
        signals: The samples that μ scales.
        asimov: Whether the data are not real, as in a blind run, where they are the expected background.
        significance: The local significance of an excess, in standard deviations. Zero for a deficit, and on
            Asimov data.
        expected_significance: Its median for μ = 1.
        about: The signal's parameters and cross-section, and the verdicts of the validation.
    """

    mu: float
    error: float
    limit: float
    expected_limits: tuple[float, ...]
    signals: tuple[str, ...]
    asimov: bool
    significance: float = 0.0
    expected_significance: float = 0.0
    about: About = field(default_factory=About, repr=False, compare=False)

    @property
    def strength_text(self) -> str:
        """μ ± its error, to the error's second digit."""
        digits = max(0, 1 - math.floor(math.log10(self.error))) if 0 < self.error < math.inf else 2
        return f"{self.mu:z.{digits}f} ± {self.error:.{digits}f}"

    @property
    def numbers(self) -> str:
        """The strength, the limits and the significances as lines of text. `str` adds the warnings."""
        lowest, low, median, high, highest = map(limit_text, self.expected_limits)
        observed = [f"Observed limit at 95% CL: {limit_text(self.limit)}", f"Significance: {self.significance:.2f}σ"]
        lines = [
            f"Signal: {', '.join(self.signals)}" + f" ({PLACEHOLDER_NOTE})" * (self.signals == (PLACEHOLDER,)),
            f"Data: {'Asimov, background only (blind)' if self.asimov else 'observed'}",
            f"Signal strength: {self.strength_text}",
            *(() if self.asimov else observed),
            f"Expected limit at 95% CL: {median} (68%: {low} to {high}; 95%: {lowest} to {highest})",
            f"Expected significance at strength 1: {self.expected_significance:.2f}σ",
        ]
        return "\n".join(lines)

    def __rich__(self) -> Text:
        return Text(str(self))

    def __str__(self) -> str:
        return "\n".join([self.numbers, *self.about.remarks, *self.about.warnings])


def measure(location: str | os.PathLike[str], signal: str | None = None) -> Measurement:
    """Fit one signal hypothesis.

    Args:
        location: A pyhf workspace, its folder, or the folder of a run or a combination.
        signal: The name of the hypothesis, where the folder has several.

    Returns:
        Its strength, limits and significance.
    """
    return _measure(hypothesis(location, signal))


def limits(location: str | os.PathLike[str]) -> dict[str, Measurement]:
    """Fit each signal hypothesis on its own. Nothing is written.

    Args:
        location: The folder of a run or a combination, or a pyhf workspace.

    Returns:
        Each one's strength, limits and significance, by its name.
    """
    return {name: _measure(each) for name, each in hypotheses(location).items()}


def infer(likelihood: Likelihood, about: About) -> tuple[Measurement, asymptotics.Profile]:
    """Scan the profile likelihood of the observed data, starting again if that finds a lower minimum.

    Args:
        likelihood: The model and its data.
        about: What the measurement is to carry.

    Returns:
        The measurement, and the profile that it comes from.
    """
    profile = asymptotics.Profile(likelihood, likelihood.observed)
    while True:
        error = asymptotics.error(profile)
        observed, expected = asymptotics.upper_limits(profile, error)
        if (deeper := profile.deeper()) is None:
            break
        profile = deeper
    asimov = likelihood.asimov or about.blind
    limit, seen = (expected[2], 0.0) if asimov else (observed, asymptotics.significance(profile))
    templates = likelihood.templates  # what the prediction absorbs is a sample too, but a negative one
    filled = {templates.samples[row] for row in templates.row_of[templates.nominal > 0]}
    signals = tuple(name for name in likelihood.signals if name in filled)
    reach = asymptotics.expected_significance(profile)
    return Measurement(profile.mu, error, limit, expected, signals, asimov, seen, reach, about), profile


def _measure(chosen: Hypothesis) -> Measurement:
    likelihood, about = chosen.likelihood(), chosen.about
    with chosen.named_errors():
        return infer(likelihood, about)[0]
