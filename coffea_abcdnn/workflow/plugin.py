"""A config as a coffea processor, for the user's own Runner or `apply_to_fileset`."""

import functools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import awkward as ak
from coffea.processor import ProcessorABC

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.datasets import file_ranks, list_datasets, shifted_datasets
from coffea_abcdnn.extraction.foreign import in_partitions, is_lazy
from coffea_abcdnn.extraction.processor import metadata_of
from coffea_abcdnn.methods.protocol import ChunkReader
from coffea_abcdnn.storage import Location
from coffea_abcdnn.workflow.config import Config, ConfigLike

__all__ = ["Collected", "Collector"]


@dataclass(frozen=True)
class Collected:
    """What a `Collector` has kept of some chunks. coffea adds these up.

    Attributes:
        chunks: Each chunk's description, and what was kept of it. On a grid, no blind event is among that.
        hists: For each feature whose bins the config gives, a `hist.Hist` with the axes `process`, `region` and the
            feature. Simulation is not yet scaled to the luminosity.
    """

    chunks: tuple[tuple[Chunk, Any], ...] = field(default=(), repr=False)
    hists: Mapping[str, Any] = field(default_factory=dict)

    def __add__(self, other: "Collected") -> "Collected":
        both = {name: self.hists[name] + other.hists[name] for name in self.hists.keys() & other.hists.keys()}
        return Collected(self.chunks + other.chunks, {**self.hists, **other.hists, **both})


class Collector(ProcessorABC):  # type: ignore[misc]
    """Reads for a config inside your own coffea job: it selects, blinds, and collects what the method needs.

    For a grid of regions that is columns and histograms, and for mixing it is hemispheres. Run it with any executor,
    or call its `process` in a processor of your own, and give the accumulated output to `estimate`.

    Args:
        config: A YAML file, or a mapping of the same keys. The datasets that you run over are matched by name to those
            of its samples' filesets, or to its samples. Others are passed over.
    """

    def __init__(self, config: ConfigLike) -> None:
        self._config = config = Config.load(config)
        config.method.check_used(config)
        listed = list_datasets(config)
        self._ranks = file_ranks(listed)
        # A chunk needs one file's description, and a fileset may list thousands.
        self._datasets = [replace(each, listed=each.listed[:1]) for each in (*listed, *shifted_datasets(listed))]
        self._reader = config.method.chunk_reader(config, listed)

    def process(self, events: Any) -> Any:
        """Collect from some events.

        Args:
            events: A whole chunk of NanoEvents, or a dataset as a dask-awkward array. Select in the config's
                processor and not before, since simulation is normalised to all its events.

        Returns:
            A `Collected`, which for dask-awkward events is a `dask.delayed` one.
        """
        name = metadata_of(events).get("dataset")
        parts = [
            part
            for dataset in self._datasets
            if dataset.name == name
            for part in in_partitions(
                functools.partial(_collect, self._reader),
                self._reader.output,
                events,
                dataset,
                self._ranks[dataset.key[:2]],
            )
        ]
        if not is_lazy(events):
            return _total(*parts)
        import dask

        return dask.delayed(_total)(*parts)

    def postprocess(self, accumulator: Any) -> Any:
        """Do nothing, as coffea requires.

        Args:
            accumulator: The job's output.

        Returns:
            The same.
        """
        return accumulator

    def estimate(self, accumulated: Any, output: Location, *, client: Any = None) -> Any:
        """Predict and validate, as `run` does once it has read the files.

        Args:
            accumulated: The computed output of your job. Every `Collected` in it is used, at any depth.
            output: A local folder: a new or empty one, or an earlier run's.
            client: A `distributed.Client` for the training or the mixing.

        Returns:
            A `Result`, or a `Search` if the config has categories.
        """
        from coffea_abcdnn.workflow.runs import run_steps

        if self._config is None:
            raise InputError("This Collector is a worker's copy. Call `estimate` on the one that you made.")
        return run_steps(self._config, output, client=client, collected=_total(*_within(accumulated)).chunks)

    def __getstate__(self) -> dict[str, Any]:
        """The config stays behind: it may hold the processor as an object that workers cannot import."""
        return vars(self) | {"_config": None}


def _collect(reader: ChunkReader, events: ak.Array, chunk: Chunk, output: Mapping[str, Any]) -> Collected:
    kept = reader.keep(events, chunk, output)
    return Collected(((replace(chunk, metadata={}, schema=None), kept),), reader.hists(chunk, kept))


def _total(*parts: Collected) -> Collected:
    hists = functools.reduce(operator.add, (Collected(hists=part.hists) for part in parts), Collected()).hists
    return Collected(tuple(chunk for part in parts for chunk in part.chunks), hists)


def _within(value: Any) -> Iterator[Collected]:
    if isinstance(value, Collected):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _within(each)
    elif hasattr(value, "__dask_graph__"):
        raise InputError("The output is still lazy. Give `estimate` what dask.compute returns for it.")
