"""Carry what the held-out regions show into the signal region's uncertainty, for any observable.

A prediction's relative error is taken to be a smooth random function s·f of the events (`core.smooth`). A held-out
region's residual r then has the covariance N + s² MᵀM, where N is that of the data and of the prediction's own
uncertainty, and M holds the histogram's shift for each term of f. That gives the size s, and the posterior mean of f.
The signal region gets both: `nonclosure` is the same fault again, and `nonclosure_k` is a new one of the same size.
Where the prediction names its neighbours, the new one is at least as large as its `reach` makes likely.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from coffea_abcdnn.core.binning import quantile_binning, thinned
from coffea_abcdnn.core.columns import Columns, Floats
from coffea_abcdnn.core.nuisance import NONCLOSURE, YIELD_NONCLOSURE, Rate, Shift
from coffea_abcdnn.core.prediction import Prediction, Shape, Yield
from coffea_abcdnn.core.smooth import MODES, numbers_its_bins, smooth_modes, variables_of
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.validation.comparison import HeldOut
from coffea_abcdnn.validation.reach import error_for_each_reach, reach

__all__ = ["widened"]

# A band of exactly the residual's size would cover the same fault only half of the time, and the signal region lies
# further from the data than a held-out one. A shape's two parts add in quadrature to the yield's margin.
_YIELD_MARGIN, _SAME_FAULT, _NEW_FAULT = 1.5, 1.2, 0.9
_DECILES, _LEAST_SHARE = np.r_[np.arange(1, 10) / 10, 0.97], 0.01  # the bins in which a reach is measured
_SIZES = np.r_[0, np.geomspace(1e-4, 10, 51)]


def widened(prediction: Prediction, held_out: Sequence[HeldOut]) -> Prediction:
    """Add the non-closure of the yield and of every shape, each from its worst region.

    They hold only what the held-out prediction's own uncertainty leaves unexplained, so that neither noise nor the
    method's doubt about its extrapolation counts twice.

    Args:
        prediction: A signal region's.
        held_out: The closure tests.

    Returns:
        The prediction with the nuisance parameters `yield_nonclosure`, `nonclosure` and `nonclosure_0` to
        `nonclosure_5`, where they are not zero.
    """
    if not held_out and not prediction.neighbours:
        return prediction
    total = prediction.total
    tested = [held for held in held_out if held.has_yield]
    squared, excess = max(
        ((held.test_yield().real_excess(len(tested)), held.excess) for held in tested), default=(0, 0)
    )
    if squared:
        rate = Rate.symmetric(math.copysign(_YIELD_MARGIN * math.sqrt(squared), excess))
        total = Yield(total.value, {**total.rates, YIELD_NONCLOSURE: rate})
    shape = _Widened(prediction.shape, [held for held in held_out if held.has_shape], prediction.neighbours)
    return replace(prediction, total=total, shape=shape)


class _Residual(NamedTuple):
    """A held-out region's reach, and the curvature and the gradient of its log likelihood in the terms of f."""

    reach: float
    curvature: Floats
    gradient: Floats


