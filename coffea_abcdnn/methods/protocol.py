"""What a method gets from the workflow, and what it hands back."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.config.base import Section
from coffea_abcdnn.core.columns import Columns
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.pseudo_data import PseudoData

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.chunks import Chunk
    from coffea_abcdnn.extraction.datasets import Dataset
    from coffea_abcdnn.extraction.job import Job

__all__ = ["CategoryOutcome", "ChunkReader", "Method", "Outcome"]


@dataclass(frozen=True)
class CategoryOutcome:
    """A method's answer for one category, with all its eras together.

    Args:
        estimate: The predictions, their closures and the method's diagnostics.
        samples: The data that the method may see, and the simulated processes.
        binnings: Each feature's bins.
        observed: The data of the signal regions that are unblinded, if any are.
        injected: For each signal of the config's injection test, the estimate with that signal among the data.
        record: Further content of this category's summary.json.
        files: Further outputs, by their path in the category's folder: their content, or a local file to copy.
        pseudo_data: The method's predictions of any samples with `role: pseudo_data`.
    """

    estimate: Estimate
    samples: Samples
    binnings: Mapping[str, Binning]
    observed: Columns | None = None
    injected: Mapping[str, Estimate] = field(default_factory=dict)
    record: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes | Path] = field(default_factory=dict)
    pseudo_data: PseudoData | None = None


@dataclass(frozen=True)
class Outcome:
    """A method's whole answer.

    Args:
        categories: By category, or under the name "" if there are none.
        regions: The grid, for a method that has one. Without it, the simulated processes of each category hold
            the signal region's events alone.
        record: Further content of summary.json, such as the cutflow.
        files: Further outputs, by their path in the output folder.
        controls: Without a grid, the columns that tell the signal region from the data of `samples`.
    """

    categories: Mapping[str, CategoryOutcome]
    regions: Regions | None
    record: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes | Path] = field(default_factory=dict)
    controls: tuple[str, ...] = ()


class ChunkReader(Protocol):
    """How a method reads inside the user's own coffea job. It travels to the workers."""

    def output(self, events: Any) -> Mapping[str, Any]:
        """Run the user's code on `events`, which may be lazy, and return the arrays that `keep` needs."""

    def keep(self, events: Any, chunk: "Chunk", output: Mapping[str, Any]) -> Any:
        """What the method's function in `Job.map_chunks` gives for these concrete `events` and their `output`."""

    def hists(self, chunk: "Chunk", kept: Any) -> Mapping[str, Any]:
        """Any histograms of what was `kept`, by name."""


class Method(Section):
    """A way to predict a background. The fields of a subclass are the keys of `method` in a config.

    Attributes:
        name: Its name in a config. A subclass gives it as a default.
    """

    name: str

    steps: ClassVar[tuple[str, ...]] = ("extract", "estimate")
    """Its steps in order, after any of which `--step` can stop."""

    def check_inputs(self, settings: AnalysisSettings) -> None:
        """Raise an `InputError` if the method lacks something that it needs. Import nothing heavy.

        Args:
            settings: The rest of the config, as it is loaded.
        """

    def check_used(self, settings: AnalysisSettings) -> None:
        """Raise an `InputError` if a run would ignore a setting. No file has been read yet.

        Args:
            settings: The rest of the config.
        """

    @abstractmethod
    def run(self, job: "Job") -> Outcome:
        """Read the samples, and predict.

        Args:
            job: The run's config, datasets, workers and saved steps.

        Returns:
            An estimate for each category.
        """

    def chunk_reader(self, settings: AnalysisSettings, datasets: Sequence["Dataset"]) -> ChunkReader:
        """Let a `Collector` do the method's reading.

        Args:
            settings: The rest of the config.
            datasets: Those of its samples, with their files not yet opened.

        Returns:
            The reader.
        """
        raise InputError(f"`method: {self.name}` reads its own files. Use `run`.")

    def refuse_roles(self, settings: AnalysisSettings, roles: tuple[str, ...], advice: str) -> None:
        """Raise an `InputError` for a sample that the method would ignore.

        Args:
            settings: The rest of the config.
            roles: The roles that it has no use for.
            advice: The end of the message.
        """
        for sample, role in settings.roles.items():
            if role in roles:
                raise InputError(f"`method: {self.name}` would ignore {sample!r}, of the role {role}. {advice}")
