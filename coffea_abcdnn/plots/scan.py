"""The upper limit against a parameter of the signal."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.plots.panel import legend
from coffea_abcdnn.plots.style import RED, headed, large_panel, log_axis, panels, plain, row_panels, shortened, styled

if TYPE_CHECKING:
    from coffea_abcdnn.fit import Measurement
    from coffea_abcdnn.fit.about import About

__all__ = ["cross_section_unit", "limit_scan", "scan_parameter"]

_INNER, _OUTER = "#607641", "#f5bb54"  # green and yellow that readers with colour blindness can tell apart
_MOST_PANELS = 9
_NUMBER = re.compile(r"(\d+(?:[.p]\d+)?)")  # 1p5 is a common spelling of 1.5

Parameters = Mapping[str, float | str]


@styled
def limit_scan(limits: Mapping[str, "Measurement"], against: str | None = None) -> Figure:
    """The observed and expected limits at 95% CL, with the 68% and 95% bands of the expected one.

    They are on the cross-section if every signal has one, and otherwise on μ. Signals that differ in a second
    parameter get a panel for each of its values. Signals that form no such scan are listed by name.

    Args:
        limits: What `fit.limits` returns. Signals without parameters get them from the numbers in their names.
        against: The parameter for the x axis, by default the one with the most values.

    Returns:
        The figure.
    """
    abouts = {name: each.about for name, each in limits.items()}
    parameters, against = _parameters(abouts), scan_parameter(abouts, against)
    curves = _curves(parameters, against) if against else {}
    unit, factor = cross_section_unit(abouts.values())
    per_pb = factor if all(each.xsec for each in abouts.values()) else None
    quantity = f"95% CL limit on σ [{unit}]" if per_pb else "95% CL limit on μ"
    if not curves:
        figure, (axes,) = row_panels(len(limits), [(2.0, 5.4)])
        _list(axes, limits, per_pb)
        axes.set_xlabel(quantity)
    else:
        figure, pads = large_panel(4.4) if len(curves) == 1 else panels(len(curves))
        xlabel = against if all(each.parameters for each in abouts.values()) else f"{against} in the signal's name"
        for axes, (title, points) in zip(pads, curves.items(), strict=True):
            entries = _curve(axes, list(points), [limits[name] for name in points.values()], per_pb)
            axes.set(xlabel=plain(str(xlabel)), ylabel=quantity)
            if len(curves) > 1:
                axes.set_title(shortened(title, 40), loc="left")
        legend(pads[0], entries, ncols=2)
    return headed(figure, next(iter(limits.values())).about.label)


def cross_section_unit(signals: Iterable["About"]) -> tuple[str, float]:
    """Choose between pb and fb.

    Args:
        signals: What is known of each signal.

    Returns:
        The unit, which is fb if every cross-section is below 1 pb, and how many of it make a pb.
    """
    return ("fb", 1000.0) if all((each.xsec or 0) < 1 for each in signals) else ("pb", 1.0)


def scan_parameter(signals: Mapping[str, "About"], chosen: str | None = None) -> str | None:
    """Choose the x axis of `limit_scan`.

    Args:
        signals: What is known of each signal, by its name.
        chosen: The user's choice, which must be a number that all signals have.

    Returns:
        That choice, or else the parameter with the most values. None if they share no numeric parameter.
    """
    parameters = list(_parameters(signals).values())
    numeric = [key for key in parameters[0] if all(isinstance(each.get(key), float) for each in parameters)]
    if chosen is not None and chosen not in numeric:
        raise InputError(f"The signals share no numeric parameter {chosen!r}. {suggest(chosen, numeric)}")
    return chosen or max(numeric, key=lambda key: len({each[key] for each in parameters}), default=None)


def _parameters(signals: Mapping[str, "About"]) -> Mapping[str, Parameters]:
    stated = {name: about.parameters for name, about in signals.items()}
    return stated if all(stated.values()) else {name: _from_name(name) for name in signals}


def _from_name(name: str) -> Parameters:
    """X900_Y300 gives {"X": 900, "Y": 300}, with the text around the numbers as one more parameter."""
    parts = _NUMBER.split(name)
    words, numbers = parts[::2], [float(each.replace("p", ".")) for each in parts[1::2]]
    keys = [word.strip("_- ") for word in words[:-1]]
    distinct = len(keys) > 1 and len(set(keys) - {""}) == len(keys)
    if not distinct:
        keys = ["Number"] if len(keys) == 1 else [f"Number {rank + 1}" for rank in range(len(keys))]
    return {**dict(zip(keys, numbers, strict=True)), "signal": "…".join(words)}


def _curves(parameters: Mapping[str, Parameters], against: str) -> dict[str, dict[float, str]]:
    """For each setting of the other parameters, the signal at each x. Empty if the signals form no such scans."""
    keys = dict.fromkeys(key for each in parameters.values() for key in each if key != against)
    varying = [key for key in keys if len({each.get(key) for each in parameters.values()}) > 1]
    curves: dict[str, dict[float, str]] = {}
    for name, each in parameters.items():
        title = ", ".join(f"{key} = {each[key]}".removesuffix(".0") for key in varying if key in each)
        curves.setdefault(title, {})[float(each[against])] = name
    sizes = list(map(len, curves.values()))
    if sum(sizes) < len(parameters) or min(sizes) < 2 or len(curves) > _MOST_PANELS:
        return {}
    return {title: dict(sorted(points.items())) for title, points in curves.items()}


def _table(limits: Sequence["Measurement"], per_pb: float | None) -> Any:
    """The five expected limits, the observed one and the theory, as rows. NaN is not drawn."""
    rows = np.array([[*each.expected_limits, np.nan if each.asimov else each.limit, 1] for each in limits]).T
    return np.where(np.isfinite(rows), rows, np.nan) * [
        (each.about.xsec or 0) * per_pb if per_pb else 1 for each in limits
    ]


def _curve(axes: Axes, x: Sequence[float], limits: Sequence["Measurement"], per_pb: float | None) -> dict[str, Any]:
    lowest, low, median, high, highest, observed, theory = rows = _table(limits, per_pb)
    entries: dict[str, Any] = {}
    if np.isfinite(observed).any():
        (entries["Observed"],) = axes.plot(x, observed, "o-", color="black", zorder=4)
    (entries["Expected"],) = axes.plot(x, median, "--", color="black")
    (entries["Theory" if per_pb else "μ = 1"],) = axes.plot(x, theory, color=RED)
    entries["68% expected"] = axes.fill_between(x, low, high, color=_INNER, linewidth=0, zorder=1.1)
    entries["95% expected"] = axes.fill_between(x, lowest, highest, color=_OUTER, linewidth=0)
    bottom, top = np.nanmin(rows) / 1.5, np.nanmax(rows)
    log_axis(axes, bottom, top * (top / bottom) ** 0.4)
    axes.set_xlim(x[0], x[-1])
    return entries


def _list(axes: Axes, limits: Mapping[str, "Measurement"], per_pb: float | None) -> None:
    lowest, low, median, high, highest, observed, theory = _table(list(limits.values()), per_pb)
    rows = np.arange(len(limits))
    entries: dict[str, Any] = {}
    if np.isfinite(observed).any():
        (entries["Observed"],) = axes.plot(observed, rows, "o", color="black", zorder=4)
    entries["Expected"] = axes.vlines(median, rows - 0.4, rows + 0.4, color="black")
    entries["68%"] = axes.barh(rows, high - low, 0.8, low, color=_INNER, zorder=1.1)
    entries["95%"] = axes.barh(rows, highest - lowest, 0.8, lowest, color=_OUTER)
    entries["Theory" if per_pb else "μ = 1"] = axes.vlines(theory, rows - 0.5, rows + 0.5, color=RED)
    axes.set_yticks(rows, [shortened(name, 26) for name in limits])
    log_axis(axes, np.nanmin([lowest, observed, theory]) / 2, 2 * np.nanmax([highest, observed, theory]), "x")
    legend(axes, entries, "lower right", bbox_to_anchor=(1, 1), ncols=len(entries), borderaxespad=0)
