"""Weights for what is too narrow for the flow: a resonance, a spike, or the steps of an integer.

Such structure stays where it is while the continuum moves past it. The control regions' residuals in
bins of one feature are extrapolated with the flow's own design, but only if they stand clear of noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.flow.coordinate import Coordinate
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events

__all__ = ["Detail", "fit_details"]

_BINS = 16
_LEAST_EVIDENCE = 2.0  # the log of the Bayes factor over noise alone
_WIDTHS = np.geomspace(0.005, 0.5, 15)


@dataclass(frozen=True)
class Detail:
    """Log weights and their errors, as (cells, bins) of one warped feature."""

    feature: int
    edges: Floats
    logs: Floats
    errors: Floats

    def factors(self, points: Array, cells: Array) -> Floats:
        return np.asarray(np.exp(self.logs)[cells, np.searchsorted(self.edges, points[:, self.feature])], np.float64)

    def redrawn(self, generator: np.random.Generator, gain: float) -> "Detail":
        return replace(self, logs=self.logs + gain * self.errors * generator.normal(size=len(self.edges) + 1))


def fit_details(target: Events, model: Events, coordinates: Sequence[Coordinate], design: Design) -> tuple[Detail, ...]:
    """Each feature in turn, so that correlated features are not corrected twice."""
    details, cells = [], model.filled_cells()
    rows = design.rows * design.sizes[design.families]
    for feature, coordinate in enumerate(coordinates):
        ends = coordinate.spike_ends()
        edges = _edges(target.points[:100_000, feature], ends)
        (wanted, noise), (found, own_noise) = (_shares(each, feature, edges, len(rows)) for each in (target, model))
        filled = (wanted > 3 * np.sqrt(noise)) & (found > 3 * np.sqrt(own_noise))
        with np.errstate(divide="ignore", invalid="ignore"):
            residuals = np.where(filled, np.log(wanted / found), 0)[cells].T
            precisions = np.where(filled, 1 / (noise / wanted**2 + own_noise / found**2), 0)[cells].T
        curvature, pull = (rows[cells].T * precisions[:, None]) @ rows[cells], (residuals * precisions) @ rows[cells]
        middles = (np.r_[edges[0] - 1, edges] + np.r_[edges, edges[-1] + 1])[:, None] / 2
        is_spike = ((middles > ends[:, 0]) & (middles < ends[:, 1])).any(axis=1)
        evidence, means, covariances = max(
            (_posterior(curvature, pull, width, is_spike) for width in _WIDTHS), key=lambda fit: fit[0]
        )
        if evidence > _LEAST_EVIDENCE or is_spike.any():
            errors = np.sqrt(np.einsum("ct,btu,cu->cb", rows, covariances, rows))
            details.append(Detail(feature, edges, rows @ means.T, errors))
            model = replace(model, weights=model.weights * details[-1].factors(model.points, model.cells))
    return tuple(details)


def _edges(values: Array, spike_ends: Floats) -> Floats:
    """Quantiles, except that each spike is a bin of its own. `spike_ends` is (spikes, 2)."""
    edges = np.quantile(values, np.arange(1, _BINS) / _BINS)
    inside = (edges[:, None] > spike_ends[:, 0] - 0.03) & (edges[:, None] < spike_ends[:, 1] + 0.03)
    return np.unique(np.r_[edges[~inside.any(axis=1)], spike_ends.ravel()].round(4))


def _shares(events: Events, feature: int, edges: Floats, size: int) -> tuple[Floats, Floats]:
    """Each bin's share of each cell, and its variance."""
    index = events.cells.astype(np.intp) * (len(edges) + 1) + np.searchsorted(edges, events.points[:, feature])
    sums, squares = (
        np.bincount(index, each, size * (len(edges) + 1)).reshape(size, -1)
        for each in (events.weights, events.weights**2)
    )
    totals = sums.sum(axis=1, keepdims=True).clip(min=1e-30)
    return sums / totals, squares / totals**2


def _posterior(curvature: Floats, pull: Floats, width: float, is_spike: Array) -> tuple[float, Floats, Floats]:
    """The log evidence, and each bin's coefficients and their covariance, if a few bins have a prior this wide."""
    precision = np.eye(pull.shape[1]) + width**2 * curvature
    covariances = width**2 * np.linalg.inv(precision)
    means = np.einsum("btu,bu->bt", covariances, pull)
    chance = np.where(is_spike, 0.9, 0.25)
    needed = np.log(chance) + ((means * pull).sum(axis=1) - np.linalg.slogdet(precision)[1]) / 2
    evidence = np.logaddexp(needed, np.log(1 - chance))
    share = np.exp(needed - evidence)[:, None]
    doubt = (1 - share)[..., None] * means[:, :, None] * means[:, None]
    return float(evidence.sum()), share * means, share[..., None] * (covariances + doubt)
