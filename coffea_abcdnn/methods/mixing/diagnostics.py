"""What a mixing run leaves for the report. None of it is signal-region data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.core.template import Binning

__all__ = ["Bias", "MixingDiagnostics", "Pulls", "Scan", "Survival"]


@dataclass(frozen=True)
class Bias:
    """`remixed` is the mean histogram of the replicas' mixes, as (inside or outside the signal region, bins).

    `quantiles` are the 16%, 50% and 84% points of a mix less its replica, with their bootstrap `errors`.
    """

    remixed: Floats
    quantiles: Floats
    errors: Floats

    def relative(self, values: Floats) -> Floats:
        return np.divide(values, self.remixed, out=np.zeros_like(values), where=self.remixed > 0)


@dataclass(frozen=True)
class Scan:
    """χ² of a feature between mixed events and their mix, for each (k1, k2) in `pairs`."""

    feature: str
    pairs: Array
    chi2: Floats
    degrees: Array


@dataclass(frozen=True)
class Pulls:
    """(data − prediction) / error outside the signal region, in the `bins` that have events enough.

    `before` and `after` the bias correction, and then `inflated` with the prediction's error times `alpha`.
    """

    bins: Array
    before: Floats
    after: Floats
    inflated: Floats
    alpha: float


@dataclass(frozen=True)
class Survival:
    """By feature, in the signal region: a signal, and the rise of the prediction that it causes."""

    injected: Mapping[str, Floats]
    survived: Mapping[str, Floats]

    @property
    def share(self) -> float:
        injected, survived = (next(iter(each.values())).sum() for each in (self.injected, self.survived))
        return float(survived / injected) if injected else 0.0


@dataclass(frozen=True)
class MixingDiagnostics:
    """The first of the `binnings` is the fit's. `roc_area` is the classifier's, on events that it never saw."""

    binnings: Mapping[str, Binning]
    replicas: int
    bias: Mapping[str, Bias]
    scan: Scan | None
    pulls: Pulls
    survival: Mapping[str, Survival]
    roc_area: float | None
    rejected: float

    def remarks(self) -> list[str]:
        """What a reader of the yields must know."""
        remarks = [
            f"{each.share:.0%} of the signal {name} in the signal region survives mixing and would raise the "
            "prediction. Its yield and its template in the fit are net of that, bin by bin."
            for name, each in self.survival.items()
        ] or ["Part of a signal can survive mixing. Add a sample with `role: signal` to measure how much."]
        if self.pulls.alpha > 1:
            remarks.append(f"The statistical errors of the bins are multiplied by α = {self.pulls.alpha:.2f}.")
        if self.rejected:
            remarks.append(f"The processor rejects {self.rejected:.2%} of the mixed events.")
        return remarks

    def summary(self) -> dict[str, Any]:
        pulls, fitted = self.pulls, next(iter(self.binnings))
        summary: dict[str, Any] = {
            "replicas": self.replicas,
            "alpha": pulls.alpha,
            "pull_rms": {
                name: float(np.sqrt(np.mean(each**2))) if len(each) else None
                for name, each in {"before": pulls.before, "after": pulls.after, "with_alpha": pulls.inflated}.items()
            },
            "signal_survival": {
                name: {
                    "total": each.share,
                    "signal": each.injected[fitted].tolist(),
                    "survived": each.survived[fitted].tolist(),
                }
                for name, each in self.survival.items()
            },
            "mixed_events_rejected": self.rejected,
            "classifier_roc_area": self.roc_area,
        }
        if bias := self.bias.get(fitted):
            summary["relative_bias"] = bias.relative(bias.quantiles[1])[0].tolist()
        if scan := self.scan:
            ratios = (scan.chi2 / scan.degrees).tolist()
            summary["chi2_per_degree"] = {f"{k1},{k2}": each for (k1, k2), each in zip(scan.pairs, ratios, strict=True)}
        return summary
