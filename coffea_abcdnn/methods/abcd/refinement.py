"""The grid, split finer where there are events enough.

An open bin such as nj ≥ 9 is more than one step from its neighbour, and a wide bin of a continuous
control hides a trend. Both are modelled at the controls' true values, and summed afterwards.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, column, take, weights
from coffea_abcdnn.core.regions import Regions

__all__ = ["RefinedGrid", "bin_centres", "cell_sizes"]

_LEAST_DATA, _LEAST_SIMULATED = 500, 80  # effective events in each half of a split region
_MOST_CELLS = 16  # control cells, past which nothing more is split
_ROUNDS = 2


@dataclass(frozen=True)
class RefinedGrid:
    """`fine` splits the bins of `coarse`. `positions` holds each control's mean value in each fine bin."""

    coarse: Regions
    fine: Regions
    positions: dict[str, Floats]

    @classmethod
    def choose(cls, regions: Regions, data: Columns, simulation: Columns | None = None) -> "RefinedGrid":
        """Split as far as the data's control regions allow, and the simulation's signal regions too."""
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
        return cls(
            regions, fine, {name: _means(edges, data[name], data["weight"]) for name, edges in fine.edges.items()}
        )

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
        spacing = [
            np.median(np.diff(bin_centres(edges))) if len(edges) > 1 else 1 for edges in self.coarse.edges.values()
        ]
        return [position / step for position, step in zip(self.positions.values(), spacing, strict=True)]


def bin_centres(edges: Sequence[float]) -> Floats:
    """An open bin, at either end, counts as wide as its neighbour."""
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


def _means(edges: Sequence[float], values: Array, weight: Floats) -> Floats:
    bins = _bins(edges, values)
    counts, sums = np.bincount(bins, weight, len(edges)), np.bincount(bins, weight * values, len(edges))
    return np.where(counts > 0, sums / counts.clip(min=1e-300), bin_centres(edges) - 0.5 * _is_whole(values))


def _parent_bins(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> list[Array]:
    return [np.searchsorted(coarse.edges[name], cuts, "right") - 1 for name, cuts in edges.items()]


def _parents(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> Array:
    return np.arange(coarse.size).reshape(coarse.shape)[np.ix_(*_parent_bins(coarse, edges))].ravel()


def _refined(coarse: Regions, edges: dict[str, tuple[float, ...]]) -> Regions:
    parents = _parents(coarse, edges)

    def children(cells: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(np.flatnonzero(np.isin(parents, cells)).tolist())

    return Regions(edges, {name: children(cells) for name, cells in coarse.signal.items()}, children(coarse.excluded))
