"""Events that the user's own Runner or `apply_to_fileset` hands over, made like those that a run reads itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import awkward as ak

from coffea_abcdnn.core.columns import IDENTITY, MIXED_SET, MIXED_SETS, SELECTED, is_weight
from coffea_abcdnn.extraction.branches import ColumnNames
from coffea_abcdnn.extraction.chunks import Chunk, chunk_of, with_identity
from coffea_abcdnn.extraction.datasets import Dataset, requests
from coffea_abcdnn.extraction.files import SKIM_FACTOR, described
from coffea_abcdnn.extraction.listing import ListedFile, locate
from coffea_abcdnn.extraction.processor import UserProcessor, flattened_weights, metadata_of

__all__ = ["Returned", "in_partitions", "is_lazy", "wanted_output"]

R = TypeVar("R")

_PARTITION_BITS = 32


class Returned(UserProcessor):
    """Stands in for a processor that has already run, with its `output`."""

    def __init__(self, output: Mapping[str, Any]) -> None:
        self._output, self.by_name = output, False

    def __call__(self, events: ak.Array) -> Mapping[str, Any]:
        return self._output


def is_lazy(events: Any) -> bool:
    """Whether these are dask-awkward events."""
    return hasattr(events, "npartitions")


def wanted_output(processor: UserProcessor, events: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those of the `names` that a processor returns, with its mask, event numbers and weights. Nothing is computed."""
    output = processor(events)
    further = () if processor.by_name else (SELECTED, *IDENTITY)
    found = {name: output[name] for name in (*names, *further) if name in output and not is_weight(name)}
    return found if processor.by_name else found | flattened_weights(output)


def in_partitions(
    function: Callable[[ak.Array, Chunk, Mapping[str, Any]], R],
    output_of: Callable[[Any], Mapping[str, Any]],
    events: Any,
    dataset: Dataset,
    ranks: Mapping[tuple[str, str | None], int],
) -> list[Any]:
    """Run a function on the user's events, eager or lazy.

    Args:
        function: Takes concrete events with their identity and file's columns, their chunk, and `output_of` them.
        output_of: Runs the user's code. It sees the dataset's metadata, as it does in a run.
        events: One chunk of NanoEvents, or a whole dataset as a dask-awkward array.
        dataset: What they belong to. Its files need not be opened.
        ranks: Its files' ranks, by URL and tree.

    Returns:
        The function's result in a list, or a `dask.delayed` one for each partition.
    """
    given = dict(metadata_of(events))
    metadata = given | dict(dataset.metadata)
    # PHYSLITE keeps the event numbers and the weights in a record.
    names = [
        *events.fields,
        *(f"EventInfo.{name}" for name in (events.EventInfo.fields if "EventInfo" in events.fields else ())),
    ]
    names += filter(None, [dataset.settings.weight])
    url = locate(given["filename"], Path.cwd()) if "filename" in given else ""
    file = described(
        replace(requests(dataset, None)[0], listed=ListedFile(url)),
        None,
        1,
        ColumnNames(names),
        lambda name: _is_integer(events, name),
    )
    rank = next((rank for (listed, _), rank in ranks.items() if listed == url), min(ranks.values()))
    chunk = chunk_of(dataset, file, 0, 0, rank)
    needed = filter(
        None, (file.weight, SKIM_FACTOR, MIXED_SET, MIXED_SETS, *file.identity.values(), *chunk.weight_columns.values())
    )
    found = filter(None, map(ColumnNames(names).find, needed))
    columns = {name: _column(events, name) for name, _ in found}
    events = ak.with_parameter(events, "metadata", metadata)
    if not is_lazy(events):
        chunk = replace(chunk, start=(start := given.get("entrystart", 0)), stop=start + len(events))
        events = with_identity(events, ColumnNames(columns), columns.__getitem__, chunk)
        return [function(events, chunk, output_of(events))]
    import dask

    own = ak.zip({**columns, "": ak.local_index(events, axis=0)}, depth_limit=1).to_delayed()
    outputs = ak.zip(dict(output_of(events)), depth_limit=1).to_delayed()
    call = dask.delayed(_OnPartition(function, chunk))
    return [call(number, *pair) for number, pair in enumerate(zip(own, outputs, strict=True))]


class _OnPartition:
    def __init__(self, function: Callable[[ak.Array, Chunk, Mapping[str, Any]], Any], chunk: Chunk) -> None:
        self._function, self._chunk = function, chunk

    def __call__(self, number: int, columns: ak.Array, output: ak.Array) -> Any:
        # A partition does not know its file, so its number keeps invented event numbers apart.
        start = number << _PARTITION_BITS
        chunk = replace(self._chunk, start=start, stop=start + len(columns))
        events = with_identity(columns, ColumnNames(columns.fields), columns.__getitem__, chunk)
        return self._function(events, chunk, {name: output[name] for name in output.fields})


def _column(events: Any, name: str) -> Any:
    return events[name] if name in events.fields else events[tuple(name.split(".", 1))]


def _is_integer(events: Any, name: str) -> bool:
    kind = getattr(_column(events, name).layout.form, "primitive", "")
    return "int" in kind or kind == "float64"
