"""Splitting events into hemispheres, for a `Collector` in the user's own job."""

from collections.abc import Mapping, Sequence
from typing import Any

import awkward as ak

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import is_weight
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.datasets import Dataset, shifted_datasets
from coffea_abcdnn.extraction.processor import UserProcessor, flattened_weights, metadata_of
from coffea_abcdnn.methods.mixing.run import matching_of
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.mixing.splitting import SplitChunk, Splitter, returned_jets

__all__ = ["SplittingReader"]


class SplittingReader:
    """A `ChunkReader` that splits the `datasets` as a run with this `config` and `method` does."""

    def __init__(self, config: AnalysisSettings, method: MixingSettings, datasets: Sequence[Dataset]) -> None:
        self._processor = UserProcessor(config.processor, config.folder)
        matching, datasets = matching_of(self._processor, method), [*datasets, *shifted_datasets(datasets)]
        self._splitter = Splitter.of(config, self._processor, matching, None, datasets)

    def output(self, events: Any) -> Mapping[str, Any]:
        returned = returned_jets(self._processor, events, metadata_of(events)["role"], "its events")
        arrays = {name: each for name, each in returned.items() if not is_weight(name) and hasattr(each, "ndim")}
        return arrays | flattened_weights(returned)

    def keep(self, events: ak.Array, chunk: Chunk, output: Mapping[str, Any]) -> SplitChunk:
        return self._splitter.split(events, chunk, output)

    def hists(self, chunk: Chunk, kept: SplitChunk) -> Mapping[str, Any]:
        return {}
