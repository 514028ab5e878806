"""The ratios of the cells' densities, from a classifier of the cell: the ABCD relation at each point x.

    n_c(x) ∝ exp η_c(x),        η_c(x) = Θ_c · φ(x) = o_c + Σₐ D_ca βₐ · φ(x)

φ is the `basis`, D the flow's own `design`, and o_c a free offset of each control cell. The control events fix β by
multinomial logistic regression, under a Gaussian prior whose widths the evidence sets, as in `prior`. The design then
gives η in cells that hold no event. A flow drags a step or a peak along with the rest; this leaves it where it is.

The loss is convex, and is minimised by Newton's method. It needs numpy alone.
"""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.basis import Basis
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events

__all__ = ["DensityRatio", "RatioFit", "softmax"]

_FITTED_NUMBERS = 6e7  # events × (functions + cells), which bounds the memory
_STEPS, _NEW_CURVATURE, _FIXED_PRIOR = 12, (0, 1, 2, 4, 7), 10  # the last steps converge under the final widths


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
        history: The loss for each event, before each step.
    """

    def __init__(self, events: Events, design: Design, generator: np.random.Generator) -> None:
        """Fit raw `events`, given in random order, with this `design`. `generator` draws the basis."""
        basis, size = Basis.draw(events, generator), len(design.matrix)
        groups, widths = basis.prior()
        most = min(constants.MOST_SOURCE_EVENTS, _FITTED_NUMBERS / (len(groups) + size))
        self.rows = _evenly_thinned(events.cells, most)
        self.events, self._control = events.rows(self.rows), events.filled_cells()
        self.functions = basis(self.events.points)
        # In these units the weights sum to the effective number of events, as a likelihood needs.
        weight = self.events.weights.astype(np.float64)
        self._unit = float(weight @ weight / weight.sum())
        self._weights = (weight / self._unit).astype(np.float32)
        self._labels = np.searchsorted(self._control, self.events.cells)
        self._design = design.matrix[:, 1:]
        self._set_prior(design, groups, widths)
        # Of the curvature only a rough value is needed, and it is the dearest part.
        self._few = _evenly_thinned(self.events.cells, constants.CURVATURE_EVENTS)
        self._few_counts = 1 / _shares(self.events.cells, self._few, size)[self.events.cells[self._few]]
        self.history: list[float] = []
        parameters = self._minimise()
        self.ratio = DensityRatio(basis, parameters, self._control, _shares(events.cells, self.rows, size))

    def response(self, added: Events) -> Array:
        """δΘ if the raw events `added` join the control cells: one Newton step on their gradient."""
        functions = self.ratio.basis(added.points)
        chances = softmax(self.ratio.logits(functions)[self._control])[0]
        weight = added.weights * self.ratio.kept[added.cells] / self._unit
        residuals = _residuals(chances, np.searchsorted(self._control, added.cells), weight.astype(np.float32))
        return self._parameters(self._covariance @ self._gradient(residuals, functions))

    def bootstrap(self, count: int, generator: np.random.Generator) -> list[Array]:
        """δΘ for `count` replicas, in which each event's weight is multiplied by 1 + a standard normal number."""
        functions, weight = self.functions[:, self._few], self._weights[self._few] * np.sqrt(self._few_counts)
        residuals = _residuals(self._chances[:, self._few], self._labels[self._few], weight.astype(np.float32))
        noises = (generator.standard_normal(len(weight), np.float32) for _ in range(count))
        return [self._parameters(self._covariance @ self._gradient(residuals * each, functions)) for each in noises]

    def prior_draws(self, count: int, generator: np.random.Generator) -> list[Array]:
        """δΘ for `count` draws from the prior, in the directions that the control cells do not constrain."""
        draws = constants.EXTRAPOLATION_SPREAD * generator.normal(size=(count, len(self._covariance)))
        return [self._parameters(self._covariance @ (draw / self._widths())) for draw in draws]

    def _set_prior(self, design: Design, groups: Array, widths: Floats) -> None:
        """Choose the coefficients to train, and their groups. All of an interaction's are one group."""
        guesses, families = design.term_widths[1:, None] * widths, design.families[1:]
        interacts = np.isin(families, list(design.interactions))
        most = min(constants.MOST_RATIO_COEFFICIENTS, 300 + int(self._weights.sum()) // 8)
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
        """Newton steps on −Σ w ln p + ½ Σ (β/σ)², with MacKay's update of σ after all but the last two. Returns Θ."""
        trained = len(self._term)
        point = np.r_[np.zeros(trained), np.log(np.bincount(self._labels, self._weights).clip(min=1))]
        self._chances, loss = self._evaluate(point)
        for number in range(_STEPS):
            self.history.append(loss / float(self._weights.sum()))
            if number in _NEW_CURVATURE:
                curvature = self._curvature()
            widths = self._widths()
            precisions = np.r_[widths[:trained] ** -2.0, np.zeros(len(self._control))]
            scaled = np.linalg.inv(curvature * np.outer(widths, widths) + np.eye(len(widths)))
            self._covariance = scaled * np.outer(widths, widths)
            gradient = self._gradient(_residuals(self._chances, self._labels, self._weights), self.functions)
            step = self._covariance @ (gradient - precisions * point)
            for fraction in constants.STEP_FRACTIONS:
                trial = point + fraction * step
                chances, new_loss = self._evaluate(trial)
                if new_loss + precisions @ trial**2 / 2 < loss + precisions @ point**2 / 2:
                    point, self._chances, loss = trial, chances, new_loss
                    break
            if number < _FIXED_PRIOR:
                squares = np.bincount(self._group, (precisions * point**2)[:trained])
                measured = np.bincount(self._group, (1 - np.diag(scaled)[:trained]).clip(min=0))
                hyperprior = self._firmness * np.sqrt(self._factors)
                self._factors = (self._factors * squares + hyperprior) / (measured + hyperprior)
        return self._parameters(point)

    def _parameters(self, point: Floats) -> Array:
        """Θ, from the trained coefficients followed by the offsets."""
        coefficients = np.zeros((self._design.shape[1], len(self.functions)))
        coefficients[self._term, self._function] = point[: len(self._term)]
        parameters = self._design @ coefficients
        parameters[self._control, 0] = point[len(self._term) :]
        return np.asarray(parameters, np.float32)

    def _evaluate(self, point: Floats) -> tuple[Array, float]:
        """p as (control cells, events), and −Σ w ln p of the events' own cells.

        A subtracted event would gain without limit from p → 0, so its ln p has a floor.
        """
        logits = self._parameters(point)[self._control] @ self.functions
        chances, log_sums = softmax(logits)
        losses = log_sums - logits[self._labels, np.arange(len(log_sums))]
        losses = np.where(self._weights < 0, losses.clip(max=constants.LARGEST_SUBTRACTED_LOSS), losses)
        return chances, float((losses * self._weights).sum(dtype=np.float64))

    def _gradient(self, residuals: Array, functions: Array) -> Floats:
        """Σ w (1_c − p_c) ∂η_c/∂(β, o), from the weighted residuals as (control cells, events)."""
        by_cell = (residuals @ functions.T).astype(np.float64)
        return np.asarray(np.r_[(self._design[self._control].T @ by_cell)[self._term, self._function], by_cell[:, 0]])

    def _curvature(self) -> Floats:
        """H = Σ w Cov_p(∂η/∂(β, o)), one pair of terms at a time. Negative weights cannot make it indefinite."""
        chances, weight = self._chances[:, self._few], (self._weights[self._few] * self._few_counts).astype(np.float32)
        design, functions = self._design[self._control].T.astype(np.float32), self.functions[:, self._few]
        means, trained = design @ chances, len(self._term)
        blocks = [np.flatnonzero(self._term == term) for term in range(len(design))]
        own = [functions[self._function[block]] for block in blocks]
        lower = np.zeros((trained + len(chances),) * 2)
        for first, block in enumerate(blocks):
            for second in range(first + 1):
                covariance = (design[first] * design[second]) @ chances - means[first] * means[second]
                lower[np.ix_(block, blocks[second])] = own[first] @ (own[second] * (covariance * weight)).T
            lower[trained:, block] = (chances * (design[first, :, None] - means[first]) * weight) @ own[first].T
        lower[trained:, trained:] = np.diag(chances @ weight) - (chances * weight) @ chances.T
        if weight.min() >= 0:
            return np.tril(lower) + np.tril(lower, -1).T
        values, vectors = np.linalg.eigh(lower)
        return np.asarray(vectors * abs(values) @ vectors.T)


def _residuals(chances: Array, labels: Array, weight: Array) -> Array:
    """w (1_c − p_c), as (cells, events)."""
    residuals = -chances * weight
    residuals[labels, np.arange(len(labels))] += weight
    return np.asarray(residuals)


def _evenly_thinned(cells: Array, most: float) -> Array:
    """The positions of about `most` events at most: the first n of each cell, with one n for all cells."""
    counts = np.bincount(cells)
    ordered = np.sort(counts)
    limit = ((most - np.cumsum(ordered) + ordered) / np.arange(len(ordered), 0, -1)).max()
    return np.sort(np.concatenate([np.flatnonzero(cells == cell)[: int(limit)] for cell in np.flatnonzero(counts)]))


def _shares(cells: Array, rows: Array, size: int) -> Floats:
    """The share of each of `size` cells' events that are among `rows`."""
    return np.asarray(np.bincount(cells[rows], minlength=size) / np.bincount(cells, minlength=size).clip(min=1))
