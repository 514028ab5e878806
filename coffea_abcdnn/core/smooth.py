"""A smooth random function f of the events, as the shifts of a histogram whose events are weighted by 1 + f.

    f = Σₖ ξₖ gₖ(u),        gₖ(u) = −cos(kπ (1 + u/3) / 2) / k,        k = 1 … 6

The ξₖ are standard normal numbers, and u is the observable's normal score, held within ±3. So f has the same meaning
in regions that do not overlap, merging two bins adds their shifts, and the tails get the freedom that they need.
The gₖ are centred, which keeps the total, and scaled so that f has unit variance.

A computed observable with whole values only numbers its bins, as an unrolled 2-D histogram does, and its order means
nothing. There f is a sum of such functions of the variables behind it, and of products of two.
"""

import itertools
from collections.abc import Collection
from statistics import NormalDist

import numpy as np

from coffea_abcdnn.core.columns import RESERVED, SUBTRACTED, Array, Columns, Floats, is_weight, weights
from coffea_abcdnn.core.scores import NormalScores
from coffea_abcdnn.core.template import Binning

__all__ = ["MODES", "numbers_its_bins", "smooth_modes", "variables_of"]

MODES = 6
_REACH = 3.0  # standard deviations
_MOST_PAIRED = 6  # variables whose products count
_SCORES = np.linspace(-4.5, 4.5, 901)
_FRACTIONS = np.array([0, *(NormalDist().cdf(score) for score in (_SCORES[1:] + _SCORES[:-1]) / 2), 1])


def numbers_its_bins(binning: Binning, events: Columns) -> bool:
    """Whether the observable is a function with whole values for these `events`."""
    return callable(binning.observable) and bool((binning.values(events) % 1 == 0).all())


def variables_of(*tables: Columns) -> list[str]:
    """The columns that all `tables` have, less weights and labels."""
    shared = set.intersection(*map(set, tables)) - {*RESERVED, SUBTRACTED}
    return sorted(name for name in shared if not is_weight(name))


def smooth_modes(contents: Floats, binning: Binning, events: Columns | None, variables: Collection[str]) -> Floats:
    """The shift of a histogram for each ξ at 1.

    Args:
        contents: The histogram.
        binning: Its bins.
        events: A sample of its events if the observable only numbers its bins, and otherwise None.
        variables: The columns that f then depends on. For an observable of two axes, those are used instead.

    Returns:
        (functions, bins). Each row sums to zero.
    """
    contents = contents.clip(min=0)
    if events is None:
        functions, shares = _functions(_SCORES), np.diff(_FRACTIONS)
        integrals = np.c_[np.zeros(MODES), np.cumsum((functions - (functions @ shares)[:, None]) * shares, axis=1)]
        reached = np.r_[0, np.cumsum(contents)] / contents.sum()
        size = np.sqrt((np.diff(integrals) ** 2 / shares).sum())
        shifts = np.diff([np.interp(reached, _FRACTIONS, each) for each in integrals])
        return np.asarray(shifts * (contents.sum() / size), np.float64)
    weight, index = abs(weights(events)), binning.index(events)
    values = [axis.values(events) for axis in getattr(binning.observable, "axes", ())]
    singles = [_functions(NormalScores.of(x, weight)(x)) for x in values or [events[name] for name in variables]]
    singles = [each - np.average(each, axis=1, weights=weight)[:, None] for each in singles]
    pairs = (
        a * b for one, other in itertools.combinations(singles[:_MOST_PAIRED], 2) for a in one[:2] for b in other[:2]
    )
    sums = np.array([np.bincount(index, weight * each, binning.size) for each in itertools.chain(*singles, pairs)])
    means = sums / np.bincount(index, weight, binning.size).clip(min=1e-300)
    size = np.sqrt(sum(np.average(each**2, axis=1, weights=weight).sum() for each in singles)) or 1.0
    return np.asarray((means - (means @ contents / contents.sum())[:, None]) * contents / size, np.float64)


def _functions(scores: Array) -> Floats:
    """gₖ(u), as (modes, scores)."""
    orders = np.arange(1, MODES + 1)[:, None]
    return np.asarray(-np.cos(np.pi * orders * (1 + (scores / _REACH).clip(-1, 1)) / 2) / orders, np.float64)
