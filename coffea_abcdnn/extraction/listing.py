"""From paths, folders, globs and filesets to lists of files."""

import fnmatch
import glob
import itertools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from coffea_abcdnn.config.base import Text
from coffea_abcdnn.config.reading import explain
from coffea_abcdnn.config.samples import Sample
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.storage import filesystem, read_bytes
from coffea_abcdnn.storage.publishing import WORK

__all__ = ["MAGIC", "ListedFile", "listed_datasets", "locate"]

MAGIC = (b"root", b"PAR1")
"""The first bytes of a ROOT and of a Parquet file."""

_EVENT_FILE = re.compile(r"\.(root|parquet|parq|pq)(\.\d+)?$", re.IGNORECASE)
_HIDDEN = re.compile(r"\.|_(metadata|common_metadata|temporary)$")  # The last are the notes of a Parquet writer.
_FRIEND = re.compile(r"/friends/[^/]+-[0-9a-f]{8}/")


@dataclass(frozen=True)
class ListedFile:
    """A file, and what the user said of it: its tree, the ranges of entries to read, and its number of entries."""

    url: str
    tree: str | None = None
    steps: tuple[tuple[int, int], ...] | None = None
    entries: int | None = None

    def ranges(self, entries: int) -> tuple[tuple[int, int], ...]:
        """The `steps`, joined where they touch, in a tree that has turned out to have these `entries`."""
        steps = [(0, entries)] if self.steps is None else sorted(step for step in self.steps if step[0] != step[1])
        if self.entries not in (None, entries) or any(not 0 <= start <= stop <= entries for start, stop in steps):
            raise InputError(f"{self.url} has {entries} entries, which its fileset's do not fit. Preprocess it again.")
        joined = steps[:1]
        for (_, end), (start, stop) in itertools.pairwise(steps):
            if start < end:
                raise InputError(f"The `steps` of {self.url} overlap: entry {start} would count twice.")
            joined[-1:] = [(joined[-1][0], stop)] if start == end else [joined[-1], (start, stop)]
        return tuple(joined)


class _FileSpec(BaseModel):
    object_path: str | None = None
    steps: list[tuple[int, int]] | tuple[int, int] | None = None
    num_entries: int | None = None


class _DatasetSpec(BaseModel):
    files: list[Text] | dict[Text, str | _FileSpec | None] = Field(min_length=1)
    treename: str | None = None
    metadata: dict[str, Any] | None = None


def listed_datasets(name: str, sample: Sample, folder: Path) -> dict[str, tuple[list[ListedFile], dict[str, Any]]]:
    """The sorted files and the metadata of each dataset of the sample `name`. Relative paths start at `folder`."""
    specs, folder = _chosen(name, sample, folder)
    return {key: (_files(key, spec, sample.tree, folder), spec.metadata or {}) for key, spec in sorted(specs.items())}


def locate(text: str, folder: Path) -> str:
    """A URL as it is, or else an absolute path."""
    text = text.strip().removeprefix("file://")
    if "://" in text:
        return text
    return os.path.normpath(folder / Path(os.path.expandvars(text).replace("\\", "/")).expanduser())


def _chosen(name: str, sample: Sample, folder: Path) -> tuple[dict[str, _DatasetSpec], Path]:
    """The chosen entries of the sample's fileset, and the folder that anchors their paths."""
    fileset: Any = sample.fileset
    if fileset is None:
        return {name: _DatasetSpec(files=sample.files)}, folder
    source = f"The fileset of {name!r}"
    if isinstance(fileset, str):
        source = locate(fileset, folder)
        content, folder = read_bytes(source), folder if "://" in source else Path(source).parent
        try:
            fileset = json.loads(content, object_pairs_hook=_unique_keys)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source} is not a valid fileset: {error}") from error
    if not isinstance(fileset, dict):
        raise InputError(f"{source} must map the names of datasets to their files.")
    specs = {}
    for pattern in sample.datasets:
        if not (keys := [key for key in fileset if key == pattern or fnmatch.fnmatchcase(key, pattern)]):
            raise InputError(f"{source} has no dataset {pattern!r}. {suggest(pattern, fileset)}")
        for key in keys:
            entry = fileset[key]
            try:
                bare = not isinstance(entry, dict) or "files" not in entry
                specs[key] = _DatasetSpec.model_validate({"files": entry} if bare else entry)
            except ValidationError as error:
                raise explain(error, f"{source}: {key}") from None
    return specs, folder


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f"{key!r} is listed twice.")
        unique[key] = value
    return unique


