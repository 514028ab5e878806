"""The samples of a method that works on a grid of regions."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import CATEGORY, ERA, IDENTITY, WEIGHT, Columns, length, take, without_varied_weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import Regions, in_cells
from coffea_abcdnn.core.samples import SIMULATION, Background, Samples
from coffea_abcdnn.extraction.blinding import Fingerprints, Opening, order_of_magnitude
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.observables import Observables
from coffea_abcdnn.extraction.processes import Tables, check_systematics, joined_process
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.extraction.selection import ChunkSelector
from coffea_abcdnn.extraction.tables import DatasetTable, collect, in_order, repeated_rows, repeated_without_run
from coffea_abcdnn.extraction.weights import data_fraction

__all__ = ["Extraction", "extract_grid", "grid_selectors"]

log = logging.getLogger(__name__)

_BLOCK = 2**16


@dataclass(frozen=True)
class Extraction:
    """The events of a run.

    Args:
        samples: All of them but the signal regions' data. With categories, each table has the column `CATEGORY`.
        observed: The signal regions' data that are unblinded, or None while all are blind.
        cutflow: The account of them in summary.json.
        pseudo_data: All mixes of the samples with that role, in every cell, or None.
    """

    samples: Samples
    observed: Columns | None
    cutflow: dict[str, Any]
    pseudo_data: Columns | None = None

    def category(self, number: int) -> "Extraction":
        """The events of one of the config's categories."""

        def select(table: Columns) -> Columns:
            return {name: values[table[CATEGORY] == number] for name, values in table.items() if name != CATEGORY}

        observed, pseudo_data = (each and select(each) for each in (self.observed, self.pseudo_data))
        return Extraction(self.samples.selected(select), observed, self.cutflow, pseudo_data)


def extract_grid(job: Job) -> Extraction:
    """Read every sample of the `job`, and end the step `extract`."""
    config, regions = job.config, job.config.grid
    selector, blinded = grid_selectors(config, job.processor, job.observables)
    # Simulation comes first, so that the workers can look for its events among the blind ones.
    simulated = collect(job, [each for each in (*job.datasets, *job.shifted_datasets) if each.simulated], selector)
    stand_ins = collect(job, [each for each in job.datasets if each.role == "pseudo_data"], selector)
    blinded = replace(blinded, others=_fingerprints([*simulated, *stand_ins], config, blinded.blind))
    recorded = collect(job, [each for each in job.datasets if each.role == "data"], blinded)
    blind = not config.unblind or bool(regions.excluded)
    account = {key: entry for each in recorded for key, entry in each.normalise(job, blind=blind).items()}
    for each in simulated:
        entry = each.normalise(job, blind=False)
        account |= {} if each.dataset.variation else entry
    for each in stand_ins:  # If they are mixed from the data, they are as many.
        entry = each.normalise(job, blind=blind)
        account |= {key: counts | {"kept": None} for key, counts in entry.items()} if blind else entry
    data, duplicates = _distinct(recorded)
    cutflow: dict[str, Any] = {
        "samples": account,
        "luminosity_fraction": data_fraction(job.datasets),
        "duplicates": order_of_magnitude(duplicates) if blind else duplicates,
        "regions": _region_counts(data, regions, regions.used if config.unblind else regions.control),
    }
    observed = None
    if blinded.opening:
        control = np.isin(regions.cells(data), regions.control)
        data, observed = take(data, control), take(data, ~control)
    if job.collected is not None and not config.unblind:
        # The user's job read data and simulation at once, so a copy of the data can show only in the control regions.
        for other in _fingerprints([*simulated, *stand_ins], config, regions.control):
            other.check(data, numbered=False)
    _check_filled(job, data, cutflow["regions"])
    _check_skipped_alike(simulated)
    samples = _samples(job, data, {each.dataset.key: each.table for each in simulated})
    job.steps.finish("extract")
    pseudo_data = in_order(without_varied_weights(each.table) for each in stand_ins) if stand_ins else None
    return Extraction(samples, observed, cutflow, pseudo_data)


def grid_selectors(
    config: AnalysisSettings, processor: UserProcessor, observables: Observables
) -> tuple[ChunkSelector, ChunkSelector]:
    """The selector for simulation, and the one for data."""
    regions, part = config.grid, config.unblind_part
    plain = ChunkSelector(processor, tuple(config.features), regions, tuple(config.categories), config.drop_invalid)
    return plain, replace(
        plain,
        blind=regions.blind,
        opened=tuple(cell for name in (part and part.regions) or regions.signal for cell in regions.signal[name]),
        opening=Opening.of(config, observables),
        entry_numbers=config.entry_numbers,
    )


