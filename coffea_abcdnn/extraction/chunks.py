"""One range of one file, as NanoEvents, through coffea's Runner."""

import itertools
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import awkward as ak
import numpy as np
from coffea import nanoevents
from coffea.processor.executor import ExecutorBase, Runner, WorkItem

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.files import InputFile, UnreadableFile

__all__ = ["Chunk", "chunks_of", "read_chunk"]

R = TypeVar("R")

_REMOTE_PAUSES = (0.5, 2.0)


@dataclass(frozen=True)
class Chunk:
    """`rank` is the file's place among its role's files. `metadata` becomes `events.metadata`.

    `needs_scale` marks a background whose size the config does not give.
    """

    file: InputFile
    start: int
    stop: int
    rank: int
    event_numbers: bool
    needs_scale: bool
    metadata: Mapping[str, Any]


class _NanoAOD(nanoevents.NanoAODSchema):  # type: ignore[misc]
    """Also for files without event numbers."""

    warn_missing_crossrefs = False
    event_ids = ()


class _Here(ExecutorBase):  # type: ignore[misc]
    """The pool has already brought the chunk to a worker."""

    def __call__(self, items: list[WorkItem], function: Callable[[WorkItem], R], accumulator: None) -> tuple[R, int]:
        return function(items[0]), 0


def chunks_of(dataset: Dataset, size: int, ranks: Mapping[str, int]) -> Iterator[Chunk]:
    """Nearly equal ranges of at most `size` entries. A file with no events has none."""
    metadata = {**dataset.metadata, "dataset": dataset.name, "sample": dataset.sample}
    needs_scale = dataset.role == "background" and not (dataset.xsec or "scale" in dataset.settings.model_fields_set)
    for file in dataset.files:
        if file.entries and file.url not in dataset.skipped:
            # With no rank, a numbered file's saved chunks still hold when other files come or go.
            rank = 0 if file.numbered and dataset.settings.event_numbers else ranks[file.url]
            count = -(-file.entries // max(size, file.least_chunk))
            for start, stop in itertools.pairwise(file.entries * i // count for i in range(count + 1)):
                yield Chunk(file, start, stop, rank, dataset.settings.event_numbers, needs_scale, metadata)


def read_chunk(function: Callable[[ak.Array, Chunk], R], chunk: Chunk) -> R | UnreadableFile:
    """`function(events, chunk)`. The events always have `run`, `luminosityBlock` and `event`."""
    result = _attempt(function, chunk)
    for pause in _REMOTE_PAUSES if "://" in chunk.file.url else ():
        if isinstance(result, UnreadableFile):
            time.sleep(pause)
            result = _attempt(function, chunk)
    return result


def _attempt(function: Callable[[ak.Array, Chunk], R], chunk: Chunk) -> R | UnreadableFile:
    schema = _schema_class(chunk.file.schema)
    try:
        with warnings.catch_warnings():
            # These tell, for every chunk, of branches that the schema passes over.
            warnings.filterwarnings("ignore", module=r"coffea\.nanoevents\.(mapping|schemas)")
            read = _from_root if chunk.file.tree else _from_parquet
            outcome = read(partial(_caught, function, chunk), chunk, schema)
    except Exception as error:
        if cause := _raised_in("schemas", error):
            advice = "Set the sample's `schema`: Base gives the columns as the file names them."
            raise InputError(f"{chunk.file.url} is not {chunk.file.schema} ({cause!r}). {advice}") from error
        return UnreadableFile.because(chunk.file.url, error.__cause__ or error)
    if "error" not in outcome:
        return outcome["result"]  # type: ignore[no-any-return]
    # Columns are read on first use, so a damaged one fails inside the user's code.
    if cause := _raised_in("mapping", outcome["error"]):
        return UnreadableFile.because(chunk.file.url, cause)
    raise outcome["error"]


def _caught(function: Callable[[ak.Array, Chunk], R], chunk: Chunk, events: ak.Array) -> dict[str, Any]:
    """Keeps the function's errors apart from the file's, which the Runner would not."""
    try:
        return {"result": function(_with_identity(events, chunk), chunk)}
    except Exception as error:
        return {"error": error}


def _raised_in(part: str, error: BaseException | None) -> BaseException | None:
    """The error, or that of its causes, which came through this part of NanoEvents."""
    while error is not None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(name.startswith(f"coffea.nanoevents.{part}") for name in modules) and not isinstance(error, MemoryError):
            return error
        error = error.__cause__
    return None


def _from_root(process: Callable[[ak.Array], Any], chunk: Chunk, schema: type) -> Any:
    metadata = dict(chunk.metadata)
    item = WorkItem(metadata["dataset"], chunk.file.url, chunk.file.tree, chunk.start, chunk.stop, b"", metadata)
    return Runner(_Here(), schema=schema, processor_compression=None)([item], process)


def _from_parquet(process: Callable[[ak.Array], Any], chunk: Chunk, schema: type) -> Any:
    from coffea_abcdnn.extraction.parquet import open_parquet

    metadata = {**chunk.metadata, "filename": chunk.file.url, "entrystart": chunk.start, "entrystop": chunk.stop}
    with open_parquet(chunk.file.url, chunk.start, chunk.stop) as rows:
        factory = nanoevents.NanoEventsFactory.from_parquet(
            rows, entry_stop=chunk.stop - chunk.start, schemaclass=schema, metadata=metadata
        )
        return process(factory.events())


def _schema_class(name: str) -> type:
    known = {key.removesuffix("Schema"): value for key, value in vars(nanoevents).items() if key.endswith("Schema")}
    known["NanoAOD"] = _NanoAOD
    for key, schema in known.items():
        if key.lower() == name.lower().removesuffix("schema"):
            return schema  # type: ignore[no-any-return]
    raise InputError(f"coffea has no schema {name!r}. {suggest(name, known)}")


def _with_identity(events: ak.Array, chunk: Chunk) -> ak.Array:
    form = events.layout.form
    has = {
        name: chunk.event_numbers and name in form.fields and "int" in getattr(form.content(name), "primitive", "")
        for name in ("run", "luminosityBlock", "event")
    }
    if not has["event"]:
        has = dict.fromkeys(has, False)
        events["event"] = np.arange(chunk.start, chunk.stop, dtype=np.uint64)
    if not has["luminosityBlock"]:
        events["luminosityBlock"] = np.full(len(events), 0 if has["run"] else chunk.rank, np.uint32)
    if not has["run"]:
        events["run"] = np.zeros(len(events), np.uint32)
    return events
