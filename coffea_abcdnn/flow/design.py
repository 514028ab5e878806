"""How the flow's parameters depend on the control variables: θ_c = Σₐ D_ca βₐ, for the design matrix D.

The paper gives the network a one-hot code of the cell, which leaves its answer in the signal region to the random
seed. Here the terms a are a constant, a straight line and a cubic spline for each control, and for each pair of
controls the product of their lines, which the prior shrinks toward zero.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.flow import constants

__all__ = ["Design"]

_MOST_SPLINE_TERMS = 4  # further eigenvectors have under 1% of the first's variance
_INTERACTION_SPREAD = 6  # keeps the narrow interactions, whose prior width sets the extrapolation uncertainty
_REGRESSION_WIDTH = 0.05  # the prior width of a slope in `regress`, as a share of the values' own spread


@dataclass(frozen=True)
class Design:
    """The design matrix, and the prior widths of its terms.

    Attributes:
        matrix: D, as (cells, terms). Term 0 is the constant.
        families: Each term's family. The terms of one family, such as a control's spline, share a prior width.
        widths: The first guess of each family's width, relative to the constant's.
        interactions: For a family that is the product of two lines, the families of those lines.
    """

    matrix: Floats
    families: Array
    widths: Floats
    interactions: dict[int, tuple[int, int]]

    @classmethod
    def build(
        cls, positions: Sequence[Floats], counts: Floats, *, slopes: float = 1, signal_cells: Sequence[int] = ()
    ) -> "Design":
        """The terms for a grid.

        Args:
            positions: For each control, its value in each of its bins, in units of a typical bin's width.
            counts: The effective events in each cell, in row-major order.
            slopes: A factor on the widths of the lines, splines and products.
            signal_cells: Cells that get one more term, for their departure from the trend. Only simulation can fit it.
        """
        shape = tuple(map(len, positions))
        bins = np.indices(shape).reshape(len(shape), -1)
        blocks, widths, lines = [np.ones((len(counts), 1))], [1.0], {}
        for axis, values in enumerate(positions):
            line, spline = _line_and_spline(values, np.bincount(bins[axis], counts) + 1e-6 * counts.sum())
            if len(values) > 1:
                lines[len(blocks)] = line[bins[axis], None]
                blocks.append(lines[len(blocks)])
                widths.append(slopes)
            if spline.size:
                blocks.append(spline[bins[axis]])
                widths.append(slopes * constants.SPLINE_WIDTH)
        interactions = {}
        for first, second in itertools.combinations(lines, 2):
            interactions[len(blocks)] = (first, second)
            blocks.append(lines[first] * lines[second])
            widths.append(slopes * constants.INTERACTION_WIDTH)
        if signal_cells:
            blocks.append(np.isin(np.arange(len(counts)), signal_cells)[:, None].astype(float))
            widths.append(constants.SIGNAL_REGION_WIDTH)
        families = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        return cls(np.hstack(blocks), families, np.array(widths), interactions)

    @property
    def term_widths(self) -> Floats:
        """The relative prior width σₐ of each term."""
        return self.widths[self.families]

    def largest(self, widths: Floats, most: int) -> tuple[Array, Array]:
        """The coefficients that matter most: those with the largest width × spread of their term over the cells.

        A spread counts as at most 1, the constant's as 1, and an interaction's as `_INTERACTION_SPREAD`.

        Args:
            widths: The prior widths, as (terms, parameters). A coefficient of zero width is never chosen.
            most: How many to choose.

        Returns:
            Each one's term and parameter, in the order of `widths`.
        """
        spread = self.matrix.std(axis=0).clip(max=1)
        spread[0], spread[np.isin(self.families, list(self.interactions))] = 1, _INTERACTION_SPREAD
        effects = (widths * spread[:, None]).ravel()
        kept = np.sort(np.argsort(-effects, kind="stable")[: min(most, np.count_nonzero(effects))])
        return kept // widths.shape[1], kept % widths.shape[1]

    def regress(self, cells: Array, counts: Floats, values: Floats) -> Floats:
        """Ridge regression: the β that minimises Σ_c n_c (v_c − D_c β)² + Σ_{a>0} (βₐ / 0.05 σₐ)².

        Args:
            cells: The cells c whose values are known.
            counts: Their numbers of events n_c.
            values: (..., cells, n) values v_c.

        Returns:
            β, as (..., terms, n).
        """
        rows = self.matrix[cells]
        penalty = np.diag((_REGRESSION_WIDTH * self.term_widths) ** -2.0)
        penalty[0, 0] = 0
        return np.asarray(np.linalg.solve(rows.T * counts @ rows + penalty, rows.T * counts @ values), np.float64)


def _line_and_spline(positions: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """One control's line, which is zero at its mean, and (bins, terms) spline terms.

    A cubic spline is a Gaussian process with the kernel |u − u'|³/12. The terms are the leading eigenvectors of that
    kernel, after the best straight line is projected out, each scaled by the root of its eigenvalue.
    """
    line = positions - np.average(positions, weights=counts)
    straight = np.c_[np.ones(len(line)), line]
    projection = np.eye(len(line)) - straight @ np.linalg.pinv(straight.T * counts @ straight) @ (straight.T * counts)
    variances, vectors = np.linalg.eigh(projection @ (abs(line[:, None] - line) ** 3 / 12) @ projection.T)
    return line, (vectors * np.sqrt(variances.clip(min=0)))[:, 2:][:, -_MOST_SPLINE_TERMS:]
