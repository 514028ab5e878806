"""A neural autoregressive flow with deep sigmoidal units (arXiv:1804.00779), and an event weight.

    yᵢ = sᵢ + exp(rᵢ) · logit( mean_k σ(a (uᵢ − c_k) + bᵢₖ) ),      ln w = h(z) · v

s, r and b come from a conditioner that sees z₁ … zᵢ₋₁, so yᵢ rises with zᵢ whatever the parameters
are. uᵢ is zᵢ through the inverse of the units at b = 0, which makes zero parameters the identity.
Hidden layers are random and fixed. The trained layer is linear, which suits Gauss-Newton steps.
Every tensor's first axis runs over the members of an ensemble.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array

__all__ = ["Inputs", "Layers", "Layout", "Network", "layout"]

_UNITS, _STEEPNESS, _REACH = 8, 1.6, 3.0
_FAR, _STEPS = 50, 100  # the reach of the table that inverts the units, and its entries for each unit of z
_MODES = 5  # the shift, the log scale, and three smooth patterns of the units' biases
# Prior widths, in units of the features' spread: rougher parameters are expected to be smaller.
_MORPH_WIDTHS = (0.3, 0.07, 0.03, 0.015, 0.008, 0.005)
_WEIGHT_WIDTHS = (0.03, 0.009, 0.0015)


class Layout(NamedTuple):
    """What each parameter does. The flow's come first, and then the weight's.

    A flow parameter links conditioner input `source` to `mode` of `feature`. Parameters of one
    `kind` are equally smooth, and `width` is their prior standard deviation.
    """

    feature: Array
    mode: Array
    source: Array
    kind: Array
    width: Array


def _last_seen(features: int) -> Array:
    """For each hidden unit of the conditioner, the last feature that it depends on."""
    return np.repeat(np.arange(features - 1), int(np.clip(18 // max(1, features - 1), 2, 8)))


@functools.cache
def layout(features: int, waves: int) -> Layout:
    last_seen = _last_seen(features)
    sees = np.r_[-1, np.arange(features), last_seen]
    depth = np.r_[0, np.ones(features, int), np.full(len(last_seen), 2)]
    # With many features, the deeper inputs reach only the first modes: that keeps the count quadratic and small.
    modes = np.array([_MODES, _MODES, 2] if features <= 6 else [_MODES, 2, 1])[depth]
    allowed = (sees < np.arange(features)[:, None, None]) & (np.arange(_MODES)[:, None] < modes)
    feature, mode, source = np.nonzero(allowed)
    roughness, ripple = mode + depth[source], np.repeat([0, 1, 2], [features, waves // 2, waves // 2])
    width = np.r_[np.take(_MORPH_WIDTHS, roughness), np.take(_WEIGHT_WIDTHS, ripple)]
    return Layout(feature, mode, source, np.r_[roughness.clip(max=2), 3 + ripple], width)


def random_directions(generator: np.random.Generator, features: int, count: int) -> Array:
    """(features, count) unit vectors. With many features each involves only a few, as real structure does."""
    chosen = generator.random((features, count)).argsort(axis=0) < (
        features if features <= 6 else generator.integers(1, 4, count)
    )
    directions = generator.normal(size=(features, count)) * chosen
    return np.asarray(directions / np.linalg.norm(directions, axis=0))


@dataclass(frozen=True)
class Layers:
    """One member's hidden layers, as (features + 1, units) with the biases last."""

    conditioner: Array
    waves: Array

    @classmethod
    def draw(cls, features: int, generator: np.random.Generator, *, moves: bool) -> "Layers":
        """A weight that has no flow to share the work gets more units."""
        last_seen, count = _last_seen(features), 48 if moves else 160
        hidden = random_directions(generator, features, len(last_seen)) * (np.arange(features)[:, None] < last_seen)
        hidden[last_seen, np.arange(len(last_seen))] = 0.5
        hidden *= 0.9 / np.linalg.norm(hidden, axis=0)
        waves = random_directions(generator, features, count) * np.repeat([0.5, 1.1], count // 2)
        biases, phases = generator.uniform(-1.2, 1.2, len(last_seen)), generator.uniform(0, 2 * np.pi, count)
        return cls(np.vstack([hidden, biases]).astype(np.float32), np.vstack([waves, phases]).astype(np.float32))


class Inputs(NamedTuple):
    """All that depends on the source events alone, as (members, n, events): events run fastest, for SIMD."""

    units: Tensor
    conditions: Tensor
    waves: Tensor

    def rows(self, rows: slice | Tensor) -> "Inputs":
        return Inputs(*(each[..., rows] for each in self))


class Network:
    def __init__(self, layers: Sequence[Layers], device: torch.device) -> None:
        def tensor(values: Array | list[Array]) -> Tensor:
            return torch.as_tensor(np.asarray(values), device=device)

        self._conditioner, self._waves = (
            tensor([each.conditioner for each in layers]),
            tensor([each.waves for each in layers]),
        )
        self.features = self._waves.shape[1] - 1
        self.layout = layout(self.features, self._waves.shape[2])
        self.feature, self._mode, self._source = map(tensor, self.layout[:3])
        self._centres = _STEEPNESS * torch.linspace(-_REACH, _REACH, _UNITS, device=device)[:, None]
        angles = torch.linspace(-1, 1, _UNITS, device=device).acos()[:, None]
        self._patterns = 2 * (angles * torch.arange(2, _MODES, device=device)).cos()
        self._inverse = tensor(_inverse_table()).float()

    def inputs(self, z: Tensor) -> Inputs:
        """From (members, features, events) standardised source events."""
        z = z.clamp(-_FAR + 0.1, _FAR - 0.1)
        cell = (z * _STEPS).floor()
        index = cell.long() + _FAR * _STEPS
        units = torch.lerp(self._inverse[index], self._inverse[index + 1], z * _STEPS - cell)
        # Inputs level off, so that a stray event cannot take an extreme weight or scale.
        soft, biases = 4 * (z / 4).tanh(), self._conditioner[:, -1, :, None]
        hidden = _even_swish(biases + self._conditioner[:, :-1].mT @ z) - _even_swish((biases**2 + 0.5).sqrt())
        waves = (self._waves[:, -1, :, None] + self._waves[:, :-1].mT @ soft).cos()
        return Inputs(units, torch.cat([torch.ones_like(z[:, :1]), soft, hidden], 1), torch.cat([soft, waves], 1))

    def __call__(self, parameters: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Morphed events (members, features, events) and log weights, for (members, parameters)."""
        modes, arguments = self._conditioned(parameters, inputs)
        return modes[:, :, 0] + modes[:, :, 1].exp() * _logit_of_mean(arguments)[0], self._log_weights(
            parameters, inputs
        )

    def with_tangents(self, parameters: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """Also (members, flow parameters, events): how fast each parameter moves its own feature."""
        modes, arguments = self._conditioned(parameters, inputs)
        (core, units, rate), scale = _logit_of_mean(arguments), modes[:, :, 1].exp()
        by_bias = self._patterns.T @ (units * (1 - units)) * (scale * rate)[:, :, None]
        by_mode = torch.cat([torch.ones_like(core)[:, :, None], (scale * core)[:, :, None], by_bias], 2)
        tangents = by_mode[:, self.feature, self._mode] * inputs.conditions[:, self._source]
        return modes[:, :, 0] + scale * core, self._log_weights(parameters, inputs), tangents

    def _conditioned(self, parameters: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        layer = parameters.new_zeros(len(parameters), self.features, _MODES, inputs.conditions.shape[1])
        layer[:, self.feature, self._mode, self._source] = parameters[:, : len(self.feature)]
        modes = (layer.flatten(1, 2) @ inputs.conditions).unflatten(1, (self.features, _MODES))
        return modes, self._patterns @ modes[:, :, 2:] + inputs.units[:, :, None] - self._centres

    def _log_weights(self, parameters: Tensor, inputs: Inputs) -> Tensor:
        return (parameters[:, None, len(self.feature) :] @ inputs.waves)[:, 0]


@functools.cache
def _inverse_table() -> Array:
    """The argument a·u at which the untrained units return each z."""
    grid = torch.linspace(-_FAR - 10, _FAR + 10, 20_001, dtype=torch.float64)
    images = _logit_of_mean(grid - _STEEPNESS * torch.linspace(-_REACH, _REACH, _UNITS)[:, None])[0]
    return np.asarray(np.interp(np.linspace(-_FAR, _FAR, 2 * _FAR * _STEPS + 1), images.numpy(), grid.numpy()))


def _logit_of_mean(arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Over the units' axis. Also the units, and the result's derivative by their sum."""
    # Each side is summed apart, as 1 − σ loses the upper tail in float32.
    units, rest = arguments.sigmoid(), (-arguments).sigmoid().sum(-2).clamp(min=1e-30)
    total = units.sum(-2).clamp(min=1e-30)
    return (total / rest).log(), units, 1 / total + 1 / rest


def _even_swish(values: Tensor) -> Tensor:
    """The paper's activation, less the linear part that the conditioner already has."""
    return torch.nn.functional.silu(1.5 * values) - 0.75 * values
