"""Errors, limits and significances from the profile likelihood, by the asymptotic formulae of arXiv:1007.1727."""

import math
from collections.abc import Callable

from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri

from coffea_abcdnn.fit.likelihood import Data, Fit, Likelihood

__all__ = ["Profile", "error", "expected_significance", "significance", "upper_limits"]

_ALPHA = 0.05
_PRECISION = 1e-3  # relative, of a limit or an error
_DISTINCT = 0.01  # in D, between two minima
_FARTHEST = 1e5  # times the first guess. Beyond it, the data are taken to set no limit


class Profile:
    """The deviance D(μ), minimised over the nuisance parameters.

    An asymmetric shape uncertainty can give D more than one minimum. So each fit starts twice, from the nominal
    parameters and from the nearest fit before it, and keeps the lower.

    Args:
        likelihood: The model.
        data: What is fitted.
        best: The best fit, where it is known.

    Attributes:
        best: The fit with μ free.
        mu: Its μ̂, which may be negative.
    """

    def __init__(self, likelihood: Likelihood, data: Data, best: Fit | None = None) -> None:
        self.likelihood, self.data = likelihood, data
        self.best = best or likelihood.fit(data)
        self.mu = float(self.best.parameters[likelihood.poi])
        self._fits = {self.mu: self.best}

    @classmethod
    def asimov(cls, likelihood: Likelihood, fit: Fit, mu: float) -> "Profile":
        """The profile of the data that a signal is expected to give.

        Args:
            likelihood: The model.
            fit: Gives the nuisance parameters.
            mu: The strength of the signal.

        Returns:
            The profile of that Asimov data set.
        """
        parameters = fit.parameters.copy()
        parameters[likelihood.poi] = mu
        return cls(likelihood, likelihood.expected(parameters), Fit(parameters, 0.0))

    def at(self, mu: float) -> Fit:
        """Fit with the signal strength fixed.

        Args:
            mu: Its value.

        Returns:
            The conditional maximum.
        """
        if mu not in self._fits:
            nearest = self._fits[min(self._fits, key=lambda known: abs(known - mu))]
            fixed, starts = {self.likelihood.poi: mu}, (self.likelihood.nominal, nearest.parameters)
            self._fits[mu] = self.likelihood.fit(self.data, fixed, *starts)
        return self._fits[mu]

    def deeper(self) -> "Profile | None":
        """Check that no fit so far was better than the best one.

        Returns:
            None if so, and otherwise the profile about that lower minimum.
        """
        lowest = min(self._fits.values(), key=lambda fit: fit.deviance)
        if lowest.deviance > self.best.deviance - _DISTINCT:
            return None
        return Profile(self.likelihood, self.data, self.likelihood.fit(self.data, {}, lowest.parameters))

    def sigmas(self, mu: float, reference: float | None = None) -> float:
        """√(D(μ) − D(reference)), which is |μ − μ̂| / σ for a Gaussian likelihood.

        Args:
            mu: The strength to test.
            reference: The strength to compare with, by default μ̂.

        Returns:
            The root, or zero if μ fits better.
        """
        floor = self.best if reference is None else self.at(reference)
        return math.sqrt(max(0.0, self.at(mu).deviance - floor.deviance))


def error(profile: Profile) -> float:
    """Half the length of the interval in which D(μ) − D(μ̂) < 1.

    Unlike the curvature at μ̂, it exists where the signal's bins hold no data.

    Args:
        profile: That of the data.

    Returns:
        The error of μ̂. If one end of the interval is out of range, the distance to the other.
    """
    mu, likelihood = profile.mu, profile.likelihood
    room = mu - likelihood.lower[likelihood.poi]
    up = _crossing(lambda step: profile.sigmas(mu + step) - 1, likelihood.unit)
    down = _crossing(lambda step: profile.sigmas(mu - step) - 1, min(up, likelihood.unit), room)
    return (up + down) / 2 if math.isfinite(up + down) else min(up, down)


def upper_limits(profile: Profile, scale: float) -> tuple[float, tuple[float, ...]]:
    """The μ at which CLs = 0.05, for the test statistic q̃ = D(μ) − D(max(μ̂, 0)), which is zero below μ̂.

    With q_A the statistic of the Asimov data of the background-only fit,

        CLs = Φ(−t) / Φ(√q_A − t),   where t = √q̃ if q̃ ≤ q_A, and (q̃ + q_A) / (2 √q_A) otherwise.

    The limit expected at N standard deviations is where √q_A = Φ⁻¹(1 − 0.05 Φ(N)) + N.

    Args:
        profile: That of the data.
        scale: Roughly the error of μ̂, as a first guess.

    Returns:
        The observed limit, and those expected for N = −2 to 2. One that no μ reaches is infinite.
    """
    scale = scale if math.isfinite(scale) else profile.likelihood.unit
    asimov, best = Profile.asimov(profile.likelihood, profile.at(0.0), 0.0), max(profile.mu, 0.0)

    def expected(band: int) -> float:
        needed = band - ndtri(_ALPHA * ndtr(band))
        return _crossing(lambda mu: asimov.sigmas(mu) - needed, needed * scale)

    def excluded(step: float) -> float:
        seen, reach = profile.sigmas(best + step, best), max(asimov.sigmas(best + step), 1e-6)
        t = seen if seen <= reach else (seen**2 + reach**2) / (2 * reach)
        log_cls = log_ndtr(-t) - log_ndtr(reach - t)
        return math.sqrt(max(0.0, -log_cls)) - math.sqrt(-math.log(_ALPHA))  # nearly linear in μ

    limits = tuple(map(expected, range(-2, 3)))
    return limits[2] if profile.likelihood.asimov else best + _crossing(excluded, 2 * scale), limits


def significance(profile: Profile) -> float:
    """Z = √q₀, where q₀ = D(0) − D(μ̂) for an excess, and zero for a deficit. The local p-value is Φ(−Z).

    Args:
        profile: That of the data.

    Returns:
        Z, in standard deviations.
    """
    return profile.sigmas(0.0) if profile.mu > 0 else 0.0


def expected_significance(profile: Profile) -> float:
    """The median Z for μ = 1: that of Asimov data with this signal, on the background of the background-only fit.

    Args:
        profile: That of the data.

    Returns:
        Z, in standard deviations.
    """
    return significance(Profile.asimov(profile.likelihood, profile.at(0.0), 1.0))


def _crossing(function: Callable[[float], float], guess: float, most: float = math.inf) -> float:
    """Where a function that is negative at zero turns positive; infinite if it does not before `most`."""
    low, high, most = 0.0, min(1.05 * guess, most), min(most, _FARTHEST * guess)
    while function(high) < 0:
        if high >= most:
            return math.inf
        low, high = high, min(2 * high, most)
    return float(brentq(function, low, high, xtol=1e-6 * guess, rtol=_PRECISION))
