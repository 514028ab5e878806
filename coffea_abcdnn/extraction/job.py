"""What a method gets from the workflow: the config, the datasets, the workers and the saved steps."""

import itertools
import logging
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import awkward as ak

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk, chunks_of, read_chunk
from coffea_abcdnn.extraction.datasets import Dataset, file_ranks, find_datasets, shifted_datasets
from coffea_abcdnn.extraction.files import UnreadableFile
from coffea_abcdnn.extraction.listing import locate
from coffea_abcdnn.extraction.observables import Observables
from coffea_abcdnn.extraction.pool import Pool, WorkersDied
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.extraction.shipping import UserCode, file_stamp, opened_files
from coffea_abcdnn.extraction.steps import SavedValues, Steps, code_digest

__all__ = ["Job"]

log = logging.getLogger(__name__)

R = TypeVar("R")
ChunkFunction = Callable[[ak.Array, Chunk], R]


class Job:
    """One run's inputs, workers and saved steps. As a context manager, it deletes the checkpoints when the run ends.

    Args:
        config: The settings.
        pool: The workers.
        work: A local folder for saved steps, or None to keep nothing for a later run.
        last_step: The step to stop after.
        fresh: Whether to reuse nothing.
        collected: The chunks that a `Collector` has read in the user's own job, each with what it kept.
    """

    def __init__(
        self,
        config: AnalysisSettings,
        pool: Pool,
        work: Path | None = None,
        last_step: str | None = None,
        *,
        fresh: bool = False,
        collected: Sequence[tuple[Chunk, Any]] | None = None,
    ) -> None:
        self.config, self.pool, self.steps = config, pool, Steps(work, last_step, fresh=fresh)
        self.processor = UserProcessor(config.processor, config.folder)
        self.observables = Observables(config)
        self.storage = config.execution.storage and locate(config.execution.storage, config.folder).rstrip("/")
        shared = self.storage and f"{self.storage}/checkpoints-{digest(work or uuid.uuid4().hex)[:12]}"
        self._checkpoints = SavedValues(shared or (str(work / "checkpoints") if work else None))
        self._resumable, self.collected = work is not None, collected
        if fresh or collected is not None:
            self._checkpoints.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # After a mistake of theirs, users edit things: nothing that was read before it can be trusted.
        mistake = isinstance(error, InputError) and not isinstance(error, UnreadableFile | WorkersDied)
        if error is None or mistake or not self._resumable:
            self._checkpoints.clear()
        if error is None:
            self.steps.saved.prune()

    @cached_property
    def datasets(self) -> list[Dataset]:
        """Those of all samples, with their files opened."""
        return find_datasets(self.config, self.pool)

    @cached_property
    def shifted_datasets(self) -> list[Dataset]:
        """A further pass over a dataset for each side of each of its systematics with `shift`."""
        return shifted_datasets(self.datasets)

    def shared_folder(self, settings: object) -> str | None:
        """A folder for these settings that workers and client reach until the run ends, or None if there is none."""
        reachable = self.storage or self.pool.shares_disk
        return self._checkpoints.url(digest(self._state, settings)) if reachable else None

    def checkpoint(self, settings: object, compute: Callable[[], R]) -> R:
        """The plain data that `compute` returns, or returned in an unfinished run with these files and `settings`."""
        return self.steps.keep((self._state, settings), compute, self._checkpoints)

    def chunks(self, dataset: Dataset) -> list[Chunk]:
        size, ranks = self.config.execution.chunksize, self._ranks[dataset.key[:2]]
        return list(chunks_of(dataset, size, ranks, self._schemas.get(dataset.sample)))

    def map_chunks(
        self, function: ChunkFunction[R], datasets: Sequence[Dataset], label: str | None = None, settings: object = None
    ) -> Iterator[tuple[Chunk, R]]:
        """Each chunk with `function(events, chunk)`, in order. A skipped file gives none of its chunks.

        With `settings`, which must cover all that `function` depends on but the processor, results are
        plain data and are checkpoints. The workers save them, if the config names a storage.
        """
        if self.collected is not None and settings is not None:
            yield from itertools.chain.from_iterable(map(self._from_collected, datasets))
            return
        owners = [(dataset, chunk) for dataset in datasets for chunk in self.chunks(dataset)]
        chunks, skipping = [chunk for _, chunk in owners], self.config.execution.skip_bad_files
        if settings is None:
            results = self.pool.map(partial(read_chunk, function), chunks, label)
        else:
            results = self._resumed(function, chunks, label, digest(settings, self.processor.source, code_digest()))
        outcomes = zip(results, owners, strict=True)
        for _, of_file in itertools.groupby(outcomes, lambda each: (each[1][1].dataset, each[1][1].file.url)):
            held = []
            for result, (dataset, chunk) in of_file:
                if isinstance(result, UnreadableFile):
                    dataset.skip(chunk.file.url, result, allowed=skipping)
                elif skipping:
                    held.append((chunk, result))
                else:
                    yield chunk, result
            yield from () if chunk.file.url in dataset.skipped else held

    @property
    def _state(self) -> str:
        return digest(
            self.datasets, self.config.total_luminosity, self.config.eras, self.processor.source, code_digest()
        )

    @cached_property
    def _schemas(self) -> dict[str, UserCode]:
        """The users' own, by sample."""
        given = {name: sample.schema_name for name, sample in self.config.samples.items()}
        own = {name: schema for name, schema in given.items() if isinstance(schema, type) or ":" in (schema or "")}
        return {name: UserCode(schema, self.config.folder, "schema") for name, schema in own.items()}

    @cached_property
    def _ranks(self) -> dict[tuple[str, str], dict[tuple[str, str | None], int]]:
        return file_ranks(self.datasets)

    def _from_collected(self, dataset: Dataset) -> list[tuple[Chunk, Any]]:
        """A dataset's part of what the user's own job has read, which must be all of it, once."""
        found = sorted(
            (each for each in self.collected or () if each[0].dataset == dataset.key),
            key=lambda each: (each[0].file.url, each[0].start),
        )
        urls = {chunk.file.url for chunk, _ in found}
        if not urls <= {file.url for file in dataset.files}:  # Lazy events do not know their files.
            if len({file.recorded_sum is None for file in dataset.files if file.wanted}) > 1 and dataset.xsec:
                raise InputError(f"Only some files of {dataset.name!r} have a Runs tree. Give its `sum_of_weights`.")
            first = next(file for file in dataset.files if file.wanted)
            found = [(replace(chunk, file=first), kept) for chunk, kept in found]
        elif urls and self.config.execution.skip_bad_files:
            for url in {file.url for file in dataset.read_files if file.wanted} - urls:
                dataset.skip(url, UnreadableFile(f"Your job did not read {url}."), allowed=True)
        share = sum(chunk.stop - chunk.start for chunk, _ in found) / sum(file.wanted for file in dataset.read_files)
        if share != 1:
            raise InputError(
                f"The Collector has seen {share:.1%} of the events of {dataset.name!r}. Run it once over each whole "
                "chunk of that dataset, under that name, or list only the files and `steps` that it ran over."
            )
        self.steps.mark_redone()
        return found

    def _resumed(
        self, function: ChunkFunction[R], chunks: Sequence[Chunk], label: str | None, settings: str
    ) -> Iterator[R | UnreadableFile]:
        keys = [digest(settings, chunk) for chunk in chunks]
        saved = self._still_valid(function, dict(zip(keys, chunks, strict=True)))
        urls = [self._checkpoints.url(key) if self.storage else None for key in keys]
        tasks, work = list(zip(chunks, urls, strict=True)), partial(_read_and_save, function)
        missing = list(itertools.compress(tasks, (key not in saved for key in keys)))
        computed = self.pool.map(work, missing, label)
        for key, task in zip(keys, tasks, strict=True):
            if key in saved and (values := self._checkpoints.load(key)) and _is_current(values[0][1]):
                yield values[0][0]
                continue
            self.steps.mark_redone()
            (sent,) = list(self.pool.map(work, [task])) if key in saved else [next(computed)]
            if isinstance(sent, UnreadableFile):
                yield sent
            elif sent:
                SavedValues.save(self._checkpoints.url(key), sent[0])
                yield sent[0][0]
            elif values := self._checkpoints.load(key):
                yield values[0][0]
            else:
                raise InputError(f"What the workers wrote to {self.storage} is not there: all must share that storage.")
        list(computed)

    def _still_valid(self, function: ChunkFunction[R], chunks: dict[str, Chunk]) -> set[str]:
        """The keys of the checkpoints, if each dataset's longest one comes out the same when it is read again."""
        saved = self._checkpoints.keys() & chunks.keys()
        by_length = sorted(saved, key=lambda key: (chunks[key].stop - chunks[key].start, -chunks[key].start, key))
        probes = list({chunks[key].dataset: key for key in by_length}.values())
        again = self.pool.map(partial(read_chunk, function), [chunks[key] for key in probes])
        stored = [self._checkpoints.load(key) for key in probes]
        same = [each and digest(result) == digest(each[0][0]) for result, each in zip(again, stored, strict=True)]
        if all(same) and all(_is_current(each[0][1]) for each in stored):
            return saved
        log.info("The processor's results have changed since the unfinished run, so all files are read again.")
        self._checkpoints.clear()
        return set()


def _is_current(stamps: Mapping[str, list[int]]) -> bool:
    return all(file_stamp(path) == stamp for path, stamp in stamps.items())


def _read_and_save(function: ChunkFunction[R], task: tuple[Chunk, str | None]) -> list[tuple[R, Any]] | UnreadableFile:
    """The result and the files that the processor read, as a list of one; or none, once saved at the task's URL."""
    chunk, url = task
    result = read_chunk(function, chunk)
    if isinstance(result, UnreadableFile):
        return result
    SavedValues.save(url, checkpoint := (result, opened_files(but=chunk.file.url)))
    return [] if url else [checkpoint]
