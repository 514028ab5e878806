"""Mixed events as a Shape, with the covariance of events that share recipients and donors."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.sparse import csr_array

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, length, scaled, take
from coffea_abcdnn.core.covariance import at_fixed_total, eigen_variations
from coffea_abcdnn.core.nuisance import OWN_DATA, Nuisance, Shift
from coffea_abcdnn.core.prediction import Shape
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.methods.mixing import covariance

__all__ = ["BIAS", "MixedShape"]

BIAS = Nuisance("mixing_bias", "mixing_bias", "method")
_BLOCK = 4096  # donors whose mixes are gathered at a time, to stay in the cache


@dataclass(frozen=True)
class MixedShape(Shape):
    """The mixed events of one region. Events are known by any distinct numbers but 0.

    Args:
        table: The mixed events, and after them any signed rows that subtract known backgrounds.
        slots: Each mixed event's place among (recipients, pairs).
        recipients: Those that reached the region at all.
        donors: As (recipients, pairs, 2), those of all their mixes, or 0 for none.
        observed: In rising order, the events that a closure test compares these with.
        uncorrected: The weights before the replicas' bias correction, if there is one.
        alpha: A factor on the statistical errors.
        subtracted: For each subtracted row, the simulated event that it comes from, numbered from 0.
        fitted_data: What the data that a fit compares these events with have been in making them.
    """

    table: Columns
    slots: Array
    recipients: Array
    donors: Array
    observed: Array | None = None
    uncorrected: Floats | None = None
    alpha: float = 1.0
    subtracted: Array | None = None
    fitted_data: Literal["recipients", "donors"] | None = None

    def events(self) -> Columns:
        return self.table

    def weighted(self, factors: Floats) -> "MixedShape":
        """With each row's weight multiplied by its entry in `factors`."""
        return replace(self, table=scaled(self.table, factors))

    def selected(self, mask: Array) -> "MixedShape":
        """The rows in `mask`, and the recipients that they come from."""
        pairs, slots = self.donors.shape[1], self.slots[mask[: len(self.slots)]]
        kept, places = np.unique(slots // pairs, return_inverse=True)
        return replace(
            self,
            table=take(self.table, mask),
            slots=(places * pairs + slots % pairs).astype(np.uint32),
            recipients=self.recipients[kept],
            donors=self.donors[kept],
            uncorrected=None if self.uncorrected is None else self.uncorrected[mask],
            subtracted=None if self.subtracted is None else self.subtracted[mask[len(self.slots) :]],
        )

    def template(self, binning: Binning) -> Template:
        index = binning.index(self.table)
        values = np.bincount(index, self.table[WEIGHT], binning.size).astype(np.float64)
        own, lent = self.covariances(index, binning.size)
        simulated = self._simulation_covariance(index, binning.size)
        spread = at_fixed_total(_positive(own + lent + simulated), values)
        shapes, named = {}, {}
        if self.uncorrected is not None:
            raw = np.bincount(index, self.uncorrected, binning.size)
            shapes[BIAS] = Shift.symmetric(raw * (values.sum() / raw.sum()) - values)
        if self.alpha > 1:
            named["mixing_alpha"] = (self.alpha**2 - 1) * np.diag(spread).clip(min=0)
        if self.fitted_data:
            sampling = own if self.fitted_data == "donors" else self._sampling_covariance(index, own)
            shared = at_fixed_total(_positive(own + lent - sampling), values)
            spread = at_fixed_total(_positive(sampling + simulated), values)
            shifts, named[OWN_DATA.source] = eigen_variations(shared)
            shapes |= {OWN_DATA.component(rank): Shift.symmetric(shift) for rank, shift in enumerate(shifts)}
        variances = sum(named.values(), np.zeros(binning.size))
        return Template(binning.edges, values, variances, shapes, stat_covariance=spread, named_variances=named)

    def shared_noise(self, binning: Binning, observed: Columns) -> Floats:
        """An observed event moves the prediction too, as a recipient and as a donor. See `covariances`."""
        if self.observed is None or not len(self.observed):
            return np.zeros((binning.size, binning.size))
        grid, index = self._grid(binning.index(self.table)), binning.index(observed)
        return covariance.with_observed(*grid, *self._observed_rows, index, observed[WEIGHT], binning.size)

    def covariances(self, index: Array, bins: int) -> tuple[Floats, Floats]:
        """The covariance of the bins from the recipients, and what shared donors add to it.

        A recipient's mixes fluctuate together, so they count as one event: Σ s sᵀ, where s is their histogram.
        A donor decides only what its recipient leaves open, which is a mix's difference d from the mean of that
        recipient's other mixes. The second part is Σ dᵢ dⱼᵀ over all pairs i ≠ j of mixes that share a donor.
        Σw² alone would be too small by a factor of up to the number of pairs.

        Args:
            index: Each row's bin.
            bins: The number of bins.
        """
        (cells, weights), (rows, places, bounds) = self._grid(index), self._by_donor
        own, alone = covariance.by_recipient(cells, weights, self.donors, bins)
        shared = -alone
        for first in range(0, len(bounds) - 1, _BLOCK):
            block = bounds[first : first + _BLOCK + 1]
            chosen, at = rows[block[0] : block[-1]], places[block[0] : block[-1]]
            covariance.add_by_donor(shared, cells.take(chosen, 0), weights.take(chosen, 0), at, block - block[0])
        return own, shared

    def _sampling_covariance(self, index: Array, own: Floats) -> Floats:
        """What the finite number P of mixes adds for given recipients: (P Σ h hᵀ − Σ s sᵀ) / (P − 1)."""
        mixed, pairs = slice(len(self.slots)), self.donors.shape[1]
        squares = np.bincount(index[mixed], self.table[WEIGHT][mixed] ** 2, len(own))
        return np.asarray((pairs * np.diag(squares) - own) / (pairs - 1), np.float64)

    def _simulation_covariance(self, index: Array, bins: int) -> Floats:
        """Σ s sᵀ, where s is the histogram of the rows that one simulated event subtracts."""
        if self.subtracted is None or not len(self.subtracted):
            return np.zeros((bins, bins))
        rows, size = slice(len(self.slots), length(self.table)), (int(self.subtracted.max()) + 1, bins)
        sums = csr_array((self.table[WEIGHT][rows], (self.subtracted, index[rows])), size)
        return np.asarray((sums.T @ sums).toarray(), np.float64)

    def _grid(self, index: Array) -> tuple[Array, Floats]:
        """Each mix's bin and weight, as (recipients, pairs). One outside the region has no weight."""
        cells, weights = np.zeros(self.donors.shape[:2], np.int16), np.zeros(self.donors.shape[:2])
        mixed = slice(len(self.slots))
        cells.reshape(-1)[self.slots], weights.reshape(-1)[self.slots] = index[mixed], self.table[WEIGHT][mixed]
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


def _positive(matrix: Floats) -> Floats:
    """An estimated covariance without its negative eigenvalues."""
    strengths, directions = np.linalg.eigh(matrix)
    return np.asarray((directions * strengths.clip(min=0)) @ directions.T, np.float64)
