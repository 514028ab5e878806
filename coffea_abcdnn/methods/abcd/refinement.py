"""The grid, split finer where there are events enough.

An open bin such as nj ≥ 9 is more than one step from its neighbour, and a wide bin of a continuous
control hides a trend. Both are modelled in finer bins, and summed afterwards.

A count, such as the number of jets, is its own scale. A continuous control has none: x and ln x must give one result,
and a straight line through a long tail explodes. So its scale is the normal score Φ⁻¹(F(x)) of its distribution F.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, column, take, weights
from coffea_abcdnn.core.regions import Regions

__all__ = ["RefinedGrid", "bin_centres", "cell_sizes"]

_LEAST_DATA, _LEAST_SIMULATED = 500, 80  # effective events in each half of a split region
_MOST_CELLS = 16  # control cells, past which nothing more is split
_ROUNDS = 2  # a bin is halved at most twice
_FEW_VALUES = 32  # a control with no more distinct values is discrete


@dataclass(frozen=True)
class RefinedGrid:
    """The user's grid, its refinement, and where their bins lie along each control.

    Attributes:
        coarse: The user's grid.
        fine: The same regions in finer bins.
        positions: For each control, its mean in each fine bin, on its scale.
        centres: For each control, where the published formula takes each coarse bin. A count's bins are at their
            centres, and others are evenly spaced.
        units: For each control, the typical distance between two coarse bins, on its scale.
    """

    coarse: Regions
    fine: Regions
    positions: tuple[Floats, ...]
    centres: tuple[Floats, ...]
    units: tuple[float, ...]

    @classmethod
    def choose(cls, regions: Regions, data: Columns, simulation: Columns | None = None) -> "RefinedGrid":
        """Split bins at their medians, as far as the events allow.

        Args:
            regions: The user's grid.
            data: Events, of which only those in control regions are read.
            simulation: Events that must also fill the signal regions' parts, if any are used.

        Returns:
            The grid.
        """
        data = _controls(regions, data, regions.control)
        simulation = None if simulation is None else _controls(regions, simulation, regions.used)
        fine = regions
        for _ in range(_ROUNDS):
            for name, cut in _cuts(fine, data):
                trial = _refined(regions, {**fine.edges, name: tuple(sorted({*fine.edges[name], cut}))})
                axis, upper = list(trial.edges).index(name), trial.edges[name].index(cut)
                beside = [cell for cell in trial.used if trial.position(cell)[axis] in (upper - 1, upper)]
                if (
                    len(trial.control) <= _MOST_CELLS
                    and (cell_sizes(trial, data)[sorted({*beside} & {*trial.control})] > _LEAST_DATA).all()
                    and (simulation is None or (cell_sizes(trial, simulation)[beside] > _LEAST_SIMULATED).all())
                ):
                    fine = trial
        scales = (_scale(regions, fine, axis, data) for axis in range(len(fine.edges)))
        return cls(regions, fine, *zip(*scales, strict=True))

    @property
    def bins(self) -> list[Array]:
        """For each control, the coarse bin of each fine bin."""
        return _parent_bins(self.coarse, self.fine.edges)

    @property
    def parents(self) -> Array:
        """The coarse cell of each fine cell."""
        return _parents(self.coarse, self.fine.edges)

    def steps(self) -> list[Floats]:
        """`positions`, in units of the typical distance between the user's bins."""
        return [position / unit for position, unit in zip(self.positions, self.units, strict=True)]


def bin_centres(edges: Sequence[float]) -> Floats:
    """The centre of each bin that starts at one of `edges`. An open bin counts as wide as its neighbour."""
    finite = [edge for edge in edges if np.isfinite(edge)] or [0.0]
    widths = np.diff(finite) if len(finite) > 1 else [1.0]
    closed = np.r_[[finite[0] - widths[0]] * (len(edges) - len(finite)), finite, finite[-1] + widths[-1]]
    return np.asarray((closed[1:] + closed[:-1]) / 2, np.float64)


def cell_sizes(regions: Regions, table: Columns) -> Floats:
    """The effective number of events in each cell, or zero where the weights do not sum to a positive number."""
    cells, weight = regions.cells(table), weights(table)
    sums, squares = (np.bincount(cells, each, regions.size) for each in (weight, weight**2))
    return np.divide(sums**2, squares, out=np.zeros(regions.size), where=sums > 0)


