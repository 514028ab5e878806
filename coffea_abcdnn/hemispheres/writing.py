"""Mixed events as files that NanoEvents opens."""

import os

import awkward as ak

from coffea_abcdnn import storage
from coffea_abcdnn.core.errors import InputError

__all__ = ["write_events"]


def write_events(location: storage.Location, events: ak.Array) -> None:
    """Write a .root or .parquet file with NanoAOD's names: nJet, Jet_pt, donor1_event and so on.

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
    writers[suffix](location, {name: events[name] for name in events.fields})
