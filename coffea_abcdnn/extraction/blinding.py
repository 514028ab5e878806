"""What keeps the signal regions' data, and their number, out of a blind run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import IDENTITY, Array, Columns, concatenate, length, row_hashes, take
from coffea_abcdnn.core.derived import Derived
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.observables import Observables

__all__ = ["Fingerprints", "Opening", "order_of_magnitude"]

_MOST_FINGERPRINTS = 500_000  # of one sample; they travel to every worker


@dataclass(frozen=True)
class Opening:
    """Which of a signal region's events are unblinded.

    Args:
        fraction: The share of them, chosen by a hash of their identity. A larger share holds every smaller one.
        selection: A cut that they must pass, or None.
    """

    fraction: float
    selection: Derived | None

    @classmethod
    def of(cls, config: AnalysisSettings, observables: Observables) -> "Opening | None":
        """As the config asks, or None while all is blind."""
        if part := config.unblind_part:
            return cls(part.fraction, observables.selection(part.selection) if part.selection else None)
        return cls(1.0, None) if config.unblind else None

    def chosen(self, table: Columns) -> Array:
        """A mask of the events to unblind. `table` must have their identity."""
        chosen = row_hashes(table[name] for name in IDENTITY) / 2.0**64 <= self.fraction
        if self.selection:
            # A blind event must not even raise an error.
            chosen &= np.all([np.isfinite(values) for values in table.values()], axis=0)
            chosen[chosen] = self.selection(take(table, chosen))
        return np.asarray(chosen)


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of the events that another sample has in the blind regions, for workers to look for in the data.

    Args:
        sample: That sample's name.
        names: The columns that are hashed.
        values: The distinct hashes of these columns.
        numbered: The hashes of these columns and the event's number.
        size: The number of events.
        coincidences: The number of pairs of them that have equal values.
    """

    sample: str
    names: tuple[str, ...]
    values: Array
    numbered: Array
    size: int
    coincidences: float

    @classmethod
    def of(cls, sample: str, tables: Iterable[Columns], names: tuple[str, ...]) -> "Fingerprints":
        table = concatenate({name: each[name] for name in (*names, *IDENTITY)} for each in tables)
        table = take(table, slice(None, None, 1 + length(table) // _MOST_FINGERPRINTS))
        values, coincidences = _distinct(table, names)
        return cls(
            sample, names, values, np.unique(_hashes(table, (*names, "run", "event"))), length(table), coincidences
        )

    def check(self, blind: Mapping[str, Array], *, numbered: bool) -> None:
        """Refuse data whose `blind` events are also the sample's. They are `numbered` if their identity is real."""
        size = length(blind)
        if not (size and self.size):
            return
        values, coincidences = _distinct(blind, self.names)
        # Values also agree by chance, about as often between the two sets as within them.
        chance = 2 * (self.coincidences + coincidences + 3) / (self.size**2 + size**2) * self.size * size
        shared = _count_in(values, self.values) > 3 * chance + 5 * math.sqrt(chance) + 2
        if numbered and self.coincidences < 0.01 * self.size:
            shared |= _count_in(_hashes(blind, (*self.names, "run", "event")), self.numbered) > 0
        if shared:
            raise InputError(f"The sample {self.sample!r} holds blind events of the data: it would unblind them.")


def order_of_magnitude(count: int) -> int:
    """The power of ten at or below a count of data, which is too coarse to give the blind events by subtraction."""
    return 10 ** (len(str(count)) - 1) if count else 0


def _hashes(table: Mapping[str, Array], names: Iterable[str]) -> Array:
    """At single precision, which a copy may have been saved in."""
    return row_hashes(
        table[name].astype(np.float32) if table[name].dtype.kind == "f" else table[name] for name in names
    )


def _distinct(table: Mapping[str, Array], names: Iterable[str]) -> tuple[Array, float]:
    values, counts = np.unique(_hashes(table, names), return_counts=True)
    return values, float(counts @ (counts - 1.0) / 2)


def _count_in(values: Array, ordered: Array) -> int:
    return int((ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values).sum())
