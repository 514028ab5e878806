"""The report of several channels or runs. It is made from their fit inputs, so it shows what is fitted."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.nuisance import source_label
from coffea_abcdnn.fit.about import About, Verdict, joint_remarks
from coffea_abcdnn.fit.hypotheses import hypotheses
from coffea_abcdnn.fit.strength import POI, moments
from coffea_abcdnn.plots.scan import cross_section_unit
from coffea_abcdnn.report.rendering import REPORT, render
from coffea_abcdnn.report.summary import with_error
from coffea_abcdnn.report.tables import Table, count_text

__all__ = ["overview_page", "write_overview"]

_KINDS = {"normsys": "rate", "histosys": "shape"}
_MOST_NAMED = 4  # in one cell


def write_overview(folder: Path, name: str) -> None:
    """Write the report.html of a run with several channels, or of a combination.

    Args:
        folder: A staging folder that holds the fit inputs, and any categories/NAME/report.html.
        name: The heading.
    """
    storage.write_bytes(folder / REPORT, overview_page(folder, name).encode())


def overview_page(folder: Path, name: str) -> str:
    """List the channels with their verdicts, the signals, the nuisance parameters and what was pruned.

    Args:
        folder: One with fit inputs, as for `fit.limits`.
        name: The heading.

    Returns:
        The page, with an empty section for `abcdnn limit` to fill.
    """
    found = hypotheses(folder)
    abouts = {signal: each.about for signal, each in found.items()}
    workspaces = {signal: each.specification() for signal, each in found.items()}
    about, workspace = next(iter(abouts.values())), next(iter(workspaces.values()))
    blind = about.blind or np.allclose(_counts(workspace), moments(workspace)[0], rtol=1e-9)
    verdict, explanation = _overall(about.validation)
    content = {
        "name": name,
        "blind": blind,
        "verdict": verdict,
        "explanation": explanation,
        "remarks": joint_remarks(abouts),
        "verdicts": _verdict_table(about.validation, folder),
        "yields": _yield_table(workspace, blind),
        "signals": _signal_table(workspaces, abouts),
        "nuisances": _nuisance_table(workspaces.values(), abouts.values()),
        "pruned": _pruned_table(abouts.values()),
    }
    return render("overview.html", content)


def _overall(validation: Mapping[str, Verdict]) -> tuple[str, str]:
    for verdict in ("failed", "not validated"):
        if names := [name for name, each in validation.items() if each.verdict == verdict]:
            return verdict, f"That is the verdict of {len(names)} of {len(validation)}: {', '.join(names)}."
    if not validation:
        return "not validated", "These fit inputs carry no verdict."
    return "passed", "The held-out data of every channel agree with their prediction."


def _verdict_table(validation: Mapping[str, Verdict], folder: Path) -> Table:
    links = {}
    for row, (name, each) in enumerate(validation.items()):
        usual = f"categories/{storage.file_name(name)}/{REPORT}"
        if each.report or (folder / usual).is_file():
            links[row] = each.report or usual
    rows = [[name, each.verdict, each.explanation] for name, each in validation.items()]
    failed = [row for row, each in enumerate(validation.values()) if each.verdict == "failed"]
    return Table("Validation", ["Report", "Verdict", "Reason"], rows, failed, 3, links)


def _counts(workspace: Mapping[str, Any]) -> list[float]:
    data = {each["name"]: each["data"] for each in workspace["observations"]}
    return [count for channel in workspace["channels"] for count in data[channel["name"]]]


def _by_channel(workspace: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    return {channel["name"]: {**workspace, "channels": [channel]} for channel in workspace["channels"]}


def _yield_table(workspace: Mapping[str, Any], blind: bool) -> Table:
    rows = []
    for name, channel in _by_channel(workspace).items():
        background, _, covariance = moments(channel)
        data = "blind" if blind else count_text(sum(_counts(channel)))
        rows.append([name, str(len(background)), with_error(background.sum(), math.sqrt(covariance.sum())), data])
    return Table("Before the fit", ["Channel", "Bins", "Total background", "Data"], rows)


def _signal_table(workspaces: Mapping[str, Any], abouts: Mapping[str, About]) -> Table:
    channels = list(dict.fromkeys(name for each in workspaces.values() for name in _by_channel(each)))
    rows, (unit, per_pb) = [], cross_section_unit(abouts.values())
    for signal, workspace in workspaces.items():
        yields = {name: count_text(moments(each)[1].sum()) for name, each in _by_channel(workspace).items()}
        xsec = abouts[signal].xsec
        rows.append([signal, f"{xsec * per_pb:.3g}" if xsec else "–", *(yields.get(name, "–") for name in channels)])
    return Table("Signal events in the fit, at μ = 1", ["Signal", f"σ [{unit}]", *channels], rows)


def _nuisance_table(workspaces: Collection[Mapping[str, Any]], abouts: Iterable[About]) -> Table:
    """The many components of one source share a row, if they act in the same places."""
    origins = {name: origin for about in abouts for name, origin in about.nuisances.items()}
    channels = [channel for workspace in workspaces for channel in workspace["channels"]]
    uses: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
    for channel in channels:
        for sample in channel["samples"]:
            process = "signal" if any(each["name"] == POI for each in sample["modifiers"]) else sample["name"]
            for modifier in (each for each in sample["modifiers"] if each["type"] in _KINDS):
                uses[modifier["name"]].append((_KINDS[modifier["type"]], process, channel["name"]))
    everywhere = {channel["name"] for channel in channels}
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, each in uses.items():
        kinds, processes, places = zip(*each, strict=True)
        origin = (source_label(origins[name].source), origins[name].scope) if name in origins else ("–", "–")
        where = "all" if set(places) == everywhere else ", ".join(dict.fromkeys(places))
        groups[*origin, _listed(sorted(kinds)), _listed(processes), where, "" if name in origins else name].append(name)
    rows = [[_listed(names, 1), *cells[:-1]] for cells, names in groups.items()]
    return Table("Named parameters", ["Name", "Source", "Scope", "Effect", "Processes", "Channels"], rows, words=6)


def _pruned_table(abouts: Iterable[About]) -> Table:
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in (each for about in abouts for each in about.pruned):
        places[each.nuisance, each.treatment].append(f"{each.process} in {each.channel}")
    rows = [[*key, ", ".join(dict.fromkeys(where))] for key, where in sorted(places.items())]
    return Table("Pruned", ["Name", "Treatment", "Where"], rows, words=3)


def _listed(names: Sequence[str], most: int = _MOST_NAMED) -> str:
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + f" and {len(distinct) - most} more" * (len(distinct) > most)
