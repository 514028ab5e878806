"""ABCDnn's part of the migration from format 1: the tags of its classes, and the changes to their fields."""

from collections.abc import Callable
from typing import Any

__all__ = ["TAGS", "UPGRADES"]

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
UPGRADES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}
