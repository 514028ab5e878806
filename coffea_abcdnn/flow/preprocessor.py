"""From features to unbounded coordinates, and back to events that obey the bounds, cuts and orderings."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats, effective_size, weighted_quantiles
from coffea_abcdnn.core.spikes import spikes
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.coordinate import Coordinate
from coffea_abcdnn.flow.events import Events

__all__ = ["Bounds", "Preprocessor"]

Bounds = tuple[float | None, float | None]
"""A feature's lowest and highest possible value, or None where the user gave none."""


@dataclass(frozen=True)
class Preprocessor:
    """The map t = g(x) from physical features to the coordinates that the flow works in.

    Attributes:
        coordinates: Each feature's own map.
        gaps: Maps a feature b to a feature a, where the coordinate is that of the gap x_b − x_a.
        orderings: Pairs (a, b) with x_a ≤ x_b in every event.
        limits: (features, 2): the range that predicted values are kept in.
        integers: Whether each feature has whole values only.
        doubles: Whether each feature comes out as float64, because float32 would blur it.
        digits: (p, q): feature i spreads its spikes by the fractional part of u (p + q i²), for the event's noise u.
    """

    coordinates: tuple[Coordinate, ...]
    gaps: dict[int, int]
    orderings: tuple[tuple[int, int], ...]
    limits: Floats
    integers: tuple[bool, ...]
    doubles: tuple[bool, ...]
    digits: tuple[float, float]

    @classmethod
    def fit(cls, events: Events, bounds: Sequence[Bounds], extrapolate: Callable[[Floats], Floats]) -> "Preprocessor":
        """Read the features' ranges, orderings and best coordinates from events.

        Args:
            events: In random order. Those with negative weights shape the coordinates, but set no limits.
            bounds: What the user stated for each feature.
            extrapolate: Takes (cells, n) statistics of the events, and gives them in the cells to be predicted.
        """
        sample = events.rows(slice(constants.PREPROCESSING_EVENTS))
        everything = events.points if events.weights.min() > 0 else events.points[events.weights > 0]
        points, cells = sample.points[sample.weights > 0].astype(np.float64), sample.cells[sample.weights > 0]
        extremes = np.array([[values.min(), values.max()] for values in everything.T], np.float64)
        orderings = _orderings(everything, points, extremes)
        gaps = {high: low for low, high in orderings if _is_edge(points[:, low], points[:, high])}
        coordinates, limits = [], []
        for index, (values, extreme, given) in enumerate(zip(points.T, extremes, bounds, strict=True)):
            natural = _natural_range(extreme, given)
            cut = np.array([_is_cut(sign * values, cells) for sign in (-1, 1)])
            stated = np.array([bound is not None for bound in given])
            limits.append(np.where(~stated & (cut | ~_tails_grow(values, cells, extrapolate)), extreme, natural))
            ranges = [natural, tuple(np.where(cut, extreme, natural).tolist()), (-np.inf, np.inf)]
            signed = sample.points[:, index].astype(np.float64).clip(*extreme)
            if index in gaps:
                signed, ranges = abs(signed - sample.points[:, gaps[index]]), [(0.0, np.inf)]
            coordinates.append(Coordinate.choose(*_unweighted(signed, sample.weights, sample.cells), ranges))
        integers = tuple(bool((values == np.rint(values)).all()) for values in points.T)
        doubles = _doubles(points, integers, orderings)
        return cls(tuple(coordinates), gaps, orderings, np.array(limits), integers, doubles, constants.NOISE_DIGITS)

    def forward(self, points: Array, noise: Floats) -> Array:
        """t = g(x), as float32 (events, features). `noise` is a uniform number for each event, to spread spikes."""
        result = np.empty(points.shape, np.float32)
        for index, coordinate in enumerate(self.coordinates):
            values = points[:, index].astype(np.float64)
            if index in self.gaps:
                values = values - points[:, self.gaps[index]]
            factor = self.digits[0] + self.digits[1] * index**2
            own_noise = np.modf(noise * factor)[0] if coordinate.knots.size else noise
            result[:, index] = coordinate.forward(values, own_noise)
        return result

    def inverse(self, points: Array) -> list[Array]:
        """x = g⁻¹(t), as one array for each feature, from any (events, features) coordinates.

        An integer is rounded, another value beyond a limit is mirrored back inside it, and orderings are enforced.
        """
        columns = [each.inverse(values) for each, values in zip(self.coordinates, points.T.astype(float), strict=True)]
        for index in _lowest_first(self.orderings, len(columns)):
            values, (low, high) = columns[index], self.limits[index]
            if index in self.gaps:
                values = abs(values) + columns[self.gaps[index]]
            if self.integers[index]:
                values = np.rint(values)
            else:
                values = values + 2 * ((low - values).clip(min=0) - (values - high).clip(min=0))
            values = values.clip(low, high)
            for below in (below for below, above in self.orderings if above == index):
                values = np.maximum(values, np.ceil(columns[below]) if self.integers[index] else columns[below])
            columns[index] = values
        largest = np.finfo(np.float32).max
        return [
            values if double else values.clip(-largest, largest).astype(np.float32)
            for values, double in zip(columns, self.doubles, strict=True)
        ]


