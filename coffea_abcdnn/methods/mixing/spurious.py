"""Pseudo-data as a stand-in for the signal region: basis functions for their non-closure, and a spurious signal.

The mean relative difference r between pseudo-data and their prediction is fitted as Σₖ cₖ cos(k π q), where q is a
bin's place in the predicted distribution, from 0 to 1. A signal's template is then added to that fit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.nuisance import Rate
from coffea_abcdnn.core.prediction import Prediction, Yield
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.mixing.diagnostics import BasisFit, SpuriousSignal
from coffea_abcdnn.methods.mixing.replicas import Sums
from coffea_abcdnn.methods.mixing.reweighted import ReweightedShape, Sensitivity
from coffea_abcdnn.methods.mixing.reweighting import Reweighting
from coffea_abcdnn.methods.mixing.shape import BIAS

__all__ = ["fit_basis", "refitted", "with_basis_nuisances"]

_MOST_TERMS = 5
_LEVEL = 0.01  # at which a further term is taken: several are tried
_SIGNAL_LEVEL = 0.05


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


def fit_basis(drawn: Floats, predicted: Floats, background: Floats, signals: Mapping[str, Floats]) -> BasisFit:
    """Fit the non-closure of pseudo-data in one window.

    Terms are added while they lower χ² significantly. Pseudo-data keep a part of any real signal, and their mix keeps
    less. So the coefficients come from the fit with the best signal, if one is significant, lest it widen its own band.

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
    errors = np.sqrt(np.divide(dispersion / len(drawn), mean, out=np.full(len(mean), np.inf), where=used))
    places = (np.cumsum(background) - background / 2) / background.sum()
    basis = np.cos(np.pi * np.arange(int(np.clip(used.sum() - 2, 1, _MOST_TERMS)))[:, None] * places)
    shapes = {name: np.divide(each, background, out=np.zeros(len(mean)), where=used) for name, each in signals.items()}
    plain = _Fit.best(residual, errors, basis, None)
    fits = {name: _Fit.best(residual, errors, basis, shape) for name, shape in shapes.items() if shape.any()}
    spurious = {}
    for name, fit in fits.items():
        counting = 1 / np.sqrt(shapes[name] ** 2 @ background)
        spurious[name] = SpuriousSignal(float(fit.values[-1]), float(fit.errors[-1]), float(counting))
    chosen = min(fits.values(), key=lambda fit: fit.score, default=plain)
    chosen = chosen if chosen.score < plain.score - chdtri(1, _SIGNAL_LEVEL) else plain
    terms = slice(chosen.terms)
    return BasisFit(residual, errors, basis[terms], chosen.values[terms], chosen.errors[terms], spurious)


def with_basis_nuisances(prediction: Prediction, fit: BasisFit, binning: Binning) -> Prediction:
    """A `prediction` with a nuisance parameter for each term of a `fit` in the bins of `binning`.

    At +1σ it is the term's function times √(c² + σ²), with the sign of c.
    """
    shape, sizes = prediction.shape, np.copysign(np.hypot(fit.coefficients, fit.coefficient_errors), fit.coefficients)
    assert isinstance(shape, ReweightedShape)
    bias = {BIAS.component(k) if k else BIAS: size * fit.basis[k] for k, size in enumerate(sizes)}
    contents = binning.fill(shape.events()).values
    rates = {nuisance: Rate.symmetric(float(each @ contents / contents.sum())) for nuisance, each in bias.items()}
    total = Yield(prediction.total.value, {**prediction.total.rates, **rates})
    return replace(prediction, total=total, shape=replace(shape, bias_binning=binning, bias=bias))


@dataclass(frozen=True)
class _Fit:
    """A least-squares fit of some `terms` and perhaps a signal. `score` is χ² plus a price for each term."""

    terms: int
    values: Floats
    errors: Floats
    score: float

    @classmethod
    def best(cls, residual: Floats, errors: Floats, basis: Floats, signal: Floats | None) -> "_Fit":
        fits = []
        for terms in range(1, len(basis) + 1):
            design = np.vstack([basis[:terms], *([] if signal is None else [signal])]) / errors
            inverse = np.linalg.pinv(design.T)
            values = inverse @ (residual / errors)
            chi2 = np.sum((residual / errors - values @ design) ** 2)
            fits.append(cls(terms, values, np.linalg.norm(inverse, axis=1), float(chi2 + terms * chdtri(1, _LEVEL))))
        return min(fits, key=lambda fit: fit.score)
