"""Linear frames: one shared by all regions, and each region's own."""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.flow.events import Events

__all__ = ["Frames", "Moments"]


@dataclass(frozen=True)
class Moments:
    """Each cell's mean and covariance, and their pooled values. A cell with no events has the pooled ones."""

    means: Floats
    covariances: Floats
    centre: Floats
    within: Floats

    @classmethod
    def of(cls, events: Events, size: int) -> "Moments":
        points, weights, cells = events.points, events.weights.astype(np.float64), events.cells
        features = points.shape[1]
        sums, squares = np.bincount(cells, weights, size), np.bincount(cells, weights**2, size)
        means, covariances = np.zeros((size, features)), np.zeros((size, features, features))
        for cell in np.flatnonzero(sums > 0):
            own, share = points[cells == cell].astype(np.float64), weights[cells == cell] / sums[cell]
            means[cell] = share @ own
            covariances[cell] = (own - means[cell]).T * share @ (own - means[cell])
        counts = sums.clip(min=0) ** 2 / squares.clip(min=1e-300)
        centre, within = np.average(means, 0, counts), np.average(covariances, 0, counts)
        within = _positive(within, np.diag(abs(np.diag(within)) + 1e-30), 1e-4)
        trust = (counts / (counts + 2 * features))[:, None, None]
        covariances = np.array([_positive(each, within, 0.01) for each in trust * covariances + (1 - trust) * within])
        return cls(np.where(counts[:, None] > 0, means, centre), covariances, centre, within)


@dataclass(frozen=True)
class Frames:
    """One member's frames. They are triangular in its own order of the features, like the flow.

    `shared` takes centred points to the flow's coordinates. A source event of cell c enters the flow
    as (point − origins[c]) @ own[c].
    """

    centre: Floats
    shared: Floats
    origins: Floats
    own: Floats

    @classmethod
    def of(cls, source: Moments, order: Array, *, aligned: bool) -> "Frames":
        """`aligned` standardises each source cell apart, so that pooling them leaves a single peak."""
        shared = whitening(source.within, order)
        if aligned:
            return cls(source.centre, shared, source.means, whitening(source.covariances, order))
        cells = len(source.means)
        return cls(source.centre, shared, np.tile(source.centre, (cells, 1)), np.tile(shared, (cells, 1, 1)))

    def enter(self, points: Array, cells: Array) -> Array:
        """(features, events), from (events, features)."""
        result = np.empty(points.shape, np.float32)
        for cell in np.flatnonzero(np.bincount(cells)):
            rows = np.flatnonzero(cells == cell)
            result[rows] = (points[rows] - self.origins[cell]) @ self.own[cell]
        return np.ascontiguousarray(result.T)

    def leave(self, morphed: Array) -> Floats:
        """(events, features), from (features, events)."""
        return np.asarray((np.linalg.inv(self.shared).T @ morphed).T + self.centre, np.float64)

    def seen(self, moments: Moments) -> tuple[Array, Array]:
        """Each cell's mean and Cholesky factor, in the flow's coordinates."""
        factors = np.linalg.cholesky(self.shared.T @ moments.covariances @ self.shared)
        return (moments.means - self.centre) @ self.shared, factors


def whitening(covariance: Floats, order: Array) -> Floats:
    permutation = np.eye(len(order))[:, order]
    return np.asarray(permutation @ np.linalg.inv(np.linalg.cholesky(permutation.T @ covariance @ permutation)).mT)


def _positive(covariance: Floats, reference: Floats, least: float) -> Floats:
    """No narrower than `least` of the reference in any direction: negative weights can make it so."""
    factor = np.linalg.cholesky(reference)
    inverse = np.linalg.inv(factor)
    variances, axes = np.linalg.eigh(inverse @ covariance @ inverse.T)
    return np.asarray(factor @ (axes * variances.clip(min=least)) @ axes.T @ factor.T, np.float64)
