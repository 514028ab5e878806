"""`method: mixing` in a run. Importing this loads neither numba nor coffea."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Literal

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import SIGNAL_REGION
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.protocol import ChunkReader, Method, Outcome

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.datasets import Dataset
    from coffea_abcdnn.extraction.job import Job

__all__ = ["Mixing"]


class Mixing(MixingSettings, Method):
    """Hemisphere mixing. docs/mixing.md describes the settings."""

    name: Literal["mixing"] = "mixing"

    steps: ClassVar = ("extract", "train", "mix", "inject", "replicas")

    def check_inputs(self, settings: AnalysisSettings) -> None:
        settings.check_observables(self.columns)
        windows, part = self.windows.ranges, settings.unblind_part
        for name in (part and part.regions) or ():
            if name not in windows:
                raise InputError(f"unblind_part: there is no signal region {name!r}. {suggest(name, windows)}")
        if SIGNAL_REGION in (*settings.features, *self.columns):
            raise InputError(f"The name {SIGNAL_REGION!r} is reserved in mixing: that column needs another.")

    def check_used(self, settings: AnalysisSettings) -> None:
        window, mixed_alone = "Its blind window is method.signal_region.", "Use a sample with `role: validation`."
        ignored = {
            "regions": (settings.regions, window),
            "signal_regions": (settings.signal_regions, window),
            "exclude_regions": (settings.exclude_regions, window),
            "validation.regions": (settings.validation.regions, mixed_alone),
            "validation.simulation": (settings.validation.simulation, mixed_alone),
            "friends: beside": (settings.friends == "beside", "It writes events with method.write."),
            "bounds": (any(each.bounds != (None, None) for each in settings.features.values()), "Its events are real."),
            "shift": (any(each.shift for each in settings.samples.values()), "Use `systematics`."),
        }
        for key, (given, advice) in ignored.items():
            if given:
                raise InputError(f"`method: mixing` would ignore `{key}`. {advice}")
        if settings.processor is None:
            raise InputError("`method: mixing` needs a processor with a method `jets(self, events, role)`.")

    def chunk_reader(self, settings: AnalysisSettings, datasets: Sequence["Dataset"]) -> ChunkReader:
        from coffea_abcdnn.methods.mixing.reader import SplittingReader

        return SplittingReader(settings, self, datasets)

    def run(self, job: "Job") -> Outcome:
        from coffea_abcdnn.methods.mixing.run import run

        return run(job, self)
