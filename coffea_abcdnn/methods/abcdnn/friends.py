"""A trained model on whole files: friend columns, row for row."""

import pickle
import posixpath
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import IDENTITY, Columns, take
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk, identity, read_chunk
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.files import UnreadableFile
from coffea_abcdnn.extraction.foreign import Returned, is_lazy, wanted_output
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.processor import UserProcessor

if TYPE_CHECKING:
    from coffea_abcdnn.methods.abcdnn.model import Model

__all__ = ["Morpher", "write_friends"]

_PREFIX = "abcdnn_"


class Morpher:
    """A model and the processor that makes its inputs, as a function of events for your own processor.

    It is small to send, and each worker process unpacks the model once.

    Args:
        model: The trained model.
        processor: As in a config. Without one, the model's inputs are read from the events by name.
        variations: Add the variations of the weight, as `Model.apply` does.
    """

    def __init__(self, model: "Model", processor: Any = None, *, variations: bool = False) -> None:
        self._model, self._variations = pickle.dumps(model), variations
        self._processor = processor if isinstance(processor, UserProcessor) else UserProcessor(processor)

    def __call__(self, events: ak.Array, region: str | None = None, *, category: str = "") -> Columns:
        """Morph events, row for row.

        Args:
            events: The processor's input: NanoEvents, or a dask-awkward array, for which the result is lazy too.
            region: The signal region to send them to, as in `Model.apply`.
            category: A boolean column of the processor's that they must pass, if the model is for one category.

        Returns:
            The morphed features, the factor `weight` on each event's own, and the mask `applied`. Where an event is not
            selected or the model passes it over, the features are NaN and the factor is zero.
        """
        if not is_lazy(events):
            return self._morph(self._processor, events, region, category)
        import dask_awkward

        model = _unpacked(self._model)
        output = ak.zip(wanted_output(self._processor, events, [*model.inputs, category]), depth_limit=1)
        numbers = {name: events[name] for name in IDENTITY if name in events.fields}
        numbers = ak.zip(numbers | {"": ak.local_index(events, axis=0)}, depth_limit=1)
        morph = partial(self._morph_partition, region, category)
        morphed = dask_awkward.map_partitions(morph, numbers, output, label="abcdnn-morph")
        return {name: morphed[name] for name in morphed.fields}

    def _morph_partition(self, region: str | None, category: str, numbers: ak.Array, output: ak.Array) -> ak.Array:
        # dask-awkward first calls this on arrays without data, to learn the columns that it reads and returns.
        tracing = ak.backend(numbers) == "typetracer"
        numbers, output = map(ak.typetracer.length_zero_if_typetracer, (numbers, output))
        morphed = self._morph(Returned({name: output[name] for name in output.fields}), numbers, region, category)
        records = ak.zip(morphed, depth_limit=1)
        return ak.Array(records.layout.to_typetracer(forget_length=True)) if tracing else records

    def _morph(self, processor: UserProcessor, events: ak.Array, region: str | None, category: str) -> Columns:
        model = _unpacked(self._model)
        rows, table = processor.columns(events, [*model.inputs, *filter(None, [category])])
        if category:
            rows, table = rows[table[category] == 1], take(table, table[category] == 1)
        table |= {name: np.asarray(events[name])[rows] for name in IDENTITY if name in events.fields}
        output = {}
        for name, values in model.apply(table, region, variations=self._variations).items():
            # Only a feature that float32 would blur keeps its double precision.
            double = name in model.doubles
            output[name] = np.full(
                len(events), np.nan if name in model.features else 0, float if double else np.float32
            )
            output[name][rows] = values
        return {**output, "applied": ~np.isnan(output[model.features[0]])}


@lru_cache(4)
def _unpacked(pickled: bytes) -> "Model":
    return pickle.loads(pickled)  # type: ignore[no-any-return]


