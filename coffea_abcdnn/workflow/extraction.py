"""From the chunks' parts to one normalised table for each sample, with an account of every dropped event."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coffea_abcdnn.columns import IDENTITY, WEIGHT, Array, Columns, concatenate, length, scaled, take
from coffea_abcdnn.errors import InputError
from coffea_abcdnn.execution import Dataset
from coffea_abcdnn.execution.selection import Part, Selection
from coffea_abcdnn.prediction import Background, Samples
from coffea_abcdnn.regions import Regions
from coffea_abcdnn.workflow.job import Job

__all__ = ["Extraction", "cutflow_entry", "extract_samples", "extract_tables", "normalisation", "repeated_rows"]

log = logging.getLogger(__name__)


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
    cells = regions.cells(data)
    cutflow["regions"] = _region_counts(data, cells, regions, _hidden(regions, config.unblind))
    for cell in regions.control:
        if not cutflow["regions"][regions.label(cell)]["events"]:
            raise InputError(
                f"The control region {regions.label(cell)} has no data. Check the edges in `regions` "
                "(they are lower edges; the last bin is open), or leave it out with `exclude_regions`."
            )
    control = np.isin(cells, regions.control)
    shifts = sorted({each.settings.shift for each in first.values() if each.settings.shift})
    samples = Samples(
        take(data, control) if config.unblind else data,
        _joined(of("simulation").values()) if of("simulation") else None,
        {name: Background(table, first[name].settings.uncertainty) for name, table in of("background").items()},
        of("signal"),
        {shift: _joined(of("simulation", shift).values()) for shift in shifts},
    )
    job.finished("extract", reused=not job.has_read)
    return Extraction(samples, take(data, ~control) if config.unblind else None, cutflow)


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
        parts: dict[tuple[str, str], list[tuple[str, Part]]] = {(each.sample, each.name): [] for each in chosen}
        for chunk, part in job.map_chunks(selection, chosen, "Reading", settings=selection):
            parts[chunk.metadata["sample"], chunk.metadata["dataset"]].append((chunk.file.url, part))
        for dataset in chosen:
            table, entry = _assemble(job, dataset, parts.pop((dataset.sample, dataset.name)), selection)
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


def _assemble(
    job: Job, dataset: Dataset, parts: Sequence[tuple[str, Part]], selection: Selection
) -> tuple[Columns, dict[str, Any]]:
    if not parts:
        raise InputError(f"No events of {dataset.name!r} can be read. {' '.join(dataset.skipped.values())[:500]}")
    factor = normalisation(job, dataset, [(url, part.weight_sum or 0.0) for url, part in parts])
    # An empty part's columns may be of another type, which would widen the rest.
    filled = [part.events for _, part in parts if length(part.events)]
    table = scaled(concatenate(filled or [parts[0][1].events]), factor)
    dropped: Counter[str] = Counter()
    for _, part in parts:
        dropped.update(part.dropped)
    if dropped["invalid"]:
        log.warning("%s: dropped %d events that hold NaN, None or infinity.", dataset.name, dropped["invalid"])
    # With blind data a total would give their number by subtraction.
    read = None if selection.hidden else length(table) + dropped.total()
    return table, cutflow_entry(dataset, {"read": read, **dropped, "kept": length(table)}, factor)


def _joined(tables: Iterable[Columns]) -> Columns:
    """One table in the order of identity, which depends on neither chunks nor files."""
    tables = list(tables)
    table = concatenate(tables) if len(tables) > 1 else tables[0]
    place = table["run"].astype(np.uint64) << np.uint64(32) | table["luminosityBlock"]
    later = (place[1:] > place[:-1]) | ((place[1:] == place[:-1]) & (table["event"][1:] >= table["event"][:-1]))
    return table if later.all() else take(table, np.lexsort((table["event"], place)))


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


def _region_counts(data: Columns, cells: Array, regions: Regions, hidden: Sequence[int]) -> Mapping[str, Any]:
    events, sums = (np.bincount(cells, weight, regions.size) for weight in (None, data[WEIGHT]))
    shown = [cell for cell in range(regions.size) if cell not in hidden]
    return {regions.label(cell): {"events": int(events[cell]), "weight": float(sums[cell])} for cell in shown}
