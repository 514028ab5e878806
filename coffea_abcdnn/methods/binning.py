"""The config's features as binnings."""

from collections.abc import Sequence

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import Columns
from coffea_abcdnn.core.template import Binning

__all__ = ["binnings"]


def binnings(config: AnalysisSettings, table: Columns, signals: Sequence[Columns] = ()) -> dict[str, Binning]:
    """What the config leaves open is chosen from `table`, which must hold no blind data, and reaches the `signals`."""
    return {name: feature.binning(name, table, signals) for name, feature in config.features.items()}
