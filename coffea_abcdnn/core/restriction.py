"""A part of a prediction: some of its events, or a share of each bin."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, scaled, take, weights
from coffea_abcdnn.core.covariance import at_fixed_total
from coffea_abcdnn.core.derived import Derived
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import Nuisance, Rate, Shift
from coffea_abcdnn.core.prediction import (
    LEAST_FACTOR,
    Closure,
    CombinedResponse,
    Prediction,
    Response,
    Shape,
    Yield,
    shape_change,
)
from coffea_abcdnn.core.template import Binning, Template

__all__ = ["from_varied", "passing", "scaled_prediction", "selected_closure", "selected_prediction"]


def from_varied(nominal: Template, varied: Mapping[Nuisance, tuple[Floats, Floats]]) -> Template:
    """Split whole variations into rates and shapes.

    Args:
        nominal: The contents, of a positive total, and their variances.
        varied: The contents with each nuisance parameter at −1σ and at +1σ.

    Returns:
        The template whose `varied` gives those contents again.
    """
    values, total = nominal.values, nominal.total
    rates = {key: Rate(*(max(each.sum() / total, LEAST_FACTOR) for each in sides)) for key, sides in varied.items()}
    shapes = {key: Shift(*(shape_change(values, each - values) for each in sides)) for key, sides in varied.items()}
    return replace(nominal, rates=rates, shapes=shapes)


def passing(table: Columns, selection: Derived | None, factor: float = 1.0) -> Columns:
    """The events of `table` that pass a `selection`, if there is one, with their weights times `factor`."""
    table = table if selection is None else take(table, selection(table))
    return table if factor == 1 else scaled(table, factor)


@dataclass(frozen=True)
class SelectedShape(Shape):
    """The events of a shape that pass a cut.

    Args:
        shape: That of all events.
        selection: The cut.
        table: The events that pass.
        observed: For a closure test, all the data that the whole shape is compared with.
    """

    shape: Shape
    selection: Derived
    table: Columns
    observed: Columns | None = None

    def events(self) -> Columns:
        return self.table

    def template(self, binning: Binning) -> Template:
        whole = self.shape.template(_with_failing_bin(binning, self.selection))
        values, covariance = whole.values[:-1], whole.stat_covariance
        shapes = {
            nuisance: Shift(shape_change(values, shift.down[:-1]), shape_change(values, shift.up[:-1]))
            for nuisance, shift in whole.shapes.items()
        }
        covariance = None if covariance is None else at_fixed_total(covariance[:-1, :-1], values)
        named = {source: part[:-1] for source, part in whole.named_variances.items()}
        return Template(binning.edges, values, whole.variances[:-1], shapes, {}, covariance, whole.replicas, named)

    def shared_noise(self, binning: Binning, observed: Columns) -> Floats | None:
        whole = self.shape.shared_noise(_with_failing_bin(binning, self.selection), self.observed or observed)
        return None if whole is None else whole[:-1, :-1]


@dataclass(frozen=True)
class SelectedResponse(Response):
    """The part of a `response` in the events that pass a `selection`, which changes their yield by `yield_change`."""

    response: Response
    selection: Derived
    yield_change: float

    @property
    def total(self) -> float:
        return self.yield_change

    def change(self, binning: Binning) -> Template:
        whole = self.response.change(_with_failing_bin(binning, self.selection))
        return Template(binning.edges, whole.values[:-1], whole.variances[:-1])


def selected_prediction(prediction: Prediction, selection: Derived, observed: Columns | None = None) -> Prediction:
    """The prediction for the events that pass a cut.

    The uncertainty of the share that passes joins that of the yield, as one nuisance parameter for each source.

    Args:
        prediction: That for all events.
        selection: The cut.
        observed: For a closure test, the data of the whole region.
    """
    cut = Binning(lambda table: ~selection(table), np.array([-0.5, 0.5, 1.5]))
    whole = prediction.shape.template(cut)
    if not whole.values[0] > 0:
        raise InputError(f"No predicted event passes {selection.name!r}.")
    rates = {key: rate for key, rate in prediction.total.rates.items() if key not in prediction.systematics}
    # The variances of single bins stay with the bins.
    squares = {"stat": 0.0 if whole.stat_covariance is None else whole.stat_covariance[0, 0] / whole.values[0] ** 2}
    for nuisance, shift in whole.shapes.items():
        down, up = (max(1 + side[0] / whole.values[0], LEAST_FACTOR) for side in (shift.down, shift.up))
        if nuisance.scope in ("channel", "region"):  # Such directions are found anew for each binning.
            squares[nuisance.source] = squares.get(nuisance.source, 0.0) + Rate(down, up).relative ** 2
        else:
            earlier = rates.get(nuisance, Rate(1, 1))
            rates[nuisance] = Rate(earlier.down * down, earlier.up * up)
    for source, square in squares.items():
        if square > 0:
            scope = Nuisance(f"selection_{source}", source, "channel" if source == "stat" else "region")
            earlier_cut = rates.get(scope, Rate(1, 1)).relative
            rates[scope] = Rate.symmetric(math.sqrt(square + earlier_cut**2))
    total = Yield(prediction.total.value * whole.values[0] / whole.total, rates)
    shape = SelectedShape(prediction.shape, selection, passing(prediction.shape.events(), selection), observed)
    responses = {
        key: SelectedResponse(response, selection, float(response.change(cut).values[0]))
        for key, response in prediction.responses.items()
    }
    neighbours = tuple(passing(table, selection) for table in prediction.neighbours)
    return Prediction(total, shape, responses, neighbours=neighbours).with_systematics(prediction.systematics)


def selected_closure(closure: Closure, selection: Derived) -> Closure:
    """The closure test within a cut, or the whole one if next to nothing passes there, as for a cut on a control."""
    observed = passing(closure.observed, selection)
    if not (weights(observed).sum() > 0 and weights(passing(closure.prediction.shape.events(), selection)).sum() > 0):
        return closure
    return replace(
        closure, prediction=selected_prediction(closure.prediction, selection, closure.observed), observed=observed
    )


def scaled_prediction(prediction: Prediction, factor: float) -> Prediction:
    """The prediction for `factor` times the luminosity."""
    responses = {key: CombinedResponse(((factor, each),)) for key, each in prediction.responses.items()}
    return replace(
        prediction, total=replace(prediction.total, value=prediction.total.value * factor), responses=responses
    )


def _with_failing_bin(binning: Binning, selection: Derived) -> Binning:
    """The same bins by their number, and a last one for the events that fail."""

    def number(table: Columns) -> Array:
        passed, numbers = selection(table), np.full(len(weights(table)), binning.size)
        numbers[passed] = binning.index(take(table, passed))
        return numbers

    return Binning(number, np.arange(-0.5, binning.size + 1))
