"""What a mixing run leaves for the report. None of it is signal-region data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.basis_fit import BasisFit

__all__ = ["Bias", "MixingDiagnostics", "Plane", "Pulls", "Scan", "Survival"]

_NO_SENSITIVITY = 0.8  # the share of a signal that survives, above which too little is left to fit
_FROM_SIDEBANDS = -0.5  # a negative share, below which a fit mostly sees the weights move


@dataclass(frozen=True)
class Bias:
    """The prediction of a replica less that replica. Arrays end in (windows and then the sidebands, bins).

    Args:
        remixed: The mean prediction.
        quantiles: The 16%, 50% and 84% points of the difference.
        errors: Their bootstrap errors.
    """

    remixed: Floats
    quantiles: Floats
    errors: Floats

    def relative(self, values: Floats) -> Floats:
        """The `values` over the mean prediction."""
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

    `before` and `after` the correction, and then `inflated` with the prediction's error times `alpha`.
    """

    bins: Array
    before: Floats
    after: Floats
    inflated: Floats
    alpha: float


@dataclass(frozen=True)
class Survival:
    """How much of a signal comes through into the prediction.

    Args:
        injected: By feature, the signal s in the signal region.
        survived: The rise r of the prediction b that it causes.
        in_fit: Σ s r / b over Σ s² / b in the fitted feature: the share that survives where a fit looks.
    """

    injected: Mapping[str, Floats]
    survived: Mapping[str, Floats]
    in_fit: float | None = None

    @property
    def share(self) -> float:
        """The share of its yield that survives."""
        injected, survived = (next(iter(each.values())).sum() for each in (self.injected, self.survived))
        return float(survived / injected) if injected else 0.0


@dataclass(frozen=True)
class Plane:
    """The first two `columns` of the windows, with their `edges`.

    `predicted` has the windows too, and `observed` the sidebands alone. `windows` are (windows, 2, low and high).
    """

    columns: tuple[str, ...]
    edges: tuple[Floats, ...]
    predicted: Floats
    observed: Floats
    windows: Floats


@dataclass(frozen=True)
class MixingDiagnostics:
    """What a mixing run found beside its prediction.

    Args:
        binnings: Each feature's bins, the fitted one first.
        replicas: The number of pseudo-data sets.
        bias: By feature, the bias that they show.
        scan: χ² against the neighbours' ranks, if there are replicas.
        pulls: Those in the sidebands.
        survival: By signal.
        roc_area: The classifier's, on events that it never saw.
        rejected: The share of the mixed events that is not selected.
        model: How the prediction was made: its donors, its neighbours, and the inputs and the spread of its weights.
        basis_fits: By window, the fit to the pseudo-data's non-closure.
        plane: The windows' plane, if they have two columns or more.
        simulations: By name and feature, as (prediction, its error, simulation, its error) in the signal region.
        notes: Further remarks.
    """

    binnings: Mapping[str, Binning]
    replicas: int
    bias: Mapping[str, Bias]
    scan: Scan | None
    pulls: Pulls
    survival: Mapping[str, Survival]
    roc_area: float | None
    rejected: float
    model: Mapping[str, Any] = field(default_factory=dict)
    basis_fits: Mapping[str, BasisFit] = field(default_factory=dict)
    plane: Plane | None = None
    simulations: Mapping[str, Mapping[str, Floats]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def warnings(self) -> list[str]:
        """What a reader of the limits must know."""
        warnings = [
            f"There is no sensitivity to {name}: {max(each.share, each.in_fit):.0%} of it survives mixing, so its "
            "fitted strength and its limit mean nothing. Use recipients that are free of it."
            for name, each in self.survival.items()
            if each.in_fit is not None and each.in_fit > _NO_SENSITIVITY
        ]
        warnings += [
            f"The signal {name} in the sidebands would lower the prediction by {-each.in_fit:.0%} of its own size. "
            "Its limit rests on that, and not on the signal region: widen the windows, or set `reweight: false`."
            for name, each in self.survival.items()
            if each.in_fit is not None and each.in_fit < _FROM_SIDEBANDS
        ]
        return warnings + [each for fit in self.basis_fits.values() for each in fit.warnings()]

    def remarks(self) -> list[str]:
        """What a reader of the yields must know."""
        remarks = [
            (
                f"{each.share:.0%} of the signal {name} in the signal region survives mixing and would raise the "
                "prediction."
                if each.share >= 0
                else f"The signal {name} would lower the prediction by {-each.share:.0%} of its own yield."
            )
            + " Its template in the fit is net of that, bin by bin."
            for name, each in self.survival.items()
        ] or ["Part of a signal can survive mixing. Add a sample with `role: signal` to measure how much."]
        if self.pulls.alpha > 1:
            remarks.append(f"The statistical errors of the bins are multiplied by α = {self.pulls.alpha:.2f}.")
        if self.rejected:
            remarks.append(f"{self.rejected:.2%} of the mixed events are not selected.")
        return [*remarks, *self.notes]

    def summary(self) -> dict[str, Any]:
        """Its part of summary.json."""
        pulls, fitted = self.pulls, next(iter(self.binnings))
        summary: dict[str, Any] = {
            **self.model,
            "replicas": self.replicas,
            "alpha": pulls.alpha,
            "pull_rms": {
                name: float(np.sqrt(np.mean(each**2))) if len(each) else None
                for name, each in {"before": pulls.before, "after": pulls.after, "with_alpha": pulls.inflated}.items()
            },
            "signal_survival": {
                name: {
                    "total": each.share,
                    "in_fit": each.in_fit,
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
        if self.basis_fits:
            summary["pseudo_data"] = {window: fit.summary() for window, fit in self.basis_fits.items()}
        if scan := self.scan:
            ratios = (scan.chi2 / scan.degrees).tolist()
            summary["chi2_per_degree"] = {f"{k1},{k2}": each for (k1, k2), each in zip(scan.pairs, ratios, strict=True)}
        return summary
