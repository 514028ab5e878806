"""The grid, split finer where there are events enough.

An open bin such as nj ≥ 9 is more than one step from its neighbour, and a wide bin of a continuous
control hides a trend. Both are modelled in finer bins, and summed afterwards.

A count, such as the number of jets, is its own scale. A continuous control has none: x and ln x must give one result,
and a straight line through a long tail explodes. So its scale is the normal score Φ⁻¹(F(x)) of its distribution F.
Where a whole bin is blind, as a mass window is, F is unknown, and the scale is the `smoothest` of ln x, x and the like.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, column, in_precision_of, take, weights
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.methods.abcd.scales import Scale, smoothest

__all__ = [
    "FEW_VALUES",
    "RefinedGrid",
    "bin_centres",
    "cell_sizes",
    "mean_normal_scores",
    "parent_bins",
    "parent_cells",
    "sorted_bins",
]

_LEAST_DATA, _LEAST_SIMULATED = 500, 80  # effective events in each half of a split region
_MOST_CELLS = 16  # control cells, past which nothing more is split
_ROUNDS = 2  # a bin is halved at most twice
FEW_VALUES = 32  # a control with no more distinct values is discrete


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
        scales: For each control with a wholly blind bin, that scale. The others' is the identity.
        bounds: For each control, all edges of its fine bins on `scales`. A continuous one starts at its first event.
    """

    coarse: Regions
    fine: Regions
    positions: tuple[Floats, ...]
    centres: tuple[Floats, ...]
    units: tuple[float, ...]
    bounds: tuple[Floats, ...]
    scales: tuple[Scale, ...]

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
        fine, scales = regions, tuple(_lone_scale(regions, axis, data) for axis in range(len(regions.edges)))
        for _ in range(_ROUNDS):
            for name, cut in _cuts(fine, data, scales):
                trial = _refined(regions, {**fine.edges, name: tuple(sorted({*fine.edges[name], cut}))})
                axis, upper = list(trial.edges).index(name), trial.edges[name].index(cut)
                beside = [cell for cell in trial.used if trial.position(cell)[axis] in (upper - 1, upper)]
                if (
                    len(trial.control) <= _MOST_CELLS
                    and (cell_sizes(trial, data)[sorted({*beside} & {*trial.control})] > _LEAST_DATA).all()
                    and (simulation is None or (cell_sizes(trial, simulation)[beside] > _LEAST_SIMULATED).all())
                ):
                    fine = trial
        placed = (_placed(regions, fine, axis, data, scale) for axis, scale in enumerate(scales))
        positions, centres, units, bounds = zip(*placed, strict=True)
        return cls(regions, fine, positions, centres, units, bounds, scales)

    @property
    def bins(self) -> list[Array]:
        """For each control, the coarse bin of each fine bin."""
        return parent_bins(self.coarse, self.fine.edges)

    @property
    def parents(self) -> Array:
        """The coarse cell of each fine cell."""
        return parent_cells(self.coarse, self.fine.edges)

    def steps(self) -> list[Floats]:
        """`positions`, in units of the typical distance between the user's bins."""
        return [position / unit for position, unit in zip(self.positions, self.units, strict=True)]


def bin_centres(edges: Sequence[float] | Floats) -> Floats:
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


def sorted_bins(edges: Sequence[float], values: Array) -> list[Array]:
    """The sorted `values` of each bin that starts at one of `edges`."""
    ordered = np.sort(values)
    return np.split(ordered, np.searchsorted(ordered, in_precision_of(ordered, edges)))[1:]


def _lone_scale(regions: Regions, axis: int, data: Columns) -> Scale:
    """The scale of a continuous control with a wholly blind bin, from the closed bins nearest to that."""
    name, edges = list(regions.edges.items())[axis]
    seen, used = ({regions.position(cell)[axis] for cell in cells} for cells in (regions.control, regions.used))
    blind = sorted(set(range(min(used), max(used) + 1)) - seen)
    if not blind or _is_count(data[name]):
        return Scale()
    bins = sorted_bins(edges, data[name])
    near = sorted(seen - {len(edges) - 1}, key=lambda index: abs(index - np.array(blind)).min())[:4]
    ends = edges[blind[0]], (*edges, np.inf)[blind[-1] + 1]
    places = [*edges[1:], *(value for values in bins if len(values) for value in np.quantile(values, [0.1, 0.9]))]
    return smoothest([bins[index] for index in sorted(near) if len(bins[index])], ends, places)


