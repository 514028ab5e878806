"""A trained ensemble of flows, and how it morphs events."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from coffea_abcdnn.core.columns import Array, Floats, runs
from coffea_abcdnn.flow.constants import Architecture
from coffea_abcdnn.flow.embedding import as_float32
from coffea_abcdnn.flow.network import HiddenLayers, Network
from coffea_abcdnn.flow.preprocessor import Preprocessor
from coffea_abcdnn.flow.residual_weights import ResidualWeights
from coffea_abcdnn.flow.standardisation import Standardisation

__all__ = ["CPU", "FlowEnsemble", "Member", "one_thread"]

CPU = torch.device("cpu")
_CPU_BATCH, _GPU_BATCH = 4096, 2**19  # events that fit a CPU's cache, and that fill a GPU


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
        self,
        member: int,
        points: Array,
        origins: Array,
        destinations: Array,
        change: Array | float = 0.0,
        device: torch.device = CPU,
    ) -> tuple[Floats, Floats]:
        """Send events through one member.

        Args:
            member: Its number.
            points: Preprocessed (events, features).
            origins: The cell c that each event comes from.
            destinations: The cell c' that each is sent to.
            change: δβ, added to the member's coefficients.
            device: Where the network is evaluated.

        Returns:
            The images, still in preprocessed coordinates, and factors on the events' weights, not yet normalised.
        """
        own, order = self.members[member], np.argsort(destinations.astype(np.int16), kind="stable")
        z = own.standardisation.forward(points.take(order, 0), origins[order])
        outputs = np.empty((len(z) + 1, len(order)), np.float32)
        outputs[:, order] = self._evaluated(own, z, np.bincount(destinations), change, device)
        y, log_weights = outputs[:-1], outputs[-1]
        images, factors = own.standardisation.inverse(y), np.exp(log_weights.astype(np.float64))
        if self.bulk is not None:
            low, high = self.bulk.T
            mirrored = images + 2 * ((low - images).clip(min=0) - (images - high).clip(min=0))
            images = np.where((points < low) | (points > high), points, mirrored.clip(low, high))
        for each in self.residual_weights:
            factors *= each.factors(images, destinations)
        return images, factors

    def _evaluated(self, own: Member, z: Array, counts: Array, change: Array | float, device: torch.device) -> Array:
        """y and then ln w, as (features + 1, events), for events z that are sorted by cell and have these `counts`."""
        with one_thread(), torch.inference_mode():
            network, batch = (
                Network(self.architecture, [own.layers], device),
                _CPU_BATCH if device == CPU else _GPU_BATCH,
            )
            parameters = as_float32(self.design[: len(counts)] @ (own.coefficients + change), device)
            outputs = [torch.empty(len(z) + 1, 0, device=device)]
            for theta, events in zip(parameters, as_float32(z, device).split(counts.tolist() or [0], 1), strict=False):
                for rows in runs(events.shape[1], batch):
                    moved = network(theta[None, None], network.inputs(events[None, None, :, rows]))
                    outputs.append(torch.cat(moved, 2)[0, 0])
            return np.asarray(torch.cat(outputs, 1).cpu().numpy())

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
