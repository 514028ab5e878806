"""The user's analysis of an event, real or mixed: its columns, its score and its window."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import (
    ERA,
    IDENTITY,
    MIXED_SET,
    MIXED_SETS,
    WEIGHT,
    Array,
    Columns,
    Floats,
    concatenate,
    is_weight,
    matrix,
    take,
)
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres import Hemispheres, hashing
from coffea_abcdnn.hemispheres.kinematics import kinematics
from coffea_abcdnn.hemispheres.matching import Matching
from coffea_abcdnn.methods.mixing.windows import WINDOW, Windows

__all__ = ["HASH", "JETS", "SCORE", "Analysis", "Mapper", "by_hash", "public", "serially", "share_of"]

SCORE = "score"
HASH = "_hash"
"""A working column: the hash of the recorded or simulated event that a row comes from."""
JETS = "_jets"
"""A working column of (events, variables): the jets' `KINEMATICS`."""

_BLOCK = 100_000  # events that the user's code sees at a time
_FARTHEST_FACTOR = 5.0  # a product of scale factors is nearer to 1 than this, on average

T = TypeVar("T")
R = TypeVar("R")


class Mapper(Protocol):
    """Applies a function to each item, on any workers, and gives the results in order."""

    def __call__(self, function: Callable[[T], R], items: Iterable[T], label: str | None = None) -> Iterator[R]: ...


def serially(function: Callable[[T], R], items: Iterable[T], label: str | None = None) -> Iterator[R]:
    """The `Mapper` that works in this process."""
    return map(function, items)


@dataclass(frozen=True)
class Analysis:
    """What is done alike with recorded and with mixed events.

    Args:
        columns: From events to the positions of the selected ones, and their columns.
        windows: The signal windows.
        matching: What hemispheres are matched on.
        boost: Whether donors move along the beam to their recipient's rapidity.
        drop_invalid: Whether to drop events with NaN or infinity, which otherwise stop the run.
        classifier: A trained model with `predict_proba`, which adds the column `score`, or None.
        inputs: The columns that it takes.
    """

    columns: Callable[[ak.Array], tuple[Array, Columns]]
    windows: Windows
    matching: Matching = field(default_factory=Matching)
    boost: bool = False
    drop_invalid: bool = False
    classifier: Any = None
    inputs: tuple[str, ...] = ()

    def observe(self, events: ak.Array, tagged: ak.Array | None = None) -> tuple[Array, Columns]:
        """Run the analysis.

        Args:
            events: Recorded or mixed events.
            tagged: Their jets' tags, if the column `JETS` is wanted.

        Returns:
            The positions of the selected events, and their columns: all finite, and with `weight` and `WINDOW`.
        """
        blocks = [(start, self._observe(events[start : start + _BLOCK])) for start in range(0, len(events), _BLOCK)]
        blocks = blocks or [(0, self._observe(events))]
        rows = np.concatenate([start + rows for start, (rows, _) in blocks])
        table = concatenate(table for _, (_, table) in blocks)
        return rows, table if tagged is None else table | {JETS: kinematics(events["Jet"], tagged)[rows]}

    def tabulate(self, sample: Hemispheres, *, jets: bool = False) -> tuple[Array, Columns]:
        """As `observe`, for a `sample`'s events as they were recorded, with their identity and `HASH`."""
        events = sample.events()
        rows, table = self.observe(events, sample.tags() if jets else None)
        factors = {name: np.asarray(each)[rows] for name, each in sample.carried.items() if is_weight(name)}
        table |= {name: (factor * table[WEIGHT]).astype(np.float32) for name, factor in factors.items()}
        marks = [name for name in (MIXED_SET, MIXED_SETS) if name in sample.carried]
        table |= {name: np.asarray(events[name])[rows] for name in (*IDENTITY, *marks)}
        return rows, table | {HASH: sample.keys.hashes[rows]}

    def histograms(self, table: Columns, binnings: Mapping[str, Binning]) -> dict[str, Floats]:
        """Each feature's sums of weights in `table`, as (windows and then the sidebands, bins)."""
        regions = len(self.windows) + 1
        region = table[WINDOW].astype(np.intp) % regions
        return {
            name: np.bincount(each.index(table) + each.size * region, table[WEIGHT], regions * each.size)
            .astype(np.float64)
            .reshape(regions, -1)
            for name, each in binnings.items()
        }

    def _observe(self, events: ak.Array) -> tuple[Array, Columns]:
        rows, table = self.columns(events)
        given = np.asarray(events[WEIGHT])[rows]
        table = {**table, WEIGHT: np.asarray(table.get(WEIGHT, given), np.float64)}
        if ERA in events.fields:
            table[ERA] = np.asarray(events[ERA])[rows]
        returned, expected = np.nansum(np.abs(table[WEIGHT])), np.abs(given).sum()
        if len(rows) > 100 and not expected / _FARTHEST_FACTOR <= returned <= expected * _FARTHEST_FACTOR:
            raise InputError(f"The {WEIGHT!r} that `process` returns is the whole weight: multiply by events.weight.")
        for name in list(table):
            if not (finite := np.isfinite(table[name])).all():
                if not self.drop_invalid:
                    raise InputError(
                        f"{name!r} is NaN, None or infinite for some {'mixed ' * ('donor1' in events.fields)}events. "
                        "Give such events a value or reject them in the processor, or set `drop_invalid: true`."
                    )
                rows, table = rows[finite], take(table, finite)
        if self.classifier is not None:
            scores = self.classifier.predict_proba(matrix(table, self.inputs))[:, 1] if len(rows) else ()
            table[SCORE] = np.asarray(scores, np.float32)
        return rows, table | {WINDOW: self.windows.index(table)}


def by_hash(tables: Sequence[Columns]) -> Columns:
    """One table in the order of `HASH`, which depends on neither chunks nor files."""
    table = concatenate([each for each in tables if len(each[HASH])] or tables[:1])
    return take(table, np.argsort(table[HASH], kind="stable"))


def public(table: Columns) -> Columns:
    """Without the working columns."""
    return {name: values for name, values in table.items() if name not in (HASH, JETS)}


def share_of(events: Hemispheres, share: float, seed: int) -> Array:
    """The positions of a random `share` of the `events`. It is drawn from their numbers, so a shift keeps it."""
    return hashing.draw(events.keys.owners[:, 0].astype(np.uint64), 1, share, seed)
