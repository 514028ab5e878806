"""The model as a pyhf workspace."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from coffea_abcdnn.fit.model import PREDICTION, FitChannel, Process
from coffea_abcdnn.fit.strength import POI, with_strength_range

__all__ = ["workspace"]

_REACH = 7  # standard deviations that a bin's own parameter may move, as in Combine


def workspace(model: Sequence[FitChannel]) -> dict[str, Any]:
    """Write the model in the terms of HistFactory.

    Args:
        model: The channels of one signal hypothesis.

    Returns:
        The contents of workspace.json.
    """
    parameters = [each for channel in model for each in _bin_bounds(channel)]
    specification = {
        "channels": [
            {"name": channel.name, "samples": [_sample(channel, process) for process in channel.processes]}
            for channel in model
        ],
        "observations": [{"name": channel.name, "data": channel.data.tolist()} for channel in model],
        "measurements": [{"name": "measurement", "config": {"poi": POI, "parameters": parameters}}],
        "version": "1.0.0",
    }
    return with_strength_range(specification)


def _bin_parameter(channel: FitChannel, process: Process) -> str:
    """Signals are apart: pyhf fixes a shared parameter's width at μ = 1, where a large signal would dilute it."""
    group = "signal" if process.is_signal else PREDICTION if process.name == PREDICTION else "background"
    return f"{channel.name}_{group}_bins"


def _sample(channel: FitChannel, process: Process) -> dict[str, Any]:
    modifiers: list[tuple[str, str, Any]] = [(POI, "normfactor", None)] if process.is_signal else []
    for name, variation in process.variations.items():
        if variation.shapes:
            up, down = (process.sign * each for each in variation.shapes)
            modifiers.append((name, "histosys", {"hi_data": up.tolist(), "lo_data": down.tolist()}))
        if variation.changes_total:
            modifiers.append((name, "normsys", {"hi": variation.rate.up, "lo": variation.rate.down}))
    parameter = _bin_parameter(channel, process)
    if process.sign > 0 and any(
        other.variances.any() for other in channel.processes if _bin_parameter(channel, other) == parameter
    ):
        # A prediction that fell low has too small an error. A Poisson constraint allows for that,
        # where a Gaussian one would take the deficit for signal.
        kind = "shapesys" if process.name == PREDICTION else "staterror"
        modifiers.append((parameter, kind, np.sqrt(process.variances).tolist()))
    return {
        "name": process.name,
        "data": (process.sign * process.values + 0.0).tolist(),
        "modifiers": [{"name": name, "type": kind, "data": data} for name, kind, data in modifiers],
    }


def _bin_bounds(channel: FitChannel) -> Iterator[dict[str, Any]]:
    """pyhf stops a bin's factor at 10, which is too early for a nearly empty bin."""
    prediction = next(process for process in channel.processes if process.name == PREDICTION)
    relative = np.sqrt(prediction.variances) / prediction.values
    highest = 1 + _REACH * relative * np.maximum(1, relative)
    if highest.max() > 10:
        yield {
            "name": _bin_parameter(channel, prediction),
            "bounds": [[1e-10, max(10.0, top)] for top in highest.tolist()],
        }