def _files(name: str, spec: _DatasetSpec, sample_tree: str | None, folder: Path) -> list[ListedFile]:
    files = []
    for text in spec.files:
        given = spec.files[text] if isinstance(spec.files, dict) else None
        given = given if isinstance(given, _FileSpec) else _FileSpec(object_path=given)
        pattern, suffix = _split_tree(text, folder)
        if suffix and sample_tree and suffix.strip("/ ") != sample_tree.strip("/ "):
            raise InputError(f"{text} names one tree, and the sample's `tree` another: {sample_tree!r}.")
        if given.steps and sample_tree and given.object_path not in (None, sample_tree):
            raise InputError(f"The `steps` of {text} are for its tree {given.object_path!r}, not {sample_tree!r}.")
        tree = (sample_tree or suffix or given.object_path or spec.treename or "").strip("/ ") or None
        steps = None if given.steps is None else tuple(given.steps) if isinstance(given.steps, list) else (given.steps,)
        if not (urls := _expand(pattern, folder)):
            raise InputError(f"No file matches {locate(pattern, folder)} (in {name!r}).")
        files += [ListedFile(url, tree, steps, given.num_entries) for url in urls]
    return sorted(files, key=lambda file: (file.url, file.tree or ""))


def _split_tree(text: str, folder: Path) -> tuple[str, str | None]:
    """ "file:tree" as its two parts. A colon may also be a port's, or part of a name."""
    url = locate(text, folder)
    head, _, tree = text.rpartition(":")
    if "://" in url:
        path = url.partition("://")[2].partition("?")[0].partition("/")[2]
        return (head, tree) if ":" in path and "?" not in tree else (text, None)
    return (
        (head, tree)
        if head and not _expand(text, folder, must_exist=True) and _expand(head, folder, must_exist=True)
        else (text, None)
    )


def _expand(pattern: str, folder: Path, *, must_exist: bool = False) -> list[str]:
    url = locate(pattern, folder)
    if "://" in url:
        return _expand_remote(url)
    if Path(url).exists() or not glob.has_magic(pattern):
        matches = [url] if Path(url).exists() or not must_exist else []
    else:
        matches = glob.glob(locate(pattern, Path(glob.escape(str(folder)))), recursive=True)  # noqa: PTH207
        matches = [match for match in matches if _FRIEND.search(url) or not _FRIEND.search(match)]
        matches = [match for match in matches if "**" not in pattern or not Path(match).is_dir()]
    return [file for match in matches for file in (_in_folder(Path(match)) if Path(match).is_dir() else [match])]


def _in_folder(top: Path) -> list[str]:
    """The ROOT and Parquet files at any depth, but none that is hidden or that a run has written."""
    found = []
    for folder, subfolders, names in os.walk(top, followlinks=True, onerror=_refuse):
        subfolders[:] = [
            name
            for name in subfolders
            if not _HIDDEN.match(name)
            and not _FRIEND.search(f"{folder}/{name}/")
            and not Path(folder, name, WORK).is_dir()
        ]
        paths = (Path(folder, name) for name in names if not _HIDDEN.match(name))
        found += [str(path) for path in paths if _EVENT_FILE.search(path.name) or _starts_like_events(path)]
    return _without_failed_jobs(found, str(top))


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from error


def _starts_like_events(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(5)
    return head[:4] == b"PAR1" or head == b"root\0"  # A text may start with the word too.


def _expand_remote(url: str) -> list[str]:
    if "*" not in url and (_EVENT_FILE.search(url.partition("?")[0]) or url.startswith("http")):
        return [url]
    system, path = filesystem(url)
    system.invalidate_cache()  # XRootD's listings would last as long as the process.
    try:
        if "*" in url:
            matches = system.glob(path)
        elif system.isdir(path):
            matches = _without_failed_jobs(list(filter(_EVENT_FILE.search, system.find(path))), path)
        else:
            return [url]
    except OSError as error:
        raise InputError(f"Cannot list {url}: {error}") from error
    matches = [match for match in matches if _FRIEND.search(url) or not _FRIEND.search(match)]
    return [match if "://" in match else url[: url.rindex(path)] + match for match in matches]


def _without_failed_jobs(paths: list[str], top: str) -> list[str]:
    """CRAB keeps the output of failed jobs beside that of their retries."""
    if failed := next((path for path in paths if "/failed/" in path.removeprefix(top.rstrip("/"))), None):
        raise InputError(f"{top} holds the output of failed jobs, as {failed}. List the wanted files with a glob.")
    return paths
