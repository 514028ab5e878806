"""How the flow's parameters depend on the controls: a sum of terms.

One-hot regions would leave the signal region's answer to the random seed. Here each control adds a
straight line and a cubic spline about it, and each pair of controls a product that is shrunk to zero.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats

__all__ = ["Design"]

_MOST_BENDS = 4
_BEND, _INTERACTION, _DEPARTURE = 0.3, 0.05, 0.02  # prior sizes, against a control's own slope


@dataclass(frozen=True)
class Design:
    """`rows` is (cells, terms). Terms of one `family` share their prior, whose first guess is in `sizes`.

    The prior of a family in `ties` is a fraction of the weaker of two others: two controls can
    interact only as much as each of them matters.
    """

    rows: Floats
    families: Array
    sizes: Floats
    ties: dict[int, tuple[int, int]]

    @classmethod
    def build(cls, steps: Sequence[Floats], counts: Floats, *, slopes: float = 1, free: Sequence[int] = ()) -> "Design":
        """`steps` has each control's positions, and `counts` the events in each cell of their grid.

        `slopes` scales every term but the constant. Cells in `free` are observed in simulation, and
        get a term of their own, as their departure from the trend is what simulation can tell.
        """
        shape = tuple(map(len, steps))
        cells = np.indices(shape).reshape(len(shape), -1)
        blocks, sizes, lines = [np.ones((len(counts), 1))], [1.0], {}
        for axis, positions in enumerate(steps):
            line, bends = _spline(positions, np.bincount(cells[axis], counts) + 1e-6 * counts.sum())
            if len(positions) > 1:
                lines[len(blocks)] = line[cells[axis], None]
                blocks.append(lines[len(blocks)])
                sizes.append(slopes)
            if bends.size:
                blocks.append(bends[cells[axis]])
                sizes.append(slopes * _BEND)
        ties = {}
        for first, second in itertools.combinations(lines, 2):
            ties[len(blocks)] = (first, second)
            blocks.append(lines[first] * lines[second])
            sizes.append(slopes * _INTERACTION)
        if free:
            blocks.append(np.isin(np.arange(len(counts)), free)[:, None].astype(float))
            sizes.append(_DEPARTURE)
        families = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        return cls(np.hstack(blocks), families, np.array(sizes), ties)

    def regress(self, cells: Array, counts: Floats, values: Floats) -> Floats:
        """(terms, n) coefficients for (cells, n) values, each known to about 1/√count of its scale."""
        rows = self.rows[cells]
        penalty = np.diag((0.05 * self.sizes[self.families]) ** -2.0)
        penalty[0, 0] = 0
        return np.asarray(np.linalg.solve(rows.T * counts @ rows + penalty, rows.T * counts @ values), np.float64)


def _spline(positions: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """A line through the weighted mean, and the largest bends of a random cubic spline about the best line."""
    line = positions - np.average(positions, weights=counts)
    straight = np.c_[np.ones(len(line)), line]
    residual = np.eye(len(line)) - straight @ np.linalg.pinv(straight.T * counts @ straight) @ (straight.T * counts)
    variances, bends = np.linalg.eigh(residual @ (abs(line[:, None] - line) ** 3 / 12) @ residual.T)
    return line, (bends * np.sqrt(variances.clip(min=0)))[:, 2:][:, -_MOST_BENDS:]
