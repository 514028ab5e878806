"""Closure tests of several features at once: their correlations, and a classifier."""

import math
from collections.abc import Sequence

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, column, length, weights
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.validation.comparison import LEAST_EVENTS, HeldOut
from coffea_abcdnn.validation.significance import Significance

__all__ = ["Standardiser", "classifier_test", "correlation_test"]

_CLIP = 2.5  # standard widths, so that neither a long tail nor a default such as -999 dominates
_MOST_SPLITS = 7


class Standardiser:
    """Centres and scales features by their quantiles in a sample, and clips them."""

    def __init__(self, sample: Columns, features: Sequence[str]) -> None:
        self.features = tuple(features)
        self._scales = {}
        for name in features:
            values = column(sample, name).astype(np.float64)
            low, centre, high = np.quantile(values, [0.16, 0.5, 0.84])
            self._scales[name] = float(centre), float((high - low) / 2 or values.std() or 1)

    def __call__(self, table: Columns, name: str) -> Array:
        centre, width = self._scales[name]
        values: Array = (column(table, name) - centre).astype(np.float32) / np.float32(width)
        return values.clip(-_CLIP, _CLIP, out=values)

    def stack(self, table: Columns) -> Array:
        """As (features, events)."""
        return np.stack([self(table, name) for name in self.features])

    def correlations(self, table: Columns) -> Floats:
        """Between the clipped features, with signed weights. A constant feature correlates with nothing."""
        share = weights(table) / weights(table).sum()
        values = self.stack(table).astype(np.float64)
        values -= (values @ share)[:, None]
        covariance = (values * share) @ values.T
        widths = np.sqrt(np.diag(covariance).clip(min=1e-12))
        return np.asarray(covariance / np.outer(widths, widths), np.float64).clip(-1, 1)


def correlation_test(held: HeldOut, standard: Standardiser, first: str, second: str) -> Significance:
    """Test the mean of the two features' product, less what their widths alone explain."""
    pair = np.stack([standard(held.sample, first), standard(held.sample, second)])
    means, widths = pair.mean(axis=1), pair.std(axis=1).clip(min=1e-6)
    half = np.prod((pair - means[:, None]) / widths[:, None], axis=0).mean() / 2

    def influence(table: Columns) -> Array:
        x, y = ((standard(table, name) - means[i]) / widths[i] for i, name in enumerate((first, second)))
        return np.asarray(x * y - half * (x * x + y * y))

    binning = held.quantiles(influence)
    index = binning.index(held.sample)
    centres = np.bincount(index, influence(held.sample), binning.size) / np.bincount(index, None, binning.size)
    return held.compare(binning).test(centres[None])


def classifier_test(held: HeldOut, standard: Standardiser) -> tuple[Significance, float]:
    """Train a kernel classifier to tell data from prediction. Returns its test, and its ROC area.

    Splitting the data into training and test halves would not do: both halves meet the same
    prediction, whose noise the classifier learns. So it is a kernel ridge regression on fixed cells,
    linear in their contents, and the null distribution of its score includes the training itself.
    """
    cells = _Cells(standard, held.sample, int(np.clip(math.log2(held.size / LEAST_EVENTS), 1, _MOST_SPLITS)))
    comparison = held.compare(Binning(cells, np.arange(len(cells.centres) + 1, dtype=np.float64)))
    if len(cells.centres) == 1:
        return Significance(), 0.5
    distances = np.square(cells.centres[:, None] - cells.centres).sum(axis=2)
    kernel = np.exp(-2 * distances / distances.mean())
    kernel += kernel.mean() - kernel.mean(axis=0) - kernel.mean(axis=1)[:, None]
    strengths, modes = np.linalg.eigh(kernel)
    strengths = strengths.clip(min=0)
    ridge = max(strengths[-min(len(strengths) - 1, 4 + 2 * len(standard.features))], 1e-6 * strengths[-1])
    modes = (modes * np.sqrt(strengths / (strengths + ridge))).T
    order = np.argsort(modes.T @ modes @ (comparison.residual / comparison.pooled))
    data, model = (each.values[order] / each.total for each in (comparison.observed, comparison.predicted))
    return comparison.test(modes), float(data @ (np.cumsum(model) - model / 2))


class _Cells:
    """An observable: each event's leaf in a k-d tree of median splits, on decorrelated features."""

    def __init__(self, standard: Standardiser, sample: Columns, depth: int) -> None:
        self._standard, self._depth = standard, depth
        values = standard.stack(sample)
        strengths, directions = np.linalg.eigh(np.atleast_2d(np.cov(values)))
        self._rotation = (directions / np.sqrt(strengths.clip(min=0) + 0.01) @ directions.T).astype(np.float32)
        points = self._rotation @ values
        self._axes, self._cuts = np.zeros(2**depth, np.intp), np.full(2**depth, np.inf, np.float32)
        rows = {1: np.arange(length(sample))}
        least = max(1, length(sample) >> (depth + 2))
        for node in range(1, 2**depth):
            inside = points[:, rows[node]]
            upper = np.zeros(inside.shape[1], bool)
            if inside.size:
                axis = int(inside.var(axis=1).argmax())
                cut = _even_cut(inside[axis])
                if least <= (inside[axis] > cut).sum() <= inside.shape[1] - least:
                    self._axes[node], self._cuts[node], upper = axis, cut, inside[axis] > cut
            rows[2 * node], rows[2 * node + 1] = rows[node][~upper], rows[node][upper]
        filled = [leaf for leaf in range(2**depth, 2 ** (depth + 1)) if len(rows[leaf])]
        self._numbers = np.searchsorted(filled, np.arange(2 ** (depth + 1))).astype(np.uint8)
        self.centres = np.array([points[:, rows[leaf]].mean(axis=1, dtype=np.float64) for leaf in filled])

    def __call__(self, table: Columns) -> Array:
        points = self._rotation @ self._standard.stack(table)
        events = np.arange(length(table))
        node = np.ones(length(table), np.intp)
        for _ in range(self._depth):
            node = 2 * node + (points[self._axes[node], events] > self._cuts[node])
        return self._numbers[node]


def _even_cut(values: Array) -> float:
    """The cut that best halves the values, midway between two of them so that rounding cannot split a tie."""
    ordered = np.sort(values)
    gaps = np.flatnonzero(np.diff(ordered) > 1e-5)
    if not len(gaps):
        return math.inf
    best = gaps[np.abs(gaps + 1 - len(values) / 2).argmin()]
    return float(ordered[best : best + 2].mean())
