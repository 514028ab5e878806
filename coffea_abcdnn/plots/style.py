"""The look and the layout that all figures share."""

import functools
import math
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Literal, NamedTuple, ParamSpec, TypeVar

import matplotlib as mpl
import mplhep
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.rcsetup import cycler
from matplotlib.text import Annotation
from matplotlib.ticker import Formatter, LogLocator, NullFormatter, NullLocator

from coffea_abcdnn.validation.assessment import Label

__all__ = [
    "BLUE",
    "GREY",
    "ORANGE",
    "PURPLE",
    "RED",
    "headed",
    "large_panel",
    "log_axis",
    "panels",
    "plain",
    "ratio_panels",
    "row_panels",
    "shortened",
    "styled",
]

# Petroff's sequence (arXiv:2107.02270), which readers with colour blindness can tell apart.
BLUE, ORANGE, RED, PURPLE, GREY = "#5790fc", "#f89c20", "#e42536", "#964a8b", "#9c9ca1"

_STYLE = {
    **mplhep.style.ROOT,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, RED, PURPLE, GREY, "#7a21dd"]),
    "font.family": ["TeX Gyre Heros", "DejaVu Sans"],
    "font.size": 11,
    "axes.labelsize": 12,
    "axes.titlesize": 11,
    "axes.titley": 1.0,  # a fixed place spares matplotlib a layout pass per panel
    "axes.linewidth": 1.0,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.limits": (-4, 6),
    "hatch.linewidth": 0.6,
    "legend.fontsize": 9.5,
    "lines.markersize": 3.5,
    "xaxis.labellocation": "right",
    "yaxis.labellocation": "top",
    "savefig.bbox": "standard",
    "savefig.transparent": False,
    "figure.facecolor": "white",
    "svg.hashsalt": "coffea_abcdnn",
    **{f"{axis}tick.labelsize": 10 for axis in "xy"},
    **{f"{axis}tick.major.size": 5 for axis in "xy"},
    **{f"{axis}tick.major.pad": 4 for axis in "xy"},
    **{f"{axis}tick.minor.visible": False for axis in "xy"},  # they would be most of the drawing time
}
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class _Size(NamedTuple):
    """A panel's width with its margins, and three of those, in inches."""

    width: float
    left: float
    bottom: float
    top: float


_SMALL, _LARGE, _RIGHT = _Size(4.2, 0.85, 0.66, 0.32), _Size(6.6, 1.05, 0.8, 0.08), 0.25

P = ParamSpec("P")
T = TypeVar("T")


