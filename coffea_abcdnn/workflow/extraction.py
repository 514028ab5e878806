"""From the chunks' parts to one normalised table for each sample, with an account of every dropped event."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns, concatenate, length, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Background, Samples
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.selection import Part, Selection
from coffea_abcdnn.workflow.job import Job

__all__ = ["Extraction", "cutflow_entry", "extract_samples", "extract_tables", "normalisation", "repeated_rows"]

log = logging.getLogger(__name__)

_BLOCK = 2**16


@dataclass(frozen=True)
class Extraction:
    """`observed` holds the signal regions' data, if unblinded."""

    samples: Samples
    observed: Columns | None
    cutflow: dict[str, Any]


def extract_samples(job: Job) -> Extraction:
    """The tables of a method that works on a grid of regions."""
    config, regions = job.config, job.config.grid
    tables, cutflow = extract_tables(job, job.datasets, config.features, regions)
    first = {dataset.sample: dataset for dataset in job.datasets}

    def of(role: str, shift: str | None = None) -> dict[str, Columns]:
        return {name: tables[name] for name, each in first.items() if (each.role, each.settings.shift) == (role, shift)}

    data = _joined(of("data").values())
    cutflow["duplicates"] = len(repeats := repeated_rows(data))
    if len(repeats):
        data = take(data, np.delete(np.arange(length(data)), repeats))
    cutflow["regions"] = _region_counts(data, regions, _hidden(regions, config.unblind))
    for cell in regions.control:
        if not cutflow["regions"][regions.label(cell)]["events"]:
            raise InputError(
                f"The control region {regions.label(cell)} has no data. Check the edges in `regions` "
                "(they are lower edges; the last bin is open), or leave it out with `exclude_regions`."
            )
    observed = None
    if config.unblind:
        control = np.isin(regions.cells(data), regions.control)
        data, observed = take(data, control), take(data, ~control)
    shifts = sorted({each.settings.shift for each in first.values() if each.settings.shift})
    samples = Samples(
        data,
        _joined(of("simulation").values()) if of("simulation") else None,
        {name: Background(table, first[name].settings.uncertainty) for name, table in of("background").items()},
        of("signal"),
        {shift: _joined(of("simulation", shift).values()) for shift in shifts},
    )
    job.finished("extract", reused=not job.has_read)
    return Extraction(samples, observed, cutflow)


def extract_tables(
    job: Job, datasets: Sequence[Dataset], names: Iterable[str], regions: Regions | None = None
) -> tuple[dict[str, Columns], dict[str, Any]]:
    """Each sample's selected events with their identity and final weight, and the cutflow.

    With `regions`, only events in the grid are kept, and of data only those that are not blind.
    """
    base = Selection(job.processor, tuple(names), regions, drop_invalid=job.config.drop_invalid)
    pieces: dict[str, list[Columns]] = {}
    account: dict[str, Any] = {}
    # Data come first: how much of them could be read sets the luminosity.
    for simulated in (False, True):
        chosen = [dataset for dataset in datasets if dataset.simulated == simulated]
        hidden = () if simulated or regions is None else _hidden(regions, job.config.unblind)
        selection = replace(base, hidden=hidden, normalised=simulated or any(dataset.xsec for dataset in chosen))
        collectors = {(each.sample, each.name): _Collector(each) for each in chosen}
        for chunk, part in job.map_chunks(selection, chosen, "Reading", settings=selection):
            collectors[chunk.metadata["sample"], chunk.metadata["dataset"]].add(chunk.file.url, part)
        for dataset in chosen:
            table, entry = collectors.pop((dataset.sample, dataset.name)).finish(job, blind=bool(hidden))
            account |= entry
            pieces.setdefault(dataset.sample, []).append(table)
    tables = {name: _joined(each) for name, each in pieces.items()}
    return tables, {"samples": account, "luminosity_fraction": _data_fraction(job)}


def normalisation(job: Job, dataset: Dataset, weight_sums: Iterable[tuple[str, float]]) -> float:
    """The factor on a dataset's weights, given Σ generator weights of each chunk read, by its file's URL.

    It is xsec × luminosity / Σw where there is a cross-section, and makes up for skipped files.
    """
    factor = dataset.settings.scale * (_data_fraction(job) if dataset.simulated else 1.0)
    if dataset.xsec is None or job.config.luminosity is None:
        return factor / dataset.fraction_read if dataset.simulated else factor
    recorded = {f.url: f.weight_sum for f in dataset.files if f.weight_sum and f.url not in dataset.skipped}
    total = math.fsum([*recorded.values(), *(value for url, value in weight_sums if url not in recorded)])
    if not total > 0:
        raise InputError(f"The generator weights of {dataset.name!r} sum to {total:g}: they cannot be normalised.")
    # The last digits of the sum depend on where chunks end, and results must not.
    return factor * dataset.xsec * job.config.luminosity / float(f"{total:.9g}")


