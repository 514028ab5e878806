"""The linear maps around the flow, which give its input zero mean and unit covariance."""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.flow.events import Events

__all__ = ["Moments", "Standardisation", "whitening"]


@dataclass(frozen=True)
class Moments:
    """Each cell's mean and covariance. A cell with no events has the pooled ones.

    Attributes:
        means: (cells, features).
        covariances: (cells, features, features).
        pooled_mean: The average of the means, weighted by the cells' effective events.
        pooled_covariance: The same average of the covariances.
    """

    means: Floats
    covariances: Floats
    pooled_mean: Floats
    pooled_covariance: Floats

    @classmethod
    def of(cls, events: Events, size: int) -> "Moments":
        """The weighted moments of `events`, on a grid of `size` cells.

        The covariance C of a cell with n effective events in d features is shrunk to (n C + 2d C_pooled) / (n + 2d).
        """
        points, weights, cells = events.points, events.weights.astype(np.float64), events.cells
        features = points.shape[1]
        sums, squares = np.bincount(cells, weights, size), np.bincount(cells, weights**2, size)
        means, covariances = np.zeros((size, features)), np.zeros((size, features, features))
        for cell in np.flatnonzero(sums > 0):
            own, share = points[cells == cell].astype(np.float64), weights[cells == cell] / sums[cell]
            means[cell] = share @ own
            covariances[cell] = (own - means[cell]).T * share @ (own - means[cell])
        counts = sums.clip(min=0) ** 2 / squares.clip(min=1e-300)
        mean, pooled = np.average(means, 0, counts), np.average(covariances, 0, counts)
        pooled = _floored(pooled, np.diag(abs(np.diag(pooled)) + 1e-30), 1e-4)
        kept = (counts / (counts + 2 * features))[:, None, None]
        covariances = np.array([_floored(each, pooled, 0.01) for each in kept * covariances + (1 - kept) * pooled])
        return cls(np.where(counts[:, None] > 0, means, mean), covariances, mean, pooled)


@dataclass(frozen=True)
class Standardisation:
    """A source event t of cell c enters the flow as z = (t − m_c) A_c, and its image y leaves as t' = y A⁻¹ + m.

    The matrices also put the features in one member's own order, and are triangular in it, like the flow.

    Attributes:
        mean: m.
        matrix: A.
        cell_means: m_c, as (cells, features).
        cell_matrices: A_c, as (cells, features, features).
    """

    mean: Floats
    matrix: Floats
    cell_means: Floats
    cell_matrices: Floats

    @classmethod
    def of(cls, source: Moments, order: Array, *, by_cell: bool) -> "Standardisation":
        """For a source with these moments, and this `order` of the features.

        With `by_cell`, each cell is standardised by its own moments, so that pooling the cells leaves a single peak.
        Otherwise m_c = m and A_c = A, and an untrained flow leaves every event where it is.
        """
        mean, matrix, cells = source.pooled_mean, whitening(source.pooled_covariance, order), len(source.means)
        if by_cell:
            return cls(mean, matrix, source.means, whitening(source.covariances, order))
        return cls(mean, matrix, np.tile(mean, (cells, 1)), np.tile(matrix, (cells, 1, 1)))

    def forward(self, points: Array, cells: Array) -> Array:
        """z as (features, events), from t as (events, features) and each event's cell."""
        result = np.empty(points.shape, np.float32)
        for cell in np.flatnonzero(np.bincount(cells)):
            rows = np.flatnonzero(cells == cell)
            result[rows] = (points[rows] - self.cell_means[cell]) @ self.cell_matrices[cell]
        return np.ascontiguousarray(result.T)

    def inverse(self, images: Array) -> Floats:
        """t' as (events, features), from y as (features, events)."""
        return np.asarray((np.linalg.inv(self.matrix).T @ images).T + self.mean, np.float64)

    def image_moments(self, target: Moments) -> tuple[Array, Array]:
        """Each target cell's mean and the Cholesky factor of its covariance, in the coordinates y."""
        factors = np.linalg.cholesky(self.matrix.T @ target.covariances @ self.matrix)
        return (target.means - self.mean) @ self.matrix, factors


def whitening(covariance: Floats, order: Array) -> Floats:
    """A = P L⁻ᵀ, where P permutes the features into `order` and L Lᵀ = Pᵀ C P. Then Aᵀ C A = 1."""
    permutation = np.eye(len(order))[:, order]
    return np.asarray(permutation @ np.linalg.inv(np.linalg.cholesky(permutation.T @ covariance @ permutation)).mT)


def _floored(covariance: Floats, reference: Floats, least: float) -> Floats:
    """The covariance, raised to `least` times `reference` in any direction where it is less.

    Negative weights and duplicated features can make it so.
    """
    factor = np.linalg.cholesky(reference)
    inverse = np.linalg.inv(factor)
    variances, axes = np.linalg.eigh(inverse @ covariance @ inverse.T)
    return np.asarray(factor @ (axes * variances.clip(min=least)) @ axes.T @ factor.T, np.float64)
