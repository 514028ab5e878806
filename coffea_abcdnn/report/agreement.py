"""The total background of a signal region, and how well unblinded data agree with it before any fit."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, chdtrc, pdtr

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.nuisance import OWN_DATA
from coffea_abcdnn.core.sums import added
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.validation import Assessment

__all__ = ["Agreement", "agreement", "count_p_value", "spectrum_p_value"]

_LEAST_EVENTS = 10  # expected in a merged bin, for its count to be nearly Gaussian


@dataclass(frozen=True)
class Agreement:
    """A signal region's total background, against its data.

    Attributes:
        value: The prediction and the fixed backgrounds together.
        error: Their error. A nuisance parameter that they share moves them together.
        yield_p_value: That of the data's count. None while blind.
        spectrum_p_value: That of the fit observable's bins. None while blind, or with too few events for two bins.
    """

    value: float
    error: float
    yield_p_value: float | None = None
    spectrum_p_value: float | None = None


def agreement(result: Assessment, region: str) -> Agreement:
    """Add up a signal region's backgrounds, and test its data against them.

    Args:
        result: A run's result.
        region: The signal region's name.

    Returns:
        The total background and, once unblinded, the p-values.
    """
    samples, binning = result.signal_regions[region], result.binnings[result.observable]
    predicted, fixed = result.predictions[region].total, samples.background_templates(binning).values()
    # As in the yields' table, the prediction's own statistics are among its rates.
    parts = [
        (predicted.value, 0.0, predicted.rates),
        *((each.total, each.variances.sum(), each.rates) for each in fixed),
    ]
    ends = binning.edges[[0, -1]]
    total = added(*(Template(ends, np.array([value]), np.array([noise]), rates=rates) for value, noise, rates in parts))
    value, error = total.total, float(total.errors()[0])
    if samples.observed is None:
        return Agreement(value, error)
    # Noise that the prediction takes over from these very data moves both together, so it widens no test.
    tested = float(total.without(OWN_DATA.source).errors()[0])
    spectrum = added(result.templates[region][result.observable].without(OWN_DATA.source), *fixed)
    counts = binning.fill(samples.observed).values
    return Agreement(value, error, count_p_value(counts.sum(), value, tested), spectrum_p_value(counts, spectrum))


def count_p_value(count: float, mean: float, error: float) -> float:
    """2 min(P(N ≤ n), P(N ≥ n)), for a Poisson count whose mean has a gamma distribution: a negative binomial.

    Args:
        count: The observed n.
        mean: The expected count b.
        error: Its error σ.

    Returns:
        The two-sided p-value, at most 1.
    """
    count, mean = round(count), max(mean, 1e-9)

    def at_most(events: int) -> float:
        if events < 0:
            return 0.0
        if error < 1e-4 * math.sqrt(mean):
            return float(pdtr(events, mean))
        return float(betainc(mean**2 / error**2, events + 1, mean / (mean + error**2)))

    return min(1.0, 2 * at_most(count), 2 * (1 - at_most(count - 1)))


def spectrum_p_value(counts: Floats, background: Template) -> float | None:
    """That of χ² = (n − b)ᵀ (V + diag b)⁻¹ (n − b), with neighbouring bins merged until each expects ten events.

    Args:
        counts: The observed n.
        background: The expected b, with its covariance V.

    Returns:
        The p-value, or None if that leaves fewer than two bins.
    """
    starts, held = [0], 0.0
    for following, expected in enumerate(background.values, 1):
        held += expected
        if held >= _LEAST_EVENTS and background.values[following:].sum() >= _LEAST_EVENTS:
            starts, held = [*starts, following], 0.0
    if len(starts) < 2:
        return None
    merge = np.add.reduceat(np.eye(len(counts)), starts)
    residual = merge @ (counts - background.values)
    covariance = merge @ (background.covariance() + np.diag(background.values)) @ merge.T
    return float(chdtrc(len(starts), residual @ np.linalg.solve(covariance, residual)))
