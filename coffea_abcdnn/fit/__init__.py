"""Templates as inputs for Combine and pyhf, and a signal strength from them."""

from coffea_abcdnn.fit.export import write_fit
from coffea_abcdnn.fit.inference import Measurement, measure
from coffea_abcdnn.fit.model import Channel

__all__ = ["Channel", "Measurement", "measure", "write_fit"]
