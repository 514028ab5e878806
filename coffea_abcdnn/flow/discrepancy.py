"""The maximum mean discrepancy between one region's events and the flow's, through random Fourier features.

The target's embedding is computed once, over all its events and with their signed weights, so a step
costs the same for any amount of data. Embeddings are whitened by their statistical covariance: the
MMD is then a χ², in which tails count as they should and against which a prior has a meaning.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array, effective_size
from coffea_abcdnn.flow.network import Inputs, Network, random_directions

__all__ = ["Discrepancy", "Source", "chunks", "draw_frequencies"]

_RIDGE = 1e-3


def draw_frequencies(features: int, events: float, generator: np.random.Generator) -> Array:
    """(features + 1, n), with the phases last. They mix Gaussian kernels from half a spread wide upward."""
    count = int(np.clip(64 * features - 32 * (features < 4), 32, 256) + 32 * np.clip(features - 4, 0, 16))
    count = int(min(count, 64 + events / 8))
    frequencies = random_directions(generator, features, count) * generator.uniform(0.4, 2.5, count)
    return np.vstack([frequencies, generator.uniform(0, 2 * np.pi, count)])


def chunks(start: int, count: int, size: int, device: torch.device, rows: int = 2048) -> Iterator[slice]:
    """`count` of `size` rows, wrapping round, in pieces that fit a CPU's cache or fill a GPU."""
    step, stop = rows if device.type == "cpu" else 32768, start + min(count, size)
    for first, last in ((start, min(stop, size)), (0, stop - size)):
        yield from (slice(at, min(at + step, last)) for at in range(first, last, step))


