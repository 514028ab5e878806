"""The user's analysis of an event, real or mixed: its columns, its score and its region."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, concatenate, length, matrix, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres import Hemispheres, Library, hashing
from coffea_abcdnn.hemispheres.matching import Matching
from coffea_abcdnn.hemispheres.mixer import Mixer

__all__ = ["INSIDE", "OUTSIDE", "SCORE", "Analysis", "Histograms", "Mapper", "added", "serially", "share_of"]

SCORE = "score"
INSIDE, OUTSIDE = 0, 1
_BLOCK = 100_000  # events that the user's code sees at a time

T = TypeVar("T")
R = TypeVar("R")

Histograms = dict[str, Floats]
"""Each feature's (2, bins) sums of weights: INSIDE the signal region and OUTSIDE it."""


class Mapper(Protocol):
    def __call__(self, function: Callable[[T], R], items: Iterable[T], label: str | None = None) -> Iterator[R]: ...


def serially(function: Callable[[T], R], items: Iterable[T], label: str | None = None) -> Iterator[R]:
    return map(function, items)


@dataclass(frozen=True)
class Analysis:
    """`columns(events)` gives the positions of the selected events and their columns.

    `window` is the signal region: low < column < high for each entry, where None leaves a side open.
    A trained `classifier` adds the column `score` from its `inputs`.
    """

    columns: Callable[[ak.Array], tuple[Array, Columns]]
    window: Mapping[str, tuple[float | None, float | None]]
    matching: Matching = field(default_factory=Matching)
    boost: bool = False
    drop_invalid: bool = False
    classifier: Any = None
    inputs: tuple[str, ...] = ()

    def observe(self, events: ak.Array) -> tuple[Array, Columns]:
        """As `columns`, with `weight` and `score`, and all finite."""
        blocks = [(start, self._observe(events[start : start + _BLOCK])) for start in range(0, len(events), _BLOCK)]
        blocks = blocks or [(0, self._observe(events))]
        return np.concatenate([start + rows for start, (rows, _) in blocks]), concatenate(t for _, (_, t) in blocks)

    def inside(self, table: Columns) -> Array:
        chosen = np.ones(length(table), bool)
        for name, (low, high) in self.window.items():
            chosen &= (table[name] > (-np.inf if low is None else low)) & (
                table[name] < (np.inf if high is None else high)
            )
        return chosen

    def histograms(self, events: ak.Array, binnings: Mapping[str, Binning]) -> Histograms:
        table = self.observe(events)[1]
        outside = ~self.inside(table)
        return {
            name: np.bincount(each.index(table) + each.size * outside, table[WEIGHT], 2 * each.size)
            .astype(np.float64)
            .reshape(2, -1)
            for name, each in binnings.items()
        }

    def mixer(self, recipients: Hemispheres, library: Library, k: int) -> Mixer:
        return Mixer(recipients, library, k, boost=self.boost)

    def _observe(self, events: ak.Array) -> tuple[Array, Columns]:
        rows, table = self.columns(events)
        table = {
            **table,
            WEIGHT: np.asarray(table[WEIGHT] if WEIGHT in table else np.asarray(events[WEIGHT])[rows], float),
        }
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
        return rows, table


def added(parts: Iterable[Histograms]) -> Histograms:
    first, *rest = parts
    return {name: sum((part[name] for part in rest), first[name]) for name in first}


def share_of(events: Hemispheres, share: float, seed: int) -> Array:
    """The positions of a random share of the events, drawn from the events themselves."""
    return hashing.draw(events.keys.hashes, 1, share, seed)