@dataclass(frozen=True)
class _Widened(Shape):
    shape: Shape
    held_out: Sequence[HeldOut]
    neighbours: Sequence[Columns]

    def events(self) -> Columns:
        return self.shape.events()

    def template(self, binning: Binning) -> Template:
        template = self.shape.template(binning)
        metric = np.divide(1, template.values, out=np.zeros(binning.size), where=template.values > 0)
        worst = max(self._faults(binning, template.values), key=lambda shifts: (shifts**2 @ metric).sum())
        if (worst**2 @ metric).sum() <= 1e-18 * template.total:
            return template
        same, new = worst[0], _principal(worst[1:], metric)
        shifts = ({NONCLOSURE: same} if same.any() else {}) | {
            NONCLOSURE.component(rank): each for rank, each in enumerate(new[:MODES])
        }
        rest = np.square(new[MODES:]).sum(axis=0)
        return replace(
            template,
            shapes={**template.shapes, **{nuisance: Shift.symmetric(each) for nuisance, each in shifts.items()}},
            variances=template.variances + rest,
            named_variances={**template.named_variances, **({NONCLOSURE.source: rest} if rest.any() else {})},
        )

    @cached_property
    def _sample(self) -> Columns:
        return thinned(self.shape.events())

    def _faults(self, binning: Binning, contents: Floats) -> list[Floats]:
        """For each held-out region, shifts of `contents`: its own fault, and then each term of a new one."""
        observable = binning.observable
        sample = self._sample if callable(observable) and numbers_its_bins(binning, self._sample) else None
        # Real data have no column such as a mixed event's distance, so there is nothing to compare.
        tested = [held for held in self.held_out if callable(observable) or observable in held.closure.observed]
        tables = [table for held in tested for table in (held.sample, held.closure.observed)]
        variables = variables_of(sample or {}, *tables)
        residuals = [_residual(held, binning, variables, numbered=sample is not None) for held in tested]
        here, least = smooth_modes(contents, binning, sample, variables), 0.0
        if neighbours := [table for table in self.neighbours if callable(observable) or observable in table]:
            own = binning if sample else quantile_binning(observable, self._sample, _DECILES, _LEAST_SHARE)
            least = error_for_each_reach(residuals) * reach(own.fill(self._sample).values, own, neighbours)
        fits = [_fitted(each.curvature, each.gradient) for each in residuals] or [(0.0, np.zeros(len(here)))]
        return [np.vstack([_SAME_FAULT * mean @ here, max(_NEW_FAULT * size, least) * here]) for size, mean in fits]


def _residual(held: HeldOut, binning: Binning, variables: Sequence[str], *, numbered: bool) -> _Residual:
    """In the `binning` itself if the observable only has `numbered` bins, and otherwise in quantiles."""
    comparison = held.compare(binning) if numbered else held.compare_quantiles(binning.observable)
    predicted = comparison.predicted
    there = smooth_modes(predicted.values, binning, held.sample if numbered else None, variables)
    own = reach(predicted.values, Binning(binning.observable, predicted.edges), held.closure.prediction.neighbours)
    return _Residual(own, *comparison.information(there))


def _fitted(curvature: Floats, gradient: Floats) -> tuple[float, Floats]:
    """The size s, and the posterior mean of the terms s·ξ, whose log likelihood is g·sξ − s² ξᵀHξ / 2.

    With H's eigenvalues h, and g in its eigenvectors, s maximises  Σ s²g² / (1 + s²h) − 2 ln(1 + s²h).
    That is twice the log evidence, with its penalty doubled by a prior that prefers small sizes. So s rises from zero
    without a jump as a residual grows beyond about 1.4 times its noise.
    """
    strengths, directions = np.linalg.eigh(curvature)
    strengths, projections = strengths.clip(min=0), gradient @ directions

    def cost(size: float) -> float:
        return float(np.sum(2 * np.log1p(size**2 * strengths) - (size * projections) ** 2 / (1 + size**2 * strengths)))

    best = int(np.argmin([cost(size) for size in _SIZES]))
    bounds = _SIZES[best - 1], _SIZES[min(best + 1, len(_SIZES) - 1)]
    size = float(minimize_scalar(cost, bounds=bounds, options={"xatol": 1e-12}).x) if best else 0.0
    return size, directions @ (size**2 * projections / (1 + size**2 * strengths))


def _principal(shifts: Floats, metric: Floats) -> Floats:
    """The same covariance, as the shifts that matter most first. A few stay as they are, to keep their meaning."""
    if len(shifts) <= MODES:
        return shifts
    rotation = np.linalg.svd(shifts * np.sqrt(metric), full_matrices=False).U
    rotation *= np.sign(rotation[abs(rotation).argmax(axis=0), np.arange(rotation.shape[1])])
    return np.asarray(rotation.T @ shifts, np.float64)
