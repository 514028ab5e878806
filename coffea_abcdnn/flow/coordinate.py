"""One feature, mapped onto the real line so that the regions differ by little more than a shift."""

from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.core.spikes import SPIKE_SHARE, spikes
from coffea_abcdnn.flow import constants

__all__ = ["Coordinate"]

_FEW_VALUES = 200  # a feature with no more distinct values is discrete
_TAIL = 1e3  # standard deviations over which a quantile map is continued as a straight line
_LOST_POLE = 1e6  # standard deviations: a logarithm whose pole is farther is linear, and only loses digits
_LARGEST_EXPONENT = 700  # float64 overflows soon after


@dataclass(frozen=True)
class Coordinate:
    """The rising map t = (Q(s) − centre) / scale, of s = ln(x − low) − ln(high − x).

    A term with an infinite pole is left out, so s is x itself, a logarithm or a logit. Q is the identity, or a quantile
    map that makes the pooled events Gaussian. A spike, which is a value that many events share, takes up an interval
    of Q: `forward` spreads its events over that interval, and `inverse` returns them to the very same value.

    Attributes:
        low: The lower pole, or −∞.
        high: The upper pole, or +∞.
        closest: The least distance from each pole. A value nearer or beyond it, as in shifted simulation, is put there.
        knots: (2, n) values of s and of Q(s), between which Q is linear. With n = 0, Q is the identity.
        spike_reach: A spike's events are spread within ± this.
        centre: Subtracted, so that the result survives float32 whatever the feature's offset.
        scale: Likewise, for its unit.
    """

    low: float
    high: float
    closest: tuple[float, float]
    knots: Floats
    spike_reach: float
    centre: float = 0.0
    scale: float = 1.0

    @classmethod
    def choose(cls, values: Floats, cells: Array, ranges: list[tuple[float, float]]) -> "Coordinate":
        """The coordinate in which the cells' shapes agree best, up to their means and widths.

        Args:
            values: The feature, for unweighted events.
            cells: Each event's cell.
            ranges: Candidates for (low, high). The first is preferred, and is also tried with a quantile map.

        Returns:
            The best candidate, or near a tie a blend of two. A feature with spikes always gets a quantile map.
        """
        if len(spikes(values)):
            return cls._between(-np.inf, np.inf, values)._with_quantile_map(values)
        analytic = [cls._between(low, high, values) for low, high in dict.fromkeys(ranges)]
        candidates = [*(each._standardised(values) for each in analytic), analytic[0]._with_quantile_map(values)]
        middle = np.full(len(values), 0.5)
        scores = np.array([_homogeneity_chi2(each.forward(values, middle), cells) for each in candidates])
        factor, offset = constants.COORDINATE_HANDICAP
        scores[1:] = factor * scores[1:] + offset
        best = int(scores[:-1].argmin())
        # A quantile map fades in, so that a few more events cannot switch it on and make the prediction jump.
        preference = np.log(scores[best] / scores[-1] + 1e-9)
        smooth, detail = (float(np.interp(preference, ends, [0, 1])) for ends in constants.QUANTILE_FADES)
        if detail == 1 or (best and detail):
            return candidates[-1]
        return candidates[best] if best or not smooth else candidates[-1]._softened(candidates[0], smooth, detail)

    def forward(self, values: Floats, noise: Floats) -> Floats:
        """t(x). An event in a spike with the interval (a, b) goes to Φ⁻¹(Φ(a) + noise · (Φ(b) − Φ(a))).

        `noise` is uniform in (0, 1).
        """
        result = self._logit(values)
        if self.knots.size:
            result = self._quantile_map(result, noise)
        return (result - self.centre) / self.scale

    def inverse(self, values: Floats) -> Floats:
        """x(t)."""
        result = values * self.scale + self.centre
        if self.knots.size:
            result = np.interp(result, self.knots[1], self.knots[0])
        exponent = result.clip(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        match np.isfinite([self.low, self.high]).tolist():
            case [True, True]:
                result = self.low + (self.high - self.low) / (1 + np.exp(-exponent))
            case [True, False]:
                result = self.low + np.exp(exponent)
            case [False, True]:
                result = self.high - np.exp(-exponent)
        return np.asarray(result, np.float64)

    def spike_intervals(self) -> Floats:
        """(spikes, 2): the ends of the interval of t that each spike is spread over."""
        given, images = self.knots
        first, last = (np.searchsorted(given, np.unique(given), side) for side in ("left", "right"))
        ends = np.column_stack([images[first], images[last - 1]])
        ends = ends[np.diff(_normal_cdf(ends))[:, 0] >= SPIKE_SHARE]
        return np.asarray((ends - self.centre) / self.scale, np.float64)

    @classmethod
    def _between(cls, low: float, high: float, values: Floats) -> "Coordinate":
        """The identity, logarithm or logit whose poles lie just outside the bounds `low` and `high`."""
        mean, width = float(values.mean()), float(values.std())
        margin = constants.POLE_MARGIN * width
        low = low - margin if mean - low < _LOST_POLE * width else -np.inf
        high = high + margin if high - mean < _LOST_POLE * width else np.inf
        closest = min(1e-6 * abs(low), margin), min(1e-6 * abs(high), margin)
        return cls(low, high, closest, np.empty((2, 0)), constants.SPIKE_REACH)

    def _softened(self, plain: "Coordinate", smooth: float, detail: float) -> "Coordinate":
        """Between the `plain` coordinate, a cubic through this quantile map (`smooth` = 1) and the map (`detail` = 1).

        The cubic follows a feature's skewness and tails. It cannot take in a narrow signal, which the responses to
        perturbations would then miss.
        """
        given, images = self.knots[:, 1:-1]
        cubic, line = np.polyval(np.polyfit(images, given, 3), images), plain.centre + plain.scale * images
        base = smooth * cubic + (1 - smooth) * line if (np.diff(cubic) > 0).all() else line
        return self._through(detail * given + (1 - detail) * base, images, np.empty(0))

    def _standardised(self, values: Floats) -> "Coordinate":
        """With the centre and scale that give `values` zero mean and unit variance."""
        images = self._logit(values)
        return replace(self, centre=float(images.mean()), scale=float(images.std()) or 1.0)

    def _logit(self, values: Floats) -> Floats:
        """s(x)."""
        terms = [
            sign * np.log(np.maximum(sign * (values - pole), max(closest, np.finfo(np.float64).tiny)))
            for sign, pole, closest in zip((1, -1), (self.low, self.high), self.closest, strict=True)
            if np.isfinite(pole)
        ]
        return np.asarray(np.sum(terms, axis=0), np.float64) if terms else values

    def _quantile_map(self, values: Floats, noise: Floats) -> Floats:
        """Q(s). Knots that share one value of s are a spike."""
        given, images = self.knots
        result = np.asarray(np.interp(values, given, images), np.float64)
        if not np.diff(given).all():
            first, last = np.searchsorted(given, values, "left"), np.searchsorted(given, values, "right") - 1
            spiked, fractions = last > first, _normal_cdf(images.clip(-self.spike_reach, self.spike_reach))
            start, stop = fractions[first[spiked]], fractions[last[spiked]]
            result[spiked] = _normal_quantile(start + noise[spiked] * (stop - start))
        return result

    def _with_quantile_map(self, values: Floats) -> "Coordinate":
        """With Q(s) = Φ⁻¹(F(s)), where F is the empirical distribution function of `values`."""
        ordered, count = np.sort(self._logit(values)), len(values)
        starts, stops = _tied_ranks(ordered)
        # Regular knots are evenly spaced in Q, out to where 20 events are left.
        reach = float(_normal_quantile(np.array(1 - min(0.1, 20 / count))))
        ranks = (_normal_cdf(np.linspace(-reach, reach, constants.QUANTILE_KNOTS)) * count).astype(int)
        # Further ones are evenly spaced in s. They resolve a valley between two peaks, which events then skip.
        low, high = np.quantile(ordered, [0.02, 0.98])
        between = np.searchsorted(ordered, np.linspace(low, high, constants.QUANTILE_KNOTS))
        sparse = between[np.r_[np.diff(between) < count * constants.VALLEY_SHARE, False]]
        ranks = np.r_[ranks, sparse, (sparse - 1).clip(min=0)]
        ranks = np.setdiff1d(ranks.clip(max=count - 1), np.r_[starts - 1, starts, stops - 1, stops])
        # An interval starts where the last one stops, so that nothing lands in the void between two values.
        fractions = np.r_[ranks + 0.5, starts + 1e-6, stops].clip(0.25, count - 0.25) / count
        order = np.argsort(fractions, kind="stable")
        given, images = ordered[np.r_[ranks, starts, stops - 1]][order], _normal_quantile(fractions[order])
        return self._through(given, images, spikes(ordered))

    def _through(self, given: Array, images: Array, spiked: Array) -> "Coordinate":
        """With these knots. Each tail goes on with the slope of its last half σ, unless it ends in a spike."""
        inner = np.interp([images[0] + 0.5, images[-1] - 0.5], images, given)
        slopes = 2 * (given[[0, -1]] - inner) * ~np.isin(given[[0, -1]], spiked)
        outer = given[[0, -1]] + _TAIL * slopes
        knots = [np.r_[outer[0], given, outer[1]], np.r_[images[0] - _TAIL, images, images[-1] + _TAIL]]
        return replace(self, knots=np.array(knots))


def _tied_ranks(ordered: Floats) -> tuple[Array, Array]:
    """Where in `ordered` each value that gets an interval of its own starts and stops.

    Those are all values of a discrete feature, and otherwise the spikes and the values beside them.
    """
    distinct = np.unique(ordered)
    if len(distinct) > _FEW_VALUES:
        distinct = distinct[np.convolve(np.isin(distinct, spikes(ordered)), [1, 1, 1])[1:-1] > 0]
    return np.searchsorted(ordered, distinct, "left"), np.searchsorted(ordered, distinct, "right")


def _homogeneity_chi2(values: Floats, cells: Array, bins: int = 40) -> float:
    """Pearson's χ² of the table of cells × bins, after each cell's values are standardised."""
    counts = np.bincount(cells).clip(min=1)
    centred = values - (np.bincount(cells, values) / counts)[cells]
    standard = centred / np.sqrt(np.bincount(cells, centred**2) / counts).clip(min=1e-30)[cells]
    edges = np.quantile(standard, _normal_cdf(np.linspace(-2.4, 2.4, bins - 1)))
    table = np.bincount(cells * bins + np.searchsorted(edges, standard), minlength=bins * len(counts)).reshape(-1, bins)
    expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / len(values)
    return float((np.square(table - expected) / expected.clip(min=1)).sum())


def _normal_cdf(value: Array) -> Floats:
    """Φ."""
    import torch  # Here, so that a stored result can invert coordinates without it.

    return np.asarray(torch.special.ndtr(torch.as_tensor(value, dtype=torch.float64)).numpy())


def _normal_quantile(fraction: Array) -> Floats:
    """Φ⁻¹."""
    import torch

    return np.asarray(torch.special.ndtri(torch.as_tensor(fraction, dtype=torch.float64)).numpy())
