"""`abcdnn limit`: fit a folder's signal hypotheses, and publish the outcome beside them."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from coffea_abcdnn import fit, storage
from coffea_abcdnn.core.digest import stream_digest
from coffea_abcdnn.fit.about import LIMIT_FILES
from coffea_abcdnn.fit.hypotheses import fit_folder, hypotheses, hypothesis
from coffea_abcdnn.plots.scan import scan_parameter
from coffea_abcdnn.report.overview import overview_page
from coffea_abcdnn.report.refitting import with_fit_section
from coffea_abcdnn.report.rendering import REPORT
from coffea_abcdnn.report.statistics import Statistics, fit_section, limits_record, statistics_record
from coffea_abcdnn.storage.publishing import open_output, publisher

__all__ = ["write_limits"]

log = logging.getLogger(__name__)


def write_limits(
    location: str | os.PathLike[str], *, review: Sequence[str] | None = None, against: str | None = None
) -> Statistics:
    """Do what `abcdnn limit` does: write fit/limits.json, fit/statistics.json, fit/figures/ and the report's section.

    They join the list of the folder's files, so the next run into that folder removes them.

    Args:
        location: The folder of a run or a combination. Nothing is written for a single workspace, for the folder of
            one hypothesis among several, or into a folder that is read-only.
        review: The signals to examine. By default the most significant one, or while blind the middle one.
        against: The signal parameter to draw the limits against. By default the one with the most values.

    Returns:
        The limits and the reviews.
    """
    found = hypotheses(location)
    scan_parameter({name: each.about for name, each in found.items()}, against)  # a misspelling fails before the fits
    for name in review or ():
        hypothesis(location, name)
    root = publisher(next(iter(found.values())).path)
    folder = _output_folder(Path(location), root)
    root = root if folder and root and folder.is_relative_to(root) else None  # fit/ may be a link to elsewhere
    if folder is None or not os.access(root or folder, os.W_OK):
        log.info("Nothing is written, as %s is not the writable folder of a whole run or combination.", location)
        return _fitted(location, review)
    with open_output(root or folder) as output:  # locked, lest a run replace the workspaces during the fits
        statistics, inside = _fitted(location, review), folder.relative_to(output.folder)
        own = output.has_published(folder / REPORT) and (folder / REPORT).is_file()
        report = REPORT if own else f"fit/{REPORT}"
        page = (folder / REPORT).read_text("utf-8") if own else overview_page(Path(location), folder.name)
        with output.publishing([(inside / name).as_posix() for name in LIMIT_FILES]) as staging:
            section = fit_section(statistics, staging / inside, against)
            storage.write_bytes(staging / inside / report, with_fit_section(page, section))
            _write_numbers(statistics, {name: each.path for name, each in found.items()}, staging / inside / "fit")
    return replace(statistics, report=folder / report)


def _output_folder(location: Path, root: Path | None) -> Path | None:
    """The folder whose fit/ is to hold the limits. None for one hypothesis, whose limit is not the whole scan."""
    if not location.is_dir():
        return None
    folder = location.resolve()
    if fit_folder(folder) != folder:
        return folder
    if folder.parent.name == "signals":
        return None
    in_a_run = folder.name == "fit" and (root not in (None, folder) or folder.with_name("summary.json").is_file())
    return folder.parent if in_a_run else folder


def _fitted(location: str | os.PathLike[str], reviewed: Sequence[str] | None) -> Statistics:
    limits = fit.limits(location)
    if reviewed is None:
        largest = max(limits, key=lambda name: limits[name].significance)
        reviewed = [largest if limits[largest].significance > 0 else list(limits)[len(limits) // 2]]
    return Statistics(limits, {name: fit.review(location, name) for name in reviewed})


def _write_numbers(statistics: Statistics, workspaces: dict[str, Path], folder: Path) -> None:
    text = json.dumps(limits_record(statistics), indent=2, ensure_ascii=False, allow_nan=False)
    storage.write_bytes(folder / "limits.json", f"{text}\n".encode())
    record = statistics_record(statistics)
    for name, path in workspaces.items():
        with path.open("rb") as file:
            record["signals"][name]["workspace_digest"] = stream_digest(file)
    storage.write_json(folder / "statistics.json", record, "statistics")
