"""Reweighted events as a Shape, and the prediction's response to a change of its inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns, Floats, length, scaled, take
from coffea_abcdnn.core.covariance import at_fixed_total
from coffea_abcdnn.core.nuisance import Nuisance, Shift
from coffea_abcdnn.core.prediction import Response, Shape
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.methods.mixing.analysis import public
from coffea_abcdnn.methods.mixing.reweighting import Reweighting, moments
from coffea_abcdnn.methods.mixing.shape import MixedShape

__all__ = ["MixingResponse", "ReweightedShape", "Sensitivity", "yield_directions"]

_ROWS = (25_000, 60_000)  # enough for a bin's mean of φ in a closure test, and in a fit


@dataclass(frozen=True)
class Sensitivity:
    """How any histogram of one region changes with the weights' coefficients θ.

    Args:
        table: The region's events.
        scores: The normal scores of its `rows`.
        centre: As `Reweighting.centre`.
        rows: The positions of a random share of the events, or None for all.
    """

    table: Columns
    scores: Array
    centre: Floats
    rows: Array | None = None

    @classmethod
    def of(cls, shape: MixedShape, weights: Reweighting, *, for_fit: bool = True) -> "Sensitivity":
        """For a `shape` that has these `weights` already, and still its working columns. The two share their arrays."""
        rows = np.sort(np.random.default_rng(0).permutation(len(shape.slots))[: _ROWS[for_fit]]).astype(np.uint32)
        scores = weights.inputs(take(shape.table, rows)).scores.astype(np.float16)
        kept = {name: each for name, each in public(shape.table).items() if not name.endswith(IDENTITY)}
        return cls(kept, scores, weights.centre, rows)

    @cached_property
    def total_slopes(self) -> Floats:
        """∂ ln(yield) / ∂θ."""
        return self._slopes(np.arange(length(self._sample)))

    def slopes(self, binning: Binning) -> Floats:
        """∂(bin) / ∂θ = Σ w (φ − centre) as a share of the yield, as (bins, terms). The first term is the contents."""
        if not self._latest or self._latest[0][0] is not binning:  # A search asks for many responses in a row.
            index = binning.index(self._sample)
            groups = np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index, None, binning.size))[:-1])
            self._latest[:] = [(binning, np.stack([self._slopes(rows) for rows in groups]))]
        return self._latest[0][1]

    @cached_property
    def _latest(self) -> list[tuple[Binning, Floats]]:
        return []

    @cached_property
    def _sample(self) -> Columns:
        table = self.table if self.rows is None else take(self.table, self.rows)
        return scaled(table, 1 / table[WEIGHT].sum())

    def _slopes(self, rows: Array) -> Floats:
        sums = moments(self.scores[:, rows], self._sample[WEIGHT][rows])
        return np.asarray(sums - sums[0] * self.centre, np.float64)


@dataclass(frozen=True)
class ReweightedShape(Shape):
    """Mixed events with the uncertainty of their weights.

    Args:
        mixed: The weighted events.
        sensitivity: Their derivatives.
        directions: By nuisance parameter, the change of θ at +1σ. These are the ones that change a yield.
        covariance: The rest of θ's covariance, if any.
        bias_binning: The bins in which pseudo-data were compared with their prediction, if they were.
        bias: By nuisance parameter, the relative change of each of those bins at +1σ.
        absorbed: For the sidebands themselves, θ's covariance: so much of their noise is taken up by the weights.
    """

    mixed: MixedShape
    sensitivity: Sensitivity
    directions: Mapping[Nuisance, Floats]
    covariance: Floats | None
    bias_binning: Binning | None = None
    bias: Mapping[Nuisance, Floats] = field(default_factory=dict)
    absorbed: Floats | None = None

    def events(self) -> Columns:
        return self.mixed.table

    def template(self, binning: Binning) -> Template:
        template, table = self.mixed.template(binning), self.mixed.table
        values, slopes = template.values, self.sensitivity.slopes(binning) * template.total
        changes = {nuisance: slopes @ direction for nuisance, direction in self.directions.items()}
        if self.bias_binning and self.bias:
            index, own = binning.index(table), self.bias_binning.index(table)
            changes |= {
                key: np.bincount(index, table[WEIGHT] * each[own], binning.size).astype(np.float64)
                for key, each in self.bias.items()
            }
        shapes = {key: Shift.symmetric(each - values * each.sum() / values.sum()) for key, each in changes.items()}
        assert template.stat_covariance is not None
        spread = 0.0 if self.covariance is None else at_fixed_total(slopes @ self.covariance @ slopes.T, values)
        return replace(
            template, shapes={**template.shapes, **shapes}, stat_covariance=template.stat_covariance + spread
        )

    def shared_noise(self, binning: Binning, observed: Columns) -> Floats:
        """The fit follows the sidebands' noise, which lowers the variance of their residual by J C Jᵀ, J = ∂bins/∂θ."""
        shared = self.mixed.shared_noise(binning, observed)
        if self.absorbed is not None:
            slopes, totals = self.sensitivity.slopes(binning), self.mixed.table[WEIGHT].sum() * observed[WEIGHT].sum()
            shared += slopes @ self.absorbed @ slopes.T * totals / 2
        return shared


@dataclass(frozen=True)
class MixingResponse(Response):
    """The prediction's change when events join the data: through mixing, and through the weights.

    Args:
        table: The signed mixed events that they add to the window, with their final weights.
        sensitivity: The window's.
        coefficients: The change of θ, times the predicted yield.
    """

    table: Columns
    sensitivity: Sensitivity
    coefficients: Floats

    @property
    def total(self) -> float:
        return float(self.table[WEIGHT].sum() + self.sensitivity.total_slopes @ self.coefficients)

    def change(self, binning: Binning) -> Template:
        direct = binning.fill(self.table)
        return replace(direct, values=direct.values + self.sensitivity.slopes(binning) @ self.coefficients)


def yield_directions(covariance: Floats, slopes: Sequence[Floats]) -> tuple[list[Floats], Floats]:
    """Split θ's `covariance` C into one direction for each yield, and a rest that changes none of them.

    For a yield with the derivative g, the direction is v = C g / √(gᵀ C g), and the rest is C − v vᵀ.

    Args:
        covariance: That of θ.
        slopes: Each yield's derivative.

    Returns:
        The directions, and the rest.
    """
    directions = []
    for slope in slopes:
        variance = slope @ covariance @ slope
        directions.append(covariance @ slope / np.sqrt(variance) if variance > 1e-20 else np.zeros(len(slope)))
        covariance = covariance - np.outer(directions[-1], directions[-1])
    return directions, covariance
