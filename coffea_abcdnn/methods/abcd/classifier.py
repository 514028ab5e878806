"""The density ratios of one grid's control cells, fitted to a table of events, and their response to perturbations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, take
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.density_ratio import RatioFit
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.methods.abcd.randomness import event_hashes
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid, cell_sizes
from coffea_abcdnn.methods.abcd.signed_events import SignedEvents

__all__ = ["CellClassifier", "RatioChange"]


class RatioChange(NamedTuple):
    """One perturbation's effect on a density ratio.

    Attributes:
        table: A sample of the events that it adds, with weights that stand for all of them.
        events: The same, as the flow sees them.
        parameters: δΘ.
    """

    table: Columns
    events: Events
    parameters: Array


class CellClassifier:
    """A classifier of the refined cell that an event comes from.

    Attributes:
        grid: The cells.
        features: Its inputs.
        fit: The fitted density ratio.
        table: The events that it was fitted to, row for row.
    """

    def __init__(
        self,
        data: Columns,
        features: Sequence[str],
        grid: RefinedGrid,
        seed: Sequence[int],
        added: Callable[[str], SignedEvents | None] = lambda _: None,
    ) -> None:
        """Fit the control regions' `data`. `added` gives the events that a perturbation adds, by its key."""
        self.grid, self.features, self._added = grid, tuple(features), added
        generator = np.random.default_rng(seed)
        order = np.argsort(event_hashes(data, features, grid.fine, seed))
        design = Design.build(grid.steps(), cell_sizes(grid.fine, data))
        self.fit = RatioFit(Events.of(data, features, grid.fine).rows(order), design, generator)
        self.table = take(data, order[self.fit.rows])
        self._data, self._unfitted = data, np.delete(order, self.fit.rows)
        self._changes: dict[str, RatioChange | None] = {}

    def unfitted(self, most: int | None) -> Columns:
        """At `most` so many of the events that the fit left out of its largest cells, at random. None is all."""
        return take(self._data, self._unfitted[:most])

    def change(self, key: str) -> RatioChange | None:
        """The response to the perturbation `key`, or None if it adds nothing to the control regions."""
        if key not in self._changes:
            self._changes[key] = None
            if added := self._added(key):
                table = added.thinned(constants.RESPONSE_EVENTS // 2, by_cell=True).table
                events = Events.of(table, self.features, self.grid.fine)
                self._changes[key] = RatioChange(table, events, self.fit.response(events))
        return self._changes[key]
