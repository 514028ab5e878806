"""The migration from format 1, which named Python classes where format 2 has tags."""

from collections.abc import Callable
from typing import Any

from coffea_abcdnn.storage import format1_abcdnn

__all__ = ["upgraded"]

Fields = dict[str, Any]

_TAGS = {
    "AbcdShape": "abcd_shape",
    "Background": "background",
    "Bias": "replica_bias",
    "Binning": "binning",
    "Closure": "closure",
    "ControlRegion": "control_region",
    "Estimate": "estimate",
    "Keys": "hemisphere_keys",
    "MixedShape": "mixed_shape",
    "MixingDiagnostics": "mixing_diagnostics",
    "Prediction": "prediction",
    "Pulls": "sideband_pulls",
    "Regions": "regions",
    "Result": "result",
    "Scan": "neighbour_scan",
    "SignalRegion": "signal_region",
    "Survival": "signal_survival",
    "Target": "control_events",
    "Template": "template",
    "Yield": "yield",
    **format1_abcdnn.TAGS,
}
_UPGRADES: dict[str, Callable[[Fields], Fields]] = {**format1_abcdnn.UPGRADES}


def upgraded(name: str, fields: Fields) -> tuple[str, Fields]:
    """The tag and the fields in format 2 of the class `name`, whose `fields` are already upgraded and built."""
    return _TAGS[name], _UPGRADES[name](fields) if name in _UPGRADES else fields
