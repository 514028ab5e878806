"""`method: abcd`: the extended ABCD formula in each bin of an observable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, weights
from coffea_abcdnn.core.covariance import at_fixed_total
from coffea_abcdnn.core.nuisance import Shift
from coffea_abcdnn.core.prediction import Closure, Estimate, Prediction, Shape
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.methods.abcd.formula import product
from coffea_abcdnn.methods.abcd.normalisation import normalise
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.stencil import Stencil, held_out
from coffea_abcdnn.methods.abcd.target import Target

__all__ = ["AbcdShape", "estimate_abcd", "predict_by_bin"]

_RAKING_PASSES = 20


@dataclass(frozen=True)
class AbcdShape(Shape):
    """`powers` has a row for each cell of the signal region, and `yields` each cell's share.

    A bin in which some control region has no positive count has no formula. It takes the shape of
    the regions in the numerator instead, with an error of 100% and one event.
    """

    target: Target
    regions: Regions
    powers: Floats
    yields: Floats
    raked: Columns

    def events(self) -> Columns:
        return self.raked

    def template(self, binning: Binning) -> Template:
        events = self.target.events
        index = binning.index(events) * self.regions.size + self.regions.cells(events)

        def fill(weight: Floats) -> Floats:
            sums = np.bincount(index, weight, binning.size * self.regions.size)
            return sums.reshape(binning.size, -1).astype(np.float64)

        squares = fill(weights(events) ** 2)
        values, variances = self._formula(fill(weights(events)), squares)
        varied = {name: fill(self.target.varied(name)) for name in self.target.uncertainties}
        shapes = {name: Shift.symmetric(self._formula(counts, squares)[0] - values) for name, counts in varied.items()}
        # The total's error belongs to the yield.
        spread = at_fixed_total(np.diag(variances), values)
        return Template(binning.edges, values, np.zeros(binning.size), shapes, stat_covariance=spread)

    def _formula(self, counts: Floats, squares: Floats) -> tuple[Floats, Floats]:
        values, variances = np.zeros((2, len(counts)))
        for powers, total in zip(self.powers, self.yields, strict=True):
            value, variance = product(counts, squares, powers)
            [inclusive], _ = product(counts.sum(axis=0)[None], squares.sum(axis=0)[None], powers)
            donors = counts[:, powers > 0].sum(axis=1)
            substitute = donors.clip(min=0) * inclusive / donors.sum()
            one_event = inclusive * squares[:, powers > 0].sum() / donors.sum() ** 2
            variance = np.where(np.isnan(value), substitute**2 + one_event**2, variance)
            value = np.where(np.isnan(value), substitute, value)
            values += value * total / value.sum()
            variances += variance * (total / value.sum()) ** 2
        return values, variances


def estimate_abcd(samples: Samples, regions: Regions, binnings: Mapping[str, Binning]) -> Estimate:
    """Predict each signal region with the published formula.

    Templates of any observable come from the formula. The events are control-region events,
    reweighted until they reproduce it in `binnings`, which maps each feature to its bins.
    """
    target = Target.of(samples, regions, binnings)
    closures = []
    if closure_layout := held_out(regions):
        layout, tests_yield = closure_layout
        [(label, cells)] = layout.signal.items()
        prediction = predict_by_bin(target.within(layout, layout.control), layout, binnings)[label]
        closures.append(Closure(label, prediction, target.within(layout, cells).output(binnings), tests_yield))
    return Estimate(predict_by_bin(target, regions, binnings), tuple(closures))


def predict_by_bin(target: Target, regions: Regions, binnings: Mapping[str, Binning]) -> dict[str, Prediction]:
    grid = RefinedGrid.choose(regions, target.events)
    predictions = {}
    for name, normalisation in normalise(target, grid, refined=False).items():
        cells = regions.signal[name]
        powers = np.array([Stencil.of(regions, cell).powers(grid.centres) for cell in cells])
        shares = np.bincount(grid.parents[normalisation.cells], normalisation.shares)[list(cells)]
        shape = AbcdShape(target, regions, powers, np.asarray(shares * normalisation.total.value, np.float64), {})
        donors = target.within(regions, np.flatnonzero((powers > 0).any(axis=0))).output(binnings)
        goals = [shape.template(binning).values for binning in binnings.values()]
        weight = _rake(weights(donors), [binning.index(donors) for binning in binnings.values()], goals)
        predictions[name] = Prediction(normalisation.total, replace(shape, raked={**donors, WEIGHT: weight}))
    return predictions


def _rake(weight: Floats, indices: Sequence[Array], goals: Sequence[Floats]) -> Floats:
    """Iterative proportional fitting. Strongly correlated features may leave no exact solution."""
    for _ in range(_RAKING_PASSES):
        for index, goal in zip(reversed(indices), reversed(goals), strict=True):
            sums = np.bincount(index, weight, len(goal))
            weight = weight * np.divide(goal, sums, out=np.zeros(len(goal)), where=sums > 0)[index]
    return weight
