"""Weights that carry the mixed events onto the data, learned in the sidebands.

With z the normal scores of the inputs, and φ(z) all zᵢ, zᵢzⱼ and max(±zᵢ − a, 0), an event's weight is
w = exp(θ·φ). The last terms bend the tails, which far neighbours thin. θ maximises

    ln L = [Σ_data θ·φ − N ln Σ_mixed exp(θ·φ)] / u − Σₖ λₖ θₖ² / 2,

where both sums are weighted, N = Σ_data, and u is the variance that one event adds. So the weighted moments of the
mixed events approach the data's as far as the noise warrants. The precisions λ, one for each kind of term,
maximise the evidence, so the weights stay 1 where mixing closes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri

from coffea_abcdnn.core.binning import thinned
from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, concatenate, length, scaled, weighted_quantiles
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres.compiled import compiled
from coffea_abcdnn.hemispheres.kinematics import KINEMATICS
from coffea_abcdnn.methods.mixing.analysis import JETS

__all__ = ["NormalScores", "Reweighting", "Scored", "moments"]

MAX_INPUTS = 24
_FRACTIONS = np.r_[0.002, (np.arange(64) + 0.5) / 64, 0.998]
_BENDS = (1.0, 2.1)  # the values of a
_SAME = 0.995  # the correlation above which an input repeats an earlier one
_BEYOND = 0.05  # the share of the windows' events beyond the sidebands' range that makes a column a discriminant
_CURVATURE_ROWS = 40_000
_PRECISIONS = (3e5, 1e4, 1e7)
"""The least λ times the number of events, since a few dozen would fake any difference; the first λ; the greatest."""
_REFRESH = (0, 2, 5, 12)  # the Newton steps at which the curvature and λ are computed anew
_MOST_NEGATIVE = 0.8  # of the positive weight
_MOST_STEPS = 40
_CONVERGED = 1e-3  # the gain in 2 ln L that a further step would bring


@dataclass(frozen=True)
class NormalScores:
    """Maps each input to z = Φ⁻¹(F(x)), so that nothing depends on its units, and tails end at |z| = 2.9.

    Args:
        names: The inputs: the user's columns, and `KINEMATICS`.
        knots: For each, rising values and their normal scores.
    """

    names: tuple[str, ...] = ()
    knots: tuple[tuple[Floats, Floats], ...] = ()

    @classmethod
    def choose(
        cls, inside: Columns, sidebands: Columns, needed: Sequence[str], optional: Sequence[str]
    ) -> "NormalScores":
        """Take the `needed` columns, the jets' kinematics and the `optional` columns, up to `MAX_INPUTS`.

        An input is left out if it repeats another. An optional one is also left out if the mixed events `inside` the
        windows reach beyond those in the `sidebands`, as a discriminant's do: its weight there would be a guess.
        """
        within, beyond = (scaled(thinned(each), max(1, length(each) / 50_000)) for each in (inside, sidebands))
        sample, knots, scores = concatenate([within, beyond]), dict[str, tuple[Floats, Floats]](), list[Floats]()
        for name in dict.fromkeys([*needed, *KINEMATICS, *optional]):
            low, high = np.quantile(_column(beyond, name), _FRACTIONS[[0, -1]])
            outside = np.mean((_column(within, name) < low) | (_column(within, name) > high))
            quantiles = weighted_quantiles(_column(sample, name), np.abs(sample[WEIGHT]), _FRACTIONS)
            values, ties = np.unique(quantiles.astype(np.float64), return_inverse=True)
            if len(values) == 1 or len(knots) == MAX_INPUTS or (name not in needed and outside > _BEYOND):
                continue
            own = values, np.bincount(ties, ndtri(_FRACTIONS)) / np.bincount(ties)
            score = np.interp(_column(sample, name), *own)
            if all(abs(np.corrcoef(score, earlier)[0, 1]) < _SAME for earlier in scores):
                knots[name] = own
                scores.append(score)
        return cls(tuple(knots), tuple(knots.values()))

    def __call__(self, table: Columns) -> "Scored":
        """The events of `table`, by their scores."""
        scores = np.ones((len(self.names) + 1, length(table)), np.float32)
        for row, name, knots in zip(scores[1:], self.names, self.knots, strict=True):
            row[:] = np.interp(_column(table, name), *knots)
        return Scored(scores, table[WEIGHT])


@dataclass(frozen=True)
class Scored:
    """Events as their `weight` and their (1 + inputs, events) normal `scores`, whose first row is ones."""

    scores: Array
    weight: Floats

    def take(self, rows: Array) -> "Scored":
        """The events at these `rows`."""
        return Scored(self.scores[:, rows], self.weight[rows])

    def terms(self) -> Array:
        """φ, as (terms, events). The first term is 1."""
        first, second = np.triu_indices(len(self.scores))
        return np.concatenate([self.scores[first] * self.scores[second], _bends(self.scores)])

    def exponent(self, coefficients: Floats) -> Floats:
        """θ·φ for each event. Its products are the quadratic form zᵀΘz."""
        form, upper = np.zeros((len(self.scores),) * 2, np.float32), np.triu_indices(len(self.scores))
        form[upper], slopes = coefficients[: len(upper[0])], coefficients[len(upper[0]) :].astype(np.float32)
        exponent = np.empty(len(self.weight))
        for rows in _blocks(len(exponent)):
            block = self.scores[:, rows]
            exponent[rows] = np.einsum("ij,ij->j", form @ block, block) + slopes @ _bends(block)
        return exponent


def moments(scores: Array, weight: Floats) -> Floats:
    """Σ w φ over the events with these `scores` and this `weight`."""
    products, bends = np.zeros((len(scores),) * 2), np.zeros(2 * len(_BENDS) * (len(scores) - 1))
    for rows in _blocks(len(weight)):
        block, own = scores[:, rows].astype(np.float32, copy=False), weight[rows].astype(np.float32)
        products += (block * own) @ block.T
        bends += _bends(block) @ own
    return np.concatenate([products[np.triu_indices(len(products))], bends])


def _bends(scores: Array) -> Array:
    """max(±z − a, 0), as (terms, events)."""
    bends = np.empty((len(_BENDS), 2, len(scores) - 1, scores.shape[1]), np.float32)
    _bend(bends, np.ascontiguousarray(scores[1:]), np.array(_BENDS, np.float32))
    return bends.reshape(2 * len(_BENDS) * (len(scores) - 1), scores.shape[1])


@compiled
def _bend(bends: Array, scores: Array, starts: Array) -> None:
    zero = np.float32(0)
    for at, start in enumerate(starts):
        for row in range(len(scores)):
            for event in range(scores.shape[1]):
                bends[at, 0, row, event] = max(scores[row, event] - start, zero)
                bends[at, 1, row, event] = max(-scores[row, event] - start, zero)


def _blocks(size: int) -> list[slice]:
    """Short runs of events: they stay in the cache, and single precision cannot hold a long sum."""
    return [slice(start, start + 4096) for start in range(0, size, 4096)]


@dataclass(frozen=True)
class Reweighting:
    """Fitted weights. Every vector has an entry for each term of φ, of which the first is the normalisation.

    Args:
        inputs: The map from a table to normal scores. With no inputs, all weights are 1.
        coefficients: θ, normalised so that the mean weight in the sidebands is 1.
        covariance: Its posterior covariance, (N Cov(φ) / u + λ)⁻¹, apart from the normalisation.
        centre: The weighted mean of φ in the sidebands, with 0 as its first entry.
        precision: λ.
        events: N / u, the number of events that the fit is worth.
        limits: The range of θ·φ in the sidebands, beyond which it is not followed.
    """

    inputs: NormalScores
    coefficients: Floats
    covariance: Floats
    centre: Floats
    precision: Floats
    events: float
    limits: tuple[float, float]

    @classmethod
    def fit(
        cls, inputs: NormalScores, mixed: Scored, data: Scored, events: float, precision: Floats | None = None
    ) -> "Reweighting":
        """Maximise ln L by Newton's method.

        Args:
            inputs: The map that gave the scores.
            mixed: The mixed events in the sidebands.
            data: The data there, less the known backgrounds.
            events: N / u.
            precision: λ, if it is not to be chosen by the evidence.

        Returns:
            The weights and their uncertainty.
        """
        measured = moments(data.scores, data.weight)[1:] / data.weight.sum()
        positive, negative = mixed, mixed.take(mixed.weight < 0)
        if len(negative.weight):
            positive = mixed.take(mixed.weight >= 0)
        prior, kinds = np.full(len(measured), _PRECISIONS[1]) if precision is None else precision, _kinds(mixed)
        sample = np.random.default_rng(0).permutation(len(positive.weight))[:_CURVATURE_ROWS]
        terms, theta, weight = positive.take(sample).terms()[1:], np.zeros(len(measured)), positive.weight
        top = 0.0  # The largest exponent is taken out of `weight`, which could overflow.
        for number in range(_MOST_STEPS):
            if number <= _REFRESH[2]:
                current = np.r_[-top - np.log(weight.sum()), theta]
                goal, size = _with_negatives(measured, events, current, positive.take(sample), negative)
            slope = size * (goal - moments(positive.scores, weight)[1:] / weight.sum())
            if number in _REFRESH:
                curvature = events * _covariance(terms, weight[sample])
                if precision is None:
                    prior = _most_evident(curvature, slope + curvature @ theta, kinds, prior, _PRECISIONS[0] / events)
                covariance = np.linalg.inv(curvature + np.diag(prior))
            step = covariance @ (slope - prior * theta)
            if step @ (slope - prior * theta) < _CONVERGED and number >= _REFRESH[1]:
                break
            for trial in (theta + step / 2**halvings for halvings in range(12)):
                exponent = positive.exponent(np.r_[0, trial])
                tried = positive.weight * np.exp(exponent - (highest := exponent.max()))
                gain = size * (goal @ (trial - theta) - np.log(tried.sum() / weight.sum()) - highest + top)
                if gain - prior @ (trial**2 - theta**2) / 2 > -_CONVERGED:
                    theta, weight, top = trial, tried, highest
                    break
        exponent, reach = (each.exponent(np.r_[-top, theta]) for each in (mixed, positive))
        weight = mixed.weight * np.exp(exponent.clip(reach.min(), reach.max()))
        if not weight.sum() > 0:
            raise InputError("Negative weights cancel the others in the sidebands. Set `reweight: false`.")
        offset, centre = np.log(mixed.weight.sum() / weight.sum()), moments(mixed.scores, weight)[1:] / weight.sum()
        limits = float(reach.min() + offset), float(reach.max() + offset)
        return cls(
            inputs, np.r_[offset - top, theta], np.pad(covariance, (1, 0)), np.r_[0, centre], prior, events, limits
        )

    def factors(self, events: Scored) -> Floats:
        """The weight of each of the `events`."""
        return np.asarray(np.exp(events.exponent(self.coefficients).clip(*self.limits)), np.float64)

    def applied(self, table: Columns) -> Scored:
        """The events of `table`, weighted."""
        events = self.inputs(table)
        return replace(events, weight=events.weight * self.factors(events))

    def response(self, excess: Floats) -> Floats:
        """The change of θ, to first order, when the sidebands' data gain on the mixed events.

        Args:
            excess: The gain in Σ w φ, over the sidebands' Σ w.

        Returns:
            δθ = covariance · (excess − excess₀ centre) N / u, and δθ₀ = excess₀. It multiplies φ − centre.
        """
        change = self.events * self.covariance @ (excess - excess[0] * self.centre)
        return np.r_[excess[0], change[1:]]  # type: ignore[no-any-return]


def _column(table: Columns, name: str) -> Array:
    return table[name] if name in table else table[JETS][:, KINEMATICS.index(name)]


def _kinds(events: Scored) -> Array:
    """For each term of φ but the first: 0 if it is linear, 1 for a square, 2 for a product, and more for a bend."""
    first, second = (each[1:] for each in np.triu_indices(len(events.scores)))
    bends = 3 + np.arange(len(_BENDS)).repeat(2 * (len(events.scores) - 1))
    return np.concatenate([np.where(first == 0, 0, np.where(first == second, 1, 2)), bends])


def _with_negatives(
    goal: Floats, events: float, coefficients: Floats, positive: Scored, negative: Scored
) -> tuple[Floats, float]:
    """The moments that the positive mixed events must reach, and the sum that they stand for.

    ln L has no maximum if a fit may raise negative weights. So they join the data, with the weights of
    the present `coefficients`, for which the positive ones sum to 1.
    """
    if not len(negative.weight):
        return goal, events
    limits = np.quantile(positive.exponent(coefficients), [0.01, 0.99])
    sums = moments(negative.scores, -negative.weight * np.exp(negative.exponent(coefficients).clip(*limits)))
    share = min(sums[0], _MOST_NEGATIVE)
    return (1 - share) * goal + share * sums[1:] / sums[0], events / (1 - share)


def _covariance(terms: Array, weight: Floats) -> Floats:
    share = (weight / weight.sum()).astype(np.float32)
    centred = (terms - (terms @ share)[:, None]) * np.sqrt(share)
    return np.asarray(centred @ centred.T, np.float64)


def _most_evident(curvature: Floats, pull: Floats, kinds: Array, precision: Floats, least: float) -> Floats:
    """MacKay's fixed point for each kind of term: λ = Σ (1 − λ Cₖₖ) / Σ θₖ², with θ = C · `pull`."""
    for _ in range(15):
        covariance = np.linalg.inv(curvature + np.diag(precision))
        measured = np.bincount(kinds, 1 - precision * np.diag(covariance))
        squares = np.bincount(kinds, (covariance @ pull) ** 2)
        precision = (measured / squares.clip(min=1e-300)).clip(least, _PRECISIONS[2])[kinds]
    return precision