def write_friends(
    job: Job, model: "Model", category: str = "", role: str = "simulation"
) -> tuple[dict[str, dict[str, str]], dict[str, Path]]:
    """Write a friend for each file of one role, and of its shifted copies.

    Args:
        job: The run.
        model: The model to apply.
        category: The column that an event must pass, if the model is for one category.
        role: "simulation", or "data", whose weights come with their variations.

    Returns:
        Each file's friend, by sample, and the local files among them that belong in the output folder.
    """
    outside = job.config.friends == "beside" or job.storage
    version = f"{storage.file_name(job.config.name)}-{digest(storage.dumps(model, 'model'))[:8]}"
    samples, tasks = [], []
    for dataset in (each for each in (*job.datasets, *job.shifted_datasets) if each.role == role):
        sample = "_".join(filter(None, [dataset.sample, dataset.variation]))
        folder = "/".join(
            map(storage.file_name, dict.fromkeys([sample, dataset.name if dataset.name != dataset.sample else sample]))
        )
        for source, name, chunks in _files(job, dataset):
            base = posixpath.dirname(chunks[0].file.url) if job.config.friends == "beside" else job.storage
            samples.append((sample, source))
            tasks.append(
                (chunks, f"{base}/friends/{version}/{folder}/{name}" if outside else f"friends/{folder}/{name}")
            )
    listed: dict[str, dict[str, str]] = {}
    local: dict[str, Path] = {}
    work = partial(_write_friend, Morpher(model, job.processor, variations=role == "data"), category, bool(outside))
    for (sample, source), (_, target), result in zip(
        samples, tasks, job.pool.map(work, tasks, "Writing friends"), strict=True
    ):
        if isinstance(result, bytes):
            local[target] = Path(str(job.steps.saved.url(digest(category, target))))
            storage.write_bytes(local[target], result)
        elif not storage.exists(target := result):
            raise InputError(f"What a worker wrote to {target} is not there: all must share that storage.")
        listed.setdefault(sample, {})[source] = target
    job.steps.mark_redone()
    return listed, local


def _files(job: Job, dataset: Dataset) -> Iterator[tuple[str, str, list[Chunk]]]:
    """Each file as summary.json names it, its friend's name, and its chunks. A friend has all its file's rows."""
    names = Counter(posixpath.basename(file.url.partition("?")[0]) for file in dataset.files)
    trees = Counter(file.url for file in dataset.files)
    for file in dataset.read_files:
        source, name = (
            file.url + f":{file.tree}" * (trees[file.url] > 1),
            posixpath.basename(file.url.partition("?")[0]),
        )
        stem = storage.file_name(posixpath.splitext(name)[0] + (f"-{digest(source)[:8]}" if names[name] > 1 else ""))
        if chunks := job.chunks(replace(dataset, files=(replace(file, ranges=((0, file.entries),)),))):
            yield source, stem + (".root" if file.tree else ".parquet"), chunks


def _write_friend(morpher: Morpher, category: str, direct: bool, task: tuple[Sequence[Chunk], str]) -> bytes | str:
    """Return the file; or if `direct`, write it near the task's target and return its place."""
    (chunks, target), hashes = task, []

    def tables() -> Iterator[Columns]:
        for chunk in chunks:
            if isinstance(table := read_chunk(partial(_friend_columns, morpher, category), chunk), UnreadableFile):
                raise table
            hashes.append(digest(table))
            yield table

    with tempfile.TemporaryDirectory() as scratch:
        if tree := chunks[0].file.tree:
            storage.write_root(written := Path(scratch, "friend"), tables(), tree)
        else:
            storage.write_parquet(written := Path(scratch, "friend"), tables())
        if not direct:
            return written.read_bytes()
        # Named by its content, so that a later run never replaces a friend that is in use.
        target = f"-{digest(hashes)[:8]}".join(posixpath.splitext(target))
        if not storage.exists(target):
            with storage.atomic(target) as path:
                shutil.copyfile(written, path)
        return target


def _friend_columns(morpher: Morpher, category: str, events: ak.Array, _: Chunk) -> Columns:
    return identity(events) | {_PREFIX + name: values for name, values in morpher(events, category=category).items()}
