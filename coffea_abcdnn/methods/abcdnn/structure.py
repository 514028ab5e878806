"""Structure that nobody declared, which real events have and moved ones would lose.

The flows keep each feature's range and the order of any two. They know nothing of an angle's seam, or of an edge in
several features, such as pt1 + pt2 ≤ ht, a cut on a ratio, or a cone that is kept clear. Where there is one, the
prediction is made of real events.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from coffea_abcdnn.core.columns import Columns, Floats, effective_size, length, matrix, runs, take, weights

__all__ = ["breaks_an_edge", "has_angle"]

_LEAST_SHARE, _LEAST_EVENTS = 5e-4, 12  # beyond the data's last event: by chance, 12 are there once in 10⁵ trials
_ROUNDING = 1e-6  # of a combination's terms, for float32
_BATCH = 4096


def has_angle(data: Columns, features: Sequence[str]) -> bool:
    """Whether a feature fills the circle: from −π to π, or from 0 to 2π."""
    ranges = np.array([[data[name].min(), data[name].max()] for name in features], np.float64)
    gaps = [(ranges - circle) * [1, -1] for circle in ([-np.pi, np.pi], [0, 2 * np.pi])]
    return any(((each > -0.01) & (each < 0.1)).all(axis=1).any() for each in gaps)


def breaks_an_edge(data: Columns, moved: Columns, features: Sequence[str]) -> bool:
    """Whether the flows put events where the data have none, in a sum or difference of x, of ln x or of x².

    Args:
        data: The control regions' events.
        moved: The flows' events in those same regions.
        features: Up to about six, since each subset is tried with each choice of signs.

    Returns:
        True if more of them than chance allows lie beyond the data's last event in any such combination.
    """
    signs = np.array(
        [each for each in itertools.product((0, 1, -1), repeat=len(features)) if np.count_nonzero(each) > 1]
    )
    if not len(signs):
        return False
    largest = np.full((3, 1, len(signs)), -np.inf)
    for rows in runs(length(data), _BATCH):
        terms = _terms(take(data, rows), features)
        largest = np.maximum(largest, (terms @ signs.T).max(axis=1, keepdims=True))
    shares, beyond = abs(weights(moved)) / abs(weights(moved)).sum(), np.zeros((3, len(signs)))
    for rows in runs(len(shares), _BATCH):
        terms = _terms(take(moved, rows), features)
        beyond += shares[rows] @ (terms @ signs.T - _ROUNDING * abs(terms) @ abs(signs.T) > largest)
    return bool(beyond.max() > max(_LEAST_SHARE, _LEAST_EVENTS / effective_size(weights(data))))


def _terms(table: Columns, features: Sequence[str]) -> Floats:
    """x, ln |x| and x², as (3, events, features)."""
    values = matrix(table, features).clip(-1e150, 1e150)
    return np.stack([values, np.log(abs(values) + 1e-300), values**2])
