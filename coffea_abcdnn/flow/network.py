"""A neural autoregressive flow with deep sigmoidal units (Eqs. 6 and 7 of the paper), and an event weight.

    yᵢ = sᵢ + exp(rᵢ) · logit( (1/K) Σₖ σ(a uᵢ − a cₖ + bᵢₖ) ),        ln w = v · h(z)

The shift sᵢ, the log scale rᵢ and the amplitudes pᵢⱼ of the biases bᵢₖ = A Σⱼ pᵢⱼ Tⱼ(cₖ / reach), with the Chebyshev
polynomials T₂, T₃, …, are the "modes" of feature i. Each is a linear function of the conditioner's inputs, which depend
on z₁ … zᵢ₋₁ alone, so yᵢ rises with zᵢ whatever the parameters are. uᵢ is zᵢ sent through the inverse of the sigmoids
at b = 0, which makes zero parameters the identity.

The conditioner's hidden layer and the basis h are random and fixed. The parameters θ are the coefficients of the modes
and v. Every tensor's first axis runs over the members of an ensemble, and its second over the cells of the grid. Inputs
that all cells share have the length 1 there.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.constants import Architecture

__all__ = ["HiddenLayers", "Inputs", "Layout", "Network", "random_directions"]


class Layout(NamedTuple):
    """What each parameter does. The flow's come first, and then the weight's.

    Attributes:
        feature: For each flow parameter, the feature that it moves.
        mode: The mode that it adds to: 0 is the shift, 1 the log scale, and the rest are the bias patterns.
        condition: The conditioner's input that it multiplies: 0 is the constant, then the features, then hidden units.
        depth: 0, 1 or 2, for those three kinds of input.
        band: For each weight parameter, 0 if its basis function is linear, 1 if a slow cosine and 2 if a fast one.
    """

    feature: Array
    mode: Array
    condition: Array
    depth: Array
    band: Array

    @property
    def size(self) -> int:
        """The number of parameters."""
        return len(self.feature) + len(self.band)


def random_directions(generator: np.random.Generator, features: int, count: int) -> Array:
    """(features, count) random unit vectors. With many features each involves one to three, as real structure does."""
    ranks = generator.random((features, count)).argsort(axis=0)
    involved = features if features <= constants.ARCHITECTURE.few_features else generator.integers(1, 4, count)
    directions = generator.normal(size=(features, count)) * (ranks < involved)
    return np.asarray(directions / np.linalg.norm(directions, axis=0))


@dataclass(frozen=True)
class HiddenLayers:
    """One member's random layers, each as (features + 1, units) with the biases in the last row.

    Attributes:
        conditioner: The conditioner's hidden units. Equally many end at each feature but the last.
        weight_basis: The frequencies and phases of the cosines in h. The first half are the slow ones.
    """

    conditioner: Array
    weight_basis: Array

    @classmethod
    def draw(cls, features: int, generator: np.random.Generator, *, moves: bool) -> "HiddenLayers":
        """Random layers for a flow that `moves` events, or for one that only weights them."""
        each = int(np.clip(constants.HIDDEN_UNITS // max(1, features - 1), 2, 8))
        last_seen = np.repeat(np.arange(features - 1), each)
        count = constants.WEIGHT_FEATURES if moves else constants.WEIGHT_FEATURES_ALONE
        hidden = random_directions(generator, features, len(last_seen)) * (np.arange(features)[:, None] < last_seen)
        hidden[last_seen, np.arange(len(last_seen))] = 0.5
        # With these sizes each unit bends within the bulk of a standard normal input.
        hidden *= 0.9 / np.linalg.norm(hidden, axis=0)
        cosines = random_directions(generator, features, count) * np.repeat(constants.WEIGHT_FREQUENCIES, count // 2)
        biases, phases = generator.uniform(-1.2, 1.2, len(last_seen)), generator.uniform(0, 2 * np.pi, count)
        return cls(np.vstack([hidden, biases]).astype(np.float32), np.vstack([cosines, phases]).astype(np.float32))


class Inputs(NamedTuple):
    """All that depends on the source events and not on θ, as (members, cells, n, events).

    Attributes:
        arguments: a uᵢ.
        conditions: The conditioner's inputs: 1, the soft-clamped features, and the hidden units.
        weight_basis: h: the soft-clamped features, and random cosines of them.
    """

    arguments: Tensor
    conditions: Tensor
    weight_basis: Tensor


class Network:
    """The flows of several members, evaluated as one batch. It holds no trained parameters."""

    def __init__(self, architecture: Architecture, layers: Sequence[HiddenLayers], device: torch.device) -> None:
        self._architecture = architecture
        self._conditioner = torch.as_tensor(np.array([[each.conditioner] for each in layers]), device=device)
        self._cosines = torch.as_tensor(np.array([[each.weight_basis] for each in layers]), device=device)
        self.features = self._cosines.shape[2] - 1
        self.layout = _layout(architecture, self.features, self._conditioner.shape[3], self._cosines.shape[3])
        self.feature, self._mode, self._condition = (torch.as_tensor(each, device=device) for each in self.layout[:3])
        self._modes = architecture.modes[0]
        self._centres = _centres(architecture, device)
        angles = torch.linspace(-1, 1, architecture.units, device=device).acos()[:, None]
        self._patterns = architecture.bias_amplitude * (angles * torch.arange(2, self._modes, device=device)).cos()
        self._inverse = torch.as_tensor(_inverse_table(architecture), device=device).float()

    def inputs(self, z: Tensor) -> Inputs:
        """The fixed layers' outputs, for (members, cells, features, events) standardised source events z.

        The soft clamp is L tanh(z / L). A hidden unit is f(s (b + W·z)) − f(s √(b² + v)), where s is `swish_slope` and
        f the even part of the paper's swish: the conditioner already has the linear part. The second term is about
        the mean of the first.
        """
        own = self._architecture
        z = z.clamp(-own.hard_clamp + 0.1, own.hard_clamp - 0.1)
        entry = (z * own.table_steps).floor()
        index = entry.long() + own.hard_clamp * own.table_steps
        arguments = torch.lerp(self._inverse[index], self._inverse[index + 1], z * own.table_steps - entry)
        soft, biases = own.soft_clamp * (z / own.soft_clamp).tanh(), self._conditioner[:, :, -1, :, None]
        hidden = _even_swish(own.swish_slope * (biases + self._conditioner[:, :, :-1].mT @ z))
        hidden -= _even_swish(own.swish_slope * (biases**2 + own.swish_variance).sqrt())
        cosines = (self._cosines[:, :, :-1].mT @ soft).add_(self._cosines[:, :, -1, :, None]).cos_()
        conditions = torch.cat([torch.ones_like(z[:, :, :1]), soft, hidden], 2)
        return Inputs(arguments, conditions, torch.cat([soft, cosines], 2))

    def __call__(self, parameters: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """y as (members, cells, features, events) and ln w with 1 for features, for (members, cells, parameters) θ."""
        modes, arguments = self._condition_on(parameters, inputs)
        images = modes[..., 0, :] + modes[..., 1, :].exp() * _logit_of_mean(arguments)[0]
        return images, self._log_weights(parameters, inputs)

    def with_derivatives(self, parameters: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """y, ln w, and ∂yᵢ/∂θₚ as (members, cells, flow parameters, events), where i is the feature that θₚ moves.

        With q the logit, ∂y/∂s = 1, ∂y/∂r = eʳ q, and ∂y/∂bₖ = eʳ σₖ (1 − σₖ) · ∂q/∂Σσ.
        """
        modes, arguments = self._condition_on(parameters, inputs)
        (logit, sigmoids, slope), scale = _logit_of_mean(arguments), modes[..., 1, :].exp()
        by_pattern = self._patterns.T @ (sigmoids * (1 - sigmoids)) * (scale * slope)[..., None, :]
        by_mode = torch.cat([torch.stack([torch.ones_like(logit), scale * logit], -2), by_pattern], -2)
        derivatives = by_mode.flatten(2, 3).index_select(2, self.feature * self._modes + self._mode)
        derivatives *= inputs.conditions.index_select(2, self._condition)
        return modes[..., 0, :] + scale * logit, self._log_weights(parameters, inputs), derivatives

    def _condition_on(self, parameters: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The modes, and the sigmoids' arguments a uᵢ − a cₖ + bᵢₖ, as (..., features, modes or K, events)."""
        layer = parameters.new_zeros(*parameters.shape[:2], self.features, self._modes, inputs.conditions.shape[2])
        layer[:, :, self.feature, self._mode, self._condition] = parameters[..., : len(self.feature)]
        modes = (layer.flatten(2, 3) @ inputs.conditions).unflatten(2, (self.features, self._modes))
        return modes, (self._patterns @ modes[..., 2:, :]).add_(inputs.arguments[..., None, :]).sub_(self._centres)

    def _log_weights(self, parameters: Tensor, inputs: Inputs) -> Tensor:
        """v · h(z)."""
        return parameters[:, :, None, len(self.feature) :] @ inputs.weight_basis