def cutflow_entry(dataset: Dataset, counts: Mapping[str, int | None], scale: float) -> dict[str, Any]:
    """A dataset's part of the cutflow, under its name. It warns of the files that were skipped."""
    for reason in dataset.skipped.values():
        log.warning("Skipped a file. %s", reason)
    files = {"files": len(dataset.trees) - len(dataset.skipped), "skipped_files": dataset.skipped}
    name = dataset.sample if dataset.name == dataset.sample else f"{dataset.sample}/{dataset.name}"
    return {name: {"role": dataset.role, **counts, "scale": scale, **files}}


def _data_fraction(job: Job) -> float:
    data = [dataset for dataset in job.datasets if dataset.role == "data"]
    sizes = [sum(file.entries for file in each.files) * len(each.trees) / len(each.files) for each in data]
    # Rounded, since with the skipped files' sizes its digits would give the number of blind events.
    return round(float(np.average([each.fraction_read for each in data], weights=sizes)), 3)


def _hidden(regions: Regions, unblind: bool) -> tuple[int, ...]:
    return regions.excluded if unblind else tuple(sorted(set(range(regions.size)) - set(regions.control)))


class _Collector:
    """A dataset's parts, appended as they arrive, so that the events are in memory once."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._runs: dict[str, list[tuple[np.dtype[Any], bytearray]]] = {}
        self._dropped: Counter[str] = Counter()
        self._weight_sums: list[tuple[str, float]] = []

    def add(self, url: str, part: Part) -> None:
        self._dropped.update(part.dropped)
        self._weight_sums.append((url, part.weight_sum or 0.0))
        for name, values in part.events.items():
            runs = self._runs.setdefault(name, [])
            if not runs or runs[-1][0] != values.dtype:
                runs.append((values.dtype, bytearray()))
            runs[-1][1].extend(np.ascontiguousarray(values).data)

    def finish(self, job: Job, *, blind: bool) -> tuple[Columns, dict[str, Any]]:
        """The table with its final weights, and its entry in the cutflow."""
        dataset, dropped, table = self._dataset, self._dropped, {}
        if not self._runs:
            raise InputError(f"No events of {dataset.name!r} can be read. {' '.join(dataset.skipped.values())[:500]}")
        for name, runs in self._runs.items():
            # An empty part's columns may be of another type, which would widen the rest.
            pieces = [np.frombuffer(content, kind) for kind, content in runs if content] or [np.empty(0, runs[0][0])]
            table[name] = np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
        table[WEIGHT] *= (factor := normalisation(job, dataset, self._weight_sums))
        if dropped["invalid"]:
            log.warning("%s: dropped %d events that hold NaN, None or infinity.", dataset.name, dropped["invalid"])
        # With blind data a total would give their number by subtraction.
        read = None if blind else length(table) + dropped.total()
        return table, cutflow_entry(dataset, {"read": read, **dropped, "kept": length(table)}, factor)


def _joined(tables: Iterable[Columns]) -> Columns:
    """One table in the order of identity, which depends on neither chunks nor files."""
    tables = list(tables)
    table = concatenate(tables) if len(tables) > 1 else tables[0]
    in_order: Array | bool = True
    for key in (table[name] for name in reversed(IDENTITY)):
        in_order = (key[1:] > key[:-1]) | ((key[1:] == key[:-1]) & in_order)
    if not np.all(in_order):
        order = np.lexsort([table[name] for name in reversed(IDENTITY)])
        for name in table:  # One at a time, so that each unsorted column is freed.
            table[name] = table[name][order]
    return table


def repeated_rows(data: Columns) -> Array:
    """The rows of data, sorted by identity, that repeat an earlier event. They must repeat all its values."""
    repeats = 1 + np.flatnonzero(np.all([data[name][1:] == data[name][:-1] for name in IDENTITY], axis=0))
    if not len(repeats):
        return repeats
    differ = np.any([values[repeats] != values[repeats - 1] for values in data.values()], axis=0)
    if differ.any():
        event = ", ".join(f"{name} {data[name][repeats[differ.argmax()]]}" for name in IDENTITY)
        raise InputError(
            f"The data hold duplicate events whose values differ, such as {event}. Are two versions of one "
            "dataset listed? If these numbers do not identify events, set `event_numbers: false` on the sample."
        )
    log.warning("The data hold %d duplicate events, which are counted once.", len(repeats))
    return repeats


def _region_counts(data: Columns, regions: Regions, hidden: Sequence[int]) -> Mapping[str, Any]:
    events, sums = np.zeros((2, regions.size))
    for start in range(0, length(data), _BLOCK):  # Blocks keep the temporaries in the cache.
        cells = regions.cells(block := take(data, slice(start, start + _BLOCK)))
        events += np.bincount(cells, None, regions.size)
        sums += np.bincount(cells, block[WEIGHT], regions.size)
    shown = [cell for cell in range(regions.size) if cell not in hidden]
    return {regions.label(cell): {"events": int(events[cell]), "weight": float(sums[cell])} for cell in shown}
