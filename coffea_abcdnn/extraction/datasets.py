"""From the config's samples to lists of checked files."""

import fnmatch
import glob
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from coffea_abcdnn.config import Config, Role, Sample
from coffea_abcdnn.config.reading import explain
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.files import InputFile, Request, UnreadableFile, inspect
from coffea_abcdnn.extraction.pool import Pool
from coffea_abcdnn.storage import filesystem, read_bytes

__all__ = ["Dataset", "find_datasets", "locate"]

_SIMULATED = ("simulation", "background", "signal")


@dataclass(frozen=True)
class Dataset:
    """Files with one normalisation: a sample, or one entry of a sample's fileset.

    `trees` has every listed file, sorted, and `files` those that could be opened. `skipped` gives the
    reason for each file left out, and grows if one fails later.
    """

    sample: str
    name: str
    role: Role
    settings: Sample
    xsec: float | None
    metadata: Mapping[str, Any]
    trees: Mapping[str, str | None]
    files: tuple[InputFile, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def simulated(self) -> bool:
        return self.role in _SIMULATED

    @property
    def fraction_read(self) -> float:
        """A file that did not open is taken to be of average size."""
        read = sum(file.entries for file in self.files if file.url not in self.skipped)
        listed = sum(file.entries for file in self.files) * len(self.trees) / max(len(self.files), 1)
        return read / listed if listed else 1.0

    def skip(self, url: str, error: UnreadableFile, *, allowed: bool) -> None:
        if not allowed:
            raise UnreadableFile(f"{error} To go on without such files, set execution.skip_bad_files.") from error
        self.skipped[url] = str(error)
        if len(self.skipped) == len(self.trees):
            raise InputError(f"No file of {self.name!r} can be read. {error}")


class _Metadata(BaseModel):
    """PocketCoffea writes these as strings."""

    is_mc: bool | None = Field(None, alias="isMC")
    xsec: float | None = Field(None, allow_inf_nan=False)


class _Entry(BaseModel):
    files: list[str] | dict[str, str | dict[str, Any] | None] = Field(min_length=1)
    treename: str | None = None
    metadata: dict[str, Any] | None = None


def find_datasets(config: Config, pool: Pool) -> list[Dataset]:
    """Expand globs and filesets, and open each file once."""
    datasets = [dataset for name in config.samples for dataset in _listed(name, config)]
    if not any(dataset.role == "data" for dataset in datasets):
        raise InputError("No sample has `role: data`.")
    by_name = config.processor is None and config.method.name != "mixing"
    columns = (*config.features, *config.regions) if by_name else None
    requests = [
        Request(url, tree, dataset.settings.schema_name, dataset.settings.weight, _usual_weights(dataset), columns)
        for dataset in datasets
        for url, tree in dataset.trees.items()
    ]
    found, opened = iter(list(pool.map(inspect, requests, "Opening files"))), []
    for dataset in datasets:
        results = dict(zip(dataset.trees, found, strict=False))
        for url, result in results.items():
            if isinstance(result, UnreadableFile):
                dataset.skip(url, result, allowed=config.execution.skip_bad_files)
        opened.append(replace(dataset, files=tuple(file for file in results.values() if isinstance(file, InputFile))))
    _check_files(opened)
    return opened


def locate(text: str, folder: Path) -> str:
    """A URL as it is, or else an absolute path."""
    text = text.strip().removeprefix("file://")
    if "://" in text:
        return text
    return os.path.normpath(folder / Path(os.path.expandvars(text).replace("\\", "/")).expanduser())


def _usual_weights(dataset: Dataset) -> tuple[str, ...]:
    return ("genWeight", "weight") if dataset.simulated or dataset.xsec else ("weight",)


def _listed(name: str, config: Config) -> Iterator[Dataset]:
    sample = config.samples[name]
    entries, folder = _entries(name, sample, config.folder)
    try:
        known = {key: _Metadata.model_validate(entry.metadata or {}) for key, entry in entries.items()}
    except ValidationError as error:
        raise explain(error, f"The fileset of {name!r}") from None
    kinds = {metadata.is_mc for metadata in known.values()}
    role = sample.role_as(name) or ("data" if kinds == {False} else None)
    if {True, False} <= kinds or (False in kinds and role in _SIMULATED):
        raise InputError(f"The fileset of {name!r} mixes data and simulation in one role. Choose with `datasets`.")
    if role is None:
        raise InputError(f"Sample {name!r} needs a `role`: data, simulation, background or signal.")
    if sample.xsec and len(entries) > 1:
        raise InputError(f"Sample {name!r} has one `xsec` for several datasets. Give each its own, in the fileset.")
    if True in kinds and len({metadata.xsec is None for metadata in known.values()}) > 1:
        missing = next(key for key, metadata in known.items() if metadata.xsec is None)
        raise InputError(f"{missing!r} has no xsec in the fileset of {name!r}, but the others have.")
    for key, entry in sorted(entries.items()):
        scaled = (known[key].is_mc or role in _SIMULATED) and known[key].is_mc is not False
        xsec = sample.xsec or (known[key].xsec if scaled else None)
        if xsec is not None and not (config.luminosity and xsec > 0):
            raise InputError(f"{key!r} has an xsec of {xsec:g} pb: it must be positive, with a `luminosity` (1/pb).")
        metadata = {**(entry.metadata or {}), "isMC": bool(scaled), "role": role, "shift": sample.shift}
        yield Dataset(name, key, role, sample, xsec, metadata, _trees(key, entry, sample, folder))


def _entries(name: str, sample: Sample, folder: Path) -> tuple[dict[str, _Entry], Path]:
    """The chosen entries of the sample's fileset, and the folder that anchors their paths."""
    fileset: Any = sample.fileset
    if fileset is None:
        return {name: _Entry(files=sample.files)}, folder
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
    entries = {}
    for pattern in sample.datasets:
        if not (keys := [key for key in fileset if key == pattern or fnmatch.fnmatchcase(key, pattern)]):
            raise InputError(f"{source} has no dataset {pattern!r}. {suggest(pattern, fileset)}")
        for key in keys:
            try:
                entries[key] = _Entry.model_validate(
                    fileset[key] if isinstance(fileset[key], dict) else {"files": fileset[key]}
                )
            except ValidationError as error:
                raise explain(error, f"{source}: {key}") from None
    return entries, folder


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique: dict[str, Any] = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f"{key!r} is listed twice.")
        unique[key] = value
    return unique


