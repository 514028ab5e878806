"""Weights that give several histograms the wanted contents."""

from collections.abc import Sequence

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats

__all__ = ["rake"]

_PASSES = 20


def rake(weight: Floats, indices: Sequence[Array], goals: Sequence[Floats]) -> tuple[Floats, list[Floats]]:
    """Iterative proportional fitting: multiply each bin's weights by goal / content, one histogram after another.

    Strongly correlated histograms may leave no exact solution. The first goes last, and so is always exact.

    Args:
        weight: The events' weights.
        indices: For each histogram, each event's bin.
        goals: For each histogram, the wanted contents.

    Returns:
        The new weights, and for each histogram the factor on each bin. An event's factors multiply.
    """
    factors = [np.ones(len(goal)) for goal in goals]
    for _ in range(_PASSES):
        for index, goal, factor in reversed(list(zip(indices, goals, factors, strict=True))):
            sums = np.bincount(index, weight, len(goal))
            step = np.divide(goal, sums, out=np.ones(len(goal)), where=sums > 0)
            weight = weight * np.where(sums > 0, step, 0)[index]
            factor *= step
    return weight, factors
