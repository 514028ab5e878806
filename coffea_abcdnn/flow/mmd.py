"""The loss: the maximum mean discrepancy (MMD) between one cell's events and the flow's, as a χ².

A kernel is the mean of φ(y) φ(y') over random Fourier features φ(y) = cos(ω·y + b). The squared MMD is then the squared
distance between two embeddings, which are weighted means of φ:

    μ = Σ w φ(y) / Σ w  over the target,        μ(θ) = Σ w ρ(z; θ) φ(T(z; θ)) / Σ w ρ(z; θ)  over the source.

Here w is an event's own weight, T the flow's map and ρ its learned factor on the weight. The target is embedded once,
so a step costs only as much as the source events that it uses. The difference is whitened by its
statistical covariance L Lᵀ, which gives the residual r = L⁻¹ (μ − μ(θ)). In χ² = |r|² the tails count as they should,
and a prior has a meaning beside it.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array, effective_size
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.network import Inputs, Network, random_directions

__all__ = ["MMD", "FlowEmbedding", "SourceSample", "TargetSample", "batches", "draw_frequencies"]

_SUBTRACTED_EVENTS = 4096  # enough to estimate the covariance that negative weights add


def draw_frequencies(features: int, events: float, generator: np.random.Generator) -> Array:
    """ω and, in the last row, b, as (features + 1, n). More features, and more events, get a larger n."""
    count = int(np.clip(64 * features - 32 * (features < 4), 32, 256) + 32 * np.clip(features - 4, 0, 16))
    count = int(min(count, 64 + events / 8))
    frequencies = random_directions(generator, features, count) * generator.uniform(*constants.MMD_FREQUENCIES, count)
    return np.vstack([frequencies, generator.uniform(0, 2 * np.pi, count)])


def batches(size: int, device: torch.device, start: int = 0, most: int | None = None) -> Iterator[slice]:
    """At `most` of `size` rows from `start`, wrapping round, in slices that fit a CPU's cache or fill a GPU."""
    step, stop = 2048 if device.type == "cpu" else 32768, start + (size if most is None else min(most, size))
    for first, last in ((start, min(stop, size)), (0, stop - size)):
        yield from (slice(at, min(at + step, last)) for at in range(first, last, step))


class SourceSample(NamedTuple):
    """The events that the flow moves, in random order.

    Attributes:
        inputs: The network's inputs.
        weights: Their signed weights, of mean size 1.
        efficiency: Effective events for each event.
    """

    inputs: Inputs
    weights: Tensor
    efficiency: float


class TargetSample(NamedTuple):
    """The events that the flow should match.

    Attributes:
        points: (events, features).
        weights: Their signed weights.
        frequencies: The same (members, n, features + 1) ω and b as the flow's, for the coordinates of `points`.
    """

    points: Array
    weights: Array
    frequencies: Tensor


class FlowEmbedding(NamedTuple):
    """The flow's side of the loss.

    Attributes:
        parameters: θ.
        mean: μ(θ), as (members, n, 1).
        mean_weight: ⟨w(z; θ)⟩, as (members, 1, 1).
    """

    parameters: Tensor
    mean: Tensor
    mean_weight: Tensor


class _Sums(NamedTuple):
    """Sums over source events, with W = w · w(z; θ) and ψ = ω·y + b."""

    total: Tensor  # W
    features: Tensor  # W φ
    by_flow: Tensor  # W sin ψ ∂y/∂θ
    by_weight: Tensor  # W φ hᵀ
    basis: Tensor  # W h
    unsigned_total: Tensor  # |W|
    unsigned_features: Tensor  # |W| φ
    unsigned_squares: Tensor  # |W| φ φᵀ


