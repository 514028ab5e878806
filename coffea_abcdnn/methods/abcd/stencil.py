"""Which control regions predict a cell, and whether any do."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.methods.abcd.formula import exponents
from coffea_abcdnn.methods.abcd.scales import most_even

__all__ = ["ClosureLayout", "Stencil", "check_layout", "held_out"]

_NEAREST = 4  # bins of one control that a stencil chooses from
_MOST_CLOSURES = 3  # each is one more training


@dataclass(frozen=True)
class Stencil:
    """A sub-grid of control regions around one cell. `bins` has each control's bins, the cell's own last."""

    bins: tuple[tuple[int, ...], ...]

    @classmethod
    def find(cls, regions: Regions, cell: int) -> "Stencil | None":
        """The sub-grid over the most controls, then of the highest order, then the nearest.

        Noise grows quickly with the order, so two controls use up to three bins each (eight regions),
        and more controls two bins each. A lone control interpolates its density, from up to four bins.
        """
        usable = np.isin(np.arange(regions.size), [*regions.control, cell]).reshape(regions.shape)
        at = regions.position(cell)
        lines = [np.moveaxis(usable, axis, -1)[at[:axis] + at[axis + 1 :]] for axis in range(len(at))]
        near = [
            sorted(set(np.flatnonzero(line).tolist()) - {own}, key=lambda index: (abs(index - own), index))[:_NEAREST]
            for line, own in zip(lines, at, strict=True)
        ]
        for count in range(len(at), 0, -1):
            options = [
                cls(tuple((*chosen.get(axis, ()), own) for axis, own in enumerate(at)))
                for axes in itertools.combinations(range(len(at)), count)
                for chosen in _choices(regions, at, {axis: near[axis] for axis in axes})
            ]
            for stencil in sorted(options, key=lambda each: (-each.size, each.reach)):
                if usable[np.ix_(*stencil.bins)].all():
                    return stencil
        return None

    @classmethod
    def of(cls, regions: Regions, cell: int) -> "Stencil":
        if stencil := cls.find(regions, cell):
            return stencil
        raise InputError(
            f"The control regions cannot determine the signal region {regions.label(cell)}. It needs either three "
            "control regions that complete a rectangle with it in two controls, or two closed bins beside it along one."
        )

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, bins in enumerate(self.bins) if len(bins) > 1)

    @property
    def size(self) -> int:
        return math.prod(map(len, self.bins))

    @property
    def is_plain(self) -> bool:
        """Whether this is plain ABCD: two bins of each of two controls."""
        return len(self.axes) == 2 and self.size == 4

    @property
    def reach(self) -> int:
        return sum(abs(index - bins[-1]) for bins in self.bins for index in bins)

    def lower_order(self) -> "Stencil":
        """With only the nearest other bin of each control that is extrapolated. Interpolation keeps its bins."""
        kept = []
        for *others, own in self.bins:
            beyond = len(self.axes) > 1 and others and not min(others) < own < max(others)
            kept.append((min(others, key=lambda index: abs(index - own)), own) if beyond else (*others, own))
        return Stencil(tuple(kept))

    def is_harder_than(self, other: "Stencil", regions: Regions) -> bool:
        """Of a lower order or, along a lone control, with no far side, no end, or a much longer way to go."""
        if len(self.axes) > 1:
            return self.size < other.size
        (one_sided, span), (other_one_sided, other_span) = self._gap(regions), other._gap(regions)
        return one_sided > other_one_sided or span > 2.5 * other_span

    def _gap(self, regions: Regions) -> tuple[bool, float]:
        """Whether the known bins lie on one side only, and the length that they leave unknown."""
        (*known, own), given = self.bins[self.axes[0]], list(regions.edges.values())[self.axes[0]]
        edges = most_even(given[1:])([*given, math.inf])
        first = max((index + 1 for index in known if index < own), default=own)
        last = min((index for index in known if index > own), default=own + 1)
        return not min(known) < own < max(known), edges[last] - edges[first]

    def powers(self, centres: Sequence[Floats]) -> Floats:
        """The power of each cell of a grid whose bins lie at `centres` along each control."""
        powers = np.zeros([len(each) for each in centres])
        powers[np.ix_(*self.bins)] = exponents([at[list(bins)] for at, bins in zip(centres, self.bins, strict=True)])
        return powers.ravel()


def _choices(regions: Regions, at: tuple[int, ...], near: dict[int, list[int]]) -> Iterator[dict[int, tuple[int, ...]]]:
    """The sets of other bins that a stencil over these controls may use."""
    if len(near) == 1:
        [(axis, bins)] = near.items()
        closed = [index for index in bins if index < regions.shape[axis] - 1]  # The first starts at its first event.
        if len(closed) >= 2:
            yield {axis: tuple(closed if min(closed) < at[axis] < max(closed) else closed[:3])}
        return
    most, nearest = (2, _NEAREST) if len(near) == 2 else (1, 2)
    sets = [
        [chosen for size in range(1, most + 1) for chosen in itertools.combinations(bins[:nearest], size)]
        for bins in near.values()
    ]
    for chosen in itertools.product(*sets):
        yield dict(zip(near, chosen, strict=True))


def check_layout(regions: Regions) -> None:
    """Refuse a layout whose control regions cannot determine every signal region."""
    for cells in regions.signal.values():
        for cell in cells:
            Stencil.of(regions, cell)


class ClosureLayout(NamedTuple):
    """A layout whose one signal region is a control region of the real one.

    Attributes:
        regions: The layout.
        tests_yield: Whether its yield is no harder to predict than the real signal region's. A formula of lower
            order, say, misses a correlation that the real prediction allows for, and would test nothing.
    """

    regions: Regions
    tests_yield: bool


def held_out(regions: Regions) -> list[ClosureLayout]:
    """The closure tests that a layout allows: the control regions next to a signal region, or else the nearest.

    Args:
        regions: The real layout.

    Returns:
        Up to three layouts, those that test the yield first. Each extrapolates along the same controls as the real
        one. Two that are predicted from the same block of cells would make the same test, so only the first is kept.
    """
    signal = [cell for cells in regions.signal.values() for cell in cells]
    real, at = Stencil.of(regions, signal[-1]), np.array([regions.position(cell) for cell in signal])

    def distance(cell: int) -> tuple[int, int]:
        return int(abs(at - regions.position(cell)).sum(axis=1).min()), -cell

    found = []
    for cell in sorted(regions.control, key=distance)[: 4 * len(real.bins)]:
        stencil = Stencil.find(regions.holding_out(cell), cell)
        if stencil and stencil.axes == real.axes:
            found.append((cell, stencil, not stencil.is_harder_than(real, regions)))
    found.sort(key=lambda entry: not entry[2])
    layouts: dict[object, ClosureLayout] = {}
    for cell, stencil, tests_yield in found:
        if not layouts or distance(cell)[0] == 1:
            block = cell if len(stencil.axes) == 1 else tuple(map(frozenset, stencil.bins))
            layouts.setdefault(block, ClosureLayout(regions.holding_out(cell), tests_yield))
    return list(layouts.values())[:_MOST_CLOSURES]
