"""From the members' responses δβ to the response of a signal region's predicted events."""

from dataclasses import replace

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, matrix, take, weights
from coffea_abcdnn.flow import constants
from coffea_abcdnn.methods.abcd.normalisation import Normalisation
from coffea_abcdnn.methods.abcd.randomness import assign
from coffea_abcdnn.methods.abcd.signed_events import SignedEvents
from coffea_abcdnn.methods.abcdnn.perturbations import Perturbations
from coffea_abcdnn.methods.abcdnn.response import Displacements, EventResponse, RowCoordinates, ScaledArray, tail_favour
from coffea_abcdnn.methods.abcdnn.sampler import Sampler

__all__ = ["flow_responses"]

_PARAMETER_STEP = 0.03  # the size of δθ in a finite difference: linear, and far above float32's rounding


def flow_responses(
    sampler: Sampler, normalisation: Normalisation, perturbations: Perturbations
) -> dict[str, EventResponse]:
    """One signal region's response to each perturbation that the sampler's chain was trained with, by its key."""
    if not perturbations.given:
        return {}
    linearisation, chain, results = _Linearisation(sampler, normalisation), sampler.chain, {}
    for number, key in enumerate(perturbations.given):
        added = perturbations.added_data(key, chain.inputs) if chain.source_is_data else None
        results[key] = linearisation.response(number, normalisation.responses[key], added)
    return results


