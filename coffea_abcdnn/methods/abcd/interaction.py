"""How two or more controls depend on each other, as the control regions show when they are split finely.

    ln N(u, v) = a(u) + b(v) + s f(u, v).

Plain ABCD sets f to zero. The extended formula takes it as a polynomial in the numbers of the user's bins, and has no
count left to test that. Inside the bins of a continuous control there are many, so f is a Gaussian process here, on the
controls' normal scores. With three controls, every function of two of them is free.
"""

import functools
from collections.abc import Iterator, Sequence
from statistics import NormalDist

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.methods.abcd.kriging import MATERN, LogCounts, Model, Posterior, krige
from coffea_abcdnn.methods.abcd.parts import Parts
from coffea_abcdnn.methods.abcd.refinement import mean_normal_scores

__all__ = ["through_interaction"]

_LENGTH = 3.0  # of f's correlations, in normal scores
_COUNT_SPREAD = 0.65  # the RMS of a count's positions, where a continuous control's is 1
# Each kernel's smoothness, scale, variance beside that of u·v, and prior weight. Most weight is on a nearly normal
# distribution. Normal scores alone would miss a dependence that lies mostly in the tails.
_KERNELS = (
    (2, "normal", 0.01, 5),
    (2, "normal", 1.0, 1),
    (0, "normal", 1.0, 1),
    (3, "both tails", 1.0, 1),
    (1, "one tail", 1.0, 1),
)
_SKEW = 0.6
_FILLING_PASSES = 30
_NORMAL_POINTS = np.array([NormalDist().inv_cdf((rank + 0.5) / 50) for rank in range(50)])


def through_interaction(parts: Parts, axes: tuple[int, ...], cells: Sequence[int]) -> list[Posterior]:
    """The yields of the user's `cells`, which differ only along `axes`. Gradients are by the counts of all `parts`."""
    place = parts.slab(axes, cells[0])
    sums, squares, parents = (place.gather(each) for each in (parts.sums, parts.squares, None))
    seen, hidden = np.isin(parents, parts.coarse.control), np.isin(parents, cells)
    rows = np.r_[np.flatnonzero(seen), np.flatnonzero(hidden)]
    index = list(np.indices(sums.shape).reshape(len(axes), -1)[:, rows])
    shares = _marginals(sums.clip(min=0), seen)
    places = zip(shares, axes, np.nonzero(hidden), strict=True)
    positions = [_positions(share, parts.ranks[axis], own) for share, axis, own in places]
    model = Model(np.zeros(len(rows)), _margins(index, sums.shape), _kernels(positions, index))
    counts = LogCounts.of(sums[seen], squares[seen], parts.units[parents[seen]], _smooth(sums, parents)[seen])
    found = krige(counts, [model], [parents[hidden] == cell for cell in cells])
    return [each._replace(gradient=place.spread(each.gradient, seen)) for each in found]


def _projections(table: Floats) -> list[Floats]:
    return [np.moveaxis(table, axis, 0).reshape(size, -1).sum(axis=1) for axis, size in enumerate(table.shape)]


def _independent(table: Floats) -> Floats:
    """The table with the same projections and no correlation."""
    total = max(table.sum(), 1e-300)
    return np.asarray(total * functools.reduce(np.multiply.outer, [each / total for each in _projections(table)]))


def _marginals(sums: Floats, seen: Array) -> list[Floats]:
    """Each control's distribution, with the blind cells filled as for independent controls."""
    table = sums * seen
    for _ in range(_FILLING_PASSES):
        table = np.where(seen, sums, _independent(table))
    return [(each / each.sum()).clip(min=1e-6) for each in _projections(table)]


def _smooth(sums: Floats, parents: Array) -> Floats:
    """The counts if the controls were independent inside each of the user's cells."""
    return np.asarray(sum(_independent(sums.clip(min=0) * (parents == cell)) for cell in np.unique(parents)))


def _positions(shares: Floats, ranks: Floats | None, hidden: Array) -> dict[str, Floats]:
    """One control's parts on each scale. The one tail is that of the `hidden` parts. A count keeps its even steps."""

    def standard(values: Floats) -> Floats:
        centred = values - np.average(values, weights=shares)
        return np.asarray(centred / np.sqrt(np.average(centred**2, weights=shares)))

    if ranks is not None:
        return {scale: _COUNT_SPREAD * standard(ranks) for _, scale, *_ in _KERNELS}
    scores = mean_normal_scores(shares)
    skew = np.copysign(_SKEW, scores[hidden].mean())
    return {"normal": scores, "both tails": standard(np.sinh(scores)), "one tail": standard(np.exp(skew * scores))}


def _margins(index: Sequence[Array], shape: tuple[int, ...]) -> Floats:
    """The indicators of every combination of all controls but one."""
    blocks = []
    for axis in range(len(shape)):
        others = np.ravel_multi_index([*index[:axis], *index[axis + 1 :]], shape[:axis] + shape[axis + 1 :])
        blocks.append(others[:, None] == np.unique(others))
    return np.hstack(blocks).astype(np.float64)


def _kernels(positions: Sequence[dict[str, Floats]], index: Sequence[Array]) -> Iterator[tuple[Floats, float]]:
    """Each is a normal distribution's term u·v, plus a function that bends it."""
    for smoothness, scale, curvature, weight in _KERNELS:
        correlation, line, curved = MATERN[smoothness], np.ones(len(index[0])), np.ones((len(index[0]),) * 2)
        variance = 1 - correlation(abs(_NORMAL_POINTS[:, None] - _NORMAL_POINTS) / _LENGTH).mean()
        for scales, rows in zip(positions, index, strict=True):
            at = scales[scale]
            line *= at[rows]
            curved *= (correlation(abs(at[:, None] - at) / _LENGTH) / variance)[np.ix_(rows, rows)]
        yield np.outer(line, line) + curvature * curved, weight
