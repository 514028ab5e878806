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

_MOST_FINGERPRINTS = 300_000  # of one sample; they travel to every worker
_LEAST_PAIRS, _ALIKE = 12, 0.9  # So many unrelated pairs are so strongly correlated once in 10⁴ or less.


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
        # Not the luminosity block: a file's rank may stand in for it, and that changes when files are added.
        chosen = row_hashes([table["run"], table["event"]]) / 2.0**64 <= self.fraction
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
        numbers: The sorted hashes of the events' identities.
        wholes: For each of those, the hash of its values.
        firsts: And its value in the first column.
        size: The number of events.
        coincidences: The number of pairs of them that have equal values.
    """

    sample: str
    names: tuple[str, ...]
    values: Array
    numbers: Array
    wholes: Array
    firsts: Array
    size: int
    coincidences: float

    @classmethod
    def of(cls, sample: str, tables: Iterable[Columns], names: tuple[str, ...]) -> "Fingerprints":
        table = concatenate({name: each[name] for name in (*names, *IDENTITY)} for each in tables)
        table = take(table, slice(None, None, 1 + length(table) // _MOST_FINGERPRINTS))
        values, coincidences = _distinct(table, names)
        numbers, order = np.unique(_hashes(table, IDENTITY), return_index=True)
        wholes, firsts = _hashes(table, names)[order], table[names[0]][order]
        return cls(sample, names, values, numbers, wholes, firsts, length(table), coincidences)

    def check(self, blind: Mapping[str, Array], *, numbered: bool) -> None:
        """Refuse data whose `blind` events are also the sample's. They are `numbered` if their identity is real."""
        size = length(blind)
        if not (size and self.size):
            return
        values, coincidences = _distinct(blind, self.names)
        # Values also agree by chance, about as often between the two sets as within them.
        chance = 2 * (self.coincidences + coincidences + 3) / (self.size**2 + size**2) * self.size * size
        shared = _count_in(values, self.values) > 3 * chance + 5 * math.sqrt(chance) + 2
        if numbered:
            places = np.searchsorted(self.numbers, numbers := _hashes(blind, IDENTITY)).clip(max=len(self.numbers) - 1)
            rows = np.flatnonzero(self.numbers[places] == numbers)
            equal = self.wholes[places[rows]] == _hashes(take(blind, rows), self.names)
            shared |= bool(equal.any()) and self.coincidences < 0.01 * self.size
            # A recalibrated copy has the same numbers and nearly the same values. Numbers alone prove nothing.
            shared |= _rank_correlation(self.firsts[places[rows]], blind[self.names[0]][rows]) > _ALIKE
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


def _rank_correlation(first: Array, second: Array) -> float:
    if len(first) < _LEAST_PAIRS:
        return 0.0
    ranks = [np.unique(values, return_inverse=True)[1] for values in (first, second)]
    return float(np.corrcoef(ranks).flat[1]) if min(each.max() for each in ranks) >= _LEAST_PAIRS / 2 else 0.0


def _count_in(values: Array, ordered: Array) -> int:
    return int((ordered[np.searchsorted(ordered, values).clip(max=len(ordered) - 1)] == values).sum())
