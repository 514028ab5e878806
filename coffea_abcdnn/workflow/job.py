"""What a method gets from the workflow, and what it hands back."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import awkward as ak

from coffea_abcdnn.config import Config
from coffea_abcdnn.core.columns import Columns
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.progress import progress
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.extraction.chunks import Chunk, chunks_of, read_chunk
from coffea_abcdnn.extraction.datasets import Dataset, find_datasets, locate
from coffea_abcdnn.extraction.files import UnreadableFile
from coffea_abcdnn.extraction.pool import Pool
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.workflow.cache import Cache, code_digest

__all__ = ["Job", "Outcome", "StepFinished"]

log = logging.getLogger(__name__)

_FIRST_RANKS = {"simulation": 1_000_000, "background": 2_000_000, "signal": 3_000_000}

R = TypeVar("R")
ChunkFunction = Callable[[ak.Array, Chunk], R]


@dataclass(frozen=True)
class Outcome:
    """`record` joins summary.json. `files` are more outputs, by their path in the output folder."""

    estimate: Estimate
    samples: Samples
    regions: Regions | None
    binnings: Mapping[str, Binning]
    observed: Columns | None = None
    cutflow: Mapping[str, Any] = field(default_factory=dict)
    record: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes | Path] = field(default_factory=dict)


class StepFinished(Exception):
    """Ends a run that was asked for one step."""


class Job:
    """One run's inputs, workers and saved steps.

    `work` is a local folder for saved steps, and `last_step` the one to stop after. With `fresh`,
    no saved step is reused.
    """

    progress = staticmethod(progress)

    def __init__(
        self, config: Config, pool: Pool, work: Path | None = None, last_step: str | None = None, *, fresh: bool = False
    ) -> None:
        self.config, self.pool, self.fresh, self.last_step = config, pool, fresh, last_step
        self.processor = UserProcessor(config.processor, config.folder)
        self.storage = config.execution.storage and locate(config.execution.storage, config.folder).rstrip("/")
        self.cache = Cache(str(work / "steps") if work else None)
        self._parts = Cache(f"{self.storage}/steps-{digest(work)[:12]}") if self.storage else self.cache
        self._steps: list[str] = []
        self.has_read = False

    @cached_property
    def datasets(self) -> list[Dataset]:
        return find_datasets(self.config, self.pool)

    @property
    def state(self) -> str:
        """Changes with the inputs, the processor, the code and the steps so far."""
        return digest(self.datasets, self.config.luminosity, self.processor.digest, code_digest(), self._steps)

    def shared_folder(self, settings: object) -> str | None:
        """A folder for these settings that both workers and client reach, or None if there is no such place."""
        return self._parts.url(digest(self.state, settings)) if self.storage or self.pool.shares_disk else None

    def step(self, name: str, settings: object, compute: Callable[[], R], inputs: object = None) -> R:
        """The plain data that `compute` returns, or that it returned in an earlier run.

        It is redone when the code, `settings` or `inputs` change. By default `inputs` are the run's `state`.
        """
        key = digest(name, settings, code_digest(), self.state if inputs is None else inputs)
        self._steps.append(key)
        values: list[R] = [] if self.fresh else self.cache.load(key)
        reused = bool(values)
        if not reused:
            values = [compute()]
            Cache.save(self.cache.url(key), values[0])
        self.finished(name, reused=reused)
        return values[0]

    def finished(self, step: str, *, reused: bool = False) -> None:
        log.info("%s: %s", step, "reused" if reused else "done")
        if step == self.last_step:
            raise StepFinished

    def chunks(self, dataset: Dataset) -> list[Chunk]:
        return list(chunks_of(dataset, self.config.execution.chunksize, self._ranks[_group(dataset)]))

    def map_chunks(
        self, function: ChunkFunction[R], datasets: Sequence[Dataset], label: str | None = None, settings: object = None
    ) -> Iterator[tuple[Chunk, R]]:
        """Each chunk with `function(events, chunk)`, in order. A skipped file gives none of its chunks.

        With `settings`, which must cover all that `function` depends on but the processor, results are
        plain data and are saved one by one: by the workers, if the config names a storage.
        """
        owners = [(dataset, chunk) for dataset in datasets for chunk in self.chunks(dataset)]
        chunks, skipping = [chunk for _, chunk in owners], self.config.execution.skip_bad_files
        if settings is None:
            results = self.pool.map(partial(read_chunk, function), chunks, label)
        else:
            results = self._saved_results(
                function, chunks, label, digest(settings, self.processor.digest, code_digest())
            )
        held: list[tuple[Chunk, R]] = []
        for result, (dataset, chunk) in zip(results, owners, strict=True):
            if isinstance(result, UnreadableFile):
                dataset.skip(chunk.file.url, result, allowed=skipping)
            else:
                held.append((chunk, result))
            if not skipping or chunk.stop == chunk.file.entries:
                yield from () if chunk.file.url in dataset.skipped else held
                held = []

    def prune(self) -> None:
        self.cache.prune()
        self._parts.prune()

    @cached_property
    def _ranks(self) -> dict[object, dict[str, int]]:
        urls: dict[tuple[int, str | None], set[str]] = {}
        for dataset in self.datasets:
            urls.setdefault(_group(dataset), set()).update(dataset.trees)
        return {key: {url: rank for rank, url in enumerate(sorted(each), key[0])} for key, each in urls.items()}

    def _saved_results(
        self, function: ChunkFunction[R], chunks: Sequence[Chunk], label: str | None, settings: str
    ) -> Iterator[R | UnreadableFile]:
        keys = [digest(settings, chunk) for chunk in chunks]
        saved = set() if self.fresh else self._parts.keys()
        tasks = [
            (chunk, self._parts.url(key) if self.storage else None) for chunk, key in zip(chunks, keys, strict=True)
        ]
        work = partial(_read_and_save, function)
        missing = list(itertools.compress(tasks, (key not in saved for key in keys)))
        computed = self.pool.map(work, missing, label)
        for key, task in zip(keys, tasks, strict=True):
            if key in saved and (values := self._parts.load(key)):
                yield values[0]
                continue
            (sent,) = list(self.pool.map(work, [task])) if key in saved else [next(computed)]
            if isinstance(sent, UnreadableFile):
                yield sent
            elif sent:
                Cache.save(self._parts.url(key), sent[0])
                yield sent[0]
            elif values := self._parts.load(key):
                yield values[0]
            else:
                raise InputError(f"What the workers wrote to {self.storage} is not there: all must share that storage.")
        list(computed)
        self.has_read |= bool(missing)


def _group(dataset: Dataset) -> tuple[int, str | None]:
    """Files are ranked within a role, from its own first rank, so that a new signal leaves the data as they are."""
    return _FIRST_RANKS.get(dataset.role, 0), dataset.settings.shift


def _read_and_save(function: ChunkFunction[R], task: tuple[Chunk, str | None]) -> list[R] | UnreadableFile:
    """The result as a list of one, or an empty list once it is saved at the task's URL."""
    chunk, url = task
    result = read_chunk(function, chunk)
    if isinstance(result, UnreadableFile):
        return result
    Cache.save(url, result)
    return [] if url else [result]
