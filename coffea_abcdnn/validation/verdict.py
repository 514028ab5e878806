"""All closure tests of an estimate, and the one verdict that they give."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.binning import merged_binning
from coffea_abcdnn.core.template import Binning, Observable
from coffea_abcdnn.validation.comparison import LEAST_EVENTS, HeldOut
from coffea_abcdnn.validation.joint import Standardiser, classifier_test, correlation_test

__all__ = ["LEVEL", "VERDICTS", "Check", "Validation", "p_text", "validate"]

VERDICTS = {True: "passed", False: "failed", None: "not validated"}
LEVEL = 0.05
"""How often, at most, the verdict fails a prediction that is right."""
_IN_FIT_BINS = ("bins", "tail")


@dataclass(frozen=True)
class Check:
    """One test in one held-out region. `size` says how large the difference is, and depends on `kind`.

    yield: data over prediction, less one. shape: the RMS of that over quantile bins, noise included.
    correlation: the data's coefficient less the prediction's. classifier: its ROC area on its training sample.
    bins: as shape, in a fit's bins. tail: as yield, above the edge of those bins where it is most significant.
    """

    region: str
    kind: str
    features: tuple[str, ...]
    size: float
    p_value: float

    @property
    def subject(self) -> str:
        return f"{self.kind} of {' and '.join(self.features)}" if self.features else self.kind

    @property
    def difference(self) -> str:
        formats = {"yield": "{:+.1%}", "shape": "{:.1%} RMS", "correlation": "Δρ {:+.3f}", "classifier": "AUC {:.3f}"}
        formats |= {"bins": formats["shape"], "tail": formats["yield"]}
        return formats[self.kind].format(self.size)


@dataclass(frozen=True)
class Validation:
    """The closure tests. They fail together if their overall p-value is below `level`."""

    checks: tuple[Check, ...]
    level: float = LEVEL

    def adjusted(self, check: Check) -> float:
        """The chance that any of the tests would give so small a p-value: 1 − (1 − p)ⁿ (Šidák).

        Tests in a fit's own bins, if there are any, share half of the level, and the others the other half.
        """
        alike = sum((each.kind in _IN_FIT_BINS) == (check.kind in _IN_FIT_BINS) for each in self.checks)
        trials = alike if alike == len(self.checks) else 2 * alike
        return -math.expm1(trials * math.log1p(-check.p_value)) if check.p_value < 1 else 1.0

    def fails(self, check: Check) -> bool:
        return self.adjusted(check) < self.level

    @property
    def p_value(self) -> float | None:
        return min(map(self.adjusted, self.checks), default=None)

    @property
    def passed(self) -> bool | None:
        """None where there was no region to hold out."""
        return not any(map(self.fails, self.checks)) if self.checks else None

    @property
    def verdict(self) -> str:
        return VERDICTS[self.passed]

    @property
    def explanation(self) -> str:
        if not self.checks:
            return (
                "No region could be held out, so nothing tests the method's assumption, and no measured "
                "non-closure is in the uncertainty. Add a control or validation region."
            )
        tests = f"{len(self.checks)} tests" if len(self.checks) > 1 else "1 test"
        overall = f"overall p-value {p_text(self.p_value or 0)}"
        tested = any(check.kind == "yield" for check in self.checks)
        caveat = "" if tested else " Only shapes could be tested, not the yield."
        if self.passed:
            return f"The held-out data agree with their prediction ({tests}, {overall}).{caveat}"
        failed = sorted(filter(self.fails, self.checks), key=lambda check: check.p_value)
        subjects = list(dict.fromkeys(check.subject for check in failed))
        more = f" and {len(subjects) - 3} more" if len(subjects) > 3 else ""
        return (
            f"The held-out data differ from their prediction in: {', '.join(subjects[:3])}{more} ({tests}, {overall}). "
            f"An observable's uncertainty is widened only if its own histogram shows the difference.{caveat}"
        )


def p_text(p_value: float) -> str:
    return "< 1e-9" if p_value < 1e-9 else "> 0.99" if p_value > 0.99 else f"{p_value:.2g}"


def validate(
    held_out: Sequence[HeldOut], features: Sequence[str], derived: Mapping[str, Observable] | None = None
) -> Validation:
    """Test each held-out region's yield, the `features` alone and together, and each `derived` observable."""
    return Validation(tuple(check for held in held_out for check in _checks(held, features, derived or {})))


def _binned_checks(held: HeldOut, binning: Binning) -> Iterator[Check]:
    """χ² over a fit's own bins, and the largest pull of the events above any of their edges.

    Quantile bins would miss a fault in one bin, or in the few events at a high score.
    """
    comparison = held.compare(merged_binning(binning, held.sample, LEAST_EVENTS / held.size))
    pooled, region, names = comparison.pooled, held.closure.region, (binning.name,)
    if len(pooled) > 2:
        size = math.sqrt(np.sum(comparison.residual**2 / pooled) / pooled.sum())
        yield Check(region, "bins", names, size, comparison.test(np.diag(pooled**-0.5)).p_value)
        tails = np.triu(np.ones((len(pooled),) * 2))[1:]
        worst, p_value = comparison.largest_pull(tails)
        yield Check(region, "tail", names, float(tails[worst] @ comparison.residual / (tails[worst] @ pooled)), p_value)


def _checks(held: HeldOut, features: Sequence[str], derived: Mapping[str, Observable]) -> Iterator[Check]:
    region = held.closure.region
    if held.has_yield:
        yield Check(region, "yield", (), held.excess, held.test_yield().p_value)
    if not held.has_shape:
        return
    for name, observable in ({name: name for name in (*features, *held.closure.also_tested)} | dict(derived)).items():
        comparison = held.compare_quantiles(observable)
        size = math.sqrt(np.sum(comparison.residual**2 / comparison.pooled) / comparison.pooled.sum())
        yield Check(region, "shape", (name,), size, comparison.test().p_value)
    if held.closure.binning:
        yield from _binned_checks(held, held.closure.binning)
    if not features:
        return
    standard = Standardiser(held.sample, features)
    change = standard.correlations(held.closure.observed) - standard.correlations(held.sample)
    for (i, first), (j, second) in itertools.combinations(enumerate(features), 2):
        p_value = correlation_test(held, standard, first, second).p_value
        yield Check(region, "correlation", (first, second), float(change[i, j]), p_value)
    test, area = classifier_test(held, standard)
    yield Check(region, "classifier", (), area, test.p_value)
