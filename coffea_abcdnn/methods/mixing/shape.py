"""Mixed events as a Shape, with the covariance of events that share recipients and donors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, scaled
from coffea_abcdnn.core.covariance import at_fixed_total
from coffea_abcdnn.core.nuisance import Nuisance, Shift
from coffea_abcdnn.core.prediction import Shape
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.hemispheres.compiled import compiled

__all__ = ["BIAS", "MixedShape"]

BIAS = Nuisance("mixing_bias", "mixing_bias", "run")
_BLOCK = 4096  # donors whose mixes are gathered at a time, to stay in the cache


@dataclass(frozen=True)
class MixedShape(Shape):
    """The mixed events of one region.

    Events are known by their hashes. `recipients` are those that reached the region at all, and `donors`,
    as (recipients, pairs, 2), those of all their mixes, or 0 for none. `slots` is each row's place in the
    first two axes. `observed` are, in order, the events that a closure compares these with.

    `uncorrected` are the weights before the bias correction, and `alpha` scales the statistical errors.
    """

    table: Columns
    slots: Array
    recipients: Array
    donors: Array
    observed: Array | None = None
    uncorrected: Floats | None = None
    alpha: float = 1.0

    def events(self) -> Columns:
        return self.table

    def corrected(self, factors: Floats) -> "MixedShape":
        return replace(self, table=scaled(self.table, factors), uncorrected=self.table[WEIGHT])

    def template(self, binning: Binning) -> Template:
        index = binning.index(self.table)
        values = np.bincount(index, self.table[WEIGHT], binning.size).astype(np.float64)
        strengths, directions = np.linalg.eigh(sum(self.covariances(index, binning.size)))
        spread = at_fixed_total((directions * strengths.clip(min=0)) @ directions.T, values)
        shapes = {}
        if self.uncorrected is not None:
            raw = np.bincount(index, self.uncorrected, binning.size)
            shapes[BIAS] = Shift.symmetric(raw * (values.sum() / raw.sum()) - values)
        extra = (self.alpha**2 - 1) * np.diag(spread).clip(min=0)
        named = {"mixing_alpha": extra} if self.alpha > 1 else {}
        return Template(binning.edges, values, extra, shapes, stat_covariance=spread, named_variances=named)

    def shared_noise(self, binning: Binning, observed: Columns) -> Floats:
        """An observed event moves the prediction too, as a recipient and as a donor. See `covariances`."""
        if self.observed is None or not len(self.observed):
            return np.zeros((binning.size, binning.size))
        grid = self._grid(binning.index(self.table))
        return _shared_noise(*grid, *self._observed_rows, binning.index(observed), observed[WEIGHT], binning.size)

    def covariances(self, index: Array, bins: int) -> tuple[Floats, Floats]:
        """The covariance of the bins from the recipients, and what shared donors add to it.

        A recipient's mixes fluctuate together, so they count as one event: Σ s sᵀ, where s is their histogram.
        A donor decides only what its recipient leaves open, which is a mix's difference from the mean of that
        recipient's other mixes. The second part sums the products of those differences over all pairs of mixes
        that share a donor. Σw² alone would be too small by a factor of up to the number of pairs.
        """
        (cells, weights), (rows, places, bounds) = self._grid(index), self._by_donor
        own, alone = _by_recipient(cells, weights, self.donors, bins)
        shared = -alone
        for first in range(0, len(bounds) - 1, _BLOCK):
            block = bounds[first : first + _BLOCK + 1]
            chosen, at = rows[block[0] : block[-1]], places[block[0] : block[-1]]
            _add_by_donor(shared, cells.take(chosen, axis=0), weights.take(chosen, axis=0), at, block - block[0])
        return own, shared

    def _grid(self, index: Array) -> tuple[Array, Floats]:
        """Each mix's bin and weight, as (recipients, pairs). One outside the region has no weight."""
        cells, weights = np.zeros(self.donors.shape[:2], np.int16), np.zeros(self.donors.shape[:2])
        cells.reshape(-1)[self.slots], weights.reshape(-1)[self.slots] = index, self.table[WEIGHT]
        return cells, weights

    @cached_property
    def _observed_rows(self) -> tuple[Array, Array]:
        """Of the recipients and of the donors, or -1."""
        assert self.observed is not None
        found = [(each, np.searchsorted(self.observed, each)) for each in (self.recipients, self.donors)]
        own, lent = (np.where(self.observed.take(at, mode="clip") == each, at, -1) for each, at in found)
        return own.astype(np.int32), lent.astype(np.int32)

    @cached_property
    def _by_donor(self) -> tuple[Array, Array, Array]:
        """The mixes' recipients and pairs in the order of their donors, and where each donor's begin and end."""
        donors = self.donors.ravel()
        order = np.argsort(donors)[np.count_nonzero(donors == 0) :]
        rows, places = np.divmod(order >> 1, self.donors.shape[1])
        bounds = np.r_[0, np.flatnonzero(np.diff(donors[order])) + 1, len(order)]
        return rows.astype(np.uint32), places.astype(np.uint8), bounds


