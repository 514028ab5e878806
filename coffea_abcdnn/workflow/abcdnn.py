"""Train ABCDnn with a run's config."""

from coffea_abcdnn.config import Abcdnn
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.flow.schedule import choose_device
from coffea_abcdnn.methods.abcdnn.estimate import estimate_abcdnn
from coffea_abcdnn.methods.abcdnn.model import Model
from coffea_abcdnn.workflow.job import Job

__all__ = ["estimate"]


def estimate(job: Job, samples: Samples) -> tuple[Estimate, Model]:
    config, method = job.config, job.config.method
    assert isinstance(method, Abcdnn)
    # One GPU takes a whole ensemble as a batch, sooner than workers would share it.
    distributed = job.pool.workers > 1 and method.members != 1 and choose_device(method.device).type == "cpu"
    with job.progress("Training") as advance:
        return estimate_abcdnn(
            samples,
            config.grid,
            list(config.features),
            members=method.members,
            transform=method.transform,
            source=method.source,
            normalisation=method.normalisation,
            bounds={name: feature.bounds for name, feature in config.features.items()},
            seed=config.seed,
            device=method.device,
            progress=advance,
            map_members=job.pool.map if distributed else None,
        )
