"""Signal-region yields, with the bins at their centres and at the controls' true values."""

import math
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.methods.abcd.formula import exponents
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.spectrum import Quadrature, Spectrum, over_bin
from coffea_abcdnn.methods.abcd.stencil import Stencil

__all__ = ["Extrapolation"]


@dataclass(frozen=True)
class Extrapolation:
    """Extended ABCD into one cell of the user's grid, resolved into its fine cells.

    Counts are (trials, fine cells). `simulated` has the simulation's count in each fine cell: with
    it, the ratio of data to simulation is extrapolated instead.
    """

    grid: RefinedGrid
    cell: int
    stencil: Stencil
    simulated: Floats | None = None

    @property
    def children(self) -> Array:
        return np.flatnonzero(self.grid.parents == self.cell)

    def textbook(self, counts: Floats) -> Floats:
        """The published formula on the user's bins, shared out over the fine cells."""
        if len(self.stencil.axes) == 1:
            return self._along_one_control(counts, lower=False)
        own = [bins == chosen[-1] for bins, chosen in zip(self.grid.bins, self.stencil.bins, strict=True)]
        positions = [at[list(bins)] for at, bins in zip(self.grid.centres, self.stencil.bins, strict=True)]
        shares = np.stack([self._product(counts, self._own(child), positions) for child in self.children], -1)
        return np.asarray(shares * (self._product(counts, own, positions) / shares.sum(-1))[..., None], np.float64)

    def alternative(self, counts: Floats) -> Floats:
        """Extrapolated to each fine cell's true position; along a lone control, to one order less."""
        if len(self.stencil.axes) == 1:
            return self._along_one_control(counts, lower=True)
        predicted = []
        for child in self.children:
            own = self._own(child)
            true = zip(self.grid.positions, self._groups(own), strict=True)
            predicted.append(self._product(counts, own, [groups @ at / groups.sum(1) for at, groups in true]))
        return np.stack(predicted, -1)

    def _own(self, child: int) -> list[Array]:
        fine = self.grid.fine
        return [np.arange(size) == index for size, index in zip(fine.shape, fine.position(child), strict=True)]

    def _groups(self, own: list[Array]) -> list[Array]:
        """For each control, which fine bins make up each of the stencil's bins."""
        parts = zip(self.grid.bins, self.stencil.bins, own, strict=True)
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
        if self.simulated is None:
            return np.asarray(np.exp(logs @ powers), np.float64)
        simulated = members @ self.simulated
        return np.asarray(np.exp((logs - np.log(simulated[:-1])) @ powers) * simulated[-1], np.float64)

    def _along_one_control(self, counts: Floats, *, lower: bool) -> Floats:
        """From the nearest fine bins: a cubic across a window, and a parabola beyond the last bin."""
        [axis], fine = self.stencil.axes, self.grid.fine
        edges, positions = self.grid.bounds[axis], self.grid.positions[axis]
        usable = np.flatnonzero(np.isin(self.grid.bins[axis], self.stencil.bins[axis][:-1]))
        own = np.flatnonzero(self.grid.bins[axis] == self.stencil.bins[axis][-1])[0]
        below, above = usable[usable < own], usable[usable > own]
        reach, degree = (3, 3) if len(below) and len(above) else (5, 2)
        used = np.r_[below[-reach:], above[:reach]]
        degree = max(1, min(degree, len(used) - 1) - lower)

        def quadrature(cell: int) -> Quadrature:
            index = fine.position(cell)[axis]
            if self.simulated is None:
                return over_bin(edges[index], edges[index + 1])
            return Quadrature(positions[[index]], self.simulated[[cell]])

        predicted = []
        for child in self.children:
            index = fine.position(child)[axis]
            cells = child + (used - index) * math.prod(fine.shape[axis + 1 :])
            spectrum = Spectrum([quadrature(cell) for cell in cells], counts[:, cells], degree)
            low, high = edges[index : index + 2]
            if self.simulated is not None or np.isfinite(high - low):
                predicted.append(spectrum.count(quadrature(child)))
            else:
                predicted.append(spectrum.tail(low, 1) if np.isfinite(low) else spectrum.tail(high, -1))
        return np.stack(predicted, -1)
