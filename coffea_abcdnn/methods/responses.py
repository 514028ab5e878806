"""What a prediction from control regions must respond to: the signals, and the systematics of its inputs."""

from dataclasses import replace

from coffea_abcdnn.core.columns import Columns, concatenate, without_varied_weights
from coffea_abcdnn.core.nuisance import SIDES, Nuisance
from coffea_abcdnn.core.prediction import CombinedResponse, Estimate, Prediction, Response
from coffea_abcdnn.core.samples import SIMULATION, Perturbation, Samples, signal_key
from coffea_abcdnn.core.variations import Variations, difference

__all__ = ["perturbed", "with_systematics"]


def perturbed(samples: Samples) -> Samples:
    """A method's inputs, with a perturbation in place of each signal and of each variation.

    A signal adds its events to the data. A subtracted background's variation adds its nominal events less its varied
    ones. All rates of one background share one perturbation, since a response is linear.
    """
    plain = replace(samples, signals={}, variations={}).selected(without_varied_weights)
    changes = {signal_key(name): Perturbation(without_varied_weights(each)) for name, each in samples.signals.items()}
    added: dict[str, list[Columns]] = {}
    for name, background in samples.backgrounds.items():
        variations = samples.variations.get(name, Variations())
        if variations.rates:
            changes[_rate_key(name)] = Perturbation(plain.backgrounds[name].events)
        for key, varied in _varied_tables(variations, background.events).items():
            added.setdefault(key, []).append(difference(varied, plain.backgrounds[name].events))
    simulated = _varied_tables(samples.variations.get(SIMULATION, Variations()), samples.simulation or {})
    for key in added | simulated:
        changes[key] = Perturbation(concatenate(added[key]) if key in added else None, simulated.get(key))
    return replace(plain, perturbations=changes)


def with_systematics(estimate: Estimate, samples: Samples) -> Estimate:
    """Turn the responses to `perturbed(samples)` into the predictions' nuisance parameters."""
    inputs = [SIMULATION, *samples.backgrounds]
    nuisances = dict.fromkeys(each for name in inputs for each in samples.variations.get(name, Variations()).nuisances)

    def response(prediction: Prediction, nuisance: Nuisance, side: str) -> Response:
        terms = [(1.0, nuisance.name + side)]
        for name in samples.backgrounds:
            if rate := samples.variations.get(name, Variations()).rates.get(nuisance):
                terms.append((1 - (rate.up if side == SIDES[1] else rate.down), _rate_key(name)))
        known = prediction.responses
        return CombinedResponse(tuple((factor, known[key]) for factor, key in terms if key in known))

    def complete(prediction: Prediction) -> Prediction:
        responses = {each.name + side: response(prediction, each, side) for each in nuisances for side in SIDES}
        keys = {each: (each.name + SIDES[0], each.name + SIDES[1]) for each in nuisances}
        return replace(prediction, responses={**prediction.responses, **responses}).with_systematics(keys)

    return replace(estimate, predictions={name: complete(each) for name, each in estimate.predictions.items()})


def _rate_key(background: str) -> str:
    return f"background:{background}"


def _varied_tables(variations: Variations, events: Columns) -> dict[str, Columns]:
    """By NAMEDown and NAMEUp, for all but the rates. The simulation's own rate cancels in every prediction."""
    return {
        nuisance.name + side: without_varied_weights(table)
        for nuisance in (*variations.weights, *variations.shifts)
        for side, table in zip(SIDES, variations.varied(events, nuisance), strict=True)
    }
