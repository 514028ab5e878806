"""The scale of a lone control, which must not depend on whether the user gave x or ln x.

A blind window's content is known only through the smoothness of the density, and that needs a scale. The candidates are
… ln x, x, exp x …, which are the same chain from whichever of them one starts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from coffea_abcdnn.core.columns import Array, Floats

__all__ = ["Scale", "chain", "most_even", "quantile_cuts", "smoothest"]

_LINKS = 6  # on each side: more than any chain has
_LARGEST, _FINEST = 1e30, 1e-4  # the values and the relative range that float32 still holds
_WORST_MISFIT = 30  # over the best one, for a scale that is chosen because the density falls on it
_OPEN_END = 9.0  # the χ² that a scale must gain to put a blind bin's edge at infinity
_FARTHEST = 10  # times the judged range: a scale that stretches the whole grid further must gain χ² too
_PARTS = 6  # of a bin, in which the density is judged


@dataclass(frozen=True)
class Scale:
    """The logarithm taken `depth` times, or the exponential if that is negative. ln is −∞ from zero down."""

    depth: int = 0

    def __call__(self, values: ArrayLike) -> Floats:
        result = np.asarray(values, np.float64)
        with np.errstate(divide="ignore", over="ignore"):
            for _ in range(abs(self.depth)):
                result = np.log(result.clip(min=0)) if self.depth > 0 else np.exp(result)
        return result

    @property
    def inverse(self) -> "Scale":
        return Scale(-self.depth)


def chain(low: float, high: float) -> list[Scale]:
    """The scales on which this range is finite and resolved."""

    def holds(scale: Scale) -> bool:
        ends = scale([low, high])
        return bool(abs(ends).max() < _LARGEST and ends[1] - ends[0] > _FINEST * abs(ends).max())

    return [scale for scale in map(Scale, range(-_LINKS, _LINKS + 1)) if not scale.depth or holds(scale)]


def most_even(edges: Sequence[float]) -> Scale:
    """The scale on which these rising, finite edges are the most evenly spaced."""
    if len(edges) < 3:
        return Scale()
    with np.errstate(divide="ignore", invalid="ignore"):
        spreads = {scale: np.log(np.diff(scale(edges))).std() for scale in chain(edges[0], edges[-1])}
    return min(spreads, key=lambda scale: np.nan_to_num(spreads[scale], nan=np.inf))


def quantile_cuts(ordered: Array, parts: int) -> Floats:
    """Up to `parts` − 1 of the sorted values, above the first, which split them evenly."""
    cuts = np.unique(ordered[np.arange(1, parts) * len(ordered) // parts])
    return np.asarray(cuts[cuts > ordered[0]], np.float64)


def smoothest(bins: Sequence[Array], blind: tuple[float, float], places: Sequence[float]) -> Scale:
    """The scale on which ln(density) is the nearest to a parabola.

    Args:
        bins: The sorted values of each bin that is to be judged, in rising order.
        blind: The outer edges of the blind bins. Where a scale puts one at infinity, the density should fall that way.
        places: The grid's other edges and typical values, which the scale must not stretch out of all proportion.

    Returns:
        The scale.
    """
    lows: list[float] = []
    highs: list[float] = []
    counts: list[int] = []
    for values in bins:
        edges = np.unique(np.r_[values[0], quantile_cuts(values, _PARTS), values[-1]])
        lows, highs = [*lows, *edges[:-1]], [*highs, *edges[1:]]
        counts += np.diff(np.searchsorted(values, edges.astype(values.dtype))).tolist()
    if len(counts) < 4:
        return Scale()

    def judged(scale: Scale) -> tuple[bool, float]:
        """Whether the density rises toward an open end, and the parabola's χ²."""
        low, high = scale(lows), scale(highs)
        at, logs = (low + high - 2 * low[0]) / (high[-1] - low[0]) - 1, np.log(counts / (high - low).clip(min=1e-300))
        powers, weight = np.vander(at, 3), np.sqrt(counts)
        fitted = powers @ np.linalg.lstsq(powers * weight[:, None], logs * weight)[0]
        rises = fitted[[0, -1]] >= fitted[len(fitted) // 2]
        endless, misfit = np.isinf(scale(blind)), np.square((fitted - logs) * weight).sum()
        reach = np.ptp(np.r_[low[0], high[-1], scale(places)]) / (high[-1] - low[0])
        stretch = max(0.0, np.log(reach / _FARTHEST))
        return bool((rises & endless).any()), float(misfit + _OPEN_END * (endless.sum() + stretch**2))

    found = {scale: judged(scale) for scale in chain(min(lows[0], *places), max(highs[-1], *places))}
    worst = _WORST_MISFIT * (min(misfit for _, misfit in found.values()) + len(counts))
    return min((scale for scale, (_, misfit) in found.items() if misfit <= worst), key=found.__getitem__)
