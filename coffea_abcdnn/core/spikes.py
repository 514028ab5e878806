"""Values that many events share exactly: integers, or a default such as −999."""

import numpy as np

from coffea_abcdnn.core.columns import Array

__all__ = ["SPIKE_SHARE", "spikes"]

SPIKE_SHARE = 0.005
"""The share of events that one value must hold to be more than rounding."""

_LEAST_EVENTS, _LEAST_DETACHED = 10, 3  # at one value: among the others, and apart from them
_MOST_DETACHED = 5  # values at one end
_GAPS = 20  # in a smooth tail, one gap is hardly ever wider than the next twenty together


def spikes(values: Array) -> Array:
    """The values that hold `SPIKE_SHARE` of the events, and rarer ones at either end that stand apart.

    Args:
        values: One feature of a sample.

    Returns:
        The spikes, in rising order. Up to five values at an end stand apart if three or more events share each, and
        the gap after them is wider than the next twenty gaps together.
    """
    unique, counts = np.unique(values, return_counts=True)
    found = counts >= max(_LEAST_EVENTS, SPIKE_SHARE * len(values))
    for order in (slice(None), slice(None, None, -1)):
        found[order][: _detached(unique[order].astype(np.float64), counts[order])] = True
    return unique[found]


def _detached(ordered: Array, counts: Array) -> int:
    """How many of the first distinct values stand apart from the rest."""
    found = 0
    for count in range(1, min(_MOST_DETACHED, len(ordered) - 2) + 1):
        if counts[count - 1] < _LEAST_DETACHED:
            break
        following = ordered[count : count + _GAPS + 1]
        if abs(following[0] - ordered[count - 1]) > abs(following[-1] - following[0]):
            found = count
    return found
