"""What the features say about the correlation of the controls, which counts alone cannot see.

If two controls both depend on the features, they are correlated although they may be independent at each point x.
The yield is then the ABCD formula at each x, summed:  Σᵢ wᵢ Π_c P_c(xᵢ)^{p_c},  over the control events i, with the
formula's powers p_c and each region's share P_c of the events at x. If it is the features that depend on independent
controls, the plain formula on the counts is right instead. Three regions cannot tell which is the case.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.core.nuisance import YIELD_EXTRAPOLATION, Rate
from coffea_abcdnn.core.prediction import Yield
from coffea_abcdnn.flow.density_ratio import softmax
from coffea_abcdnn.flow.reweighter import overlap, truncated
from coffea_abcdnn.methods.abcd.classifier import CellClassifier, RatioChange
from coffea_abcdnn.methods.abcd.normalisation import Normalisation
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.stencil import Stencil

__all__ = ["has_plain_formula", "with_correlation"]

# Of √(σ₁σ₂): what unseen variables are taken to add. Controls that both change the features share other causes too.
_UNSEEN = 0.4
_FAINT = 0.01  # below this σ₁σ₂ the root gives way to a line, or it would magnify the classifier's noise
_LARGEST_SPREAD = 0.7  # of σ: beyond it the regions hardly overlap, and σ says nothing more
_STEP = 0.01  # of a perturbation, for the derivative


def has_plain_formula(grid: RefinedGrid) -> bool:
    """Whether some signal cell has only BC/A, which allows for no correlation at all."""
    cells = (cell for cells in grid.coarse.signal.values() for cell in cells)
    return any(Stencil.of(grid.coarse, cell).is_plain for cell in cells)


def with_correlation(normalisation: Normalisation, classifier: CellClassifier, *, moves: bool) -> Normalisation:
    """Allow for the gap g = ln(the formula at each x / the formula on the counts), as far as the regions overlap.

    `yield_extrapolation` grows by the distance g/2 to either answer. Where the formula is plain BC/A, it also grows by
    0.4 √(σ₁σ₂), where σ is the spread of ln(B/A) or ln(C/A) over the events. A `resolved` yield stays as it is:
    its counts have shown the correlation.

    Args:
        normalisation: One signal region's yield from the counts.
        classifier: The control cells' density ratios.
        moves: Whether a plain formula's yield moves halfway to the other answer. If not, the distance is g.

    Returns:
        The yield, with its uncertainty and its responses.
    """
    if normalisation.resolved:
        return normalisation
    grid, total = classifier.grid, normalisation.total
    shares = np.bincount(grid.parents[normalisation.cells], normalisation.shares)
    shift, error, slopes = 0.0, 0.0, dict.fromkeys(normalisation.responses, 0.0)
    for cell in np.flatnonzero(shares).tolist():
        stencil = Stencil.of(grid.coarse, cell)
        if len(stencil.axes) == 1:
            continue
        formula = _PointwiseFormula(classifier, stencil.powers(grid.centres))
        gap, spreads = formula.overlap * formula.gap, formula.spread_product() if stencil.is_plain else 0
        unseen = _UNSEEN * spreads / np.sqrt(spreads + _FAINT)
        error += shares[cell] * np.hypot(gap if stencil.is_plain and not moves else gap / 2, unseen)
        if stencil.is_plain and moves:
            shift += shares[cell] * gap / 2
            for key in slopes:
                slopes[key] += shares[cell] * formula.overlap * formula.slope(classifier.change(key)) / 2
    factor, known = float(np.exp(shift)), total.rates.get(YIELD_EXTRAPOLATION, Rate(1, 1)).relative
    widened = {YIELD_EXTRAPOLATION: Rate.symmetric(float(np.copysign(np.hypot(known, np.expm1(error)), known)))}
    responses: Mapping[str, Floats] = {
        key: factor * (change + slopes[key] * total.value * normalisation.shares)
        for key, change in normalisation.responses.items()
    }
    rates = {**total.rates, **widened} if error > 1e-9 else total.rates
    return replace(normalisation, total=Yield(total.value * factor, rates), responses=responses)


class _PointwiseFormula:
    """The formula with the `powers` of the user's cells, at each fitted event."""

    def __init__(self, classifier: CellClassifier, powers: Floats) -> None:
        self._fit, ratio = classifier.fit, classifier.fit.ratio
        self._powers = powers[powers != 0]
        parents = classifier.grid.parents[ratio.control]
        self._sums = (np.flatnonzero(powers)[:, None] == parents) / ratio.kept[ratio.control]
        self._densities = self._at(ratio.parameters, self._fit.functions)
        self._factors = truncated(self._powers @ np.log(self._densities))
        self._cap = float(np.max(self._powers @ np.log(self._densities) - np.log(self._factors.clip(min=1e-300))))
        self.overlap, self.gap = overlap(self._factors), self._gap(self._densities, self._fit.events.weights)

    def spread_product(self) -> float:
        """σ₁σ₂ of a plain formula, whose one negative power is that of A."""
        logs, weight = np.log(self._densities), abs(self._fit.events.weights) * self._factors
        ratios = logs[self._powers > 0] - logs[self._powers < 0]
        return float(np.sqrt(np.diag(np.cov(ratios, aweights=weight, ddof=0))).clip(max=_LARGEST_SPREAD).prod())

    def slope(self, change: RatioChange | None) -> float:
        """dg under one perturbation."""
        if change is None:
            return 0.0
        ratio, added = self._fit.ratio, change.events
        parameters = ratio.parameters + np.float32(_STEP) * change.parameters
        densities = [self._at(parameters, each) for each in (self._fit.functions, ratio.basis(added.points))]
        weight = np.r_[self._fit.events.weights, _STEP * added.weights * ratio.kept[added.cells]]
        return (self._gap(np.hstack(densities), weight) - self.gap) / _STEP

    def _at(self, parameters: Array, functions: Array) -> Floats:
        """P_c as (the formula's regions, events), for the whole sample relative to the fitted one."""
        chances = softmax(parameters[self._fit.ratio.control] @ functions)[0]
        return np.asarray(self._sums @ chances, np.float64).clip(min=1e-30)

    def _gap(self, densities: Floats, weight: Array) -> float:
        """g. Sums that negative weights have emptied give none."""
        terms = np.exp((self._powers @ np.log(densities) - self._cap).clip(max=0)) @ weight
        counts = densities @ weight
        return float(np.log(terms) + self._cap - self._powers @ np.log(counts)) if min(terms, *counts) > 0 else 0.0
