"""Templates as inputs for Combine and pyhf, and the limits and the statistics that follow from them."""

from coffea_abcdnn.fit.diagnostics import Review, review
from coffea_abcdnn.fit.export import write_fit
from coffea_abcdnn.fit.inference import Measurement, limits, measure
from coffea_abcdnn.fit.model import Channel

__all__ = ["Channel", "Measurement", "Review", "limits", "measure", "review", "write_fit"]
