"""`method: abcd`: the extended ABCD formula in each bin of an observable."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, length, take, weights
from coffea_abcdnn.core.prediction import Closure, Estimate, Prediction
from coffea_abcdnn.core.raking import rake
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.flow import constants
from coffea_abcdnn.methods.abcd.classifier import CellClassifier
from coffea_abcdnn.methods.abcd.controls import ControlValues
from coffea_abcdnn.methods.abcd.correlation import has_plain_formula, with_correlation
from coffea_abcdnn.methods.abcd.normalisation import Normalisation, UndeterminedYield, normalise
from coffea_abcdnn.methods.abcd.randomness import assign
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.shape import AbcdResponse, AbcdShape
from coffea_abcdnn.methods.abcd.signed_events import SignedEvents, added_events
from coffea_abcdnn.methods.abcd.stencil import Stencil, held_out
from coffea_abcdnn.methods.abcd.target import Target

__all__ = ["estimate_abcd", "predict_by_bin"]

_RAKING_PASSES = 20  # uncorrelated features need one
_STORED_ROWS = 5_000_000  # over all responses


def estimate_abcd(samples: Samples, regions: Regions, binnings: Mapping[str, Binning]) -> Estimate:
    """Predict each signal region with the published formula (arXiv:1906.10831), and test it on held-out regions.

    Args:
        samples: The data, and any backgrounds to subtract and perturbations. Data in a signal region are never read.
        regions: The grid of control variables, and its signal regions.
        binnings: Each feature's bins. The predicted events are control-region events, reweighted until they reproduce
            the formula in these. Templates of any observable come from the formula itself.

    Returns:
        A prediction for each signal region, with a response to each of `samples.perturbations`, and the closure tests
        that the grid allows. It is not yet widened by any non-closure.

    Raises:
        InputError: If a column is missing or not finite, a control region is empty, or the control regions cannot
            determine a signal region.
    """
    target = Target.of(samples, regions, binnings)
    columns = tuple(dict.fromkeys([*binnings, *regions.edges]))
    closures = []
    for layout, tests_yield in held_out(regions):
        [(label, cells)] = layout.signal.items()
        with suppress(UndeterminedYield):
            prediction = predict_by_bin(target.within(layout, layout.control), layout, binnings)[label]
            closures.append(Closure(label, prediction, target.within(layout, cells).output(columns), tests_yield))

    grid = RefinedGrid.choose(regions, target.events)
    yields = normalise(target, grid, refined=False, perturbations=samples.perturbations)
    features = [name for name in binnings if name not in regions.edges]
    if features and has_plain_formula(grid) and not all(each.resolved for each in yields.values()):
        classifier = CellClassifier(target.events, features, grid, seed=[0])
        yields = {name: with_correlation(each, classifier, moves=False) for name, each in yields.items()}
    added = _added(samples, grid, columns)
    predictions = {name: _predict(target, grid, each, binnings, added) for name, each in yields.items()}
    return Estimate(predictions, tuple(closures))


def predict_by_bin(target: Target, regions: Regions, binnings: Mapping[str, Binning]) -> dict[str, Prediction]:
    """The bare formula for each signal region of `regions`, from the control events `target`, raked to `binnings`."""
    grid = RefinedGrid.choose(regions, target.events)
    yields = normalise(target, grid, refined=False)
    return {name: _predict(target, grid, each, binnings, {}) for name, each in yields.items()}


def _added(samples: Samples, grid: RefinedGrid, columns: tuple[str, ...]) -> dict[str, SignedEvents | None]:
    """What each perturbation adds to the control regions: all of it, or a sample if there are too many to store."""
    shares = max(1, len(samples.perturbations) * len(grid.coarse.control))
    most, found = max(constants.RESPONSE_EVENTS, _STORED_ROWS // shares), {}
    for key, perturbation in samples.perturbations.items():
        added = added_events(perturbation.added, grid.coarse, columns, key)
        found[key] = added and added.thinned(most, by_cell=True)
    return found


def _predict(
    target: Target,
    grid: RefinedGrid,
    normalisation: Normalisation,
    binnings: Mapping[str, Binning],
    added: Mapping[str, SignedEvents | None],
) -> Prediction:
    """One signal region, with its response to each sample of `added` events."""
    regions, events = grid.coarse, target.events
    cells, parents = np.unique(grid.parents[normalisation.cells], return_inverse=True)
    powers = np.array([Stencil.of(regions, cell).powers(grid.centres) for cell in cells.tolist()])
    controls, shares = ControlValues(grid.fine, events), normalisation.by_cell(grid.fine.size)

    def inside(table: Columns, pick: Floats, noise: Floats) -> Columns:
        """With controls in the signal region, so that an observable of them means the same for every event."""
        return table | controls(table, assign(shares, pick, 0)[1], noise)

    def by_cell(values: Floats) -> Floats:
        return np.bincount(parents, values).astype(np.float64)

    origins, placed = regions.cells(events), inside(events, *np.random.default_rng(0).random((2, length(events))))
    yields = by_cell(normalisation.shares * normalisation.total.value)
    shape = AbcdShape(replace(target, events=placed), regions, powers, yields, {}, origins)
    donors = take(shape.target.output([*binnings, *regions.edges]), powers.max(axis=0)[origins] > 0)
    goals = [shape.template(binning).values for binning in binnings.values()]
    weight = rake(weights(donors), [binning.index(donors) for binning in binnings.values()], goals)[0]
    responses = {
        key: AbcdResponse(
            shape,
            inside(each.table, each.uniform(1), each.uniform(2)) if each else None,
            each.cells if each else origins[:0],
            by_cell(normalisation.responses[key]),
        )
        for key, each in added.items()
    }
    return Prediction(normalisation.total, replace(shape, raked={**donors, WEIGHT: weight}), responses)
