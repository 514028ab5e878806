"""ABCDnn's prediction as events: each member's, and those of its varied copies."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, take, weights
from coffea_abcdnn.core.covariance import eigen_variations
from coffea_abcdnn.core.nuisance import EXTRAPOLATION, Nuisance, Shift
from coffea_abcdnn.core.prediction import Shape
from coffea_abcdnn.core.template import Binning, Template

__all__ = ["Copies", "EnsembleShape"]


@dataclass(frozen=True)
class Copies:
    """Equally long runs of the nominal rows, morphed again with changed parameters. Each run's weights sum to 1.

    `starts` has each run's first nominal row. The change was multiplied by `gain` and its effect is
    divided by it, since the effect grows faster than the noise of events that cross bin edges.
    """

    events: Columns
    starts: Array
    gain: float

    def shifts(self, binning: Binning, index: Array, weight: Floats) -> tuple[Floats, Floats]:
        """(copies, bins) changes from the nominal `index` and `weight`, and the variance that is only noise."""
        count = len(self.starts)
        new_index, new = binning.index(self.events).reshape(count, -1), weights(self.events).reshape(count, -1)
        shifts, noise = np.zeros((count, binning.size)), np.zeros(binning.size)
        for number, start in enumerate(self.starts):
            rows = slice(start, start + new.shape[1])
            before, after, old = index[rows], new_index[number], weight[rows] / weight[rows].sum()
            shifts[number] = np.bincount(after, new[number], binning.size) - np.bincount(before, old, binning.size)
            crossed = np.flatnonzero(before != after)
            noise += sum(np.bincount(bins[crossed], old[crossed] ** 2, binning.size) for bins in (before, after))
        return shifts / self.gain, noise / count / self.gain**2


@dataclass(frozen=True)
class EnsembleShape(Shape):
    """`table` holds equally many rows for each of `members`, in turn, and `sources` numbers their source events.

    `varied` has a retrained copy for each background's normalisation. `shifted` maps a name to the tables of
    the up and down simulation, each through the correction alone. `alternative` holds a prediction
    made another way, and its distance from the nominal is an uncertainty.
    """

    table: Columns
    sources: Array
    members: int
    moves: bool
    statistical: Copies
    extrapolation: Copies
    varied: Mapping[str, Copies] = field(default_factory=dict)
    shifted: Mapping[str, tuple[Columns, Columns]] = field(default_factory=dict)
    alternative: Columns | None = None

    def events(self) -> Columns:
        if self.moves:
            return self.table
        _, first, inverse = np.unique(self.sources, return_index=True, return_inverse=True)
        return {**take(self.table, first), WEIGHT: np.bincount(inverse, weights(self.table))}

    def template(self, binning: Binning) -> Template:
        index, weight = binning.index(self.table), weights(self.table)
        weight = weight / weight.sum()
        values = np.bincount(index, weight, binning.size).astype(np.float64)
        # One source event reaches a bin through several members, and fluctuates as one.
        by_source = sparse.csr_array((weight, (self.sources, index)), (self.sources.max() + 1, binning.size))
        variances = np.bincount(by_source.indices, by_source.data**2, binning.size).astype(np.float64)

        replicas, noise = self.statistical.shifts(binning, index, weight)
        spread = _covariance(replicas)
        if self.members > 1:
            member = np.repeat(np.arange(self.members), len(index) // self.members) * binning.size + index
            each, squares = (np.bincount(member, w, self.members * binning.size) for w in (weight, weight**2))
            spread += _covariance(each.reshape(self.members, -1)) * self.members
            own = squares.reshape(self.members, -1).sum(axis=0) * self.members
            noise = noise + (own - variances).clip(min=0) / (self.members - 1)

        draws, draw_noise = self.extrapolation.shifts(binning, index, weight)
        modes, rest = eigen_variations(_covariance(draws))
        shapes = {EXTRAPOLATION.component(rank): mode for rank, mode in enumerate(modes)}
        shapes |= {
            Nuisance.systematic(name): copies.shifts(binning, index, weight)[0].mean(axis=0)
            for name, copies in self.varied.items()
        }
        shapes |= {
            Nuisance.systematic(name): _half_difference(binning, *tables) for name, tables in self.shifted.items()
        }
        if self.alternative is not None:
            other = binning.fill(self.alternative)
            shapes[EXTRAPOLATION] = other.values / other.total - values
        variances = (variances + rest - noise - draw_noise).clip(min=0.1 * variances)
        shifts = {nuisance: Shift.symmetric(shape) for nuisance, shape in shapes.items()}
        return Template(binning.edges, values, variances, shifts, stat_covariance=spread, replicas=len(replicas))


def _covariance(rows: Array) -> Floats:
    return np.atleast_2d(np.cov(rows, rowvar=False))


def _half_difference(binning: Binning, up: Columns, down: Columns) -> Floats:
    """Of the two histograms, each at unit area."""
    upper, lower = binning.fill(up), binning.fill(down)
    return (upper.values / upper.total - lower.values / lower.total) / 2