@compiled
def _by_recipient(cells: Array, weights: Array, donors: Array, bins: int) -> tuple[Floats, Floats]:
    """Σ s sᵀ, and the products of each mix's difference with itself, once for each of its donors."""
    recipients, pairs = cells.shape
    own, alone = np.zeros((bins, bins)), np.zeros((bins, bins))
    for recipient in range(recipients):
        lenders = np.int64(donors[recipient, 0, 0] != 0) + np.int64(
            donors[recipient, 0, 1] != 0
        )  # alike in all its mixes
        for i in range(pairs):
            for j in range(pairs):
                product, at = weights[recipient, i] * weights[recipient, j], (cells[recipient, i], cells[recipient, j])
                own[at] += product
                alone[at] += product * lenders * _contrast(i, j, pairs) * pairs / (pairs - 1)
    return own, alone


@compiled
def _add_by_donor(total: Floats, cells: Array, weights: Array, places: Array, bounds: Array) -> None:
    """Add u uᵀ, where u sums the differences of one donor's mixes: rows of these arrays, at `places` in them."""
    bins, pairs = len(total), cells.shape[1]
    summed, touched, last_donor = np.zeros(bins), np.empty(bins + 1, np.int64), np.full(bins, -1)
    for donor in range(len(bounds) - 1):
        count = 0
        for row in range(bounds[donor], bounds[donor + 1]):
            for i in range(pairs):
                touched[count] = cell = cells[row, i]
                count += last_donor[cell] != donor
                last_donor[cell] = donor
                summed[cell] += weights[row, i] * _contrast(i, places[row], pairs)
        for i in range(count):
            for j in range(count):
                total[touched[i], touched[j]] += summed[touched[i]] * summed[touched[j]]
        for i in range(count):
            summed[touched[i]] = 0


@compiled
def _shared_noise(
    cells: Array, weights: Array, recipients: Array, donors: Array, index: Array, observed: Array, bins: int
) -> Floats:
    shared, pairs = np.zeros((bins, bins)), cells.shape[1]
    for recipient, own in enumerate(recipients):
        for pair in range(pairs):
            if own >= 0:
                shared[cells[recipient, pair], index[own]] += weights[recipient, pair] * observed[own]
            for side in range(2):
                donor = donors[recipient, pair, side]
                if donor >= 0:
                    for i in range(pairs):
                        difference = weights[recipient, i] * _contrast(i, pair, pairs)
                        shared[cells[recipient, i], index[donor]] += difference * observed[donor]
    return shared


@compiled
def _contrast(i: int, pair: int, pairs: int) -> float:
    """The coefficient of mix i in the mix `pair` less the mean of the others."""
    return 1.0 if i == pair else -1 / (pairs - 1)
