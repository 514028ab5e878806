"""The replicas' median bias as a weight for each event: the published correction."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats
from coffea_abcdnn.core.raking import rake
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.mixing.diagnostics import Bias
from coffea_abcdnn.methods.mixing.shape import MixedShape

__all__ = ["Correction"]

_LIMITS = (0.5, 2.0)
_LEAST = 10  # events in a bin, for a correction


@dataclass(frozen=True)
class Correction:
    """The `factors` for the bins of each of the `binnings`. An event's is their product, for any observable."""

    binnings: Mapping[str, Binning]
    factors: Mapping[str, Floats]

    @classmethod
    def fit(
        cls, table: Columns, binnings: Mapping[str, Binning], bias: Mapping[str, Bias], region: int
    ) -> "Correction":
        """Multiply every feature's histogram by 1 − median(mix − replica) / mean(mix), by raking.

        Args:
            table: The mixed events of one region.
            binnings: Each feature's bins. The first is corrected exactly, and sets the total.
            bias: Each feature's bias.
            region: The number of the window, or `SIDEBANDS`.
        """
        weight, indices, goals = np.abs(table[WEIGHT]), [], []
        for name, binning in binnings.items():
            index, change = binning.index(table).astype(np.int16), bias[name].relative(bias[name].quantiles[1])[region]
            change[np.bincount(index, minlength=len(change)) < _LEAST] = 0
            indices.append(index)
            goals.append(np.bincount(index, weight, len(change)) * (1 - change).clip(*_LIMITS))
        return cls(binnings, dict(zip(binnings, rake(weight, indices, goals)[1], strict=True)))

    def applied(self, shape: MixedShape) -> MixedShape:
        """The `shape` with the corrected weights, and the former ones as `uncorrected`."""
        product = np.prod([each[self.binnings[name].index(shape.table)] for name, each in self.factors.items()], axis=0)
        return replace(shape.weighted(product), uncorrected=shape.table[WEIGHT])
