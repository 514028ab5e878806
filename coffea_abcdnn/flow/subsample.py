"""A few source events that stand for all of them, so that a training step costs the same for any size of sample.

The flow's side of the loss is a mean of smooth functions of the source's z. These lie nearly in the span of the Fourier
features ψ(z) = (cos ω·z, sin ω·z), whose mean m over the whole source is computed once. The subsample's weights are
then calibrated to reproduce that mean:

    w ← w + |w| (ψ − ψ̄)ᵀ (C + ε)⁻¹ (m − m'),

where m' is the subsample's own mean, and ψ̄ and C are the mean and covariance of ψ under |w|. That makes every ψ a
control variate. Only the part of a function that they cannot explain keeps the subsample's noise.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import effective_size, runs, thinning_chances
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.embedding import as_float32, cosines_, embedding, gram, phases
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.network import Inputs, Network
from coffea_abcdnn.flow.standardisation import Standardisation

__all__ = ["Source", "Subsample"]

_HELD_EVENTS = 262_144  # that are standardised at once
_LEAST_EFFICIENCY = 0.25  # uneven weights enlarge a subsample by at most four times


class Subsample(NamedTuple):
    """The events that the flows move. Its `cells` axis has the length 1 if all cells share one pool.

    Attributes:
        inputs: The network's inputs.
        weights: Their calibrated weights, as (members, cells, 1, events). They sum to 1, and are 0 for padding.
        drawn: The effective number of these events, as (cells, 1, 1).
        worth: The number of independent events that would leave as much noise.
        whole: The effective number of all source events.
    """

    inputs: Inputs
    weights: Tensor
    drawn: Tensor
    worth: Tensor
    whole: Tensor


class Source:
    """The whole source of a batch of members, from which subsamples are drawn."""

    def __init__(
        self,
        network: Network,
        standardisations: Sequence[Standardisation],
        parts: Sequence[Events],
        frequencies: Tensor,
    ) -> None:
        """Embed the source.

        Args:
            network: The members' network.
            standardisations: Each member's map to z.
            parts: Each cell's events, or one pool, in random order.
            frequencies: Each member's ω and b, as (members, 1, features + 1, n).
        """
        self._network, self._standardisations, self._parts = network, standardisations, list(map(_evened, parts))
        self._device, sines = frequencies.device, frequencies.clone()
        sines[..., -1, :] -= np.pi / 2
        self._frequencies = torch.cat([frequencies, sines], -1)
        self._sizes = np.array([len(part.cells) for part in self._parts])
        self._efficiency = np.array([effective_size(part.weights) for part in self._parts]) / self._sizes
        self._whole = np.array([effective_size(part.weights) for part in parts])
        self._means = torch.cat([self._mean(part) for part in parts], 1)

    def subsample(self, events: int, starts: Sequence[float]) -> Subsample:
        """About so many effective `events` of each part. Each member's begin at its fraction `starts` of the part."""
        counts = np.minimum(self._sizes, events / self._efficiency.clip(min=_LEAST_EFFICIENCY)).astype(int)
        z = np.zeros((len(starts), len(counts), self._network.features, counts.max()), np.float32)
        weights = np.zeros((*z.shape[:2], 1, counts.max()))
        for member, number in np.ndindex(z.shape[:2]):
            size, count = self._sizes[number], counts[number]
            own = self._parts[number].rows((int(starts[member] * size) + np.arange(count)) % size)
            z[member, number, :, :count] = self._standardisations[member].forward(own.points, own.cells)
            weights[member, number, 0, :count] = own.weights / own.weights.sum(dtype=np.float64)

        points, drawn = as_float32(z, self._device), counts * self._efficiency
        calibrated = as_float32(weights, self._device)
        for cell in runs(len(counts), 1):
            calibrated[:, cell] += self._calibration(points[:, cell], calibrated[:, cell], self._means[:, cell])
        worth = 1 / (1 / self._whole + constants.UNEXPLAINED_VARIANCE * (1 / drawn - 1 / self._whole))
        sizes = (as_float32(each[:, None, None], self._device) for each in (drawn, worth, self._whole))
        return Subsample(self._network.inputs(points), calibrated, *sizes)

    def _mean(self, events: Events) -> Tensor:
        """m, as (members, 1, 1, 2n)."""
        shares, sums = events.weights / events.weights.sum(dtype=np.float64), []
        for rows in runs(len(shares), _HELD_EVENTS):
            z = np.array([[each.forward(events.points[rows], events.cells[rows])] for each in self._standardisations])
            sums.append(embedding(self._frequencies, *(as_float32(x, self._device) for x in (z, shares[None, rows]))))
        return torch.stack(sums).sum(0)

    def _calibration(self, points: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
        """The change of the `weights` of the events at z = `points` that takes their mean ψ to `wanted`."""
        features = cosines_(phases(self._frequencies, points))
        gap, unsigned = wanted - weights @ features, weights.abs() / weights.abs().sum(-1, keepdim=True)
        roots = unsigned.sqrt()
        features = features.sub_(unsigned @ features).mul_(roots.mT)
        covariance = gram(features)
        covariance.diagonal(dim1=-2, dim2=-1).add_(constants.CALIBRATION_RIDGE)
        slopes = torch.cholesky_solve(gap.mT, torch.linalg.cholesky_ex(covariance).L)
        return roots * (features @ slopes).mT


def _evened(events: Events) -> Events:
    """With fewer of the events of small weight, which would fill a subsample and add nothing to it."""
    chances = thinning_chances(events.weights, _LEAST_EFFICIENCY)
    if chances.min() == 1:
        return events
    kept = np.flatnonzero(np.random.default_rng(0).random(len(chances)) < chances)
    return replace(events.rows(kept), weights=events.weights[kept] / chances[kept])
