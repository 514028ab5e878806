"""From a config to a folder of results, in steps that a rerun resumes."""

from coffea_abcdnn.workflow.friends import Morpher
from coffea_abcdnn.workflow.job import Job, Outcome
from coffea_abcdnn.workflow.runs import apply_model, combine_runs, extract, run

__all__ = ["Job", "Morpher", "Outcome", "apply_model", "combine_runs", "extract", "run"]
