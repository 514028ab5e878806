"""One layout's trained members, and the predictions that they make: by moving events, by weighting them, or both."""

from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from coffea_abcdnn.core.binning import thinned
from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, effective_size, weights
from coffea_abcdnn.core.prediction import Prediction, Response, Shape
from coffea_abcdnn.core.regions import in_cells
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.fit import FitOptions
from coffea_abcdnn.methods.abcd.classifier import CellClassifier
from coffea_abcdnn.methods.abcd.correlation import with_correlation
from coffea_abcdnn.methods.abcd.normalisation import Normalisation, cell_sums, normalise
from coffea_abcdnn.methods.abcdnn.blend import BlendedResponse, blended
from coffea_abcdnn.methods.abcdnn.chain import fit_chain
from coffea_abcdnn.methods.abcdnn.inputs import Inputs
from coffea_abcdnn.methods.abcdnn.linearisation import flow_responses
from coffea_abcdnn.methods.abcdnn.perturbations import Perturbations
from coffea_abcdnn.methods.abcdnn.reweighting import Reweighting
from coffea_abcdnn.methods.abcdnn.sampler import Sampler
from coffea_abcdnn.methods.abcdnn.settings import Source

__all__ = ["Predictor"]


class Predictor:
    """Predicts the signal regions of one layout. Each part is trained when it is first needed.

    Attributes:
        inputs: What it learns from.
    """

    def __init__(
        self,
        inputs: Inputs,
        options: FitOptions,
        perturbations: Perturbations,
        *,
        source: Source,
        simulated_yield: bool,
        rows: int,
    ) -> None:
        """`simulated_yield` extrapolates the ratio to simulation, and the flows predict at least `rows` events."""
        self.inputs, self._source, self._options, self._perturbations = inputs, source, options, perturbations
        self._simulated_yield, self._rows = simulated_yield, rows

    @cached_property
    def classifier(self) -> CellClassifier:
        """The control cells' density ratios."""
        inputs, added = self.inputs, partial(self._perturbations.added_data, inputs=self.inputs)
        return CellClassifier(inputs.data.events, inputs.features, inputs.grid, (*self._options.seed, 0, 2), added)

    @cached_property
    def yields(self) -> Mapping[str, Normalisation]:
        """Each signal region's yield and its division among the refined cells, from extended ABCD."""
        inputs, given = self.inputs, self._perturbations.given
        simulation = inputs.simulation if self._simulated_yield else None
        yields = normalise(inputs.data, inputs.grid, refined=True, simulation=simulation, perturbations=given)
        if self._simulated_yield:
            return yields
        return {name: with_correlation(each, self.classifier, moves=True) for name, each in yields.items()}

    @cached_property
    def cell_yields(self) -> Floats:
        """The yield of each refined cell: observed in the control regions, and predicted in the signal regions."""
        totals = cell_sums(self.inputs.grid, self.inputs.data.events)
        for each in self.yields.values():
            totals[each.cells] = each.shares * each.total.value
        return totals

    @cached_property
    def sampler(self) -> Sampler:
        """The trained flows."""
        rows = max(map(self.rows, self.yields))
        return Sampler(fit_chain(self.inputs, self._source, self._options, self._perturbations, rows))

    @cached_property
    def reweightings(self) -> Mapping[str, Reweighting]:
        """The member that only reweights, for each signal region."""
        seed = (*self._options.seed, 0, 3)
        return {name: Reweighting(self.classifier, each, seed) for name, each in self.yields.items()}

    @cached_property
    def moved(self) -> Mapping[str, Shape]:
        """Each signal region's shape from the flows."""
        return {name: self.sampler.shape(each, self.rows(name)) for name, each in self.yields.items()}

    def neighbours(self, region: str) -> tuple[Columns, ...]:
        """A signal region's `Prediction.neighbours`. Simulation knows how the controls act together, and needs none."""
        data, grid = self.inputs.data.events, self.inputs.grid.coarse
        table = {name: data[name] for name in (*self.inputs.columns, WEIGHT)}
        nearest = grid.neighbours(region) if self._source == "data" else []
        return tuple(thinned(in_cells(table, grid, cells), constants.NEIGHBOUR_EVENTS) for cells in nearest)

    def rows(self, region: str) -> int:
        """How many rows a signal region's prediction needs, for their noise to be small against that of its data."""
        weight = weights(self.inputs.data.events)
        events = self.yields[region].total.value * effective_size(weight) / weight.sum()
        return int(self._rows * max(1, events / constants.LARGE_REGION))

    @property
    def overlap(self) -> float:
        """From 1 to 0, as the least reachable signal region moves away from the pooled control regions."""
        return min(each.overlap for each in self.reweightings.values())

    @property
    def distance(self) -> float:
        """How many standard deviations the farthest signal region lies from its nearest control cell."""
        return max(float(np.median(each.reweighter.distances)) for each in self.reweightings.values())

    def predictions(self, share: float, *, with_flows: bool) -> dict[str, Prediction]:
        """Each signal region's prediction, with the reweighted events at this `share` of the whole.

        `with_flows`, the flows' disagreement is an uncertainty even if they have no share.
        """
        return {name: self._prediction(name, share, with_flows) for name in self.yields}

    def _prediction(self, name: str, share: float, with_flows: bool) -> Prediction:
        own, perturbations = self.yields[name], self._perturbations
        moved = flow_responses(self.sampler, own, perturbations) if share < 1 else {}
        weighted = self.reweightings[name].responses() if share > 0 else {}
        moved, weighted = (
            {**each, **{key: each[other].mirrored() for key, other in perturbations.mirrored.items() if each}}
            for each in (moved, weighted)
        )
        reweighted = self.reweightings[name].shape(None if share == 1 else self.rows(name)) if share else None
        shape = blended(self.moved[name] if with_flows else None, reweighted, share)
        responses: Mapping[str, Response] = moved or weighted
        if moved and weighted:
            responses = {key: BlendedResponse(moved[key], weighted[key], share) for key in moved}
        return Prediction(own.total, shape, responses, neighbours=self.neighbours(name)).with_systematics(
            perturbations.systematics
        )
