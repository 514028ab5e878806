"""The covariance of a histogram of mixed events that share recipients and donors.

Every array is laid out as (recipients, pairs): `cells` has each mix's bin, and `weights` its weight.
"""

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.hemispheres.compiled import compiled

__all__ = ["add_by_donor", "by_recipient", "with_observed"]


@compiled
def by_recipient(cells: Array, weights: Array, donors: Array, bins: int) -> tuple[Floats, Floats]:
    """Σ s sᵀ, where s is the histogram of one recipient's P mixes, and Σ n Σᵢ dᵢ dᵢᵀ, with n its number of donors.

    dᵢ = hᵢ − (s − hᵢ) / (P − 1) is the histogram of mix i less the mean of the others.
    """
    recipients, pairs = cells.shape
    own, alone, ratio = np.zeros((bins, bins)), np.zeros((bins, bins)), pairs / max(pairs - 1, 1)
    for recipient in range(recipients):
        lenders = np.int64(donors[recipient, 0, 0] != 0) + np.int64(donors[recipient, 0, 1] != 0)  # in all its mixes
        for i in range(pairs):
            for j in range(pairs if weights[recipient, i] else 0):
                product, at = weights[recipient, i] * weights[recipient, j], (cells[recipient, i], cells[recipient, j])
                own[at] += product
                alone[at] += product * lenders * _contrast(i, j, pairs) * ratio
    return own, alone


@compiled
def add_by_donor(total: Floats, cells: Array, weights: Array, places: Array, bounds: Array) -> None:
    """Add u uᵀ to `total`, where u = Σ d over one donor's mixes: the rows between two `bounds`, at `places` in them."""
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
def with_observed(
    cells: Array, weights: Array, recipients: Array, donors: Array, index: Array, observed: Array, bins: int
) -> Floats:
    """Σ (s + u) oᵀ over the observed events, where o is an event's own histogram.

    `recipients` and `donors` are rows of the observed events, or −1. `index` and `observed` are their bins and weights.
    """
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
