"""The fixed functions φ(x) of the features, in which `density_ratio` expands each cell's log density.

With each feature's normal score uᵢ, they are the constant 1 and five kinds of function:

    slopes      uᵢ
    bumps       exp(−(uᵢ − cₖ)² / 2s²), in a coarse and a fine row for each feature
    spikes      1 where xᵢ has a value that many events share, such as a default
    products    tᵢ tⱼ for each pair, with t = 2 tanh(u/2)
    waves       cos(ω·u + b), along random directions of the decorrelated scores
"""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats, runs
from coffea_abcdnn.core.scores import NormalScores
from coffea_abcdnn.core.spikes import spikes
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.events import Events

__all__ = ["BATCH", "Basis"]

BATCH = 2048
"""Events whose functions fit a CPU's cache."""

_MOST_SPIKES = 12  # of one feature: the bumps serve the rarer values of an integer
_LEAST_VARIANCE = 0.05  # added before the scores are decorrelated, so that duplicated features do no harm


@dataclass(frozen=True)
class Basis:
    """φ(x).

    Attributes:
        scores: Each feature's map to u.
        bumps: (2, n): the centres c and the widths s.
        spikes: (2, n): each spike's feature and value.
        waves: (features + 1, n): ω, and b in the last row.
        means: Subtracted from the functions, so that only the constant changes a total.
    """

    scores: tuple[NormalScores, ...]
    bumps: Floats
    spikes: Floats
    waves: Floats
    means: Array

    @classmethod
    def draw(cls, events: Events, generator: np.random.Generator) -> "Basis":
        """The basis for a sample.

        Args:
            events: Raw events, in random order.
            generator: For the waves.

        Returns:
            The basis, with fewer bumps where there are many features.
        """
        sample = events.rows(slice(constants.PREPROCESSING_EVENTS))
        columns = sample.points.T.astype(np.float64)
        scores = tuple(NormalScores.of(values, sample.weights) for values in columns)
        rows = constants.BUMPS if len(columns) <= constants.FEW_FEATURES else constants.SPARSE_BUMPS
        centres = [np.linspace(-constants.BUMP_REACH, constants.BUMP_REACH, count) for count in rows]
        bumps = np.hstack([[each, np.full(len(each), constants.BUMP_WIDTH * (each[1] - each[0]))] for each in centres])
        found = [(index, value) for index, values in enumerate(columns) for value in spikes(values)[:_MOST_SPIKES]]
        waves = _waves(np.array([score(values) for score, values in zip(scores, columns, strict=True)]), generator)
        bare = cls(scores, bumps, np.reshape(found, (-1, 2)).T, waves, np.zeros(1, np.float32))
        means = bare(sample.points[:20_000]).mean(axis=1)
        return cls(scores, bumps, bare.spikes, waves, np.r_[np.float32(0), means[1:]])

    def __call__(self, points: Array) -> Array:
        """φ as float32 (functions, events), for raw (events, features) `points`."""
        functions = np.empty((len(self.prior()[0]), len(points)), np.float32)
        for rows in runs(len(points), BATCH):
            np.subtract(self._uncentred(points[rows]), self.means[:, None], out=functions[:, rows])
        return functions

    def _uncentred(self, points: Array) -> Array:
        u = np.array([score(values) for score, values in zip(self.scores, points.T, strict=True)], np.float32)
        first, second = np.triu_indices(len(u), 1)
        centres, widths = self.bumps.astype(np.float32)[..., None]
        waves, soft = self.waves.astype(np.float32), 2 * np.tanh(u / 2)
        return np.vstack(
            [
                np.ones((1, len(points)), np.float32),
                u,
                *(np.exp(-0.5 * np.square((each - centres) / widths).clip(max=40)) for each in u),
                points.T[self.spikes[0].astype(int)] == self.spikes[1, :, None],
                soft[first] * soft[second],
                np.cos(waves[:-1].T @ u + waves[-1, :, None]),
            ]
        )

    def prior(self) -> tuple[Array, Floats]:
        """Each function's group, whose functions share a learned factor, and the first guess of its prior width.

        Each row of one feature's bumps is a group, so a step in one feature does not make the others noisy.
        """
        count, widths = len(self.scores), constants.RATIO_WIDTHS
        _, row = np.unique(-self.bumps[1], return_inverse=True)
        blocks: list[tuple[Array, float | Array]] = [
            (np.zeros(1), 0.0),
            (np.full(count, 1), widths.slope),
            *((5 + index + count * row, np.take(widths.bumps, row)) for index in range(count)),
            (np.full(self.spikes.shape[1], 2), widths.spike),
            (np.full(count * (count - 1) // 2, 3), widths.product),
            (np.full(self.waves.shape[1], 4), widths.wave),
        ]
        groups = np.concatenate([group for group, _ in blocks]).astype(int)
        return groups, np.concatenate([np.broadcast_to(width, len(group)) for group, width in blocks])


def _waves(scores: Floats, generator: np.random.Generator) -> Floats:
    """ω and b for (features, events) scores. Each wave runs along two or three of the decorrelated scores."""
    features, count = len(scores), constants.WAVES * (len(scores) > 1)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(scores)))
    involved = generator.random((features, count)).argsort(axis=0) < generator.integers(2, 4, count)
    directions = generator.normal(size=(features, count)) * involved
    directions *= generator.uniform(*constants.WAVE_FREQUENCIES, count) / np.linalg.norm(directions, axis=0)
    decorrelation = axes / np.sqrt(variances + _LEAST_VARIANCE) @ axes.T
    return np.vstack([decorrelation @ directions, generator.uniform(0, 2 * np.pi, count)])
