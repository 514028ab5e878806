"""Carry what a held-out region shows into the signal region's uncertainty, for any observable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import PchipInterpolator

from coffea_abcdnn.core.columns import Columns, Floats
from coffea_abcdnn.core.nuisance import NONCLOSURE, YIELD_NONCLOSURE, Rate, Shift
from coffea_abcdnn.core.prediction import Prediction, Shape, Yield
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.validation.comparison import HeldOut

__all__ = ["widened"]

# A band of exactly the residual's size would cover the same fault only half of the time, and
# the signal region lies further from the data than a held-out one.
_MARGIN = 1.5


def widened(prediction: Prediction, held_out: Sequence[HeldOut]) -> Prediction:
    """With the nuisance parameters `nonclosure` and `yield_nonclosure`, each from its worst region.

    They hold only what the held-out prediction's own uncertainty leaves unexplained, so that neither
    noise nor the method's doubt about its extrapolation counts twice.
    """
    if not held_out:
        return prediction
    total = prediction.total
    tested = [held for held in held_out if held.has_yield]
    squared, excess = max(
        ((held.test_yield().real_excess(len(tested)), held.excess) for held in tested), default=(0, 0)
    )
    if squared:
        total = Yield(
            total.value,
            {**total.rates, YIELD_NONCLOSURE: Rate.symmetric(math.copysign(_MARGIN * math.sqrt(squared), excess))},
        )
    return replace(
        prediction, total=total, shape=_Widened(prediction.shape, [held for held in held_out if held.has_shape])
    )


@dataclass(frozen=True)
class _Widened(Shape):
    shape: Shape
    held_out: Sequence[HeldOut]

    def events(self) -> Columns:
        return self.shape.events()

    def template(self, binning: Binning) -> Template:
        template = self.shape.template(binning)
        contents = template.values.clip(min=0)
        metric = np.divide(1, contents, out=np.zeros_like(contents), where=contents > 0)
        observable = binning.observable
        # Real data have no column such as a mixed event's distance, so there is nothing to compare.
        usable = (held for held in self.held_out if callable(observable) or observable in held.closure.observed)
        comparisons = (held.compare_quantiles(observable) for held in usable)
        shifts = (
            _transferred(each.real_residual(len(self.held_out)), each.predicted.values, contents)
            for each in comparisons
        )
        shift = _MARGIN * max(shifts, key=lambda each: each**2 @ metric, default=np.zeros_like(contents))
        if shift**2 @ metric <= 1e-18 * contents.sum():
            return template
        return replace(template, shapes={**template.shapes, NONCLOSURE: Shift.symmetric(shift)})


def _transferred(residual: Floats, predicted: Floats, contents: Floats) -> Floats:
    """The held-out region's residual, moved quantile for quantile onto other contents.

    So the two need not overlap, the total stays fixed, and merging bins just adds their shifts.
    """
    predicted = predicted.clip(min=0)
    knots, first = np.unique(_cumulative(predicted), return_index=True)
    gap = np.r_[0, np.cumsum(residual)][first] / predicted.sum()
    gap[-1] = 0
    quantiles = _cumulative(contents)
    return np.asarray(np.diff(PchipInterpolator(knots, knots + gap)(quantiles) - quantiles) * contents.sum())


def _cumulative(contents: Floats) -> Floats:
    sums = np.r_[0, np.cumsum(contents)]
    return np.asarray(sums / sums[-1])
