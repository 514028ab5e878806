"""The replicas' bias as a weight for each event, and the inflation factor α."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtri

from coffea_abcdnn.columns import WEIGHT, Columns, Floats, effective_size, length
from coffea_abcdnn.estimates.mixing.diagnostics import Bias, Pulls
from coffea_abcdnn.estimates.mixing.shape import MixedShape
from coffea_abcdnn.prediction import Binning, at_fixed_total

__all__ = ["MAX_ALPHA", "Correction", "measure_pulls"]

MAX_ALPHA = 2.0
"""A larger disagreement is no matter of statistics. It is left to fail the closure test, which widens the band."""
_LEVEL = 0.05
_LEAST_NOISE = 0.05  # of a bin's counting variance: a difference of two estimates may come out below zero
_SWEEPS = 5
_LIMITS = (0.5, 2.0)
_LEAST = 10  # events in a bin, for a pull or a correction


@dataclass(frozen=True)
class Correction:
    """A factor for each bin of each feature. An event's is their product, so it corrects any observable."""

    binnings: Mapping[str, Binning]
    factors: Mapping[str, Floats]

    @classmethod
    def fit(
        cls, table: Columns, binnings: Mapping[str, Binning], bias: Mapping[str, Bias], region: int
    ) -> "Correction":
        """Take the median bias out of every feature's histogram, by iterative proportional fitting.

        The first feature goes last, and so is corrected exactly, and sets the total.
        """
        weight = np.abs(table[WEIGHT])
        indices = {name: binnings[name].index(table).astype(np.int16) for name in reversed(list(bias))}
        wanted, factors = {}, {}
        for name, index in indices.items():
            change = bias[name].relative(bias[name].quantiles[1])[region]
            change[np.bincount(index, minlength=len(change)) < _LEAST] = 0
            wanted[name] = np.bincount(index, weight, len(change)) * (1 - change).clip(*_LIMITS)
            factors[name] = np.ones(len(change))
        for _ in range(_SWEEPS):
            for name, index in indices.items():
                now = np.bincount(index, weight, len(wanted[name]))
                step = np.divide(wanted[name], now, out=np.ones(len(now)), where=now > 0)
                factors[name], weight = factors[name] * step, weight * step[index]
        return cls(binnings, factors)

    def applied(self, shape: MixedShape) -> MixedShape:
        if not self.factors:
            return shape
        product = np.ones(length(shape.table))
        for name, factors in self.factors.items():
            product *= factors[self.binnings[name].index(shape.table)]
        return shape.corrected(product)


def measure_pulls(raw: MixedShape, corrected: MixedShape, observed: Columns, binning: Binning) -> Pulls:
    """α is the factor on the prediction's statistical error that brings the pulls' RMS down to one.

    It stays 1 while that RMS is compatible with one. A few bins would otherwise inflate it half of the time.
    """
    data = binning.fill(observed)
    before, after = (
        each.scaled(data.total / each.total) for each in (raw.template(binning), corrected.template(binning))
    )
    unit = data.total / effective_size(observed[WEIGHT])
    bins = np.flatnonzero(after.values >= _LEAST * unit)
    assert after.spread is not None
    # The data are the prediction's own recipients and donors, so much of their noise cancels.
    shared = corrected.shared_noise(binning, observed)
    shared = (shared + shared.T) * data.total / corrected.table[WEIGHT].sum()
    mixing, counting = np.diag(after.spread), unit * after.values
    both = mixing + np.diag(at_fixed_total(np.diag(data.variances) - shared, after.values))
    mixing, both = mixing[bins], np.maximum(both, _LEAST_NOISE * counting)[bins]
    if len(bins) < 2:
        return Pulls(bins[:0], np.zeros(0), np.zeros(0), np.zeros(0), 1.0)

    def pulls(predicted: Floats, alpha: float = 1.0) -> Floats:
        return np.asarray((data.values - predicted)[bins] / np.sqrt(both + (alpha**2 - 1) * mixing))

    def excess(alpha: float) -> float:
        return float(np.mean(pulls(after.values, alpha) ** 2)) - 1

    alpha = 1.0
    if (excess(1) + 1) * len(bins) > chdtri(len(bins), _LEVEL):
        alpha = MAX_ALPHA if excess(MAX_ALPHA) >= 0 else float(brentq(excess, 1, MAX_ALPHA))
    return Pulls(bins, pulls(before.values), pulls(after.values), pulls(after.values, alpha), alpha)
