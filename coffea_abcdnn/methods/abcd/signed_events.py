"""The signed events that a perturbation adds to a sample."""

from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import (
    IDENTITY,
    WEIGHT,
    Array,
    Columns,
    Floats,
    length,
    row_hashes,
    scaled,
    take,
    weights,
)
from coffea_abcdnn.core.regions import Regions, in_cells
from coffea_abcdnn.methods.abcd.randomness import uniforms
from coffea_abcdnn.methods.abcd.target import needed_columns

__all__ = ["SignedEvents", "added_events", "hashed", "merged"]

_HASH = "\0hash"  # a column that no user's can be


@dataclass(frozen=True)
class SignedEvents:
    """Events with signed weights, in which an event and its varied copy share all random choices.

    Attributes:
        table: Their features, controls and `weight`.
        cells: Each one's cell of the refined grid.
        hashes: A hash of each one's identity.
    """

    table: Columns
    cells: Array
    hashes: Array

    def rows(self, rows: Array) -> "SignedEvents":
        """The events at these positions."""
        return SignedEvents(take(self.table, rows), self.cells[rows], self.hashes[rows])

    def uniform(self, stream: int) -> Floats:
        """A uniform number for each event. Stream 0 decides `thinned`."""
        return uniforms(self.hashes, stream + 1)[stream]

    def thinned(self, most: float, *, by_cell: bool = False) -> "SignedEvents":
        """About `most` events at most, in all or in each cell, with weights that make up for the others.

        Thinned events cannot be thinned again.
        """
        counts = np.bincount(self.cells)[self.cells] if by_cell else np.full(len(self.cells), len(self.cells))
        chances = (most / counts).clip(max=1)
        rows = np.flatnonzero(self.uniform(0) < chances)
        kept = self.rows(rows)
        return replace(kept, table=scaled(kept.table, 1 / chances[rows]))


def added_events(added: Columns | None, grid: Regions, names: tuple[str, ...], key: str) -> SignedEvents | None:
    """The checked columns `names` of what the perturbation `key` has `added` to the control regions of `grid`."""
    if added is None:
        return None
    needed_columns(in_cells(added, grid, grid.control), names, key)
    # A table that names no events is taken as a sample followed by its varied copy.
    numbers = np.arange(length(added)) % max(1, length(added) // 2)
    return merged(in_cells(hashed(added, numbers, names), grid, grid.control), grid, names)


def hashed(table: Columns, numbers: Array, names: tuple[str, ...]) -> Columns:
    """The named columns and weights, with a hash of each event's identity, or of `numbers` if it has none."""
    # Simulation sometimes gives all its events one number.
    named = "event" in table and 10 * len(np.unique(table["event"][:1000])) >= min(len(numbers), 1000)
    hashes = row_hashes([table[name] for name in IDENTITY if name in table] if named else [numbers])
    return {name: np.asarray(table[name]) for name in names} | {WEIGHT: weights(table), _HASH: hashes}


def merged(table: Columns, grid: Regions, names: tuple[str, ...]) -> SignedEvents | None:
    """A `hashed` table with the copies of an event that differ only in weight as one row, or None if it is empty."""
    whole_row = row_hashes(table[name] for name in names) ^ table[_HASH]
    _, first, inverse = np.unique(whole_row, return_index=True, return_inverse=True)
    sums = np.bincount(inverse, table[WEIGHT], len(first))
    left = np.flatnonzero(abs(sums) > 1e-9 * abs(table[WEIGHT][first]))
    kept = take(table, first[left]) | {WEIGHT: sums[left]}
    hashes = kept.pop(_HASH)
    return SignedEvents(kept, grid.cells(kept), hashes) if len(left) else None
