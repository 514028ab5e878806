"""The uncertainty budget, correlations and signal contamination."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coffea_abcdnn.core.binning import thinned
from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import source_label
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.plots.labels import region_text, x_axis
from coffea_abcdnn.plots.panel import legend
from coffea_abcdnn.plots.style import GREY, headed, panels, plain, row_panels, shortened, styled
from coffea_abcdnn.plots.sums import leading
from coffea_abcdnn.validation import Assessment
from coffea_abcdnn.validation.assessment import region_title
from coffea_abcdnn.validation.joint import Standardiser

__all__ = ["contaminating", "contamination", "correlations", "uncertainties"]

_MOST_NUMBERED = 7  # features whose coefficients still fit their cells
_MOST_BARS = 16
_MOST_SOURCES = 6


@styled
def uncertainties(result: Assessment, region: str | None = None) -> Figure:
    """Each bin's relative uncertainty, by source. The smallest of many sources are added in quadrature.

    Args:
        result: A run's result.
        region: The signal region, where there are several.

    Returns:
        A figure with a panel for each feature.
    """
    templates = result.templates[result.region_name(region)]
    budgets = _relative_variances(list(templates.values()))
    figure, pads = panels(len(templates))
    entries: dict[str, Artist] = {}
    for axes, (feature, template), budget in zip(pads, templates.items(), budgets, strict=True):
        total = 100 * template.errors() / np.where(template.values > 0, template.values, np.nan)
        entries["Total"] = axes.stairs(total, template.edges, baseline=None, color="black", linewidth=1.6)
        entries["Yield"] = axes.axhline(
            100 * np.hypot.reduce([0, *(rate.relative for rate in template.rates.values())]), color=GREY, linestyle="--"
        )
        for rank, (source, variances) in enumerate(budget.items()):
            entries[source] = axes.stairs(
                100 * np.sqrt(variances), template.edges, baseline=None, color=f"C{rank}", linewidth=1.3
            )
        top = (1.7 if axes is pads[0] else 1.15) * min(float(np.nanmax(total)), 100) or 1
        axes.set(ylim=(0, top), ylabel="Uncertainty [%]")
        x_axis([axes], template.edges, result.binnings[feature].title, result.binnings[feature].unrolled)
    legend(pads[0], entries, "upper left", ncols=2)
    return headed(figure, result.label)


def _relative_variances(templates: Sequence[Template]) -> list[dict[str, Floats]]:
    """For each template, those of the sources that lead over all of them, so that one legend serves."""
    budgets = [template.budget() for template in templates]
    values = np.concatenate([template.values for template in templates])
    joined = {
        shortened(source_label(source), 18): np.concatenate(
            [budget.get(source, 0 * each.values) for budget, each in zip(budgets, templates, strict=True)]
        ).clip(min=0)
        / np.where(values > 0, values, np.nan) ** 2
        for source in dict.fromkeys(source for budget in budgets for source in budget)
    }
    kept, ends = leading(joined, _MOST_SOURCES, "others"), np.cumsum([0, *(len(each.values) for each in templates)])
    return [{source: part[start:end] for source, part in kept.items()} for start, end in itertools.pairwise(ends)]


@styled
def correlations(result: Assessment) -> Figure:
    """Correlation coefficients between the features, with their tails clipped.

    Args:
        result: A run's result.

    Returns:
        A figure with the data of each held-out region, their difference from its prediction, and the prediction
        of each signal region.
    """
    features = result.features
    matrices = []
    for held in (held for held in result.held_out if held.has_shape):
        standard = Standardiser(held.sample, features)
        data, predicted = map(standard.correlations, (held.closure.observed, held.sample))
        matrices.append((f"Data: {held.closure.region}", data, 1.0))
        matrices.append(("Those data − their prediction", data - predicted, 0.2))
    for name, prediction in result.predictions.items():
        sample = thinned(prediction.shape.events())
        matrices.append((f"Prediction: {region_title(name)}", Standardiser(sample, features).correlations(sample), 1.0))
    figure, pads = panels(len(matrices), 3 if len(matrices) <= 3 else 2)
    for axes, (title, matrix, limit) in zip(pads, matrices, strict=True):
        _triangle(axes, matrix, features, limit)
        axes.set_title(plain(region_text(result, title)), loc="left")
    return headed(figure, result.label)


def _triangle(axes: Axes, matrix: Floats, names: Sequence[str], limit: float) -> None:
    size = len(names) - 1
    lower = np.where(np.tri(size, dtype=bool), matrix[1:, :-1], np.nan)
    mesh = axes.pcolormesh(lower, cmap="RdBu_r", vmin=-limit, vmax=limit)
    labels = [shortened(name, 12) for name in names]
    crowded = len(names) > _MOST_NUMBERED
    turned: dict[str, Any] = (
        {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if size * max(map(len, labels)) > 40 else {}
    )
    axes.set_xticks(np.arange(size) + 0.5, labels[:-1], fontsize=7 if crowded else 9, **turned)
    axes.set_yticks(np.arange(size) + 0.5, labels[1:], fontsize=7 if crowded else 9)
    axes.tick_params(length=0)
    axes.invert_yaxis()
    axes.spines[:].set_visible(False)
    if crowded:
        axes.figure.colorbar(mesh, axes.inset_axes((0.84, 0.5, 0.04, 0.45)))
        return
    for row, column in zip(*np.tril_indices(size), strict=True):
        value = lower[row, column]
        colour = "white" if abs(value) > 0.6 * limit else "black"
        axes.text(
            column + 0.5,
            row + 0.5,
            f"{value:z.2f}".replace("-", "−"),
            ha="center",
            va="center",
            color=colour,
            fontsize=10,
        )


@styled
def contamination(result: Assessment) -> Figure:
    """Signals as a share of the data less fixed backgrounds, in the control regions where that is largest.

    Args:
        result: A run's result. Its `shown_signals` are drawn, and the signal with the largest share.

    Returns:
        A figure with a bar for each signal and region.
    """
    regions = result.control_regions
    if not regions or not regions[0].signals:
        raise InputError("Contamination needs control regions and a sample with the role `signal`.")
    worst = sorted(regions, key=lambda each: -max(each.contamination.values()))[:_MOST_BARS]
    shown, names = [each for each in regions if any(each is one for one in worst)], contaminating(result)
    lines = 1 + len(names) // 2
    figure, (axes,) = row_panels(lines * len(shown), [(3.0, 5.2)])
    bars = {}
    for rank, name in enumerate(names):
        places = np.arange(len(shown)) + 0.8 * ((rank + 0.5) / len(names) - 0.5)
        bars[name] = axes.barh(places, [100 * region.contamination[name] for region in shown], 0.8 / len(names))
    axes.set_yticks(range(len(shown)), [shortened(region_text(result, region.label), 48) for region in shown])
    axes.set(xlabel="Signal / data where the signal peaks [%]", ylim=(len(shown) - 0.5, -0.5))
    legend(axes, bars, "lower right", bbox_to_anchor=(1, 1), ncols=len(bars), borderaxespad=0)
    return headed(figure, result.label)


def contaminating(result: Assessment) -> list[str]:
    """Choose the signals whose contamination is shown.

    Args:
        result: A run's result.

    Returns:
        Its `shown_signals`, and the signal with the largest share of any control region.
    """
    shares = [(share, name) for each in result.control_regions for name, share in each.contamination.items()]
    known = {name for _, name in shares}
    return (
        list(dict.fromkeys([*(name for name in result.shown_signals if name in known), max(shares)[1]]))
        if shares
        else []
    )
