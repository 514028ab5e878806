"""What is in one input file, found without reading its events."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coffea_abcdnn.core.digest import digest, stream_digest
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.branches import ColumnNames, tree_columns
from coffea_abcdnn.extraction.listing import MAGIC, ListedFile
from coffea_abcdnn.storage import filesystem

__all__ = [
    "FINAL_WEIGHTS",
    "GENERATOR_WEIGHTS",
    "SKIM_FACTOR",
    "InputFile",
    "Request",
    "UnreadableFile",
    "described",
    "inspect",
    "whole_digest",
]

GENERATOR_WEIGHTS = ("genWeight", "EventInfo.mcEventWeights")
"""As NanoAOD and PHYSLITE name them. Such weights have no scale until they are divided by their sum."""
SKIM_FACTOR = "skimRescaleGenWeight"
"""PocketCoffea's ratio of Σw before a skim to Σw after it, for each event."""

FINAL_WEIGHTS = ("weight", "weight.0")
"""Weights that may already be scaled to the luminosity."""

_RECORDS = {  # NanoAOD's and AnalysisTop's: the branches with Σw and with the count, and the weights that they are for
    "Runs": ("genEventSumw", "genEventCount", ("genWeight",)),
    "sumWeights": ("totalEventsWeighted", "totalEvents", ("weight_mc",)),
}
_ENDS = 65536
_MAX_PASSES = 8
_CHANGES = ("mtime", "created", "ino", "ETag", "LastModified", "Last-Modified", "updated")


class UnreadableFile(InputError):
    """The only kind of error that `skip_bad_files` skips."""

    @classmethod
    def because(cls, url: str, error: BaseException) -> "UnreadableFile":
        if isinstance(error, FileNotFoundError):
            return cls(f"Cannot read {url}: there is no such file.")
        reason = str(error).strip().split("\n")[0][:160].rstrip(".")
        return cls(f"Cannot read {url} ({type(error).__name__}: {reason}).")


@dataclass(frozen=True)
class Request:
    """How to read a file.

    Args:
        listed: The file, as the config lists it.
        schema: The name of the user's schema, or None to choose one.
        weight: The user's weight column, or None to take the first of `usual_weights` that exists.
        usual_weights: Names of weight columns.
        event_numbers: The user's columns for run, luminosityBlock and event, or whether to look for them.
        columns: The columns that must exist, where there is no processor.
    """

    listed: ListedFile
    schema: str | None
    weight: str | None
    usual_weights: tuple[str, ...]
    event_numbers: bool | Mapping[Any, str]
    columns: tuple[str, ...] | None


@dataclass(frozen=True)
class InputFile:
    """An opened file.

    Args:
        url: Its path or URL.
        tree: The tree's path, or None for Parquet.
        schema: The schema's name, or None where columns are only read by name.
        ranges: The ranges of entries to read.
        entries: The number of entries in the whole tree.
        weight: The generator weight's column, if any.
        identity: The columns that hold the run, luminosity block and event numbers, as far as it has them.
        ends: A hash of its size and its two ends, which copies share.
        stamp: What the file system says of its last change.
        recorded_sum: Σw before any skim, if the file records it.
        recorded_for: The weight columns that this is the sum for.
        rescaled: Whether its events carry `SKIM_FACTOR`.
        skimmed: Whether the file shows that events were removed from it.
        least_chunk: The fewest entries that are worth a task.
    """

    url: str
    tree: str | None
    schema: str | None
    ranges: tuple[tuple[int, int], ...]
    entries: int
    weight: str | None
    identity: Mapping[str, str] = field(default_factory=dict)
    ends: str = ""
    stamp: str = ""
    recorded_sum: float | None = None
    recorded_for: tuple[str, ...] = ()
    rescaled: bool = False
    skimmed: bool = False
    least_chunk: int = 1

    @property
    def wanted(self) -> int:
        """The number of entries to read."""
        return sum(stop - start for start, stop in self.ranges)


def inspect(request: Request) -> InputFile | UnreadableFile:
    url = request.listed.url
    system, path = filesystem(url)
    try:
        system.invalidate_cache()  # XRootD's listings would last as long as the process.
        info = system.info(path)
        with system.open(path, "rb") as file:
            head = file.read(_ENDS)
            file.seek(max(0, info["size"] - _ENDS))
            ends = digest(info["size"], head, file.read(_ENDS))
        if head[:4] not in MAGIC:
            return UnreadableFile(f"Cannot read {url}: it is neither a ROOT nor a Parquet file.")
        found = _inspect_root(request) if head[:4] == b"root" else _inspect_parquet(request)
        return replace(found, ends=ends, stamp=str([info.get(key) for key in _CHANGES]))
    except InputError:
        raise
    except Exception as error:  # A damaged file raises whatever its bytes lead the reader to.
        return UnreadableFile.because(url, error)


