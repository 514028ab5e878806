"""The maximum mean discrepancy between one region's events and the flow's, through random Fourier features.

The target's embedding is computed once, over all its events and with their signed weights, so a step
costs the same for any amount of data. Embeddings are whitened by their statistical covariance: the
MMD is then a χ², in which tails count as they should and against which a prior has a meaning.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.columns import Array, effective_size
from coffea_abcdnn.flow.network import Inputs, Network, random_directions

__all__ = ["Discrepancy", "Source", "chunks", "draw_frequencies"]

_RIDGE = 1e-3


def draw_frequencies(features: int, generator: np.random.Generator) -> Array:
    """(features + 1, n), with the phases last. They mix Gaussian kernels from half a spread wide upward."""
    count = int(np.clip(64 * features - 32 * (features < 4), 32, 256) + 32 * np.clip(features - 4, 0, 16))
    frequencies = random_directions(generator, features, count) * generator.uniform(0.4, 2.5, count)
    return np.vstack([frequencies, generator.uniform(0, 2 * np.pi, count)])


def chunks(start: int, count: int, size: int, device: torch.device, rows: int = 2048) -> Iterator[slice]:
    """`count` of `size` rows, wrapping round, in pieces that fit a CPU's cache or fill a GPU."""
    step, stop = rows if device.type == "cpu" else 32768, start + min(count, size)
    for first, last in ((start, min(stop, size)), (0, stop - size)):
        yield from (slice(at, min(at + step, last)) for at in range(first, last, step))


class Source(NamedTuple):
    """Source events in random order. `weights` is (variations, events), with the nominal first."""

    inputs: Inputs
    weights: Tensor
    efficiency: float  # effective events for each event


class Discrepancy:
    """`frequencies` is (members, n, features + 1), and so is `target_frequencies`, in the target's own coordinates."""

    def __init__(
        self, network: Network, source: Source, start: int, frequencies: Tensor, target: tuple[Tensor, Array, Array]
    ) -> None:
        self._network, self._source, self._start, self._frequencies = network, source, start, frequencies
        self._size, self._device = source.weights.shape[1], frequencies.device
        target_frequencies, points, weights = target
        self.events = effective_size(weights[0])
        shares = weights / weights.sum(axis=1, keepdims=True, dtype=np.float64)
        self._embedding = sum(
            (self._waves(target_frequencies, points[rows]) @ self._tensor(shares[:, rows].T)).double()
            for rows in chunks(0, len(points), len(points), self._device)
        )
        positive, negative = shares[0][shares[0] > 0], np.flatnonzero(shares[0] < 0)
        self._unit = float(positive @ positive / positive.sum())
        # A subtracted event adds noise twice: its own, and that of the data which it cancels.
        extra = shares[0][negative] * (shares[0][negative] - self._unit)
        kept = slice(0, 8192)
        self._subtracted = (
            self._waves(target_frequencies, points[negative[kept]]),
            self._tensor(extra[kept] * (extra.sum() / extra[kept].sum() if len(extra) else 1)),
        )

    def linearise(self, parameters: Tensor, tangent_events: int, residual_events: int) -> None:
        """Set the whitening, and the `jacobian` (members, n, parameters) of the whitened embedding."""
        self._used = min(self._size, residual_events)
        parts = []
        # These events follow those of the residual, so that their noises are independent where there are enough.
        for rows in chunks((self._start + self._used) % self._size, tangent_events, self._size, self._device):
            parts.append(self._moments(parameters, rows))
        total, mean, second, by_flow, by_weight, waves = (
            sum(each[1:], each[0]).double() for each in zip(*parts, strict=True)
        )
        mean = mean / total
        covariance = second / total - mean @ mean.mT
        by_flow = -by_flow * self._frequencies[:, :, self._network.feature]
        jacobian = torch.cat([by_flow, by_weight - mean @ waves.mT], 2) / total
        source_events = self._source.efficiency * self._used
        identity = torch.eye(covariance.shape[1], device=self._device)
        # Negative source weights can leave the covariance indefinite by their noise.
        variances, axes = torch.linalg.eigh(covariance)
        ridge = _RIDGE + 3 / min(self.events, source_events)
        self.freedom = (variances.clamp(min=0) / (variances.clamp(min=0) + ridge)).sum(1)
        covariance = axes * variances.abs()[:, None] @ axes.mT + ridge * identity
        subtracted, extra = self._subtracted[0] - mean.float(), self._subtracted[1]
        noise = self._unit * covariance + (subtracted * extra @ subtracted.mT).double()
        self._noise = torch.linalg.cholesky(
            noise * (1 + self.events / source_events) + 1e-6 * float(extra.sum()) * identity
        )
        self.jacobian = torch.linalg.solve_triangular(self._noise, jacobian, upper=False)

    def widen(self, factor: Tensor) -> None:
        """Scale each member's noise."""
        self._noise, self.jacobian = self._noise * factor[:, None, None], self.jacobian / factor[:, None, None]

    def residuals(self, parameters: Tensor) -> Tensor:
        """Whitened target less flow, as (members, n, variations)."""
        total, embedding = torch.zeros((2, 1), dtype=torch.float64, device=self._device)
        for rows in chunks(self._start, self._used, self._size, self._device):
            morphed, log_weights = self._network(parameters, self._source.inputs.rows(rows))
            weights = log_weights.exp()[:, None] * self._source.weights[:, rows]
            embedding = embedding + self._phases(self._frequencies, morphed).cos_() @ weights.mT
            total = total + weights.sum(2)[:, None]
        return torch.linalg.solve_triangular(self._noise, self._embedding - embedding / total, upper=False)

    def _moments(self, parameters: Tensor, rows: slice) -> tuple[Tensor, ...]:
        inputs = self._source.inputs.rows(rows)
        morphed, log_weights, tangents = self._network.with_tangents(parameters, inputs)
        weights = log_weights.exp()[:, None] * self._source.weights[0, rows]
        phases = self._phases(self._frequencies, morphed)
        waves = phases.cos()
        weighted = waves * weights
        return (
            weights.sum(2, keepdim=True),
            weighted.sum(2, keepdim=True),
            weighted @ waves.mT,
            phases.sin_() @ tangents.mul_(weights).mT,
            weighted @ inputs.waves.mT,
            inputs.waves @ weights.mT,
        )

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), dtype=torch.float32, device=self._device)

    def _waves(self, frequencies: Tensor, points: Array) -> Tensor:
        return self._phases(frequencies, self._tensor(points.T).expand(len(frequencies), -1, -1)).cos_()

    @staticmethod
    def _phases(frequencies: Tensor, points: Tensor) -> Tensor:
        return frequencies @ torch.cat([points, torch.ones_like(points[:, :1])], 1)
