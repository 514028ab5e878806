"""From a covariance between bins to a few nuisance parameters."""

import numpy as np

from coffea_abcdnn.core.columns import Floats

__all__ = ["at_fixed_total", "eigen_variations", "unseen_event_variances"]

MAX_VARIATIONS = 6
_ITERATIONS = 25
_LEAST_UNIQUE = 0.01  # of a bin's variance: keeps the whitening finite for a covariance of low rank
_NEGLIGIBLE = 0.25  # a variation's squared length, in units of the bins' independent errors


def at_fixed_total(covariance: Floats, values: Floats) -> Floats:
    """The covariance that is left once the contents v are rescaled to their nominal sum: P C Pᵀ, P = 1 − v 1ᵀ / Σv."""
    projection = np.eye(len(values)) - (values / values.sum())[:, None]
    return np.asarray(projection @ covariance @ projection.T, np.float64)


def unseen_event_variances(sums: Floats, squares: Floats) -> Floats:
    """The square of one more event's weight in each bin, so that a bin with few source events or none has an error.

    Args:
        sums: Σw in each bin.
        squares: Σw².

    Returns:
        The squared typical weight Σw²/Σw: the bin's own, or that of all bins if it is larger.
    """
    own = np.divide(squares, np.maximum(abs(sums), np.sqrt(squares)), out=np.zeros(len(sums)), where=squares > 0)
    return np.asarray(np.maximum(own, squares.sum() / sums.sum()) ** 2, np.float64)


def eigen_variations(covariance: Floats) -> tuple[Floats, Floats]:
    """Shifts S, as (variations, bins), and variances D, with SᵀS + diag(D) close to the covariance.

    Every bin keeps its variance exactly, and shifts sum to zero if the covariance is at fixed total.
    This is factor analysis. Plain eigenvectors would invent correlations between independent bins.
    """
    variances = np.diag(covariance).clip(min=0)
    live = variances > 1e-24 * variances.max()
    scale = np.sqrt(variances[live])
    correlation = covariance[np.ix_(live, live)] / np.outer(scale, scale)
    unique = np.ones(len(scale))
    for _ in range(_ITERATIONS):
        root = np.sqrt(unique)
        strengths, directions = np.linalg.eigh(correlation / np.outer(root, root))
        kept = np.flatnonzero(strengths > 1 + _NEGLIGIBLE)[::-1][:MAX_VARIATIONS]
        loadings = (directions[:, kept] * np.sqrt(strengths[kept] - 1)).T * root
        unique = (1 - np.square(loadings).sum(axis=0)).clip(min=_LEAST_UNIQUE)
    shifts = np.zeros((len(loadings), len(variances)))
    shifts[:, live] = loadings * scale
    # An eigenvector's sign is arbitrary: let "up" harden the spectrum, on every machine.
    shifts *= np.where(shifts @ np.arange(len(variances)) < 0, -1, 1)[:, None]
    return shifts, (variances - np.square(shifts).sum(axis=0)).clip(min=0)
