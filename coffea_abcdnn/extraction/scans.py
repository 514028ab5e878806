"""How the datasets of signal samples form hypotheses."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.listing import ListedFile

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.datasets import Dataset

__all__ = ["check_one_mass", "scan_datasets", "scan_point", "with_distinct_scans"]

_JOB_NUMBER = re.compile(r"[-_.]?(\d+)$")
_MASS = re.compile(r"(?<![A-Za-z])(?:M[A-Za-z]?|m[A-Z]?|[Mm]ass)[-_]?(\d+)")


def scan_datasets(files: Sequence[ListedFile]) -> dict[str, tuple[list[ListedFile], dict[str, Any]]]:
    """A dataset for each file, or for each folder of numbered job outputs. Each is named by what sets it apart."""
    paths = [PurePosixPath(file.url.partition("?")[0]) for file in files]
    folders: dict[PurePosixPath, list[ListedFile]] = {}
    for path, file in zip(paths, files, strict=True):
        folders.setdefault(path.parent, []).append(file)
    by_job = folders.keys() - {paths[0].parent} and all(
        _are_jobs(p.stem for p in paths if p.parent == f) for f in folders
    )
    groups = list(folders.values()) if by_job else [[file] for file in files]
    firsts = [PurePosixPath(group[0].url.partition("?")[0]) for group in groups]
    names = [[path.stem for path in firsts]] * (not by_job) + [[str(group[0].tree) for group in groups]]
    names += [[path.parts[-depth] for path in firsts] for depth in range(2, min(len(p.parts) for p in firsts))]
    for each in names:
        if len(set(each)) == len(groups):
            named = dict(zip(each, groups, strict=True))
            return {name: (named[name], {}) for name in sorted(named, key=_by_number)}
    raise InputError(
        f"`scan` needs one file or folder for each signal, but several are {paths[0].name}. Use a fileset."
    )


def scan_point(name: str, year: str | None) -> str:
    """A dataset's name without its year, so that the years of one signal are joined."""
    if not year:
        return name
    digits = re.match(r"20(\d\d)", year)
    forms = [re.escape(year), *([f"20{digits[1]}", f"(UL|Summer|Fall|Autumn){digits[1]}"] if digits else [])]
    # The last match, since a mass may be 2018 too.
    patterns = (rf"(.*)(?<!\d){form}(?!\d)([-_]?(pre|post)?(VFP|APV|EE|BPix))?" for form in forms)
    found = next(filter(None, (re.match(pattern, name, re.IGNORECASE) for pattern in patterns)), None)
    return name if found is None else (found[1].rstrip("-_") + name[found.end() :]).strip("-_") or name


def with_distinct_scans(datasets: Sequence["Dataset"]) -> list["Dataset"]:
    """Where two samples give one name in the same era, their scans' names start with the sample's."""
    first: dict[tuple[str, str | None], Dataset] = {}
    clashing = set()
    for each in (dataset for dataset in datasets if dataset.role == "signal"):
        other = first.setdefault((each.process, each.era), each)
        clashing |= {one.sample for one in (each, other) if one.settings.scan and each.sample != other.sample}
    return [
        replace(each, process=f"{each.sample}_{each.process}") if each.sample in clashing else each for each in datasets
    ]


def check_one_mass(sample: str, datasets: Mapping[str, object]) -> None:
    """Refuse to add up datasets whose names give different masses."""
    if len({tuple(masses) for name in datasets if (masses := _MASS.findall(name))}) > 1:
        raise InputError(
            f"The signal {sample!r} holds several masses. Set `scan: true`, or a `hypothesis` to add them up."
        )


def _by_number(name: str) -> list[str | int]:
    """A key that puts M500 before M1100."""
    return [int(part) if rank % 2 else part for rank, part in enumerate(re.split(r"(\d+)", name))]


def _are_jobs(stems: Iterable[str]) -> bool:
    """Whether these names differ only in a count from 0 or 1."""
    parts = [
        (_JOB_NUMBER.sub("", stem), found and int(found[1])) for stem in stems for found in [_JOB_NUMBER.search(stem)]
    ]
    return len({name for name, _ in parts}) == 1 and min(number or 0 for _, number in parts) <= 1
