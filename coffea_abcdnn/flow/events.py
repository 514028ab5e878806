"""Events as the flow sees them."""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array

__all__ = ["Events"]


@dataclass(frozen=True)
class Events:
    """`points` is (events, features). Weights may be negative. In random order, any run is a fair sample."""

    points: Array
    weights: Array
    cells: Array

    def rows(self, rows: Array | slice) -> "Events":
        return Events(self.points[rows], self.weights[rows], self.cells[rows])

    def of_cell(self, cell: int) -> "Events":
        return self.rows(np.flatnonzero(self.cells == cell))

    def filled_cells(self) -> Array:
        return np.flatnonzero(np.bincount(self.cells))

    @staticmethod
    def joined(*parts: "Events") -> "Events":
        fields = zip(*((part.points, part.weights, part.cells) for part in parts), strict=True)
        return Events(*map(np.concatenate, fields))
