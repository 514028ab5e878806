"""Remarks on a model whose limit cannot be taken at face value."""

from collections.abc import Sequence

import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.fit.model import PREDICTION, FitChannel

__all__ = ["cautions"]

_FEW_EVENTS = 5
_LEAST_SHARE = 0.01  # of the sensitivity, that ill-measured bins must hold to matter


def cautions(model: Sequence[FitChannel]) -> list[str]:
    """Look at the bins that the limit comes from, weighted by w = s / (b + 1).

    Their effective background is (Σ w² b)³ / (Σ w³ b)²: the mean of a Poisson count that is as skewed as Σ w n.

    Args:
        model: The channels of one signal hypothesis.

    Returns:
        A sentence if that is too small for the asymptotic formulae, and one if the prediction's error exceeds its
        content in bins that hold part of Σ w s.
    """
    signal, background, vague = np.concatenate([_bins(channel) for channel in model], axis=1)
    weights, found = signal / (background + 1), []
    if (weights**2 @ background) ** 3 < _FEW_EVENTS * (weights**3 @ background) ** 2:
        found.append(
            f"The signal's bins expect fewer than {_FEW_EVENTS} background events, where asymptotic limits and "
            "significances are rough. Check them with toys."
        )
    if (weights * signal) @ vague > _LEAST_SHARE * (weights @ signal):
        found.append(
            "In some of the signal's bins the prediction's statistical error exceeds its content. Combine takes that "
            "error as Gaussian and the workspace as Poisson, so their results can differ widely. Use wider bins."
        )
    return found


def _bins(channel: FitChannel) -> list[Array]:
    signal = sum((each.values for each in channel.processes if each.is_signal and each.sign > 0), 0 * channel.data)
    background = sum((each.values for each in channel.processes if not each.is_signal), 0 * channel.data)
    prediction = next(each for each in channel.processes if each.name == PREDICTION)
    return [signal, background, prediction.variances > prediction.values**2]
