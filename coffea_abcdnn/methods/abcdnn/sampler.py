"""Make predicted events from trained flows: the nominal ones, and the variations for their uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, concatenate, take
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.ensemble import FlowEnsemble
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.methods.abcd.controls import ControlValues
from coffea_abcdnn.methods.abcd.normalisation import Normalisation
from coffea_abcdnn.methods.abcd.randomness import assign, drawn_cells, event_hashes, uniforms
from coffea_abcdnn.methods.abcd.target import labels
from coffea_abcdnn.methods.abcdnn.chain import FlowChain
from coffea_abcdnn.methods.abcdnn.response import ScaledArray
from coffea_abcdnn.methods.abcdnn.shape import EnsembleShape, Images, VariedEvents

__all__ = ["Flows", "Sampler"]

_GOLDEN = (5**0.5 - 1) / 2  # its multiples are evenly spread modulo 1, so the members send a row to different cells
_PILOT_ROWS = 2000
_FARTHEST = 6e4  # standard deviations that float16 can hold


@dataclass(frozen=True)
class Flows:
    """One member of each ensemble of a chain, each with a change δβ of its coefficients, on some device."""

    ensembles: Sequence[FlowEnsemble]
    member: int
    changes: Sequence[Array | float]
    device: torch.device

    def __call__(self, raw: Array, points: Array, noise: Floats, origins: Array, cells: Array) -> tuple[Floats, Floats]:
        """Send events from the cells `origins` to `cells`: the first flow moves them, and any other corrects them.

        Args:
            raw: Their (events, features).
            points: The same, preprocessed for the first flow.
            noise: The uniform numbers that they are preprocessed with.
            origins: Their own cells.
            cells: Their destinations.

        Returns:
            Their images in the last flow's coordinates, and factors on their weights.
        """
        first, *others = self.ensembles
        points, factors = first.morph(self.member, points, origins, cells, self.changes[0], self.device)
        for ensemble, change in zip(others, self.changes[1:], strict=True):
            moved = np.stack(first.preprocessor.inverse(points), axis=1) if first.moves else raw
            entering = ensemble.preprocessor.forward(moved, noise)
            points, correction = ensemble.morph(self.member, entering, cells, cells, change, self.device)
            factors = factors * correction
        return points, factors


class Sampler:
    """Sends a chain's source events through its flows.

    Attributes:
        chain: The flows and their source.
        source: The source, as the flow sees it.
        controls: Gives predicted events their control variables.
        members: The size of the ensemble.
        moves: Whether events are moved, or only weighted.
    """

    def __init__(self, chain: FlowChain) -> None:
        self.chain, self._ensembles, self._grid = chain, [fit.ensemble for fit in chain.fits], chain.inputs.grid.fine
        self.source = Events.of(chain.source, chain.inputs.features, self._grid)
        self.controls = ControlValues(self._grid, chain.source)
        self.members, self.moves = len(self._ensembles[0].members), self._ensembles[0].moves
        self._generator, self._device = np.random.default_rng((*chain.options.seed, 0, 0)), chain.options.local_device
        if chain.source_is_data:
            hashes = event_hashes(chain.source, chain.inputs.features, self._grid, chain.options.seed)
            self._noise, self._pick = uniforms(hashes, 2)
        else:  # A shift changes the simulation's values, and not its rows.
            self._noise, self._pick = self._generator.random((2, len(self.source.cells)))
        self._points = self._ensembles[0].preprocessor.forward(self.source.points, self._noise)

    def flows(self, member: int) -> Flows:
        """One member as it was trained."""
        return Flows(self._ensembles, member, [0.0] * len(self._ensembles), self._device)

    def morph(self, flows: Flows, rows: Array, cells: Array) -> tuple[Floats, Floats]:
        """The images of some source rows in `cells`, in the last flow's coordinates, and factors on their weights."""
        return flows(self.source.points[rows], self._points[rows], self._noise[rows], self.source.cells[rows], cells)

    def sample(self, shares: Floats, count: int) -> tuple[Columns, Columns]:
        """Up to `count` source events, and their images at a total weight of 1. `shares` is by refined cell."""
        parts = np.array_split(np.arange(min(count, len(self._pick))), min(self.members, 8))
        images = concatenate(self._events(self.flows(member), rows, shares) for member, rows in enumerate(parts))
        return take(self.chain.source, np.concatenate(parts)), {**images, WEIGHT: images[WEIGHT] / len(parts)}

    def shape(self, normalisation: Normalisation, rows: int) -> EnsembleShape:
        """A signal region's events, in about `rows` rows, and their statistical and extrapolation variations."""
        shares, size = normalisation.by_cell(self._grid.size), len(self._pick)
        each = min(size, max(rows // self.members, constants.LEAST_MEMBER_ROWS))
        sources = (np.arange(self.members * each) % size).astype(np.int32).reshape(self.members, each)
        table = concatenate(self._events(self.flows(member), own, shares) for member, own in enumerate(sources))
        table |= take(labels(self.chain.source), sources.ravel())

        length = min(each, rows // constants.ROWS_FOR_EACH_VARIED_ROW, constants.MOST_VARIED_ROWS)
        noise = self._generator.normal(size=(constants.BOOTSTRAP_REPLICAS, len(normalisation.statistical)))
        statistical = self._varied("bootstrap", normalisation, noise @ normalisation.statistical, sources, length)
        both_ways = np.outer(np.resize([1, -1], constants.PRIOR_DRAWS), normalisation.extrapolation)
        extrapolation = self._varied("prior", normalisation, both_ways, sources, length)
        return EnsembleShape(table, sources.ravel(), self.members, self.moves, statistical, extrapolation)

    def _varied(
        self,
        kind: Literal["bootstrap", "prior"],
        normalisation: Normalisation,
        share_changes: Floats,
        sources: Array,
        length: int,
    ) -> VariedEvents:
        """A variation for each row of `share_changes`, each on `length` of one member's nominal rows `sources`."""
        shares, each = normalisation.by_cell(self._grid.size), sources.shape[1]
        gain = self._gain(self._changed(kind, 0, 0, 1), sources[0, :_PILOT_ROWS], shares)
        images, factors, starts = [], [], []
        for number, change in enumerate(share_changes):
            case, member = divmod(number, self.members)
            first, changed = case * length % (each - length + 1), normalisation.by_cell(self._grid.size, change)
            flows, rows = self._changed(kind, member, case, gain), sources[member, first : first + length]
            points, _, weight = self._sent(flows, rows, shares, shares + gain * changed)
            images.append(points.clip(-_FARTHEST, _FARTHEST).astype(np.float16))
            factors.append(weight)
            starts.append(member * each + first)
        moved = (
            Images(self.chain.inputs.features, np.concatenate(images), self._ensembles[-1].preprocessor)
            if self.moves
            else None
        )
        weights = {WEIGHT: ScaledArray.of(np.concatenate(factors)).values}
        return VariedEvents(weights, np.array(starts), gain, moved)

    def _changed(self, kind: Literal["bootstrap", "prior"], member: int, case: int, gain: float) -> Flows:
        """A member with `gain` times one of its bootstrap replicas or prior draws."""
        fits, statistical = [fit.members[member] for fit in self.chain.fits], kind == "bootstrap"
        changes = [gain * (fit.bootstrap if statistical else fit.prior)[case] for fit in fits]
        ensembles = [each.fluctuated(self._generator, gain * statistical) for each in self._ensembles]
        return replace(self.flows(member), ensembles=ensembles, changes=changes)

    def _gain(self, pilot: Flows, rows: Array, shares: Floats) -> float:
        """The factor that makes a variation like `pilot` move the events by a fixed distance."""
        if not self.moves:
            return 1.0
        cells = assign(shares, self._picks(pilot.member, rows), constants.EVEN_CELL_SHARE)[1]
        (before, old), (after, new) = (self.morph(each, rows, cells) for each in (self.flows(pilot.member), pilot))
        metric = self._ensembles[-1].members[pilot.member].standardisation.matrix
        distance = np.sqrt(np.square((after - before) @ metric).mean() + np.log(new / old).var())
        return float(np.clip(constants.VARIATION_DISTANCE / (distance + 1e-9), 1, constants.MOST_VARIATION_GAIN))

    def _picks(self, member: int, rows: Array) -> Floats:
        return np.asarray((self._pick[rows] + member * _GOLDEN) % 1, np.float64)

    def _events(self, flows: Flows, rows: Array, shares: Floats) -> Columns:
        """A predicted event for each of the source's `rows`, at a total weight of 1."""
        (points, cells, weight), features = self._sent(flows, rows, shares, shares), self.chain.inputs.features
        table = take({name: self.chain.source[name] for name in self.chain.inputs.columns}, rows)
        if self.moves:
            table |= zip(features, self._ensembles[-1].preprocessor.inverse(points), strict=True)
        table |= self.controls(table, cells, np.modf(self._picks(flows.member, rows) * 2**16)[0])
        return {**table, WEIGHT: weight.astype(np.float32)}

    def _sent(self, flows: Flows, rows: Array, shares: Floats, wanted: Floats) -> tuple[Floats, Array, Floats]:
        """The image, the cell and the weight of each of the source's `rows`, at a total weight of 1.

        Cells are drawn by `shares`, so that a variation matches the nominal row for row, and are weighted to `wanted`.
        A row that is not moved is sent to every cell, and takes the sum of its weights there.
        """
        pick = self._picks(flows.member, rows)
        pairs, cells, _ = assign(shares, pick, constants.EVEN_CELL_SHARE, one_cell=self.moves)
        points, factors = self.morph(flows, rows[pairs], cells)
        weight = factors * self.source.weights[rows[pairs]]
        sums = np.bincount(cells, weight, len(shares))
        weight *= np.divide(wanted, sums, out=np.zeros(len(sums)), where=sums > 0)[cells]
        if not self.moves:
            cells = drawn_cells(np.flatnonzero(shares), weight.reshape(-1, len(rows)), pick)
        return points, cells, np.bincount(pairs, weight, len(rows)) / weight.sum()
