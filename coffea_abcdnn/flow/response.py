"""How a trained member answers a small change of its training events, without training again.

Events with the shares s of a sample's weight, added to it, change its embedding to first order by

    δμ = Σ s (φ(y) − μ)  for the target,        δμ(θ) = Σ s w(z; θ) (φ(T(z; θ)) − μ(θ)) / ⟨w(z; θ)⟩  for the source.

One Gauss-Newton step on the change of the residuals, δr = L⁻¹ (δμ − δμ(θ)), then gives δβ. The preprocessing, the
standardisation and the prior's widths stay as they were trained.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array, Floats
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
        losses: Each target cell's loss, by the cell's number.
        parameters: θ in those cells, as (cells, members, parameters).
        pooled: Whether the whole source is morphed into each cell.
    """

    network: Network
    standardisations: Sequence[Standardisation]
    members: Sequence[int]
    ensemble_size: int
    losses: dict[int, MMD]
    parameters: Tensor
    pooled: bool

    def __call__(self, changes: Sequence[Change]) -> list[Tensor]:
        """Each cell's δr, as (members, n, changes)."""
        losses = list(self.losses.values())
        flows = [loss.flow_embedding(each) for loss, each in zip(losses, self.parameters, strict=True)]
        columns = [flow.mean.new_zeros(*flow.mean.shape[:2], len(changes)) for flow in flows]
        for number, change in enumerate(changes):
            pool = self._source(change.source, None) if change.source and self.pooled else None
            for (cell, loss), flow, column in zip(self.losses.items(), flows, columns, strict=True):
                if change.target:
                    column[..., number] += loss.target_change(*self._target(change.target, cell))
                if change.source:
                    column[..., number] -= loss.source_change(flow, *(pool or self._source(change.source, cell)))
        return [loss.whitened(column) for loss, column in zip(losses, columns, strict=True)]

    def _target(self, added: AddedEvents, cell: int) -> tuple[Tensor, Tensor]:
        """One cell's added target events: their centred (members, features, events) points, and their shares."""
        rows, shares = self._shared_out(added, cell)
        return self._tensor((added.events.points[rows] - self.standardisations[0].mean).mT), shares

    def _source(self, added: AddedEvents, cell: int | None) -> tuple[Inputs, Tensor]:
        """The added source events of one cell, or of all: the network's inputs, and their shares."""
        (rows, shares), events = self._shared_out(added, cell), added.events
        pairs = zip(self.standardisations, rows, strict=True)
        z = np.array([each.forward(events.points[own], events.cells[own]) for each, own in pairs])
        return self.network.inputs(self._tensor(z)), shares

    def _shared_out(self, added: AddedEvents, cell: int | None) -> tuple[Array, Tensor]:
        """Each member's rows, and shares that stand for all members' rows, as (members, events) padded with zeros."""
        inside = np.arange(len(added.noise)) if cell is None else np.flatnonzero(added.events.cells == cell)
        takers = added.members(self.ensemble_size)[inside]
        parts = [inside[takers == member] for member in self.members]
        rows, shares = (
            np.zeros((len(parts), max(map(len, parts))), np.intp),
            np.zeros((len(parts), max(map(len, parts)))),
        )
        for number, own in enumerate(parts):
            rows[number, : len(own)], shares[number, : len(own)] = own, added.events.weights[own] * self.ensemble_size
        return rows, self._tensor(shares)

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), dtype=torch.float32, device=self.parameters.device)
