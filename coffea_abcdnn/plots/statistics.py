"""The figures of a fit. Each takes the `Review` that `fit.review` returns."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.plots.panel import Panel, legend
from coffea_abcdnn.plots.style import BLUE, GREY, RED, headed, large_panel, ratio_panels, row_panels, shortened, styled

if TYPE_CHECKING:
    from coffea_abcdnn.fit.diagnostics import Pull, Review

__all__ = ["impacts", "post_fit", "pulls"]

_NAME = 36  # characters
_ABOVE: dict[str, Any] = {"bbox_to_anchor": (1, 1), "ncols": 2, "borderaxespad": 0}


@styled
def post_fit(review: "Review", channel: str | None = None, *, log: bool | None = None) -> Figure:
    """The background after the background-only fit, beside the background before it and the fit with signal.

    Args:
        review: The fit. Asimov data are not drawn.
        channel: One channel to draw large. By default all are drawn.
        log: Whether the scales are logarithmic. By default those of steeply falling spectra are.

    Returns:
        A figure with a panel for each channel.
    """
    if channel is not None and channel not in review.channels:
        raise InputError(f"There is no channel {channel!r}. {suggest(channel, review.channels)}")
    names = list(review.channels) if channel is None else [channel]
    if alone := len(names) == 1:
        figure, pads = large_panel(3.7, 1.25)
        stacks = [pads]
    else:
        figure, stacks = ratio_panels(len(names))
    with_signal = "Fit with signal" if review.injected is None else f"With signal, μ = {review.injected:.3g}"
    shown: list[str] = []
    for name, pads in zip(names, stacks, strict=True):
        fitted = review.channels[name]
        edges = (binning := fitted.axis.binning).edges
        top, *others = sorted(fitted.backgrounds, key=lambda sample: -fitted.backgrounds[sample].sum())
        under = {key: Template(edges, fitted.backgrounds[key], 0 * fitted.errors) for key in others}
        panel = Panel(pads, Template(edges, fitted.backgrounds[top], fitted.errors**2), under, top, log)
        if fitted.data is not None:
            panel.line(fitted.prefit, "Before the fit", "#555555", "--", ratio=True)
        panel.line(fitted.with_signal, with_signal, RED, ratio=True)
        if fitted.data is not None:
            panel.points(Template(edges, fitted.data, fitted.data), "Data", "bkg.")
        title = f"{name}, post-fit" + " (Asimov)" * (fitted.data is None)
        panel.finish(binning, title, with_legend=[top, *others] != shown, inside=alone)
        shown = [top, *others]  # A colour goes by rank, so a legend holds only while the order does.
    label = review.measurement.about.label  # its luminosity is that of all eras together
    return headed(figure, label if len(names) == len(review.channels) else replace(label, luminosity=None))


@styled
def pulls(review: "Review") -> Figure:
    """(θ̂ − θ₀) / σ₀ with its error, for each nuisance parameter but the bins' own statistical factors.

    Args:
        review: The fit.

    Returns:
        A figure with the background-only fit and, on observed data, the fit with signal.
    """
    if not review.pulls:
        raise InputError("This fit has no named nuisance parameters.")
    columns = np.array_split(list(review.pulls), min(2, math.ceil(len(review.pulls) / 20)))
    figure, lists = row_panels(len(columns[0]), [(2.6, 2.6)] * len(columns))
    fits = {"Asimov, background only": (review.pulls, "black", 0.0)}
    if not review.measurement.asimov:
        fits = {"Background only": (review.pulls, "black", -0.17), "With signal": (review.pulls_with_signal, RED, 0.17)}
    for axes, names in zip(lists, columns, strict=True):
        entries = {
            label: _draw_pulls(axes, [pulled[name] for name in names], colour, offset)
            for label, (pulled, colour, offset) in fits.items()
        }
        _pull_axis(axes, list(names))
    legend(lists[-1], entries, "lower right", **_ABOVE)
    return headed(figure, review.measurement.about.label)


@styled
def impacts(review: "Review") -> Figure:
    """The nuisance parameters that move the signal strength most, with their pulls.

    Args:
        review: The fit.

    Returns:
        A figure with a line for each parameter.
    """
    if not review.impacts:
        raise InputError("This fit has no nuisance parameters.")
    figure, (left, right) = row_panels(len(review.impacts), [(2.6, 2.6), (0.15, 2.8)])
    ranked, rows = list(review.impacts.values()), range(len(review.impacts))
    _draw_pulls(left, [each.pull for each in ranked], "black", 0.0)
    _pull_axis(left, list(review.impacts))
    measured, injected = review.measurement.strength_text, review.injected
    left.set_title(f"μ = {measured}" if injected is None else f"Asimov, μ = {injected:.3g}", loc="left")
    bars = {
        "+1σ": right.barh(rows, [each.up for each in ranked], 0.75, color=RED, alpha=0.75),
        "−1σ": right.barh(rows, [each.down for each in ranked], 0.75, color=BLUE, alpha=0.75),
    }
    reach = 1.1 * max(max(abs(each.down), abs(each.up)) for each in ranked) or 1.0
    right.axvline(0, color="black", linewidth=0.8)
    right.set(xlim=(-reach, reach), xlabel="Δμ")
    right.xaxis.set_major_locator(MaxNLocator(4, symmetric=True))
    right.xaxis.set_major_formatter("{x:.4g}")
    legend(right, bars, "lower right", **_ABOVE)
    return headed(figure, review.measurement.about.label)


def _draw_pulls(axes: Axes, pulled: Sequence["Pull"], colour: str, offset: float) -> Artist:
    values, errors = np.array([(each.value, each.error) for each in pulled]).T
    rows = np.arange(len(values)) + offset
    axes.hlines(rows, values - errors, values + errors, color=colour, linewidth=1.2)
    return axes.plot(values, rows, "o", color=colour)[0]


def _pull_axis(axes: Axes, names: Sequence[str]) -> None:
    reach = max(2.3, 1.05 * float(np.abs(axes.dataLim.intervalx).max()))
    axes.axvspan(-1, 1, color=GREY, alpha=0.25, linewidth=0, zorder=0)
    axes.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    axes.set(xlim=(-reach, reach), xlabel="Pull [σ before the fit]")
    for row, name in enumerate(names):  # text draws several times faster than ticks
        axes.text(
            -0.02, row, shortened(name, _NAME), transform=axes.get_yaxis_transform(), ha="right", va="center", size=9
        )
