"""From features to unbounded coordinates, and back to events that obey the bounds, cuts and orderings."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats, effective_size, weighted_quantiles
from coffea_abcdnn.flow.coordinate import Coordinate, spikes
from coffea_abcdnn.flow.events import Events

__all__ = ["Bounds", "Warp"]

Bounds = tuple[float | None, float | None]

_SAMPLE = 100_000


@dataclass(frozen=True)
class Warp:
    """`orderings` are pairs (a, b) with a ≤ b throughout. A feature in `floors` is held as its gap above another."""

    coordinates: tuple[Coordinate, ...]
    floors: dict[int, int]
    orderings: tuple[tuple[int, int], ...]
    limits: Floats
    whole: tuple[bool, ...]

    @classmethod
    def fit(cls, events: Events, bounds: Sequence[Bounds], expect: Callable[[Floats], Floats]) -> "Warp":
        """`expect` extrapolates any (cells, n) statistics of the events to the cells to be predicted."""
        # Subtracted events shape the coordinates, but set no limits.
        pooled, points = events.rows(slice(_SAMPLE)), events.points
        points = points if events.weights.min() > 0 else points[events.weights > 0]
        sample, cells = pooled.points[pooled.weights > 0].astype(np.float64), pooled.cells[pooled.weights > 0]
        extremes = np.array([[values.min(), values.max()] for values in points.T], np.float64)
        orderings = _orderings(points, sample, extremes)
        floors = {high: low for low, high in orderings if _touches(sample[:, low], sample[:, high])}
        coordinates, limits = [], []
        for index, (values, extreme, given) in enumerate(zip(sample.T, extremes, bounds, strict=True)):
            natural = _natural_range(extreme, given)
            cut = np.array([_is_cut(sign * values, cells) for sign in (-1, 1)])
            stated = np.array([bound is not None for bound in given])
            limits.append(np.where(~stated & (cut | ~_approached(values, cells, expect)), extreme, natural))
            ranges = [natural, tuple(np.where(cut, extreme, natural).tolist()), (-np.inf, np.inf)]
            values = pooled.points[:, index].astype(np.float64).clip(*extreme)
            if index in floors:
                values, ranges = abs(values - pooled.points[:, floors[index]]), [(0.0, np.inf)]
            coordinates.append(
                Coordinate.choose(*_unweighted(values, pooled.weights, pooled.cells.astype(np.intp)), ranges)
            )
        whole = tuple(bool((values == np.rint(values)).all()) for values in sample.T)
        return cls(tuple(coordinates), floors, orderings, np.array(limits), whole)

    def forward(self, events: Array, noise: Floats) -> Array:
        """(events, features), as float32. `noise` is a uniform number for each event."""
        result = np.empty(events.shape, np.float32)
        for index, coordinate in enumerate(self.coordinates):
            values = events[:, index].astype(np.float64)
            if index in self.floors:
                values = values - events[:, self.floors[index]]
            # Later digits of the one number, so that the features' spreads are independent.
            digits = np.modf(noise * (1009 + 37.31 * index**2))[0] if coordinate.knots.size else noise
            result[:, index] = coordinate.forward(values, digits)
        return result

    def inverse(self, points: Array) -> Array:
        """(events, features), as float32. A value beyond a limit is mirrored back inside it."""
        columns = [each.inverse(values) for each, values in zip(self.coordinates, points.T.astype(float), strict=True)]
        for index in _lowest_first(self.orderings, len(columns)):
            values, (low, high) = columns[index], self.limits[index]
            if index in self.floors:
                values = abs(values) + columns[self.floors[index]]
            if self.whole[index]:
                values = np.rint(values)
            else:
                values = values + 2 * ((low - values).clip(min=0) - (values - high).clip(min=0))
            values = values.clip(low, high)
            for below in (below for below, above in self.orderings if above == index):
                values = np.maximum(values, np.ceil(columns[below]) if self.whole[index] else columns[below])
            columns[index] = values
        return np.stack(columns, axis=1, dtype=np.float32)


def _unweighted(values: Floats, weights: Array, cells: Array) -> tuple[Floats, Array]:
    """Values and cells of an unweighted sample with the same distribution in each cell."""
    if weights.min() == weights.max():
        return values, cells
    parts = []
    for cell in np.unique(cells):
        own = cells == cell
        count = int(np.ceil(effective_size(weights[own])))
        drawn = weighted_quantiles(values[own], weights[own], (np.arange(count) + 0.5) / max(count, 1))
        parts.append((drawn, np.full(count, cell)))
    drawn, origins = map(np.concatenate, zip(*parts, strict=True))
    return drawn, origins


def _orderings(events: Array, sample: Floats, extremes: Floats) -> tuple[tuple[int, int], ...]:
    """By the lower feature's rank. Features whose ranges do not even meet are ordered by accident."""
    return tuple(
        (int(low), int(high))
        for low, high in itertools.combinations(np.argsort(sample.mean(axis=0), kind="stable"), 2)
        if extremes[low, 1] > extremes[high, 0]
        and (sample[:, low] <= sample[:, high]).all()
        and (events[:, low] <= events[:, high]).all()
    )


def _lowest_first(orderings: Sequence[tuple[int, int]], count: int) -> list[int]:
    below = {index: [low for low, high in orderings if high == index] for index in range(count)}
    return list(TopologicalSorter(below).static_order())


def _touches(low: Floats, high: Floats) -> bool:
    """Whether the ordering is an edge of the distribution. A gap would smear either feature's spikes."""
    near, typical = np.quantile(high - low, [0.001, 0.5])
    return bool(near <= 0.1 * typical) and not len(spikes(low)) and not len(spikes(high))


def _natural_range(extremes: Floats, given: Bounds) -> tuple[float, float]:
    """The user's bounds; else positive values stay positive, and fractions stay fractions."""
    low = 0.0 if extremes[0] >= 0 else -np.inf
    high = 1.0 if extremes[0] >= 0 and 0.5 < extremes[1] <= 1 else np.inf
    return low if given[0] is None else given[0], high if given[1] is None else given[1]


def _is_cut(values: Floats, cells: Array) -> bool:
    """Whether the density ends abruptly at its upper end, and does so at one place for most cells."""
    count = int(np.clip(len(values) // 10, 2, 500))
    top = np.argpartition(values, -count)[-count:]
    excess = values[top] - values[top].min()
    # The mean excess is 1/2 of the largest for a step, 1/3 for a ramp, and 1/5 or less for a tail.
    abrupt = excess.mean() >= (0.3 if count >= 200 else 0.4) * excess.max()
    return bool(abrupt and 2 * len(np.unique(cells[values >= values[top].min()])) > len(np.unique(cells)))


def _approached(values: Floats, cells: Array, expect: Callable[[Floats], Floats]) -> Array:
    """Whether the low and the high tail may reach farther out in the prediction than in the known cells."""
    tails = np.full((cells.max() + 1, 2), np.nan)
    for cell in np.unique(cells):
        tails[cell] = np.quantile(values[cells == cell], [0.01, 0.99]) * [-1, 1]
    pooled = np.quantile(values, [0.01, 0.99]) * [-1, 1]
    return np.asarray(expect(tails).max(axis=0) > pooled)
