"""The steps of the methods that extrapolate over a grid of regions: extended ABCD and ABCDnn."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.config import Abcdnn
from coffea_abcdnn.core.columns import concatenate, take
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.methods.abcd.stencil import check_layout
from coffea_abcdnn.workflow.binning import binnings
from coffea_abcdnn.workflow.extraction import extract_samples
from coffea_abcdnn.workflow.friends import write_friends
from coffea_abcdnn.workflow.job import Job, Outcome

if TYPE_CHECKING:
    from coffea_abcdnn.methods.abcdnn.model import Model

__all__ = ["STEPS", "run"]

STEPS = ("extract", "estimate", "friends")
MODEL_FILE = "model.safetensors"


def run(job: Job) -> Outcome:
    config, regions = job.config, job.config.grid
    check_layout(regions)
    if isinstance(config.method, Abcdnn) and job.last_step != "extract":
        from coffea_abcdnn.methods.abcdnn.estimate import check_size  # Imports torch.

        check_size(regions, list(config.features))
    extraction = extract_samples(job)
    samples = extraction.samples
    files: dict[str, bytes | Path] = {}
    record: dict[str, Any] = {}
    inputs, signals = replace(samples, signals={}), list(samples.signals.values())
    if isinstance(config.method, Abcdnn):
        settings = (config.method, regions, config.seed, {name: each.bounds for name, each in config.features.items()})
        estimate, model = job.step("estimate", settings, lambda: _train(job, samples), inputs)
        predicted = concatenate(prediction.events() for prediction in estimate.predictions.values())
        bins = binnings(config, predicted, signals)
        if config.method.source == "simulation" and config.friends != "none":
            record["friends"], friends = write_friends(job, model)
            files |= friends
        files[MODEL_FILE] = storage.dumps(model, "model")
    else:
        from coffea_abcdnn.methods.abcd.estimate import estimate_abcd

        # The formula needs events in every bin of every region, so the smallest region sets the bins.
        cells = regions.cells(samples.data)
        sizes = np.bincount(cells, minlength=regions.size)
        bins = binnings(config, take(samples.data, cells == min(regions.control, key=sizes.__getitem__)), signals)
        estimate = job.step("estimate", (regions, bins), lambda: estimate_abcd(samples, regions, bins), inputs)
    return Outcome(estimate, samples, regions, bins, extraction.observed, extraction.cutflow, record, files)


def _train(job: Job, samples: Samples) -> tuple[Estimate, "Model"]:
    from coffea_abcdnn.workflow.abcdnn import estimate

    return estimate(job, samples)
