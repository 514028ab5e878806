"""The signal windows, whose data are blind, and the sidebands around them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.columns import SIGNAL_REGION, Array, Columns, in_precision_of, length
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.intervals import parse_interval

__all__ = ["SIDEBANDS", "WINDOW", "Limits", "Range", "Windows"]

WINDOW = SIGNAL_REGION
"""The column that numbers an event's window from 0."""
SIDEBANDS = -1
"""Its value outside all windows. It is also the sidebands' place in arrays that list the windows first."""

Limits = str | Sequence[float | None]


class Range(NamedTuple):
    """low ≤ value ≤ high, or < high if it is not `closed`."""

    low: float
    high: float
    closed: bool

    @classmethod
    def of(cls, column: str, limits: Limits) -> "Range":
        """From [low, high], where None leaves a side open, or from a text such as "3+" or "90 <= m < 140"."""
        if isinstance(limits, str):
            return cls(*parse_interval(limits), closed=False)
        low, high = limits
        own = cls(-math.inf if low is None else low, math.inf if high is None else high, closed=True)
        if (low is None and high is None) or not own.low < own.high:
            raise InputError(f"signal_region.{column} is [low, high] with low < high. One of them may be null.")
        return own

    def holds(self, values: Array) -> Array:
        """A mask of the `values` in the range."""
        low, high = in_precision_of(values, [self.low, self.high])
        return np.asarray((values >= low) & (values <= high if self.closed else values < high))


@dataclass(frozen=True)
class Windows:
    """By name, each window's range of each of its columns. Where windows overlap, the first takes the event."""

    ranges: Mapping[str, Mapping[str, Range]]

    @classmethod
    def of(cls, given: Mapping[str, Limits | Mapping[str, Limits]]) -> "Windows":
        """From one window's limits by column, which is then called "signal", or from several such by name."""
        named = {name: each for name, each in given.items() if isinstance(each, Mapping)}
        single = {name: each for name, each in given.items() if not isinstance(each, Mapping)}
        boxes = named or {"signal": single}
        if (named and single) or not all(boxes.values()):
            raise InputError(
                "Mixing needs a `signal_region` to keep blind, and normalises to the events outside it. Write, for "
                "example, method: {name: mixing, signal_region: {m1: [90, 150], m2: [80, 140]}}, or several such "
                "windows by name."
            )
        return cls({name: {key: Range.of(key, each) for key, each in box.items()} for name, box in boxes.items()})

    def __len__(self) -> int:
        return len(self.ranges)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that any window cuts on."""
        return tuple(dict.fromkeys(column for box in self.ranges.values() for column in box))

    def on(self, columns: Collection[str]) -> "Windows":
        """The wider windows that cut on these `columns` alone, for where the others are not computed yet."""
        return Windows({name: {k: v for k, v in box.items() if k in columns} for name, box in self.ranges.items()})

    def index(self, table: Columns) -> Array:
        """The number of each event's window, or `SIDEBANDS`."""
        index = np.full(length(table), SIDEBANDS, np.int8)
        for number, box in reversed(list(enumerate(self.ranges.values()))):
            index[np.all([np.ones(len(index), bool), *(each.holds(table[key]) for key, each in box.items())], 0)] = (
                number
            )
        return index

    def distance(self, table: Columns, widths: Mapping[str, float]) -> Array:
        """Each event's Euclidean distance from the nearest window, with each column in units of its `widths`."""

        def beyond(column: str, limits: Range) -> Array:
            values = table[column].astype(np.float64)
            return np.asarray((values - values.clip(limits.low, limits.high)) / widths[column])

        distances = [np.linalg.norm([beyond(*each) for each in box.items()], axis=0) for box in self.ranges.values()]
        return np.asarray(np.min(distances, axis=0))
