"""The signal hypotheses of a folder: each is a workspace, with what about.json says of it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from coffea_abcdnn import storage
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.fit.about import About, read_about
from coffea_abcdnn.fit.export import WORKSPACE
from coffea_abcdnn.fit.likelihood import Likelihood

__all__ = ["Hypothesis", "fit_folder", "hypotheses", "hypothesis"]


@dataclass(frozen=True)
class Hypothesis:
    """One signal and the background.

    Args:
        path: Its workspace.
    """

    path: Path

    @cached_property
    def about(self) -> About:
        """What the about.json beside the workspace says."""
        return read_about(self.path.parent)

    @cached_property
    def name(self) -> str:
        """As the config gave it, or else that of its folder, or of the samples that μ scales."""
        own_folder = self.path.parent.parent.name == "signals"
        return self.about.signal or (self.path.parent.name if own_folder else "+".join(self.likelihood().signals))

    def specification(self) -> Any:
        """Read the workspace.

        Returns:
            Its JSON, unchecked.
        """
        content = storage.read_bytes(self.path)
        try:
            return json.loads(content)
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{self.path}: This is not a pyhf workspace: {cause}") from cause

    def likelihood(self) -> Likelihood:
        """Read and check the workspace.

        Returns:
            Its likelihood.
        """
        specification = self.specification()
        with self.named_errors():
            return Likelihood(specification)

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Put the workspace's path before the message of an `InputError`, since a scan has many."""
        try:
            yield
        except InputError as cause:
            raise InputError(f"{self.path}: {cause}") from cause


def fit_folder(location: str | os.PathLike[str]) -> Path:
    """Find the fit inputs.

    Args:
        location: The folder of a run, of a combination, or of one hypothesis.

    Returns:
        The folder that holds workspace.json or signals/.
    """
    for folder in (Path(location, "fit"), Path(location)):
        if (folder / WORKSPACE).is_file() or _rivals(folder):
            return folder
    raise InputError(f"{location} holds no {WORKSPACE}. Give the output folder of a run.")


def hypotheses(location: str | os.PathLike[str]) -> dict[str, Hypothesis]:
    """List the hypotheses. Those under signals/ count before a workspace that adds them together.

    Args:
        location: A workspace, or a folder as for `fit_folder`.

    Returns:
        Each by its name, in natural order: x900 before x1000.
    """
    if Path(location).is_dir():
        paths = _rivals(folder := fit_folder(location)) or [folder / WORKSPACE]
    else:
        paths = [Path(location)]
    found = {each.name: each for each in map(Hypothesis, paths)}
    if len(found) < len(paths):
        raise InputError(f"Two folders under {paths[0].parents[1]} hold the same signal. Remove the copy.")
    return {name: found[name] for name in sorted(found, key=_natural)}


def hypothesis(location: str | os.PathLike[str], signal: str | None = None) -> Hypothesis:
    """Choose one hypothesis.

    Args:
        location: A workspace, or a folder as for `fit_folder`.
        signal: Its name. It is needed where there are several, and no workspace at the top.

    Returns:
        That hypothesis.
    """
    if signal is None and Path(location).is_dir() and (top := fit_folder(location) / WORKSPACE).is_file():
        return Hypothesis(top)
    found = hypotheses(location)
    if signal is None and len(found) > 1:
        raise InputError(f"{location} has several signal hypotheses, so name one as `signal`: {', '.join(found)}.")
    if signal is not None and signal not in found:
        raise InputError(f"{location} has no signal {signal!r}. {suggest(signal, found)}")
    return next(iter(found.values())) if signal is None else found[signal]


def _rivals(folder: Path) -> list[Path]:
    return list(folder.glob(f"signals/*/{WORKSPACE}"))


def _natural(name: str) -> list[str | int]:
    return [int(part) if rank % 2 else part for rank, part in enumerate(re.split(r"(\d+)", name))]
