"""The config's features as binnings."""

from collections.abc import Sequence

from coffea_abcdnn.config import Config
from coffea_abcdnn.core.binning import default_binning
from coffea_abcdnn.core.columns import Columns
from coffea_abcdnn.core.template import Binning

__all__ = ["binnings"]


def binnings(config: Config, table: Columns, signals: Sequence[Columns] = ()) -> dict[str, Binning]:
    """What the config leaves open is chosen from `table`, which must hold no blind data, and reaches the `signals`."""
    return {
        name: default_binning(
            name, table, bins=feature.bins, range=feature.range, label=feature.label or "", signals=signals
        )
        for name, feature in config.features.items()
    }
