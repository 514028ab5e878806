"""From the application set to predictions: the fit in the sidebands, its closure tests and its responses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coffea_abcdnn.core.columns import (
    IDENTITY,
    WEIGHT,
    Array,
    Columns,
    Floats,
    effective_size,
    scaled,
    take,
    weighted_quantiles,
)
from coffea_abcdnn.core.nuisance import OWN_DATA, Nuisance, Rate, yield_statistics
from coffea_abcdnn.core.prediction import Closure, Prediction, Response, Yield
from coffea_abcdnn.methods.mixing.analysis import HASH, public
from coffea_abcdnn.methods.mixing.application import Application
from coffea_abcdnn.methods.mixing.correction import Correction
from coffea_abcdnn.methods.mixing.reweighted import MixingResponse, ReweightedShape, Sensitivity, yield_directions
from coffea_abcdnn.methods.mixing.reweighting import NormalScores, Reweighting, Scored, moments
from coffea_abcdnn.methods.mixing.scheme import Scheme
from coffea_abcdnn.methods.mixing.shape import BIAS, MixedShape
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW, Windows

__all__ = ["SidebandFit", "WeightInputs"]

_BAND = 0.25  # the share of the sidebands, next to the windows, that is held out
_CHANCE = 1.5  # standard deviations of the band's yield that are taken for chance
_BAND_LIMITS = (0.05, 0.6)  # where columns are whole numbers, the band can be neither more nor less than this


@dataclass(frozen=True)
class WeightInputs:
    """The user's columns that the weights learn from: those that are `needed`, and `optional` ones."""

    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


