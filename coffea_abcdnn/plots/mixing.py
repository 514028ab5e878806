"""The figures of hemisphere mixing. Each takes `result.estimate.diagnostics`."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from scipy.special import chdtri

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.methods.mixing.diagnostics import MixingDiagnostics
from coffea_abcdnn.plots.method import CaptionedFigure, method_figures
from coffea_abcdnn.plots.non_closure import CAPTION, basis_fits
from coffea_abcdnn.plots.style import BLUE, GREY, ORANGE, RED, headed, panels, plain, ratio_panels, styled
from coffea_abcdnn.validation import Assessment

__all__ = ["beside_simulation", "chi2_scan", "pseudo_data", "pulls", "replica_bias", "signal_survival", "window_plane"]


@method_figures.register
def _figures(diagnostics: MixingDiagnostics, result: Assessment) -> Iterator[CaptionedFigure]:
    if diagnostics.plane:
        caption = "The prediction in the plane of the signal windows, and the sidebands' data against it."
        yield "window_plane", caption, headed(window_plane(diagnostics), result.label)
    if diagnostics.scan:
        caption = (
            "χ² between mixed events and their own mix, against the neighbours used. The bands hold 68% and 95% "
            "of independent samples; these two share recipients, so they agree better until the mixing breaks down."
        )
        yield "chi2", caption, headed(chi2_scan(diagnostics), result.label)
    if diagnostics.bias:
        caption = (
            f"The bias of mixing in the signal region, from {diagnostics.replicas} replicas mixed again. "
            + ("Each has its weights fitted anew. " if diagnostics.basis_fits else "The median is taken out. ")
            + "Shading shows the bootstrap errors of the quantiles."
        )
        yield "replica_bias", caption, headed(replica_bias(diagnostics), result.label)
    if diagnostics.basis_fits:
        yield "pseudo_data", f"The replicas {CAPTION}", headed(pseudo_data(diagnostics), result.label)
    for name in diagnostics.simulations:
        caption = f"The prediction and the simulation {name}, scaled to the same yield. The verdict does not use this."
        yield f"simulation_{name}", caption, headed(beside_simulation(diagnostics, name), result.label)
    if len(diagnostics.pulls.bins):
        caption = (
            "Pulls outside the signal region, before and after the correction. "
            "If their RMS is too large to be chance, the prediction's statistical error is multiplied by α, at most 2."
        )
        yield "pulls", caption, headed(pulls(diagnostics), result.label)
    for name in (name for name in result.shown_signals if name in diagnostics.survival):
        caption = (
            f"If the data hold the signal {name}, {diagnostics.survival[name].share:.0%} of its yield in the signal "
            "region comes through mixing into the prediction. The fit's signal template is the signal less that part."
        )
        yield f"survival_{name}", caption, headed(signal_survival(diagnostics, name), result.label)


@styled
def chi2_scan(diagnostics: MixingDiagnostics) -> Figure:
    """χ² per degree of freedom between mixed events and their own mix, for each pair of neighbour ranks.

    Args:
        diagnostics: `result.estimate.diagnostics` of a mixing run.

    Returns:
        A figure of one panel.
    """
    if (scan := diagnostics.scan) is None:
        raise InputError("This run has no scan of χ², which is part of the replica study: `replicas` is 0.")
    figure, (axes,) = panels(1)
    steps = np.arange(len(scan.pairs) + 1) - 0.5
    for level, shade in ((0.95, 0.2), (0.68, 0.35)):
        band = chdtri(scan.degrees, 1 - level) / scan.degrees
        axes.stairs(band, steps, fill=True, color=BLUE, alpha=shade, label=f"{level:.0%}")
    axes.plot(scan.chi2 / scan.degrees, "o", color="black", label=plain(diagnostics.binnings[scan.feature].title))
    axes.set_xticks(range(len(scan.pairs)), [f"{k1},{k2}" for k1, k2 in scan.pairs], rotation=90, fontsize=7)
    axes.set(xlim=steps[[0, -1]], ylim=(0, 1.35 * axes.get_ylim()[1]), ylabel="χ² per degree of freedom")
    axes.set_title("Neighbours ($k_1$, $k_2$)")
    axes.legend(loc="upper left", ncols=3, columnspacing=0.8, handlelength=1)
    return figure


@styled
def replica_bias(diagnostics: MixingDiagnostics) -> Figure:
    """The 16%, 50% and 84% points of a replica's mix less that replica, relative to the mean mix.

    Args:
        diagnostics: `result.estimate.diagnostics` of a mixing run.

    Returns:
        A figure with a panel for each feature.
    """
    if not diagnostics.bias:
        raise InputError("This run has no replica study: `replicas` is 0.")
    figure, grid = panels(len(diagnostics.bias), 2 if len(diagnostics.bias) == 4 else 3)
    for axes, (name, bias) in zip(grid, diagnostics.bias.items(), strict=True):
        binning = diagnostics.binnings[name]
        values, errors = (100 * bias.relative(each)[:, 0] for each in (bias.quantiles, bias.errors))
        styles = ((BLUE, "16% and 84%"), (RED, "Median"), (BLUE, None))
        for value, error, (colour, label) in zip(values, errors, styles, strict=True):
            axes.stairs(value + error, binning.edges, baseline=value - error, fill=True, color=colour, alpha=0.25)
            axes.stairs(value, binning.edges, baseline=None, color=colour, label=label)
        reach = 2.5 * np.median(np.abs(values).max(axis=0)) or 1
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set(xlim=binning.edges[[0, -1]], ylim=(-reach, reach), xlabel=plain(binning.title), ylabel="Bias [%]")
    grid[0].legend(loc="upper left", ncols=2)
    return figure


@styled
def pulls(diagnostics: MixingDiagnostics) -> Figure:
    """(data − prediction) / error outside the signal region, before and after the correction.

    Args:
        diagnostics: `result.estimate.diagnostics` of a mixing run.

    Returns:
        A figure with the pulls by bin, and their distribution.
    """
    measured, binning = diagnostics.pulls, next(iter(diagnostics.binnings.values()))
    figure, (by_bin, spread) = panels(2)
    centres = ((binning.edges[1:] + binning.edges[:-1]) / 2)[measured.bins]
    series = [("Before", measured.before, GREY, "o"), ("Corrected", measured.after, BLUE, "s")]
    if measured.alpha > 1:
        series.append((f"With α = {measured.alpha:.2f}", measured.inflated, RED, "^"))
    reach = max(4, np.ceil(np.abs(np.r_[measured.before, measured.after, 0]).max() + 0.5))
    for label, values, colour, marker in series if len(centres) else ():
        by_bin.plot(centres, values, marker, color=colour)
        text = f"{label}: mean {values.mean():+.2f}, RMS {np.sqrt(np.mean(values**2)):.2f}"
        spread.stairs(*np.histogram(values, 12, (-reach, reach)), color=colour, label=text)
    by_bin.axhspan(-1, 1, color=GREY, alpha=0.2, linewidth=0)
    by_bin.set(xlim=binning.edges[[0, -1]], ylim=(-reach, reach), xlabel=plain(binning.title), ylabel="Pull")
    x = np.linspace(-reach, reach, 100)
    spread.plot(
        x,
        len(centres) * reach / 6 * np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi),
        ":",
        color="black",
        label="Unit Gaussian",
    )
    spread.set(xlim=(-reach, reach), ylim=(0, 1.6 * spread.get_ylim()[1]), xlabel="Pull", ylabel="Bins")
    spread.legend(loc="upper left")
    return figure


@styled
def signal_survival(diagnostics: MixingDiagnostics, signal: str) -> Figure:
    """A signal in the signal region, and the rise of the prediction that it causes.

    Args:
        diagnostics: `result.estimate.diagnostics` of a mixing run.
        signal: The signal's name.

    Returns:
        A figure with a panel for each feature.
    """
    if signal not in diagnostics.survival:
        raise InputError(f"There is no signal {signal!r}. {suggest(signal, diagnostics.survival)}")
    survival = diagnostics.survival[signal]
    figure, grid = ratio_panels(len(survival.injected), 2 if len(survival.injected) == 4 else 3)
    for (upper, lower), (name, injected) in zip(grid, survival.injected.items(), strict=True):
        binning, survived = diagnostics.binnings[name], survival.survived[name]
        upper.stairs(survived, binning.edges, fill=True, color=ORANGE, label=f"Survives: {survival.share:.0%}")
        upper.stairs(injected, binning.edges, color=RED, linewidth=1.5, label=plain(f"Signal {signal}"))
        upper.set(xlim=binning.edges[[0, -1]], ylim=(None, 1.35 * upper.get_ylim()[1]), ylabel="Events")
        share = survived / np.where(injected > 0.02 * injected.sum(), injected, np.nan)
        lower.stairs(share, binning.edges, baseline=None, color=ORANGE, linewidth=1.5)
        lower.axhline(survival.share, color=GREY, linewidth=0.8)
        lower.set(xlim=binning.edges[[0, -1]], ylim=(-0.3, 1.45), xlabel=plain(binning.title), ylabel="Share")
    grid[0][0].legend(loc="upper left")
    return figure


def pseudo_data(diagnostics: MixingDiagnostics) -> Figure:
    """The mean non-closure of mixed pseudo-data in the fitted feature, with the basis functions that describe it.

    Args:
        diagnostics: `result.estimate.diagnostics` of a mixing run.

    Returns:
        A figure with a panel for each signal window.
    """
    if not diagnostics.basis_fits:
        raise InputError("This run has no fit to pseudo-data, which needs `replicas` and `reweight`.")
    return basis_fits(diagnostics.basis_fits, next(iter(diagnostics.binnings.values())))


@styled
def window_plane(diagnostics: MixingDiagnostics) -> Figure:
    """The plane of the signal windows' first two columns, such as the two Higgs candidates' masses.

    Args:
        diagnostics: `result.estimate.diagnostics` of a mixing run.

    Returns:
        A figure of the prediction, and of (data − prediction) / √prediction in the bins that touch no window.
    """
    if (plane := diagnostics.plane) is None:
        raise InputError("This run's signal region has only one column, so there is no plane to draw.")
    (x, y), (figure, grid) = plane.edges, panels(2)
    shown = plane.predicted >= 5
    for (left, right), (low, high) in plane.windows:
        shown &= ~np.outer((x[1:] > left) & (x[:-1] <= right), (y[1:] > low) & (y[:-1] <= high))
    pull = (plane.observed - plane.predicted) / np.sqrt(np.where(shown, plane.predicted, np.nan))
    meshes = {
        "Predicted events": grid[0].pcolormesh(x, y, np.ma.masked_less_equal(plane.predicted, 0).T, cmap="Blues"),
        "Pull of the data": grid[1].pcolormesh(x, y, pull.T, cmap="RdBu_r", vmin=-4, vmax=4),
    }
    titles = [
        plain(diagnostics.binnings[name].title if name in diagnostics.binnings else name) for name in plane.columns
    ]
    for axes, (label, mesh) in zip(grid, meshes.items(), strict=True):
        figure.colorbar(mesh, ax=axes, label=label)
        for across, up in plane.windows:
            (left, right), (low, high) = across.clip(x[0], x[-1]), up.clip(y[0], y[-1])
            axes.add_patch(Rectangle((left, low), right - left, high - low, fill=False, edgecolor=RED))
        axes.set(xlabel=titles[0], ylabel=titles[1])
    return figure


@styled
def beside_simulation(diagnostics: MixingDiagnostics, simulation: str) -> Figure:
    """The prediction in the signal region, and a simulation of the same process with the same yield.

    Args:
        diagnostics: `result.estimate.diagnostics` of a mixing run.
        simulation: The name of a sample with `role: simulation`.

    Returns:
        A figure with a panel for each feature.
    """
    if simulation not in diagnostics.simulations:
        raise InputError(f"There is no simulation {simulation!r}. {suggest(simulation, diagnostics.simulations)}")
    compared = diagnostics.simulations[simulation]
    figure, grid = ratio_panels(len(compared), 2 if len(compared) == 4 else 3)
    for (upper, lower), (name, (predicted, error, simulated, noise)) in zip(grid, compared.items(), strict=True):
        edges = diagnostics.binnings[name].edges
        centres, unit = (edges[1:] + edges[:-1]) / 2, np.where(predicted > 0, predicted, np.nan)
        upper.stairs(predicted, edges, color=BLUE, label="Prediction")
        upper.errorbar(
            centres, simulated, noise, fmt="s", color=ORANGE, markerfacecolor="white", label=plain(simulation)
        )
        upper.set(xlim=edges[[0, -1]], ylim=(0, 1.35 * upper.get_ylim()[1]), ylabel="Events")
        lower.stairs(1 + error / unit, edges, baseline=1 - error / unit, fill=True, color=BLUE, alpha=0.3)
        lower.errorbar(centres, simulated / unit, noise / unit, fmt="s", color=ORANGE, markerfacecolor="white")
        lower.set(
            xlim=edges[[0, -1]], ylim=(0.52, 1.48), xlabel=plain(diagnostics.binnings[name].title), ylabel="Ratio"
        )
    grid[0][0].legend(loc="upper left")
    return figure
