"""The signal hypotheses of a folder: each is a workspace, with what about.json says of it."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from coffea_abcdnn import storage
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.fit.export import WORKSPACE
from coffea_abcdnn.fit.likelihood import Likelihood
from coffea_abcdnn.validation.assessment import Label

__all__ = ["About", "Hypothesis", "fit_folder", "hypotheses", "hypothesis"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Verdict(_Record):
    """A run's validation: passed, failed or not validated, and why."""

    verdict: str
    explanation: str = ""


class Axis(_Record):
    """A channel's bin edges, and the title of its observable."""

    edges: list[float]
    title: str = ""


class About(_Record):
    """What a workspace cannot hold. A bare workspace gets the defaults.

    Attributes:
        signal: The name of the hypothesis.
        parameters: Its mass, say, by name.
        xsec: Its cross-section at μ = 1, in pb.
        validation: The verdict of each run in the fit.
        label: What heads a figure.
        channels: Each channel's axis.
        nuisances: Each nuisance parameter's source, in words.
    """

    signal: str | None = None
    parameters: dict[str, float | str] = {}
    xsec: float | None = None
    validation: dict[str, Verdict] = {}
    label: Label = Label()
    channels: dict[str, Axis] = {}
    nuisances: dict[str, str] = {}

    @property
    def warnings(self) -> list[str]:
        """A sentence for each run whose validation did not pass."""
        return [
            f"{'Validation FAILED' if each.verdict == 'failed' else 'Not validated'} in {run}. {each.explanation}"
            for run, each in self.validation.items()
            if each.verdict != "passed"
        ]


@dataclass(frozen=True)
class Hypothesis:
    """One signal and the background.

    Args:
        path: Its workspace.
    """

    path: Path

    @cached_property
    def about(self) -> About:
        """From about.json, or for a folder of format 1, the verdict in its summary.json."""
        path = self.path.with_name("about.json")
        try:
            if path.is_file():
                return About.model_validate(storage.read_json(path, "fit"))
            for folder in self.path.parents[:3]:
                if folder.name == "fit" and (path := folder.with_name("summary.json")).is_file():
                    summary = storage.read_json(path, "summary")
                    return About.model_validate({"validation": {summary.get("name"): summary.get("validation")}})
        except ValidationError as cause:
            first = cause.errors()[0]
            raise InputError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from cause
        return About()

    @cached_property
    def name(self) -> str:
        """As the config gave it, or else that of its folder, or of the samples that μ scales."""
        own_folder = self.path.parent.parent.name == "signals"
        return self.about.signal or (self.path.parent.name if own_folder else "+".join(self.likelihood().signals))

    def likelihood(self) -> Likelihood:
        """Read the workspace.

        Returns:
            Its likelihood.
        """
        content = storage.read_bytes(self.path)
        with self.named_errors():
            try:
                specification = json.loads(content)
            except (ValueError, RecursionError) as cause:
                raise InputError(f"This is not a pyhf workspace: {cause}") from cause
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
