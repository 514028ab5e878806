"""How far a prediction reaches beyond its control regions, and the error that must be expected of that alone.

Along each control, the step d is the RMS relative difference between the prediction and the nearest control regions.
A method that adds the controls' effects misses how they act together, which goes as the product of two steps. So its
relative error is expected to have the size κ R, with the reach R = d₁ (d₂ + 0.15) for the two largest steps d₁ ≥ d₂.

A closure test that has a short reach, or few events, cannot rule out such an error in the signal region. So κ has a
log-normal prior, which each held-out region updates at its own reach.
"""

from collections.abc import Sequence

import numpy as np

from coffea_abcdnn.core.columns import Columns, Floats, weights
from coffea_abcdnn.core.template import Binning

__all__ = ["error_for_each_reach", "reach"]

_LONE_STEP = 0.15  # the error of a long step along one control does not vanish with the other's
_SCORES = np.linspace(-2.5, 2.5, 21)
_PRIOR_SIZES = 0.15 * np.exp(_SCORES)  # κ: on grids over collision data, its scatter is a factor of about e


def reach(predicted: Floats, binning: Binning, neighbours: Sequence[Columns]) -> float:
    """R, from the `predicted` contents in a `binning` and each control's `neighbours`. It is 0 if there are none."""
    steps = [_step(predicted, binning, table) for table in neighbours if weights(table).sum() > 0]
    second, first = sorted([0.0, 0.0, *steps])[-2:]
    return first * (second + _LONE_STEP)


def error_for_each_reach(tests: Sequence[tuple[float, Floats, Floats]]) -> float:
    """The posterior's RMS of κ.

    Args:
        tests: Each held-out region's R, and the curvature H and the gradient g of its log likelihood g·x − xᵀHx/2 in
            the terms x of the error. The regions are predicted from much the same data, so together they count as one.
    """
    log_posterior = -(_SCORES**2) / 2
    for own_reach, curvature, gradient in tests:
        strengths, directions = np.linalg.eigh(curvature)
        variances = np.square(_PRIOR_SIZES * own_reach)[:, None]
        signal = variances * strengths.clip(min=0)
        log_evidence = (variances * (gradient @ directions) ** 2 / (1 + signal) - np.log1p(signal)).sum(axis=1) / 2
        log_posterior += log_evidence / len(tests)
    return float(np.sqrt(np.average(_PRIOR_SIZES**2, weights=np.exp(log_posterior - log_posterior.max()))))


def _step(predicted: Floats, binning: Binning, neighbour: Columns) -> float:
    """d² = Σ (p − q)² / m over the bins, less q's noise, for the shares p and q of the two, and their mean m."""
    counted = binning.fill(neighbour)
    counted, shares = counted.scaled(1 / counted.total), predicted.clip(min=0) / predicted.clip(min=0).sum()
    mean = ((shares + abs(counted.values)) / 2).clip(min=1e-9)
    squares = np.square(shares - counted.values) - counted.variances * (1 - mean)
    return float(np.sqrt(np.clip((squares / mean).sum(), 0, 4)))
