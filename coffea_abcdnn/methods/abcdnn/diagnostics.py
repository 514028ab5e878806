"""What an ABCDnn training leaves for the report."""

from collections.abc import Mapping
from dataclasses import dataclass

from coffea_abcdnn.core.columns import Floats

__all__ = ["FlowDiagnostics"]


@dataclass(frozen=True)
class FlowDiagnostics:
    """The course of the training, and the map that it learned.

    Attributes:
        steps: The numbers of the Gauss-Newton steps.
        losses: χ² over the degrees of freedom, as (steps, members).
        maps: By feature and region, four rows: the source value, and the 16%, 50% and 84% quantiles of its image,
            which spreads because the map also depends on the other features.
        reweighted_share: The share of the prediction that is real events with new weights. At 1 there are no maps,
            and the loss is the classifier's −ln p for each event.
    """

    steps: Floats
    losses: Floats
    maps: Mapping[str, Mapping[str, Floats]]
    reweighted_share: float = 0.0

    def remarks(self) -> list[str]:
        """What a reader of the yields must know."""
        remark = (
            "Every predicted event is a real one with a new weight. That is the default with more than six features, "
            "an angle, or an edge in several features, which moved events would break."
        )
        return [remark] * (self.reweighted_share == 1)
