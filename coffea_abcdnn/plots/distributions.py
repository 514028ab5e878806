"""Distributions in the signal, held-out and control regions."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.plots.panel import Panel, shape_alone
from coffea_abcdnn.plots.style import GREY, ORANGE, PURPLE, RED, ratio_panels, styled
from coffea_abcdnn.validation import Assessment
from coffea_abcdnn.validation.assessment import region_title
from coffea_abcdnn.validation.control import ControlRegion, covering
from coffea_abcdnn.validation.verdict import p_text

__all__ = ["closure", "region_grid", "signal_region"]

_MOST_CONTROLS = 11  # panels of a grid; hists.coffea has every region
_MOST_SIGNALS = 3
_SOURCE = "#555555"


@styled
def signal_region(result: Assessment, region: str | None = None) -> Figure:
    """Each feature's prediction, beside extended ABCD, the signals and, once unblinded, the data."""
    name = result.region_name(region)
    figure, stacks = ratio_panels(len(result.binnings))
    for index, (pads, (feature, binning)) in enumerate(zip(stacks, result.binnings.items(), strict=True)):
        panel = _signal_panel(pads, result, name, binning, result.templates[name][feature])
        samples = result.signal_regions[name]
        if feature in samples.reference:
            reference = shape_alone(samples.reference[feature], *samples.background_templates(binning).values())
            panel.points(reference, "Extended ABCD", ORANGE, hollow=True)
        signals = [(key, each) for key, each in samples.signal_templates(binning).items() if each.total > 0]
        for (key, signal), colour in zip(signals[:_MOST_SIGNALS], (RED, PURPLE, GREY), strict=False):
            factor = 10.0 ** math.floor(math.log10(0.7 * panel.total.total / signal.total))
            panel.line(signal.scaled(factor), key if factor == 1 else f"{key} × {factor:g}", colour)
        panel.finish(binning.title, _title(result, name) if index == 0 else "", with_legend=index == 0)
    return figure


@styled
def closure(result: Assessment, region: str | None = None) -> Figure:
    """Each feature's shape in a held-out region, by default the first, against its prediction."""
    usable = {held.closure.region: held for held in result.held_out if held.has_shape}
    region = region or next(iter(usable), "")
    if region not in usable:
        raise InputError(f"There is no held-out region {region!r} with events to show. {suggest(region, usable)}")
    held = usable[region]
    p_values = {c.features[0]: c.p_value for c in result.validation.checks if (c.region, c.kind) == (region, "shape")}
    figure, stacks = ratio_panels(len(result.binnings))
    for index, (pads, (feature, binning)) in enumerate(zip(stacks, result.binnings.items(), strict=True)):
        comparison = held.compare(covering(binning, held.closure.observed))
        panel = Panel(pads, comparison.predicted, {})
        panel.points(comparison.observed, "Held-out data")
        panel.finish(binning.title, f"{region}:  p-value {p_text(p_values[feature])}", with_legend=index == 0)
    return figure


@styled
def region_grid(result: Assessment, feature: str) -> Figure:
    """One feature in the signal regions and the control regions nearest to them: source, model, data and ratio."""
    binning, regions = result.binning(feature), result.regions
    if regions is None:
        raise InputError("This result has no grid of regions.")
    controls = {each.cell: each for each in _nearest(result.control_regions, regions)}
    signals = {cells[0]: name for name, cells in regions.signal.items()}
    cells = sorted([*controls, *signals], key=lambda cell: regions.position(cell)[::-1])
    columns = regions.shape[0] if 2 <= regions.shape[0] <= 4 and len(cells) == regions.size else 3
    figure, stacks = ratio_panels(len(cells), columns)
    drawn = result.control_regions[0].histograms[feature]
    common = Binning(binning.observable, drawn["data"].edges)
    for cell, pads in zip(cells, stacks, strict=True):
        if cell in controls:
            panel, title = _control_panel(pads, controls[cell], feature), controls[cell].label
        else:
            name, same = signals[cell], np.array_equal(common.edges, binning.edges)
            predicted = result.templates[name][feature] if same else result.predictions[name].template(common)
            panel, title = _signal_panel(pads, result, name, common, predicted), _title(result, name)
            if "source" in drawn and drawn["source"].total:
                panel.line(drawn["source"].scaled(predicted.total / drawn["source"].total), "Source", _SOURCE, "--")
        panel.finish(binning.title, title, with_legend=cell == cells[0] or cell in signals)
    return figure


def _nearest(controls: Sequence[ControlRegion], regions: Regions) -> list[ControlRegion]:
    blind = np.array([regions.position(cell) for cell in itertools.chain(*regions.signal.values())])
    return sorted(controls, key=lambda each: np.abs(blind - regions.position(each.cell)).sum(axis=1).min())[
        :_MOST_CONTROLS
    ]


def _title(result: Assessment, name: str) -> str:
    regions = result.regions
    unnamed = name == "signal" and regions is not None and len(regions.signal[name]) == 1
    where = regions.label(regions.signal[name][0]) if regions and unnamed else region_title(name)
    return f"{where} ({'blind' if result.blind else 'unblinded'})"


def _signal_panel(pads: Sequence[Axes], result: Assessment, name: str, binning: Binning, predicted: Template) -> Panel:
    samples = result.signal_regions[name]
    panel = Panel(pads, predicted, samples.background_templates(binning))
    if samples.observed is not None:
        panel.points(binning.fill(samples.observed), "Data")
    return panel


def _control_panel(pads: Sequence[Axes], region: ControlRegion, feature: str) -> Panel:
    """A method that fits no model is shown by what it works from: the data less the fixed backgrounds."""
    histograms = region.histograms[feature]
    data = histograms["data"]
    fixed = {"Fixed backgrounds": histograms["background"]} if "background" in histograms else {}
    if "fitted" in histograms:
        panel = Panel(pads, histograms["fitted"], fixed, "Model")
    else:
        rest = data.values - sum(each.values for each in fixed.values())
        panel = Panel(pads, Template(data.edges, rest, np.zeros_like(rest)), fixed, "Input to the method")
    if "source" in histograms:
        panel.line(histograms["source"], "Source", _SOURCE, "--")
    panel.points(data, "Data")
    return panel