@functools.cache
def _layout(architecture: Architecture, features: int, hidden_units: int, cosines: int) -> Layout:
    """A parameter for each feature, mode and conditioner input that sees only earlier features."""
    last_seen = np.r_[-1, np.arange(features), np.repeat(np.arange(features - 1), hidden_units // max(1, features - 1))]
    depth = np.repeat([0, 1, 2], [1, features, hidden_units])
    modes = np.array(architecture.modes if features <= architecture.few_features else architecture.sparse_modes)
    allowed = (last_seen < np.arange(features)[:, None, None]) & (np.arange(modes[0])[:, None] < modes[depth])
    feature, mode, condition = np.nonzero(allowed)
    band = np.repeat([0, 1, 2], [features, cosines // 2, cosines // 2])
    return Layout(feature, mode, condition, depth[condition], band)


def _centres(architecture: Architecture, device: torch.device) -> Tensor:
    """a cₖ, as (K, 1)."""
    centres = torch.linspace(-architecture.reach, architecture.reach, architecture.units, device=device)
    return architecture.steepness * centres[:, None]


@functools.cache
def _inverse_table(architecture: Architecture) -> Array:
    """The a u that solves logit((1/K) Σₖ σ(a u − a cₖ)) = z, on an even grid of z."""
    far = architecture.hard_clamp
    arguments = torch.linspace(-far - 10, far + 10, 20_001, dtype=torch.float64, device="cpu")
    images = _logit_of_mean(arguments - _centres(architecture, arguments.device))[0]
    grid = np.linspace(-far, far, 2 * far * architecture.table_steps + 1)
    return np.asarray(np.interp(grid, images.numpy(), arguments.numpy()))


def _logit_of_mean(arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q = logit((1/K) Σₖ σ(xₖ)) over the last axis but one, each σ(xₖ), and ∂q/∂Σσ."""
    # Σσ and Σ(1 − σ) are summed apart, as 1 − σ loses the upper tail in float32.
    sigmoids, rest = arguments.sigmoid(), (-arguments).sigmoid().sum(-2).clamp(min=1e-30)
    total = sigmoids.sum(-2).clamp(min=1e-30)
    return (total / rest).log(), sigmoids, 1 / total + 1 / rest


def _even_swish(values: Tensor) -> Tensor:
    """x σ(x) − x/2."""
    return torch.nn.functional.silu(values) - 0.5 * values
