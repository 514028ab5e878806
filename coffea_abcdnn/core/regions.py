"""A grid of control variables, and which of its cells are blind."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, column, in_precision_of, take
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.intervals import Interval, parse_interval

__all__ = ["MAX_CELLS", "NO_CELL", "Cells", "Regions", "in_cells"]

MAX_CELLS = 1000
NO_CELL = -1

Cells = Mapping[str, float | str | Sequence[float | str | None]]
"""Cells by their bins of each control, as {"nj": [9, 10], "nb": "3+"}. A control left out means all its bins."""


@dataclass(frozen=True)
class Regions:
    """A grid of control variables. Its cells are numbered in row-major order. Build one with `Regions.grid`.

    Args:
        edges: Each control's lower edges.
        signal: The cells of each signal region.
        excluded: The cells that take no part.
    """

    edges: dict[str, tuple[float, ...]]
    signal: dict[str, tuple[int, ...]]
    excluded: tuple[int, ...] = ()

    @classmethod
    def grid(
        cls,
        edges: Mapping[str, Sequence[float]],
        signal: Mapping[str, Cells] | None = None,
        exclude: Sequence[Cells] = (),
    ) -> "Regions":
        """Lay out the regions.

        Args:
            edges: Each control's increasing lower edges. Its last bin is open.
            signal: Each signal region's cells; by default the last cell. A bin is named by its lower edge, and
                several by a list or by a range such as "3+", "< 0.1" or "90 <= mass < 140".
            exclude: Cells that take no part, and stay blind.

        Returns:
            The grid, in which every other cell is a control region.
        """
        bare = cls({name: tuple(map(float, values)) for name, values in edges.items()}, {})
        bare._check_edges()
        named = {name: bare.select(cells) for name, cells in (signal or {}).items()}
        named = named or {"signal": (bare.size - 1,)}
        blind = [cell for cells in named.values() for cell in cells]
        if len(set(blind)) < len(blind):
            raise InputError("The signal regions overlap: each cell may belong to one only.")
        excluded = {cell for cells in exclude for cell in bare.select(cells)} - set(blind)
        regions = cls(bare.edges, named, tuple(sorted(excluded)))
        if not regions.control:
            raise InputError("No control region is left: every cell is a signal region or excluded.")
        return regions

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of bins of each control."""
        return tuple(len(values) for values in self.edges.values())

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self.shape)

    @property
    def blind(self) -> tuple[int, ...]:
        """The signal regions' and the excluded cells."""
        return tuple(sorted(set(self.excluded).union(*self.signal.values())))

    @property
    def control(self) -> tuple[int, ...]:
        """The cells whose data may be used."""
        return tuple(sorted(set(range(self.size)) - set(self.blind)))

    @property
    def used(self) -> tuple[int, ...]:
        """The control and signal regions' cells."""
        return tuple(sorted(set(range(self.size)) - set(self.excluded)))

    def cells(self, table: Mapping[str, Array]) -> Array:
        """Sort events into the cells.

        Args:
            table: Events, as columns by name.

        Returns:
            Each one's cell, or NO_CELL if it lies below a first edge or has a NaN control.
        """
        index, inside = np.zeros((), np.int16), np.ones((), bool)
        for name, edges in self.edges.items():
            values = column(table, name)
            cuts = in_precision_of(values, edges)
            index = index * len(edges) + (np.searchsorted(cuts, values, "right") - 1).astype(np.int16)
            inside = inside & (values >= cuts[0])
        return np.where(inside, index, NO_CELL)

    def below(self, table: Mapping[str, Array]) -> Array:
        """Find the events that lie under the grid.

        Args:
            table: Events, as columns by name.

        Returns:
            Whether each is below some control's first edge, whatever its other controls hold.
        """
        firsts = ((column(table, name), edges[0]) for name, edges in self.edges.items())
        return np.asarray(np.any([values < in_precision_of(values, edge) for values, edge in firsts], axis=0))

    def position(self, cell: int) -> tuple[int, ...]:
        """Locate a cell in the grid.

        Args:
            cell: Its number.

        Returns:
            Its bin of each control.
        """
        return tuple(int(index) for index in np.unravel_index(cell, self.shape))

    def label(self, cell: int) -> str:
        """Name a cell.

        Args:
            cell: Its number.

        Returns:
            Its edges, as "7 ≤ nj < 8, nb ≥ 3".
        """
        return ", ".join(
            _bin_label(name, edges, at)
            for (name, edges), at in zip(self.edges.items(), self.position(cell), strict=True)
        )

    def neighbours(self, region: str) -> list[list[int]]:
        """Find the control regions that a signal region is extrapolated from.

        Args:
            region: Its name.

        Returns:
            For each control that has any, the control cells that differ from one of the region's in that control
            alone, and by the fewest bins.
        """
        control, signal = (np.array([self.position(c) for c in cells]) for cells in (self.control, self.signal[region]))
        gaps = abs(control[:, None] - signal)
        along = np.where(gaps == gaps.sum(axis=2, keepdims=True), gaps, np.inf).min(axis=1).T
        return [np.compress(each == each.min(), self.control).tolist() for each in along if np.isfinite(each.min())]

    def holding_out(self, cell: int) -> "Regions":
        """Lay out a closure test.

        Args:
            cell: The control region to predict from the others.

        Returns:
            The grid with that cell as its signal region, and with the real ones excluded.
        """
        return replace(self, signal={self.label(cell): (cell,)}, excluded=self.blind)

    def _check_edges(self) -> None:
        if not self.edges:
            raise InputError("regions needs at least one control variable.")
        for name, edges in self.edges.items():
            if not edges or any(map(math.isnan, edges)) or any(a >= b for a, b in itertools.pairwise(edges)):
                raise InputError(f"The edges of {name!r} must be increasing numbers, not {list(edges)}.")
        if self.size > MAX_CELLS:
            raise InputError(f"The grid has {self.size} regions; the limit is {MAX_CELLS}.")

    def select(self, cells: Cells) -> tuple[int, ...]:
        """Look up cells.

        Args:
            cells: Their bins of each control, as for `grid`.

        Returns:
            Their numbers.
        """
        chosen = {name: list(range(len(edges))) for name, edges in self.edges.items()}
        for name, wanted in cells.items():
            if name not in self.edges:
                raise InputError(f"{name!r} is not a control variable. {suggest(name, self.edges)}")
            chosen[name] = _bins(name, self.edges[name], np.atleast_1d(np.array(wanted, object)).tolist())
        return tuple(int(np.ravel_multi_index(at, self.shape)) for at in itertools.product(*chosen.values()))