def styled(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function in the package's mplhep style, leaving the user's own as it was.

    Args:
        function: One that draws or saves a figure.

    Returns:
        The wrapped function.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with mpl.rc_context(_STYLE):
            return function(*args, **kwargs)

    return wrapped


def plain(text: str) -> str:
    """Make a user's text safe as a label.

    Args:
        text: Any text.

    Returns:
        What matplotlib typesets if it is valid $mathtext$, and otherwise shows as typed.
    """
    if "$" in text:
        try:
            MathTextParser("path").parse(text)
        except (ValueError, RecursionError):
            return text.replace("$", r"\$")
    return text


def shortened(name: str, most: int) -> str:
    """Fit a name into a label.

    Args:
        name: A user's name for something.
        most: The characters that there is room for.

    Returns:
        The name as by `plain`, without its middle if it is too long.
    """
    return plain(name if len(name) <= most else f"{name[: most // 2]}…{name[1 - most // 2 :]}")


class _OffsetFormatter(Formatter):
    """Ticks that differ only in their late digits, as near 1.7e9, are given from an offset that is written in full."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        offset, power = self._origin()
        return self.fix_minus(f"{round(x - offset, 5 - power):z.7g}")

    def get_offset(self) -> str:
        offset, _ = self._origin()
        return self.fix_minus(f"{offset:+.15g}") if offset else ""

    def _origin(self) -> tuple[float, int]:
        """The offset, and the power of ten that spans the axis."""
        low, high = self.axis.get_view_interval() if self.axis else (0.0, 1.0)
        middle, power = (low + high) / 2, math.ceil(math.log10(abs(high - low)))
        return round(middle, -power) if abs(middle) > 1000 * abs(high - low) else 0.0, power


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a figure that pyplot never saw only if it draws itself."""
        styled(self.savefig)(image := BytesIO(), format="png")
        return image.getvalue()


def panels(count: int = 1, columns: int | None = None) -> tuple[Figure, list[Axes]]:
    """A figure of small panels.

    Args:
        count: How many.
        columns: How many in a row. By default three, or two if there are four.

    Returns:
        The figure and its axes, row by row.
    """
    figure, stacks = _grid(count, columns, (2.6,), _SMALL)
    return figure, [axes for (axes,) in stacks]


def ratio_panels(count: int = 1, columns: int | None = None) -> tuple[Figure, list[list[Axes]]]:
    """A figure of small panels, each with a lower pad.

    Args:
        count: How many.
        columns: How many in a row, as for `panels`.

    Returns:
        The figure, and each panel's upper and lower axes.
    """
    return _grid(count, columns, (2.1, 0.9), _SMALL)


def large_panel(*pads: float) -> tuple[Figure, list[Axes]]:
    """A figure of one panel, lettered for half a page of a note.

    Args:
        pads: The height of each of its pads in inches, from the top.

    Returns:
        The figure and the pads' axes.
    """
    figure, (stack,) = _grid(1, 1, pads, _LARGE)
    for axes in stack:
        axes.tick_params(labelsize=13)
        axes.tick_params(which="major", length=8)
        axes.tick_params(which="minor", length=4)
        axes.minorticks_on()
        for axis in (axes.xaxis, axes.yaxis):
            axis.label.set_fontsize(15)
    return figure, stack


def row_panels(rows: int, columns: Sequence[tuple[float, float]]) -> tuple[Figure, list[Axes]]:
    """A figure of lists side by side, with a line for each name and room for a legend above.

    Args:
        rows: The lines of each list. The first is at y = 0, at the top.
        columns: For each list, the room for its names and the width of its axes, in inches.

    Returns:
        The figure and the lists' axes.
    """
    width, tall = sum(map(sum, columns)) + _RIGHT, 0.21 * max(rows, 4)
    figure = _Figure(figsize=(width, height := tall + _SMALL.bottom + _SMALL.top))
    lists, right = [], 0.0
    for names, span in columns:
        right += names + span
        lists.append(figure.add_axes(((right - span) / width, _SMALL.bottom / height, span / width, tall / height)))
        lists[-1].set(ylim=(rows - 0.5, -0.5), yticks=[])
        lists[-1].tick_params(axis="y", length=0, labelsize=9)
    return figure, lists


def log_axis(axes: Axes, bottom: float, top: float, which: Literal["x", "y"] = "y") -> None:
    """Make an axis logarithmic, with at least two labels. They are plain, since typesetting is slow.

    Args:
        axes: The panel.
        bottom: The lowest value to show.
        top: The highest.
        which: The axis.
    """
    steps = (1, 1.5, 2, 3, 5, 7) if top < 10 * bottom else (1, 2, 5) if top < 100 * bottom else (1,)

    def text(value: float, _: float | None) -> str:
        power = round(math.log10(value))
        return f"{value:g}" if -3 < power < 4 or len(steps) > 1 else f"10{str(power).translate(_RAISED)}"

    axis = axes.xaxis if which == "x" else axes.yaxis
    minor = bool(axis.get_minorticklocs().size)
    axes.set(**{f"{which}scale": "log", f"{which}lim": (bottom, top)})
    axis.set_major_locator(LogLocator(subs=steps, numticks=8))
    axis.set_major_formatter(text)
    axis.set_minor_locator(LogLocator(subs=range(2, 10), numticks=99) if minor else NullLocator())
    axis.set_minor_formatter(NullFormatter())


@styled
def headed(figure: Figure, label: Label) -> Figure:
    """Add a strip with the experiment on the left, and the luminosity and the energy on the right.

    Args:
        figure: A finished figure. It grows by the strip, unless there is nothing to say.
        label: The first word of its experiment is bold and the rest italic, as in "CMS Preliminary".

    Returns:
        The same figure.
    """
    name, _, status = (label.experiment or "").strip().partition(" ")
    conditions = [f"{label.energy:g} TeV"] if label.energy else []
    if label.luminosity:
        amount, unit = (label.luminosity / 1000, "fb") if label.luminosity >= 1000 else (label.luminosity, "pb")
        conditions = [f"{float(f'{amount:.3g}'):g} {unit}$^{{-1}}$", *(f"({each})" for each in conditions)]
    if not name and not conditions:
        return figure
    width, height = figure.get_size_inches()
    size, taller = figure.axes[0].xaxis.label.get_fontproperties().get_size_in_points(), height + 0.3
    figure.set_size_inches(width, taller)
    boxes = [axes.get_position().frozen() for axes in figure.axes]
    for axes, box in zip(figure.axes, boxes, strict=True):
        axes.set_position((box.x0, box.y0 * height / taller, box.width, box.height * height / taller))
    y = (height + 0.02) / taller
    bold = figure.text(min(box.x0 for box in boxes), y, plain(name), weight="bold", size=1.2 * size)
    if status:
        after = {"xy": (1, y), "xycoords": (bold, "figure fraction"), "xytext": (4, 0), "textcoords": "offset points"}
        figure.add_artist(Annotation(plain(status), style="italic", size=0.9 * size, **after))  # type: ignore[arg-type]
    figure.text(max(box.x1 for box in boxes), y, " ".join(conditions), ha="right", size=0.9 * size)
    return figure


def _grid(count: int, columns: int | None, pads: Sequence[float], size: _Size) -> tuple[Figure, list[list[Axes]]]:
    """Fixed margins in inches: automatic layout would draw everything twice."""
    columns = min(columns or (2 if count == 4 else 3), count)
    panel, span = size.top + sum(pads) + size.bottom, size.width - size.left - _RIGHT
    width, height = columns * size.width, math.ceil(count / columns) * panel
    figure = _Figure(figsize=(width, height))
    stacks: list[list[Axes]] = []
    for index in range(count):
        row, column = divmod(index, columns)
        left, bottom = column * size.width + size.left, height - row * panel - size.top
        stacks.append([])
        for pad in pads:
            bottom -= pad
            stacks[-1].append(axes := figure.add_axes((left / width, bottom / height, span / width, pad / height)))
            axes.yaxis.set_label_coords(-0.7 * size.left / span, 1)
            axes.xaxis.set_label_coords(1, -0.37 * size.bottom / pad)
            axes.xaxis.set_major_formatter(_OffsetFormatter())
            axes.xaxis.get_offset_text().set(x=0, ha="left")  # at the right end it would overprint the title
        for upper in stacks[-1][:-1]:
            upper.set_xticks([])
    return figure, stacks
