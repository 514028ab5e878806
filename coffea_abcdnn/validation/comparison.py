"""A held-out region's data against its prediction."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coffea_abcdnn.core.binning import quantile_binning, thinned
from coffea_abcdnn.core.columns import Columns, Floats, effective_size, weights
from coffea_abcdnn.core.covariance import at_fixed_total
from coffea_abcdnn.core.prediction import Closure
from coffea_abcdnn.core.template import Binning, Observable, Template
from coffea_abcdnn.validation.significance import Significance, significance

__all__ = ["Comparison", "HeldOut"]

LEAST_EVENTS = 25  # effective events in a bin, for Gaussian errors to hold
LEAST_NOISE = 0.5
"""The share of the data's counting variance that a test keeps, however much of it cancels in a prediction that is
made from them. Such a prediction is corrected only to about that precision, and a fit sees nothing finer."""
_TAILS = (0.005, 0.025, 0.975, 0.995)


@dataclass(frozen=True)
class Comparison:
    """Shapes alone: the prediction has the data's total. `unit` is the weight of a typical data event.

    `shared` is the covariance between the two, where the prediction is made from these data.
    """

    predicted: Template
    observed: Template
    unit: float
    shared: Floats | None = None

    @property
    def residual(self) -> Floats:
        return self.observed.values - self.predicted.values

    @cached_property
    def pooled(self) -> Floats:
        """The contents at which errors are evaluated. Either side's own would understate them where it fell low."""
        return ((self.predicted.values + self.observed.values) / 2).clip(min=self.unit)

    def test(self, modes: Floats | None = None) -> Significance:
        """Test the residual's projections on `modes`, as (modes, bins). By default, on waves of falling weight."""
        if len(self.pooled) == 1:
            return Significance()
        waves, power = self._waves()
        return self._noise().test(waves * np.sqrt(power)[:, None] if modes is None else modes * np.sqrt(self.pooled))

    def largest_pull(self, sums: Floats) -> tuple[int, float]:
        """Find the most significant of several (sums, bins) `sums` of the residual, each similar to the one before.

        Returns:
            Its row, and the chance that any has so large a pull u. With ρ the correlation of two neighbours, that is
            at most P(|z| > u) + exp(−u² / 2) Σ arccos(ρ) / π (Hunter's bound).
        """
        noise = self._noise()
        centred = sums - (sums @ self.pooled / self.pooled.sum())[:, None]  # Whitening loses the total's direction.
        modes = centred @ np.linalg.pinv(noise.whiten, 1e-10)
        covariance = modes @ (noise.known + noise.estimated) @ modes.T
        errors = np.sqrt(np.diag(covariance))
        pulls, neighbours = abs(modes @ noise.residual) / errors, np.diag(covariance, 1) / (errors[1:] * errors[:-1])
        crossings = math.exp(-(pulls.max() ** 2) / 2) * np.arccos(neighbours.clip(-1, 1)).sum() / math.pi
        return int(pulls.argmax()), min(math.erfc(pulls.max() / math.sqrt(2)) + float(crossings), 1.0)

    def information(self, shifts: Floats) -> tuple[Floats, Floats]:
        """M N⁻¹ Mᵀ and M N⁻¹ r, for (shifts, bins) `shifts` M of the prediction and the residual r of covariance N."""
        if len(self.pooled) == 1:
            return np.zeros((len(shifts), len(shifts))), np.zeros(len(shifts))
        noise = self._noise()
        whitened = shifts @ noise.whiten.T
        solved = whitened @ np.linalg.pinv(noise.known + noise.estimated, 1e-8, hermitian=True)
        return solved @ whitened.T, solved @ noise.residual

    def _waves(self) -> tuple[Floats, Floats]:
        """Orthonormal cosines over the bins, and weights that favour the slow ones, as real faults do."""
        size = len(self.pooled)
        cosines = np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(size)) / size)
        return np.linalg.qr(cosines * np.sqrt(self.pooled)[:, None]).Q.T[1:], 1 / np.arange(1, size)

    def _noise(self) -> "_Whitened":
        predicted, pooled = self.predicted, self.pooled
        stretch = pooled / predicted.values.clip(pooled / 2, pooled * 2)
        stretch = np.outer(stretch, stretch)
        ensemble = predicted.stat_covariance if predicted.replicas > 1 else None
        exact = replace(predicted, stat_covariance=predicted.stat_covariance if ensemble is None else None)
        counting = (self.observed.variances + self.unit * (pooled - self.observed.values)).clip(min=self.unit**2)
        noise = replace(exact, shapes={}).covariance(rates=False)  # systematic shifts keep their direction
        known = exact.covariance(rates=False) + noise * (stretch - 1) + np.diag(counting)
        if self.shared is not None:
            known = _positive_definite(known - (self.shared + self.shared.T) * np.sqrt(stretch), counting)
        known = at_fixed_total(known, pooled)
        estimated = np.zeros_like(known) if ensemble is None else at_fixed_total(ensemble * stretch, pooled)
        # The metric takes only the ensemble's overall level, so that its noise cannot pick the directions.
        level = np.diag(estimated) @ (1 / pooled) / (len(pooled) - 1)
        metric, scale = known + level * at_fixed_total(np.diag(pooled), pooled), np.sqrt(pooled)
        strengths, directions = np.linalg.eigh(metric / np.outer(scale, scale))
        roots, directions = np.sqrt(strengths[1:]), directions[:, 1:]  # the first is the total, which is fixed
        whiten = directions / roots @ directions.T / scale
        known, estimated = (whiten @ part @ whiten.T for part in (known, estimated))
        return _Whitened(whiten @ self.residual, known, estimated, predicted.replicas, whiten)