def _unweighted(values: Floats, weights: Array, cells: Array) -> tuple[Floats, Array]:
    """Values and cells of an unweighted sample with the same distribution and effective size in each cell."""
    if weights.min() == weights.max():
        return values, cells.astype(np.intp)
    parts = []
    for cell in np.unique(cells):
        own = cells == cell
        count = int(np.ceil(effective_size(weights[own])))
        drawn = weighted_quantiles(values[own], weights[own], (np.arange(count) + 0.5) / max(count, 1))
        parts.append((drawn, np.full(count, cell, np.intp)))
    drawn, origins = map(np.concatenate, zip(*parts, strict=True))
    return drawn, origins


def _orderings(points: Array, sample: Floats, extremes: Floats) -> tuple[tuple[int, int], ...]:
    """The pairs (a, b) with x_a ≤ x_b in all `points`. A pair whose ranges do not meet is ordered by accident."""
    return tuple(
        (int(low), int(high))
        for low, high in itertools.combinations(np.argsort(sample.mean(axis=0), kind="stable"), 2)
        if extremes[low, 1] > extremes[high, 0]
        and (sample[:, low] <= sample[:, high]).all()  # Most pairs fail here, cheaply.
        and (points[:, low] <= points[:, high]).all()
    )


def _lowest_first(orderings: Sequence[tuple[int, int]], count: int) -> list[int]:
    """The features, each after all that it is ordered above."""
    below = {index: [low for low, high in orderings if high == index] for index in range(count)}
    return list(TopologicalSorter(below).static_order())


def _is_edge(low: Floats, high: Floats) -> bool:
    """Whether events come close to low = high, so that the gap is the better coordinate. It would smear a spike."""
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


def _tails_grow(values: Floats, cells: Array, extrapolate: Callable[[Floats], Floats]) -> Array:
    """Whether the 1% and the 99% quantile, extrapolated to a predicted cell, lie farther out than the pooled ones."""
    values = values - np.median(values)  # The regression would lose a width that is tiny against the offset.
    tails = np.full((cells.max() + 1, 2), np.nan)
    for cell in np.unique(cells):
        tails[cell] = np.quantile(values[cells == cell], [0.01, 0.99]) * [-1, 1]
    pooled = np.quantile(values, [0.01, 0.99]) * [-1, 1]
    return np.asarray(extrapolate(tails).max(axis=0) > pooled)


def _doubles(points: Floats, integers: Sequence[bool], orderings: Sequence[tuple[int, int]]) -> tuple[bool, ...]:
    """Which features need float64: float32 would change an integer, or move a percentile by 1% of the way to the next.

    Features that are ordered share one precision, since rounding only one of them could swap them.
    """
    percentiles = np.quantile(points, np.linspace(0.005, 0.995, 100), axis=0, method="lower")
    with np.errstate(over="ignore"):
        errors = abs(percentiles.astype(np.float32) - percentiles)
    steps = np.diff(percentiles, axis=0)
    blurred = ((steps > 0) & (errors[1:] > 0.01 * steps)).any(axis=0)
    doubles = blurred | (np.array(integers) & errors.any(axis=0))
    for low, high in list(orderings) * len(doubles):
        doubles[low] = doubles[high] = doubles[low] or doubles[high]
    return tuple(doubles.tolist())
