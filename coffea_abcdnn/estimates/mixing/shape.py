"""Mixed events as a Shape, with the covariance of events that share recipients and donors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coffea_abcdnn.columns import WEIGHT, Array, Columns, Floats, scaled
from coffea_abcdnn.hemispheres.compiled import compiled
from coffea_abcdnn.prediction import Binning, Shape, Template, at_fixed_total

__all__ = ["BIAS", "MixedShape"]

BIAS = "mixing_bias"


@dataclass(frozen=True)
class MixedShape(Shape):
    """The mixed events of one region.

    `donors` is (recipients, pairs, 2): the donor events of every mix of each recipient that reached the
    region at all, negative for none. `slots` is each row's place in its first two axes. `uncorrected`
    are the weights before the bias correction, and `alpha` scales the statistical errors.
    """

    table: Columns
    slots: Array
    donors: Array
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
            shapes[BIAS] = raw * (values.sum() / raw.sum()) - values
        extra = (self.alpha**2 - 1) * np.diag(spread).clip(min=0)
        return Template(binning.edges, values, extra, shapes, spread=spread)

    def covariances(self, index: Array, bins: int) -> tuple[Floats, Floats]:
        """The covariance of the bins from the recipients, and what shared donors add to it.

        A recipient's mixes fluctuate together, so they count as one event: Σ s sᵀ, where s is their histogram.
        A donor decides only what its recipient leaves open, which is a mix's difference from the mean of that
        recipient's other mixes. The second part sums the products of those differences over all pairs of mixes
        that share a donor. Σw² alone would be too small by a factor of up to the number of pairs.
        """
        cells, weights = np.zeros(self.donors.shape[:2], np.int16), np.zeros(self.donors.shape[:2])
        cells.reshape(-1)[self.slots], weights.reshape(-1)[self.slots] = index, self.table[WEIGHT]
        return _covariances(cells, weights, *self._by_donor, bins)

    @cached_property
    def _by_donor(self) -> tuple[Array, Array]:
        """The slots in the order of their donors, and where each donor's begin and end."""
        donors = self.donors.ravel()
        order = np.argsort(donors)[np.count_nonzero(donors < 0) :]
        return (order >> 1).astype(np.uint32), np.r_[0, np.flatnonzero(np.diff(donors[order])) + 1, len(order)]


@compiled
def _covariances(cells: Array, weights: Array, slots: Array, bounds: Array, bins: int) -> tuple[Floats, Floats]:
    recipients, pairs = cells.shape
    own, shared = np.zeros((bins, bins)), np.zeros((bins, bins))
    for recipient in range(recipients):
        for i in range(pairs):
            for j in range(pairs):
                own[cells[recipient, i], cells[recipient, j]] += weights[recipient, i] * weights[recipient, j]
    before, touched = np.zeros(bins), np.empty(bins, np.int64)
    last_donor = np.full(bins, -1)
    for donor in range(len(bounds) - 1):
        count = 0
        for slot in slots[bounds[donor] : bounds[donor + 1]]:
            recipient, pair = divmod(np.int64(slot), pairs)
            for i in range(pairs):
                difference = weights[recipient, i] * (1.0 if i == pair else -1 / (pairs - 1))
                for at in range(count):
                    shared[cells[recipient, i], touched[at]] += difference * before[touched[at]]
            for i in range(pairs):
                cell = cells[recipient, i]
                if last_donor[cell] != donor:
                    last_donor[cell], before[cell], touched[count] = donor, 0.0, cell
                    count += 1
                before[cell] += weights[recipient, i] * (1.0 if i == pair else -1 / (pairs - 1))
    for i in range(bins):
        for j in range(i + 1):
            shared[i, j] = shared[j, i] = shared[i, j] + shared[j, i]
    return own, shared
