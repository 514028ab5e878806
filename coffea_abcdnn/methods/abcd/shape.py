"""The extended ABCD formula in each bin of any observable, its uncertainty, and its response to added events."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, weights
from coffea_abcdnn.core.covariance import at_fixed_total
from coffea_abcdnn.core.nuisance import Shift
from coffea_abcdnn.core.prediction import Response, Shape
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.methods.abcd.formula import product
from coffea_abcdnn.methods.abcd.target import Target

__all__ = ["AbcdResponse", "AbcdShape"]

_SMOOTHNESS = 0.15  # how far ln(content) is taken to lie from the smooth estimate, when an error is evaluated
_TILT_STEPS = 8
_STEP = 1e-3  # of a perturbation, for the derivative


@dataclass(frozen=True)
class AbcdShape(Shape):
    """Π_c N_c^{p_c} in each bin, summed over the cells of a signal region.

    A bin in which some control region has no positive count has no formula. It takes the shape of the regions in the
    numerator instead. A bin whose relative error s exceeds 1 is shrunk toward a smooth estimate m, to m (v/m)^(1/s²):
    a single event in the denominator could otherwise put most of the yield there.

    Attributes:
        target: The control regions' events. Their controls have values inside the signal region.
        regions: The grid.
        powers: p, with a row for each cell of the signal region.
        yields: Each of those cells' yield.
        raked: Control-region events, weighted to reproduce each feature's histogram.
        cells: The cell that each of the `target`'s events comes from. None in format 1, where they kept their controls.
    """

    target: Target
    regions: Regions
    powers: Floats
    yields: Floats
    raked: Columns
    cells: Array | None = None

    def events(self) -> Columns:
        """The raked events."""
        return self.raked

    def template(self, binning: Binning) -> Template:
        """The contents in events, their statistical covariance, and a shift for each background's normalisation."""
        weight = weights(self.target.events)
        varied = [self.target.varied(name) for name in self.target.uncertainties]
        counts, squares, *others = self.counts(binning, weight, weight**2, *varied)
        parts = list(zip(self.powers, self.contents(counts, counts, squares), strict=True))
        values = np.sum([contents for _, contents in parts], axis=0)
        variances = np.sum([_variances(counts, squares, *part) for part in parts], axis=0)
        shapes = {
            name: Shift.symmetric(self.contents(each, each, squares).sum(axis=0) - values)
            for name, each in zip(self.target.uncertainties, others, strict=True)
        }
        # The total's error belongs to the yield.
        covariance = at_fixed_total(np.diag(variances), values)
        return Template(binning.edges, values, np.zeros(binning.size), shapes, stat_covariance=covariance)

    def counts(self, binning: Binning, *each_weight: Floats) -> list[Floats]:
        """The target's (bins, cells) sums of each of these weights."""
        cells = self.regions.cells(self.target.events) if self.cells is None else self.cells
        index = binning.index(self.target.events)
        return [_filled(index, cells, weight, (binning.size, self.regions.size)) for weight in each_weight]

    def contents(self, counts: Floats, nominal: Floats, squares: Floats) -> Floats:
        """(signal cells, bins), at their yields, from (bins, cells) `counts`.

        The `nominal` counts and their `squares` Σw² say which bins are empty or sparse.
        """
        rows = []
        for powers, total in zip(self.powers, self.yields, strict=True):
            values, _ = product(np.where(nominal > 0, counts, 0), counts, powers)
            [inclusive], _ = product(counts.sum(axis=0)[None], counts.sum(axis=0)[None], powers)
            donors = counts[:, powers > 0].sum(axis=1)
            if self.cells is not None:  # A stored result of format 1 keeps its contents.
                formula, variance = product(nominal, squares, powers)
                smooth, _ = _smooth_estimate(counts, squares, powers)
                values = smooth * (values / smooth) ** np.minimum(1, formula**2 / variance)
            values = np.where(np.isnan(values), donors.clip(min=0) * inclusive / donors.sum(), values)
            rows.append(values * total / values.sum())
        return np.array(rows)


