"""about.json: what a reader needs to know of a fit, and a pyhf workspace cannot hold."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from coffea_abcdnn import storage
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import Scope
from coffea_abcdnn.core.template import Binning, Unrolled
from coffea_abcdnn.validation.assessment import Label

__all__ = ["LIMIT_FILES", "About", "Axis", "Origin", "Pruned", "Verdict", "joint_remarks", "read_about", "write_about"]

LIMIT_FILES = ("fit/limits.json", "fit/statistics.json", "fit/figures", "fit/report.html")
"""What `abcdnn limit` adds to a folder. Whatever replaces that folder's workspaces must remove them."""

_FILE = "about.json"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Verdict(_Record):
    """The validation of one run or channel.

    Attributes:
        verdict: "passed", "failed" or "not validated".
        explanation: Why.
        report: The path of its report, from the output folder. By default any categories/NAME/report.html.
    """

    verdict: str
    explanation: str = ""
    report: str | None = None


class Axis(_Record):
    """A channel's observable.

    Attributes:
        edges: The bin edges. For two dimensions, those of the inner one, which repeat in each slice.
        title: The axis title.
        slices: For two dimensions, each bin of the outer one, in words.
    """

    edges: list[float]
    title: str = ""
    slices: list[str] = []

    @classmethod
    def of(cls, binning: Binning) -> "Axis":
        """Describe a binning.

        Args:
            binning: That of the fit observable.

        Returns:
            Its axis.
        """
        if binning.unrolled is None:
            return cls(edges=binning.edges.tolist(), title=binning.title)
        return cls(edges=list(binning.unrolled.edges), title=binning.title, slices=list(binning.unrolled.slices))

    @property
    def binning(self) -> Binning:
        """The bins, for a figure."""
        if not self.slices:
            return Binning("", np.array(self.edges), self.title)
        numbers = np.arange(len(self.slices) * (len(self.edges) - 1) + 1.0)
        return Binning("", numbers, self.title, Unrolled(tuple(self.slices), tuple(self.edges)))


class Origin(_Record):
    """Where a nuisance parameter comes from.

    Attributes:
        source: Its row in the uncertainty budget.
        scope: The channels that share it.
    """

    source: str
    scope: Scope


class Pruned(_Record):
    """A variation that was changed on its way into the fit.

    Attributes:
        nuisance: The parameter's name in the fit.
        channel: The channel's.
        process: The process'.
        treatment: What was done, in words, as "smoothed".
    """

    nuisance: str
    channel: str
    process: str
    treatment: str


class About(_Record):
    """The contents of about.json. A bare workspace gets the defaults.

    Attributes:
        signal: The name of the hypothesis.
        parameters: Its mass, say, by name.
        xsec: Its cross-section at μ = 1, in pb.
        blind: Whether any of the workspace's data are not real. Nothing is then reported as observed.
        remarks: What a reader of the limits must also know.
        validation: The verdict of each run or channel in the fit.
        label: What heads a figure.
        channels: Each channel's axis, by its name in the fit.
        nuisances: Each nuisance parameter's origin, by its name in the fit.
        pruned: The variations that were dropped or smoothed.
    """

    signal: str | None = None
    parameters: dict[str, float | str] = {}
    xsec: float | None = None
    blind: bool = False
    remarks: list[str] = []
    validation: dict[str, Verdict] = {}
    label: Label = Label()
    channels: dict[str, Axis] = {}
    nuisances: dict[str, Origin] = {}
    pruned: list[Pruned] = []

    @property
    def warnings(self) -> list[str]:
        """A sentence for each run whose validation did not pass."""
        return [
            f"{'Validation FAILED' if each.verdict == 'failed' else 'Not validated'} in {run}. {each.explanation}"
            for run, each in self.validation.items()
            if each.verdict != "passed"
        ]


def joint_remarks(signals: Mapping[str, About]) -> list[str]:
    """Give each remark on a scan once.

    Args:
        signals: What is known of each hypothesis, by its name.

    Returns:
        The remarks. One that holds for only some hypotheses starts with their names.
    """
    remarks = dict.fromkeys(remark for about in signals.values() for remark in about.remarks)
    holders = {remark: [name for name, about in signals.items() if remark in about.remarks] for remark in remarks}
    return [f"{', '.join(names)}: " * (len(names) < len(signals)) + remark for remark, names in holders.items()]


def write_about(about: About, folder: Path) -> None:
    """Write about.json.

    Args:
        about: Its contents.
        folder: That of the workspace.
    """
    storage.write_json(folder / _FILE, about.model_dump(), "fit")


def read_about(folder: Path) -> About:
    """Read about.json.

    Args:
        folder: That of the workspace.

    Returns:
        Its contents. For a run of format 1, which has no such file, the verdict in its summary.json.
    """
    path = folder / _FILE
    try:
        if path.is_file():
            return About.model_validate(storage.read_json(path, "fit"))
        for parent in (folder / _FILE).resolve().parents[:3]:
            if parent.name == "fit" and (path := parent.with_name("summary.json")).is_file():
                summary = storage.read_json(path, "summary")
                return About.model_validate({"validation": {summary.get("name"): summary.get("validation")}})
    except ValidationError as cause:
        first = cause.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from cause
    return About()