def _add(first: tuple[Tensor, ...], second: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(map(torch.add, first, second))


class Source(NamedTuple):
    """Source events in random order."""

    inputs: Inputs
    weights: Tensor
    efficiency: float  # effective events for each event


class Discrepancy:
    """`frequencies` is (members, n, features + 1), and so is `target_frequencies`, in the target's own coordinates."""

    def __init__(
        self, network: Network, source: Source, start: int, frequencies: Tensor, target: tuple[Tensor, Array, Array]
    ) -> None:
        self._network, self._source, self._start, self._frequencies = network, source, start, frequencies
        self._size, self._device = len(source.weights), frequencies.device
        target_frequencies, points, weights = target
        self.events = effective_size(weights)
        shares = weights / weights.sum(dtype=np.float64)
        self._embedding = sum(
            (self._waves(target_frequencies, points[rows]) @ self._tensor(shares[rows, None])).double()
            for rows in chunks(0, len(points), len(points), self._device)
        )
        positive, negative = shares[shares > 0], np.flatnonzero(shares < 0)
        self._unit = float(positive @ positive / positive.sum())
        # A subtracted event adds noise twice: its own, and that of the data which it cancels.
        extra = shares[negative] * (shares[negative] - self._unit)
        kept = slice(0, 4096)
        self._subtracted = (
            self._waves(target_frequencies, points[negative[kept]]),
            self._tensor(extra[kept] * (extra.sum() / extra[kept].sum() if len(extra) else 1)),
        )

    def linearise(self, parameters: Tensor, tangent_events: int, residual_events: int) -> None:
        """Set the whitening, and the `jacobian` (members, n, parameters) of the whitened embedding."""
        self._used = min(self._size, residual_events)
        # These events follow those of the residual, so that their noises are independent where there are enough.
        rows = chunks((self._start + self._used) % self._size, tangent_events, self._size, self._device)
        sums = functools.reduce(_add, (self._moments(parameters, each) for each in rows))
        total, first, by_flow, by_weight, waves, unsigned_total, unsigned_first, second = (s.double() for s in sums)
        mean, unsigned_mean = first / total, unsigned_first / unsigned_total
        by_flow = -by_flow * self._frequencies[:, :, self._network.feature]
        jacobian = torch.cat([by_flow, by_weight - mean @ waves.mT], 2) / total

        # Unsigned weights keep the covariance positive. The ridge mutes directions that too few events populate.
        source_events = self._source.efficiency * self._used
        ridge, size = _RIDGE + 3 / min(self.events, source_events), mean.shape[1]
        covariance = second / unsigned_total - unsigned_mean @ unsigned_mean.mT
        covariance.diagonal(dim1=1, dim2=2).add_(ridge)
        self.freedom: Tensor = size - ridge * torch.linalg.inv(covariance).diagonal(dim1=1, dim2=2).sum(1)
        subtracted, extra = (self._subtracted[0] - mean.float()).double(), self._subtracted[1]
        noise = self._unit * covariance + subtracted * extra @ subtracted.mT
        self._noise = torch.linalg.cholesky(noise * (1 + self.events / source_events))
        self._ridge_noise = ridge * self._unit * (1 + self.events / source_events)
        self.jacobian = self._whitened(jacobian)

    def fluctuations(self, normal: Tensor, *, shared_source: bool) -> Tensor:
        """Bootstrap replicas of the residuals, from standard normal (members, n, replicas).

        The ridge is not noise, and is left out. So is the source's own noise where the prediction is made
        from the same events, since the two cancel.
        """
        source_events = self._source.efficiency * np.array([self._used, self._size])
        lasting = 1 - shared_source * self.events / source_events[1] / (1 + self.events / source_events[0])
        identity = torch.eye(normal.shape[1], dtype=normal.dtype, device=self._device)
        inverse = self._whitened(identity)
        real: Tensor = torch.linalg.cholesky(identity - 0.98 * self._ridge_noise * inverse @ inverse.mT)
        return real @ normal * float(np.sqrt(lasting))

    def widen(self, factor: Tensor) -> None:
        """Scale each member's noise."""
        self._noise, self.jacobian = self._noise * factor[:, None, None], self.jacobian / factor[:, None, None]

    def residuals(self, parameters: Tensor) -> Tensor:
        """Whitened target less flow, as (members, n, 1)."""
        total, embedding = torch.zeros((2, 1), dtype=torch.float64, device=self._device)
        for rows in chunks(self._start, self._used, self._size, self._device):
            morphed, log_weights = self._network(parameters, self._source.inputs.rows(rows))
            weights = log_weights.exp()[:, None] * self._source.weights[rows]
            embedding = embedding + self._phases(self._frequencies, morphed).cos_() @ weights.mT
            total = total + weights.sum(2)[:, None]
        return self._whitened(self._embedding - embedding / total)

    def _moments(self, parameters: Tensor, rows: slice) -> tuple[Tensor, ...]:
        inputs = self._source.inputs.rows(rows)
        morphed, log_weights, tangents = self._network.with_tangents(parameters, inputs)
        weights = log_weights.exp()[:, None] * self._source.weights[rows]
        phases = self._phases(self._frequencies, morphed)
        waves = phases.cos()
        return (
            weights.sum(2, keepdim=True),
            waves @ weights.mT,
            phases.sin_() @ tangents.mul_(weights).mT,
            waves @ (inputs.waves * weights).mT,
            inputs.waves @ weights.mT,
            weights.abs().sum(2, keepdim=True),
            waves @ weights.abs().mT,
            (waves * weights.abs()) @ waves.mT,
        )

    def _whitened(self, columns: Tensor) -> Tensor:
        whitened: Tensor = torch.linalg.solve_triangular(self._noise, columns, upper=False)
        return whitened

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), dtype=torch.float32, device=self._device)

    def _waves(self, frequencies: Tensor, points: Array) -> Tensor:
        return self._phases(frequencies, self._tensor(points.T).expand(len(frequencies), -1, -1)).cos_()

    @staticmethod
    def _phases(frequencies: Tensor, points: Tensor) -> Tensor:
        return frequencies @ torch.cat([points, torch.ones_like(points[:, :1])], 1)
