"""Pseudo-data on a grid of regions."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from coffea_abcdnn.core.columns import (
    Columns,
    Floats,
    concatenate,
    effective_size,
    length,
    scaled,
    take,
    weighted_quantiles,
    weights,
)
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Closure, Estimate
from coffea_abcdnn.core.regions import Regions, in_cells
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.methods.pseudo_data import PseudoData, first_mixes, set_count, set_numbers, shows_yield

__all__ = ["predict_pseudo_data"]

_LEAST_FILLING = 0.25  # of a cell, against the typical one: mixing spills a few events into cells that it does not fill


def predict_pseudo_data(
    table: Columns,
    samples: Samples,
    regions: Regions,
    nominal: Estimate,
    predict: Callable[[Samples], Estimate],
    wanted: int | None,
) -> PseudoData:
    """Put each set of pseudo-data in the data's place, and predict its signal regions.

    A set stands for the data less the known backgrounds, and is scaled to those in the control regions that it fills.
    The others keep the data, as the 3-tag regions do beside 4-tag pseudo-data.

    Args:
        table: The pseudo-data, in all cells.
        samples: The real inputs.
        regions: The grid.
        nominal: The estimate from the real inputs.
        predict: The method, from inputs to an estimate.
        wanted: The number of sets, or None for as many as have the data's size.

    Returns:
        Each set's prediction and its events in each signal region.
    """
    inside = {name: in_cells(table, regions, cells) for name, cells in regions.signal.items()}
    for name, each in inside.items():
        if not weights(each).sum() > 0:
            raise InputError(f"The pseudo-data have no events in the signal region {name!r}.")
    single, known = first_mixes(table), [scaled(each.events, -1.0) for each in samples.backgrounds.values()]
    own, real = _yields(single, regions), sum(_yields(each, regions) for each in (samples.data, *known))
    predicted = sum(each.total.value for each in nominal.predictions.values())
    in_signal = sum(weights(each).sum() for each in inside.values())
    filled = _filled(own, np.asarray(real), regions, in_signal, predicted)
    others = [cell for cell in regions.control if cell not in filled]
    if filled:
        sizes = (effective_size(weights(in_cells(each, regions, filled))) for each in (single, samples.data))
        count = set_count(next(sizes), next(sizes), wanted)
        factor = count * np.asarray(real)[filled].sum() / own[filled].sum()
    elif wanted not in (None, 1):
        raise InputError("The pseudo-data fill no control region, so all sets would have one prediction. Use one set.")
    else:
        count, factor = 1, predicted / in_signal
    kept = replace(
        samples,
        data=in_cells(samples.data, regions, others),
        backgrounds={k: replace(v, events=in_cells(v.events, regions, others)) for k, v in samples.backgrounds.items()},
        signals={},
        shifted={},
        variations={},
    )
    kept = replace(kept, backgrounds={name: each for name, each in kept.backgrounds.items() if length(each.events)})
    single, closures = scaled(in_cells(single, regions, filled), factor), {name: list[Closure]() for name in inside}
    for number in range(count):
        data = concatenate([kept.data, take(single, set_numbers(single, count) == number)])
        try:
            estimate = predict(replace(kept, data=data)) if filled else nominal
        except InputError as error:
            raise InputError(f"In pseudo-data set {number + 1} of {count}: {error}") from error
        for name, each in inside.items():
            observed = scaled(take(each, set_numbers(each, count) == number), factor)
            closures[name].append(
                Closure(name, estimate.predictions[name], observed, bool(filled) and shows_yield(each))
            )
    return PseudoData(closures, shared=bool(others) or samples.simulation is not None)


def _yields(table: Columns, regions: Regions) -> Floats:
    table = in_cells(table, regions, regions.control)
    return np.bincount(regions.cells(table), weights(table), regions.size).astype(np.float64)


def _filled(own: Floats, real: Floats, regions: Regions, in_signal: float, predicted: float) -> list[int]:
    """The control regions whose pseudo-data, over their data, are near that ratio of the median pseudo-data event."""
    cells = [cell for cell in regions.control if own[cell] > 0 and real[cell] > 0]
    sums = np.r_[own[cells], in_signal]
    ratios = sums / np.r_[real[cells], predicted]
    typical = weighted_quantiles(ratios, sums, np.array([0.5]))[0]
    return [cell for cell, ratio in zip(cells, ratios, strict=False) if ratio > _LEAST_FILLING * typical]
