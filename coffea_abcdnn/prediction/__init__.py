"""The one result type of every method, and its binned form."""

from coffea_abcdnn.prediction.base import Closure, Estimate, EventShape, Prediction, Shape, Yield
from coffea_abcdnn.prediction.binning import default_binning
from coffea_abcdnn.prediction.covariance import at_fixed_total, replica_spread
from coffea_abcdnn.prediction.samples import Background, Samples
from coffea_abcdnn.prediction.template import Binning, Observable, Template

__all__ = [
    "Background",
    "Binning",
    "Closure",
    "Estimate",
    "EventShape",
    "Observable",
    "Prediction",
    "Samples",
    "Shape",
    "Template",
    "Yield",
    "at_fixed_total",
    "default_binning",
    "replica_spread",
]
