"""The parts of the diagnostics that describe a finished fit."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, concatenate, effective_size, scaled
from coffea_abcdnn.core.prediction import Prediction, Response
from coffea_abcdnn.core.sums import added
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.mixing.diagnostics import Plane, Survival
from coffea_abcdnn.methods.mixing.sideband_fit import SidebandFit

__all__ = ["beside_simulation", "model_summary", "plane", "preselection_notes", "survival"]

_PLANE_BINS = 30
_MOST_BEYOND = 0.002  # the share of mixed events that may lie beyond all the data
_LEAST_BEYOND = 15  # events: fewer could be missing from the data by chance


def survival(
    signal: Columns, responses: Iterable[Response], predicted: Columns, binnings: Mapping[str, Binning]
) -> Survival:
    """A `signal` beside the windows' `responses` to it, in the `binnings`, where the `predicted` events are."""
    responses, fitted = list(responses), next(iter(binnings))
    injected = {name: binning.fill(signal).values for name, binning in binnings.items()}
    survived = {name: np.sum([each.change(b).values for each in responses], axis=0) for name, b in binnings.items()}
    # Where the background is less than the signal's own noise, a bin tells no more for being emptier.
    background = binnings[fitted].fill(predicted).values
    purity = injected[fitted] / background.clip(min=1e-4 * background.sum())
    whole = purity @ injected[fitted]
    return Survival(injected, survived, float(purity @ survived[fitted] / whole) if whole > 0 else None)


def model_summary(fit: SidebandFit) -> dict[str, Any]:
    """How the prediction of this `fit` was made."""
    scheme, weights, near = fit.scheme, fit.weights, fit.scheme.neighbourhood
    summary: dict[str, Any] = {"donors": "data" if scheme.data_donate else "recipients" if scheme.library else "none"}
    if scheme.library is not None:
        summary |= {"farthest_neighbour": near.farthest, "mixes": near.mixes}
    if scheme.pseudo_tag_chance:
        summary["pseudo_tag_chance"] = scheme.pseudo_tag_chance
    if weights.inputs.names:
        spread = float(np.std(weights.factors(fit.mixed)))
        summary["reweighting"] = {"inputs": list(weights.inputs.names), "rms": spread}
    return summary


def plane(fit: SidebandFit) -> Plane | None:
    """The prediction of a `fit` and the sidebands' data in the first two columns of the windows, if there are two."""
    if len(names := fit.windows.columns[:2]) < 2:
        return None
    application = fit.application
    sidebands, control = (
        scaled(table, application.observed_total / table[WEIGHT].sum())
        for table in (fit.held_out.table, application.control)
    )
    parts = [sidebands, *(scaled(each.table, fit.normalisation) for each in fit.inside)]
    predicted = concatenate({name: each[name] for name in (*names, WEIGHT)} for each in parts)
    edges = tuple(np.histogram_bin_edges(np.quantile(predicted[name], [0.002, 0.97]), _PLANE_BINS) for name in names)
    filled, observed = (
        np.histogram2d(table[names[0]], table[names[1]], edges, weights=table[WEIGHT])[0]
        for table in (predicted, control)
    )
    boxes = fit.windows.ranges.values()
    limits = [[box[name][:2] if name in box else (-np.inf, np.inf) for name in names] for box in boxes]
    return Plane(names, edges, filled, observed, np.array(limits))


def beside_simulation(
    simulation: Columns, predictions: Iterable[Prediction], binnings: Mapping[str, Binning]
) -> dict[str, Floats]:
    """By feature, the windows' `predictions` and a `simulation` of them with the same total, each with its errors."""
    predictions, compared = list(predictions), {}
    for name, binning in binnings.items():
        predicted, simulated = added(*(each.template(binning) for each in predictions)), binning.fill(simulation)
        simulated = simulated.scaled(predicted.total / simulated.total)
        compared[name] = np.stack([predicted.values, predicted.errors(), simulated.values, simulated.errors()])
    return compared


def preselection_notes(fit: SidebandFit, columns: Iterable[str], *, closes: bool) -> Iterator[str]:
    """Name the usual cause if mixed events go beyond the data in any of the `columns`, or unless the `fit` `closes`."""
    if fit.scheme.library is None:
        return
    mixed, control = fit.application.sidebands.table, fit.application.control
    least = max(_MOST_BEYOND, _LEAST_BEYOND / effective_size(control[WEIGHT]))
    advice = "a preselection that mixed events need not pass. Repeat every cut on the jets' kinematics in `process`."
    shares = {}
    for name in columns:
        beyond = (mixed[name] < control[name].min()) | (mixed[name] > control[name].max())
        shares[name] = mixed[WEIGHT][beyond].sum() / mixed[WEIGHT].sum()
    if (share := shares[name := max(shares, key=shares.__getitem__)]) > least:
        yield f"{share:.1%} of the mixed events lie beyond all the data in {name}. The data seem to have {advice}"
    elif not closes:
        yield f"The sidebands do not close. A common cause is {advice}"
