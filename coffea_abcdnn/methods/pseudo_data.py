"""Pseudo-data as a stand-in for the data, with open signal regions: what every method does alike with them.

A table of pseudo-data has all mixes of each recipient, and the columns `MIXED_SET` and `MIXED_SETS`. It is divided by
recipient into independent sets. A method predicts each set from one mix of each recipient, which is a sample like the
data, and the prediction is compared with all mixes in the signal region.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import (
    IDENTITY,
    MIXED_SET,
    MIXED_SETS,
    Array,
    Columns,
    row_hashes,
    scaled,
    scramble,
    take,
    weights,
)
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Closure

__all__ = ["PseudoData", "first_mixes", "mixes", "set_count", "set_numbers", "shows_yield"]

_MOST_SETS = 10  # by default; more events make the sets larger
_MOST_STAYING = 0.75


@dataclass(frozen=True)
class PseudoData:
    """A method's predictions of independent pseudo-data sets.

    Args:
        closures: By signal region, each set's prediction there, and all of its mixes as `observed`.
        shared: Whether those predictions have an input in common, whose noise does not average out.
    """

    closures: Mapping[str, Sequence[Closure]]
    shared: bool = False


def mixes(table: Columns) -> Array:
    """For each row of pseudo-data, the number of its recipient's mixes. That is 1 for events that are not mixed."""
    return np.maximum(table[MIXED_SETS], 1)


def first_mixes(table: Columns) -> Columns:
    """One mix of each recipient in a `table` of pseudo-data, with the weight of all."""
    table = take(table, table[MIXED_SET] == 0)
    if len(np.unique(_recipients(table))) < len(table[MIXED_SET]):
        raise InputError(
            "The pseudo-data hold several events with the same numbers, which are not marked as mixes of one "
            "recipient. Write a recipient's mixes to one file with `write_events`. If these numbers do not identify "
            "events, set `event_numbers: false` on the sample."
        )
    return {name: each for name, each in scaled(table, mixes(table)).items() if name not in (MIXED_SET, MIXED_SETS)}


def set_count(pseudo_data: float, data: float, wanted: int | None) -> int:
    """The `wanted` number of sets, or as many as have the data's size, from the effective sizes of the two."""
    return wanted or int(np.clip(round(pseudo_data / data), 1, _MOST_SETS))


def set_numbers(table: Mapping[str, Array], count: int) -> Array:
    """Which of `count` sets each row of a `table` belongs to. A recipient's mixes stay together."""
    return np.asarray(scramble(_recipients(table)) % np.uint64(count)).astype(np.intp)


def shows_yield(inside: Columns) -> bool:
    """Whether the yield of the pseudo-data `inside` a signal region may be compared with a prediction.

    Mixing keeps the numbers of jets and tags. So in a region that those define, it leaves the recipients' own yield,
    which is the blind one if they are the data. That shows as mixes that lie in the region together.
    """
    if not inside[MIXED_SETS].any():
        return True
    groups, weight = np.unique(_recipients(inside), return_inverse=True)[1], abs(weights(inside))
    together, others = weight @ (np.bincount(groups)[groups] - 1), weight @ (mixes(inside) - 1)
    return bool(together < _MOST_STAYING * others)


def _recipients(table: Mapping[str, Array]) -> Array:
    run, block, event = (table[name].astype(np.uint64) for name in IDENTITY)
    return row_hashes([run, block, event >> np.uint64(32), event & np.uint64(0xFFFFFFFF)])
