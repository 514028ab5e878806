"""Which neighbours to mix: (k1, k2) pairs, and the published sets of them."""

from collections.abc import Sequence

import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.core.errors import InputError, suggest

__all__ = ["MAX_K", "SETS", "Pairs", "as_pairs"]

MAX_K = 256
SETS = {
    "training": ((1, 1), (1, 2), (2, 1), (2, 2)),
    "validation": ((3, 4), (5, 6), (7, 8), (9, 10)),
    "application": ((4, 3), (6, 5), (8, 7), (10, 9)),
}

Pairs = str | Sequence[Sequence[int]] | Sequence[int]


def as_pairs(pairs: Pairs) -> Array:
    """A set's name, one pair or several, as a (pairs, 2) array."""
    if isinstance(pairs, str):
        if pairs not in SETS:
            raise InputError(f"There is no set {pairs!r}. {suggest(pairs, SETS)}")
        return np.array(SETS[pairs])
    array = np.atleast_2d(np.array(pairs, object))
    if array.shape[1:] != (2,) or not len(array) or not all(isinstance(k, int | np.integer) for k in array.flat):
        raise InputError(f"Give neighbours as pairs of whole numbers, as [(4, 3), (6, 5)], not {pairs!r}.")
    if array.min() < 1 or array.max() > MAX_K:
        raise InputError(f"Neighbours are numbered from 1, the nearest in another event, to at most {MAX_K}.")
    return array.astype(np.int64)
