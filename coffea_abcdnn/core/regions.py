"""A grid of control variables, and which of its cells are blind."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, column
from coffea_abcdnn.core.errors import InputError, suggest

__all__ = ["MAX_CELLS", "OUTSIDE", "Regions", "Selection"]

MAX_CELLS = 1000
OUTSIDE = -1

Selection = Mapping[str, float | Sequence[float]]
"""Cells named by their lower edges, as {"nj": [9, 10], "nb": 3}. A control left out means all its bins."""


@dataclass(frozen=True)
class Regions:
    """Cells are numbered in row-major order. Build one with `Regions.grid`."""

    edges: dict[str, tuple[float, ...]]
    signal: dict[str, tuple[int, ...]]
    excluded: tuple[int, ...] = ()

    @classmethod
    def grid(
        cls,
        edges: Mapping[str, Sequence[float]],
        signal: Mapping[str, Selection] | None = None,
        exclude: Sequence[Selection] = (),
    ) -> "Regions":
        """Bins start at `edges`, and the last is open. By default the last cell is the signal region.

        `signal` names other signal regions. Cells in `exclude` take no part, and stay blind.
        """
        bare = cls({name: tuple(map(float, values)) for name, values in edges.items()}, {})
        bare._check_edges()
        named = {name: bare._select(cells) for name, cells in (signal or {}).items()}
        named = named or {"signal": (bare.size - 1,)}
        blind = [cell for cells in named.values() for cell in cells]
        if len(set(blind)) < len(blind):
            raise InputError("The signal regions overlap: each cell may belong to one only.")
        excluded = {cell for cells in exclude for cell in bare._select(cells)} - set(blind)
        regions = cls(bare.edges, named, tuple(sorted(excluded)))
        if not regions.control:
            raise InputError("No control region is left: every cell is a signal region or excluded.")
        return regions

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(values) for values in self.edges.values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def control(self) -> tuple[int, ...]:
        """The cells whose data may be used."""
        hidden = set(self.excluded).union(*self.signal.values())
        return tuple(cell for cell in range(self.size) if cell not in hidden)

    @property
    def used(self) -> tuple[int, ...]:
        """The control and signal regions' cells."""
        return tuple(sorted(set(range(self.size)) - set(self.excluded)))

    def cells(self, table: Mapping[str, Array]) -> Array:
        """Each event's cell, or OUTSIDE if it lies below a first edge or has a NaN control."""
        index, inside = np.zeros((), np.int16), np.ones((), bool)
        for name, edges in self.edges.items():
            values = column(table, name)
            # Compare in the column's own precision: float32(0.7) is less than the edge 0.7.
            cuts = np.asarray(edges, values.dtype if values.dtype.kind == "f" else np.float64)
            index = index * len(edges) + (np.searchsorted(cuts, values, "right") - 1).astype(np.int16)
            inside = inside & (values >= cuts[0])
        return np.where(inside, index, OUTSIDE)

    def position(self, cell: int) -> tuple[int, ...]:
        return tuple(int(index) for index in np.unravel_index(cell, self.shape))

    def label(self, cell: int) -> str:
        """For example "7 ≤ nj < 8, nb ≥ 3"."""
        return ", ".join(
            f"{name} ≥ {edges[i]:g}" if i == len(edges) - 1 else f"{edges[i]:g} ≤ {name} < {edges[i + 1]:g}"
            for (name, edges), i in zip(self.edges.items(), self.position(cell), strict=True)
        )

    def holding_out(self, cell: int) -> "Regions":
        """The layout that predicts one control region from the others, for validation."""
        excluded = sorted(set(self.excluded).union(*self.signal.values()))
        return replace(self, signal={self.label(cell): (cell,)}, excluded=tuple(excluded))

    def _check_edges(self) -> None:
        if not self.edges:
            raise InputError("regions needs at least one control variable.")
        for name, edges in self.edges.items():
            if not edges or any(map(math.isnan, edges)) or any(a >= b for a, b in itertools.pairwise(edges)):
                raise InputError(f"The edges of {name!r} must be increasing numbers, not {list(edges)}.")
        if self.size > MAX_CELLS:
            raise InputError(f"The grid has {self.size} regions; the limit is {MAX_CELLS}.")

    def _select(self, selection: Selection) -> tuple[int, ...]:
        chosen = {name: list(range(len(edges))) for name, edges in self.edges.items()}
        for name, wanted in selection.items():
            if name not in self.edges:
                raise InputError(f"{name!r} is not a control variable. {suggest(name, self.edges)}")
            edges, values = self.edges[name], set(np.atleast_1d(wanted).tolist())
            if not values or not values <= set(edges):
                known = ", ".join(f"{edge:g}" for edge in edges)
                raise InputError(f"Name bins of {name!r} by their lower edges ({known}), not by {wanted}.")
            chosen[name] = sorted(map(edges.index, values))
        return tuple(int(np.ravel_multi_index(at, self.shape)) for at in itertools.product(*chosen.values()))