def _trees(name: str, entry: _Entry, sample: Sample, folder: Path) -> dict[str, str | None]:
    trees: dict[str, str | None] = {}
    for listed in entry.files:
        given = entry.files[listed] if isinstance(entry.files, dict) else None
        pattern, _, suffix = re.sub(r"(\.root):(?=[^/:])", "\\1\0", listed).partition("\0")
        tree = sample.tree or suffix or (given.get("object_path") if isinstance(given, dict) else given)
        if not (urls := _expand(pattern, folder)):
            raise InputError(f"No file matches {locate(pattern, folder)} (in {name!r}).")
        for url in urls:
            if url in trees:
                raise InputError(f"{url} is listed twice in {name!r}.")
            trees[url] = tree or entry.treename
    return dict(sorted(trees.items()))


def _expand(pattern: str, folder: Path) -> list[str]:
    url = locate(pattern, folder)
    if "://" in url:
        if "*" not in url:
            return [url]
        system, path = filesystem(url)
        try:
            return [match if "://" in match else url.removesuffix(path) + match for match in system.glob(path)]
        except OSError as error:
            raise InputError(f"Cannot list {url}: {error}") from error
    if Path(url).is_dir():
        return [str(path) for path in Path(url).glob("[!._]*") if path.suffix in (".root", ".parquet")]
    if Path(url).exists() or not glob.has_magic(pattern):
        return [url]
    return glob.glob(locate(pattern, Path(glob.escape(str(folder)))), recursive=True)  # noqa: PTH207


def _check_files(datasets: Sequence[Dataset]) -> None:
    seen: dict[object, list[tuple[Dataset, InputFile]]] = {}
    for dataset in datasets:
        filled = [file for file in dataset.files if file.entries]
        if not filled:
            raise InputError(f"The files of {dataset.name!r} hold no events.")
        if len({file.weight for file in filled}) > 1:
            names = " and ".join(sorted({file.weight or "no weight" for file in filled}))
            raise InputError(f"The files of {dataset.name!r} differ in their weights: {names}.")
        for file in filled:
            for other, twin in seen.setdefault((file.content, file.tree), []):
                how = "is listed twice" if twin.url == file.url else f"is listed twice, also as {twin.url}"
                if (other.role, other.settings.shift) == (dataset.role, dataset.settings.shift):
                    if other.sample == dataset.sample or dataset.role != "signal":
                        raise InputError(f"{file.url} {how}: its events would count twice.")
                elif "data" in (other.role, dataset.role) and (other.simulated or dataset.simulated):
                    raise InputError(f"{file.url} {how}, as data and as simulation: that would unblind it.")
            seen[file.content, file.tree].append((dataset, file))
