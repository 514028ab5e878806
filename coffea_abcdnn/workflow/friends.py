"""A trained model on whole files: friend columns, row for row."""

import pickle
import posixpath
import tempfile
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import awkward as ak
import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Columns
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk, read_chunk
from coffea_abcdnn.extraction.files import UnreadableFile
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.extraction.selection import identity
from coffea_abcdnn.workflow.cache import code_digest
from coffea_abcdnn.workflow.job import Job

if TYPE_CHECKING:
    from coffea_abcdnn.methods.abcdnn.model import Model

__all__ = ["Morpher", "write_friends"]

_PREFIX = "abcdnn_"


class Morpher:
    """A model and the processor that makes its inputs, as a function of events for your own processor.

    It is small to send, and each worker process unpacks the model once. Without a processor, the
    model's inputs are read from the events by name.
    """

    def __init__(self, model: "Model", processor: Any = None) -> None:
        self._model = pickle.dumps(model)
        self._processor = processor if isinstance(processor, UserProcessor) else UserProcessor(processor)

    def __call__(self, events: ak.Array, region: str | None = None) -> Columns:
        """For every event: the morphed features and the factor `weight`, as `Model.apply` gives them, and `applied`.

        Where an event is not selected or the model passes it over, features are NaN and the factor is zero.
        """
        model = _unpacked(self._model)
        rows, table = self._processor.columns(events, model.inputs)
        table |= {name: np.asarray(events[name])[rows] for name in IDENTITY if name in events.fields}
        output = {}
        for name, values in model.apply(table, region).items():
            output[name] = np.full(len(events), 0 if name == WEIGHT else np.nan, np.float32)
            output[name][rows] = values
        return {**output, "applied": ~np.isnan(output[model.features[0]])}


@lru_cache(4)
def _unpacked(pickled: bytes) -> "Model":
    return pickle.loads(pickled)  # type: ignore[no-any-return]


def write_friends(job: Job, model: "Model") -> tuple[dict[str, dict[str, str]], dict[str, Path]]:
    """Each simulation file's friend, by sample, and the local files among them that belong in the output folder."""
    morpher, settings = (
        Morpher(model, job.processor),
        digest(storage.dumps(model, "model"), job.processor.digest, code_digest()),
    )
    version = f"{storage.file_name(job.config.name)}-{settings[:8]}"
    listed: dict[str, dict[str, str]] = {}
    local: dict[str, Path] = {}
    tasks: list[tuple[Sequence[Chunk], str]] = []
    for dataset in (each for each in job.datasets if each.role == "simulation"):
        by_file: dict[str, list[Chunk]] = {}
        for chunk in job.chunks(dataset):
            by_file.setdefault(chunk.file.url, []).append(chunk)
        names = {url: posixpath.basename(url.partition("?")[0]) for url in by_file}
        stems = Counter(names.values())
        folder = "/".join(map(storage.file_name, dict.fromkeys([dataset.sample, dataset.name])))
        for url, chunks in by_file.items():
            key, name = digest(settings, chunks[0].file, chunks[0].rank, chunks[0].metadata), names[url]
            stem = storage.file_name(posixpath.splitext(name)[0] + (f"-{digest(url)[:8]}" if stems[name] > 1 else ""))
            suffix = ".root" if chunks[0].file.tree else ".parquet"
            if job.config.friends == "beside" or job.storage:
                base = posixpath.dirname(url) if job.config.friends == "beside" else job.storage
                # The name holds the key, so that a later run never replaces a friend that is in use.
                target = shown = f"{base}/friends/{version}/{folder}/{stem}-{key[:8]}{suffix}"
            else:
                target, shown = str(job.cache.url(key)), f"friends/{folder}/{stem}{suffix}"
                local[shown] = Path(target)
            listed.setdefault(dataset.sample, {})[url] = shown
            if job.fresh or not storage.exists(target):
                tasks.append((chunks, target))
    direct = not local or job.pool.shares_disk
    results = job.pool.map(partial(_write_friend, morpher, direct), tasks, "Writing friends")
    for content, (_, target) in zip(results, tasks, strict=True):
        if content is not None:
            storage.write_bytes(target, content)
        elif not storage.exists(target):
            raise InputError(f"What a worker wrote to {target} is not there: all must share that storage.")
    job.finished("friends", reused=not tasks)
    return listed, local


def _write_friend(morpher: Morpher, direct: bool, task: tuple[Sequence[Chunk], str]) -> bytes | None:
    """Write to the task's target, or return the file where the worker cannot reach that."""
    chunks, target = task
    tables, tree = (_friend_columns(morpher, chunk) for chunk in chunks), chunks[0].file.tree
    with tempfile.TemporaryDirectory() as scratch:
        location = target if direct else f"{scratch}/friend"
        if tree:
            storage.write_root(location, tables, tree)
        else:
            storage.write_parquet(location, tables)
        return None if direct else storage.read_bytes(location)


def _friend_columns(morpher: Morpher, chunk: Chunk) -> Columns:
    def columns(events: ak.Array, _: Chunk) -> Columns:
        return identity(events) | {_PREFIX + name: values for name, values in morpher(events).items()}

    if isinstance(result := read_chunk(columns, chunk), UnreadableFile):
        raise result
    return result
