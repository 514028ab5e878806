"""The non-closure of pseudo-data."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.basis_fit import BasisFit
from coffea_abcdnn.plots.style import BLUE, GREY, RED, headed, panels, plain, styled
from coffea_abcdnn.validation import Assessment

__all__ = ["CAPTION", "basis_fits", "pseudo_data"]

CAPTION = (
    "against their own prediction in the signal region. Each fitted basis function is a nuisance parameter. "
    "A spurious signal is what that fit finds when a signal's template joins it."
)


def pseudo_data(result: Assessment) -> Figure:
    """The non-closure of the samples with `role: pseudo_data`, with the basis functions that describe it.

    Args:
        result: A run's result.

    Returns:
        A figure of the fit observable, with a panel for each signal region.
    """
    if not result.pseudo_data:
        raise InputError("This run has no sample with `role: pseudo_data`.")
    return headed(basis_fits(result.pseudo_data, result.binnings[result.observable]), result.label)


@styled
def basis_fits(fits: Mapping[str, BasisFit], binning: Binning) -> Figure:
    """A panel for each of the `fits`, which are in the bins of `binning`."""
    figure, grid = panels(len(fits))
    for axes, (region, fit) in zip(grid, fits.items(), strict=True):
        used, centres = np.isfinite(fit.errors), (binning.edges[1:] + binning.edges[:-1]) / 2
        points = centres[used], 100 * fit.residual[used], 100 * fit.errors[used]
        axes.errorbar(*points, fmt="s", color=BLUE, markerfacecolor="white", label="Pseudo-data")
        terms = f"Fit of {len(fit.basis)} term{'s' * (len(fit.basis) > 1)}"
        axes.stairs(100 * fit.coefficients @ fit.basis, binning.edges, baseline=None, color=RED, label=terms)
        if fit.spurious:
            name, worst = max(fit.spurious.items(), key=lambda each: abs(each[1].mu) / each[1].counting)
            axes.plot([], [], " ", label=plain(f"Spurious {name}: μ = {worst.mu:.2g} ± {worst.error:.2g}"))
        reach = 2 * np.quantile(np.abs(points[1]) + points[2], 0.9)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(xlim=binning.edges[[0, -1]], ylim=(-reach, 1.6 * reach), xlabel=plain(binning.title))
        axes.set_ylabel("Pseudo-data / prediction − 1 [%]")
        axes.legend(loc="upper left", title=plain(region) if len(grid) > 1 else None)
    return figure
