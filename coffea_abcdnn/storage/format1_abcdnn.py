"""ABCDnn's part of the migration from format 1: the tags of its classes, and the changes to their fields.

A model of format 1 did not hold the constants of its formula. They stand here as they were then. Never change them.
"""

from collections.abc import Callable
from typing import Any

from coffea_abcdnn.storage import schema

__all__ = ["TAGS", "UPGRADES"]

Fields = dict[str, Any]

TAGS = {
    "Coordinate": "coordinate",
    "Copies": "varied_events",
    "Detail": "residual_weights",
    "EnsembleShape": "ensemble_shape",
    "FlowDiagnostics": "flow_diagnostics",
    "Frames": "standardisation",
    "Layers": "hidden_layers",
    "Member": "flow_member",
    "Model": "model",
    "Morph": "flow_ensemble",
    "Warp": "preprocessor",
}
_ARCHITECTURE = {
    "units": 8,
    "steepness": 1.6,
    "reach": 3.0,
    "bias_amplitude": 2.0,
    "modes": (5, 5, 2),
    "sparse_modes": (5, 2, 1),
    "few_features": 6,
    "soft_clamp": 4.0,
    "swish_slope": 1.5,
    "swish_variance": 0.5,
    "hard_clamp": 50,
    "table_steps": 100,
}


def _renamed(fields: Fields, **new_names: str) -> Fields:
    return {new_names.get(name, name): value for name, value in fields.items()}


def _coordinate(fields: Fields) -> Fields:
    closest = tuple(1e-6 * abs(fields[pole]) + 1e-30 for pole in ("low", "high"))
    return fields | {"closest": closest, "spike_reach": 6.0, "centre": 0.0, "scale": 1.0}


def _preprocessor(fields: Fields) -> Fields:
    constants = {"doubles": (False,) * len(fields["whole"]), "digits": (1009.0, 37.31)}
    return _renamed(fields, floors="gaps", whole="integers") | constants


def _ensemble(fields: Fields) -> Fields:
    architecture = schema.records()["flow_architecture"].build(_ARCHITECTURE)
    return _renamed(fields, warp="preprocessor", details="residual_weights") | {"architecture": architecture}


def _model(fields: Fields) -> Fields:
    added = {"even_share": 0.2, "reweighters": {}, "reweighted_share": 0.0}
    return _renamed(fields, fine="refined", morph="ensemble") | added


UPGRADES: dict[str, Callable[[Fields], Fields]] = {
    "Coordinate": _coordinate,
    "EnsembleShape": lambda fields: _renamed(fields, varied="retrained") | {"unseen_events": 0},
    "Frames": lambda fields: _renamed(
        fields, centre="mean", shared="matrix", origins="cell_means", own="cell_matrices"
    ),
    "Layers": lambda fields: _renamed(fields, waves="weight_basis"),
    "Member": lambda fields: _renamed(fields, frames="standardisation"),
    "Model": _model,
    "Morph": _ensemble,
    "Warp": _preprocessor,
}
