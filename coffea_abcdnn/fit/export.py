"""The folder of fit inputs."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from coffea_abcdnn import storage
from coffea_abcdnn.fit.about import LIMIT_FILES
from coffea_abcdnn.fit.datacard import write_datacard
from coffea_abcdnn.fit.model import Channel, build_model
from coffea_abcdnn.fit.workspace import workspace
from coffea_abcdnn.storage.publishing import publish

__all__ = ["WORKSPACE", "stage_fit", "write_fit"]

WORKSPACE = "workspace.json"


def write_fit(channels: Sequence[Channel], folder: Path) -> None:
    """Publish the files of `stage_fit` in a user's folder."""
    with publish(folder, ("datacard.txt", "shapes.root", WORKSPACE, "signals", *LIMIT_FILES)) as staging:
        stage_fit(channels, staging)


def stage_fit(channels: Sequence[Channel], folder: Path) -> None:
    """Write datacard.txt, shapes.root and workspace.json, with one strength for all signals together.

    Several signals may also be rival hypotheses, so each then gets a fit of its own under signals/.
    """
    model = build_model(channels)
    write_datacard(model, folder)
    storage.write_bytes(folder / WORKSPACE, json.dumps(workspace(model), indent=1, allow_nan=False).encode())
    names = dict.fromkeys(name for channel in channels for name, signal in channel.signals.items() if signal.total > 0)
    for name in names if len(names) > 1 else ():
        alone = [replace(c, signals={name: c.signals[name]} if name in c.signals else {}) for c in channels]
        stage_fit(alone, folder / "signals" / storage.file_name(name))
