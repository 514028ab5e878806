"""Basis functions for the non-closure of pseudo-data in a signal region, and the test for a spurious signal.

The relative difference r between pseudo-data and their prediction is fitted as Σₖ cₖ cos(k π q), where q is a
bin's place in the predicted distribution, from 0 to 1. A signal's template is then added to that fit.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import chdtrc, chdtri

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.nuisance import Nuisance, Rate
from coffea_abcdnn.core.prediction import Yield

__all__ = ["BasisFit", "SpuriousSignal", "fit_basis"]

_MOST_TERMS = 5
_LEVEL = 0.01  # at which a further term is taken: several are tried
_SIGNAL_LEVEL = 0.05


@dataclass(frozen=True)
class SpuriousSignal:
    """The signal strength `mu` ± `error` that the non-closure of pseudo-data fakes, and the data's `counting` error."""

    mu: float
    error: float
    counting: float

    @property
    def significant(self) -> bool:
        """Whether it exceeds twice its own error, and half of the data's."""
        return abs(self.mu) > max(2 * self.error, self.counting / 2)


@dataclass(frozen=True)
class BasisFit:
    """The non-closure of pseudo-data in one signal region, in the bins of the fitted observable.

    Args:
        residual: The mean of pseudo-data / prediction − 1.
        errors: Its errors. They are infinite in a bin that is not compared.
        basis: The functions that are fitted to it, as (terms, bins).
        coefficients: Their factors.
        coefficient_errors: The errors of those.
        spurious: By signal, what is found when its template joins the fit.
        sets: The number of pseudo-data sets, where it is known.
        tests_yield: False if the pseudo-data were scaled to their prediction, so that only shapes are compared.
        p_value: That of the fit's χ², where it is known.
    """

    residual: Floats
    errors: Floats
    basis: Floats
    coefficients: Floats
    coefficient_errors: Floats
    spurious: Mapping[str, SpuriousSignal]
    sets: int | None = None
    tests_yield: bool = True
    p_value: float | None = None

    def variations(self, name: Nuisance) -> dict[Nuisance, Floats]:
        """Make a nuisance parameter of each term.

        Args:
            name: That of the constant term. The others are numbered from 1.

        Returns:
            Each one's relative change of the bins at +1σ: the term's function times √(c² + σ²), with the sign of c.
        """
        sizes = np.copysign(np.hypot(self.coefficients, self.coefficient_errors), self.coefficients)
        terms = range(not self.tests_yield, len(sizes))
        return {name.component(k) if k else name: sizes[k] * self.basis[k] for k in terms}

    def widened(self, total: Yield, name: Nuisance, contents: Floats) -> Yield:
        """Add the `variations` to a yield's uncertainty.

        Args:
            total: The yield.
            name: As for `variations`.
            contents: Its share in each bin, of any sum.

        Returns:
            The same yield, with a rate for each term if the yield was tested.
        """
        variations = self.variations(name) if self.tests_yield else {}
        rates = {key: Rate.symmetric(float(each @ contents / contents.sum())) for key, each in variations.items()}
        return Yield(total.value, {**total.rates, **rates})

    def warnings(self) -> list[str]:
        """A sentence for each signal that the pseudo-data fake."""
        return [
            f"Pseudo-data fake the signal {name} at μ = {each.mu:.2g} ± {each.error:.2g}, against a counting error of "
            f"{each.counting:.2g}. The prediction is biased there, or the pseudo-data hold that signal."
            for name, each in self.spurious.items()
            if each.significant
        ]

    def summary(self) -> dict[str, Any]:
        """Its part of summary.json."""
        return {
            "sets": self.sets,
            "tests_yield": self.tests_yield,
            "coefficients": self.coefficients.tolist(),
            "errors": self.coefficient_errors.tolist(),
            "p_value": self.p_value,
            "spurious_signal": {name: vars(each) for name, each in self.spurious.items()},
        }


def fit_basis(
    residual: Floats, covariance: Floats, background: Floats, signals: Mapping[str, Floats], sets: int
) -> BasisFit:
    """Fit the non-closure of pseudo-data in one signal region, by generalised least squares.

    Terms are added while they lower χ² significantly. Mixed events keep a part of any real signal. So the coefficients
    come from the fit with the best signal, if one is significant, lest it widen its own band.

    Args:
        residual: Pseudo-data / prediction − 1 in each bin.
        covariance: Its covariance. A bin with a variance of zero is left out.
        background: The prediction of the real data, in events.
        signals: Each signal's template at μ = 1, net of what the prediction absorbs.
        sets: The number of pseudo-data sets.

    Returns:
        The fit, and each signal's spurious strength.
    """
    background = background.clip(min=0)
    used = (np.diag(covariance) > 0) & (background > 0)
    whiten = np.linalg.inv(np.linalg.cholesky(covariance[np.ix_(used, used)])) @ np.eye(len(used))[used]
    places = (np.cumsum(background) - background / 2) / background.sum()
    basis = np.cos(np.pi * np.arange(int(np.clip(used.sum() - 2, 1, _MOST_TERMS)))[:, None] * places)
    shapes = {name: np.divide(each, background, out=np.zeros(len(used)), where=used) for name, each in signals.items()}
    plain = _Fit.best(residual, whiten, basis, None)
    # In one bin, a signal cannot be told from the constant term.
    testable = {name: shape for name, shape in shapes.items() if shape.any() and used.sum() > 1}
    fits = {name: _Fit.best(residual, whiten, basis, shape) for name, shape in testable.items()}
    spurious = {}
    for name, fit in fits.items():
        counting = 1 / np.sqrt(shapes[name] ** 2 @ background)
        spurious[name] = SpuriousSignal(float(fit.values[-1]), float(fit.errors[-1]), float(counting))
    chosen = min(fits.values(), key=lambda fit: fit.score, default=plain)
    chosen = chosen if chosen.score < plain.score - chdtri(1, _SIGNAL_LEVEL) else plain
    terms, freedom = slice(chosen.terms), used.sum() - len(chosen.values)
    return BasisFit(
        np.where(used, residual, 0.0),
        np.where(used, np.sqrt(np.diag(covariance)), np.inf),
        basis[terms],
        chosen.values[terms],
        chosen.errors[terms],
        spurious,
        sets,
        p_value=float(chdtrc(freedom, chosen.chi2)) if freedom > 0 else None,
    )


@dataclass(frozen=True)
class _Fit:
    """A least-squares fit of some `terms` and perhaps a signal."""

    terms: int
    values: Floats
    errors: Floats
    chi2: float

    @property
    def score(self) -> float:
        """χ² plus a price for each term."""
        return float(self.chi2 + self.terms * chdtri(1, _LEVEL))

    @classmethod
    def best(cls, residual: Floats, whiten: Floats, basis: Floats, signal: Floats | None) -> "_Fit":
        fits, pulls = [], whiten @ residual
        for terms in range(1, len(basis) + 1):
            design = whiten @ np.vstack([basis[:terms], *([] if signal is None else [signal])]).T
            inverse = np.linalg.pinv(design)
            values = inverse @ pulls
            chi2 = float(np.sum((pulls - design @ values) ** 2))
            fits.append(cls(terms, values, np.linalg.norm(inverse, axis=1), chi2))
        return min(fits, key=lambda fit: fit.score)
