"""The grid methods' reading, for a `Collector` in the user's own job."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import MIXED_SET, take
from coffea_abcdnn.core.template import stacked_hist
from coffea_abcdnn.extraction.blinding import order_of_magnitude
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.foreign import Returned, wanted_output
from coffea_abcdnn.extraction.grid import grid_selectors
from coffea_abcdnn.extraction.observables import Observables
from coffea_abcdnn.extraction.processor import UserProcessor
from coffea_abcdnn.extraction.selection import SelectedChunk

__all__ = ["GridReader"]


class GridReader:
    """A `ChunkReader` that runs the same selectors as a run with this `config` does."""

    def __init__(self, config: AnalysisSettings) -> None:
        self._processor, self._regions = UserProcessor(config.processor, config.folder), config.grid
        self._simulated, self._blinded = grid_selectors(config, self._processor, Observables(config))
        varied = [column for systematic in config.systematics.values() for column in systematic.weight or ()]
        self._names = [*config.features, *config.regions, *config.categories, *varied]
        self._samples, self._blind = list(config.samples), not config.unblind
        given = {name: each for name, each in config.features.items() if each.range or isinstance(each.bins, list)}
        self._binnings = {name: feature.binning(name, {}) for name, feature in given.items()}

    def output(self, events: Any) -> Mapping[str, Any]:
        return wanted_output(self._processor, events, self._names)

    def keep(self, events: ak.Array, chunk: Chunk, output: Mapping[str, Any]) -> SelectedChunk:
        selector = self._blinded if chunk.metadata["role"] == "data" else self._simulated
        kept = replace(selector, processor=Returned(output))(events, chunk)
        if selector is self._simulated or not self._blind:
            return kept
        # The chunk's length travels with it, so exact counts would give the blind one.
        rough = {key: order_of_magnitude(kept.dropped[key]) for key in ("rejected", "outside")}
        return replace(kept, dropped=kept.dropped | rough)

    def hists(self, chunk: Chunk, kept: SelectedChunk) -> Mapping[str, Any]:
        if chunk.dataset[2] or MIXED_SET in kept.events or not self._binnings:
            return {}
        cells, sample = self._regions.cells(kept.events), chunk.dataset[0]
        parts = {
            self._regions.label(cell): take(kept.events, np.flatnonzero(cells == cell)) for cell in self._regions.used
        }
        return {
            name: stacked_hist(
                binning,
                ("process", "region"),
                {
                    (each, label): binning.fill(part).scaled(each == sample)
                    for label, part in parts.items()
                    for each in self._samples
                },
            )
            for name, binning in self._binnings.items()
        }