@dataclass(frozen=True)
class SidebandFit:
    """An application set, and the weights that are learned in its sidebands.

    Args:
        application: The mixed events and the data.
        scheme: How the former were made.
        windows: The signal windows.
        weights: The fit to all of the sidebands.
        mixed: The sidebands' mixed events, by their scores.
        data: The data there.
        corrections: For each window and then the sidebands, the replicas' correction, if there is one.
    """

    application: Application
    scheme: Scheme
    windows: Windows
    weights: Reweighting
    mixed: Scored
    data: Scored
    corrections: Sequence[Correction] = ()

    @classmethod
    def of(
        cls, application: Application, scheme: Scheme, windows: Windows, given: WeightInputs | None
    ) -> "SidebandFit":
        """Learn the weights from the `given` columns and the jets' kinematics. With None, they are all 1."""
        sidebands, inputs = application.sidebands, NormalScores()
        if given is not None:
            whole = scaled(sidebands.table, application.mixed_total / sidebands.table[WEIGHT].sum())
            inputs = NormalScores.choose(application.inside.table, whole, given.needed, given.optional)
        events = effective_size(application.control[WEIGHT])
        if not scheme.data_receive:  # Other recipients add their own noise.
            by_recipient = sidebands.slots // sidebands.donors.shape[1]
            events /= 1 + events / effective_size(
                np.bincount(by_recipient, sidebands.table[WEIGHT][: len(by_recipient)])
            )
        mixed, data = inputs(sidebands.table), inputs(application.control)
        return cls(application, scheme, windows, Reweighting.fit(inputs, mixed, data, events), mixed, data)

    @cached_property
    def inside(self) -> list[MixedShape]:
        """Each window's weighted events, with their working columns."""
        shape = self.application.inside
        shape = shape.weighted(self._factors(self.weights.inputs(shape.table), shape.table))
        return [self._corrected(shape.selected(shape.table[WINDOW] == at), at) for at in range(len(self.windows))]

    @cached_property
    def sensitivities(self) -> list[Sensitivity]:
        """Each window's."""
        return [Sensitivity.of(shape, self.weights) for shape in self.inside]

    @cached_property
    def held_out(self) -> MixedShape:
        """The sidebands' mixed events, each half with the weights that were learned from the other half."""
        shape, factors = self.application.sidebands, np.ones(len(self.mixed.weight))
        mixed, data = (table[HASH] >> np.uint64(33) & np.uint64(1) for table in (shape.table, self.application.control))
        for half in (0, 1) if self.weights.inputs.names else ():
            # With the whole fit's precision, so that the test sees the bias that the whole fit leaves.
            weights = self._refit(mixed != half, data != half, self.weights.events)
            factors[mixed == half] = weights.factors(self.mixed.take(mixed == half))
        return self._corrected(shape.weighted(factors), SIDEBANDS)

    @cached_property
    def normalisation(self) -> float:
        """The factor on the mixed events that gives the sidebands the data's yield."""
        return self.application.observed_total / self.application.mixed_total / _gain(self.held_out)

    @cached_property
    def yields(self) -> list[float]:
        """Each window's predicted number of events."""
        return [float(shape.table[WEIGHT].sum() * self.normalisation) for shape in self.inside]

    def predictions(self, *, in_fit: bool, alpha: float = 1.0) -> dict[str, Prediction]:
        """Each window's, by its name.

        Args:
            in_fit: Whether a fit will compare them with the data that were mixed.
            alpha: A factor on the statistical errors of the mixed events.
        """
        scheme, slopes = self.scheme, [each.total_slopes for each in self.sensitivities]
        found, rest = yield_directions(self.weights.covariance, slopes)
        directions = {_reweighting(rank): each for rank, each in enumerate(found) if each.any()}
        statistics = [yield_statistics(rank) for rank in range(len(self.windows))]
        if in_fit and scheme.data_receive:
            statistics = [replace(each, source=OWN_DATA.source) for each in statistics]
        roots, predictions = np.linalg.cholesky(self.application.yield_covariance), {}
        for at, (name, shape) in enumerate(zip(self.windows.ranges, self.inside, strict=True)):
            errors = dict(zip(statistics[: at + 1], roots[at], strict=False))
            errors |= {nuisance: slopes[at] @ each for nuisance, each in list(directions.items())[: at + 1]}
            if shape.uncorrected is not None:
                errors[BIAS] = _gain(self.held_out) / _gain(shape) - 1
            shape = replace(shape, table=public(shape.table), alpha=alpha)
            if in_fit and (scheme.data_receive or scheme.data_donate):
                shape = replace(shape, fitted_data="recipients" if scheme.data_receive else "donors")
            total = Yield(self.yields[at], _rates(errors))
            predictions[name] = Prediction(total, ReweightedShape(shape, self.sensitivities[at], directions, rest))
        return predictions

    def sideband_closure(self, label: str) -> Closure:
        """All of the sidebands. They set the normalisation, so only shapes are tested."""
        shape, control = _compact(self.held_out), self.application.control
        sensitivity, mixed = (
            Sensitivity.of(shape, self.weights, for_fit=False),
            replace(shape, table=public(shape.table)),
        )
        fitted = ReweightedShape(mixed, sensitivity, {}, None, absorbed=self.weights.covariance)
        return Closure(label, Prediction(Yield(float(control[WEIGHT].sum())), fitted), _single(_anonymous(control)))

    @cached_property
    def inner_band(self) -> Closure | None:
        """The quarter of the sidebands that is nearest to the windows, predicted from the rest, if there is one."""
        shape, control = self._corrected(self.application.sidebands, SIDEBANDS), self.application.control
        widths = {name: float(np.std(shape.table[name])) or 1.0 for name in self.windows.columns}
        distances = [self.windows.distance(table, widths) for table in (shape.table, control)]
        weight = shape.table[WEIGHT]
        reach = weighted_quantiles(distances[0], np.abs(weight), np.array([_BAND]))
        near, observed = (each <= reach for each in distances)
        if not _BAND_LIMITS[0] < weight[near].sum() / weight.sum() < _BAND_LIMITS[1] or observed.all():
            return None
        weights = self._refit(~near, ~observed, self.weights.events * float(np.mean(~observed)))
        assert shape.observed is not None
        band = shape.selected(near).weighted(weights.factors(self.mixed.take(near)))
        band = _compact(replace(band, observed=shape.observed[observed[: len(shape.observed)]]))
        sensitivity = Sensitivity.of(band, weights, for_fit=False)
        (direction,), rest = yield_directions(weights.covariance, [sensitivity.total_slopes])
        value = band.table[WEIGHT].sum() * control[WEIGHT][~observed].sum() / weight[~near].sum()
        variance = 0 if self.scheme.data_receive else 1 / effective_size(control[WEIGHT][~observed])
        variance += 0 if self.scheme.data_receive else _relative_variance(band)
        errors = {yield_statistics(): np.sqrt(variance), _reweighting(0): sensitivity.total_slopes @ direction}
        shown = ReweightedShape(
            replace(band, table=public(band.table)), sensitivity, {_reweighting(0): direction}, rest
        )
        prediction = Prediction(Yield(float(value), _rates(errors)), shown)
        return Closure("the inner band", prediction, _single(_anonymous(take(control, observed))))

    @cached_property
    def restraints(self) -> Floats:
        """For each window and then the sidebands, a factor that takes back what the inner band shows to be too much.

        The band's yield is missed by r = ln(predicted / observed) ± σ, of which r max(0, 1 − (1.5 σ / r)²) is taken
        for real. Where the weights move a window's yield the same way, that much of their effect is undone, or all.
        """
        band, table = self.inner_band if self.weights.inputs.names else None, self.application.inside.table
        if band is None or not (observed := band.observed[WEIGHT]).sum() > 0:
            return np.ones(len(self.windows) + 1)
        total = band.prediction.total
        miss = np.log(total.value / observed.sum())
        chance = _CHANCE**2 * ((total.error / total.value) ** 2 + 1 / effective_size(observed))
        real = miss * (1 - chance / max(miss**2, chance))
        before, after = (
            np.bincount(table[WINDOW], each) for each in (table[WEIGHT], self.weights.applied(table).weight)
        )
        return np.append(np.exp(-np.log(after / before).clip(min(real, 0), max(real, 0))), 1.0)

    def window_closures(self, label: str) -> list[Closure]:
        """Each window of a sample that is not blind."""
        revealed, closures = self.application.revealed, []
        assert revealed is not None
        for at, (name, prediction) in enumerate(self.predictions(in_fit=False).items()):
            shape, own = prediction.shape, revealed[WINDOW] == at
            assert isinstance(shape, ReweightedShape)
            assert shape.mixed.observed is not None
            prediction = replace(
                prediction, shape=replace(shape, mixed=replace(shape.mixed, observed=shape.mixed.observed[own]))
            )
            closures.append(Closure(f"{label}, {name} window", prediction, _anonymous(take(revealed, own))))
        return closures

    def response_to(self, table: Columns, *, recorded: bool) -> Callable[[Array], dict[str, Response]]:
        """Prepare the change of the predictions, to first order, when events join the inputs.

        Args:
            table: The events.
            recorded: Whether they join the data, whose sidebands move the weights. If not, they join the mixed events.

        Returns:
            A function from the events' weights to each window's response.
        """
        rows, beyond = self.weights.inputs(table), table[WINDOW] == SIDEBANDS
        factors = np.ones(len(beyond)) if recorded else self._factors(rows, table) * self.normalisation
        masks = [(table[WINDOW] == at) & (not recorded) for at in range(len(self.windows))]
        shown = [take({name: table[name] for name in self.sensitivities[0].table if name in table}, m) for m in masks]

        def responses(weight: Array) -> dict[str, Response]:
            weight = weight * factors
            excess = moments(rows.scores, weight * beyond) / self.application.observed_total
            change = self.weights.response(excess if recorded else -excess)
            return {
                name: MixingResponse(shown[at] | {WEIGHT: weight[masks[at]]}, self.sensitivities[at], value * change)
                for at, (name, value) in enumerate(zip(self.windows.ranges, self.yields, strict=True))
            }

        return responses

    def _factors(self, rows: Scored, table: Columns) -> Floats:
        return np.asarray(self.weights.factors(rows) * self.restraints[table[WINDOW]], np.float64)

    def _refit(self, mixed: Array, data: Array, events: float) -> Reweighting:
        weights = self.weights
        return Reweighting.fit(weights.inputs, self.mixed.take(mixed), self.data.take(data), events, weights.precision)

    def _corrected(self, shape: MixedShape, region: int) -> MixedShape:
        return self.corrections[region].applied(shape) if self.corrections else shape


