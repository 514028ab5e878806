"""Random numbers that depend on an event alone, and the draw of the cell that it is sent to."""

from collections.abc import Sequence

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, row_hashes, scramble
from coffea_abcdnn.core.regions import Regions

__all__ = ["assign", "drawn_cells", "event_hashes", "uniforms"]


def event_hashes(table: Columns, features: Sequence[str], grid: Regions, seed: Sequence[int]) -> Array:
    """A random 64-bit number for each event, which depends on its features, its cell and the seed, not on its row.

    Adding a few events then leaves the others' random choices alone, so two trainings differ by little more than
    those events' effect. Events with the same values are numbered, and so get different numbers.
    """
    hashes = row_hashes([*(table[name] for name in features), grid.cells(table)])
    order = np.argsort(hashes, kind="stable")
    repeats = np.empty(len(order), np.uint64)
    repeats[order] = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    key = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    return np.asarray(scramble(scramble(hashes ^ key) + repeats))


def uniforms(hashes: Array, count: int) -> list[Floats]:
    """`count` independent uniform numbers in [0, 1) for each hash."""
    numbers = []
    for _ in range(count):
        hashes = scramble(hashes)
        numbers.append((hashes >> np.uint64(11)) / 2.0**53)
    return numbers


def assign(shares: Floats, pick: Floats, even_share: float, *, one_cell: bool = True) -> tuple[Array, Array, Floats]:
    """Send rows to the K cells of a signal region.

    Args:
        shares: The share sₖ of the region's yield in each cell of the grid.
        pick: A uniform number for each row.
        even_share: ε: a row goes to cell k with the chance (1 − ε) sₖ + ε/K, which favours rare cells.
        one_cell: If False, each row goes to every cell instead, one cell after another.

    Returns:
        For each pair of a row and a cell: the row, the cell, and the chance that the pair had.
    """
    rows, cells = np.arange(len(pick)), np.flatnonzero(shares)
    if not one_cell:
        return np.tile(rows, len(cells)), np.repeat(cells, len(rows)), np.ones(len(rows) * len(cells))
    chances = (1 - even_share) * shares[cells] / shares.sum() + even_share / len(cells)
    chosen = np.searchsorted(np.cumsum(chances)[:-1], pick)
    return rows, cells[chosen], chances[chosen]


def drawn_cells(cells: Array, parts: Array, pick: Floats) -> Array:
    """One of `cells` for each event, in proportion to its (cells, events) weights `parts`. `pick` is uniform."""
    running = abs(parts).cumsum(axis=0)
    return np.asarray(cells[(running[:-1] < pick * running[-1]).sum(axis=0)])
