"""The config's features as binnings."""

from coffea_abcdnn.columns import Columns
from coffea_abcdnn.config import Config
from coffea_abcdnn.prediction import Binning, default_binning

__all__ = ["binnings"]


def binnings(config: Config, table: Columns) -> dict[str, Binning]:
    """What the config leaves open is chosen from `table`, which must hold no blind data."""
    return {
        name: default_binning(name, table, bins=feature.bins, range=feature.range, label=feature.label or "")
        for name, feature in config.features.items()
    }
