"""The stored first-order change of an ABCDnn prediction, for any observable.

A predicted event i of weight nᵢ changes its weight by δnᵢ and moves by δtᵢ in the flow's coordinates, and the events j
that a perturbation adds to the source arrive with the weights aⱼ. With the indicator 1_b of a bin,

    δN_b = Σᵢ δnᵢ 1_b(tᵢ) + Σᵢ nᵢ δtᵢ · ∇1_b(tᵢ) + Σⱼ aⱼ 1_b(xⱼ).

The derivative is a central difference. Every event takes a step of the same length h along its own δtᵢ, so that a
small response is no noisier than a large one:  δt · ∇1_b ≈ |δt| [1_b(t + h δt/|δt|) − 1_b(t − h δt/|δt|)] / 2h.
"""

from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, length, weights
from coffea_abcdnn.core.prediction import Response
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.flow.preprocessor import Preprocessor

__all__ = ["Displacements", "EventResponse", "RowCoordinates", "ScaledArray", "tail_favour"]


@dataclass(frozen=True)
class ScaledArray:
    """Numbers of any size at half precision: `values` times `scale`."""

    values: Array
    scale: float

    @classmethod
    def of(cls, numbers: Floats) -> "ScaledArray":
        """With the largest number near the top of float16's range."""
        scale = float(abs(numbers).max(initial=0)) / 2**15 or 1.0
        return cls((numbers / scale).astype(np.float16), scale)

    def numbers(self) -> Floats:
        """As float64."""
        return self.values.astype(np.float64) * self.scale


@dataclass(frozen=True)
class RowCoordinates:
    """Where a sample of predicted events lies in the flow's coordinates. All responses of a region share it.

    Attributes:
        features: The names of the flow's features, in its order.
        points: t, as (events, features).
        preprocessor: The map from t to the features.
        metric: The matrix A that gives the length |δt| = |δt A|, in standard deviations.
        step: h.
    """

    features: tuple[str, ...]
    points: Array
    preprocessor: Preprocessor
    metric: Floats
    step: float


@dataclass(frozen=True)
class Displacements:
    """δt of each of the events at `coordinates`, as (events, features) `moves`."""

    coordinates: RowCoordinates
    moves: ScaledArray

    def crossings(self, table: Columns, binning: Binning) -> list[tuple[Array, Floats]]:
        """The bins and signed weights of the central difference, for rows of `table` whose two ends differ in bin."""
        own, moves = self.coordinates, self.moves.numbers()
        lengths = np.linalg.norm(moves @ own.metric, axis=1)
        steps = moves * (own.step / lengths.clip(min=1e-300))[:, None]
        ends = (zip(own.features, own.preprocessor.inverse(own.points + each), strict=True) for each in (steps, -steps))
        ahead, behind = (binning.index(table | dict(end)) for end in ends)
        crossed = np.flatnonzero(ahead != behind)
        flux = (weights(table) * lengths / (2 * own.step))[crossed]
        return [(ahead[crossed], flux), (behind[crossed], -flux)]


@dataclass(frozen=True)
class EventResponse(Response):
    """The response to one perturbation.

    Attributes:
        table: The sample of predicted events that it acts on. Rows that move have the weights n, in events.
        yield_change: The change of the yield.
        weight_changes: δn.
        displacements: δt, or None if no event moves.
        arrivals: The images of the events added to the source, with the weights a, or None.
        factor: A factor on the whole response.
    """

    table: Columns
    yield_change: float
    weight_changes: ScaledArray
    displacements: Displacements | None
    arrivals: Columns | None
    factor: float = 1.0

    @property
    def total(self) -> float:
        """The change of the yield, in events."""
        return self.factor * self.yield_change

    def mirrored(self) -> "EventResponse":
        """The response to the opposite perturbation. It takes no further storage."""
        return replace(self, factor=-self.factor)

    def change(self, binning: Binning) -> Template:
        """δN in each bin, with the Σw² of the rows that make it as its variance."""
        index, changes = binning.index(self.table), self.weight_changes.numbers()
        arrived = self.arrivals if self.arrivals is not None and length(self.arrivals) else None
        # Half precision must not change the total.
        missing = self.yield_change - changes.sum() - (0 if arrived is None else weights(arrived).sum())
        parts = [(index, changes + missing * abs(changes) / (abs(changes).sum() or 1))]
        if arrived is not None:
            parts.append((binning.index(arrived), weights(arrived)))
        if self.displacements is not None:
            parts += self.displacements.crossings(self.table, binning)
        bins, weight = map(np.concatenate, zip(*parts, strict=True))
        values, variances = (np.bincount(bins, each, binning.size).astype(np.float64) for each in (weight, weight**2))
        return Template(binning.edges, values, variances).scaled(self.factor)


def tail_favour(points: Array) -> Floats:
    """1/√n for each of the (events, features) `points`, where n events lie beyond it in its most extreme feature.

    A search looks in the tails, so a sample drawn with these chances has more rows there.
    """
    ranks = points.argsort(axis=0, kind="stable").argsort(axis=0) + 0.5
    return np.asarray(np.minimum(ranks, len(points) - ranks).min(axis=1) ** -0.5, np.float64)
