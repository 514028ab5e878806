"""Values that many events share exactly: integers, or a default such as −999."""

import numpy as np

from coffea_abcdnn.core.columns import Array

__all__ = ["SPIKE_SHARE", "spikes"]

SPIKE_SHARE = 0.005
"""The share of events that one value must hold to be more than rounding."""


def spikes(values: Array) -> Array:
    """The values that hold `SPIKE_SHARE` of the events, and rarer ones at either end that stand apart.

    An end value stands apart if three or more events share it, and the gap to its neighbour is wider than the
    next twenty gaps together.
    """
    unique, counts = np.unique(values, return_counts=True)
    found = counts >= max(10, SPIKE_SHARE * len(values))
    if len(unique) > 22:
        for end, (own, neighbour, inner) in ((0, unique[[0, 1, 21]]), (-1, unique[[-1, -2, -22]])):
            found[end] |= counts[end] >= 3 and abs(own - neighbour) > abs(neighbour - inner)
    return unique[found]
