"""The one result type of every method, and its binned form."""

from coffea_abcdnn.prediction.base import Closure, Estimate, Prediction, Shape, Yield
from coffea_abcdnn.prediction.samples import Background, Samples
from coffea_abcdnn.prediction.template import Binning, Observable, Template

__all__ = [
    "Background",
    "Binning",
    "Closure",
    "Estimate",
    "Observable",
    "Prediction",
    "Samples",
    "Shape",
    "Template",
    "Yield",
]
