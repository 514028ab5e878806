"""The report's figures. Each function takes a `Result` and returns a matplotlib Figure."""

from coffea_abcdnn.plots import mixing
from coffea_abcdnn.plots.checks import contamination, correlations, uncertainties
from coffea_abcdnn.plots.distributions import closure, region_grid, signal_region
from coffea_abcdnn.plots.flow import learned_maps, training
from coffea_abcdnn.plots.method import method_figures

__all__ = [
    "closure",
    "contamination",
    "correlations",
    "learned_maps",
    "method_figures",
    "mixing",
    "region_grid",
    "signal_region",
    "training",
    "uncertainties",
]
