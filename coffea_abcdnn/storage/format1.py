"""The migration from format 1, which named Python classes where format 2 has tags."""

import re
from collections.abc import Callable
from typing import Any

from coffea_abcdnn.core.nuisance import Nuisance, Rate, Shift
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


def _nuisance(name: str) -> Nuisance:
    """Format 1 knew a parameter by its name alone."""
    if numbered := re.fullmatch(r"(stat|extrapolation)_\d+", name):
        return Nuisance(name, numbered[1], "channel" if numbered[1] == "stat" else "region")
    if own := re.fullmatch(r"(?:yield_)?(stat|extrapolation|nonclosure|mixing_bias)\d*", name):
        return Nuisance(name, own[1], "run" if own[1] == "stat" else "method")
    return Nuisance.systematic(name)


def _rates(fields: Fields) -> Fields:
    return fields | {"rates": {_nuisance(name): Rate.symmetric(rate) for name, rate in fields["rates"].items()}}


def _template(fields: Fields) -> Fields:
    shapes = {_nuisance(name): Shift.symmetric(shift) for name, shift in fields["shapes"].items()}
    renamed = {"stat_covariance": fields.pop("spread"), "replicas": fields.pop("members")}
    return _rates(fields) | {"shapes": shapes, **renamed}


def _target(fields: Fields) -> Fields:
    return fields | {"uncertainties": {_nuisance(name): each for name, each in fields["uncertainties"].items()}}


_UPGRADES: dict[str, Callable[[Fields], Fields]] = {
    "Target": _target,
    "Template": _template,
    "Yield": _rates,
    **format1_abcdnn.UPGRADES,
}


def upgraded(name: str, fields: Fields) -> tuple[str, Fields]:
    """The tag and the fields in format 2 of the class `name`, whose `fields` are already upgraded and built."""
    return _TAGS[name], _UPGRADES[name](fields) if name in _UPGRADES else fields
