"""The replicas as a stand-in for the signal region: their prediction, and the fit of their non-closure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.prediction import Prediction
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.basis_fit import BasisFit, fit_basis
from coffea_abcdnn.methods.mixing.replicas import Sums
from coffea_abcdnn.methods.mixing.reweighted import ReweightedShape, Sensitivity
from coffea_abcdnn.methods.mixing.reweighting import Reweighting
from coffea_abcdnn.methods.mixing.shape import BIAS

__all__ = ["fit_replicas", "refitted", "with_basis_nuisances"]


def refitted(
    drawn: Sums,
    remixed: Sums,
    weights: Reweighting,
    sensitivities: Sequence[Sensitivity],
    binnings: Mapping[str, Binning],
) -> Sums:
    """Each replica's prediction, with the weights fitted anew to its own sidebands by one Newton step.

    Args:
        drawn: The replicas' sums.
        remixed: Those of their mixes.
        weights: The weights that both have.
        sensitivities: Each window's.
        binnings: Each feature's bins.

    Returns:
        Each feature's histograms, as (replicas, windows and then the sidebands, bins).
    """
    ratios = drawn[""][:, 0] / remixed[""][:, 0]
    excesses = (drawn[""] - ratios[:, None] * remixed[""]) / drawn[""][:, :1]
    changes, predicted = np.stack([weights.response(each) for each in excesses]), {}
    for name, binning in binnings.items():
        predicted[name] = remixed[name] * ratios[:, None, None]
        for at, slopes in enumerate(each.slopes(binning) for each in sensitivities):
            predicted[name][:, at] += changes @ slopes.T * predicted[name][:, at].sum(axis=1, keepdims=True)
    return predicted


def fit_replicas(drawn: Floats, predicted: Floats, background: Floats, signals: Mapping[str, Floats]) -> BasisFit:
    """Fit the replicas' non-closure in one window, with errors from their scatter.

    Args:
        drawn: The pseudo-data, as (replicas, bins).
        predicted: Their predictions.
        background: The prediction of the real data, in events.
        signals: Each signal's template at μ = 1, net of what survives mixing.

    Returns:
        The fit, and each signal's spurious strength.
    """
    mean, differences = predicted.mean(axis=0), drawn - predicted
    used = (mean > 0) & (background > 0)
    # One factor on the Poisson variances: a few replicas cannot measure each bin's.
    dispersion = np.mean(differences.var(axis=0, ddof=1)[used] / mean[used]) or 1.0
    residual = np.divide(differences.mean(axis=0), mean, out=np.zeros(len(mean)), where=used)
    variances = np.divide(dispersion / len(drawn), mean, out=np.zeros(len(mean)), where=used)
    return fit_basis(residual, np.diag(variances), background, signals, len(drawn))


def with_basis_nuisances(prediction: Prediction, fit: BasisFit, binning: Binning) -> Prediction:
    """A `prediction` with a nuisance parameter for each term of a `fit` in the bins of `binning`."""
    shape = prediction.shape
    assert isinstance(shape, ReweightedShape)
    total = fit.widened(prediction.total, BIAS, binning.fill(shape.events()).values)
    return replace(prediction, total=total, shape=replace(shape, bias_binning=binning, bias=fit.variations(BIAS)))
