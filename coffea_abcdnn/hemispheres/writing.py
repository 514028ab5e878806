"""Mixed events as files that NanoEvents opens."""

import os

import awkward as ak
import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import IDENTITY, MIXED_SET, MIXED_SETS, Columns, row_hashes
from coffea_abcdnn.core.errors import InputError

__all__ = ["write_events"]


def write_events(location: storage.Location, events: ak.Array) -> None:
    """Write a .root or .parquet file with NanoAOD's names: nJet, Jet_pt, donor1_event and so on.

    Mixed events also get `mixedSet`, which numbers the mixes of one recipient from 0, and their count `mixedSets`.

    Args:
        location: A path or an fsspec URL, whose ending chooses the format.
        events: As `Hemispheres.mix` returns them.
    """
    writers = {"root": storage.write_root, "parquet": storage.write_parquet}
    if (suffix := os.fspath(location).rsplit(".", 1)[-1].lower()) not in writers:
        raise InputError(f"Events are written to a .root or a .parquet file, not to {location}.")
    for name in events.fields:
        if nested := [field for field in events[name].fields if events[name, field].ndim > events[name].ndim]:
            raise InputError(f"{name}.{nested[0]} holds lists, which NanoAOD cannot. Remove it with ak.without_field.")
    writers[suffix](location, {name: events[name] for name in events.fields} | _sets(events))


def _sets(events: ak.Array) -> Columns:
    """Number each recipient's mixes, so that a reader can take one of them as pseudo-data."""
    if not {"donor1", *IDENTITY} <= set(events.fields):
        return {}
    hashes = row_hashes(np.asarray(events[name]).astype(np.uint64) % 2**52 for name in IDENTITY)
    order = np.argsort(hashes, kind="stable")
    _, starts, groups, sizes = np.unique(hashes[order], return_index=True, return_inverse=True, return_counts=True)
    numbers, counts = np.empty((2, len(order)), np.int32)
    numbers[order], counts[order] = np.arange(len(order)) - starts[groups], sizes[groups]
    return {MIXED_SET: numbers, MIXED_SETS: counts}
