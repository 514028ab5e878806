"""The trained model in the regions where it can be compared with data, for the report's figures."""

from dataclasses import replace

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, concatenate, length, scaled, take, weights
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.regions import in_cells
from coffea_abcdnn.flow.density_ratio import softmax
from coffea_abcdnn.methods.abcd.classifier import CellClassifier
from coffea_abcdnn.methods.abcd.controls import ControlValues
from coffea_abcdnn.methods.abcd.randomness import drawn_cells
from coffea_abcdnn.methods.abcdnn.diagnostics import FlowDiagnostics
from coffea_abcdnn.methods.abcdnn.model import Model
from coffea_abcdnn.methods.abcdnn.predictor import Predictor
from coffea_abcdnn.methods.abcdnn.sampler import Sampler

__all__ = ["with_diagnostics"]

_ROWS, _LEAST_ROWS, _ROWS_IN_ALL = 20_000, 4000, 150_000  # in each region, and over all regions


def with_diagnostics(estimate: Estimate, predictor: Predictor, model: Model) -> Estimate:
    """Add the model's events in each control region, its source, its losses, and each feature's map in each region."""
    inputs, regions, share = predictor.inputs, predictor.inputs.grid.coarse, model.reweighted_share
    rows = max(_LEAST_ROWS, min(_ROWS, _ROWS_IN_ALL // len(regions.used)))
    fitted: dict[str, Columns] = {}
    maps: dict[str, dict[str, Floats]] = {name: {} for name in inputs.features} if share < 1 else {}
    for cell in regions.used:
        own, parts = predictor.cell_yields * (inputs.grid.parents == cell), []
        if share < 1:
            before, after = _moved(predictor.sampler, model, cell, own / own.sum(), rows)
            parts.append(scaled(after, (1 - share) / weights(after).sum()))
            for name in inputs.features:
                maps[name][regions.label(cell)] = _quantile_curves(before[name], after[name])
        if cell in regions.control:
            parts += [scaled(_reweighted(predictor.classifier, cell, rows), share)] if share else []
            fitted[regions.label(cell)] = scaled(concatenate(parts), own.sum())
    if share < 1:
        source, histories = (
            predictor.sampler.chain.applied,
            [f.history for f in predictor.sampler.chain.fits[-1].members],
        )
    else:
        source, histories = predictor.classifier.table, [np.array(predictor.classifier.fit.history)]
    steps = max(map(len, histories))
    losses = np.array([np.pad(each, (0, steps - len(each)), "edge") for each in histories]).T
    diagnostics = FlowDiagnostics(np.arange(float(steps)), losses, maps, share)
    source = take({name: source[name] for name in (*inputs.columns, WEIGHT)}, slice(2 * rows))
    return replace(estimate, fitted=fitted, source=source, diagnostics=diagnostics)


def _moved(sampler: Sampler, model: Model, cell: int, shares: Floats, rows: int) -> tuple[Columns, Columns]:
    """Some source events, and the flows' images of them in one of the user's cells."""
    if not sampler.chain.corrects:
        return sampler.sample(shares, rows)
    before = take(in_cells(sampler.chain.applied, model.regions, [cell]), slice(rows))
    return before, scaled({name: before[name] for name in model.regions.edges} | model.apply(before), weights(before))


def _reweighted(classifier: CellClassifier, cell: int, rows: int) -> Columns:
    """A sample of all fitted events, weighted by their chance to be in one control region, at a total weight of 1."""
    ratio, grid, source = classifier.fit.ratio, classifier.grid, take(classifier.table, slice(rows))
    chances = softmax(ratio.logits(classifier.fit.functions[:, :rows])[ratio.control])[0]
    inside = np.flatnonzero(grid.parents[ratio.control] == cell)
    parts = chances[inside] / ratio.kept[ratio.control[inside], None]
    generator = np.random.default_rng(cell)
    cells = drawn_cells(ratio.control[inside], parts, generator.random(length(source)))
    controls = ControlValues(grid.fine, source)(source, cells, generator.random(length(source)))
    weight = weights(source) * parts.sum(axis=0)
    return {name: source[name] for name in classifier.features} | controls | {WEIGHT: weight / weight.sum()}


def _quantile_curves(before: Floats, after: Floats) -> Floats:
    """In 30 quantile bins of `before`: its median, and the 16%, 50% and 84% quantiles of `after`."""
    count = min(30, len(before))
    groups = np.argsort(before[: len(before) // count * count]).reshape(count, -1)
    return np.vstack([np.median(before[groups], axis=1), np.quantile(after[groups], [0.16, 0.5, 0.84], axis=1)])
