"""The member that only reweights: real control-region events, with weights from the cells' density ratios."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coffea_abcdnn.core.columns import (
    WEIGHT,
    Array,
    Columns,
    Floats,
    concatenate,
    length,
    runs,
    take,
    thinning_chances,
    weights,
)
from coffea_abcdnn.core.covariance import eigen_variations, unseen_event_variances
from coffea_abcdnn.core.nuisance import EXTRAPOLATION, STATISTICS, Shift
from coffea_abcdnn.core.prediction import Shape
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.density_ratio import kept_shares
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.reweighter import Reweighter, overlap
from coffea_abcdnn.methods.abcd.classifier import CellClassifier
from coffea_abcdnn.methods.abcd.controls import ControlValues
from coffea_abcdnn.methods.abcd.normalisation import Normalisation
from coffea_abcdnn.methods.abcd.randomness import drawn_cells
from coffea_abcdnn.methods.abcd.target import labels
from coffea_abcdnn.methods.abcdnn.response import EventResponse, ScaledArray, tail_favour

__all__ = ["RegionWeights", "ReweightedShape", "Reweighting"]

_BATCH = 32_768  # events whose basis functions are held at once


@dataclass(frozen=True)
class ReweightedShape(Shape):
    """Real events with new weights, and variations of those weights.

    Attributes:
        table: The events, at a total weight of 1.
        rows: A sample of them, which carries the variations.
        statistical: (replicas, rows): the change of their weights in each bootstrap replica, scaled up to all events.
        extrapolation: The same, for each draw from the prior.
    """

    table: Columns
    rows: Array
    statistical: ScaledArray
    extrapolation: ScaledArray

    def events(self) -> Columns:
        """No source event more than once."""
        return self.table

    def template(self, binning: Binning) -> Template:
        """The histogram at unit area. Its bin variances are the events' own Σw², and one more event's."""
        index, weight = binning.index(self.table), weights(self.table)
        values, variances = (np.bincount(index, w, binning.size).astype(np.float64) for w in (weight, weight**2))
        variances += unseen_event_variances(values, variances)

        def covariance(changes: ScaledArray) -> Floats:
            shifts = np.array([np.bincount(index[self.rows], each, binning.size) for each in changes.numbers()])
            shifts -= np.outer(shifts.sum(axis=1), values / values.sum())
            return np.asarray(shifts.T @ shifts / len(shifts), np.float64)

        modes, rest = eigen_variations(covariance(self.extrapolation))
        shapes = {EXTRAPOLATION.component(rank): Shift.symmetric(mode) for rank, mode in enumerate(modes)}
        replicas = len(self.statistical.values)
        return Template(binning.edges, values, variances + rest, shapes, {}, covariance(self.statistical), replicas)


@dataclass(frozen=True)
class RegionWeights:
    """The weights that take any control-region event to one signal region, and their variations.

    Attributes:
        reweighter: The weights for each of the region's refined cells.
        yields: Each of those cells' yield.
        variations: By name: δΘ, and for each cell what is added to δ ln w, to give it its varied share of the yield.
    """

    reweighter: Reweighter
    yields: Floats
    variations: Mapping[str, tuple[Array, Floats]]

    def factors(self, points: Array, origins: Array, names: Sequence[str] = ()) -> Floats:
        """Factors on the weights of events.

        Args:
            points: Their raw (events, features).
            origins: Their control cells.
            names: Some of `variations`.

        Returns:
            (1 + names, events): the nominal factors, and each variation's.
        """
        own, factors = self.reweighter, np.empty((1 + len(names), len(points)))
        for rows in runs(len(points), _BATCH):
            functions = own.ratio.basis(points[rows])
            by_cell = self.yields[:, None] * own.weights(functions, origins[rows]) * own.ratio.kept[origins[rows]]
            factors[:, rows], sources = by_cell.sum(axis=0), own.sources(functions) if names else np.empty(0)
            for number, (parameters, offsets) in enumerate((self.variations[name] for name in names), 1):
                changes = own.log_changes(parameters, functions, sources) + offsets[:, None]
                factors[number, rows] += (by_cell * changes).sum(axis=0)
        return factors


class Reweighting:
    """Predicts one region by reweighting.

    Attributes:
        reweighter: The weights for the region's refined cells.
    """

    def __init__(self, classifier: CellClassifier, normalisation: Normalisation, seed: Sequence[int]) -> None:
        """For the region with this `normalisation`. `seed` is of the variations and of the controls' values."""
        fit, self._classifier, self._normalisation = classifier.fit, classifier, normalisation
        self._generator = np.random.default_rng(seed)
        self._controls = ControlValues(classifier.grid.fine, classifier.table)
        self.reweighter = Reweighter.of(fit, normalisation.cells, constants.MISMODELLING)

        by_cell = self.reweighter.weights(fit.functions, fit.events.cells) * fit.events.weights
        self._table = self._predicted(classifier.table, by_cell) | labels(classifier.table)
        self._set_sample(by_cell)

    @cached_property
    def overlap(self) -> float:
        """From 1, where the pooled control regions reach the region with even weights, to 0."""
        fit, own = self._classifier.fit, self._normalisation
        return overlap(own.shares @ Reweighter.of(fit, own.cells, 0).weights(fit.functions, fit.events.cells))

    def shape(self, rows: int | None) -> ReweightedShape:
        """The region's events, with their statistical and extrapolation variations.

        With `rows` None, every control event is there. Otherwise the fitted events are joined by at most so many
        others, and those with a small weight are thinned, which keeps every mean.
        """
        table, carriers = self._with_unfitted(self._classifier.unfitted(rows)), self._rows
        if rows is not None:
            weight = weights(table)
            chances = thinning_chances(weight, constants.SMALL_WEIGHT)
            chances[: len(self._chances)] = np.maximum(chances[: len(self._chances)], self._chances)
            # With the carriers' own random numbers, all of them are kept.
            noise = np.r_[self._noise, self._generator.random(len(weight) - len(self._noise))]
            kept = np.flatnonzero(noise < chances)
            table = take(table, kept) | {WEIGHT: (weight[kept] / chances[kept]).astype(np.float32)}
            carriers = np.searchsorted(kept, carriers)
        statistical, extrapolation = (
            ScaledArray.of(np.array([self._weight_changes(*change) for change in changes]))
            for changes in self._variations.values()
        )
        return ReweightedShape(table, carriers, statistical, extrapolation)

    def weights(self, *, varied: bool) -> RegionWeights:
        """The weights for a saved model. If `varied`, it gets the variations stat_0, ... and extrapolation_0, ..."""
        own, variations = self._normalisation, {}
        for source, changes in self._variations.items() if varied else ():
            for number, (parameters, share_changes) in enumerate(changes):
                means = (self._log_changes(parameters) * self._sample_weights).sum(axis=1)
                variations[f"{source}_{number}"] = parameters, share_changes / own.shares - means
        return RegionWeights(self.reweighter, own.shares * own.total.value, variations)

    def responses(self) -> Mapping[str, EventResponse]:
        """The response to each perturbation that the normalisation responds to, by its key."""
        own, classifier, results = self._normalisation, self._classifier, {}
        sample = take(self._table, self._rows)
        for key, yield_changes in own.responses.items():
            parameters, arrivals, arrived = 0 * classifier.fit.ratio.parameters, None, np.zeros(len(own.cells))
            if change := classifier.change(key):
                ratio, added, parameters = classifier.fit.ratio, change.events, change.parameters
                by_cell = self.reweighter.weights(ratio.basis(added.points), added.cells)
                by_cell *= added.weights * ratio.kept[added.cells] * own.total.value
                arrivals, arrived = self._predicted(change.table, by_cell), by_cell.sum(axis=1) * own.shares
            changes = own.total.value * self._weight_changes(parameters, (yield_changes - arrived) / own.total.value)
            results[key] = EventResponse(sample, float(yield_changes.sum()), ScaledArray.of(changes), None, arrivals)
        return results

    @cached_property
    def _variations(self) -> dict[str, list[tuple[Array, Floats]]]:
        """δΘ and the change of the cells' shares, for each bootstrap replica and for each draw from the prior."""
        fit, own, generator = self._classifier.fit, self._normalisation, self._generator
        replicas = fit.bootstrap(constants.BOOTSTRAP_REPLICAS, generator)
        share_changes = generator.normal(size=(len(replicas), len(own.statistical))) @ own.statistical
        draws = fit.prior_draws(constants.PRIOR_DRAWS, generator)
        both_ways = np.outer(np.resize([1, -1], len(draws)), own.extrapolation)
        return {
            STATISTICS.source: list(zip(replicas, share_changes, strict=True)),
            EXTRAPOLATION.source: list(zip(draws, both_ways, strict=True)),
        }

    def _log_changes(self, parameters: Array) -> Array:
        return self.reweighter.log_changes(parameters, self._functions, self._sources)

    def _predicted(self, source: Columns, by_cell: Floats) -> Columns:
        """The `source` events' features, with the sum of their (cells, events) weights, and controls in the region."""
        parts = self._normalisation.shares[:, None] * by_cell
        pick, noise = self._generator.random((2, length(source)))
        cells = drawn_cells(self._normalisation.cells, parts, pick)
        table = {name: source[name] for name in self._classifier.features} | self._controls(source, cells, noise)
        return table | {WEIGHT: parts.sum(axis=0).astype(np.float32)}

    def _with_unfitted(self, others: Columns) -> Columns:
        """The prediction from the fitted events and some `others`, which share their cells' weight with them."""
        if not length(others):
            return self._table
        classifier, parts = self._classifier, [self._table]
        for rows in runs(length(others), _BATCH):
            events = Events.of(own := take(others, rows), classifier.features, classifier.grid.fine)
            by_cell = self.reweighter.weights(self.reweighter.ratio.basis(events.points), events.cells)
            parts.append(self._predicted(own, by_cell * events.weights) | labels(own))
        origins, table = np.r_[classifier.fit.events.cells, classifier.grid.fine.cells(others)], concatenate(parts)
        shares = kept_shares(origins, np.arange(length(self._table)), classifier.grid.fine.size)
        return table | {WEIGHT: (table[WEIGHT] * shares[origins]).astype(np.float32)}

    def _set_sample(self, by_cell: Floats) -> None:
        """Choose the rows that carry changes, favouring large weights and the tails, and prepare their derivatives."""
        fit, weight = self._classifier.fit, abs(weights(self._table))
        favour = weight * tail_favour(fit.events.points)
        self._chances = (constants.VARIED_WEIGHTS * favour / favour.sum()).clip(max=1)
        self._noise = self._generator.random(len(favour))
        self._rows = np.flatnonzero(self._noise < self._chances)
        self._functions = fit.functions.take(self._rows, axis=1)
        sample = by_cell[:, self._rows] / self._chances[self._rows]
        self._sample_weights = sample / sample.sum(axis=1, keepdims=True)
        self._sources = self.reweighter.sources(self._functions)

    def _weight_changes(self, parameters: Array, share_changes: Floats) -> Floats:
        """δw = Σₖ wₖ [sₖ (δ ln wₖ − ⟨δ ln wₖ⟩) + δsₖ] of the sample, under δΘ and changes δs of the cells' shares."""
        logs, own = self._log_changes(parameters), self._sample_weights
        logs = logs - (logs * own).sum(axis=1, keepdims=True)
        return np.asarray(self._normalisation.shares @ (own * logs) + share_changes @ own, np.float64)
