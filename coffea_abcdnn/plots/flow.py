"""What an ABCDnn training did."""

from collections.abc import Iterator

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.methods.abcdnn.diagnostics import FlowDiagnostics
from coffea_abcdnn.plots.labels import region_text
from coffea_abcdnn.plots.method import CaptionedFigure, method_figures
from coffea_abcdnn.plots.panel import legend
from coffea_abcdnn.plots.style import BLUE, GREY, RED, headed, panels, plain, styled
from coffea_abcdnn.validation import Assessment

__all__ = ["learned_maps", "training"]

_MOST_MAPS = 10


@method_figures.register
def _figures(diagnostics: FlowDiagnostics, result: Assessment) -> Iterator[CaptionedFigure]:
    yield "training", "The training loss of each member of the ensemble.", training(result)
    if diagnostics.maps:
        caption = (
            "The median shift that the learned map gives each feature, by region. For a signal region, the band "
            "holds 68% of the events, whose shifts also depend on their other features and their own region."
        )
        yield "maps", caption, learned_maps(result)


def _diagnostics(result: Assessment) -> FlowDiagnostics:
    if not isinstance(result.estimate.diagnostics, FlowDiagnostics):
        raise InputError("Only a result of the method abcdnn has a training and learned maps.")
    return result.estimate.diagnostics


@styled
def training(result: Assessment) -> Figure:
    """The loss against the step, for each member of the ensemble.

    Args:
        result: A result of the method abcdnn.

    Returns:
        A figure of one panel.
    """
    diagnostics = _diagnostics(result)
    figure, (axes,) = panels()
    members = axes.plot(diagnostics.steps, diagnostics.losses, color=BLUE, linewidth=0.9, alpha=0.7)
    if len(members) > 1:
        (mean,) = axes.plot(diagnostics.steps, diagnostics.losses.mean(axis=1), color="black", linewidth=1.4)
        legend(axes, {f"{len(members)} members": members[0], "Mean": mean})
    if 0 < 20 * diagnostics.losses.min() < diagnostics.losses.max():
        axes.set_yscale("log")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set(xlabel="Step", ylabel="Loss")
    return figure


@styled
def learned_maps(result: Assessment) -> Figure:
    """For each feature and region, the median shift of a source value, with its central 68% in signal regions.

    Args:
        result: A result of the method abcdnn, with a model that moves events.

    Returns:
        A figure with a panel for each feature.
    """
    maps = _diagnostics(result).maps
    if not maps:
        raise InputError("This model only reweights, so it has no maps.")
    controls = {region.label for region in result.control_regions}
    labels = list(next(iter(maps.values())))
    targets = [label for label in labels if label not in controls][:_MOST_MAPS]
    others = [label for label in labels if label in controls][len(targets) - _MOST_MAPS or len(labels) :]
    colours = dict(zip(others, mpl.colormaps["viridis"](np.linspace(0.05, 0.85, len(others))), strict=True))
    figure, pads = panels(len(maps) + 1)
    entries = {}
    for axes, (feature, curves) in zip(pads, maps.items(), strict=False):
        axes.axhline(0, color=GREY, linewidth=0.8)
        for label in (*others, *targets):
            source, *images = curves[label]
            low, median, high = images - source
            target = label in targets
            colour, dashes = (
                (RED, ("-", "--", ":", "-.")[targets.index(label) % 4]) if target else (colours[label], "-")
            )
            if target:
                axes.fill_between(source, low, high, color=colour, alpha=0.12, linewidth=0)
            (entries[region_text(result, label)],) = axes.plot(
                source, median, color=colour, linestyle=dashes, linewidth=2 if target else 1.2
            )
        title = result.binnings[feature].title if feature in result.binnings else feature
        axes.set(xlabel=plain(f"{title} in the source"), ylabel="Shift", xmargin=0)
    pads[-1].set_axis_off()
    legend(pads[-1], entries, "center left")
    return headed(figure, result.label)
