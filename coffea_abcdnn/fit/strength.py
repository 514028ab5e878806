"""The range of the signal strength μ."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import Floats

__all__ = ["POI", "SIGNED", "lowest_strength", "moments", "with_strength_range"]

POI = "mu"
SIGNED = "signed"
"""The measurement that lets μ go below zero, in a workspace whose data have a deficit."""

_MARGIN = 0.9  # of the way to an empty bin, which leaves the nuisance parameters room to move
_NOISE = 0.01  # in σ: a smaller deficit does not change CLs


def lowest_strength(background: Floats, signal: Floats, ignoring: float = 0.0) -> float:
    """−0.9 min(b / s): just above the μ at which a bin would expect no events.

    Args:
        background: Each bin's b.
        signal: Each bin's s at μ = 1.
        ignoring: Bins count only if their s is above this share of the largest.

    Returns:
        That μ, which is at most zero.
    """
    filled = signal > max(0.0, ignoring * signal.max())
    return -_MARGIN * max(0.0, float(np.min(background[filled] / signal[filled], initial=np.inf)))


def with_strength_range(specification: Mapping[str, Any]) -> dict[str, Any]:
    """Give μ the bounds that pyhf's and cabinetry's fits need, however the signal is normalised.

    Minuit finds an error only for a best fit inside the bounds, so the lower one is negative. pyhf's q̃ takes a
    negative best fit for zero only if zero is the bound. So where the data have a deficit, the bound is zero, and
    a second measurement, `SIGNED`, has the negative one.

    Args:
        specification: A workspace with one measurement, which has no settings for μ.

    Returns:
        The workspace with those settings.
    """
    data = {each["name"]: each["data"] for each in specification["observations"]}
    counts = np.concatenate([data[channel["name"]] for channel in specification["channels"]])
    background, signal, covariance = moments(specification)
    # The Gaussian estimate: σ⁻² = sᵀ V⁻¹ s and μ = σ² sᵀ V⁻¹ (n − b).
    weights = np.linalg.solve(covariance + np.diag(background + 1), signal)
    error = float(weights @ signal) ** -0.5
    best = error**2 * float(weights @ (counts - background))
    lowest = max(min(best, 0) - 5 * error, lowest_strength(background, signal))
    highest = max(10.0, 3 * max(best, 0) + 20 * error)
    start = min(1.0, -lowest_strength(background, -signal) / 2)  # a signal's negative bins limit μ from above
    (measurement,) = specification["measurements"]

    def bounded(name: str, low: float) -> dict[str, Any]:
        strength = {"name": POI, "bounds": [[low, highest]], "inits": [start]}
        return {"name": name, "config": {"poi": POI, "parameters": [strength, *measurement["config"]["parameters"]]}}

    bounds = {measurement["name"]: 0.0, SIGNED: lowest} if best < -_NOISE * error else {measurement["name"]: lowest}
    return {**specification, "measurements": [bounded(name, low) for name, low in bounds.items()]}


def moments(specification: Mapping[str, Any]) -> tuple[Floats, Floats, Floats]:
    """Sum up a workspace that this package wrote, without a fit.

    Args:
        specification: The workspace.

    Returns:
        The background and the signal of all bins, and the background's covariance to first order.
    """
    sizes = [len(channel["samples"][0]["data"]) for channel in specification["channels"]]
    background, signal, variances = np.zeros((3, sum(sizes)))
    shifts: dict[str, Floats] = {}
    for channel, size, end in zip(specification["channels"], sizes, np.cumsum(sizes), strict=True):
        bins = slice(end - size, end)
        for sample in channel["samples"]:
            values = np.array(sample["data"])
            if any(modifier["name"] == POI for modifier in sample["modifiers"]):
                signal[bins] += values
                continue
            background[bins] += values
            for name, kind, data in ((each["name"], each["type"], each["data"]) for each in sample["modifiers"]):
                shift = shifts.setdefault(name, np.zeros(sum(sizes)))
                if kind == "histosys":
                    shift[bins] += np.subtract(data["hi_data"], data["lo_data"]) / 2
                elif kind == "normsys":
                    shift[bins] += values * np.log(data["hi"] / data["lo"]) / 2
                elif kind in ("shapesys", "staterror"):
                    variances[bins] += np.square(data)
    return background, signal, np.diag(variances) + sum(np.outer(shift, shift) for shift in shifts.values())
