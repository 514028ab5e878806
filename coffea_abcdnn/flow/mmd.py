"""The loss: the maximum mean discrepancy (MMD) between each cell's events and the flow's, as a χ².

The squared MMD is the squared distance between two embeddings, which are weighted means of the features φ:

    μ = Σ w φ(y) / Σ w  over the target,        μ(θ) = Σ w ρ(z; θ) φ(T(z; θ)) / Σ w ρ(z; θ)  over the source.

Here w is an event's own weight, T the flow's map and ρ its learned factor on the weight. The target is embedded once,
so a step costs only as much as the source's `subsample`. The difference is whitened by its statistical covariance
L Lᵀ, which gives the residual r = L⁻¹ (μ − μ(θ)). In χ² = |r|² the tails count as they should, and a prior has a
meaning beside it. Every tensor's first two axes run over the members and the cells.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import effective_size
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.embedding import as_float32, cosines_, embedding, gram, phases, tiles
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.network import Inputs, Network
from coffea_abcdnn.flow.subsample import Subsample

__all__ = ["MMD", "FlowEmbedding", "Target"]

_SUBTRACTED_EVENTS = 4096  # enough to estimate the covariance that negative weights add


class Target(NamedTuple):
    """What the loss needs of the events that the flow should match.

    Attributes:
        frequencies: ω and b for their coordinates, as (members, cells, features + 1, n).
        mean: μ, as (members, cells, 1, n).
        events: N, each cell's effective number of events, as (cells, 1, 1).
        typical_share: 1/N₊, likewise, where N₊ counts those of positive weight.
        subtracted: The covariance that negative weights add to μ, as (members, cells, n, n).
    """

    frequencies: Tensor
    mean: Tensor
    events: Tensor
    typical_share: Tensor
    subtracted: Tensor

    @classmethod
    def of(cls, parts: Iterable[Events], frequencies: Tensor) -> "Target":
        """Embed each cell's events, given as `parts`, with its own `frequencies`."""
        means, sizes, subtracted, device = [], [], [], frequencies.device
        for part, own in zip(parts, frequencies.unbind(1), strict=True):
            shares, points = part.weights / part.weights.sum(dtype=np.float64), as_float32(part.points.T, device)
            means.append(embedding(own, points, as_float32(shares[None], device)))
            positive, negative = shares[shares > 0], np.flatnonzero(shares < 0)
            typical = positive @ positive / positive.sum()
            sizes.append([effective_size(part.weights), typical])
            # A subtracted event adds noise twice: its own, and that of the data which it cancels.
            variances, kept = shares[negative] * (shares[negative] - typical), slice(_SUBTRACTED_EVENTS)
            scaled = as_float32(variances[kept] * variances.sum() / (variances[kept].sum() or 1), device)
            centred = phases(own, as_float32(part.points[negative[kept]].T, device)).cos_() - means[-1]
            subtracted.append(centred.mT * scaled @ centred)
        events, typical_share = as_float32(np.transpose(sizes)[..., None, None], device)
        return cls(frequencies, torch.stack(means, 1), events, typical_share, torch.stack(subtracted, 1))


class FlowEmbedding(NamedTuple):
    """The flow's side of the loss.

    Attributes:
        parameters: θ, as (members, cells, parameters).
        mean: μ(θ), as (members, cells, 1, n).
        mean_weight: ⟨ρ(z; θ)⟩, as (members, cells, 1, 1).
    """

    parameters: Tensor
    mean: Tensor
    mean_weight: Tensor


class _Sums(NamedTuple):
    """Sums over source events, with W = w ρ(z; θ) and the phase ψ = ω·y + b."""

    total: Tensor  # W
    features: Tensor  # W φ
    by_flow: Tensor  # W ∂y/∂θ sin ψ
    by_weight: Tensor  # W h φ
    basis: Tensor  # W h
    unsigned_total: Tensor  # |W|
    unsigned_features: Tensor  # |W| φ
    unsigned_squares: Tensor  # |W| φ φ


