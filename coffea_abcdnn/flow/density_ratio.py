"""The ratios of the cells' densities, from a classifier of the cell: the ABCD relation at each point x.

    n_c(x) ∝ exp η_c(x),        η_c(x) = Θ_c · φ(x) = o_c + Σₐ D_ca βₐ · φ(x)

φ is the `basis`, D the flow's own `design`, and o_c a free offset of each control cell. The control events fix β by
multinomial logistic regression, under a Gaussian prior whose widths the evidence sets, as in `prior`. The design then
gives η in cells that hold no event. A flow drags a step or a peak along with the rest; this leaves it where it is.

The loss is convex, and is minimised by Newton's method. It needs no torch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from coffea_abcdnn.core.columns import Array, Floats, runs
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.basis import BATCH, Basis
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events

__all__ = ["DensityRatio", "RatioFit", "evenly_thinned", "kept_shares", "softmax"]

_ROUNDINGS = (1e-6, 3e-5, 1e-3)  # shares by which the curvature's diagonal is raised, until float32 can factor it


class _Plan(NamedTuple):
    """A run of Newton `steps`. The curvature is computed anew before some, and σ is updated after the first few."""

    steps: int
    new_curvature: tuple[int, ...]
    updates: int


_ROUGH, _FINE = _Plan(6, (0, 1, 3), 5), _Plan(4, (0, 2), 2)


class _Sample(NamedTuple):
    """Events: φ as (functions, events), the number of each one's cell among the control cells, and its weight."""

    functions: Array
    labels: Array
    weights: Array


@dataclass(frozen=True)
class DensityRatio:
    """η_c(x).

    Attributes:
        basis: φ.
        parameters: Θ, as (cells, functions). The offsets are in column 0, and mean nothing outside `control`.
        control: The cells that were fitted.
        kept: The share of each cell's events that were fitted. The offsets are those of that sample.
    """

    basis: Basis
    parameters: Array
    control: Array
    kept: Floats

    def logits(self, functions: Array) -> Array:
        """η as (cells, events), from φ as (functions, events)."""
        return np.asarray(self.parameters @ functions)


def softmax(logits: Array) -> tuple[Array, Array]:
    """p_c = exp η_c / Σ exp η, and ln Σ exp η, for (cells, events) `logits` η."""
    largest = logits.max(axis=0)
    chances = np.exp(logits - largest)
    sums = chances.sum(axis=0)
    return chances / sums, np.log(sums) + largest


