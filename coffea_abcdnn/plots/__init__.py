"""The report's figures. Each function takes a `Result`, or the outcome of a fit, and returns a matplotlib Figure."""

from coffea_abcdnn.plots import mixing
from coffea_abcdnn.plots.checks import contamination, correlations, uncertainties
from coffea_abcdnn.plots.distributions import closure, fit_observable, region_grid, signal_region
from coffea_abcdnn.plots.flow import learned_maps, training
from coffea_abcdnn.plots.method import method_figures
from coffea_abcdnn.plots.non_closure import pseudo_data
from coffea_abcdnn.plots.scan import limit_scan
from coffea_abcdnn.plots.statistics import impacts, post_fit, pulls

__all__ = [
    "closure",
    "contamination",
    "correlations",
    "fit_observable",
    "impacts",
    "learned_maps",
    "limit_scan",
    "method_figures",
    "mixing",
    "post_fit",
    "pseudo_data",
    "pulls",
    "region_grid",
    "signal_region",
    "training",
    "uncertainties",
]
