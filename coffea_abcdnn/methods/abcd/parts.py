"""The user's bins split into many parts, whose counts show what lies inside a bin."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, weights
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.methods.abcd.refinement import (
    FEW_VALUES,
    RefinedGrid,
    cell_sizes,
    parent_bins,
    parent_cells,
    sorted_bins,
)
from coffea_abcdnn.methods.abcd.scales import quantile_cuts
from coffea_abcdnn.methods.abcd.stencil import Stencil

__all__ = ["Parts"]

_MOST_SPLITS = 6  # of one bin
_LEAST_EVENTS = 15  # effective events in a part of the smallest region
_MOST_PARTS = 450  # the time goes as their cube


class _Slab(NamedTuple):
    """The parts in which some controls are at one bin. `members` has their numbers, with the summed axis last."""

    members: Array
    parents: Array

    def gather(self, values: Floats | None) -> Array:
        """The sums of `values` over the other controls, or for None the user's cell."""
        return self.parents[self.members[..., 0]] if values is None else np.asarray(values[self.members].sum(axis=-1))

    def spread(self, values: Floats, chosen: Array) -> Floats:
        """The `values` of the `chosen` entries for each of all the parts, and zero elsewhere."""
        result = np.zeros(len(self.parents))
        result[self.members[chosen]] = values[:, None]
        return result


@dataclass(frozen=True)
class Parts:
    """The control regions' events, counted in quantiles of each bin.

    Attributes:
        coarse: The user's grid.
        grid: The parts.
        bounds: For each control, all edges of its parts. The outer ones are at the outermost events, if these are seen.
        ranks: For a control with few values, each part's mean rank among them. None for a continuous one.
        sums: Σw of each part.
        squares: Σw².
        units: One event's weight, in each of the user's cells.
    """

    coarse: Regions
    grid: Regions
    bounds: tuple[Floats, ...]
    ranks: tuple[Floats | None, ...]
    sums: Floats
    squares: Floats
    units: Floats

    @classmethod
    def of(cls, refined: RefinedGrid, events: Columns) -> "Parts":
        """Split the `refined` bins as far as the smallest control region allows. `events` are the control regions'."""
        regions, fine = refined.coarse, refined.fine.edges
        sizes = cell_sizes(regions, events)
        sizes = np.where(sizes > 0, sizes, np.inf).reshape(regions.shape) / _LEAST_EVENTS
        rooms = [np.moveaxis(sizes, axis, 0).reshape(size, -1).min(axis=1) for axis, size in enumerate(regions.shape)]
        bins = [sorted_bins(edges, events[name]) for name, edges in fine.items()]
        distinct = [_few_values(each) for each in bins]
        root = 1 / max(1, sum(each is None for each in distinct))
        for most in range(_MOST_SPLITS, 0, -1):
            edges = {
                name: tuple(sorted({*own, *_cuts(values, parents, room, most, root if few is None else None)}))
                for (name, own), values, parents, room, few in zip(
                    fine.items(), bins, refined.bins, rooms, distinct, strict=True
                )
            }
            if math.prod(map(len, edges.values())) <= _MOST_PARTS:
                break
        grid, weight = Regions(edges, {}), weights(events).astype(np.float64)
        cells, parents = grid.cells(events), parent_cells(regions, edges)
        sums, squares, absolute = (
            np.bincount(cells, each, grid.size).astype(np.float64) for each in (weight, weight**2, abs(weight))
        )
        units = np.bincount(parents, squares) / np.bincount(parents, absolute).clip(min=1e-300)
        bounds = tuple(_bounds(own, values) for own, values in zip(edges.values(), bins, strict=True))
        ranks = tuple(map(_mean_ranks, edges.values(), bins, distinct))
        return cls(regions, grid, bounds, ranks, sums, squares, units)

    @property
    def bins(self) -> list[Array]:
        """For each control, the user's bin of each part."""
        return parent_bins(self.coarse, self.grid.edges)

    def resolve(self, stencil: Stencil) -> bool:
        """Whether the parts say more about this stencil's cell than its own counts do."""
        if len(stencil.axes) == 1 and self.ranks[stencil.axes[0]] is not None:
            return False
        known = ((self.bins[axis], stencil.bins[axis][:-1]) for axis in stencil.axes)
        return any(np.isin(bins, others).sum() >= len(others) + 2 for bins, others in known)

    def slab(self, axes: tuple[int, ...], cell: int) -> _Slab:
        """The parts that have `cell`'s bin of each control but `axes`."""
        own = zip(self.bins, self.coarse.position(cell), strict=True)
        kept = [(bins == index) | (axis in axes) for axis, (bins, index) in enumerate(own)]
        members = np.arange(self.grid.size).reshape(self.grid.shape)[np.ix_(*kept)]
        members = np.moveaxis(members, axes, range(len(axes)))
        return _Slab(members.reshape(*members.shape[: len(axes)], -1), parent_cells(self.coarse, self.grid.edges))


def _few_values(bins: list[Array]) -> Array | None:
    """The distinct values, or None if there are many."""
    found = np.concatenate([values[np.r_[True, values[1:] != values[:-1]]] for values in bins if len(values)])
    return found if len(found) <= FEW_VALUES else None


def _cuts(bins: list[Array], parents: Array, rooms: Floats, most: int, root: float | None) -> Iterator[float]:
    """Where to split one control's sorted fine `bins`, so that each of their `parents` has up to `most` parts.

    A parent has events for `rooms` parts. Continuous controls share them, each taking this `root`. Where that is None,
    each value starts a part while enough events lie at or above it.
    """
    totals = np.bincount(parents, [len(values) for values in bins])
    for values, room, total in zip(bins, rooms[parents], totals[parents], strict=True):
        if len(values) and root:
            yield from quantile_cuts(values, int(min(most, room**root) * len(values) / total + 0.4)).tolist()
        elif len(values):
            starts = 1 + np.flatnonzero(values[1:] != values[:-1])
            yield from map(float, values[starts[(len(values) - starts) * room > total][: most - 1]])


def _bounds(edges: tuple[float, ...], bins: list[Array]) -> Floats:
    return np.array([bins[0][0] if len(bins[0]) else edges[0], *edges[1:], np.inf], np.float64)


def _mean_ranks(edges: tuple[float, ...], bins: list[Array], distinct: Array | None) -> Floats | None:
    if distinct is None:
        return None
    parts = sorted_bins(edges, np.concatenate(bins))
    # A blind bin lies between its neighbours.
    gaps = np.cumsum([not len(values) for values in parts])
    firsts = np.searchsorted(distinct, edges) - 1
    return np.asarray(
        gaps
        + [
            np.searchsorted(distinct, each).mean() if len(each) else first
            for each, first in zip(parts, firsts, strict=True)
        ]
    )
