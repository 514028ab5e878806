"""Carry what a held-out region shows into the signal region's uncertainty, for any observable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.interpolate import PchipInterpolator

from coffea_abcdnn.columns import Columns, Floats
from coffea_abcdnn.prediction import Binning, Prediction, Shape, Template, Yield
from coffea_abcdnn.validation.comparison import Comparison, HeldOut

__all__ = ["widened"]

# The method's own doubt about its extrapolation is the same doubt that a closure measures, not noise.
_SHAPE_DOUBT, _YIELD_DOUBT = "extrapolation", "yield_extrapolation"


def widened(prediction: Prediction, held_out: Sequence[HeldOut]) -> Prediction:
    """With the nuisance parameters `nonclosure` and `yield_nonclosure`, each from its worst region."""
    if not held_out:
        return prediction
    total = prediction.total
    trials = len(held_out)
    excess = max(
        (held.excess * held.test_yield(ignoring=[_YIELD_DOUBT]).real_share(trials) for held in held_out), key=abs
    )
    if (squared := excess**2 - total.rates.get(_YIELD_DOUBT, 0.0) ** 2) > 0:
        total = Yield(total.value, {**total.rates, "yield_nonclosure": math.copysign(math.sqrt(squared), excess)})
    return Prediction(total, _Widened(prediction.shape, [held for held in held_out if held.has_shape]))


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
        shifts = []
        for held in self.held_out:
            comparison = held.compare_quantiles(binning.observable)
            if share := comparison.test(ignoring=[_SHAPE_DOUBT]).real_share(len(self.held_out)):
                shifts.append(share * _transferred(comparison, contents))
        shift = max(shifts, key=lambda each: each**2 @ metric, default=np.zeros_like(contents))
        squared = shift**2 @ metric
        covered = (template.shapes.get(_SHAPE_DOUBT, 0.0) * shift) @ metric
        if squared <= max(abs(covered), 1e-18 * contents.sum()):
            return template
        return replace(
            template, shapes={**template.shapes, "nonclosure": shift * math.sqrt(1 - (covered / squared) ** 2)}
        )


def _transferred(comparison: Comparison, contents: Floats) -> Floats:
    """The held-out region's residual, moved quantile for quantile onto other contents.

    So the two need not overlap, the total stays fixed, and merging bins just adds their shifts.
    """
    predicted = comparison.predicted.values.clip(min=0)
    knots, first = np.unique(_cumulative(predicted), return_index=True)
    gap = np.r_[0, np.cumsum(comparison.residual)][first] / predicted.sum()
    gap[-1] = 0
    quantiles = _cumulative(contents)
    return np.asarray(np.diff(PchipInterpolator(knots, knots + gap)(quantiles) - quantiles) * contents.sum())


def _cumulative(contents: Floats) -> Floats:
    sums = np.r_[0, np.cumsum(contents)]
    return np.asarray(sums / sums[-1])
