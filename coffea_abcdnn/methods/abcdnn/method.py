"""`method: abcdnn` in a run. Importing this loads neither torch nor coffea."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from coffea_abcdnn import storage
from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import row_hashes, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.progress import progress
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.methods.abcd.method import WithAbcdYield
from coffea_abcdnn.methods.abcd.stencil import check_layout
from coffea_abcdnn.methods.abcdnn.settings import Normalisation, Source, Transform
from coffea_abcdnn.methods.protocol import CategoryOutcome, Outcome

if TYPE_CHECKING:
    from coffea_abcdnn.extraction.job import Job
    from coffea_abcdnn.methods.abcdnn.model import Model

__all__ = ["Abcdnn"]

MAX_MEMBERS = 1000
MODEL_FILE = "model.safetensors"


class Abcdnn(WithAbcdYield):
    """A flow for the shape, and extended ABCD for the yield. `estimate_abcdnn` describes the settings."""

    name: Literal["abcdnn"] = "abcdnn"
    members: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] | None = None
    transform: Transform = "both"
    source: Source = "data"
    normalisation: Normalisation = "abcd"
    device: str | None = None

    steps: ClassVar = ("extract", "estimate", "friends")

    def check_inputs(self, settings: AnalysisSettings) -> None:
        super().check_inputs(settings)
        if self.uses_simulation and "simulation" not in settings.roles.values():
            raise InputError("This `source` and `normalisation` need a sample with `role: simulation`.")
        if self.uses_simulation and self.source != "simulation" and any(s.shift for s in settings.samples.values()):
            raise InputError("Samples with a `shift` need `source: simulation`; this prediction would ignore them.")

    def check_used(self, settings: AnalysisSettings) -> None:
        of_data = self._weights_data and len(settings.grid.signal) == 1
        if settings.friends == "beside" and self.source != "simulation" and not of_data:
            raise InputError(
                "`friends` are written only with `source: simulation`, or beside the data with `transform: reweight` "
                "and one signal region."
            )
        if not self.uses_simulation:
            super().check_used(settings.model_copy(update={"friends": "output"}))
        check_layout(settings.grid)

    def run(self, job: "Job") -> Outcome:
        if job.steps.last != "extract":
            from coffea_abcdnn.methods.abcdnn.estimate import check_size  # Imports torch.

            check_size(job.config.grid, list(job.config.features))
        outcome = super().run(job)
        if self._writes_friends(job):
            job.steps.finish("friends")
        return outcome

    def predict(self, job: "Job", samples: Samples, regions: Regions) -> Estimate:
        return self._trained(job, samples, regions)[0]

    def finish(self, job: "Job", samples: Samples, outcome: CategoryOutcome, category: str) -> CategoryOutcome:
        model = self._trained(job, samples, job.config.grid)[1]
        outcome = replace(outcome, estimate=_with_extended_abcd(outcome, job.config.grid))
        outcome = replace(outcome, files={MODEL_FILE: storage.dumps(model, "model")})
        if not self._writes_friends(job):
            return outcome
        from coffea_abcdnn.methods.abcdnn.friends import write_friends

        listed, files = write_friends(job, model, category, "data" if self._weights_data else "simulation")
        return replace(outcome, record={"friends": listed}, files={**outcome.files, **files})

    @property
    def uses_simulation(self) -> bool:
        return (self.source, self.normalisation) != ("data", "abcd")

    @property
    def _weights_data(self) -> bool:
        return (self.source, self.transform) == ("data", "reweight")

    def _writes_friends(self, job: "Job") -> bool:
        if self._weights_data:  # Only on request, since the data are large.
            return job.config.friends == "beside"
        return self.source == "simulation" and job.config.friends != "none"

    def _trains_on_workers(self, job: "Job") -> bool:
        import torch

        if (self.device or "cuda").startswith("cuda") and torch.cuda.is_available():
            return False  # One GPU takes a whole ensemble as a batch, sooner than workers would share it.
        if self.device not in (None, "cpu"):
            return job.pool.remote  # The client lacks this device, but a cluster's workers may have it.
        return job.pool.workers > 1 and self.members != 1

    def _trained(self, job: "Job", samples: Samples, regions: Regions) -> tuple[Estimate, "Model"]:
        config = job.config
        bounds = {name: feature.bounds for name, feature in config.features.items()}
        # A closure test on the simulation has nothing else to lean on.
        modes = {} if samples.simulation is None else {"source": self.source, "normalisation": self.normalisation}

        def train() -> tuple[Estimate, "Model"]:
            from coffea_abcdnn.methods.abcdnn.estimate import estimate_abcdnn

            with progress("Training") as advance:
                return estimate_abcdnn(
                    _ordered_by_value(samples, [*config.features, *regions.edges]),
                    regions,
                    list(config.features),
                    members=self.members,
                    transform=self.transform,
                    bounds=bounds,
                    seed=config.seed,
                    device=self.device,
                    progress=advance,
                    map_members=job.pool.map if self._trains_on_workers(job) else None,
                    **modes,  # type: ignore[arg-type]
                )

        return job.steps.keep((self, samples, regions, bounds, config.seed), train)


def _ordered_by_value(samples: Samples, names: list[str]) -> Samples:
    """The same events then give the same training, however they are numbered and divided among files and eras."""
    order = np.argsort(row_hashes(samples.data[name] for name in names), kind="stable")
    return replace(samples, data=take(samples.data, order))


def _with_extended_abcd(outcome: CategoryOutcome, regions: Regions) -> Estimate:
    """With the bin-by-bin prediction to draw beside the flow's, where these samples allow one."""
    from coffea_abcdnn.methods.abcd.estimate import predict_by_bin
    from coffea_abcdnn.methods.abcd.target import Target

    bins = outcome.binnings
    try:
        predictions = predict_by_bin(Target.of(outcome.samples, regions, bins), regions, bins)
        reference = {
            region: {name: prediction.template(binning) for name, binning in bins.items()}
            for region, prediction in predictions.items()
        }
    except InputError:
        return outcome.estimate
    return replace(outcome.estimate, reference=reference)
