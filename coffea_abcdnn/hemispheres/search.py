"""Donors for every recipient: categories, their merging, and the distance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres.matching import CATEGORIES, Keys
from coffea_abcdnn.hemispheres.tree import NONE, Tree

__all__ = ["Index", "Neighbours"]

_USUAL_K = 10  # categories merge alike for every k up to this, so that the named sets agree on their ranks


@dataclass(frozen=True)
class Neighbours:
    """Library hemispheres and their squared distances, as (recipients, k), nearest first.

    `available` says how many each recipient has. An empty hemisphere has none, and needs none.
    """

    donors: Array
    squares: Array
    available: Array

    def at(self, rows: Array, k: Array) -> tuple[Array, Array, Array]:
        """The k-th donors, their distances and their ranks. Ranks start again at 1 where donors run out."""
        available = self.available.take(rows)
        rank = k.astype(np.int16)
        if (short := available < k).any():
            rank[short] = (k[short] - 1) % available[short].clip(min=1) + (available[short] > 0)
        cells = rows * self.donors.shape[1] + (rank - 1).clip(min=0)
        return self.donors.take(cells), np.sqrt(self.squares.take(cells)), rank


class Index:
    """The search over a library's keys. It builds the tree of a category when first asked for it.

    The squared distance is d² = Σ_v (x_v − x'_v)² / Var(x_v), with each variance taken within the category.

    `least` is the smallest number of jets, and of tags, in any of the library's events.
    """

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        # Hemispheres go in the order of their owners, which settles ties the same way for any order of the input.
        events = np.argsort(keys.hashes).astype(np.int32)
        ordered: Array = (2 * events[:, None] + np.arange(2, dtype=np.int32)).ravel()
        self._members = {code: ordered[rows] for code, rows in _groups(keys.categories[ordered])}
        jets, tags = np.divmod(keys.categories, CATEGORIES)
        self.least = tuple(int((count[::2] + count[1::2]).min(initial=CATEGORIES)) for count in (jets, tags))
        self._trees: dict[tuple[int, ...], tuple[Tree, Array]] = {}

    def pool(self, code: int, k: int) -> tuple[int, ...]:
        """The categories that a recipient draws from: its own and, while they are too few, the nearest others.

        A donor has no fewer jets or tags than its recipient, unless it alone has as many as a whole
        event of the library needs. So a mixed event passes the cuts on both counts.
        """
        jets, tags = divmod(code, CATEGORIES)
        allowed = []
        for other in self._members:
            n_jets, n_tags = divmod(other, CATEGORIES)
            if n_jets >= min(jets, self.least[0]) and n_tags >= min(tags, self.least[1]):
                allowed.append((n_tags < tags, abs(n_tags - tags), abs(n_jets - jets), other))
        pool: list[int] = []
        for *_, other in sorted(allowed):
            if sum(len(self._members[taken]) for taken in pool) < 2 * (max(k, _USUAL_K) + 1):
                pool.append(other)
        return tuple(sorted(pool))

    def search(self, categories: Array, values: Array, banned: Array, k: int) -> Neighbours:
        """The k nearest donors of each recipient, leaving out the events whose owners are in its row of `banned`."""
        if len(self.keys.owners) <= k and len(categories):
            raise InputError(f"The library has {len(self.keys.owners)} events: too few for neighbour number {k}.")
        donors, squares = np.empty((len(categories), k), np.int32), np.empty((len(categories), k), np.float32)
        available = np.where(categories > 0, k, 0).astype(np.int16)
        donors[categories == 0], squares[categories == 0] = NONE, 0
        for code, rows in _groups(categories):
            if pool := self.pool(code, k):
                tree, scale = self._tree(pool)
                tree.query(values.take(rows, axis=0) * scale, banned.take(rows, axis=0), rows, donors, squares)
            else:
                donors[rows] = NONE
            short = rows[donors[rows, -1] == NONE]
            available[short] = (donors[short] != NONE).sum(axis=1)
        return Neighbours(donors, squares, available)

    def _tree(self, pool: tuple[int, ...]) -> tuple[Tree, Array]:
        if pool not in self._trees:
            members: Array = np.concatenate([self._members[code] for code in pool])
            values = self.keys.values.take(members, axis=0)
            spread = np.array([column.std(dtype=np.float64) if np.ptp(column) else np.inf for column in values.T])
            scale = (1 / spread).astype(np.float32)
            values *= scale
            self._trees[pool] = Tree(values, members, self.keys.owners.take(members >> 1, axis=0)), scale
        return self._trees[pool]


def _groups(categories: Array) -> Iterator[tuple[int, Array]]:
    """The rows of each category but that of empty hemispheres."""
    order, counts = np.argsort(categories, kind="stable"), np.bincount(categories)
    ends = np.cumsum(counts)
    for code in np.flatnonzero(counts[1:]) + 1:
        yield int(code), order[ends[code - 1] : ends[code]]