def _positive_definite(covariance: Floats, counting: Floats) -> Floats:
    """A difference of estimates can be too small in some direction: keep a share of the data's noise in each."""
    scale = np.sqrt(np.outer(counting, counting))
    strengths, directions = np.linalg.eigh(covariance / scale)
    return np.asarray(directions * strengths.clip(min=LEAST_NOISE) @ directions.T * scale, np.float64)


@dataclass(frozen=True)
class _Whitened:
    """A residual and its covariance's two parts, in units of the noise. `whiten` takes bin contents there."""

    residual: Floats
    known: Floats
    estimated: Floats
    members: int
    whiten: Floats

    def test(self, modes: Floats) -> Significance:
        known, estimated = (modes @ part @ modes.T for part in (self.known, self.estimated))
        return significance(modes @ self.residual, known, estimated, self.members)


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
    def has_yield(self) -> bool:
        """Whether the yield is a test. It is not for a prediction that is normalised to these very data."""
        return self.closure.tests_yield and (abs(self.excess) > 1e-6 or bool(self.closure.prediction.total.rates))

    @property
    def excess(self) -> float:
        """Observed over predicted yield, less one."""
        return self.observed / self.closure.prediction.total.value - 1

    def test_yield(self) -> Significance:
        """In units of the predicted yield."""
        total = self.closure.prediction.total
        pooled = max((self.observed + total.value) / 2, self._unit)
        relative = total.error / total.value
        counting = max(self._squares + self._unit * (pooled - self.observed), self._unit**2)
        variance = (counting + (relative * pooled) ** 2) / total.value**2
        return significance(np.array([self.excess]), np.array([[variance]]))

    def compare(self, binning: Binning) -> Comparison:
        shape, observed = self.closure.prediction.shape, self.closure.observed
        predicted, shared = shape.template(binning), shape.shared_noise(binning, observed)
        factor = self.observed / predicted.total
        return Comparison(
            predicted.scaled(factor), binning.fill(observed), self._unit, None if shared is None else shared * factor
        )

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
