"""Flat event tables: a dict of equally long numpy arrays."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coffea_abcdnn.core.errors import InputError, suggest

__all__ = [
    "CATEGORY",
    "ERA",
    "IDENTITY",
    "MIXED_SET",
    "MIXED_SETS",
    "RESERVED",
    "SELECTED",
    "SIGNAL_REGION",
    "SUBTRACTED",
    "WEIGHT",
    "Array",
    "Columns",
    "Floats",
    "check_within_bounds",
    "column",
    "concatenate",
    "effective_size",
    "in_precision_of",
    "is_weight",
    "length",
    "matrix",
    "row_hashes",
    "runs",
    "scaled",
    "scramble",
    "take",
    "thinning_chances",
    "varied_weight",
    "weighted_quantiles",
    "weights",
    "without_varied_weights",
]

Array = NDArray[Any]
Floats = NDArray[np.float64]
Columns = dict[str, Array]

WEIGHT = "weight"
IDENTITY = ("run", "luminosityBlock", "event")
SELECTED = "selected"
ERA = "era_index"
"""With `eras`, a column that numbers them from 0 in the config's order. It is −1 in a sample that they share."""
CATEGORY = "category_index"
SUBTRACTED = "subtracted"
"""A column that numbers the subtracted backgrounds from 1, and is 0 for data. It exists only if there are any."""
MIXED_SET, MIXED_SETS = "mixedSet", "mixedSets"
"""In a file of mixed events: which of its recipient's mixes an event is, and how many there are."""
SIGNAL_REGION = "signal_region"
"""The column that numbers several signal regions from 0, where no grid tells them apart."""
RESERVED = (WEIGHT, SELECTED, ERA, CATEGORY, *IDENTITY)


def varied_weight(variation: str) -> str:
    """The column that takes the place of `weight` in a variation such as btagUp."""
    return f"{WEIGHT}:{variation}"


def is_weight(name: str) -> bool:
    """Whether a column is the weight or a variation of it."""
    return name.partition(":")[0] == WEIGHT


def without_varied_weights(table: Mapping[str, Array]) -> Columns:
    return {name: values for name, values in table.items() if name == WEIGHT or not is_weight(name)}


def length(table: Mapping[str, Array]) -> int:
    return len(next(iter(table.values()), ()))


def column(table: Mapping[str, Array], name: str) -> Array:
    if name not in table:
        raise InputError(f"There is no column {name!r}. {suggest(name, table)}")
    return table[name]


def check_within_bounds(table: Mapping[str, Array], name: str, low: float | None, high: float | None) -> None:
    """Refuse control-region events whose feature `name` breaks its bounds. None leaves a side open."""
    values = table[name]
    if outside := (0 if low is None else (values < low).sum()) + (0 if high is None else (values > high).sum()):
        raise InputError(f"{outside} control-region events have {name!r} outside its bounds [{low}, {high}].")


def weights(table: Mapping[str, Array]) -> Floats:
    """The `weight` column, or ones."""
    return np.asarray(table[WEIGHT], np.float64) if WEIGHT in table else np.ones(length(table))


def matrix(table: Mapping[str, Array], names: Iterable[str]) -> Floats:
    """The named columns side by side, as (events, names)."""
    return np.stack([column(table, name) for name in names], axis=1, dtype=np.float64)


def take(table: Mapping[str, Array], rows: Array | slice) -> Columns:
    return {name: values[rows] for name, values in table.items()}


def runs(size: int, most: int) -> Iterator[slice]:
    """`size` rows, at `most` so many at a time."""
    return (slice(start, start + most) for start in range(0, size, most))


def scaled(table: Mapping[str, Array], factor: float | Array) -> Columns:
    """With the weights, and any variations of them, multiplied by `factor`."""
    varied = {
        name: (each * factor).astype(each.dtype) for name, each in table.items() if name != WEIGHT and is_weight(name)
    }
    return {**table, **varied, WEIGHT: weights(table) * factor}


def concatenate(tables: Iterable[Mapping[str, Array]]) -> Columns:
    """Stack tables, keeping the columns that all of them have."""
    first, *rest = tables
    shared = [name for name in first if all(name in table for table in rest)]
    return {name: np.concatenate([table[name] for table in (first, *rest)]) for name in shared}


def scramble(value: Any) -> Any:
    """SplitMix64's output function, for uint64 arrays or, compiled, for one number."""
    value = value + np.uint64(0x9E3779B97F4A7C15)
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def row_hashes(columns: Iterable[Array]) -> Array:
    """One uint64 for each row, equal where all its values are, whatever their types."""
    hashes: Any = np.uint64(0)
    for values in columns:
        hashes = scramble(hashes ^ (values.astype(np.float64) + 0.0).view(np.uint64))
    return np.asarray(hashes)


def in_precision_of(values: Array, edges: Any) -> Array:
    """Edges to compare a column with. In double precision, float32(0.7) would be less than the edge 0.7."""
    return np.asarray(edges, values.dtype if values.dtype.kind == "f" else np.float64)


def effective_size(weight: Array) -> float:
    """(Σw)²/Σw²: the number of unweighted events with the same precision. Zero for no events."""
    squares = float(np.square(weight, dtype=np.float64).sum())
    return float(weight.sum(dtype=np.float64)) ** 2 / squares if squares else 0.0


def thinning_chances(weight: Array, level: float) -> Floats:
    """The chances to keep events, which divided into their weights raise each to `level` times the typical Σw²/Σ|w|.

    Every sum keeps its expectation, and Σw² grows by less than the share `level`.
    """
    sizes = abs(weight).astype(np.float64)
    return np.asarray((sizes * sizes.sum() / (level * sizes @ sizes)).clip(max=1), np.float64)


def weighted_quantiles(values: Array, weight: Array, fractions: Array) -> Array:
    """The first values at which the running sum of signed weights reaches each fraction."""
    order = np.argsort(values)
    reached = np.maximum.accumulate(np.cumsum(weight[order], dtype=np.float64))
    positions = np.searchsorted(reached, fractions * weight.sum(dtype=np.float64))
    return np.asarray(values[order[positions.clip(max=len(order) - 1)]])
