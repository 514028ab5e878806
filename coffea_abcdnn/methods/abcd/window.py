"""A blind window of a lone continuous control, from the density on its sides.

ln(density) is a parabola plus a Gaussian process, on any of the `scales`. Sidebands with steps or peaks of their own
show that the window may have some too, and widen its error.
"""

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.methods.abcd.kriging import MATERN, LogCounts, Model, Posterior, krige
from coffea_abcdnn.methods.abcd.parts import Parts
from coffea_abcdnn.methods.abcd.scales import Scale, chain
from coffea_abcdnn.methods.abcd.stencil import Stencil

__all__ = ["through_window"]

_NODES = 16  # inside the window
_LENGTH = 3.0  # of the process' correlations, in units of the RMS of the sidebands' positions
_FARTHEST = 8.0  # in the same units
_DEGREE = 2
_VARIANCE = 100.0  # of the process at the size 1: the parabola takes up nearly all of so slow a function


def through_window(parts: Parts, stencil: Stencil, cell: int, smoothest: Scale) -> Posterior | None:
    """The yield of `cell`, or None if it is too far from its sidebands, or has no end on the `smoothest` scale."""
    [axis] = stencil.axes
    *known, own = stencil.bins[axis]
    place, bins, edges = parts.slab((axis,), cell), parts.bins[axis], parts.bounds[axis]
    seen, inside = np.isin(bins, known), np.flatnonzero(bins == own)
    lows, highs, window = edges[:-1][seen], edges[1:][seen], edges[[inside[0], inside[-1] + 1]]
    sums, squares, parents = (place.gather(each)[seen] for each in (parts.sums, parts.squares, None))
    counts = LogCounts.of(sums, squares, parts.units[parents], sums)
    placed = [(scale(lows), scale(highs), scale(window)) for scale in chain(lows[0], highs[-1])]
    models = [_model(*each, counts.values) for each in placed if _within_reach(*each)]
    if not models or not np.isfinite(smoothest(window)).all():
        return None
    [found] = krige(counts, models, [np.ones(_NODES, bool)])
    return found._replace(gradient=place.spread(found.gradient, seen))


def _within_reach(lows: Floats, highs: Floats, window: Floats) -> bool:
    """Whether a scale resolves the parts, and leaves the window near them."""
    centres = (lows + highs) / 2
    return bool((highs > lows).all() and (abs(window - centres.mean()) < _FARTHEST * centres.std()).all())


def _model(lows: Floats, highs: Floats, window: Floats, logs: Floats) -> Model:
    widths, centres, step = highs - lows, (lows + highs) / 2, np.ptp(window) / _NODES
    # A wide part of a steep spectrum holds more than its centre's density says: sinh(h) / h times as much.
    half = (abs(np.gradient(logs - np.log(widths), centres)) * widths / 2).clip(1e-6, 3)
    offset = np.log(np.r_[widths * np.sinh(half) / half, np.full(_NODES, step)])
    at = (np.r_[centres, window[0] + step * (np.arange(_NODES) + 0.5)] - centres.mean()) / centres.std()
    distances = abs(at[:, None] - at)
    kernels = [(_VARIANCE * correlation(distances / _LENGTH), 1.0) for correlation in MATERN]
    return Model(offset, np.vander(at, _DEGREE + 1), kernels)
