"""Weights for what is too narrow for the flow: a resonance, a spike, or the steps of an integer.

Such structure stays where it is while the continuum moves past it. In bin b of one feature, the control cells'
residuals ρ_cb = ln(target's share / flow's share) are fitted with the flow's own design, ρ_cb = Σₐ D_ca σₐ α_ba, and so
extrapolated. In the prior, α_b is zero with the probability 1 − π_b, and otherwise N(0, τ²) (the slab). So a bin
gets a weight only if its residuals stand clear of noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events

__all__ = ["ResidualWeights", "fit_residual_weights"]

_SLAB_WIDTHS = np.geomspace(0.005, 0.5, 15)  # the values of τ that are tried
_SLIVER = 0.03  # standard deviations: an edge that near a spike would leave an empty bin


@dataclass(frozen=True)
class ResidualWeights:
    """A weight for each cell and each bin of one preprocessed feature.

    Attributes:
        feature: The feature's number.
        edges: The inner bin edges.
        logs: The logarithms of the weights, as (cells, bins).
        errors: Their posterior standard deviations.
    """

    feature: int
    edges: Floats
    logs: Floats
    errors: Floats

    def factors(self, points: Array, cells: Array) -> Floats:
        """The weights of preprocessed (events, features) `points` in these cells."""
        return np.asarray(np.exp(self.logs)[cells, np.searchsorted(self.edges, points[:, self.feature])], np.float64)

    def fluctuated(self, generator: np.random.Generator, gain: float) -> "ResidualWeights":
        """With each bin moved by a normal number times `gain` times its error, in all cells together."""
        return replace(self, logs=self.logs + gain * self.errors * generator.normal(size=len(self.edges) + 1))


class _Posterior(NamedTuple):
    log_evidence: float  # against no weights at all
    means: Floats  # of α, as (bins, terms)
    covariances: Floats  # (bins, terms, terms)


def fit_residual_weights(
    target: Events, morphed: Events, spikes: Sequence[Floats], design: Design
) -> tuple[ResidualWeights, ...]:
    """Fit each feature in turn, after the weights of those before it, so that no correction is made twice.

    Args:
        target: The preprocessed events that the flow was trained to match.
        morphed: The flow's events in the same cells.
        spikes: For each feature, the (spikes, 2) intervals that its spikes take up.
        design: How the weights may depend on the cell.

    Returns:
        Weights for each feature that has spikes, or enough evidence for them at the best τ.
    """
    fitted, cells, rows = [], morphed.filled_cells(), design.matrix * design.term_widths
    for feature, intervals in enumerate(spikes):
        edges = _edges(target.points[: constants.PREPROCESSING_EVENTS, feature], intervals)
        residuals, precisions = (each[cells].T for each in _residuals(target, morphed, feature, edges, len(rows)))
        curvature = (rows[cells].T * precisions[:, None]) @ rows[cells]
        gradient = (residuals * precisions) @ rows[cells]
        middles = (np.r_[edges[0] - 1, edges] + np.r_[edges, edges[-1] + 1])[:, None] / 2
        is_spike = ((middles > intervals[:, 0]) & (middles < intervals[:, 1])).any(axis=1)
        chances = np.where(is_spike, constants.SPIKE_CHANCE, constants.RESIDUAL_CHANCE)
        posteriors = (_posterior(curvature, gradient, width, chances) for width in _SLAB_WIDTHS)
        best = max(posteriors, key=lambda each: each.log_evidence)
        if best.log_evidence > constants.RESIDUAL_EVIDENCE or is_spike.any():
            errors = np.sqrt(np.einsum("ct,btu,cu->cb", rows, best.covariances, rows))
            fitted.append(ResidualWeights(feature, edges, rows @ best.means.T, errors))
            morphed = replace(morphed, weights=morphed.weights * fitted[-1].factors(morphed.points, morphed.cells))
    return tuple(fitted)


def _edges(values: Array, intervals: Floats) -> Floats:
    """Quantiles of `values`, except that each of the spikes' (spikes, 2) `intervals` is a bin of its own."""
    edges = np.quantile(values, np.arange(1, constants.RESIDUAL_BINS) / constants.RESIDUAL_BINS)
    inside = (edges[:, None] > intervals[:, 0] - _SLIVER) & (edges[:, None] < intervals[:, 1] + _SLIVER)
    # Rounding joins the ends of spikes that touch.
    return np.unique(np.r_[edges[~inside.any(axis=1)], intervals.ravel()].round(4))


def _residuals(target: Events, morphed: Events, feature: int, edges: Floats, size: int) -> tuple[Floats, Floats]:
    """ρ and 1/Var ρ, as (cells, bins). Both are zero where a share is under three times its error."""
    (wanted, noise), (found, own_noise) = (_shares(each, feature, edges, size) for each in (target, morphed))
    filled = (wanted > 3 * np.sqrt(noise)) & (found > 3 * np.sqrt(own_noise))
    with np.errstate(divide="ignore", invalid="ignore"):
        precisions = 1 / (noise / wanted**2 + own_noise / found**2)
        return np.where(filled, np.log(wanted / found), 0), np.where(filled, precisions, 0)


def _shares(events: Events, feature: int, edges: Floats, size: int) -> tuple[Floats, Floats]:
    """Each bin's share of the weight in each of `size` cells, and its variance, as (cells, bins)."""
    index = events.cells.astype(np.intp) * (len(edges) + 1) + np.searchsorted(edges, events.points[:, feature])
    sums, squares = (
        np.bincount(index, each, size * (len(edges) + 1)).reshape(size, -1)
        for each in (events.weights, events.weights**2)
    )
    totals = sums.sum(axis=1, keepdims=True).clip(min=1e-30)
    return sums / totals, squares / totals**2


def _posterior(curvature: Floats, gradient: Floats, width: float, chances: Floats) -> _Posterior:
    """The spike-and-slab posterior of each bin's α, whose log likelihood is g·α − αᵀHα/2.

    Under the slab, α has the covariance C = (H + τ⁻²)⁻¹ and the mean m = C g, and the Bayes factor against α = 0 is
    B = exp(g·m/2) / √det(1 + τ²H). The slab's posterior probability is then p = πB / (πB + 1 − π), so α has the mean
    p m and the covariance p C + p (1 − p) m mᵀ.
    """
    precision = np.eye(gradient.shape[1]) + width**2 * curvature
    covariances = width**2 * np.linalg.inv(precision)
    means = np.einsum("btu,bu->bt", covariances, gradient)
    log_slab = np.log(chances) + ((means * gradient).sum(axis=1) - np.linalg.slogdet(precision)[1]) / 2
    log_evidence = np.logaddexp(log_slab, np.log(1 - chances))
    slab = np.exp(log_slab - log_evidence)[:, None]
    between = (1 - slab)[..., None] * means[:, :, None] * means[:, None]
    return _Posterior(float(log_evidence.sum()), slab * means, slab[..., None] * (covariances + between))
