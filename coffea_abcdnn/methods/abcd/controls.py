"""Values of the control variables for predicted events, inside the cell that each was sent to."""

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, weighted_quantiles, weights
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.methods.abcd.refinement import bin_centres

__all__ = ["ControlValues"]

_FRACTIONS = (np.arange(1024) + 0.5) / 1024


class ControlValues:
    """An event keeps its own value of a control if that lies in its new cell's bin, and otherwise draws one.

    The draw is from the source events in that bin, whatever their other controls. A bin with none, such as a blind
    mass window, is filled evenly; if it is open, over the width of its neighbour.
    """

    def __init__(self, grid: Regions, source: Columns) -> None:
        self._grid, self._values = grid, {}
        for name, edges in grid.edges.items():
            values, weight, bins = source[name], abs(weights(source)), self._bins(name, source)
            whole = bool((values == np.rint(values)).all())
            table = [
                weighted_quantiles(values[bins == index], weight[bins == index], _FRACTIONS)
                if (bins == index).any()
                else _evenly(edges, index, whole=whole)
                for index in range(len(edges))
            ]
            small = values.dtype.kind != "f" and abs(np.array(table)).max() < 2**31
            self._values[name] = np.array(table).astype(np.int32 if small else values.dtype)

    def __call__(self, source: Columns, cells: Array, noise: Floats) -> Columns:
        """Each control, for the `source` events sent to `cells`. `noise` is a uniform number for each event."""
        result = {}
        for (name, table), bins in zip(self._values.items(), np.unravel_index(cells, self._grid.shape), strict=True):
            noise, entry = np.modf(noise * len(_FRACTIONS))  # The next control takes the later digits.
            kept = self._bins(name, source) == bins
            result[name] = np.where(kept, source[name].astype(table.dtype), table[bins, entry.astype(int)])
        return result

    def _bins(self, name: str, table: Columns) -> Array:
        return Regions({name: self._grid.edges[name]}, {}).cells(table)


def _evenly(edges: tuple[float, ...], index: int, *, whole: bool) -> Floats:
    """Evenly spaced values in one bin."""
    centre, (low, high) = bin_centres(edges)[index], (*edges, np.inf)[index : index + 2]
    low, high = low if np.isfinite(low) else 2 * centre - high, high if np.isfinite(high) else 2 * centre - low
    if whole and np.ceil(low) < high:
        return np.asarray(np.floor(np.ceil(low) + _FRACTIONS * (np.ceil(high) - np.ceil(low))), np.float64)
    return np.asarray(low + _FRACTIONS * (high - low), np.float64)
