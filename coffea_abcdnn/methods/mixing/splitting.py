"""From files to samples of hemispheres, chunk by chunk."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import (
    ERA,
    IDENTITY,
    SELECTED,
    WEIGHT,
    Array,
    Columns,
    concatenate,
    is_weight,
    scramble,
    take,
    varied_weight,
)
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.blinding import order_of_magnitude
from coffea_abcdnn.extraction.chunks import Chunk, identity
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.processor import BRANCHES, UserProcessor, flat, returned_weights
from coffea_abcdnn.extraction.pseudo_data import chosen_mixes
from coffea_abcdnn.extraction.shipping import user_errors
from coffea_abcdnn.extraction.tables import cutflow_entry, era_index, repeated_rows
from coffea_abcdnn.extraction.weights import WeightSums, event_weights, normalisation
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.matching import Matching
from coffea_abcdnn.hemispheres.sharded import Shard, Sharded

__all__ = ["DatasetKey", "SplitChunk", "Splitter", "returned_jets", "split_datasets"]

log = logging.getLogger(__name__)

MAX_WITHOUT_STORAGE = 1_000_000
_CONTENT = "jets"
_FORM = '`jets(self, events, role)`, which returns {"Jet": the jets to mix, "tagged": their mask}'

DatasetKey = tuple[str, str, str | None]


@dataclass(frozen=True)
class SplitChunk:
    """What is kept of one chunk.

    Args:
        shard: Its selected events.
        rejected: The number of the others.
        sums: For simulation, the sums of its weights.
        ids: For recorded events, their identity and a hash of their jets, to find duplicates by.
    """

    shard: Shard
    rejected: int
    sums: WeightSums | None
    ids: Columns | None


@dataclass(frozen=True)
class Splitter:
    """Calls the processor's `jets`. Split events carry each varied weight as a factor on the nominal one."""

    processor: UserProcessor
    matching: Matching
    folder: str | None
    eras: Mapping[DatasetKey, int]
    entry_numbers: bool

    @classmethod
    def of(
        cls,
        config: AnalysisSettings,
        processor: UserProcessor,
        matching: Matching,
        folder: str | None,
        datasets: Sequence[Dataset],
    ) -> "Splitter":
        """The one for these `datasets`. It saves hemispheres in `folder`, or else returns them."""
        eras = {each.key: era_index(config, each) for each in datasets} if config.eras else {}
        return cls(processor, matching, folder, eras, config.entry_numbers)

    def __call__(self, events: ak.Array, chunk: Chunk) -> SplitChunk:
        return self.split(events, chunk, returned_jets(self.processor, events, chunk.metadata["role"], chunk.file.url))

    def split(self, events: ak.Array, chunk: Chunk, returned: Mapping[str, Any]) -> SplitChunk:
        """From what the processor's `jets` has `returned` for a chunk's events."""
        fields = {key: each for key, each in returned.items() if not is_weight(key) and not hasattr(each, "variations")}
        for name, values in fields.items():
            if not hasattr(values, "ndim") or len(values) != len(events):
                raise InputError(f"The processor's {name!r} needs one row for each event. Select with {SELECTED!r}.")
        chosen = np.ma.filled(flat(fields.pop(SELECTED), SELECTED), 0) if SELECTED in fields else np.ones(len(events))
        kept, factors, marks = chosen_mixes(events, rows := np.flatnonzero(chosen), chunk)
        rows = rows[kept]
        fields, ids = {name: values[rows] for name, values in fields.items()}, take(identity(events), rows)
        weight, varied, sums = _weights(returned, rows, events, chunk)
        era = {ERA: np.full(len(rows), self.eras[chunk.dataset], np.int8)} if self.eras else {}
        try:
            split = Hemispheres.from_jets(
                fields.pop("Jet"),
                fields.pop("tagged"),
                ids=ids,
                weight=weight * factors,
                carry=fields | varied | era | marks,
                matching=self.matching.name,
                variables=self.matching.variables,
            )
        except InputError as error:
            raise InputError(f"In {chunk.file.url}: {error}") from error
        if chunk.metadata["role"] == "data" and not (chunk.file.identity or self.entry_numbers):
            # Gaps in entry numbers would count the blind events. Without an event's jets, these tell nothing.
            pseudonyms = scramble(split.keys.hashes) >> np.uint64(1)
            split = replace(split, halves=replace(split.halves, ids=split.halves.ids | {"event": pseudonyms.repeat(2)}))
        shard = Shard.keep(split, self.folder and f"{self.folder}/{digest(chunk)}")
        checked = None if chunk.metadata["isMC"] or marks else {**ids, _CONTENT: split.keys.owners[:, 1].copy()}
        return SplitChunk(shard, len(events) - len(rows), sums, checked)


def returned_jets(processor: UserProcessor, events: Any, role: str, source: str) -> Mapping[str, Any]:
    """What the processor's `jets` returns for the events of a `source`."""
    if not hasattr(processor.instance, "jets"):
        raise InputError(f"`method: mixing` needs a processor with a method {_FORM}.")
    with user_errors(f"The processor failed on {source}"):
        returned = processor.instance.jets(events, role)
    if not isinstance(returned, Mapping) or not {"Jet", "tagged"} <= set(returned):
        raise InputError(f"The processor needs a method {_FORM}.")
    return returned


