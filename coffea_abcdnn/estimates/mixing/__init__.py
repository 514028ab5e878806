"""Hemisphere mixing as a validated, bias-corrected estimate (arXiv:1810.11854)."""

from coffea_abcdnn.estimates.mixing.analysis import Analysis
from coffea_abcdnn.estimates.mixing.classifier import Training
from coffea_abcdnn.estimates.mixing.estimate import MixingOutcome, MixingSamples, estimate_mixing

__all__ = ["Analysis", "MixingOutcome", "MixingSamples", "Training", "estimate_mixing"]