def whole_digest(url: str) -> str:
    system, path = filesystem(url)
    with system.open(path, "rb") as file:
        return stream_digest(file)


def _inspect_root(request: Request) -> InputFile:
    import uproot

    with uproot.open({request.listed.url: None}) as file:
        name = _tree_name(file, request.listed)
        tree = file[name]

        def is_integer(column: str) -> bool:
            return bool(re.fullmatch(r"(std::)?u?int\d+_t|double", tree[column].typename))

        found = described(request, name, tree.num_entries, tree_columns(tree), is_integer)
        folder = name.rpartition("/")[0]
        for record, (sum_branch, count_branch, weights) in _RECORDS.items():
            for path in dict.fromkeys([f"{folder}/{record}".lstrip("/"), record]):
                if path in file and (total := _runs_sum(file[path], sum_branch)) is not None:
                    skimmed = found.skimmed or _runs_sum(file[path], count_branch) != found.entries
                    return replace(found, recorded_sum=total, recorded_for=weights, skimmed=skimmed)
        return found


def _inspect_parquet(request: Request) -> InputFile:
    from coffea_abcdnn.extraction.parquet import open_parquet

    with open_parquet(request.listed.url) as file:
        types, rows = {field.name: str(field.type) for field in file.schema_arrow}, file.metadata.num_rows
        notes = file.metadata.metadata or {}
        largest = max((file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)), default=0)
    found = described(
        request, None, rows, ColumnNames(types), lambda name: types[name].startswith(("int", "uint", "double"))
    )
    if isinstance(recorded := notes.get(b"sum_genw_presel"), bytes) and re.fullmatch(rb"[-+.\deE]+", recorded):
        # HiggsDNA's. Its `weight` is genWeight times scale factors.
        found = replace(found, recorded_sum=float(recorded), recorded_for=("genWeight", "weight"), skimmed=True)
    # Every chunk decodes its whole row group, so a group is cut into few chunks.
    return replace(found, least_chunk=largest // _MAX_PASSES)


def described(
    request: Request, tree: str | None, entries: int, columns: ColumnNames, is_integer: Callable[[str], bool]
) -> InputFile:
    """What follows from a file's `columns` alone."""
    url, numbers = request.listed.url, request.event_numbers
    identity = dict(numbers) if isinstance(numbers, Mapping) else columns.identity(is_integer) if numbers else {}
    by_name = request.columns is not None and request.schema is None
    for name in (request.weight, *identity.values(), *((request.columns or ()) if by_name else ())):
        if name and entries:
            columns.require(name, url)
    weight = request.weight or next(filter(columns.find, request.usual_weights), None)
    schema = None if by_name else request.schema or _usual_schema(tree, columns)
    ranges = request.listed.ranges(entries)
    rescaled = SKIM_FACTOR in columns.names
    return InputFile(url, tree, schema, ranges, entries, weight, identity, rescaled=rescaled, skimmed=rescaled)


def _runs_sum(runs: Any, name: str) -> float | None:
    """Merged NanoAOD has both `name` and `name_`. Each entry fills one, or both with the same number."""
    present = tree_columns(runs).names
    columns = [np.asarray(runs[key].array(), np.float64) for key in (name, f"{name}_") if key in present]
    return float(np.where(columns[0] != 0, columns[0], columns[-1]).sum()) if columns else None


def _tree_name(file: Any, listed: ListedFile) -> str:
    trees: list[str] = file.keys(cycle=False, filter_classname=["TTree", "TNtuple*", "*RNTuple"])
    if not trees and file.keys():  # This is no damage, so it must not count as lost events.
        raise InputError(f"{listed.url} holds no tree. Leave it out of the sample, with a glob.")
    if not trees:
        raise OSError("it holds no tree")
    usual = next((name for name in ("Events", "CollectionTree") if name in trees), "Events" if trees[1:] else trees[0])
    if (wanted := (listed.tree or usual).partition(";")[0]) not in trees:
        raise InputError(f"{listed.url} has no tree {wanted!r}; set the sample's `tree`. {suggest(wanted, trees)}")
    return wanted


def _usual_schema(tree: str | None, columns: ColumnNames) -> str:
    collections = {name.split("_")[0] for name in columns.names if "_" in name}
    nano = any(f"n{name}" in columns.names for name in collections) or "luminosityBlock" in columns.names
    return "Delphes" if tree == "Delphes" else "NanoAOD" if nano else "Base"
