"""A hidden count from those around it, with a Gaussian process for ln N (universal kriging).

    ln N = offset + X β + s f,        f ~ N(0, K).

β is free, so only the contrasts that X cannot fit say anything about f. The size s and the choice among several K are
averaged over with their evidence: counts that follow X exactly give a small error, and irregular ones a large one.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats

__all__ = ["MATERN", "LogCounts", "Model", "Posterior", "krige"]

_SIZES = np.geomspace(0.005, 3, 15)
_TYPICAL_SIZE, _SIZE_SPREAD = 0.07, 1.0  # the log-normal prior of s


class LogCounts(NamedTuple):
    """ln N of the observed cells, its error, and d ln N / dN."""

    values: Floats
    errors: Floats
    slopes: Floats

    @classmethod
    def of(cls, sums: Floats, squares: Floats, units: Floats, smooth: Floats) -> "LogCounts":
        """From Σw, Σw², one event's weight, and a smoother estimate of Σw.

        Half an event is added, which removes the logarithm's bias. The errors are taken at the smooth estimate where
        it is within 2σ, or cells that fluctuated upward would count more.
        """
        filled, reach = sums.clip(min=0) + units / 2, 2 * np.sqrt(squares)
        expected = smooth.clip(sums - reach, sums + reach).clip(min=0) + units / 2
        variances = (squares + units**2 / 2 + units * (expected - filled)).clip(min=units**2 / 2)
        return cls(np.log(filled), np.sqrt(variances) / expected, (sums > 0) / filled)


class Model(NamedTuple):
    """The offset, X as (cells, terms), and each K with its prior weight. The observed cells precede the hidden ones."""

    offset: Floats
    basis: Floats
    kernels: Iterable[tuple[Floats, float]]


class Posterior(NamedTuple):
    """A sum of hidden cells.

    Attributes:
        log_yield: Its ln N.
        extrapolation: The error of that, less the part that the counts' own noise gives.
        gradient: d ln N / d(each observed count).
    """

    log_yield: float
    extrapolation: float
    gradient: Floats


MATERN: tuple[Callable[[Floats], Floats], ...] = (
    lambda r: np.exp(-r),
    lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    lambda r: (1 + 5**0.5 * r + 5 / 3 * r**2) * np.exp(-(5**0.5) * r),
    lambda r: np.exp(-(r**2) / 2),
)
"""Matérn's correlations at the distance r, for an f with no, one, two and all derivatives."""


def krige(counts: LogCounts, models: Iterable[Model], targets: Sequence[Array]) -> list[Posterior]:
    """The sum over each of `targets`, which are masks of the hidden cells."""
    fits, weights = zip(*(each for model in models for each in _fits(counts, model)), strict=True)
    priors = np.log(weights)[:, None] - (np.log(_SIZES / _TYPICAL_SIZE) / _SIZE_SPREAD) ** 2 / 2
    scores = priors + [fit.evidence for fit in fits]
    chances = np.exp(scores - scores.max()).ravel()
    chances /= chances.sum()
    evidence_slopes = np.vstack([fit.evidence_slopes for fit in fits])
    posteriors = []
    for target in targets:
        means, errors, slopes = map(np.concatenate, zip(*(fit.predict(target) for fit in fits), strict=True))
        mean = chances @ means
        gradient = chances @ (slopes + (means - mean)[:, None] * evidence_slopes)
        # The mean error and not the RMS, which the prior's far tail would set wherever the counts say little.
        variance = (chances @ errors) ** 2 + chances @ (means - mean) ** 2 - np.square(gradient * counts.errors).sum()
        posteriors.append(Posterior(mean, np.sqrt(max(0, variance)), gradient * counts.slopes))
    return posteriors


class _Fit:
    """One kernel at each of the sizes. Arrays over the sizes have them as their first axis."""

    def __init__(
        self, residuals: Floats, offset: Floats, contrasts: Floats, trend: Floats, kernel: Floats, errors: Floats
    ) -> None:
        seen = len(residuals)
        strengths, directions = np.linalg.eigh(contrasts @ kernel[:seen, :seen] @ contrasts.T)
        self._contrasts, self._trend, self._errors = directions.T @ contrasts, trend, errors
        self._projections, self._plain = self._contrasts @ residuals, offset + trend @ residuals
        # What the trend misses of each hidden cell: its covariance with itself, and with the contrasts.
        missed = kernel[seen:] - trend @ kernel[:seen]
        self._own, self._shared = missed[:, seen:] - missed[:, :seen] @ trend.T, missed[:, :seen] @ self._contrasts.T
        variances = 1 + np.outer(_SIZES**2, strengths.clip(min=0))
        self._gains = _SIZES[:, None] ** 2 / variances
        self.evidence = -(self._projections**2 / variances + np.log(variances)).sum(axis=1) / 2
        self.evidence_slopes = -(self._projections / variances) @ self._contrasts

    def predict(self, target: Array) -> tuple[Floats, Floats, Floats]:
        """ln N, its error, and its derivative by each observed ln N."""
        logs = self._plain[target] + (self._gains * self._projections) @ self._shared[target].T
        means = np.logaddexp.reduce(logs, axis=1)
        shares = np.exp(logs - means[:, None])
        shared, trend = shares @ self._shared[target], shares @ self._trend[target]
        unseen = (shares @ self._own[np.ix_(target, target)] * shares).sum(1) - (shared**2 * self._gains).sum(1)
        errors = np.sqrt(_SIZES**2 * unseen.clip(min=0) + np.square(trend * self._errors).sum(axis=1))
        return means, errors, trend + (shared * self._gains) @ self._contrasts


def _fits(counts: LogCounts, model: Model) -> Iterator[tuple[_Fit, float]]:
    seen = len(counts.values)
    left, values, right = np.linalg.svd(model.basis[:seen] / counts.errors[:, None])
    rank, whitened = int((values > 1e-8 * values[0]).sum()), left.T / counts.errors
    trend = model.basis[seen:] @ (right[:rank].T / values[:rank]) @ whitened[:rank]
    residuals = counts.values - model.offset[:seen]
    for kernel, weight in model.kernels:
        yield _Fit(residuals, model.offset[seen:], whitened[rank:], trend, kernel, counts.errors), weight
