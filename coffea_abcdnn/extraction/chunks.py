"""One range of one file, as NanoEvents."""

import itertools
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, Columns
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.branches import Branches, ColumnNames, tree_columns
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.files import InputFile, UnreadableFile
from coffea_abcdnn.extraction.processor import BRANCHES, flat
from coffea_abcdnn.extraction.shipping import UserCode

__all__ = ["Chunk", "chunk_of", "chunks_of", "identity", "read_chunk", "with_identity"]

R = TypeVar("R")

_REMOTE_PAUSES = (0.5, 2.0)
_IDENTITY_TYPES = dict(zip(IDENTITY, (np.uint32, np.uint32, np.uint64), strict=True))


@dataclass(frozen=True)
class Chunk:
    """The entries of one task.

    Args:
        file: Their file.
        start: The first entry.
        stop: The entry after the last.
        rank: The file's place among its role's files, which stands in for a missing luminosity block.
        dataset: The `key` of its dataset.
        metadata: What becomes `events.metadata`.
        has_xsec: Whether the dataset is scaled to a cross-section.
        trusts_numbers: False if the user says that the event numbers do not identify events.
        weight_columns: By the name of a variation, as btagUp, the column that holds its weights.
        schema: The user's own schema class, if any.
    """

    file: InputFile
    start: int
    stop: int
    rank: int
    dataset: tuple[str, str, str | None]
    metadata: Mapping[str, Any]
    has_xsec: bool = False
    trusts_numbers: bool = True
    weight_columns: Mapping[str, str] = field(default_factory=dict)
    schema: UserCode | None = None


