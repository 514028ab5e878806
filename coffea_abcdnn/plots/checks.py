"""The uncertainty budget, correlations and signal contamination."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from coffea_abcdnn.core.binning import thinned
from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import source_label
from coffea_abcdnn.plots.panel import legend
from coffea_abcdnn.plots.style import GREY, panels, plain, styled
from coffea_abcdnn.validation import Assessment
from coffea_abcdnn.validation.assessment import region_title
from coffea_abcdnn.validation.joint import Standardiser

__all__ = ["contamination", "correlations", "uncertainties"]

_MOST_NUMBERED = 7  # features whose coefficients still fit their cells
_MOST_BARS = 24


@styled
def uncertainties(result: Assessment, region: str | None = None) -> Figure:
    """Each bin's relative uncertainty, by source."""
    templates = result.templates[result.region_name(region)]
    sources = list(dict.fromkeys(source for template in templates.values() for source in template.budget()))
    figure, pads = panels(len(templates))
    entries: dict[str, Artist] = {}
    for axes, (feature, template) in zip(pads, templates.items(), strict=True):
        percent = 100 / np.where(template.values > 0, template.values, np.nan)
        total = template.errors() * percent
        entries["Total"] = axes.stairs(total, template.edges, baseline=None, color="black", linewidth=1.6)
        entries["Yield"] = axes.axhline(
            100 * np.hypot.reduce([0, *(rate.relative for rate in template.rates.values())]), color=GREY, linestyle="--"
        )
        for source, variances in template.budget().items():
            errors, colour = np.sqrt(variances) * percent, f"C{sources.index(source)}"
            entries[source_label(source)] = axes.stairs(
                errors, template.edges, baseline=None, color=colour, linewidth=1.3
            )
        top = (1.7 if axes is pads[0] else 1.15) * min(float(np.nanmax(total)), 100) or 1
        axes.set(xlim=template.edges[[0, -1]], ylim=(0, top), ylabel="Uncertainty [%]")
        axes.set_xlabel(plain(result.binnings[feature].title))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
    legend(pads[0], entries, "upper left", 2)
    return figure


@styled
def correlations(result: Assessment) -> Figure:
    """Between features: as predicted in each signal region, and against the data in each held-out region."""
    features = list(result.binnings)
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
        axes.set_title(plain(title), loc="left")
    return figure


def _triangle(axes: Axes, matrix: Floats, names: Sequence[str], limit: float) -> None:
    size = len(names) - 1
    lower = np.where(np.tri(size, dtype=bool), matrix[1:, :-1], np.nan)
    mesh = axes.pcolormesh(lower, cmap="RdBu_r", vmin=-limit, vmax=limit)
    labels = [plain(name if len(name) <= 12 else f"{name[:6]}…{name[-5:]}") for name in names]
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
    """Each signal's yield as a share of the data less fixed backgrounds, in the control regions where it is largest."""
    regions = result.control_regions
    if not regions or not regions[0].signals:
        raise InputError("Contamination needs control regions and a sample with the role `signal`.")
    worst = {each.cell for each in sorted(regions, key=lambda r: -max(r.contamination.values()))[:_MOST_BARS]}
    shown = [region for region in regions if region.cell in worst]
    names = list(regions[0].signals)
    figure, (axes,) = panels()
    height = 1.6 + len(shown) * (0.14 + 0.12 * min(len(names), 4))
    figure.set_size_inches(8.4, height)
    axes.set_position((0.42, 0.65 / height, 0.55, 1 - 0.85 / height))
    bars = {}
    for rank, name in enumerate(names):
        places = np.arange(len(shown)) + 0.8 * ((rank + 0.5) / len(names) - 0.5)
        bars[name] = axes.barh(places, [100 * region.contamination[name] for region in shown], 0.8 / len(names))
    axes.set_yticks(range(len(shown)), [plain(region.label) for region in shown])
    axes.set(xlabel="Signal / data [%]", ylim=(len(shown) - 0.5, -0.5), xlim=(0, 1.35 * axes.get_xlim()[1]))
    axes.tick_params(axis="y", length=0)
    legend(axes, bars)
    return figure