def _controls(regions: Regions, table: Columns, cells: Sequence[int]) -> Columns:
    needed = {name: column(table, name) for name in regions.edges} | {"weight": weights(table)}
    return take(needed, np.isin(regions.cells(table), cells))


def _bins(edges: Sequence[float], values: Array) -> Array:
    return Regions({"control": tuple(edges)}, {}).cells({"control": values})


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())


def _cuts(regions: Regions, table: Columns) -> list[tuple[str, float]]:
    """A place to split each bin, the signal regions' own bins first."""
    signal = [regions.position(cell) for cells in regions.signal.values() for cell in cells]
    found = []
    for axis, (name, edges) in enumerate(regions.edges.items()):
        bins, whole = _bins(edges, table[name]), _is_whole(table[name])
        for index, (low, high) in enumerate(itertools.pairwise([*edges, np.inf])):
            values = table[name][bins == index]
            if len(values) and values.min() < values.max():
                middle = np.quantile(values, 0.5, method="lower")
                cut = float(middle if middle > values.min() else values[values > middle].min())
            elif not len(values) and not whole and np.isfinite(high - low):
                cut = (low + high) / 2
            else:
                continue
            found.append((all(position[axis] != index for position in signal), name, cut))
    return [(name, cut) for _, name, cut in sorted(found, key=lambda entry: entry[0])]


def _scale(coarse: Regions, fine: Regions, axis: int, data: Columns) -> tuple[Floats, Floats, float]:
    """One control's positions, centres and unit."""
    name = list(fine.edges)[axis]
    edges, values, weight = fine.edges[name], data[name], data["weight"]
    bins, parents, whole = _bins(edges, values), _parent_bins(coarse, fine.edges)[axis], _is_whole(values)
    counts, centres = np.bincount(bins, weight, len(edges)), bin_centres(coarse.edges[name])
    filled, distinct = np.flatnonzero(counts > 0), np.unique(values)
    used = [fine.position(cell)[axis] for cell in fine.used]

    def means(scores: Array) -> Floats:
        return np.asarray(np.bincount(bins, weight * scores, len(edges))[filled] / counts[filled], np.float64)

    is_count = whole and len(distinct) <= _FEW_VALUES
    # Where a whole bin is blind, as a mass window is, F is unknown. The median then keeps a long tail in check.
    if is_count or len(filled) <= max(used) - min(used):
        positions = bin_centres(edges) - 0.5 * whole
        positions[filled] = means(values) if is_count else [np.median(values[bins == index]) for index in filled]
        return positions, centres, _typical_step(centres)
    if len(distinct) <= _FEW_VALUES:
        known = means(np.searchsorted(distinct, values))
    else:
        known = _mean_normal_scores(counts[filled])
    # Bins that take no part lie one step further out.
    every = np.arange(len(edges))
    positions = np.interp(every, filled, known) + _typical_step(known) * (every - every.clip(filled[0], filled[-1]))
    share = counts.clip(min=1e-9 * counts.max())
    unit = _typical_step(np.bincount(parents, share * positions) / np.bincount(parents, share))
    return positions, np.arange(len(centres), dtype=np.float64), unit


def _mean_normal_scores(counts: Array) -> Floats:
    """The mean of a standard normal number in adjacent intervals with these contents: (φ(low) − φ(high)) / share."""
    normal, shares = NormalDist(), counts / counts.sum()
    densities = [normal.pdf(normal.inv_cdf(fraction)) for fraction in np.cumsum(shares)[:-1].clip(1e-12, 1 - 1e-12)]
    return np.asarray(-np.diff([0, *densities, 0]) / shares, np.float64)


def _typical_step(positions: Array) -> float:
    return float(np.median(np.diff(positions))) if len(positions) > 1 else 1.0


def _parent_bins(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> list[Array]:
    return [np.searchsorted(coarse.edges[name], cuts, "right") - 1 for name, cuts in edges.items()]


def _parents(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> Array:
    return np.arange(coarse.size).reshape(coarse.shape)[np.ix_(*_parent_bins(coarse, edges))].ravel()


def _refined(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> Regions:
    parents = _parents(coarse, edges)

    def children(cells: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.flatnonzero(np.isin(parents, cells)).tolist())

    return Regions(edges, {name: children(cells) for name, cells in coarse.signal.items()}, children(coarse.excluded))
