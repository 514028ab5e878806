"""The report's figures. Each function takes a `Result` and returns a matplotlib Figure."""

from coffea_abcdnn.plots.checks import contamination, correlations, uncertainties
from coffea_abcdnn.plots.distributions import closure, region_grid, signal_region
from coffea_abcdnn.plots.flow import learned_maps, training

__all__ = [
    "closure",
    "contamination",
    "correlations",
    "learned_maps",
    "region_grid",
    "signal_region",
    "training",
    "uncertainties",
]