def _fingerprints(
    simulated: Sequence[DatasetTable], config: AnalysisSettings, cells: Sequence[int]
) -> tuple[Fingerprints, ...]:
    """Of each open sample's events in these cells."""
    regions, by_sample = config.grid, dict[str, list[Columns]]()
    # A copy with other values is known by the first column, and the fitted one is what pseudo-data would show.
    names = (*sorted(config.features, key=lambda name: name != config.observable), *regions.edges)
    for each in simulated:
        if not each.dataset.variation:
            table = {name: each.table[name] for name in (*names, *IDENTITY)}
            by_sample.setdefault(each.dataset.sample, []).append(in_cells(table, regions, cells))
    return tuple(Fingerprints.of(sample, tables, names) for sample, tables in by_sample.items())


def _distinct(recorded: Sequence[DatasetTable]) -> tuple[Columns, int]:
    """The data with each event once, and the number of duplicates."""
    files = [file for each in recorded for file in each.dataset.files]
    data = in_order(each.table for each in recorded)
    repeats = repeated_rows(data)
    if sum("event" in file.identity and "run" not in file.identity for file in files) > 1:
        repeats = np.union1d(repeats, repeated_without_run(data))
    if not len(repeats):
        return data, 0
    log.warning("The data hold duplicate events, which are counted once.")
    return take(data, np.delete(np.arange(length(data)), repeats)), len(repeats)


def _samples(job: Job, data: Columns, tables: Tables) -> Samples:
    check_systematics(job.datasets, tables, job.config)

    def grouped(role: str, name: Callable[[Dataset], str | None]) -> dict[str, list[Dataset]]:
        groups: dict[str, list[Dataset]] = {}
        for dataset in job.datasets:
            if dataset.role == role and (key := name(dataset)) is not None:
                groups.setdefault(key, []).append(dataset)
        return groups

    backgrounds, signals = (grouped(role, lambda each: each.process) for role in ("background", "signal"))
    if both := backgrounds.keys() & signals.keys():
        raise InputError(f"{min(both)!r} is the name of both a background and a signal hypothesis.")
    groups = backgrounds | signals | grouped("simulation", lambda each: None if each.settings.shift else SIMULATION)
    processes = {name: joined_process(datasets, tables, job.config) for name, datasets in groups.items()}
    copies = grouped("simulation", lambda each: each.settings.shift)
    return Samples(
        data,
        processes[SIMULATION][0] if SIMULATION in processes else None,
        {name: Background(processes[name][0], each[0].settings.uncertainty) for name, each in backgrounds.items()},
        {name: processes[name][0] for name in signals},
        {shift: in_order(tables[each.key] for each in copies[shift]) for shift in sorted(copies)},
        variations={name: variations for name, (_, variations) in processes.items() if variations.nuisances},
    )


def _check_skipped_alike(simulated: Sequence[DatasetTable]) -> None:
    """A file that failed in one pass alone would fake a variation."""
    for each in simulated:
        if lost := each.dataset.skipped.keys() & {url for url, _ in each.sums}:
            raise InputError(f"{min(lost)} could be read for some shifts and not for others. Run again, or remove it.")


def _check_filled(job: Job, data: Columns, counts: Mapping[str, Any]) -> None:
    regions = job.config.grid
    for cell in regions.control:
        if not counts[regions.label(cell)]["events"]:
            raise InputError(
                f"The control region {regions.label(cell)} has no data. Check the edges in `regions` "
                "(they are lower edges; the last bin is open), or leave it out with `exclude_regions`."
            )
    for column, kind, names in ((CATEGORY, "category", job.config.categories), (ERA, "era", job.config.eras)):
        for name, count in zip(names, np.bincount(data[column], minlength=len(names)) if names else (), strict=True):
            if not count:
                raise InputError(f"The {kind} {name!r} has no data in the control regions.")


def _region_counts(data: Columns, regions: Regions, shown: Sequence[int]) -> Mapping[str, Any]:
    events, sums = np.zeros((2, regions.size))
    for start in range(0, length(data), _BLOCK):  # Blocks keep the temporaries in the cache.
        cells = regions.cells(block := take(data, slice(start, start + _BLOCK)))
        events += np.bincount(cells, None, regions.size)
        sums += np.bincount(cells, block[WEIGHT], regions.size)
    return {regions.label(cell): {"events": int(events[cell]), "weight": float(sums[cell])} for cell in shown}
