"""The x axis of a distribution, and the names of regions as a reader would write them."""

import math
import re
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.template import Unrolled
from coffea_abcdnn.plots.style import plain, shortened
from coffea_abcdnn.validation import Assessment

__all__ = ["region_text", "x_axis"]

_TICKS_PER_INCH = 2.0
_CHARACTER = 0.55 / 72  # inches of width per point of font size


def region_text(result: Assessment, text: str) -> str:
    """Write a bin that holds one integer as that integer. Files keep the bin's edges, as their keys.

    Args:
        result: Tells which controls are whole numbers.
        text: Any that names regions, as "8 ≤ nj < 9, nb ≥ 3".

    Returns:
        The text, as "nj = 8, nb ≥ 3".
    """
    regions = result.control_regions

    def bin_text(found: re.Match[str]) -> str:
        first, end = math.ceil(float(found[1])), math.ceil(float(found[3]))
        return f"{found[2]} = {first}" if end == first + 1 else found[0]

    for name in regions[0].integers if regions else ():
        if all(name in region.integers for region in regions):
            text = re.sub(rf"(?<!\S)(-?\d+(?:\.\d+)?) ≤ ({re.escape(name)}) < (-?\d+(?:\.\d+)?)\b", bin_text, text)
    return text


def x_axis(pads: Sequence[Axes], edges: Floats, title: str, unrolled: Unrolled | None = None) -> None:
    """Set the range, the ticks and the title of a panel's x axis.

    Args:
        pads: The panel's axes, from the top.
        edges: The bin edges.
        title: The observable's.
        unrolled: For two dimensions: lines then part the slices, and the ticks give the inner observable.
    """
    for axes in pads:
        axes.set_xlim(edges[0], edges[-1])
    pads[-1].set_xlabel(plain(title))
    if unrolled is None:
        whole = bool(np.all(np.diff(edges) >= 1))
        pads[-1].xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10], integer=whole))
        return
    size, count = len(unrolled.edges) - 1, len(unrolled.slices)
    inches = pads[0].get_position().width * pads[0].figure.get_figwidth() / count  # type: ignore[union-attr]
    # A slice's ends are left out: each would stand for two values.
    inner = np.arange(1, size)
    step = math.ceil(len(inner) / max(1, int(_TICKS_PER_INCH * inches))) or 1
    inner = inner[(len(inner) - 1) % step // 2 :: step]
    ticks = edges[(size * np.arange(count)[:, None] + inner).ravel()]
    pads[-1].set_xticks(ticks, [f"{unrolled.edges[at]:.4g}" for at in inner] * count)
    for axes in pads:
        axes.xaxis.set_minor_locator(NullLocator())
        axes.vlines(edges[size:-1:size], 0, 1, "black", ":", linewidth=0.8, transform=axes.get_xaxis_transform())
    font = 0.66 * pads[0].xaxis.label.get_fontproperties().get_size_in_points()
    upright = max(map(len, unrolled.slices)) * font * _CHARACTER > inches
    for rank, name in enumerate(unrolled.slices):
        pads[0].text(
            (rank + 0.5) / count,
            0.03,
            shortened(name, 30),
            transform=pads[0].transAxes,
            size=font,
            rotation=90 * upright,
            ha="center",
            va="bottom",
            bbox={"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1},
        )
