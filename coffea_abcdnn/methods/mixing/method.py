"""`method: mixing` in a run. Importing this loads neither numba nor coffea."""

from typing import TYPE_CHECKING, ClassVar, Literal

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.protocol import Method, Outcome

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.job import Job

__all__ = ["Mixing"]


class Mixing(MixingSettings, Method):
    """Hemisphere mixing. docs/mixing.md describes the settings."""

    name: Literal["mixing"] = "mixing"

    steps: ClassVar = ("extract", "train", "mix", "inject", "replicas")

    def check_inputs(self, settings: AnalysisSettings) -> None:
        settings.check_observables([*self.signal_region, *(self.classifier.inputs if self.classifier else ())])

    def check_used(self, settings: AnalysisSettings) -> None:
        self.refuse_roles(settings, ("simulation",), "To mix a simulation, give it `role: data`.")
        for key in ("regions", "signal_regions", "exclude_regions"):
            if getattr(settings, key):
                raise InputError(f"`method: mixing` would ignore `{key}`. Its blind window is method.signal_region.")
        for key in ("eras", "categories", "systematics", "unblind_part"):
            if getattr(settings, key):
                raise InputError(f"`method: mixing` would ignore `{key}`.")
        if settings.processor is None:
            raise InputError("`method: mixing` needs a processor with a method `jets`.")

    def run(self, job: "Job") -> Outcome:
        from coffea_abcdnn.methods.mixing.run import run

        return run(job, self)
