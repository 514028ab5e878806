"""The replicas' bias as a weight for each event."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, length
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.mixing.diagnostics import Bias
from coffea_abcdnn.methods.mixing.shape import MixedShape

__all__ = ["Correction"]

_SWEEPS = 5
_LIMITS = (0.5, 2.0)
_LEAST = 10  # events in a bin, for a correction


@dataclass(frozen=True)
class Correction:
    """A factor for each bin of each feature. An event's is their product, so it corrects any observable."""

    binnings: Mapping[str, Binning]
    factors: Mapping[str, Floats]

    @classmethod
    def fit(
        cls, table: Columns, binnings: Mapping[str, Binning], bias: Mapping[str, Bias], region: int
    ) -> "Correction":
        """Take the median bias out of every feature's histogram, by iterative proportional fitting.

        The first feature goes last, and so is corrected exactly, and sets the total.
        """
        weight = np.abs(table[WEIGHT])
        indices = {name: binnings[name].index(table).astype(np.int16) for name in reversed(list(bias))}
        wanted, factors = {}, {}
        for name, index in indices.items():
            change = bias[name].relative(bias[name].quantiles[1])[region]
            change[np.bincount(index, minlength=len(change)) < _LEAST] = 0
            wanted[name] = np.bincount(index, weight, len(change)) * (1 - change).clip(*_LIMITS)
            factors[name] = np.ones(len(change))
        for _ in range(_SWEEPS):
            for name, index in indices.items():
                now = np.bincount(index, weight, len(wanted[name]))
                step = np.divide(wanted[name], now, out=np.ones(len(now)), where=now > 0)
                factors[name], weight = factors[name] * step, weight * step[index]
        return cls(binnings, factors)

    def applied(self, shape: MixedShape) -> MixedShape:
        if not self.factors:
            return shape
        product = np.ones(length(shape.table))
        for name, factors in self.factors.items():
            product *= factors[self.binnings[name].index(shape.table)]
        return shape.corrected(product)
