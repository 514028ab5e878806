"""The predicted events as files."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import IDENTITY, SIGNAL_REGION, Columns, length, weights
from coffea_abcdnn.validation import Assessment

__all__ = ["write_events"]


def write_events(result: Assessment, folder: Path) -> None:
    """Write events/REGION.parquet for each signal region, and events.root with all of them."""
    storage.write_root(folder / "events.root", map(_without_false_counters, _tables(result, folder / "events")))


def _without_false_counters(events: Columns) -> Columns:
    """NanoEvents takes `nb` for the length of a collection if there is a column `b` or `b_ht`."""
    collections = {name.split("_")[0] for name in events}
    return {
        f"value_{name}" if name[:1] == "n" and name[1:] in collections else name: each for name, each in events.items()
    }


def _tables(result: Assessment, folder: Path) -> Iterator[Columns]:
    """Write each region's Parquet file, and hand its events on."""
    for number, region in enumerate(result.predictions):
        events = result.predictions[region].events()
        events |= {name: each.values(events) for name, each in result.binnings.items() if name not in result.features}
        if result.eras is not None:
            by_era = (result.eras.shares(events).T * weights(events)).astype(np.float32)
            events |= {f"weight_{era}": each for era, each in zip(result.eras.luminosities, by_era, strict=True)}
        if len(result.predictions) > 1:
            events[SIGNAL_REGION] = np.full(length(events), number, np.int32)
        if IDENTITY[-1] not in events:
            events[IDENTITY[-1]] = np.arange(length(events), dtype=np.uint64)
        events |= {name: np.zeros(length(events), np.uint32) for name in IDENTITY if name not in events}
        storage.write_parquet(folder / f"{storage.file_name(region)}.parquet", events)
        yield events