@dataclass(frozen=True)
class AbcdResponse(Response):
    """The formula's derivative with respect to events that are added to the control regions.

    Attributes:
        shape: The nominal prediction.
        added: The events, with controls inside the signal region, or None.
        cells: The cell that each is added to.
        yield_changes: The change of each signal cell's yield.
    """

    shape: AbcdShape
    added: Columns | None
    cells: Array
    yield_changes: Floats

    @property
    def total(self) -> float:
        """The change of the yield, in events."""
        return float(self.yield_changes.sum())

    def change(self, binning: Binning) -> Template:
        """The change of each bin, and the variance that the added events' own Σw² gives it."""
        shape = self.shape
        own = weights(shape.target.events)
        counts, own_squares = shape.counts(binning, own, own**2)
        nominal = shape.contents(counts, counts, own_squares)
        values, variances = (self.yield_changes / shape.yields) @ nominal, np.zeros(binning.size)
        if self.added is not None:
            index, weight = binning.index(self.added), weights(self.added)
            added, squares = (_filled(index, self.cells, each, counts.shape) for each in (weight, weight**2))
            relative = np.divide(1, counts, out=np.zeros_like(counts), where=counts > 0)
            step = _STEP / max(1.0, float(abs(added * relative).max()))
            values = values + (shape.contents(counts + step * added, counts, own_squares) - nominal).sum(axis=0) / step
            variances = (np.square(nominal.T @ shape.powers * relative) * squares).sum(axis=1)
        return Template(binning.edges, values, variances)


def _filled(index: Array, cells: Array, weight: Floats, shape: tuple[int, ...]) -> Floats:
    return np.bincount(index * shape[1] + cells, weight, shape[0] * shape[1]).reshape(shape).astype(np.float64)


def _variances(counts: Floats, squares: Floats, powers: Floats, contents: Floats) -> Floats:
    """The variances of one cell's `contents`.

    The relative variance is Σ p² Σw²/N². Times the content itself, it would give a bin that fell low a small error
    too, and the data would then look like an excess. So a low bin takes m instead: the content shrunk toward a smooth
    estimate, the more so the fewer events it has. A bin with no formula has (content − m)² + m² + (one event)².
    That event is from the smallest region in the numerator: the large ones lie further away, and miss the tail.
    """
    formula, variance = product(counts, squares, powers)
    smooth, expected_variance = _smooth_estimate(counts, squares, powers)
    smooth *= contents.sum() / smooth.sum()
    valid = ~np.isnan(formula)
    trust = valid * _SMOOTHNESS**2 / (_SMOOTHNESS**2 + expected_variance)
    shrunk = smooth * np.where(valid, contents / smooth, 1) ** trust
    one_event = contents.sum() * np.max(squares[:, powers > 0].sum(axis=0) / counts[:, powers > 0].sum(axis=0) ** 2)
    unknown = (contents - shrunk) ** 2 + shrunk**2 + one_event**2
    known = np.maximum(contents, shrunk) ** 2 * variance / formula**2
    return np.asarray(np.where(valid, known, unknown), np.float64)


def _smooth_estimate(counts: Floats, squares: Floats, powers: Floats) -> tuple[Floats, Floats]:
    """The formula on smoothed (bins, cells) counts, and the relative variance that such counts would give it."""
    used = powers != 0
    units = squares[:, used].sum(axis=0) / counts[:, used].sum(axis=0)
    expected = _smoothed(counts[:, used].clip(min=0) / units)
    return np.exp(np.log(expected * units) @ powers[used]), (1 / expected) @ powers[used] ** 2


def _smoothed(counts: Floats) -> Floats:
    """(bins, cells) counts as the pooled histogram times exp(t_c u), with each bin's normal score u.

    Each cell's slope t_c is a Poisson fit under a unit Gaussian prior. No pooled bin is left at zero.
    """
    pooled = counts.sum(axis=1)
    pooled = pooled + min(0.5, 2 / max(1, int((pooled == 0).sum())))
    scores = np.array([NormalDist().inv_cdf(each) for each in (np.cumsum(pooled) - pooled / 2) / pooled.sum()])
    slopes, totals = np.zeros(counts.shape[1]), counts.sum(axis=0)
    for _ in range(_TILT_STEPS):
        shares = pooled[:, None] * np.exp(np.outer(scores, slopes))
        shares /= shares.sum(axis=0)
        means = scores @ shares
        curvatures = totals * (scores**2 @ shares - means**2) + 1
        slopes += ((scores @ counts - totals * means - slopes) / curvatures).clip(-1, 1)
    return np.asarray(shares * totals, np.float64)