def _weights(
    returned: Mapping[str, Any], rows: Array, events: ak.Array, chunk: Chunk
) -> tuple[Array, Columns, WeightSums | None]:
    """The weight, its variations as factors, and the sums. A column that is not here may still come from `process`."""
    given = take(returned_weights(returned, chunk.weight_columns), rows)
    here = {
        variation: column
        for variation, column in chunk.weight_columns.items()
        if varied_weight(variation) in given or (WEIGHT not in given and column in events.attrs[BRANCHES])
    }
    weights, sums = event_weights(given, rows, events, replace(chunk, weight_columns=here))
    weight, ones = weights.pop(WEIGHT), np.ones(len(rows))
    factors = {name: np.divide(each, weight, out=ones.copy(), where=weight != 0) for name, each in weights.items()}
    return weight, {name: each.astype(np.float32) for name, each in factors.items()}, sums


def split_datasets(job: Job, matching: Matching) -> tuple[dict[DatasetKey, Sharded], dict[str, Any]]:
    """Read and split every dataset of a `job`, and its shifted copies, for this `matching`.

    Returns:
        Each one's normalised events, and the cutflow. While blind, that has no count from which the data's follows.
    """
    datasets = [*job.datasets, *job.shifted_datasets]
    found = _read(job, datasets, matching)
    # Duplicates are looked for in all the data at once, and in all the recipients.
    groups: dict[str, list[SplitChunk]] = {}
    for dataset in job.datasets:
        group = f"validation {dataset.sample}" if dataset.role == "validation" else dataset.role
        groups.setdefault(group, []).extend(each for _, each in found[dataset.key] if each.ids)
    repeats = {id(each): rows for group in groups.values() for each, rows in zip(group, _repeats(group), strict=True)}
    samples, account = {}, dict[str, Any]()
    for dataset in datasets:
        splits = found[dataset.key]
        scale = normalisation(dataset, [(url, split.sums) for url, split in splits], job.datasets, job.config)
        shards = [replace(_without(split.shard, repeats.get(id(split))), scale=scale) for _, split in splits]
        samples[dataset.key] = Sharded(tuple(shard for shard in shards if shard.size) or tuple(shards[:1]))
        if not dataset.variation:
            blind = dataset.role in ("data", "pseudo_data") and not job.config.unblind
            account |= cutflow_entry(dataset, _counts(splits, len(samples[dataset.key]), blind=blind), scale)
    for name in job.config.samples:
        if not any(len(samples[each.key]) for each in job.datasets if each.sample == name):
            raise InputError(f"The processor's `jets` selects no event of {name!r}.")
    job.steps.finish("extract")
    return samples, {"samples": account}


def _read(job: Job, datasets: Sequence[Dataset], matching: Matching) -> dict[DatasetKey, list[tuple[str, SplitChunk]]]:
    folder, config = job.shared_folder((matching.name, matching.names)), job.config
    splitter = Splitter.of(config, job.processor, matching, folder, datasets)
    settings = (matching.name, matching.names, folder, list(splitter.eras.values()), config.entry_numbers)
    found: dict[DatasetKey, list[tuple[str, SplitChunk]]] = {each.key: [] for each in datasets}
    kept = 0
    for chunk, split in job.map_chunks(splitter, datasets, "Splitting", settings):
        found[chunk.dataset].append((chunk.file.url, split))
        if folder is None and job.collected is None and (kept := kept + split.shard.size) > MAX_WITHOUT_STORAGE:
            raise InputError(
                f"Mixing more than {MAX_WITHOUT_STORAGE:,} events on this cluster needs `execution.storage`: "
                "a folder or URL that all workers can reach."
            )
    return found


def _counts(splits: Sequence[tuple[str, SplitChunk]], kept: int, *, blind: bool) -> dict[str, int | None]:
    rejected = sum(split.rejected for _, split in splits)
    duplicates = sum(split.shard.size for _, split in splits) - kept
    if duplicates:
        log.warning("The recorded samples hold duplicate events, which are counted once.")
    if blind:  # With the files' sizes, exact counts would give the blind one by subtraction.
        rough = {"rejected": order_of_magnitude(rejected), "duplicates": order_of_magnitude(duplicates)}
        return {"read": None, **rough, "kept": None}
    return {"read": rejected + duplicates + kept, "rejected": rejected, "duplicates": duplicates, "kept": kept}


def _repeats(splits: list[SplitChunk]) -> list[Array]:
    """Each chunk's rows that repeat an earlier event."""
    if not splits:
        return []
    table = concatenate(split.ids for split in splits if split.ids)
    order = np.lexsort([table[name] for name in reversed(IDENTITY)])
    rows = np.sort(order[repeated_rows(take(table, order))])
    starts = np.cumsum([0, *(split.shard.size for split in splits[:-1])])
    return [each - start for each, start in zip(np.split(rows, np.searchsorted(rows, starts[1:])), starts, strict=True)]


def _without(shard: Shard, rows: Array | None) -> Shard:
    if rows is None or not len(rows):
        return shard
    return shard.derived(shard.load().take(np.delete(np.arange(shard.size), rows)), "distinct")
