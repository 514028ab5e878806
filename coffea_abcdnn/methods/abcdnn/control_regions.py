"""The trained model in the regions where it can be compared with data, for the report's figures."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, scaled, take, weights
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.methods.abcd.target import in_cells
from coffea_abcdnn.methods.abcdnn.diagnostics import FlowDiagnostics
from coffea_abcdnn.methods.abcdnn.model import Model
from coffea_abcdnn.methods.abcdnn.sampler import Sampler

__all__ = ["with_diagnostics"]

_ROWS, _LEAST_ROWS, _ROWS_IN_ALL = 40_000, 5000, 400_000  # in each region, and over all regions


def with_diagnostics(estimate: Estimate, sampler: Sampler, model: Model, yields: Floats) -> Estimate:
    """Add the model's events in each control region, its source, its losses, and each feature's map in each region.

    `yields` has the observed or predicted yield of each refined cell.
    """
    chain, inputs, regions = sampler.chain, sampler.chain.inputs, sampler.chain.inputs.grid.coarse
    rows = max(_LEAST_ROWS, min(_ROWS, _ROWS_IN_ALL // len(regions.used)))
    fitted: dict[str, Columns] = {}
    maps: Mapping[str, dict[str, Floats]] = {name: {} for name in inputs.features}
    for cell in regions.used:
        own = yields * (inputs.grid.parents == cell)
        if chain.corrects:
            before = take(in_cells(chain.applied, regions, [cell]), slice(rows))
            after = scaled({name: before[name] for name in regions.edges} | model.apply(before), weights(before))
        else:
            before, after = sampler.sample(own / own.sum(), rows)
        if cell in regions.control:
            fitted[regions.label(cell)] = scaled(after, own.sum() / weights(after).sum())
        for name in inputs.features:
            maps[name][regions.label(cell)] = _quantile_curves(before[name], after[name])
    source = take({name: chain.applied[name] for name in (*inputs.columns, WEIGHT)}, slice(5 * rows))
    histories = [fit.history for fit in chain.fits[-1].members]
    steps = max(map(len, histories))
    losses = np.array([np.pad(each, (0, steps - len(each)), "edge") for each in histories]).T
    diagnostics = FlowDiagnostics(np.arange(float(steps)), losses, maps)
    return replace(estimate, fitted=fitted, source=source, diagnostics=diagnostics)


def _quantile_curves(before: Floats, after: Floats) -> Floats:
    """In 30 quantile bins of `before`: its median, and the 16%, 50% and 84% quantiles of `after`."""
    count = min(30, len(before))
    groups = np.argsort(before[: len(before) // count * count]).reshape(count, -1)
    return np.vstack([np.median(before[groups], axis=1), np.quantile(after[groups], [0.16, 0.5, 0.84], axis=1)])
