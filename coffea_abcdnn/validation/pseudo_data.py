"""From a method's predictions of pseudo-data to nuisance parameters and a test for spurious signals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from scipy.special import chdtri

from coffea_abcdnn.core.columns import Array, Columns, Floats, weights
from coffea_abcdnn.core.derived import Derived
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import Nuisance, Shift
from coffea_abcdnn.core.prediction import Closure, Prediction, Shape
from coffea_abcdnn.core.restriction import passing, selected_prediction
from coffea_abcdnn.core.samples import signal_key
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.methods.basis_fit import BasisFit, fit_basis
from coffea_abcdnn.methods.pseudo_data import PseudoData, mixes
from coffea_abcdnn.validation.assessment import Assessment, region_title

__all__ = ["with_pseudo_data"]

A = TypeVar("A", bound=Assessment)

PSEUDO_DATA = Nuisance("pseudo_data", "pseudo_data", "method")
_NOISE = ("stat", "reweighting")  # the sources of a prediction's uncertainty that differ from set to set
_LEAST_EVENTS = 5  # predicted in a bin, in all sets together
_LEVEL = 0.01


def with_pseudo_data(result: A, pseudo_data: PseudoData, selection: Derived | None) -> A:
    """Fit basis functions to the non-closure of pseudo-data in the fit observable.

    Args:
        result: A run's result.
        pseudo_data: What its method predicts for each set.
        selection: The cut that the result's signal regions have, if any.

    Returns:
        The result with the fits, a nuisance parameter for each of their terms, and notes on any spurious signal.
    """
    binning, fits, predictions = result.binnings[result.observable], {}, {}
    for region, prediction in result.estimate.predictions.items():
        closures = [_selected(each, selection) for each in pseudo_data.closures[region]]
        background, signals = (
            prediction.template(binning).values,
            result.signal_regions[region].signal_templates(binning),
        )
        net = {name: each.values - _absorbed(prediction, name, binning) for name, each in signals.items()}
        residual, covariance = _non_closure(closures, binning, shared=pseudo_data.shared)
        if not (np.diag(covariance) * background > 0).any():
            raise InputError(f"The pseudo-data have too few events in the {region_title(region)} to test anything.")
        fit = fit_basis(residual, covariance, background, net, len(closures))
        fits[region] = fit = replace(fit, tests_yield=closures[0].tests_yield)
        bins = binning.index(prediction.shape.events()).astype(np.int16)
        shape = VariedShape(prediction.shape, bins, fit.variations(PSEUDO_DATA))
        predictions[region] = replace(
            prediction, total=fit.widened(prediction.total, PSEUDO_DATA, background), shape=shape
        )
    notes = [*result.record.get("notes", ()), *(note for region, fit in fits.items() for note in _notes(region, fit))]
    estimate, record = replace(result.estimate, predictions=predictions), {**result.record, "notes": notes}
    return replace(result, estimate=estimate, record=record, pseudo_data=fits)


@dataclass(frozen=True)
class VariedShape(Shape):
    """A shape with further nuisance parameters, each of which weights the events by their bin of one observable.

    Args:
        shape: The method's.
        bins: The bin of each of its events. A model that computes the observable could not be stored.
        variations: By nuisance parameter, the relative change of each bin at +1σ.
    """

    shape: Shape
    bins: Array
    variations: Mapping[Nuisance, Floats]

    def events(self) -> Columns:
        return self.shape.events()

    def template(self, binning: Binning) -> Template:
        template, events = self.shape.template(binning), self.shape.events()
        values, index, weight = template.values, binning.index(events), abs(weights(events))
        sums, shapes = np.bincount(index, weight, binning.size).clip(min=1e-300), dict(template.shapes)
        for nuisance, relative in self.variations.items():
            mean = np.bincount(index, weight * relative[self.bins], binning.size) / sums
            shapes[nuisance] = Shift.symmetric(values * (mean - mean @ values / values.sum()))
        return replace(template, shapes=shapes)


def _selected(closure: Closure, selection: Derived | None) -> Closure:
    if selection is None:
        return closure
    prediction = selected_prediction(closure.prediction, selection)
    return replace(closure, prediction=prediction, observed=passing(closure.observed, selection))


def _absorbed(prediction: Prediction, signal: str, binning: Binning) -> Floats | float:
    response = prediction.responses.get(signal_key(signal))
    return 0.0 if response is None else response.change(binning).values


def _non_closure(closures: Sequence[Closure], binning: Binning, *, shared: bool) -> tuple[Floats, Floats]:
    """The mean of pseudo-data / prediction − 1 over the K sets, and its covariance.

    One set's covariance V is its prediction's, and that of counting. A recipient's mixes count as one event: together
    they are as precise as the recorded sample that lent their hemispheres. If the sets scatter by ω V, the mean has
    ω V / K, with ω = 1 unless it is clearly more. Where the predictions have `shared` inputs, what is missing from the
    scatter is common to all, and the mean has (1 − ω + ω / K) V.
    """
    count, templates = len(closures), [_with_noise_alone(each.prediction.template(binning)) for each in closures]
    predicted = np.array([each.values for each in templates])
    observed = np.array([binning.fill(each.observed).values for each in closures])
    weight, repeats = (np.concatenate([of(each.observed) for each in closures]) for of in (weights, mixes))
    if not (observed.sum(axis=1) > 0).all():
        return np.zeros(binning.size), np.zeros((binning.size, binning.size))
    if not closures[0].tests_yield:
        observed *= predicted.sum(axis=1, keepdims=True) / observed.sum(axis=1, keepdims=True)
    # From the predicted contents, so that no error tells how many pseudo-data there are.
    unit, mean = weight**2 @ repeats / weight.sum(), predicted.mean(axis=0)
    used = count * mean >= _LEAST_EVENTS * unit
    counting, differences = np.diag(unit * mean.clip(min=0)), (observed - predicted)[:, used]
    covariance = counting + np.mean([each.covariance() for each in templates], axis=0)
    if count > 1 and used.any():
        scatter = np.mean(differences.var(axis=0, ddof=1) / np.diag(covariance)[used])
        freedom = (count - 1) * used.sum()
        if scatter > chdtri(freedom, _LEVEL) / freedom:
            covariance *= scatter / count
        else:
            common = (1 - min(scatter, 1)) * covariance if shared else 0 * covariance
            covariance = common + (covariance - common) / count
    scale = np.divide(1, mean, out=np.zeros(len(mean)), where=used)
    return (observed - predicted).mean(axis=0) * scale, covariance * np.outer(scale, scale)


def _with_noise_alone(template: Template) -> Template:
    for source in {*(each.source for each in template.nuisances), *template.named_variances} - set(_NOISE):
        template = template.without(source)
    return template


def _notes(region: str, fit: BasisFit) -> list[str]:
    notes, place = fit.warnings(), f"Pseudo-data in the {region_title(region)}"
    if fit.p_value is not None and fit.p_value < _LEVEL:
        notes.append(f"{place}: the basis functions do not describe their non-closure (p = {fit.p_value:.1g}).")
    if fit.sets == 1:
        notes.append(
            f"{place} make one set, so their nuisance parameters hold much of its noise. Give more recipients."
        )
    if not fit.tests_yield:
        notes.append(f"{place} test only the shape: they fill no control region, or keep their recipients' yield.")
    return notes
