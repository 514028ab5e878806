"""Donors: the keys of all hemispheres in memory, and their jets in memory or in files."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres.halves import Halves
from coffea_abcdnn.hemispheres.matching import Keys
from coffea_abcdnn.hemispheres.search import Index

__all__ = ["KIND", "MAX_EVENTS", "Library"]

KIND = "hemisphere library"
MAX_EVENTS = 100_000_000


@dataclass(frozen=True, eq=False)
class Library:
    """Donors. The search always covers all of them, so it is exact however their jets are divided.

    Attributes:
        keys: What the search knows of each hemisphere.
        shards: The jets: in memory, or as the files that `Hemispheres.save` wrote.
        sizes: The number of hemispheres in each shard.
    """

    keys: Keys
    shards: Sequence[Halves | str]
    sizes: Sequence[int]

    def __post_init__(self) -> None:
        if len(self.keys.owners) > MAX_EVENTS:
            raise InputError(f"The library has {len(self.keys.owners):,} events; the limit is {MAX_EVENTS:,}.")

    @classmethod
    def open(cls, parts: Iterable["storage.Location | Library"]) -> "Library":
        """A library of several saved `Hemispheres`. Their jets stay in the files, which are read one at a time.

        Args:
            parts: The paths or URLs that `Hemispheres.save` wrote, or libraries.

        Returns:
            One library, in which the search is over all the parts.
        """
        if isinstance(parts, str | os.PathLike) or not (parts := list(parts)):
            raise InputError("Give a list of one or more files.")
        opened = [part if isinstance(part, Library) else cls._of_file(os.fspath(part)) for part in parts]
        return cls(
            Keys.concatenate([part.keys for part in opened]),
            [shard for part in opened for shard in part.shards],
            [size for part in opened for size in part.sizes],
        )

    @classmethod
    def _of_file(cls, file: str) -> "Library":
        keys = storage.load(file, KIND)["keys"]
        return cls(keys, [file], [len(keys.categories)])

    @cached_property
    def index(self) -> Index:
        """The search trees."""
        return Index(self.keys)

    def fetch(self, donors: Array) -> tuple[Halves, Array]:
        """Read the jets of some donors.

        Args:
            donors: Their places in the library, or a negative number for none.

        Returns:
            Hemispheres among which they are, and their places there. Negative ones stay so.
        """
        if len(self.shards) == 1:
            return self._shard(0), donors
        wanted = np.zeros(sum(self.sizes) + 1, bool)
        wanted[donors] = True
        ends = np.cumsum(self.sizes)
        rows = (np.flatnonzero(wanted[end - size : end]) for size, end in zip(self.sizes, ends, strict=True))
        parts = [self._shard(rank).take(each) for rank, each in enumerate(rows) if len(each) or not rank]
        places = np.cumsum(wanted, dtype=np.int32) - 1
        places[-1] = -1
        return Halves.concatenate(parts), places[donors]

    def _shard(self, rank: int) -> Halves:
        shard = self.shards[rank]
        if isinstance(shard, Halves):
            return shard
        stored, start = storage.load(shard, KIND), sum(self.sizes[:rank])
        if not np.array_equal(stored["keys"].owners, self.keys.owners[start // 2 : (start + self.sizes[rank]) // 2]):
            raise InputError(f"{shard} has changed since its library was opened.")
        return Halves.from_plain(stored["halves"])
