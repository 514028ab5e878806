"""A held-out region's data against its prediction."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coffea_abcdnn.columns import Columns, Floats, effective_size, weights
from coffea_abcdnn.prediction import Binning, Closure, Observable, Template, at_fixed_total
from coffea_abcdnn.prediction.binning import quantile_binning, thinned
from coffea_abcdnn.validation.significance import Discrepancy, discrepancy

__all__ = ["Comparison", "HeldOut"]

LEAST_EVENTS = 25  # effective events in a bin, for Gaussian errors to hold
_TAILS = (0.005, 0.025, 0.975, 0.995)


@dataclass(frozen=True)
class Comparison:
    """Shapes alone: the prediction has the data's total. `unit` is the weight of a typical data event."""

    predicted: Template
    observed: Template
    unit: float

    @property
    def residual(self) -> Floats:
        return self.observed.values - self.predicted.values

    @cached_property
    def pooled(self) -> Floats:
        """The contents at which errors are evaluated. Either side's own would understate them where it fell low."""
        return ((self.predicted.values + self.observed.values) / 2).clip(min=self.unit)

    def test(self, modes: Floats | None = None, *, ignoring: Collection[str] = ()) -> Discrepancy:
        """A χ² test, or with `modes`, as (modes, bins), a test of the residual's projections on them."""
        predicted, pooled = self.predicted, self.pooled
        if len(pooled) == 1:
            return Discrepancy()
        stretch = pooled / predicted.values.clip(pooled / 2, pooled * 2)
        stretch = np.outer(stretch, stretch)
        shapes = {name: shift for name, shift in predicted.shapes.items() if name not in ignoring}
        ensemble = predicted.spread if predicted.members > 1 else None
        exact = replace(predicted, shapes=shapes, spread=predicted.spread if ensemble is None else None)
        counting = (self.observed.variances + self.unit * (pooled - self.observed.values)).clip(min=self.unit**2)
        known = at_fixed_total(exact.covariance(rates=False) * stretch + np.diag(counting), pooled)
        estimated = None if ensemble is None else at_fixed_total(ensemble * stretch, pooled)
        # The metric takes only the ensemble's overall level, so that its noise cannot pick the directions.
        level = 0.0 if estimated is None else np.diag(estimated) @ (1 / pooled) / (len(pooled) - 1)
        whiten = _whitening(known + level * at_fixed_total(np.diag(pooled), pooled), pooled)
        if modes is not None:
            whiten = (modes * np.sqrt(pooled)) @ whiten
        estimated = None if estimated is None else whiten @ estimated @ whiten.T
        return discrepancy(whiten @ self.residual, whiten @ known @ whiten.T, estimated, predicted.members)


def _whitening(covariance: Floats, contents: Floats) -> Floats:
    """The inverse square root, leaving out the total, which is fixed."""
    scale = np.sqrt(contents)
    strengths, directions = np.linalg.eigh(covariance / np.outer(scale, scale))
    return np.asarray((directions[:, 1:] / np.sqrt(strengths[1:])) @ directions[:, 1:].T / scale, np.float64)


class HeldOut:
    """One closure, with what all its comparisons share."""

    def __init__(self, closure: Closure) -> None:
        self.closure = closure
        self.sample: Columns = thinned(closure.prediction.shape.events())
        weight = weights(closure.observed)
        self.observed, self._squares = float(weight.sum()), float(weight @ weight)
        positive = weight[weight > 0]
        self._unit = float(positive @ positive / positive.sum()) if len(positive) else 1.0
        self.size = min(effective_size(weight), effective_size(weights(self.sample))) if self.observed > 0 else 0.0
        self._compared: dict[str, Comparison] = {}

    @property
    def has_shape(self) -> bool:
        """Whether there are events enough for two bins."""
        return self.size >= 2 * LEAST_EVENTS

    @property
    def excess(self) -> float:
        """Observed over predicted yield, less one."""
        return self.observed / self.closure.prediction.total.value - 1

    def test_yield(self, *, ignoring: Collection[str] = ()) -> Discrepancy:
        total = self.closure.prediction.total
        pooled = max((self.observed + total.value) / 2, self._unit)
        relative = math.hypot(*(rate for name, rate in total.rates.items() if name not in ignoring))
        counting = max(self._squares + self._unit * (pooled - self.observed), self._unit**2)
        variance = counting + (relative * pooled) ** 2
        return discrepancy(np.array([self.observed - total.value]), np.array([[variance]]))

    def compare(self, binning: Binning) -> Comparison:
        predicted = self.closure.prediction.shape.template(binning)
        observed = binning.fill(self.closure.observed)
        return Comparison(predicted.scaled(self.observed / predicted.total), observed, self._unit)

    def quantiles(self, observable: Observable) -> Binning:
        """Up to ten bins of equal predicted content, with the tails split off where they hold events enough."""
        count = int(np.clip(self.size / (4 * LEAST_EVENTS), 2, 10))
        fractions = np.sort(np.r_[np.arange(1, count) / count, _TAILS])
        return quantile_binning(observable, self.sample, fractions, max(LEAST_EVENTS / self.size, 0.004))

    def compare_quantiles(self, observable: Observable) -> Comparison:
        if not isinstance(observable, str):
            return self.compare(self.quantiles(observable))
        if observable not in self._compared:
            self._compared[observable] = self.compare(self.quantiles(observable))
        return self._compared[observable]