class MMD:
    """One cell's loss, for each member of a batch. `linearise` must come first.

    Attributes:
        events: The target's effective number of events.
        jacobian: J = L⁻¹ ∂μ(θ)/∂θ, as (members, n, parameters).
        freedom: Each member's degrees of freedom: the χ² expected of a perfect flow.
    """

    jacobian: Tensor
    freedom: Tensor
    _noise: Tensor  # L

    def __init__(
        self, network: Network, frequencies: Tensor, source: SourceSample, target: TargetSample, start: int = 0
    ) -> None:
        """`frequencies` is ω and b as (members, n, features + 1). Source events are taken from the row `start` on."""
        self._network, self._frequencies, self._source, self._start = network, frequencies, source, start
        self._size, self._device = len(source.weights), frequencies.device
        self.events, self._target_frequencies = effective_size(target.weights), target.frequencies
        shares = target.weights / target.weights.sum(dtype=np.float64)
        self._embedding = torch.zeros((*frequencies.shape[:2], 1), dtype=torch.float64, device=self._device)
        for rows in batches(len(shares), self._device):
            self._embedding += self._target_features(target, rows) @ self._tensor(shares[rows, None])
        positive, negative = shares[shares > 0], np.flatnonzero(shares < 0)
        self._typical_share = float(positive @ positive / positive.sum())
        # A subtracted event adds noise twice: its own, and that of the data which it cancels.
        variances, kept = shares[negative] * (shares[negative] - self._typical_share), slice(_SUBTRACTED_EVENTS)
        self._subtracted_features = self._target_features(target, negative[kept])
        self._subtracted_variances = self._tensor(
            variances[kept] * (variances.sum() / variances[kept].sum() if len(variances) else 1)
        )

    def linearise(self, parameters: Tensor, jacobian_events: int, residual_events: int) -> None:
        """Compute L, J and the degrees of freedom at θ, and set how many source events `residuals` uses.

        For a flow parameter ∂μ/∂θ = −⟨ω sin(ω·y + b) ∂y/∂θ⟩, and for a weight parameter ⟨φ h⟩ − ⟨φ⟩⟨h⟩.
        """
        self._used = min(self._size, residual_events)
        # These events follow those of the residual, so that their noises are independent where there are enough.
        rows = batches(self._size, self._device, (self._start + self._used) % self._size, jacobian_events)
        parts = (self._sums(parameters, each) for each in rows)
        sums = _Sums(*(each.double() for each in functools.reduce(_added, parts)))
        mean = sums.features / sums.total
        by_flow = -sums.by_flow * self._frequencies[:, :, self._network.feature]
        self._set_noise(sums, mean)
        self.jacobian = self.whitened(torch.cat([by_flow, sums.by_weight - mean @ sums.basis.mT], 2) / sums.total)

    def residuals(self, parameters: Tensor) -> Tensor:
        """r = L⁻¹ (μ − μ(θ)), as (members, n, 1)."""
        return self.whitened(self._embedding - self.flow_embedding(parameters).mean)

    def flow_embedding(self, parameters: Tensor) -> FlowEmbedding:
        """μ(θ) and ⟨w(z; θ)⟩, from the source events that `linearise` chose."""
        before, after, embedding = torch.zeros((3, 1), dtype=torch.float64, device=self._device)
        for rows in batches(self._size, self._device, self._start, self._used):
            weights = self._source.weights[rows]
            features, total = self._flow_sums(parameters, self._source.inputs.rows(rows), weights)
            before, after, embedding = before + weights.sum(), after + total, embedding + features
        return FlowEmbedding(parameters, embedding / after, after / before)

    def target_change(self, points: Tensor, shares: Tensor) -> Tensor:
        """δμ = Σ s (φ(y) − μ), as (members, n), for added (members, features, events) points y with the shares s."""
        change = -shares.sum(1)[:, None, None] * self._embedding
        for rows in batches(shares.shape[1], self._device):
            change += _phases(self._target_frequencies, points[..., rows]).cos_() @ shares[:, rows, None]
        return change[..., 0]

    def source_change(self, flow: FlowEmbedding, inputs: Inputs, shares: Tensor) -> Tensor:
        """δμ(θ) = Σ s w(z; θ) (φ(T(z; θ)) − μ(θ)) / ⟨w(z; θ)⟩, as (members, n), for added source events."""
        change = torch.zeros_like(flow.mean)
        for rows in batches(shares.shape[1], self._device):
            features, total = self._flow_sums(flow.parameters, inputs.rows(rows), shares[:, None, rows])
            change += features - total * flow.mean
        return (change / flow.mean_weight)[..., 0]

    def bootstrap(self, normal: Tensor, *, shared_source: bool) -> Tensor:
        """Gaussian bootstrap replicas of r, from (members, n, replicas) standard normal numbers.

        Their covariance is the identity minus the ridge's contribution, since the ridge is a regulator and no
        fluctuation. If the prediction is made from the same source events (`shared_source`), the noise of the whole
        source cancels in it, and is left out too.
        """
        used, whole = self._source.efficiency * self._used, self._source.efficiency * self._size
        share = 1 - shared_source * self.events / whole / (1 + self.events / used)
        identity = torch.eye(normal.shape[1], dtype=normal.dtype, device=self._device)
        inverse = self.whitened(identity)
        # A little of the ridge stays, so that the factor exists in directions that are nothing but ridge.
        factor: Tensor = torch.linalg.cholesky(identity - 0.98 * self._ridge_variance * inverse @ inverse.mT)
        return factor @ normal * float(np.sqrt(share))

    def inflate(self, factor: Tensor) -> None:
        """Multiply each member's L by its `factor`."""
        self._noise, self.jacobian = self._noise * factor[:, None, None], self.jacobian / factor[:, None, None]

    def whitened(self, columns: Tensor) -> Tensor:
        """L⁻¹ times the columns."""
        whitened: Tensor = torch.linalg.solve_triangular(self._noise, columns, upper=False)
        return whitened

    def _set_noise(self, sums: _Sums, mean: Tensor) -> None:
        """L Lᵀ = (1 + N/N_source) · [(Cov φ + ε) / N₊ + the subtracted events' part].

        N counts effective events, and N₊ those of positive weight. Cov φ is taken from the flow's events, with unsigned
        weights to keep it positive. The ridge ε = MMD_RIDGE + 3 / min(N, N_source) mutes directions that fewer than
        about three events populate, which leaves n − ε tr (Cov φ + ε)⁻¹ degrees of freedom.
        """
        source_events = self._source.efficiency * self._used
        ridge, both = constants.MMD_RIDGE + 3 / min(self.events, source_events), 1 + self.events / source_events
        unsigned_mean = sums.unsigned_features / sums.unsigned_total
        covariance = sums.unsigned_squares / sums.unsigned_total - unsigned_mean @ unsigned_mean.mT
        covariance.diagonal(dim1=1, dim2=2).add_(ridge)
        self.freedom = mean.shape[1] - ridge * torch.linalg.inv(covariance).diagonal(dim1=1, dim2=2).sum(1)
        subtracted = (self._subtracted_features - mean.float()).double()
        noise = self._typical_share * covariance + subtracted * self._subtracted_variances @ subtracted.mT
        self._noise = torch.linalg.cholesky(noise * both)
        self._ridge_variance = ridge * self._typical_share * both

    def _sums(self, parameters: Tensor, rows: slice) -> _Sums:
        """The sums that J and Cov φ are made of, over one batch of source events."""
        inputs = self._source.inputs.rows(rows)
        images, log_weights, derivatives = self._network.with_derivatives(parameters, inputs)
        weights = log_weights.exp()[:, None] * self._source.weights[rows]
        phases = _phases(self._frequencies, images)
        features = phases.cos()
        return _Sums(
            total=weights.sum(2, keepdim=True),
            features=features @ weights.mT,
            by_flow=phases.sin_() @ derivatives.mul_(weights).mT,
            by_weight=features @ (inputs.weight_basis * weights).mT,
            basis=inputs.weight_basis @ weights.mT,
            unsigned_total=weights.abs().sum(2, keepdim=True),
            unsigned_features=features @ weights.abs().mT,
            unsigned_squares=(features * weights.abs()) @ features.mT,
        )

    def _flow_sums(self, parameters: Tensor, inputs: Inputs, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Σ W φ(T(z; θ)) and Σ W over one batch of source events, with W = weights · w(z; θ)."""
        images, log_weights = self._network(parameters, inputs)
        weights = log_weights.exp()[:, None] * weights
        return _phases(self._frequencies, images).cos_() @ weights.mT, weights.sum(2, keepdim=True)

    def _target_features(self, target: TargetSample, rows: Array | slice) -> Tensor:
        """φ of some target events, as (members, n, events)."""
        points = self._tensor(target.points[rows].T).expand(len(target.frequencies), -1, -1)
        return _phases(target.frequencies, points).cos_()

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), dtype=torch.float32, device=self._device)


def _phases(frequencies: Tensor, points: Tensor) -> Tensor:
    """ω·y + b as (members, n, events), for (members, features, events) points y."""
    return frequencies @ torch.cat([points, torch.ones_like(points[:, :1])], 1)


def _added(first: _Sums, second: _Sums) -> _Sums:
    return _Sums(*map(torch.add, first, second))