def chunks_of(
    dataset: Dataset, size: int, ranks: Mapping[tuple[str, str | None], int], schema: UserCode | None
) -> Iterator[Chunk]:
    """Nearly equal ranges of at most `size` entries, with the `ranks` of `file_ranks`. An empty file has none."""
    for file in dataset.read_files:
        rank = ranks.get((file.url, file.tree)) or ranks.get((file.url, None), 0)
        for first, end in file.ranges:
            count = -(-(end - first) // max(size, file.least_chunk))
            for start, stop in itertools.pairwise(first + (end - first) * i // max(count, 1) for i in range(count + 1)):
                yield chunk_of(dataset, file, start, stop, rank, schema)


def chunk_of(
    dataset: Dataset, file: InputFile, start: int, stop: int, rank: int, schema: UserCode | None = None
) -> Chunk:
    columns = {key: name for at, each in dataset.systematics.items() for key, name in each.weight_columns(at).items()}
    numbers, rank = bool(dataset.settings.event_numbers), 0 if "run" in file.identity else rank
    return Chunk(file, start, stop, rank, dataset.key, dataset.metadata, bool(dataset.xsec), numbers, columns, schema)


def read_chunk(function: Callable[[ak.Array, Chunk], R], chunk: Chunk) -> R | UnreadableFile:
    """`function(events, chunk)`. The events always have `run`, `luminosityBlock` and `event`."""
    result = _attempt(function, chunk)
    for pause in _REMOTE_PAUSES if "://" in chunk.file.url else ():
        if isinstance(result, UnreadableFile):
            time.sleep(pause)
            result = _attempt(function, chunk)
    return result


def identity(events: Any) -> Columns:
    """The three columns that name each event, in the types that tables hold them in."""
    numbers = {name: np.asarray(flat(events[name], name)) for name in IDENTITY}
    for name, values in numbers.items():
        if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
            raise InputError(f"The column for {name!r} does not hold whole numbers. Set the sample's `event_numbers`.")
    return {name: numbers[name].astype(kind) for name, kind in _IDENTITY_TYPES.items()}


def _attempt(function: Callable[[ak.Array, Chunk], R], chunk: Chunk) -> R | UnreadableFile:
    opened = False
    try:
        with warnings.catch_warnings():
            # These tell of branches that the schema passes over.
            warnings.filterwarnings("ignore", module=r"coffea\.nanoevents\.(mapping|schemas)")
            with _open(chunk) as events:
                opened = True
                return function(events, chunk)
    except UnreadableFile as error:
        return error
    except Exception as error:
        # Columns are read on first use, so a damaged one fails inside the user's code.
        if cause := _raised_in("mapping", error):
            return UnreadableFile.because(chunk.file.url, cause)
        if opened or isinstance(error, InputError | MemoryError):
            raise
        if chunk.schema or _raised_in("schemas", error):
            advice = "Set the sample's `schema`: Base gives the columns as the file names them."
            raise InputError(f"{chunk.file.url} is not {chunk.file.schema} ({error!r}). {advice}") from error
        return UnreadableFile.because(chunk.file.url, error)


def _raised_in(part: str, error: BaseException | None) -> BaseException | None:
    """The error, or that of its causes, which came through this part of NanoEvents."""
    while error is not None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(name.startswith(f"coffea.nanoevents.{part}") for name in modules) and not isinstance(error, MemoryError):
            return error
        error = error.__cause__
    return None


@contextmanager
def _open(chunk: Chunk) -> Iterator[ak.Array]:
    file, size = chunk.file, chunk.stop - chunk.start
    metadata = {"filename": file.url, "entrystart": chunk.start, "entrystop": chunk.stop}
    if file.tree:
        import uproot

        with uproot.open({file.url: None}, array_cache=None) as opened:
            tree, entries = opened[file.tree], {"entry_start": chunk.start, "entry_stop": chunk.stop}
            metadata |= {"treename": file.tree, "fileuuid": str(opened.file.uuid)}
            events = _nanoevents("from_root", opened, chunk, metadata, treepath=file.tree, **entries)
            yield with_identity(events, tree_columns(tree), lambda name: tree[name].array(**entries), chunk)
    else:
        from coffea_abcdnn.extraction.parquet import for_coffea, open_parquet

        with (
            open_parquet(file.url, chunk.start, chunk.stop) as rows,
            for_coffea(rows) if file.schema else nullcontext() as source,
        ):
            events = _nanoevents("from_parquet", source, chunk, metadata, entry_stop=size)
            names = ColumnNames(rows.schema_arrow.names)
            yield with_identity(events, names, lambda name: ak.from_arrow(rows.read([name])[0]), chunk)


def _nanoevents(reader: str, source: Any, chunk: Chunk, metadata: dict[str, Any], **options: Any) -> ak.Array:
    """Where columns are only read by name, empty records spare the schema's work."""
    metadata = metadata | dict(chunk.metadata)
    if chunk.file.schema is None:
        return ak.Array(ak.contents.RecordArray([], [], chunk.stop - chunk.start, parameters={"metadata": metadata}))
    from coffea.nanoevents import NanoEventsFactory

    schema = chunk.schema.instance if chunk.schema else _named_schema(chunk.file.schema)
    return getattr(NanoEventsFactory, reader)(source, schemaclass=schema, metadata=metadata, **options).events()


def _named_schema(name: str) -> type:
    from coffea import nanoevents

    known = {key.removesuffix("Schema"): value for key, value in vars(nanoevents).items() if key.endswith("Schema")}
    # NanoAOD's own class refuses a file without event numbers.
    known["NanoAOD"] = type("NanoAOD", (known["NanoAOD"],), {"warn_missing_crossrefs": False, "event_ids": ()})
    for key, schema in known.items():
        if key.lower() == name.lower().removesuffix("schema"):
            return schema  # type: ignore[no-any-return]
    raise InputError(f"coffea has no schema {name!r}. {suggest(name, known)} Name your own as file.py:Name.")


def with_identity(events: ak.Array, names: ColumnNames, read: Callable[[str], ak.Array], chunk: Chunk) -> ak.Array:
    """With an identity for each event, and with the file's own columns at hand."""

    def checked(name: str) -> ak.Array:
        try:
            return read(name)
        except MemoryError:
            raise
        except Exception as error:  # A damaged file raises whatever its bytes lead the reader to.
            raise UnreadableFile.because(chunk.file.url, error) from error

    branches, size = Branches(names, checked), chunk.stop - chunk.start
    invented = {
        "run": np.zeros(size, np.uint32),
        "luminosityBlock": np.full(size, chunk.rank, np.uint32),
        "event": np.arange(chunk.start, chunk.stop, dtype=np.uint64),
    }
    for key, values in invented.items():
        if (column := chunk.file.identity.get(key)) != key or key not in events.fields:
            events[key] = values if column is None else flat(branches[column], column)
    events.attrs[BRANCHES] = branches
    return events