class MMD:
    """The loss of every member in every cell. `use` and then `linearise` must come first.

    Attributes:
        jacobian: J = L⁻¹ ∂μ(θ)/∂θ, as (members, cells, n, parameters).
        freedom: The degrees of freedom, as (members, cells): the χ² expected of a perfect flow.
    """

    jacobian: Tensor
    freedom: Tensor
    _source: Subsample
    _whitening: Tensor  # L⁻¹
    _ridge_variance: Tensor  # what the ridge adds to the diagonal of L Lᵀ

    def __init__(self, network: Network, frequencies: Tensor, target: Target) -> None:
        """`frequencies` is the `target`'s ω and b in the flow's coordinates, as (members, cells, features + 1, n)."""
        self._network, self._frequencies, self._target = network, frequencies, target
        self._cells, self._device = frequencies.shape[1], frequencies.device

    def use(self, source: Subsample) -> None:
        """Evaluate the flow on these events from now on."""
        self._source = source

    def linearise(self, parameters: Tensor) -> Tensor:
        """Compute L, J and the degrees of freedom at θ, and return the `residuals` there.

        For a flow parameter ∂μ/∂θ = −⟨ω sin(ω·y + b) ∂y/∂θ⟩, and for a weight parameter ⟨φ h⟩ − ⟨φ⟩⟨h⟩.
        """
        totals: list[Tensor] = []
        for cells, rows in tiles(self._cells, self._source.weights.shape[-1], self._device):
            parts = self._sums(parameters, cells, rows)
            totals = totals or [each.new_zeros(*parameters.shape[:2], *each.shape[2:]) for each in parts]
            for total, part in zip(totals, parts, strict=True):
                total[:, cells] += part
        sums = _Sums(*totals)
        mean, by_flow = sums.features / sums.total, -sums.by_flow * self._frequencies[:, :, self._network.feature]
        self._set_noise(sums)
        self.jacobian = self.whitened(torch.cat([by_flow, sums.by_weight - sums.basis @ mean], 2) / sums.total)
        return self.whitened(self._target.mean - mean)

    def residuals(self, parameters: Tensor) -> Tensor:
        """r = L⁻¹ (μ − μ(θ)), as (members, cells, n, 1)."""
        return self.whitened(self._target.mean - self.flow_embedding(parameters).mean)

    def flow_embedding(self, parameters: Tensor) -> FlowEmbedding:
        """μ(θ) and ⟨ρ(z; θ)⟩."""
        features, total = self._flow_sums(parameters, self._frequencies, self._source.inputs, self._source.weights)
        return FlowEmbedding(parameters, features / total, total)

    def target_change(self, cells: slice, points: Tensor, shares: Tensor) -> Tensor:
        """δμ = Σ s (φ(y) − μ) in some `cells`, for added `points` y with the `shares` s."""
        added = embedding(self._target.frequencies[:, cells], points, shares)
        return added - shares.sum(-1, keepdim=True) * self._target.mean[:, cells]

    def source_change(self, flow: FlowEmbedding, cells: slice, inputs: Inputs, shares: Tensor) -> Tensor:
        """δμ(θ) = Σ s ρ(z; θ) (φ(T(z; θ)) − μ(θ)) / ⟨ρ(z; θ)⟩ in some `cells`, for added source events."""
        features, total = self._flow_sums(flow.parameters[:, cells], self._frequencies[:, cells], inputs, shares)
        return (features - total * flow.mean[:, cells]) / flow.mean_weight[:, cells]

    def bootstrap(self, normal: Tensor, *, shared_source: bool) -> Tensor:
        """Gaussian bootstrap replicas of r, from (members, cells, n, replicas) standard normal numbers.

        Their covariance is the identity minus the ridge's contribution, since the ridge is a regulator and no
        fluctuation. If the prediction is made from the same source events (`shared_source`), the noise of the whole
        source cancels in it, and is left out too.
        """
        events, source = self._target.events, self._source
        share = 1 - shared_source * events / source.whole / (1 + events / source.worth)
        # A little of the ridge stays, so that the factor exists in directions that are nothing but ridge.
        covariance = -0.98 * self._ridge_variance * self._whitening @ self._whitening.mT
        covariance.diagonal(dim1=-2, dim2=-1).add_(1)
        replicas: Tensor = torch.linalg.cholesky_ex(covariance).L @ normal * share.sqrt()
        return replicas

    def inflate(self, factors: Tensor) -> None:
        """Multiply L by its (members, cells, 1, 1) `factors`."""
        self._whitening, self.jacobian = self._whitening / factors, self.jacobian / factors

    def whitened(self, rows: Tensor) -> Tensor:
        """L⁻¹ times the (members, cells, cases, n) `rows`, as (members, cells, n, cases)."""
        return self._whitening @ rows.mT

    def _set_noise(self, sums: _Sums) -> None:
        """L Lᵀ = (1 + N/N_source) · [(Cov φ + ε) / N₊ + the subtracted events' part].

        Cov φ is taken from the flow's events, with unsigned weights to keep it positive. The ridge
        ε = MMD_RIDGE + 3 / min(N, the subsample's events) mutes directions that fewer than about three events populate.
        What it holds of L Lᵀ in each direction is no degree of freedom.
        """
        target, source = self._target, self._source
        ridge = constants.MMD_RIDGE + 3 / torch.minimum(target.events, source.drawn)
        mean, both = sums.unsigned_features / sums.unsigned_total, 1 + target.events / source.worth
        identity = torch.eye(mean.shape[-1], device=self._device)
        covariance = sums.unsigned_squares / sums.unsigned_total - mean.mT @ mean + ridge * identity
        factor = torch.linalg.cholesky_ex(both * (target.typical_share * covariance + target.subtracted)).L
        self._whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
        self._ridge_variance = ridge * target.typical_share * both
        self.freedom = len(identity) - (self._ridge_variance * self._whitening.square()).sum((2, 3))

    def _sums(self, parameters: Tensor, cells: slice, rows: slice) -> _Sums:
        """The sums that J and Cov φ are made of, over one tile."""
        inputs, weights = _tile(self._source.inputs, self._source.weights, cells, rows)
        images, log_weights, derivatives = self._network.with_derivatives(parameters[:, cells], inputs)
        weights = log_weights.exp() * weights
        angles, basis = phases(self._frequencies[:, cells], images), inputs.weight_basis * weights
        sines, features = cosines_(angles - np.pi / 2), cosines_(angles)
        return _Sums(
            total=weights.sum(-1, keepdim=True),
            features=weights @ features,
            by_flow=derivatives.mul_(weights) @ sines,
            by_weight=basis @ features,
            basis=basis.sum(-1, keepdim=True),
            unsigned_total=weights.abs().sum(-1, keepdim=True),
            unsigned_features=weights.abs() @ features,
            unsigned_squares=gram(torch.mul(features, weights.abs().sqrt().mT, out=sines)),
        )

    def _flow_sums(
        self, parameters: Tensor, frequencies: Tensor, inputs: Inputs, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Σ W φ(T(z; θ)) and Σ W, with W = weights · ρ(z; θ)."""
        features = torch.zeros_like(frequencies[:, :, :1])
        total = torch.zeros_like(features[..., :1])
        for cells, rows in tiles(parameters.shape[1], weights.shape[-1], self._device):
            own_inputs, own_weights = _tile(inputs, weights, cells, rows)
            images, log_weights = self._network(parameters[:, cells], own_inputs)
            own_weights = log_weights.exp() * own_weights
            features[:, cells] += own_weights @ cosines_(phases(frequencies[:, cells], images))
            total[:, cells] += own_weights.sum(-1, keepdim=True)
        return features, total


def _tile(inputs: Inputs, weights: Tensor, cells: slice, rows: slice) -> tuple[Inputs, Tensor]:
    """Some of the events of some cells. A pool belongs to every cell."""
    at = (slice(None), cells if weights.shape[1] > 1 else slice(None), slice(None), rows)
    return Inputs(*(each[at] for each in inputs)), weights[at]