def _controls(regions: Regions, table: Columns, cells: Sequence[int]) -> Columns:
    needed = {name: column(table, name) for name in regions.edges} | {"weight": weights(table)}
    return take(needed, np.isin(regions.cells(table), cells))


def _bins(edges: Sequence[float], values: Array) -> Array:
    return Regions({"control": tuple(edges)}, {}).cells({"control": values})


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())


def _is_count(values: Array) -> bool:
    return _is_whole(values) and len(np.unique(values)) <= FEW_VALUES


def _cuts(regions: Regions, table: Columns, scales: Sequence[Scale]) -> list[tuple[str, float]]:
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
            elif not len(values) and not whole and np.isfinite(ends := scales[axis]([low, high])).all():
                cut = float(scales[axis].inverse(ends.mean()))
            else:
                continue
            found.append((all(position[axis] != index for position in signal), name, cut))
    return [(name, cut) for _, name, cut in sorted(found, key=lambda entry: entry[0])]


def _placed(
    coarse: Regions, fine: Regions, axis: int, data: Columns, scale: Scale
) -> tuple[Floats, Floats, float, Floats]:
    """One control's positions, centres, unit and bounds."""
    name = list(fine.edges)[axis]
    edges, values, weight = fine.edges[name], data[name], data["weight"]
    bins, parents = _bins(edges, values), parent_bins(coarse, fine.edges)[axis]
    counts, centres = np.bincount(bins, weight, len(edges)), bin_centres(coarse.edges[name])
    filled, distinct = np.flatnonzero(counts > 0), np.unique(values)
    used = [fine.position(cell)[axis] for cell in fine.used]

    def means(scores: Array) -> Floats:
        return np.asarray(np.bincount(bins, weight * scores, len(edges))[filled] / counts[filled], np.float64)

    if _is_count(distinct):
        positions = bin_centres(edges) - 0.5
        positions[filled] = means(values)
        return (
            positions,
            centres,
            _typical_step(centres),
            np.r_[edges[0] if edges[0] > -np.inf else distinct[0], edges[1:], np.inf],
        )
    first = distinct[0] if filled[0] == 0 else edges[0]
    bounds = scale([first, *edges[1:], np.inf])
    if len(filled) <= max(used) - min(used):
        # Medians keep a long tail in check.
        positions, centres = bin_centres(bounds[:-1]), bin_centres(scale([first, *coarse.edges[name][1:]]))
        positions[filled] = scale([np.quantile(values[bins == index], 0.5, method="lower") for index in filled])
        return positions, centres, _typical_step(centres), bounds
    if len(distinct) <= FEW_VALUES:
        known = means(np.searchsorted(distinct, values))
    else:
        known = mean_normal_scores(counts[filled])
    # Bins that take no part lie one step further out.
    every = np.arange(len(edges))
    positions = np.interp(every, filled, known) + _typical_step(known) * (every - every.clip(filled[0], filled[-1]))
    share = counts.clip(min=1e-9 * counts.max())
    unit = _typical_step(np.bincount(parents, share * positions) / np.bincount(parents, share))
    return positions, np.arange(len(centres), dtype=np.float64), unit, bounds


def mean_normal_scores(counts: Array) -> Floats:
    """The mean of a standard normal number in adjacent intervals with these contents: (φ(low) − φ(high)) / share."""
    normal, shares = NormalDist(), counts / counts.sum()
    densities = [normal.pdf(normal.inv_cdf(fraction)) for fraction in np.cumsum(shares)[:-1].clip(1e-12, 1 - 1e-12)]
    return np.asarray(-np.diff([0, *densities, 0]) / shares, np.float64)


def _typical_step(positions: Array) -> float:
    return float(np.median(np.diff(positions))) if len(positions) > 1 else 1.0


def parent_bins(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> list[Array]:
    """For each control, the `coarse` bin of each of the finer `edges`."""
    return [np.searchsorted(coarse.edges[name], cuts, "right") - 1 for name, cuts in edges.items()]


def parent_cells(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> Array:
    """The `coarse` cell of each cell of the finer `edges`."""
    return np.arange(coarse.size).reshape(coarse.shape)[np.ix_(*parent_bins(coarse, edges))].ravel()


def _refined(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> Regions:
    parents = parent_cells(coarse, edges)

    def children(cells: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.flatnonzero(np.isin(parents, cells)).tolist())

    return Regions(edges, {name: children(cells) for name, cells in coarse.signal.items()}, children(coarse.excluded))
