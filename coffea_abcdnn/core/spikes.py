"""Values that many events share exactly: integers, or a default such as −999."""

import numpy as np

from coffea_abcdnn.core.columns import Array

__all__ = ["SPIKE_SHARE", "detached", "spikes"]

SPIKE_SHARE = 0.005
"""The share of events that one value must hold to be more than rounding."""

_LEAST_EVENTS, _LEAST_DETACHED = 10, 3  # at one value: among the others, and apart from them
_MOST_DETACHED = 5  # values at one end
_GAPS = 20  # in a smooth tail, one gap is hardly ever wider than the next twenty together


def spikes(values: Array) -> Array:
    """The `values` that hold `SPIKE_SHARE` of the events, and those that are `detached`, in rising order."""
    unique, counts = np.unique(values, return_counts=True)
    return unique[(counts >= max(_LEAST_EVENTS, SPIKE_SHARE * len(values))) | np.isin(unique, np.r_[*detached(values)])]


def detached(values: Array) -> tuple[Array, Array]:
    """The defaults that stand apart from the other values, however rare they are.

    Args:
        values: One feature of a sample.

    Returns:
        Those below and those above, in rising order. Up to five values at an end stand apart if three or more events
        share each, and the gap after them is wider than the next twenty gaps together.
    """
    unique, counts = np.unique(values, return_counts=True)
    below, above = (_detached(unique[::step].astype(np.float64), counts[::step]) for step in (1, -1))
    return unique[:below], unique[len(unique) - above :]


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
