"""Refuse a sample that holds blind events of the data, and would show them."""

from collections.abc import Collection, Mapping
from functools import partial

import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, Array, Columns, concatenate, length, row_hashes, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing.analysis import Analysis, Mapper
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW

__all__ = ["refuse_blind_events"]

_JETS = 3  # the hardest, which another selection of jets keeps too
_MOST_EVENTS = 2_000_000  # of the blind ones; their fingerprints travel to every worker
_NEAR = 0.1  # in η and φ
_LEAST_ALIGNED = 0.3


def refuse_blind_events(
    data: Sharded, others: Mapping[str, Sharded], numbered: Collection[str], analysis: Analysis, map: Mapper
) -> None:
    """An event is the same if its hardest jets are, or if its numbers are and its leading jet points the same way.

    Args:
        data: The data.
        others: Every other sample, by name.
        numbered: Those of them whose event numbers mean what the data's do.
        analysis: What tells an event's window.
        map: Runs the tasks.

    Raises:
        InputError: If any of the `others` has an event that lies in a signal window of the data.
    """
    if not others:
        return
    blind = concatenate(map(partial(_blind, analysis), list(data.batches()), None))
    blind = take(blind, slice(None, None, 1 + length(blind) // _MOST_EVENTS))
    for name, sample in others.items() if length(blind) else ():
        same, numbers, aligned = np.sum(list(map(partial(_matches, blind), list(sample.batches()), None)), axis=0)
        # Unrelated files can be numbered alike, but then their jets are not aligned.
        if same or (name in numbered and aligned > _LEAST_ALIGNED * numbers):
            raise InputError(
                f"The sample {name!r} holds blind events of the data: it would unblind them. "
                "Make the selections in the processor's `jets` exclusive."
            )


def _fingerprints(events: Hemispheres) -> Columns:
    halves = events.halves
    starts, counts = halves.offsets[:-1:2], np.diff(halves.offsets[::2])
    columns = [np.r_[np.asarray(halves.jets[name], np.float32), np.float32(0)] for name in ("pt", "eta", "phi")]
    order = np.r_[np.lexsort([-columns[0][:-1], np.arange(len(events)).repeat(counts)]), -1]
    hardest = [each[order[np.where(rank < counts, starts + rank, -1)]] for rank in range(_JETS) for each in columns]
    numbers = row_hashes(halves.ids[name][::2] for name in IDENTITY)
    return {"jets": row_hashes(hardest), "numbers": numbers, "eta": hardest[1], "phi": hardest[2], "filled": counts > 0}


def _blind(analysis: Analysis, batch: Sharded) -> Columns:
    events = batch.load()
    rows, table = analysis.tabulate(events)
    return _fingerprints(events.take(rows[table[WINDOW] != SIDEBANDS]))


def _matches(blind: Columns, batch: Sharded) -> Array:
    """How many events have a blind one's jets, how many its numbers, and how many of the latter its leading jet."""
    own = concatenate(_fingerprints(shard.load()) for shard in batch.shards)  # They may differ in their fields.
    _, here, there = np.intersect1d(own["numbers"], blind["numbers"], return_indices=True)
    turn = (own["phi"][here] - blind["phi"][there] + np.pi) % (2 * np.pi) - np.pi
    aligned = np.hypot(own["eta"][here] - blind["eta"][there], turn) < _NEAR
    return np.array([np.sum(np.isin(own["jets"], blind["jets"]) & own["filled"]), len(here), aligned.sum()])
