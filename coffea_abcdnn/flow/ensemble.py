"""A trained ensemble of flows, and how it morphs events."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.flow.constants import Architecture
from coffea_abcdnn.flow.network import HiddenLayers, Network
from coffea_abcdnn.flow.preprocessor import Preprocessor
from coffea_abcdnn.flow.residual_weights import ResidualWeights
from coffea_abcdnn.flow.standardisation import Standardisation

__all__ = ["FlowEnsemble", "Member", "one_thread"]

_BATCH = 8192  # events that fit a CPU's cache


@dataclass(frozen=True)
class Member:
    """One trained flow.

    Attributes:
        layers: Its random layers.
        standardisation: Its linear maps, which include its order of the features.
        coefficients: β, as (terms, parameters).
    """

    layers: HiddenLayers
    standardisation: Standardisation
    coefficients: Array


@dataclass(frozen=True)
class FlowEnsemble:
    """The paper's transformation T(x'; x | c'; c), as several flows that differ in their random parts.

    Attributes:
        preprocessor: The map to the flow's coordinates and back.
        architecture: The network's constants.
        design: The design matrix D, as (cells, terms).
        members: The flows.
        moves: False if the flows are the identity, and events are only weighted.
        residual_weights: Further weights, for the features that need them.
        bulk: (features, 2): the range of each coordinate that is not a rare default value, or None if none has any.
            An event keeps such a value, and no other event takes it.
    """

    preprocessor: Preprocessor
    architecture: Architecture
    design: Floats
    members: tuple[Member, ...]
    moves: bool
    residual_weights: tuple[ResidualWeights, ...] = ()
    bulk: Floats | None = None

    def morph(
        self, member: int, points: Array, origins: Array, destinations: Array, change: Array | float = 0.0
    ) -> tuple[Floats, Floats]:
        """Send events through one member.

        Args:
            member: Its number.
            points: Preprocessed (events, features).
            origins: The cell c that each event comes from.
            destinations: The cell c' that each is sent to.
            change: δβ, added to the member's coefficients.

        Returns:
            The images, still in preprocessed coordinates, and factors on the events' weights, not yet normalised.
        """
        own = self.members[member]
        z = own.standardisation.forward(points, origins)
        y, log_weights = np.empty_like(z), np.empty(len(points), np.float32)
        with one_thread(), torch.inference_mode():
            network = Network(self.architecture, [own.layers], torch.device("cpu"))
            for cell in np.flatnonzero(np.bincount(destinations)):
                parameters = torch.as_tensor(self.design[cell] @ (own.coefficients + change)).float()[None]
                chosen = np.flatnonzero(destinations == cell)
                for rows in np.split(chosen, range(_BATCH, len(chosen), _BATCH)):
                    moved, logs = network(parameters, network.inputs(torch.as_tensor(z.take(rows, 1))[None]))
                    y[:, rows], log_weights[rows] = moved[0].numpy(), logs[0].numpy()
        images, factors = own.standardisation.inverse(y), np.exp(log_weights.astype(np.float64))
        if self.bulk is not None:
            low, high = self.bulk.T
            mirrored = images + 2 * ((low - images).clip(min=0) - (images - high).clip(min=0))
            images = np.where((points < low) | (points > high), points, mirrored.clip(low, high))
        for each in self.residual_weights:
            factors *= each.factors(images, destinations)
        return images, factors

    def fluctuated(self, generator: np.random.Generator, gain: float) -> "FlowEnsemble":
        """With the residual weights moved at random, by `gain` times their errors."""
        return replace(self, residual_weights=tuple(each.fluctuated(generator, gain) for each in self.residual_weights))


@contextmanager
def one_thread() -> Iterator[int]:
    """Run torch on one thread, and give the number that it had.

    Its threads wait for each other after every small operation, which on a busy machine takes many
    times as long as one thread alone.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)
