"""What an ABCDnn training leaves for the report."""

from collections.abc import Mapping
from dataclasses import dataclass

from coffea_abcdnn.core.columns import Floats

__all__ = ["FlowDiagnostics"]


@dataclass(frozen=True)
class FlowDiagnostics:
    """`losses` is (checks, members), at `steps`.

    `maps[feature][region]` has four rows: the source value, and the 16%, 50% and 84% quantiles of
    its image, which spreads because the map also depends on the other features.
    """

    steps: Floats
    losses: Floats
    maps: Mapping[str, Mapping[str, Floats]]
