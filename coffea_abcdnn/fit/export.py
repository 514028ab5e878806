"""The folder of fit inputs."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from coffea_abcdnn import storage
from coffea_abcdnn.fit.about import LIMIT_FILES, About, Origin, Pruned, write_about
from coffea_abcdnn.fit.cautions import cautions
from coffea_abcdnn.fit.datacard import ShapesFiles, datacard
from coffea_abcdnn.fit.model import Channel, build_model, identifier
from coffea_abcdnn.fit.workspace import workspace
from coffea_abcdnn.storage.publishing import publish

__all__ = ["FIT_FILES", "WORKSPACE", "stage_fit", "write_fit"]

WORKSPACE = "workspace.json"
FIT_FILES = ("datacard.txt", "shapes.root", WORKSPACE, "about.json", "signals", *LIMIT_FILES)
"""What a new fit replaces in its folder."""

Descriptions = Mapping[str, Mapping[str, Any]]


def write_fit(
    channels: Sequence[Channel],
    folder: storage.Location,
    about: About | None = None,
    signals: Descriptions | None = None,
) -> None:
    """Write datacard.txt, shapes.root, workspace.json and about.json.

    With several signals, each is a hypothesis of its own, and has these files under signals/NAME/.

    Args:
        channels: The templates.
        folder: A local folder. Other files in it are left alone, and an edited output is kept under a new name.
        about: What the hypotheses have in common, such as the verdicts of the validation.
        signals: Each signal's `parameters` and `xsec`, as `About` has them.
    """
    with publish(folder, FIT_FILES) as staging:
        stage_fit(channels, staging, about, signals)


def stage_fit(
    channels: Sequence[Channel], folder: Path, about: About | None = None, signals: Descriptions | None = None
) -> None:
    """As `write_fit`, into an empty `folder` that the caller publishes."""
    names = list(dict.fromkeys(name for channel in channels for name in channel.signals))
    seen = [name for name in names if any(c.signals[name].total > 0 for c in channels if name in c.signals)]
    about, shapes = about or About(), ShapesFiles()
    unseen = [f"{name} leaves no net signal in any channel, so it has no fit." for name in names if name not in seen]
    for name in seen or [""]:
        chosen = [channel.for_signal(name) for channel in channels]
        place = folder / "signals" / storage.file_name(name) if name and len(names) > 1 else folder
        doubts = cautions(model := build_model(chosen))
        own = {"signal": name or None, "remarks": [*about.remarks, *unseen, *doubts], **(signals or {}).get(name, {})}
        described = about.model_copy(update=own | _described(chosen))
        shapes.write(model, place / "shapes.root")
        storage.write_bytes(place / "datacard.txt", datacard(model, [*described.warnings, *doubts]).encode())
        storage.write_bytes(place / WORKSPACE, json.dumps(workspace(model), allow_nan=False).encode())
        write_about(described, place)


def _described(channels: Sequence[Channel]) -> dict[str, Any]:
    nuisances = {
        channel.parameter(nuisance): Origin(source=nuisance.source, scope=nuisance.scope)
        for channel in channels
        for template in (channel.prediction.reduced(), *channel.backgrounds.values(), *channel.signals.values())
        for nuisance in template.nuisances
    }
    pruned = [
        Pruned(
            nuisance=channel.parameter(nuisance),
            channel=channel.name,
            process=identifier(process),
            treatment="its shape is only noise, so it is a rate",
        )
        for channel in channels
        for process, nuisance in channel.pruned
    ]
    return {"nuisances": nuisances, "pruned": pruned, "blind": channels[0].observed is None}
