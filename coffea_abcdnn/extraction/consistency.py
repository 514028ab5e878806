"""Lists of datasets that would count events twice, or scale them to the wrong luminosity."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.files import InputFile, whole_digest

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.datasets import Dataset

__all__ = ["check_cross_sections", "check_eras", "check_files"]

_SAME_PROCESS = re.compile(
    r"([-_]?(ext\d*|v\d+|(?<!\d)20[123]\d|(?<=_)[12]\d$|mc\d\d[a-f]?|(UL|Spring|Summer|Fall|Autumn|Winter)\d\d"
    r"|(pre|post)?(VFP|APV|EE|BPix)))+(?![a-z\d])",
    re.IGNORECASE,
)
"""The parts of a dataset's name in which further samples of one process differ."""


def check_eras(datasets: Sequence["Dataset"], config: AnalysisSettings) -> None:
    for dataset in datasets if config.eras else ():
        if dataset.era is None and not dataset.simulated and dataset.role not in ("validation", "pseudo_data"):
            raise InputError(f"{dataset.name!r} needs an `era`, or a `year` in its fileset: {', '.join(config.eras)}.")
        if dataset.era is not None and dataset.era not in config.eras:
            hint = suggest(dataset.era, config.eras)
            raise InputError(f"The year {dataset.era!r} of {dataset.name!r} is not in `eras`. {hint}")
    if empty := config.eras.keys() - {dataset.era for dataset in datasets if dataset.role == "data"}:
        raise InputError(f"The era {min(empty)!r} has no data.")
    dated = [each for each in datasets if each.xsec and each.known.year]
    counts = Counter(sample for sample, _ in {(each.sample, each.known.year) for each in dated})
    years = sorted({str(each.known.year) for each in dated if not _is_a_share(each, counts[each.sample])})
    if len(years) > 1 and not config.eras:
        raise InputError(
            f"Simulation of {' and '.join(years)} would each be scaled to the whole `luminosity`. "
            "Give `eras` in its place, with each year's luminosity."
        )


def check_cross_sections(datasets: Sequence["Dataset"], config: AnalysisSettings) -> None:
    """Refuse datasets that would each be scaled to the whole of one cross-section."""
    seen: dict[object, Dataset] = {}
    for dataset in datasets:
        if dataset.xsec is None:
            if dataset.settings.sum_of_weights:
                raise InputError(f"`sum_of_weights` divides a cross-section, and {dataset.name!r} has no `xsec`.")
            continue
        if not (config.total_luminosity and dataset.xsec > 0):
            raise InputError(
                f"{dataset.name!r} has an xsec of {dataset.xsec:g} pb: it must be positive, with a `luminosity` (1/pb)."
            )
        known, name = dataset.known, _SAME_PROCESS.sub("", dataset.name)
        process = "" if dataset.settings.xsec else (known.sample, known.part) if known.sample else name
        other = seen.setdefault((dataset.sample, dataset.process, dataset.era, dataset.xsec, process), dataset)
        if other is not dataset and dataset.settings.xsec:
            raise InputError(
                f"Sample {dataset.sample!r} has one `xsec` for several datasets. Give each its own, in the fileset."
            )
        if other is not dataset and not _is_a_share(dataset, 2):
            raise InputError(
                f"{other.name!r} and {dataset.name!r} would each get the whole xsec. "
                "Make them one dataset, or give each its `year` and use `eras`. If they are different processes, "
                "make each a sample."
            )


def _is_a_share(dataset: "Dataset", count: int) -> bool:
    """Whether its `scale` can be its share of a luminosity among `count` datasets, and is no K-factor."""
    return dataset.settings.scale < 1 and dataset.settings.scale * count <= 1.01


def check_files(datasets: Sequence["Dataset"]) -> None:
    seen: dict[object, list[tuple[Dataset, InputFile]]] = {}
    for dataset in datasets:
        filled = [file for file in dataset.files if file.wanted]
        if not filled:
            raise InputError(f"The files of {dataset.name!r} hold no events.")
        if len({file.weight for file in filled}) > 1:
            names = " and ".join(sorted({file.weight or "no weight" for file in filled}))
            raise InputError(f"The files of {dataset.name!r} differ in their weights: {names}.")
        for file in filled:
            for other, twin in seen.setdefault((file.ends, file.tree), []):
                _check_twins(dataset, file, other, twin)
            seen[file.ends, file.tree].append((dataset, file))


def _check_twins(dataset: "Dataset", file: InputFile, other: "Dataset", twin: InputFile) -> None:
    """Two files whose ends are alike may be one."""
    if (other.role, other.settings.shift) == (dataset.role, dataset.settings.shift):
        # One simulation may serve several eras, and several signals.
        apart = dataset.simulated and None not in (dataset.era, other.era) and dataset.era != other.era
        apart |= dataset.role == "signal" and other.process != dataset.process
        problem = None if apart else ": its events would count twice."
    else:
        roles = (other.role, dataset.role)
        shown = "pseudo-data" if "pseudo_data" in roles else "simulation" * (other.simulated or dataset.simulated)
        problem = f", as data and as {shown}: that would unblind it." if shown and "data" in roles else None
    overlap = any(start < end and begin < stop for start, stop in file.ranges for begin, end in twin.ranges)
    if problem and overlap and (twin.url == file.url or whole_digest(twin.url) == whole_digest(file.url)):
        raise InputError(
            f"{file.url} is listed twice{'' if twin.url == file.url else f', also as {twin.url}'}{problem}"
        )
