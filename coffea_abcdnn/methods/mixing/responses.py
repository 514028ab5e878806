"""How a mixed prediction responds to each signal, and to each systematic of the backgrounds that it subtracts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from coffea_abcdnn.core.columns import WEIGHT, Columns
from coffea_abcdnn.core.nuisance import SIDES, Nuisance, Rate
from coffea_abcdnn.core.prediction import CombinedResponse, Prediction, Response
from coffea_abcdnn.core.samples import signal_key
from coffea_abcdnn.core.variations import Variations
from coffea_abcdnn.methods.mixing.sideband_fit import SidebandFit

__all__ = ["Contribution", "signal_response", "with_responses"]

Responses = Mapping[str, Response]
"""By window."""


@dataclass(frozen=True)
class Contribution:
    """What a process adds to the data, if `recorded`, or else to the mixed events: its `table` and `variations`."""

    table: Columns
    variations: Variations
    recorded: bool

    def with_rate(self, nuisance: Nuisance, rate: Rate) -> "Contribution":
        """With a further `nuisance` parameter that has this `rate`."""
        return replace(self, variations=replace(self.variations, rates={**self.variations.rates, nuisance: rate}))


def signal_response(fit: SidebandFit, parts: Iterable[Contribution]) -> Responses:
    """The rise of each window's prediction in a `fit` when a signal with these `parts` is in the data at μ = 1."""
    terms = [(1.0, fit.response_to(part.table, recorded=part.recorded)(part.table[WEIGHT])) for part in parts]
    return {window: _sum(terms, window) for window in fit.windows.ranges}


def with_responses(
    predictions: Mapping[str, Prediction],
    fit: SidebandFit,
    signals: Mapping[str, Responses],
    backgrounds: Iterable[Contribution],
) -> dict[str, Prediction]:
    """Give predictions their responses.

    Args:
        predictions: By window.
        fit: What they come from.
        signals: Each signal's `signal_response`.
        backgrounds: All that was subtracted. A variation adds the nominal events back, and subtracts the varied ones.

    Returns:
        The predictions, in whose uncertainty the backgrounds' nuisance parameters are.
    """
    terms: dict[str, list[tuple[float, Responses]]] = {}
    keys = {}
    for part in backgrounds:
        for nuisance, side, added in _variations(fit, part):
            terms.setdefault(nuisance.name + side, []).extend(added)
            keys[nuisance] = (nuisance.name + SIDES[0], nuisance.name + SIDES[1])
    completed = {}
    for window, prediction in predictions.items():
        responses = {signal_key(name): each[window] for name, each in signals.items()}
        responses |= {key: _sum(each, window) for key, each in terms.items()}
        completed[window] = replace(prediction, responses=responses).with_systematics(keys)
    return completed


def _variations(fit: SidebandFit, part: Contribution) -> Iterator[tuple[Nuisance, str, list[tuple[float, Responses]]]]:
    if not part.variations.nuisances:
        return
    respond, weight = fit.response_to(part.table, recorded=part.recorded), part.table[WEIGHT]
    nominal = respond(weight)
    for nuisance, rate in part.variations.rates.items():
        for side, factor in zip(SIDES, (rate.down, rate.up), strict=True):
            yield nuisance, side, [(1 - factor, nominal)]
    for nuisance in part.variations.weights:
        for side, varied in zip(SIDES, part.variations.varied(part.table, nuisance), strict=True):
            yield nuisance, side, [(1.0, respond(weight - varied[WEIGHT]))]
    for nuisance, tables in part.variations.shifts.items():
        for side, varied in zip(SIDES, tables, strict=True):
            shifted = fit.response_to(varied, recorded=part.recorded)(varied[WEIGHT])
            yield nuisance, side, [(1.0, nominal), (-1.0, shifted)]


def _sum(terms: Sequence[tuple[float, Responses]], window: str) -> Response:
    return CombinedResponse(tuple((factor, each[window]) for factor, each in terms))
