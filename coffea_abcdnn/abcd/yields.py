"""Signal-region yields, with the bins at their centres and at the controls' true values."""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.abcd.formula import exponents
from coffea_abcdnn.abcd.stencil import Stencil
from coffea_abcdnn.columns import Array, Floats
from coffea_abcdnn.levels import Levels, bin_centres

__all__ = ["Extrapolation"]

_TAIL_BINS = 200


@dataclass(frozen=True)
class Extrapolation:
    """Extended ABCD into one cell of the user's grid, resolved into its fine cells.

    Counts have the fine cells on their last axis. With `ratios` they are data over simulation:
    they are averaged with those weights where counts would be summed, and have no density.
    """

    levels: Levels
    cell: int
    stencil: Stencil
    ratios: Floats | None = None

    @property
    def children(self) -> Array:
        return np.flatnonzero(self.levels.parents == self.cell)

    def textbook(self, counts: Floats) -> Floats:
        """The published formula on the user's bins, shared out over the fine cells."""
        if len(self.stencil.axes) == 1:
            return self._along_one_control(counts, len(self.stencil.bins[self.stencil.axes[0]]) - 1)
        centres = [bin_centres(edges) for edges in self.levels.coarse.edges.values()]
        own = [bins == chosen[-1] for bins, chosen in zip(self.levels.bins, self.stencil.bins, strict=True)]
        positions = [at[list(bins)] for at, bins in zip(centres, self.stencil.bins, strict=True)]
        shares = np.stack([self._product(counts, self._own(child), positions) for child in self.children], -1)
        return np.asarray(shares * (self._product(counts, own, positions) / shares.sum(-1))[..., None], np.float64)

    def alternative(self, counts: Floats) -> Floats:
        """Extrapolated to each fine cell's true position; along a lone control, to one order less."""
        if len(self.stencil.axes) == 1:
            return self._along_one_control(counts, max(2, len(self.stencil.bins[self.stencil.axes[0]]) - 2))
        predicted = []
        for child in self.children:
            own = self._own(child)
            true = zip(self.levels.positions.values(), self._groups(own), strict=True)
            predicted.append(self._product(counts, own, [groups @ at / groups.sum(1) for at, groups in true]))
        return np.stack(predicted, -1)

    def _own(self, child: int) -> list[Array]:
        fine = self.levels.fine
        return [np.arange(size) == index for size, index in zip(fine.shape, fine.position(child), strict=True)]

    def _groups(self, own: list[Array]) -> list[Array]:
        """For each control, which fine bins make up each of the stencil's bins."""
        parts = zip(self.levels.bins, self.stencil.bins, own, strict=True)
        return [np.array([*(bins == index for index in chosen[:-1]), last]) for bins, chosen, last in parts]

    def _members(self, own: list[Array]) -> Array:
        """(stencil cells, fine cells): which fine cells each cell of the stencil sums."""
        members: Array = np.ones((1, 1))
        for groups in self._groups(own):
            members = np.kron(members, groups)
        return members

    def _product(self, counts: Floats, own: list[Array], positions: list[Array]) -> Floats:
        members = self._members(own)
        logs, powers = np.log(counts @ members[:-1].T), exponents(positions).ravel()[:-1]
        if self.ratios is None:
            return np.asarray(np.exp(logs @ powers), np.float64)
        simulated = members @ self.ratios
        return np.asarray(np.exp((logs - np.log(simulated[:-1])) @ powers) * simulated[-1], np.float64)

    def _along_one_control(self, counts: Floats, points: int) -> Floats:
        """A polynomial through ln(density) in the nearest bins, summed over each fine cell."""
        [axis] = self.stencil.axes
        coarse, fine = (list(each.edges.values())[axis] for each in (self.levels.coarse, self.levels.fine))
        used = np.array(self.stencil.bins[axis][:points])
        known, width = bin_centres(coarse)[used], np.diff(coarse)[used]
        predicted = []
        for child in self.children:
            members, index = self._members(self._own(child)), self.levels.fine.position(child)[axis]
            low, high = fine[index], (*fine, np.inf)[index + 1]
            sizes = width if self.ratios is None else members[:points] @ self.ratios
            density = np.log(counts @ members[:points].T / sizes)
            if self.ratios is not None or np.isfinite(high - low):
                at = bin_centres(fine)[index]
                size = high - low if self.ratios is None else self.ratios[child]
                predicted.append(size * np.exp(density @ exponents([np.r_[known, at]])[:-1]))
                continue
            start, step = (low, width[0]) if np.isfinite(low) else (high, -width[0])
            tail = [exponents([np.r_[known, start + (k + 0.5) * step]])[:-1] for k in range(_TAIL_BINS)]
            # A parabola may turn up again, so the fall from bin to bin is never allowed to slow down.
            slopes = np.minimum.accumulate(np.diff(density @ np.transpose(tail), prepend=density[..., :1]), axis=-1)
            total = width[0] * np.exp(density[..., :1] + slopes.cumsum(-1).clip(max=50)).sum(-1)
            predicted.append(np.where(slopes[..., -1] < 0, total, np.nan))
        return np.stack(predicted, -1)
