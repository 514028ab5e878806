"""A sample too large for one process: its parts, wherever they are kept."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from coffea_abcdnn import storage
from coffea_abcdnn.hemispheres.library import KIND, Library
from coffea_abcdnn.hemispheres.sample import Hemispheres

__all__ = ["Part", "Sharded", "release"]

BATCH = 200_000
"""Events that one task mixes at a time. A sample of up to this many is a library in memory."""

_opened: dict[tuple[object, ...], Library] = {}


@dataclass(frozen=True)
class Part:
    """Hemispheres in memory, in a file or as that file's bytes, and a factor on their weights."""

    source: Hemispheres | str | bytes
    size: int
    scale: float = 1.0

    @classmethod
    def keep(cls, events: Hemispheres, location: str | None) -> "Part":
        """As plain data: saved at `location`, or without one, as bytes."""
        content = storage.dumps(events.state(), KIND)
        if location:
            storage.write_bytes(location, content)
        return cls(location or content, len(events))

    def load(self) -> Hemispheres:
        events = self.source
        if isinstance(events, bytes):
            events = Hemispheres.from_state(storage.loads(events, KIND))
        elif isinstance(events, str):
            events = Hemispheres.load(events)
        return events if self.scale == 1 else replace(events, weight=events.weight * self.scale)


@dataclass(frozen=True)
class Sharded:
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, events: Hemispheres) -> "Sharded":
        return cls((Part(events, len(events)),))

    def __len__(self) -> int:
        return sum(part.size for part in self.parts)

    def __getstate__(self) -> dict[str, object]:
        return {"parts": self.parts}

    @property
    def small(self) -> bool:
        """Whether it is one batch, which a process may hold whole."""
        return len(self) <= BATCH

    def scaled(self, factor: float) -> "Sharded":
        return Sharded(tuple(replace(part, scale=part.scale * factor) for part in self.parts))

    def batches(self) -> Iterator["Sharded"]:
        """Runs of parts with about BATCH events or fewer."""
        held: list[Part] = []
        for part in self.parts:
            if held and part.size + sum(each.size for each in held) > BATCH:
                yield Sharded(tuple(held))
                held = []
            held.append(part)
        yield Sharded(tuple(held))

    def load(self) -> Hemispheres:
        return Hemispheres.concatenate(part.load() for part in self.parts)

    @property
    def library(self) -> Library:
        """Kept for the next task of this process. Only one large library is, for each takes much of a worker."""
        if self.small:
            return self._in_memory
        key = tuple(part.source for part in self.parts)
        if (library := _opened.get(key)) is None:
            release()
            library = _opened[key] = Library.open(
                part.source if isinstance(part.source, str) else part.load().library for part in self.parts
            )
        return library

    @cached_property
    def _in_memory(self) -> Library:
        return Hemispheres.concatenate(replace(part.load(), carried={}) for part in self.parts).library


def release() -> None:
    """Free the large library that this process keeps."""
    _opened.clear()
