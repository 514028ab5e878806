"""The look and the layout that all figures share."""

import functools
import math
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import ParamSpec, TypeVar

import matplotlib as mpl
import mplhep
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.rcsetup import cycler

__all__ = ["BLUE", "GREY", "ORANGE", "PURPLE", "RED", "panels", "plain", "ratio_panels", "styled"]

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
_WIDTH, _LEFT, _RIGHT, _BOTTOM, _TOP = 4.2, 0.85, 0.2, 0.66, 0.32  # inches, of a panel and its margins

P = ParamSpec("P")
T = TypeVar("T")


def styled(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function in the package's mplhep style, leaving the user's own as it was."""

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        with mpl.rc_context(_STYLE):
            return function(*args, **kwargs)

    return wrapped


def plain(text: str) -> str:
    """A user's text as a label. It is typeset if it is valid $mathtext$, and otherwise shown as typed."""
    if "$" in text:
        try:
            MathTextParser("path").parse(text)
        except (ValueError, RecursionError):
            return text.replace("$", r"\$")
    return text


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a figure that pyplot never saw only if it draws itself."""
        styled(self.savefig)(image := BytesIO(), format="png")
        return image.getvalue()


def panels(count: int = 1, columns: int | None = None) -> tuple[Figure, list[Axes]]:
    """A figure with `count` panels, by default in rows of three, or four as a square."""
    figure, stacks = _grid(count, columns, (2.6,))
    return figure, [axes for (axes,) in stacks]


def ratio_panels(count: int = 1, columns: int | None = None) -> tuple[Figure, list[list[Axes]]]:
    """As `panels`, each with a lower pad."""
    figure, stacks = _grid(count, columns, (2.1, 0.9))
    for upper, _ in stacks:
        upper.set_xticks([])
    return figure, stacks


def _grid(count: int, columns: int | None, pads: Sequence[float]) -> tuple[Figure, list[list[Axes]]]:
    """Fixed margins in inches: automatic layout would draw everything twice."""
    columns = min(columns or (2 if count == 4 else 3), count)
    panel = _TOP + sum(pads) + _BOTTOM
    width, height = columns * _WIDTH, math.ceil(count / columns) * panel
    figure = _Figure(figsize=(width, height))
    stacks: list[list[Axes]] = []
    for index in range(count):
        row, column = divmod(index, columns)
        left, bottom = column * _WIDTH + _LEFT, height - row * panel - _TOP
        stacks.append([])
        for pad in pads:
            bottom -= pad
            box = (left / width, bottom / height, (_WIDTH - _LEFT - _RIGHT) / width, pad / height)
            stacks[-1].append(axes := figure.add_axes(box))
            axes.yaxis.set_label_coords(-0.19, 1)
            axes.xaxis.set_major_formatter("{x:.7g}")  # a power of ten at the axis' end would overprint its label
    return figure, stacks