class RatioFit:
    """A fitted `DensityRatio`, and the changes δΘ that its uncertainties and responses consist of.

    Attributes:
        ratio: The result.
        rows: The positions of the events that were fitted. Only the largest cells are thinned.
        events: Those events.
        functions: Their φ, as (functions, events).
        history: The loss for each event, after each step on the whole sample.
    """

    def __init__(self, events: Events, design: Design, generator: np.random.Generator) -> None:
        """Fit raw `events`, given in random order, with this `design`. `generator` draws the basis."""
        basis, size = Basis.draw(events, generator), len(design.matrix)
        groups, widths = basis.prior()
        self.rows = evenly_thinned(events.cells, constants.FITTED_NUMBERS / (len(groups) + size))
        self.events, self._control = events.rows(self.rows), events.filled_cells()
        self.functions = basis(self.events.points)
        # In these units the weights sum to the effective number of events, as a likelihood needs.
        weight = self.events.weights.astype(np.float64)
        self._unit = float(weight @ weight / weight.sum())
        labels, shares = np.searchsorted(self._control, self.events.cells), (weight / self._unit).astype(np.float32)
        self._all_events, self._design = _Sample(self.functions, labels, shares), design.matrix[:, 1:]
        self._set_prior(design, groups, widths)
        self._few = evenly_thinned(labels, constants.CURVATURE_EVENTS)
        self._few_events = _Sample(*(each.take(self._few, axis=-1) for each in self._all_events))
        self._few_shares = kept_shares(labels, self._few, len(self._control)).astype(np.float32)
        self.history: list[float] = []
        parameters = self._minimise()
        self.ratio = DensityRatio(basis, parameters, self._control, kept_shares(events.cells, self.rows, size))

    def response(self, added: Events) -> Array:
        """δΘ if the raw events `added` join the control cells: one Newton step on their gradient."""
        functions = self.ratio.basis(added.points)
        chances = softmax(self.ratio.logits(functions)[self._control])[0]
        weight = added.weights * self.ratio.kept[added.cells] / self._unit
        residuals = _residuals(chances, np.searchsorted(self._control, added.cells), weight.astype(np.float32))
        return self._parameters(self._solve(self._gradient(residuals @ functions.T)))

    def bootstrap(self, count: int, generator: np.random.Generator) -> list[Array]:
        """δΘ for `count` replicas, in which each event's weight is multiplied by 1 + a standard normal number."""
        functions, labels, weight = self._few_events
        residuals = _residuals(self._chances[:, self._few], labels, weight / np.sqrt(self._few_shares[labels]))
        noises = generator.standard_normal((count, len(weight)), np.float32)
        sums = np.stack([noises * each @ functions.T for each in residuals], axis=1)
        return [self._parameters(self._solve(self._gradient(by_cell))) for by_cell in sums]

    def prior_draws(self, count: int, generator: np.random.Generator) -> list[Array]:
        """δΘ for `count` draws from the prior, in the directions that the control cells do not constrain."""
        draws = constants.EXTRAPOLATION_SPREAD * generator.normal(size=(count, len(self._root)))
        return [self._parameters(self._solve(draw / self._widths())) for draw in draws]

    def _set_prior(self, design: Design, groups: Array, widths: Floats) -> None:
        """Choose the coefficients to train, and their groups. All of an interaction's are one group."""
        guesses, families = design.term_widths[1:, None] * widths, design.families[1:]
        interacts = np.isin(families, list(design.interactions))
        most = min(constants.MOST_RATIO_COEFFICIENTS, 300 + int(self._all_events.weights.sum()) // 8)
        term, self._function = design.largest(np.vstack([0 * widths, guesses]), most)
        self._term = term - 1
        self._guess = guesses[self._term, self._function]
        keys = families[self._term] * (groups.max() + 1) + groups[self._function] * ~interacts[self._term]
        _, first, self._group = np.unique(keys, return_index=True, return_inverse=True)
        self._firmness = np.where(interacts[self._term[first]], constants.INTERACTION_FIRMNESS, 1.0)
        self._factors = np.ones(len(first))

    def _widths(self) -> Floats:
        """σ of each coefficient, and then 1 for each offset, which only damps its steps."""
        return np.asarray(np.r_[self._guess * np.sqrt(self._factors[self._group]), np.ones(len(self._control))])

    def _minimise(self) -> Array:
        """Θ at the minimum of −Σ w ln p + ½ Σ (β/σ)².

        Far from it, Newton's steps overshoot in the rare cells. So the few events, whose cells are about equally
        full, are fitted first. Thinning a cell changes only its offset.
        """
        few, trained = self._few_events, len(self._term)
        point = np.r_[np.zeros(trained), np.log(np.bincount(few.labels, few.weights).clip(min=1))]
        point = self._descend(point, few, slice(None), few, _ROUGH)
        point[trained:] -= np.log(self._few_shares)
        scaled_up = few._replace(weights=few.weights / self._few_shares[few.labels])
        return self._parameters(self._descend(point, self._all_events, self._few, scaled_up, _FINE))

    def _descend(self, point: Floats, events: _Sample, rows: Array | slice, few: _Sample, plan: _Plan) -> Floats:
        """Newton steps on `events`, with MacKay's updates of σ. Their `rows`, given as `few`, set the curvature."""
        trained = len(self._term)
        self._chances, loss, gradient = self._evaluate(point, events)
        for number in range(plan.steps):
            if number in plan.new_curvature:
                curvature = self._curvature(few, self._chances[:, rows])
            widths = self._widths()
            precisions = np.r_[widths[:trained] ** -2.0, np.zeros(len(self._control))]
            if number <= plan.updates:
                self._root = _covariance_root(curvature, widths.astype(np.float32))
            step = self._solve(gradient - precisions * point)
            for fraction in constants.STEP_FRACTIONS:
                trial = point + fraction * step
                chances, new_loss, new_gradient = self._evaluate(trial, events)
                if new_loss + precisions @ trial**2 / 2 < loss + precisions @ point**2 / 2:
                    point, self._chances, loss, gradient = trial, chances, new_loss, new_gradient
                    break
            if events is self._all_events:
                self.history.append(loss / float(events.weights.sum()))
            if number < plan.updates:
                squares = np.bincount(self._group, (precisions * point**2)[:trained])
                variances = np.einsum("kj,kj->j", self._root, self._root)
                measured = np.bincount(self._group, (1 - precisions * variances)[:trained].clip(min=0))
                hyperprior = self._firmness * np.sqrt(self._factors)
                self._factors = (self._factors * squares + hyperprior) / (measured + hyperprior)
        return point

    def _parameters(self, point: Floats) -> Array:
        """Θ, from the trained coefficients followed by the offsets."""
        coefficients = np.zeros((self._design.shape[1], len(self.functions)))
        coefficients[self._term, self._function] = point[: len(self._term)]
        parameters = self._design @ coefficients
        parameters[self._control, 0] = point[len(self._term) :]
        return np.asarray(parameters, np.float32)

    def _solve(self, gradient: Floats) -> Floats:
        """(H + σ⁻²)⁻¹ times a gradient."""
        return np.asarray(self._root @ gradient.astype(np.float32) @ self._root, np.float64)

    def _evaluate(self, point: Floats, events: _Sample) -> tuple[Array, float, Floats]:
        """p as (control cells, events), the loss −Σ w ln p of the events' own cells, and its `_gradient`.

        A subtracted event would gain without limit from p → 0, so its ln p has a floor.
        """
        parameters, chances, loss = self._parameters(point)[self._control], [], 0.0
        by_cell = np.zeros(parameters.shape)
        for rows in runs(len(events.labels), BATCH):
            functions, labels, weight = (each[..., rows] for each in events)
            logits = parameters @ functions
            own, log_sums = softmax(logits)
            losses = log_sums - logits[labels, np.arange(len(labels))]
            losses = np.where(weight < 0, losses.clip(max=constants.LARGEST_SUBTRACTED_LOSS), losses)
            loss += float((losses * weight).sum(dtype=np.float64))
            by_cell += _residuals(own, labels, weight) @ functions.T
            chances.append(own)
        return np.hstack(chances), loss, self._gradient(by_cell)

    def _gradient(self, by_cell: Array) -> Floats:
        """Σ w (1_c − p_c) ∂η_c/∂(β, o), from Σ w (1_c − p_c) φ as (control cells, functions)."""
        return np.asarray(np.r_[(self._design[self._control].T @ by_cell)[self._term, self._function], by_cell[:, 0]])

    def _curvature(self, events: _Sample, chances: Array) -> Array:
        """H = Σ w Dᵀ V D ⊗ φ φᵀ, where V = diag p − p pᵀ, and the offsets are further terms with φ = 1 alone.

        The events are put in groups of similar ln p, within which V / tr V is replaced by its mean. Each group then
        needs one matrix Σ w tr V φ φᵀ, not one for each pair of terms. Negative weights cannot make H indefinite.
        """
        weight = events.weights
        design = np.hstack([self._design[self._control], np.eye(len(chances))]).astype(np.float32)
        traces, by_term, by_function = (chances * (1 - chances)).sum(axis=0), [], []
        for rows in _similar(chances):
            own, size = chances[:, rows], abs(weight[rows])
            variance = (np.diag(own @ size) - own * size @ own.T) / max(size @ traces[rows], 1e-12)
            by_term.append(design.T @ variance @ design)
            functions = events.functions.take(rows, axis=1) * np.sqrt(size * traces[rows])
            subtracted = functions[:, weight[rows] < 0]
            by_function.append(functions @ functions.T - 2 * subtracted @ subtracted.T)
        term = np.r_[self._term, self._design.shape[1] + np.arange(len(chances))]
        function, terms, functions = (
            np.r_[self._function, np.zeros(len(chances), int)],
            np.array(by_term),
            np.array(by_function),
        )
        blocks = (
            np.tensordot(terms[:, each], functions[:, function[term == each]], (0, 0)) for each in np.unique(term)
        )
        curvature = np.hstack([block[term, :, function] for block in blocks])
        if weight.min() >= 0:
            return curvature
        values, vectors = np.linalg.eigh(curvature)
        return np.asarray(vectors * abs(values) @ vectors.T)


def _similar(chances: Array) -> list[Array]:
    """The positions of each group of events, by the nearest of a few events in ln p. `chances` p is (cells, events)."""
    logs = np.log(chances + 1e-3)
    centres = logs[:, :: -(-logs.shape[1] // constants.CURVATURE_GROUPS)]
    nearest = (logs.T @ centres - np.square(centres).sum(axis=0) / 2).argmax(axis=1)
    return [np.flatnonzero(nearest == group) for group in np.unique(nearest)]


def _covariance_root(curvature: Array, widths: Array) -> Array:
    """R with RᵀR = (H + σ⁻²)⁻¹. It comes from σHσ + 1, which is well conditioned however narrow the prior is."""
    for rounding in _ROUNDINGS:
        precision = curvature * widths
        precision *= widths[:, None]
        np.fill_diagonal(precision, np.diag(precision) * (1 + rounding) + 1)
        factor, failed = lapack.spotrf(precision.T, overwrite_a=True)
        if not failed:
            break
    else:
        raise InputError("Training failed: a region's weights nearly cancel, or a few events carry all of them.")
    root = lapack.strtri(factor, overwrite_c=True)[0].T
    root *= widths
    return np.asarray(root)


def _residuals(chances: Array, labels: Array, weight: Array) -> Array:
    """w (1_c − p_c), as (cells, events)."""
    residuals = -chances * weight
    residuals[labels, np.arange(len(labels))] += weight
    return np.asarray(residuals)


def evenly_thinned(cells: Array, most: float) -> Array:
    """The positions of about `most` events at most: the first n of each cell, with one n for all cells."""
    counts = np.bincount(cells)
    ordered = np.sort(counts)
    limit = ((most - np.cumsum(ordered) + ordered) / np.arange(len(ordered), 0, -1)).max()
    return np.sort(np.concatenate([np.flatnonzero(cells == cell)[: int(limit)] for cell in np.flatnonzero(counts)]))


def kept_shares(cells: Array, rows: Array, size: int) -> Floats:
    """The share of each of `size` cells' events that are among `rows`."""
    return np.asarray(np.bincount(cells[rows], minlength=size) / np.bincount(cells, minlength=size).clip(min=1))