def _reweighting(rank: int) -> Nuisance:
    return Nuisance(f"reweighting{rank + 1 if rank else ''}", "reweighting", "run")


def _rates(errors: Mapping[Nuisance, float | Floats]) -> dict[Nuisance, Rate]:
    return {nuisance: Rate.symmetric(float(error)) for nuisance, error in errors.items()}


def _gain(shape: MixedShape) -> float:
    """The factor that the replicas' correction puts on a region's total."""
    return 1.0 if shape.uncorrected is None else float(shape.table[WEIGHT].sum() / shape.uncorrected.sum())


def _relative_variance(shape: MixedShape) -> float:
    variance = sum(shape.covariances(np.zeros(len(shape.table[WEIGHT]), np.intp), 1))
    return max(float(np.sum(variance)), 0) / float(shape.table[WEIGHT].sum()) ** 2


def _compact(shape: MixedShape) -> MixedShape:
    return replace(shape, table=_single(shape.table))


def _single(table: Columns) -> Columns:
    """With the observables in single precision. The sidebands are most of a stored result, and serve only for tests."""
    narrowed = (name for name, values in table.items() if values.dtype == np.float64 and name != WEIGHT)
    return table | {
        name: table[name].astype(np.float32) for name in narrowed if abs(table[name]).max(initial=0) < 2**20
    }


def _anonymous(table: Columns) -> Columns:
    """Without the events' numbers, beside which a list of recipients would show the blind ones."""
    return {name: values for name, values in public(table).items() if name not in IDENTITY}
