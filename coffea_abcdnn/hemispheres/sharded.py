"""A sample too large for one process: its shards, wherever they are kept."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from coffea_abcdnn import storage
from coffea_abcdnn.hemispheres.library import KIND, Library
from coffea_abcdnn.hemispheres.sample import Hemispheres

__all__ = ["Shard", "Sharded", "release"]

BATCH = 200_000
"""Events that one task mixes at a time. A sample of up to this many is a library in memory."""

_opened: dict[tuple[object, ...], Library] = {}


@dataclass(frozen=True)
class Shard:
    """Some of a sample's events.

    Args:
        source: The hemispheres in memory, the URL of their file, or that file's bytes.
        size: The number of events.
        weight: The sum of their weights, before `scale`.
        checksum: The sum of their hashes, modulo 2⁶⁴.
        scale: A factor on their weights.
    """

    source: Hemispheres | str | bytes
    size: int
    weight: float
    checksum: int
    scale: float = 1.0

    @classmethod
    def of(cls, events: Hemispheres) -> "Shard":
        """The `events`, in memory."""
        return cls(events, len(events), float(events.weight.sum()), int(events.keys.hashes.sum()))

    @classmethod
    def keep(cls, events: Hemispheres, location: str | None) -> "Shard":
        """The `events` as plain data: saved at `location`, or without one, as bytes."""
        content = storage.dumps(events.state(), KIND)
        if location:
            storage.write_bytes(location, content)
        return replace(cls.of(events), source=location or content)

    def derived(self, events: Hemispheres, label: str) -> "Shard":
        """The `events`, kept as these are: in a file beside this one, whose name ends in `label`, or as bytes."""
        return Shard.keep(events, f"{self.source}-{label}" if isinstance(self.source, str) else None)

    def load(self) -> Hemispheres:
        """The events, with their weights scaled."""
        events = self.source
        if isinstance(events, bytes):
            events = Hemispheres.from_state(storage.loads(events, KIND))
        elif isinstance(events, str):
            events = Hemispheres.load(events)
        return events if self.scale == 1 else replace(events, weight=events.weight * self.scale)


@dataclass(frozen=True)
class Sharded:
    """A sample of events, as its `shards`."""

    shards: tuple[Shard, ...]

    @classmethod
    def of(cls, events: Hemispheres) -> "Sharded":
        """The `events`, as one shard in memory."""
        return cls((Shard.of(events),))

    @classmethod
    def joined(cls, samples: Iterable["Sharded"]) -> "Sharded":
        """The events of all the `samples`."""
        return cls(tuple(shard for sample in samples for shard in sample.shards))

    def __len__(self) -> int:
        return sum(shard.size for shard in self.shards)

    def __getstate__(self) -> dict[str, object]:
        return {"shards": self.shards}

    @property
    def small(self) -> bool:
        """Whether it is one batch, which a process may hold whole."""
        return len(self) <= BATCH

    @property
    def weight(self) -> float:
        """The sum of the events' weights."""
        return sum(shard.weight * shard.scale for shard in self.shards)

    @property
    def checksum(self) -> int:
        """A number that depends on every event, and not on how they are divided."""
        return sum(shard.checksum for shard in self.shards) % 2**64

    def batches(self) -> Iterator["Sharded"]:
        """Runs of shards with about BATCH events or fewer."""
        held: list[Shard] = []
        for shard in self.shards:
            if held and shard.size + sum(each.size for each in held) > BATCH:
                yield Sharded(tuple(held))
                held = []
            held.append(shard)
        yield Sharded(tuple(held))

    def load(self) -> Hemispheres:
        """All the events, in memory."""
        return Hemispheres.concatenate(shard.load() for shard in self.shards)

    @property
    def library(self) -> Library:
        """Kept for the next task of this process. Only one large library is, for each takes much of a worker."""
        if self.small:
            return self._in_memory
        key = tuple(shard.source for shard in self.shards)
        if (library := _opened.get(key)) is None:
            release()
            library = _opened[key] = Library.open(
                shard.source if isinstance(shard.source, str) else shard.load().library for shard in self.shards
            )
        return library

    @cached_property
    def _in_memory(self) -> Library:
        return Hemispheres.concatenate(replace(shard.load(), carried={}) for shard in self.shards).library


def release() -> None:
    """Free the large library that this process keeps."""
    _opened.clear()
