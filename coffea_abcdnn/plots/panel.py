"""One distribution over its ratio to a prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.nuisance import Nuisance, Shift
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.plots.style import BLUE, GREY, plain

__all__ = ["Panel", "legend", "shape_alone"]

_FILLS = ("#b9ac70", "#92dadd", "#a96b59", "#717581")
_DARK = "#1c3f94"


def _added(first: Template, *others: Template) -> Template:
    """The sum, with nuisance parameters of the same name moving together."""
    parts = [each.reduced() for each in (first, *others)]
    shifts: dict[Nuisance, Floats] = {}
    for part in parts:
        shifts |= {name: shifts.get(name, 0.0) + shift for name, shift in part.shifts().items()}
    values, variances = np.sum([(part.values, part.variances) for part in parts], axis=0)
    return Template(first.edges, values, variances, {name: Shift.symmetric(shift) for name, shift in shifts.items()})


def shape_alone(*parts: Template) -> Template:
    """Their sum, without the uncertainty of their yields."""
    return _added(*(replace(part, rates={}) for part in parts))


def legend(axes: Axes, entries: Mapping[str, Any], location: str = "upper right", columns: int = 1) -> None:
    axes.legend(
        entries.values(),
        map(plain, entries),
        loc=location,
        ncols=columns,
        labelspacing=0.25,
        columnspacing=1,
        handlelength=1.4,
    )  # type: ignore[call-overload]


class Panel:
    """Draws a prediction on top of any fixed backgrounds, and then whatever is compared with their sum."""

    def __init__(
        self, pads: Sequence[Axes], prediction: Template, fixed: Mapping[str, Template], label: str = "Prediction"
    ) -> None:
        self.upper, self.lower = pads
        self.entries: dict[str, Artist | tuple[Artist, ...]] = {}
        self.total, self._edges = _added(prediction, *fixed.values()), prediction.edges
        widths = np.diff(self._edges)
        self._width = float(np.sort(widths)[(len(widths) - 1) // 2])
        self._scale = self._width / widths  # so that a wider bin does not look like a bump
        self._peaks = np.zeros(len(widths))
        self._reach = [0.04]
        height, errors = self.total.values, self.total.errors()
        fills = zip((label, *fixed), (prediction, *fixed.values()), (BLUE + "58", *_FILLS * len(fixed)), strict=False)
        for name, part, colour in fills:
            self.entries[name] = self._stairs(
                height, baseline=(height - part.values) * self._scale, fill=True, color=colour, linewidth=0
            )
            height = height - part.values
        self._stairs(self.total.values, baseline=None, color=_DARK, linewidth=0.9)
        bands = {"Uncertainty": (errors, 0.16 if prediction.rates else 0.3)} if errors.any() else {}
        if prediction.rates:
            bands["Shape uncertainty"] = (shape_alone(prediction, *fixed.values()).errors(), 0.3)
        for name, (width, alpha) in bands.items():
            style: dict[str, Any] = {"fill": True, "color": _DARK, "alpha": alpha, "linewidth": 0}
            baseline = (self.total.values - width) * self._scale
            self.entries[name] = self._stairs(self.total.values + width, baseline=baseline, **style)
            relative = np.nan_to_num(self._ratio(width))
            self.lower.stairs(1 + relative, self._edges, baseline=1 - relative, **style)
            self._reach.append(float(np.quantile(relative, 0.85)))
        self.lower.axhline(1, color=GREY, linewidth=0.8)

    def line(self, template: Template, label: str, colour: str, style: str = "-") -> None:
        self.entries[label] = self._stairs(template.values, baseline=None, color=colour, linestyle=style, linewidth=1.3)

    def points(self, template: Template, label: str, colour: str = "black", *, hollow: bool = False) -> None:
        centres = self._edges[:-1] + np.diff(self._edges) * (0.68 if hollow else 0.5)
        values, errors = template.values, template.errors()
        ratio = self._ratio(values)
        pads = ((self.lower, ratio, self._ratio(errors)), (self.upper, values * self._scale, errors * self._scale))
        for axes, y, error in pads:
            # One broken line for all the bars draws several times faster than errorbar.
            bars = np.c_[y - error, y + error, np.full(len(y), np.nan)].ravel()
            axes.plot(centres.repeat(3), bars, color=colour, linewidth=1)
            (self.entries[label],) = axes.plot(
                centres, y, "s" if hollow else "o", color=colour, mfc="white" if hollow else colour
            )
        self._peaks = np.maximum(self._peaks, np.minimum(values * self._scale, 1.5 * self._peaks.max()))
        self._reach.append(float(np.quantile(np.nan_to_num(np.abs(ratio - 1)), 0.9)))

    def finish(self, xlabel: str, title: str = "", *, with_legend: bool = False) -> None:
        peak, reach = self._peaks.max() or 1.0, min(1.0, 1.7 * max(self._reach))
        top = 1.12 * peak
        if with_legend:
            halves = [part.max(initial=0) for part in np.array_split(self._peaks, 2)]
            legend(self.upper, self.entries, "upper left" if halves[0] < halves[1] else "upper right")
            top = max(top, min(halves) / max(0.35, 0.93 - 0.085 * len(self.entries)))
        limits = (self._edges[0], self._edges[-1])
        self.upper.set(xlim=limits, ylim=(0, top), ylabel=f"Events / {self._width:.3g}")
        self.upper.set_title(plain(title), loc="left")
        self.upper.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], prune="lower"))
        self.lower.set(xlim=limits, ylim=(1 - reach, 1 + reach), xlabel=plain(xlabel), ylabel="Ratio")
        self.lower.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], prune="upper"))
        self.lower.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], integer=bool(self._width == 1)))

    def _stairs(self, values: Floats, **style: Any) -> Artist:
        self._peaks = np.maximum(self._peaks, values * self._scale)
        return self.upper.stairs(values * self._scale, self._edges, **style)

    def _ratio(self, values: Floats) -> Floats:
        return values / np.where(self.total.values > 0, self.total.values, np.nan)
