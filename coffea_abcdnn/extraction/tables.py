"""From chunks to one normalised table for each dataset, with an account of every dropped event."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import (
    ERA,
    IDENTITY,
    WEIGHT,
    Array,
    Columns,
    concatenate,
    is_weight,
    length,
    row_hashes,
)
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.blinding import order_of_magnitude
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.selection import ChunkSelector, SelectedChunk
from coffea_abcdnn.extraction.weights import WeightSums, normalisation

__all__ = ["DatasetTable", "collect", "cutflow_entry", "era_index", "in_order", "repeated_rows", "repeated_without_run"]

log = logging.getLogger(__name__)

_FIRST_UNBLINDED = 2**40


@dataclass
class DatasetTable:
    """One dataset's selected events, whose weights are final once `normalise` has run."""

    dataset: Dataset
    table: Columns
    dropped: Counter[str]
    sums: list[tuple[str, WeightSums | None]]

    def normalise(self, job: Job, *, blind: bool) -> dict[str, Any]:
        """Scale the weights, and return the dataset's entry in the cutflow."""
        factor, kept = normalisation(self.dataset, self.sums, job.datasets, job.config), length(self.table)
        for name in filter(is_weight, self.table):
            self.table[name] *= factor
        if self.dropped["invalid"]:
            log.warning(
                "%s: dropped %d events that hold NaN, None or infinity.", self.dataset.name, self.dropped["invalid"]
            )
        counts: dict[str, int | None] = {"read": kept + self.dropped.total(), **self.dropped, "kept": kept}
        if blind:  # With the files' sizes, exact counts would give the blind one by subtraction.
            counts |= {"read": None} | {key: order_of_magnitude(self.dropped[key]) for key in ("rejected", "outside")}
        return cutflow_entry(self.dataset, counts, factor)


def collect(job: Job, datasets: Sequence[Dataset], selector: ChunkSelector) -> list[DatasetTable]:
    """Read the `datasets` through the `selector`."""
    collectors = {dataset.key: _Collector(dataset, selector) for dataset in datasets}
    for chunk, selected in job.map_chunks(selector, datasets, "Reading", settings=selector):
        collectors[chunk.dataset].add(chunk, selected)
    collected = [collectors.pop(dataset.key).finish() for dataset in datasets]
    for each in collected if job.config.eras else ():
        each.table[ERA] = np.full(length(each.table), era_index(job.config, each.dataset), np.int8)
    return collected


def era_index(config: AnalysisSettings, dataset: Dataset) -> int:
    """The value of the column `ERA` for a dataset."""
    return -1 if dataset.era is None else list(config.eras).index(dataset.era)


def cutflow_entry(dataset: Dataset, counts: Mapping[str, int | None], scale: float) -> dict[str, Any]:
    """A dataset's part of the cutflow, under its name. It warns of the files that were skipped."""
    for reason in () if dataset.variation else dataset.skipped.values():
        log.warning("Skipped a file. %s", reason)
    files = {"files": len(dataset.read_files), "skipped_files": dataset.skipped}
    name = dataset.sample if dataset.name == dataset.sample else f"{dataset.sample}/{dataset.name}"
    return {name: {"role": dataset.role, **counts, "scale": scale, **files}}


class _Collector:
    """A dataset's chunks, appended as they arrive, so that the events are in memory once."""

    def __init__(self, dataset: Dataset, selector: ChunkSelector) -> None:
        self._dataset, self._regions = dataset, selector.regions
        self._runs: dict[str, list[tuple[np.dtype[Any], bytearray]]] = {}
        self._dropped: Counter[str] = Counter()
        self._sums: list[tuple[str, WeightSums | None]] = []
        self._numbered: Counter[tuple[int, int]] = Counter()

    def add(self, chunk: Chunk, selected: SelectedChunk) -> None:
        self._dropped.update(selected.dropped)
        self._sums.append((chunk.file.url, selected.sums))
        events = selected.events | ({"event": self._numbers(chunk, selected.events)} if selected.unnumbered else {})
        for name, values in events.items():
            runs = self._runs.setdefault(name, [])
            if not runs or runs[-1][0] != values.dtype:
                runs.append((values.dtype, bytearray()))
            runs[-1][1].extend(np.ascontiguousarray(values).data)

    def finish(self) -> DatasetTable:
        dataset, table = self._dataset, {}
        if not self._runs:
            raise InputError(f"No events of {dataset.name!r} can be read. {' '.join(dataset.skipped.values())[:500]}")
        for name, runs in self._runs.items():
            # An empty chunk's columns may be of another type, which would widen the rest.
            pieces = [np.frombuffer(content, kind) for kind, content in runs if content] or [np.empty(0, runs[0][0])]
            table[name] = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        if partial := [name for name, values in table.items() if len(values) != len(table[WEIGHT])]:
            raise InputError(f"The processor returns {partial[0]!r} for only some events of {dataset.name!r}.")
        return DatasetTable(dataset, table, self._dropped, self._sums)

    def _numbers(self, chunk: Chunk, events: Columns) -> Array:
        """Count a file's kept events. Unblinded ones count apart, so that the others keep their numbers."""
        regions, numbers = self._regions, np.zeros(length(events), np.uint64)
        control = np.isin(regions.cells(events), regions.control) if regions else np.ones(len(numbers), bool)
        for first, mask in ((0, control), (_FIRST_UNBLINDED, ~control)):
            numbers[mask] = first + self._numbered[chunk.rank, first] + np.arange(mask.sum())
            self._numbered[chunk.rank, first] += int(mask.sum())
        return numbers


def in_order(tables: Iterable[Columns]) -> Columns:
    """One table in the order of identity, which depends on neither chunks nor files. It takes a lone table over."""
    tables = list(tables)
    table = concatenate(tables) if len(tables) > 1 else tables[0]
    ordered: Array | bool = True
    for key in (table[name] for name in reversed(IDENTITY)):
        ordered = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & ordered)
    if not np.all(ordered):
        order = np.lexsort([table[name] for name in reversed(IDENTITY)])
        for name in table:  # One at a time, so that each unsorted column is freed.
            table[name] = table[name][order]
    return table


def repeated_rows(data: Columns) -> Array:
    """The rows of data, sorted by identity, that repeat an earlier event. They must repeat all its values."""
    repeats = 1 + np.flatnonzero(np.all([data[name][1:] == data[name][:-1] for name in IDENTITY], axis=0))
    differ = np.any([values[repeats] != values[repeats - 1] for values in data.values()], axis=0)
    if differ.any():
        event = ", ".join(f"{name} {data[name][repeats[differ.argmax()]]}" for name in IDENTITY)
        raise InputError(
            f"The data hold duplicate events whose values or eras differ, such as {event}. Are two versions of one "
            "dataset listed? If these numbers do not identify events, set `event_numbers: false` on the sample."
        )
    return repeats


def repeated_without_run(data: Columns) -> Array:
    """The rows that repeat another file's event number and all its values, where there is no run number to go by."""
    rows = np.flatnonzero(data["run"] == 0)
    names = [name for name in data if name not in IDENTITY]
    values = row_hashes(data[name][rows] for name in names)
    if len(np.unique(values[:1000])) < 0.4 * min(len(rows), 1000):  # Such coarse values also agree by chance.
        return rows[:0]
    return np.delete(rows, np.unique(values ^ row_hashes([data["event"][rows]]), return_index=True)[1])