def in_cells(table: Columns, regions: Regions, cells: Iterable[int]) -> Columns:
    """The events of `table` in these `cells`. If that is all of them, it is the table itself."""
    inside = np.isin(regions.cells(table), list(cells))
    return table if inside.all() else take(table, inside)


def _bin_label(name: str, edges: Sequence[float], index: int) -> str:
    # As few digits as tell the edges apart, but at least six.
    digits = next(count for count in range(6, 18) if len({f"{edge:.{count}g}" for edge in edges}) == len(edges))
    low, *higher = (f"{edge:.{digits}g}" for edge in edges[index:])
    if not higher:
        return f"{name} ≥ {low}"
    return f"{name} < {higher[0]}" if edges[index] == -math.inf else f"{low} ≤ {name} < {higher[0]}"


def _bins(name: str, edges: Sequence[float], wanted: list[float | str | None]) -> list[int]:
    """The bins that a list of lower edges and ranges means. Two edges with a bin between them could mean either."""
    items, known = [_edge_or_range(item) for item in wanted], ", ".join(f"{edge:.12g}" for edge in edges)
    match items:
        case [*others, float(low), None | math.inf]:
            items = [*others, Interval(low=low)]
        case [None | float() as first, float(high)] if first in (None, -math.inf) and first not in edges:
            items = [Interval(high=high)]
        case [float(low), float(high)] if {low, high} <= {*edges} and abs(edges.index(low) - edges.index(high)) > 1:
            raise InputError(
                f"{name}: [{low:g}, {high:g}] could be two bins or all between them. Write '{low:g} <= {name} < "
                f"{high:g}' for the range, or list each bin as a range of its own."
            )
    bins: set[int] = set()
    for item in items or [None]:
        ends = [end for end in item if math.isfinite(end)] if isinstance(item, Interval) else [item]
        if not set(ends) <= set(edges):
            raise InputError(f"Name bins of {name!r} by their lower edges ({known}), not by {wanted}.")
        inside = [item.low <= edge < item.high if isinstance(item, Interval) else edge == item for edge in edges]
        if not any(inside):
            raise InputError(f"{name}: no bin lies in {wanted}. Add a lower edge to its edges ({known}).")
        bins |= set(np.flatnonzero(inside).tolist())
    return sorted(bins)


def _edge_or_range(item: float | str | None) -> float | Interval | None:
    try:
        return None if item is None else float(item)
    except ValueError:
        return parse_interval(str(item))
