"""Events as the flow sees them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, weights
from coffea_abcdnn.core.regions import Regions

__all__ = ["Events"]


@dataclass(frozen=True)
class Events:
    """Weighted events on the grid of control variables. They are kept in random order, so any run is a fair sample.

    Attributes:
        points: (events, features).
        weights: They may be negative.
        cells: Each event's cell of the grid.
    """

    points: Array
    weights: Array
    cells: Array

    @classmethod
    def of(cls, table: Columns, features: Sequence[str], grid: Regions) -> "Events":
        """The columns `features` of a `table`, with each event's weight and its cell of `grid`."""
        points = np.stack([table[name] for name in features], axis=1)
        return cls(points, weights(table).astype(np.float32), grid.cells(table).astype(np.int32))

    def rows(self, rows: Array | slice) -> "Events":
        """The events at these positions."""
        return Events(self.points[rows], self.weights[rows], self.cells[rows])

    def of_cell(self, cell: int) -> "Events":
        """The events in one cell."""
        return self.rows(np.flatnonzero(self.cells == cell))

    def filled_cells(self) -> Array:
        """The cells that hold any event."""
        return np.flatnonzero(np.bincount(self.cells))

    @staticmethod
    def joined(*parts: "Events") -> "Events":
        """The parts, one after another."""
        fields = zip(*((part.points, part.weights, part.cells) for part in parts), strict=True)
        return Events(*map(np.concatenate, fields))