class _Linearisation:
    """A sample of one signal region's predicted events, and their derivatives.

    The events of one member in one cell k form a group, whose weights sum to the cell's yield Yₖ over the members.
    """

    def __init__(self, sampler: Sampler, normalisation: Normalisation) -> None:
        self._sampler, self._normalisation, chain = sampler, normalisation, sampler.chain
        self._size, last = chain.inputs.grid.fine.size, chain.fits[-1].ensemble
        self._shares = normalisation.by_cell(self._size)
        count = max(constants.RESPONSE_ROWS, 500 * sampler.members)
        self._sources, oversampling = _favouring_tails(sampler.source.points, count)
        pick, noise = np.random.default_rng((*chain.options.seed, 0, 1)).random((2, count))
        self._members, self._cells = np.arange(count) % sampler.members, self._assign(pick)[0]
        self._groups = self._members * self._size + self._cells

        self._points, self._factors = np.empty((count, len(chain.inputs.features))), np.empty(count)
        for member in range(sampler.members):
            own = self._members == member
            self._points[own], self._factors[own] = self._morph(member, own)
        before = sampler.source.weights[self._sources] / oversampling
        after = self._sums(before * self._factors)
        self._yields = np.tile(self._shares, sampler.members) * normalisation.total.value / sampler.members
        self._weights = before * self._factors * _ratio(self._yields, after)[self._groups]
        self._mean_factors = _ratio(after, self._sums(before))

        self._sample = self._table(take(chain.source, self._sources), self._points, self._cells, noise, self._weights)
        metric = last.members[0].standardisation.matrix
        points = self._points.astype(np.float32)
        self._coordinates = RowCoordinates(
            chain.inputs.features, points, last.preprocessor, metric, constants.RESPONSE_STEP
        )

    def response(self, number: int, yield_changes: Floats, added: SignedEvents | None) -> EventResponse:
        """The response to one perturbation.

        δn = n (δ ln w − ⟨δ ln w⟩ + (δYₖ − Σ a) / Yₖ), where the mean is over the event's group and the sum over the
        arrivals in its cell. So each cell's total changes by δYₖ, and by nothing else.

        Args:
            number: Its position among those that the chain was trained with.
            yield_changes: δYₖ, for the cells of the signal region.
            added: The events that it adds to the source, if any.
        """
        displacements, log_changes = self._derivatives(number)
        arrivals, arrived = (None, np.zeros(self._size)) if added is None else self._arrivals(added)
        mean = _ratio(self._sums(self._weights * log_changes), self._sums(self._weights))
        missing = self._normalisation.by_cell(self._size, yield_changes) - arrived
        rescaling = _ratio(missing, np.bincount(self._cells, self._weights, self._size))
        changes = self._weights * (log_changes - mean[self._groups] + rescaling[self._cells])
        moved = (
            Displacements(self._coordinates, ScaledArray.of(displacements))
            if self._sampler.moves and displacements.any()
            else None
        )
        return EventResponse(self._sample, float(yield_changes.sum()), ScaledArray.of(changes), moved, arrivals)

    def _derivatives(self, number: int) -> tuple[Floats, Floats]:
        """δt and δ ln w of each event under its member's δβ, by a finite difference."""
        fits = self._sampler.chain.fits
        displacements, log_changes = np.zeros_like(self._points), np.zeros_like(self._factors)
        for member in range(self._sampler.members):
            changes, own = [fit.members[member].responses[number] for fit in fits], self._members == member
            rows = [fit.ensemble.design[self._normalisation.cells] for fit in fits]
            size = max(np.linalg.norm(row @ each, axis=1).max() for row, each in zip(rows, changes, strict=True))
            if size:
                gain = _PARAMETER_STEP / size
                points, factors = self._morph(member, own, [gain * each for each in changes])
                displacements[own] = (points - self._points[own]) / gain
                log_changes[own] = np.log(factors / self._factors[own]) / gain
        return displacements, log_changes

    def _arrivals(self, added: SignedEvents) -> tuple[Columns, Floats]:
        """The images of events added to the source, and their total weight in each cell.

        One with the share s of the source's weight, sent to cell k with the chance pₖ, has a = s Yₖ w / (⟨w⟩ pₖ).
        """
        sampler, chain, weight = self._sampler, self._sampler.chain, weights(added.table)
        # Events that cancel each other leave a smaller response with the same noise, so more of them are kept.
        least, most = constants.ARRIVAL_ROWS
        added = added.thinned(least * abs(weight).sum() / max(abs(weight.sum()), abs(weight).sum() * least / most))
        noise, raw = added.uniform(1), matrix(added.table, chain.inputs.features)
        members, (cells, chances) = (noise * sampler.members).astype(int), self._assign(added.uniform(2))
        points, factors = chain.fits[0].ensemble.preprocessor.forward(raw, noise), np.empty(len(raw))
        for member in np.unique(members).tolist():
            own = members == member
            flows = sampler.flows(member)
            points[own], factors[own] = flows(raw[own], points[own], noise[own], added.cells[own], cells[own])
        shares = weights(added.table) * chain.cell_factors[added.cells] / (chain.applied_sums @ chain.cell_factors)
        scales = _ratio(self._yields * sampler.members, self._mean_factors)[members * self._size + cells]
        weight = (shares * factors * scales / chances).astype(np.float32)
        table = self._table(added.table, points, cells, added.uniform(3), weight)
        return table, np.bincount(cells, weight, self._size).astype(np.float64)

    def _table(self, source: Columns, points: Array, cells: Array, noise: Floats, weight: Array) -> Columns:
        """The features, controls and weights of the `source` events, whose images in `cells` are `points`."""
        chain = self._sampler.chain
        table = {name: source[name] for name in chain.inputs.features}
        if self._sampler.moves and len(weight):
            # A signal may lie beyond the data's last event, where a retraining would move the limit.
            preprocessor, raw = chain.fits[-1].ensemble.preprocessor, matrix(table, table)
            if chain.source_is_data:
                low, high = preprocessor.limits.T
                limits = np.c_[np.minimum(low, raw.min(axis=0)), np.maximum(high, raw.max(axis=0))]
                preprocessor = replace(preprocessor, limits=limits)
            table = dict(zip(table, preprocessor.inverse(points), strict=True))
        return table | self._sampler.controls(source, cells, noise) | {WEIGHT: weight.astype(np.float32)}

    def _morph(self, member: int, own: Array, changes: list[Array] | None = None) -> tuple[Floats, Floats]:
        """The images and weight factors of one member's rows, which the mask `own` selects."""
        flows = self._sampler.flows(member)
        flows = flows if changes is None else replace(flows, changes=changes)
        return self._sampler.morph(flows, self._sources[own], self._cells[own])

    def _assign(self, pick: Floats) -> tuple[Array, Floats]:
        """A cell for each uniform number, and the chance that it had."""
        return assign(self._shares, pick, constants.EVEN_CELL_SHARE)[1:]

    def _sums(self, values: Floats) -> Floats:
        """Over each group."""
        return np.bincount(self._groups, values, self._sampler.members * self._size).astype(np.float64)


def _favouring_tails(points: Array, count: int) -> tuple[Array, Floats]:
    """`count` rows, with repeats, and how much each was favoured."""
    favour = tail_favour(points)
    rows = np.searchsorted(np.cumsum(favour), (np.arange(count) + 0.5) / count * favour.sum())
    return rows, favour[rows]


def _ratio(above: Array, below: Array) -> Floats:
    """Zero where `below` is not positive."""
    return np.asarray(np.divide(above, below, out=np.zeros(len(below)), where=below > 0), np.float64)
