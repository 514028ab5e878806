"""Distributions in the signal, held-out and control regions."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.plots.labels import region_text
from coffea_abcdnn.plots.panel import Panel, falls_steeply
from coffea_abcdnn.plots.style import ORANGE, PURPLE, RED, headed, large_panel, ratio_panels, styled
from coffea_abcdnn.validation import Assessment
from coffea_abcdnn.validation.assessment import region_title
from coffea_abcdnn.validation.control import ControlRegion, covering
from coffea_abcdnn.validation.verdict import p_text

__all__ = ["closure", "fit_observable", "region_grid", "signal_region"]

_MOST_CONTROLS = 11  # panels of a grid; hists.coffea has every region
_SIGNAL_LINES = [(colour, style) for style in ("-", "-.", ":") for colour in (RED, PURPLE, "#1b7837")]
_SOURCE = "#555555"


@styled
def fit_observable(
    result: Assessment, region: str | None = None, *, signals: Sequence[str] | None = None, log: bool | None = None
) -> Figure:
    """The prediction of the fitted observable, large, with the signals and, once unblinded, the data.

    Args:
        result: A run's result.
        region: The signal region, where there are several.
        signals: The signals to draw, by default `result.shown_signals`.
        log: Whether the scale is logarithmic. By default it is if the spectrum falls steeply.

    Returns:
        A figure of one panel.
    """
    name, binning = result.region_name(region), result.binnings[result.observable]
    figure, pads = large_panel(3.7, 1.25)
    panel = _signal_panel(pads, result, name, binning, result.templates[name][result.observable], log)
    _draw_signals(panel, result, name, binning, signals)
    panel.finish(binning, _title(result, name), with_legend=True, inside=True)
    return headed(figure, result.label)


@styled
def signal_region(
    result: Assessment, region: str | None = None, *, signals: Sequence[str] | None = None, log: bool | None = None
) -> Figure:
    """Each feature's prediction, beside extended ABCD, the signals and, once unblinded, the data.

    Args:
        result: A run's result.
        region: The signal region, where there are several.
        signals: The signals to draw, by default `result.shown_signals`.
        log: Whether the scales are logarithmic. By default those of steeply falling spectra are.

    Returns:
        A figure with a panel for each feature.
    """
    name = result.region_name(region)
    figure, stacks = ratio_panels(len(result.binnings))
    for index, (pads, (feature, binning)) in enumerate(zip(stacks, result.binnings.items(), strict=True)):
        panel = _signal_panel(pads, result, name, binning, result.templates[name][feature], log)
        if reference := result.signal_regions[name].reference.get(feature):
            fixed = panel.total.values - result.templates[name][feature].values
            panel.line(reference.values + fixed, "Extended ABCD", ORANGE, "--", ratio=True)
        _draw_signals(panel, result, name, binning, signals)
        panel.finish(binning, _title(result, name) if index == 0 else "", with_legend=index == 0)
    return headed(figure, result.label)


@styled
def closure(result: Assessment, region: str | None = None, *, log: bool | None = None) -> Figure:
    """Each feature's shape in a held-out region, against its prediction.

    Args:
        result: A run's result.
        region: The held-out region, by default the first.
        log: Whether the scales are logarithmic. By default those of steeply falling spectra are.

    Returns:
        A figure with a panel for each feature.
    """
    usable = {held.closure.region: held for held in result.held_out if held.has_shape}
    region = region or next(iter(usable), "")
    if region not in usable:
        raise InputError(f"There is no held-out region {region!r} with events to show. {suggest(region, usable)}")
    held = usable[region]
    p_values = {c.features[0]: c.p_value for c in result.validation.checks if (c.region, c.kind) == (region, "shape")}
    figure, stacks = ratio_panels(len(result.binnings))
    for index, (pads, (feature, binning)) in enumerate(zip(stacks, result.binnings.items(), strict=True)):
        comparison = held.compare(covering(binning, held.closure.observed))
        panel = Panel(pads, comparison.predicted, {}, log=log)
        panel.points(comparison.observed, "Data")
        title = region_text(result, region) + (f":  p-value {p_text(p_values[feature])}" if feature in p_values else "")
        panel.finish(binning, title, with_legend=index == 0)
    return headed(figure, result.label)


@styled
def region_grid(result: Assessment, feature: str, *, log: bool | None = None) -> Figure:
    """One feature in the signal regions and the control regions nearest to them: source, model, data and ratio.

    Args:
        result: A run's result.
        feature: The feature's name.
        log: Whether the scales are logarithmic. By default all are if the spectrum of the data falls steeply.

    Returns:
        A figure with a panel for each region.
    """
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
    if log is None:
        log = falls_steeply(
            sum(each.histograms[feature]["data"].values for each in controls.values()) / np.diff(common.edges)
        )
    for cell, pads in zip(cells, stacks, strict=True):
        if cell in controls:
            panel, title = _control_panel(pads, controls[cell], feature, log), controls[cell].label
        else:
            name, same = signals[cell], np.array_equal(common.edges, binning.edges)
            predicted = result.templates[name][feature] if same else result.predictions[name].template(common)
            panel, title = _signal_panel(pads, result, name, common, predicted, log), _title(result, name)
            if "source" in drawn and drawn["source"].total:
                panel.line(drawn["source"].values * predicted.total / drawn["source"].total, "Source", _SOURCE, "--")
        panel.finish(binning, region_text(result, title), with_legend=cell == cells[0] or cell in signals)
    return headed(figure, result.label)


def _nearest(controls: Sequence[ControlRegion], regions: Regions) -> list[ControlRegion]:
    blind = np.array([regions.position(cell) for cell in itertools.chain(*regions.signal.values())])
    return sorted(controls, key=lambda each: np.abs(blind - regions.position(each.cell)).sum(axis=1).min())[
        :_MOST_CONTROLS
    ]


def _title(result: Assessment, name: str) -> str:
    regions = result.regions
    unnamed = name == "signal" and regions is not None and len(regions.signal[name]) == 1
    where = regions.label(regions.signal[name][0]) if regions and unnamed else region_title(name)
    parts = [result.record.get("category"), region_text(result, where), *result.record.get("selections", ())]
    return f"{', '.join(filter(None, parts))} ({'blind' if result.blind else 'unblinded'})"


def _signal_panel(
    pads: Sequence[Axes], result: Assessment, name: str, binning: Binning, predicted: Template, log: bool | None
) -> Panel:
    samples = result.signal_regions[name]
    panel = Panel(pads, predicted, samples.background_templates(binning), log=log)
    if samples.observed is not None:
        panel.points(binning.fill(samples.observed), "Data")
    return panel


def _draw_signals(panel: Panel, result: Assessment, name: str, binning: Binning, chosen: Sequence[str] | None) -> None:
    known = {signal for each in result.signal_regions.values() for signal in each.signals}
    if unknown := [signal for signal in chosen or () if signal not in known]:
        raise InputError(f"There is no signal {unknown[0]!r}. {suggest(unknown[0], known)}")
    samples, shown = result.signal_regions[name], result.shown_signals if chosen is None else chosen
    only_shown = replace(samples, signals={key: each for key, each in samples.signals.items() if key in shown})
    templates = only_shown.signal_templates(binning)
    for signal, (colour, style) in zip(shown, itertools.cycle(_SIGNAL_LINES)):
        if signal in templates and templates[signal].values.max() > 0:
            panel.signal(templates[signal].values, signal, colour, style)


def _control_panel(pads: Sequence[Axes], region: ControlRegion, feature: str, log: bool) -> Panel:
    """A method that fits no model is shown by what it works from: the data less the fixed backgrounds."""
    histograms = region.histograms[feature]
    data = histograms["data"]
    fixed = {"Fixed backgrounds": histograms["background"]} if "background" in histograms else {}
    if "fitted" in histograms:
        panel = Panel(pads, histograms["fitted"], fixed, "Model", log)
    else:
        rest = data.values - sum(each.values for each in fixed.values())
        panel = Panel(pads, Template(data.edges, rest, np.zeros_like(rest)), fixed, "Input to the method", log)
    if "source" in histograms:
        panel.line(histograms["source"].values, "Source", _SOURCE, "--")
    panel.points(data, "Data", "model" if "fitted" in histograms else "input")
    return panel
