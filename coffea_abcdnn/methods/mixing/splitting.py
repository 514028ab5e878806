"""From files to samples of hemispheres, chunk by chunk."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, SELECTED, WEIGHT, Array, Columns, concatenate, take
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk, identity
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.processor import UserProcessor, flat, returned_weights
from coffea_abcdnn.extraction.shipping import user_errors
from coffea_abcdnn.extraction.tables import cutflow_entry, repeated_rows
from coffea_abcdnn.extraction.weights import WeightSums, event_weights, normalisation
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.matching import Matching
from coffea_abcdnn.hemispheres.sharded import Part, Sharded

__all__ = ["split_samples"]

MAX_WITHOUT_STORAGE = 1_000_000
_CONTENT = "jets"
_FORM = '`jets(self, events, role)`, which returns {"Jet": the jets to mix, "tagged": their mask}'


@dataclass(frozen=True)
class _Split:
    """`ids` are the identity of the kept events and a hash of their jets, for samples that may hold duplicates."""

    part: Part
    rejected: int
    sums: WeightSums | None
    ids: Columns | None


@dataclass(frozen=True)
class _Splitter:
    processor: UserProcessor
    matching: Matching
    folder: str | None

    def __call__(self, events: ak.Array, chunk: Chunk) -> _Split:
        with user_errors(f"The processor failed on {chunk.file.url}"):
            returned = self.processor.instance.jets(events, chunk.metadata["role"])
        if not isinstance(returned, Mapping) or not {"Jet", "tagged"} <= set(returned):
            raise InputError(f"The processor needs a method {_FORM}.")
        fields = {name: each for name, each in returned.items() if name != WEIGHT and not hasattr(each, "variations")}
        if wrong := [
            name for name, values in fields.items() if not hasattr(values, "ndim") or len(values) != len(events)
        ]:
            raise InputError(f"The processor's {wrong[0]!r} needs one row for each event. Select with {SELECTED!r}.")
        chosen = np.ma.filled(flat(fields.pop(SELECTED), SELECTED), 0) if SELECTED in fields else np.ones(len(events))
        rows = np.flatnonzero(chosen)
        fields, ids = {name: values[rows] for name, values in fields.items()}, take(identity(events), rows)
        weights, sums = event_weights(take(returned_weights(returned, chunk.weight_columns), rows), rows, events, chunk)
        try:
            split = Hemispheres.from_jets(
                fields.pop("Jet"),
                fields.pop("tagged"),
                ids=ids,
                weight=weights[WEIGHT],
                carry=fields,
                matching=self.matching.name,
                variables=self.matching.variables,
            )
        except InputError as error:
            raise InputError(f"In {chunk.file.url}: {error}") from error
        part = Part.keep(split, self.folder and f"{self.folder}/{digest(chunk)}")
        checked = None if chunk.metadata["isMC"] else {**ids, _CONTENT: split.keys.owners[:, 1].copy()}
        return _Split(part, len(events) - len(rows), sums, checked)


def split_samples(job: Job, matching: Matching) -> tuple[dict[str, Sharded], dict[str, Any]]:
    """Each sample by name, and the cutflow. While blind, that has no count from which the data's would follow."""
    if not hasattr(job.processor.instance, "jets"):
        raise InputError(f"`method: mixing` needs a processor with a method {_FORM}.")
    folder = job.shared_folder((matching.name, matching.names))
    settings = (matching.name, matching.names, folder)
    found: dict[tuple[str, str], list[tuple[str, _Split]]] = {(each.sample, each.name): [] for each in job.datasets}
    kept = 0
    for chunk, split in job.map_chunks(_Splitter(job.processor, matching, folder), job.datasets, "Splitting", settings):
        found[chunk.metadata["sample"], chunk.metadata["dataset"]].append((chunk.file.url, split))
        if folder is None and (kept := kept + split.part.size) > MAX_WITHOUT_STORAGE:
            raise InputError(
                f"Mixing more than {MAX_WITHOUT_STORAGE:,} events on this cluster needs `execution.storage`: "
                "a folder or URL that all workers can reach."
            )
    # Duplicates are looked for in all the data at once, and in all the recipients.
    groups: dict[str, list[_Split]] = {}
    for dataset in job.datasets:
        group = dataset.sample if dataset.role == "validation" else dataset.role
        groups.setdefault(group, []).extend(each for _, each in found[dataset.sample, dataset.name] if each.ids)
    repeats = {
        id(split): rows for splits in groups.values() for split, rows in zip(splits, _repeats(splits), strict=True)
    }
    samples: dict[str, Sharded] = {}
    account: dict[str, Any] = {}
    for dataset in job.datasets:
        splits = found[dataset.sample, dataset.name]
        scale = normalisation(dataset, [(url, split.sums) for url, split in splits], job.datasets, job.config)
        parts = [replace(_without(split.part, repeats.get(id(split))), scale=scale) for _, split in splits]
        earlier = samples[dataset.sample].parts if dataset.sample in samples else ()
        samples[dataset.sample] = Sharded(earlier + tuple(part for part in parts if part.size))
        counts = Counter(rejected=sum(split.rejected for _, split in splits), kept=sum(part.size for part in parts))
        counts["duplicates"] = sum(split.part.size for _, split in splits) - counts["kept"]
        blind = {"read": None, "kept": None} if dataset.role == "data" and not job.config.unblind else {}
        account |= cutflow_entry(dataset, {"read": counts.total(), **counts, **blind}, scale)
    if empty := [name for name, sample in samples.items() if not len(sample)]:
        raise InputError(f"The processor's `jets` selects no event of {empty[0]!r}.")
    job.steps.finish("extract")
    return samples, {"samples": account}


def _repeats(splits: list[_Split]) -> list[Array]:
    """Each chunk's rows that repeat an earlier event."""
    if not splits:
        return []
    table = concatenate(split.ids for split in splits if split.ids)
    order = np.lexsort([table[name] for name in reversed(IDENTITY)])
    rows = np.sort(order[repeated_rows(take(table, order))])
    starts = np.cumsum([0, *(split.part.size for split in splits)])
    return [
        each - start for each, start in zip(np.split(rows, np.searchsorted(rows, starts[1:-1])), starts, strict=False)
    ]


def _without(part: Part, rows: Array | None) -> Part:
    if rows is None or not len(rows):
        return part
    events = part.load().take(np.delete(np.arange(part.size), rows))
    return Part.keep(events, f"{part.source}-distinct" if isinstance(part.source, str) else None)
