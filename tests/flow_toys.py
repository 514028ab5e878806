"""Toys for the grid methods, each with a signal region whose truth is known."""

import numpy as np

from coffea_abcdnn.core.columns import concatenate, length, take, weighted_quantiles, weights
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.template import Binning

GRID = Regions.grid({"nj": [4, 5, 6], "nb": [1, 2]})


def counts(generator, size):
    """Independent controls, falling as jet and tag counts do."""
    return {"nj": 3 + generator.geometric(0.45, size).clip(max=4), "nb": 1 + (generator.random(size) < 0.3)}


def jets(generator, size, tag_shift=0.3):
    """Two correlated log-normal features that harden with both controls."""
    table = counts(generator, size)
    a, b = generator.normal(size=(2, size))
    shift = 0.4 * (table["nj"] - 4) + tag_shift * (table["nb"] - 1)
    return table | {"x": 100 * np.exp(0.3 * (a + shift)), "y": 40 * np.exp(0.3 * (0.6 * a + 0.8 * b + 0.5 * shift))}


def cells_of(table, regions, cells):
    return take(table, np.isin(regions.cells(table), cells))


def truth_of(make, regions, region="signal", size=600_000):
    return cells_of(make(np.random.default_rng(999), size), regions, regions.signal[region])


def deciles(observable, truth):
    values = Binning(observable, [0, 1]).values(truth)
    inner = np.unique(weighted_quantiles(values, weights(truth), np.arange(1, 10) / 10))
    return Binning(observable, np.r_[-np.inf, inner[inner > values.min()], np.inf])


def shape_error(events, truth, observables):
    """The RMS relative error over the truth's deciles."""
    errors = []
    for observable in observables:
        binning = deciles(observable, truth)
        predicted, true = (binning.fill(table).values / weights(table).sum() for table in (events, truth))
        errors.extend(predicted / true - 1)
    return float(np.sqrt(np.mean(np.square(errors))))


def weighted(table, weight):
    return table | {"weight": np.broadcast_to(weight, length(table)).astype(float)}


def merged(*tables):
    return concatenate([weighted(table, weights(table)) for table in tables])
