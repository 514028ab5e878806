"""One feature, mapped onto the real line so that the regions differ by little more than a shift."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from coffea_abcdnn.core.columns import Array, Floats

__all__ = ["Coordinate", "spikes"]

_SPIKE = 0.005  # the share of events that one value must hold to be more than rounding
_KNOTS, _FEW_VALUES = 61, 200
_FAR = 1e3


def _normal_quantile(fraction: Array) -> Floats:
    return np.asarray(torch.special.ndtri(torch.as_tensor(fraction, dtype=torch.float64)).numpy())


def _normal_fraction(value: Array) -> Floats:
    return np.asarray(torch.special.ndtr(torch.as_tensor(value, dtype=torch.float64)).numpy())


def spikes(values: Array) -> Array:
    """Values that many events share: integers, or a default such as −1, even a rare one if it stands apart."""
    unique, counts = np.unique(values, return_counts=True)
    found = counts >= max(10, _SPIKE * len(values))
    if len(unique) > 22:
        for end, (own, neighbour, inner) in ((0, unique[[0, 1, 21]]), (-1, unique[[-1, -2, -22]])):
            found[end] |= counts[end] >= 3 and abs(own - neighbour) > abs(neighbour - inner)
    return unique[found]


@dataclass(frozen=True)
class Coordinate:
    """ln(x − low) − ln(high − x), less any infinite term, and then through a table of `knots` if there is one.

    The table makes the pooled events Gaussian. A spike is a flat stretch of it: `forward` spreads the
    spike's events over that stretch, and `inverse` returns them to the very same value.
    """

    low: float = -np.inf
    high: float = np.inf
    knots: Floats = field(default_factory=lambda: np.empty((2, 0)))

    @classmethod
    def choose(cls, values: Floats, cells: Array, ranges: list[tuple[float, float]]) -> "Coordinate":
        """The candidate in which the regions' shapes agree best. The first of `ranges` has the benefit of the doubt."""
        if len(spikes(values)):
            return cls()._gaussianising(values)
        margin = 1e-3 * float(values.std())
        candidates = [cls(low - margin, high + margin) for low, high in dict.fromkeys(ranges)]
        candidates.append(candidates[0]._gaussianising(values))
        middle = np.full(len(values), 0.5)
        scores = np.array([_disagreement(each.forward(values, middle), cells) for each in candidates])
        scores[1:] = 1.3 * scores[1:] + 30
        return candidates[int(scores.argmin())]

    def forward(self, values: Floats, noise: Floats) -> Floats:
        """`noise` is uniform in (0, 1), and matters only for spikes."""
        smooth = self._analytic(values)
        if not self.knots.size:
            return smooth
        given, images = self.knots
        result = np.interp(smooth, given, images)
        if np.diff(given).all():
            return np.asarray(result, np.float64)
        first, last = np.searchsorted(given, smooth, "left"), np.searchsorted(given, smooth, "right") - 1
        flat = last > first
        start, stop = (_normal_fraction(images.clip(-6, 6))[end[flat]] for end in (first, last))
        result[flat] = _normal_quantile(start + noise[flat] * (stop - start))
        return np.asarray(result, np.float64)

    def inverse(self, values: Floats) -> Floats:
        smooth = np.interp(values, self.knots[1], self.knots[0]) if self.knots.size else values
        match np.isfinite([self.low, self.high]).tolist():
            case [True, True]:
                smooth = self.low + (self.high - self.low) / (1 + np.exp(-smooth.clip(-50, 50)))
            case [True, False]:
                smooth = self.low + np.exp(smooth.clip(max=88))
            case [False, True]:
                smooth = self.high - np.exp(-smooth.clip(min=-88))
        return np.asarray(smooth, np.float64)

    def spike_ends(self) -> Floats:
        """(spikes, 2): the stretch that each spike is spread over."""
        given, images = self.knots
        first, last = (np.searchsorted(given, np.unique(given), side) for side in ("left", "right"))
        ends = np.column_stack([images[first], images[last - 1]])
        return ends[np.diff(_normal_fraction(ends))[:, 0] >= _SPIKE]

    def _analytic(self, values: Floats) -> Floats:
        # Shifted simulation may lie beyond a pole; it is held just inside.
        terms = [
            sign * np.log(np.maximum(sign * (values - pole), 1e-6 * abs(pole) + 1e-30))
            for sign, pole in ((1, self.low), (-1, self.high))
            if np.isfinite(pole)
        ]
        return np.asarray(np.sum(terms, axis=0), np.float64) if terms else values

    def _gaussianising(self, values: Floats) -> "Coordinate":
        ordered, count = np.sort(self._analytic(values)), len(values)
        reach = float(_normal_quantile(np.array(1 - min(0.1, 20 / count))))
        ranks = (_normal_fraction(np.linspace(-reach, reach, _KNOTS)) * count).astype(int)
        distinct = np.unique(ordered)
        spiked = np.isin(distinct, spikes(ordered))
        # Values beside a spike, and the rare values of a small integer, get a stretch of their own too.
        kept = np.convolve(spiked, [1, 1, 1])[1:-1] > 0 if len(distinct) > _FEW_VALUES else slice(None)
        ends = np.array([np.searchsorted(ordered, distinct[kept], side) for side in ("left", "right")]).ravel()
        ranks = np.setdiff1d(ranks.clip(max=count - 1), np.r_[ends - 1, ends])
        starts, stops = ends.reshape(2, -1)
        # A stretch starts where the last one stops, so that nothing lands in the void between two values.
        fractions = np.r_[ranks + 0.5, starts + 1e-6, stops].clip(0.25, count - 0.25) / count
        order = np.argsort(fractions, kind="stable")
        given, images = ordered[np.r_[ranks, starts, stops - 1]][order], _normal_quantile(fractions[order])
        inner = np.interp([images[0] + 0.5, images[-1] - 0.5], images, given)
        slopes = 2 * (given[[0, -1]] - inner) * ~np.isin(given[[0, -1]], spikes(ordered))
        outer = given[[0, -1]] + _FAR * slopes
        knots = [np.r_[outer[0], given, outer[1]], np.r_[images[0] - _FAR, images, images[-1] + _FAR]]
        return replace(self, knots=np.array(knots))


def _disagreement(values: Floats, cells: Array) -> float:
    """χ² of the hypothesis that the cells share one distribution, up to their means and widths."""
    counts = np.bincount(cells).clip(min=1)
    centred = values - (np.bincount(cells, values) / counts)[cells]
    standard = centred / np.sqrt(np.bincount(cells, centred**2) / counts).clip(min=1e-30)[cells]
    edges = np.quantile(standard, _normal_fraction(np.linspace(-2.4, 2.4, 39)))
    table = np.bincount(cells * 40 + np.searchsorted(edges, standard), minlength=40 * len(counts)).reshape(-1, 40)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(values)
    return float((np.square(table - expected) / expected.clip(min=1)).sum())
