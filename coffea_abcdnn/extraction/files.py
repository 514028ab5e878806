"""What is in one input file, found without reading its events."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.storage import filesystem

__all__ = ["InputFile", "Request", "UnreadableFile", "inspect"]

_ENDS = 65536
_MAX_PASSES = 8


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
    """How to read a file: what is None is to be found out. `columns` must exist, if given."""

    url: str
    tree: str | None
    schema: str | None
    weight: str | None
    usual_weights: tuple[str, ...]
    columns: tuple[str, ...] | None


@dataclass(frozen=True)
class InputFile:
    """`tree` is None for Parquet. `content` is equal for copies, and `stamp` changes with any rewrite.

    `numbered` files have run and event numbers. `weight` is the generator weight's column, and `weight_sum` its
    sum before any skim, if the file records it.
    """

    url: str
    tree: str | None
    schema: str
    entries: int
    content: str
    stamp: str
    numbered: bool
    weight: str | None
    weight_sum: float | None = None
    least_chunk: int = 1


def inspect(request: Request) -> InputFile | UnreadableFile:
    system, path = filesystem(request.url)
    try:
        info = system.info(path)
        with system.open(path, "rb") as file:
            head = file.read(_ENDS)
            file.seek(max(0, info["size"] - _ENDS))
            content = digest(info["size"], head, file.read(_ENDS))
        stamp = str([info.get(key) for key in ("mtime", "ETag", "LastModified", "Last-Modified", "updated")])
        if head[:4] not in (b"root", b"PAR1"):
            return UnreadableFile(f"Cannot read {request.url}: it is neither a ROOT nor a Parquet file.")
        return (_inspect_root if head[:4] == b"root" else _inspect_parquet)(request, content, stamp)
    except InputError:
        raise
    except Exception as error:  # A damaged file raises whatever its bytes lead the reader to.
        return UnreadableFile.because(request.url, error)


def _inspect_root(request: Request, content: str, stamp: str) -> InputFile:
    import uproot

    with uproot.open({request.url: None}) as file:
        name = _tree_name(file, request)
        tree = file[name]
        # An RNTuple takes a time quadratic in its width to list its keys.
        columns = set(tree.field_names if hasattr(tree, "field_names") else tree.keys(full_paths=False))
        weight, weight_sum = _weight_column(request, columns, tree.num_entries), None
        if weight == "genWeight" and "Runs" in file:
            recorded = [key for key in ("genEventSumw", "genEventSumw_") if key in file["Runs"].keys()]  # noqa: SIM118
            weight_sum = float(np.sum(file["Runs"][recorded[0]].array())) if recorded else None
        schema = _schema(request, name, columns, tree.num_entries)
        numbered = all(key in columns and re.fullmatch(r".*int\d+_t", tree[key].typename) for key in ("run", "event"))
        return InputFile(request.url, name, schema, tree.num_entries, content, stamp, numbered, weight, weight_sum)


def _inspect_parquet(request: Request, content: str, stamp: str) -> InputFile:
    from coffea_abcdnn.extraction.parquet import open_parquet

    with open_parquet(request.url) as file:
        columns, rows = file.schema_arrow.names, file.metadata.num_rows
        numbered = all(key in columns and "int" in str(file.schema_arrow.field(key).type) for key in ("run", "event"))
        largest = max((file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)), default=0)
    schema, weight = _schema(request, None, columns, rows), _weight_column(request, columns, rows)
    # Every chunk decodes its whole row group, so a group is cut into few chunks.
    return InputFile(request.url, None, schema, rows, content, stamp, numbered, weight, None, largest // _MAX_PASSES)


def _tree_name(file: Any, request: Request) -> str:
    trees: list[str] = file.keys(cycle=False, filter_classname=["TTree", "TNtuple*", "*RNTuple"])
    if not trees:
        raise OSError("it holds no tree")
    wanted = (request.tree or ("Events" if "Events" in trees or len(trees) > 1 else trees[0])).strip("/ ")
    if wanted not in trees:
        raise InputError(f"{request.url} has no tree {wanted!r}; set the sample's `tree`. {suggest(wanted, trees)}")
    return wanted


def _weight_column(request: Request, columns: Collection[str], entries: int) -> str | None:
    if request.weight and entries:
        _require(request.weight, columns, request.url)
    return request.weight or next((name for name in request.usual_weights if name in columns), None)


def _schema(request: Request, tree: str | None, columns: Collection[str], entries: int) -> str:
    if request.columns is not None:
        for name in request.columns if entries else ():
            _require(name, columns, request.url)
        return "Base"
    collections = {name.split("_")[0] for name in columns if "_" in name}
    nano = any(f"n{name}" in columns for name in collections) or "luminosityBlock" in columns
    return request.schema or ("Delphes" if tree == "Delphes" else "NanoAOD" if nano else "Base")


def _require(name: str, columns: Collection[str], url: str) -> None:
    if name not in columns:
        raise InputError(f"{url} has no numeric column {name!r}. {suggest(name, columns)}")
