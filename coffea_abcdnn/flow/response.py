"""How a trained member answers a small change of its training events, without training again.

Events with the shares s of a sample's weight, added to it, change its embedding to first order by

    δμ = Σ s (φ(y) − μ)  for the target,        δμ(θ) = Σ s ρ(z; θ) (φ(T(z; θ)) − μ(θ)) / ⟨ρ(z; θ)⟩  for the source.

One Gauss-Newton step on the change of the residuals, δr = L⁻¹ (δμ − δμ(θ)), then gives δβ. The preprocessing, the
standardisation and the prior's widths stay as they were trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array, Floats, runs
from coffea_abcdnn.flow.embedding import as_float32
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.mmd import MMD
from coffea_abcdnn.flow.network import Inputs, Network
from coffea_abcdnn.flow.preprocessor import Preprocessor
from coffea_abcdnn.flow.standardisation import Standardisation

__all__ = ["AddedEvents", "Change", "ResidualChanges"]


@dataclass(frozen=True)
class AddedEvents:
    """Signed events that are added to a sample.

    Attributes:
        events: Their weights are shares: of their cell's total weight, or of the whole weight of a pooled source.
        noise: A uniform number for each. An event and its varied copy have the same one, so that they cancel.
    """

    events: Events
    noise: Floats

    def preprocessed(self, preprocessor: Preprocessor) -> "AddedEvents":
        """In the flow's coordinates."""
        points = preprocessor.forward(self.events.points, self.noise)
        return replace(self, events=replace(self.events, points=points))

    def members(self, count: int) -> Array:
        """The one of `count` members that takes each event. The response is linear, so they can share the work."""
        return (self.noise * count).astype(int)


@dataclass(frozen=True)
class Change:
    """What one perturbation adds to a flow's target and to its source."""

    target: AddedEvents | None = None
    source: AddedEvents | None = None

    def preprocessed(self, preprocessor: Preprocessor) -> "Change":
        """In the flow's coordinates."""
        return Change(*(each and each.preprocessed(preprocessor) for each in (self.target, self.source)))


@dataclass(frozen=True)
class ResidualChanges:
    """Computes δr for a batch of trained members.

    Attributes:
        network: Their network.
        standardisations: Each one's linear maps.
        members: Each one's number in the ensemble.
        ensemble_size: The number of members in the whole ensemble.
        loss: Their loss.
        cells: The numbers of its cells.
        parameters: θ in those cells, as (members, cells, parameters).
        pooled: Whether the whole source is morphed into each cell.
    """

    network: Network
    standardisations: Sequence[Standardisation]
    members: Sequence[int]
    ensemble_size: int
    loss: MMD
    cells: Array
    parameters: Tensor
    pooled: bool

    def __call__(self, changes: Sequence[Change]) -> Tensor:
        """δr, as (members, cells, n, changes)."""
        loss, flow, differences = self.loss, self.loss.flow_embedding(self.parameters), []
        for change in changes:
            difference = torch.zeros_like(flow.mean)
            if change.source and self.pooled:
                difference -= loss.source_change(flow, slice(None), *self._source(change.source, None))
            for own, cell in zip(runs(len(self.cells), 1), self.cells.tolist(), strict=True):
                if change.target:
                    difference[:, own] += loss.target_change(own, *self._target(change.target, cell))
                if change.source and not self.pooled:
                    difference[:, own] -= loss.source_change(flow, own, *self._source(change.source, cell))
            differences.append(difference)
        return loss.whitened(torch.cat(differences, 2))

    def _target(self, added: AddedEvents, cell: int) -> tuple[Tensor, Tensor]:
        """One cell's added target events: their centred (members, 1, features, events) points, and their shares."""
        rows, shares = self._shared_out(added, cell)
        points = added.events.points[rows] - self.standardisations[0].mean
        return as_float32(points.mT[:, None], self.parameters.device), shares

    def _source(self, added: AddedEvents, cell: int | None) -> tuple[Inputs, Tensor]:
        """The added source events of one cell, or of all: the network's inputs, and their shares."""
        (rows, shares), events = self._shared_out(added, cell), added.events
        pairs = zip(self.standardisations, rows, strict=True)
        z = np.array([[each.forward(events.points[own], events.cells[own])] for each, own in pairs])
        return self.network.inputs(as_float32(z, self.parameters.device)), shares

    def _shared_out(self, added: AddedEvents, cell: int | None) -> tuple[Array, Tensor]:
        """Each member's (members, events) rows, and shares that stand for all members' rows, padded with zeros."""
        inside = np.arange(len(added.noise)) if cell is None else np.flatnonzero(added.events.cells == cell)
        takers = added.members(self.ensemble_size)[inside]
        parts = [inside[takers == member] for member in self.members]
        rows = np.zeros((len(parts), max(map(len, parts))), np.intp)
        shares = np.zeros(rows.shape)
        for number, own in enumerate(parts):
            rows[number, : len(own)], shares[number, : len(own)] = own, added.events.weights[own] * self.ensemble_size
        return rows, as_float32(shares[:, None, None], self.parameters.device)
