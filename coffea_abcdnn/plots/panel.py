"""One distribution over its ratio to a prediction."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from scipy.special import gammaincinv, ndtr

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.sums import added
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.plots.labels import x_axis
from coffea_abcdnn.plots.style import BLUE, GREY, RED, log_axis, plain, shortened
from coffea_abcdnn.plots.sums import leading

__all__ = ["Panel", "falls_steeply", "legend"]

_FILLS = ("#b9ac70", "#92dadd", "#a96b59", "#717581")
_DARK = "#1c3f94"
_HATCHED: dict[str, Any] = {"facecolor": "none", "edgecolor": "#444444", "hatch": "/////"}
_SHADED: dict[str, Any] = {"facecolor": _DARK, "alpha": 0.35}
_STEEP = 30


def falls_steeply(heights: Floats) -> bool:
    """Decide on a log scale.

    Args:
        heights: A spectrum, per unit of its observable.

    Returns:
        Whether it falls thirtyfold beyond its peak, in bins that are not empty.
    """
    tail = heights[heights.argmax() :]
    return bool(tail[0] > _STEEP * tail[tail > 0].min(initial=np.inf))


def legend(axes: Axes, entries: Mapping[str, Any], location: str = "upper right", **options: Any) -> None:
    """Draw a compact legend, lettered in proportion to the panel.

    Args:
        axes: The panel.
        entries: Each label's artist. Labels may be a user's text.
        location: As matplotlib names it.
        options: Further arguments of `Axes.legend`.
    """
    size = 0.79 * axes.xaxis.label.get_fontproperties().get_size_in_points()
    compact = {"fontsize": size, "labelspacing": 0.25, "columnspacing": 1, "handlelength": 1.6}
    axes.legend(entries.values(), map(plain, entries), loc=location, **compact | options)  # type: ignore[call-overload]


class Panel:
    """Draws a prediction on top of any fixed backgrounds, and then whatever is compared with their sum.

    Bins of unequal width are scaled to the median width, so that a wider bin does not look like a bump.

    Args:
        pads: The upper and the lower axes.
        prediction: The top of the stack.
        fixed: The backgrounds under it. The smallest of many are drawn as one.
        label: The prediction's name in the legend.
        log: Whether the scale is logarithmic. By default it is if the spectrum falls steeply.

    Attributes:
        total: The sum of the stack, with its uncertainty.
    """

    def __init__(
        self,
        pads: Sequence[Axes],
        prediction: Template,
        fixed: Mapping[str, Template],
        label: str = "Prediction",
        log: bool | None = None,
    ) -> None:
        self._upper, self._lower = pads
        self._entries: dict[str, Artist] = {}
        self.total, self._edges = added(prediction, *fixed.values()), prediction.edges
        widths = np.diff(self._edges)
        self._width = float(np.sort(widths)[(len(widths) - 1) // 2])
        self._scale = self._width / widths
        self._peaks, self._reach, self._ratio_label = np.zeros(len(widths)), [0.04], "Rel. to pred."
        self._points: tuple[Floats, Floats] | None = None
        heights = (self.total.values * self._scale)[self.total.values > 0]
        self._log = len(heights) > 0 and (falls_steeply(heights) if log is None else log)
        self._floor = max(0.3 * heights.min(), 1e-7 * heights.max()) if self._log else 0.0

        height = self.total.values
        under = leading({name: each.values for name, each in fixed.items()}, len(_FILLS), "other backgrounds")
        for (name, part), colour in zip(
            [(label, prediction.values), *under.items()], (BLUE + "58", *_FILLS), strict=False
        ):
            self._entries[name] = self._stairs(height, height - part, fill=True, color=colour, linewidth=0)
            height = height - part
        self._stairs(self.total.values, color=_DARK, linewidth=0.9)
        if prediction.rates:
            shape = added(*(replace(part, rates={}) for part in (prediction, *fixed.values())))
            self._band("Shape uncertainty", shape.errors(), _SHADED)
        self._band("Total uncertainty" if prediction.rates else "Uncertainty", self.total.errors(), _HATCHED)
        self._lower.axhline(1, color=GREY, linewidth=0.8)

    def line(self, values: Floats, label: str, colour: str, style: str = "-", *, ratio: bool = False) -> None:
        """Draw a histogram's outline. Anything but data is drawn so, never as points.

        Args:
            values: Its contents.
            label: Its name in the legend.
            colour: As matplotlib names it.
            style: The dashes, as matplotlib names them.
            ratio: Whether the lower pad shows it too.
        """
        look: dict[str, Any] = {"color": colour, "linestyle": style, "linewidth": 1.4}
        self._entries[label] = self._stairs(values, **look)
        if ratio:
            self._lower.stairs(self._ratio(values), self._edges, baseline=None, **look)
            self._reach.append(float(np.quantile(np.nan_to_num(np.abs(self._ratio(values) - 1)), 0.7)))

    def signal(self, values: Floats, name: str, colour: str, style: str) -> None:
        """Draw a signal's outline, times a power of ten if it would not show otherwise.

        Args:
            values: Its contents, with a positive largest bin.
            name: Its name in the legend.
            colour: As matplotlib names it.
            style: The dashes, as matplotlib names them.
        """
        peak, highest = (float(np.max(each * self._scale)) for each in (values, self.total.values))
        lowest = min(10 * self._floor, 0.1 * highest) if self._log else 0.1 * highest
        if lowest <= peak <= highest or highest <= 0:
            self.line(values, name, colour, style)
            return
        power = math.ceil(math.log10(lowest / peak)) if peak < lowest else math.floor(math.log10(highest / peak))
        self.line(values * 10.0**power, f"{name} × {10.0**power:g}", colour, style)

    def points(self, data: Template, label: str, over: str = "pred.") -> None:
        """Draw data. Counts get Garwood's 68% Poisson intervals, and weighted events ±√Σw².

        Args:
            data: Their histogram.
            label: Their name in the legend.
            over: What the lower pad calls the stack.
        """
        values, centres = data.values, (self._edges[:-1] + self._edges[1:]) / 2
        low, high = values - data.errors(), values + data.errors()
        if np.array_equal(values, data.variances):
            low, high = np.nan_to_num(gammaincinv(values, ndtr(-1))), gammaincinv(values + 1, ndtr(1))
        # A bin with neither data nor background lies outside the selection. It may still be blind, so it gets no point.
        centres = np.where((values != 0) | (self.total.values > 0), centres, np.nan)
        self._points = centres, self._ratio(values)
        for axes, factor in ((self._lower, self._ratio(np.ones_like(values))), (self._upper, self._scale)):
            # One broken line for all the bars draws several times faster than errorbar.
            bars = np.c_[low * factor, high * factor, np.full(len(values), np.nan)].ravel()
            axes.plot(centres.repeat(3), bars, color="black", linewidth=1)
            size = 0.3 * axes.xaxis.label.get_fontproperties().get_size_in_points()
            (marker,) = axes.plot(centres, values * factor, "o", color="black", markersize=size)
        self._entries, self._ratio_label = {label: marker, **self._entries}, f"Data / {over}"
        self._peaks = np.maximum(self._peaks, high * self._scale)
        if self._log:
            self._floor = np.min(0.5 * (values * self._scale)[values > 0], initial=self._floor)
        self._reach.append(float(np.quantile(np.nan_to_num(np.abs(self._ratio(values) - 1)), 0.9)))

    def finish(self, binning: Binning, title: str = "", *, with_legend: bool = False, inside: bool = False) -> None:
        """Set the ranges and the labels.

        Args:
            binning: Gives the axis title. A unit in brackets at its end, as "[GeV]", goes onto the y axis too.
            title: Names the region.
            with_legend: Whether to draw the legend, over the lower half of the distribution.
            inside: Whether the title stands inside the frame, which leaves the top to `style.headed`.
        """
        # The heights as drawn, from the bottom of the frame.
        heights = np.log(np.maximum(self._peaks / self._floor, 1)) if self._log else self._peaks
        top = (1.2 if inside else 1.12) * (heights.max() or 1.0)
        if with_legend:
            middle = self._edges[[0, -1]].mean()
            halves = heights[self._edges[:-1] < middle].max(), heights[self._edges[1:] > middle].max()
            corner = (0.01 if halves[0] < halves[1] else 0.99, 0.92 if inside else 1.0)
            place = "upper left" if corner[0] < 0.5 else "upper right"
            cover = {"frameon": bool(binning.unrolled), "edgecolor": "none", "framealpha": 1}  # hides the slices' lines
            legend(self._upper, self._entries, place, bbox_to_anchor=corner, **cover)
            share = corner[1] - 0.07 - (0.06 if inside else 0.085) * len(self._entries)
            top = max(top, min(halves) / max(0.35, share))
        if inside:
            box = {"facecolor": "white", "linewidth": 0, "pad": 1}
            self._upper.text(
                0.04, 0.96, shortened(title, 62), transform=self._upper.transAxes, va="top", size=12, bbox=box
            )
        else:
            self._upper.set_title(shortened(title, 50), loc="left")
        if self._log:
            log_axis(self._upper, self._floor, self._floor * math.exp(top))
        else:
            self._upper.set_ylim(0, top)
            self._upper.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], prune="lower"))
        x_axis((self._upper, self._lower), self._edges, binning.title, binning.unrolled)
        self._upper.set_ylabel("Events / bin" if binning.unrolled else plain(_per_width(self._width, binning.title)))
        reach = min(1.0, 1.7 * max(self._reach))
        self._lower.set_ylim(1 - reach, 1 + reach)
        self._mark_beyond(reach)
        self._lower.set_ylabel(self._ratio_label, size=13 if inside else 10)
        self._lower.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], prune="upper"))

    def _mark_beyond(self, reach: float) -> None:
        """An arrowhead stands for a point that is off the lower pad, since those are the ones that matter."""
        if self._points is not None:
            centres, ratios = self._points
            for side, marker in ((1, "^"), (-1, "v")):
                if (beyond := centres[side * (ratios - 1) > reach]).size:
                    self._lower.plot(beyond, 0 * beyond + 1 + 0.92 * side * reach, marker, color=RED, markersize=5)

    def _band(self, name: str, errors: Floats, look: Mapping[str, Any]) -> None:
        if errors.any():
            values, relative = self.total.values, np.nan_to_num(self._ratio(errors))
            self._entries[name] = self._stairs(values + errors, values - errors, fill=True, linewidth=0, **look)
            self._lower.stairs(1 + relative, self._edges, baseline=1 - relative, fill=True, linewidth=0, **look)
            self._reach.append(float(np.quantile(relative, 0.85)))

    def _stairs(self, values: Floats, baseline: Floats | None = None, **look: Any) -> Artist:
        self._peaks = np.maximum(self._peaks, values * self._scale)
        lower = None if baseline is None else baseline * self._scale
        return self._upper.stairs(values * self._scale, self._edges, baseline=lower, **look)

    def _ratio(self, values: Floats) -> Floats:
        return values / np.where(self.total.values > 0, self.total.values, np.nan)


def _per_width(width: float, xlabel: str) -> str:
    unit = re.search(r"\[([^][]+)\]\s*$", xlabel)
    per = " ".join([f"{float(f'{width:.3g}'):g}"] * (width != 1) + ([unit[1]] if unit else []))
    return f"Events / {per}" if per else "Events"
