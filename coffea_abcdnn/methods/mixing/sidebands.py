"""What the sidebands say about the uncertainty: the inflation factor α, and how far a yield can be trusted."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.optimize import brentq
from scipy.special import chdtri

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, effective_size, length
from coffea_abcdnn.core.covariance import at_fixed_total
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.mixing.diagnostics import Pulls
from coffea_abcdnn.methods.mixing.shape import MixedShape

__all__ = ["measure_pulls", "yield_scatter"]

MAX_ALPHA = 2.0
"""A larger disagreement is no matter of statistics. It is left to fail the closure test, which widens the band."""
_LEVEL = 0.05
_LEAST = 10  # predicted events in a bin, for it to be compared
_LEAST_NOISE = 0.5  # of a bin's counting variance, as in the closure tests
_CUTS = (3, 5)  # the sidebands are halved between so many times


class _Comparison:
    """Data and a prediction with their total, in the `bins` that have events enough.

    `noise` is the variance of their difference, and `mixing` that of the prediction alone.
    """

    def __init__(self, shape: MixedShape, observed: Columns, binning: Binning) -> None:
        data, predicted = binning.fill(observed), shape.template(binning)
        factor, unit = data.total / predicted.total, data.total / effective_size(observed[WEIGHT])
        predicted = predicted.scaled(factor)
        assert predicted.stat_covariance is not None
        # The data are the prediction's own recipients and donors, so much of their noise cancels.
        shared = factor * shape.shared_noise(binning, observed)
        rest = at_fixed_total(np.diag(data.variances) - shared - shared.T, predicted.values)
        self.bins = bins = np.flatnonzero(predicted.values >= _LEAST * unit)
        self.data, self.predicted, self.mixing = (
            data.values[bins],
            predicted.values[bins],
            np.diag(predicted.stat_covariance)[bins],
        )
        self.noise = np.maximum(self.mixing + np.diag(rest)[bins], _LEAST_NOISE * unit * self.predicted)

    def pulls(self, alpha: float = 1.0) -> Floats:
        return np.asarray((self.data - self.predicted) / np.sqrt(self.noise + (alpha**2 - 1) * self.mixing))

    @property
    def disagrees(self) -> bool:
        return len(self.bins) > 1 and bool(np.sum(self.pulls() ** 2) > chdtri(len(self.bins), _LEVEL))


def measure_pulls(raw: MixedShape, corrected: MixedShape, observed: Columns, binning: Binning) -> Pulls:
    """α is the factor on the prediction's statistical error that brings the pulls' RMS down to one.

    It stays 1 while that RMS is compatible with one. A few bins would otherwise inflate it half of the time.
    A pull is (d − p) / √(Var(d − p) + (α² − 1) Var(p)). The closure tests are made without α.

    Args:
        raw: The sidebands' mixed events before any correction.
        corrected: The same after it.
        observed: The data there.
        binning: The fitted feature's bins.
    """
    after, uncorrected = _Comparison(corrected, observed, binning), binning.fill(raw.table)
    before = after.data - uncorrected.values[after.bins] * observed[WEIGHT].sum() / uncorrected.total

    def excess(alpha: float) -> float:
        return float(np.mean(after.pulls(alpha) ** 2)) - 1

    alpha = 1.0
    if after.disagrees:
        alpha = MAX_ALPHA if excess(MAX_ALPHA) >= 0 else float(brentq(excess, 1, MAX_ALPHA))
    return Pulls(after.bins, before / np.sqrt(after.noise), after.pulls(), after.pulls(alpha), alpha)


def yield_scatter(shape: MixedShape, observed: Columns, names: Sequence[str], share: float) -> float:
    """The relative error that mixing makes in the yield of a region like the signal region, beyond statistics.

    Mixing moves events between regions, and the sidebands' total cannot show that, being the normalisation.
    So they are cut, along the signal region's columns, into cells of about its `share` of their events.
    The `names` are those columns, and the error is √(Σ [(d − p)² − Var(d − p)] / p / Σ p) between the `observed`
    data d and the mixed events p of the `shape`, or 0 if they agree.
    """
    cuts: list[tuple[str, Floats]] = []

    def cells(table: Columns) -> Array:
        index = np.zeros(length(table), np.int64)
        for name, medians in cuts:
            index = 2 * index + (table[name] > medians[index])
        return index

    for depth in range(int(np.clip(round(-math.log2(share)), *_CUTS))):
        name, index = names[depth % len(names)], cells(shape.table)
        groups = (shape.table[name][index == cell] for cell in range(2**depth))
        cuts.append((name, np.array([np.median(each) if len(each) else 0.0 for each in groups])))
    compared = _Comparison(shape, observed, Binning(cells, np.arange(2 ** len(cuts) + 1) - 0.5))
    if not compared.disagrees:
        return 0.0
    squares = (compared.data - compared.predicted) ** 2 - compared.noise
    return math.sqrt(max(np.sum(squares / compared.predicted) / compared.predicted.sum(), 0))
