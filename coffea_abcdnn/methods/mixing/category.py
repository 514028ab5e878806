"""One category's estimate, step by step: mix, inject, and draw replicas."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from coffea_abcdnn.core.columns import Columns, concatenate, without_varied_weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import YIELD_EXTRAPOLATION, Rate, normalisation
from coffea_abcdnn.core.prediction import Closure, Estimate, Prediction, Yield
from coffea_abcdnn.core.samples import Background, Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.core.variations import Variations
from coffea_abcdnn.methods.basis_fit import BasisFit
from coffea_abcdnn.methods.mixing import findings
from coffea_abcdnn.methods.mixing.analysis import SCORE, Analysis, Mapper, public, serially
from coffea_abcdnn.methods.mixing.application import apply
from coffea_abcdnn.methods.mixing.choice import scheme_of
from coffea_abcdnn.methods.mixing.correction import Correction
from coffea_abcdnn.methods.mixing.diagnostics import Bias, MixingDiagnostics, Pulls, Scan
from coffea_abcdnn.methods.mixing.replicas import Replicas, median_bias, study
from coffea_abcdnn.methods.mixing.responses import Contribution, Responses, signal_response, with_responses
from coffea_abcdnn.methods.mixing.samples import MixingSamples, Process, in_windows, tabulated
from coffea_abcdnn.methods.mixing.scheme import Scheme
from coffea_abcdnn.methods.mixing.secrecy import Secret
from coffea_abcdnn.methods.mixing.settings import MixingSettings
from coffea_abcdnn.methods.mixing.sideband_fit import SidebandFit, WeightInputs
from coffea_abcdnn.methods.mixing.sidebands import measure_pulls, yield_scatter
from coffea_abcdnn.methods.mixing.spurious import fit_replicas, refitted, with_basis_nuisances

__all__ = ["Category", "Plan"]

_SIGNAL_EVENTS = 20_000  # that are mixed, of each dataset
_BACKGROUND_EVENTS = (50_000, 200_000)

R = TypeVar("R")


class Checkpoint(Protocol):
    """Gives the plain data that `compute` returns, or returned for this `key` in an unfinished run."""

    def __call__(self, key: object, compute: Callable[[], R]) -> R: ...


@dataclass(frozen=True)
class Plan:
    """What a run wants, and where it works.

    Args:
        settings: The method's.
        features: The columns to predict, the fitted one first.
        choose_bins: From the predicted events and the signals to each feature's bins.
        seed: Of the classifier and the replicas.
        blind: Whether any data of the windows are hidden.
        map: Runs the tasks.
        checkpoint: Keeps the results of the steps.
        finish: Is told the name of each step that ends.
    """

    settings: MixingSettings
    features: tuple[str, ...]
    choose_bins: Callable[[Columns, list[Columns]], Mapping[str, Binning]]
    seed: int = 0
    blind: bool = True
    map: Mapper = serially
    checkpoint: Checkpoint = lambda key, compute: compute()
    finish: Callable[[str], None] = lambda step: None

    @property
    def weight_inputs(self) -> WeightInputs | None:
        """What is fitted and the score are no inputs by default, so that their closure remains a test."""
        settings = self.settings
        if isinstance(settings.reweight, list):
            return WeightInputs(tuple(settings.reweight))
        others = [name for name in (*settings.columns, *self.features[1:]) if name != SCORE]
        return WeightInputs(settings.windows.columns, tuple(others)) if settings.reweight else None


@dataclass(frozen=True)
class ReplicaStudy:
    """The replicas' `bias` by feature, their `scan`, and with weights, the `basis_fits` by window."""

    bias: Mapping[str, Bias] = field(default_factory=dict)
    scan: Scan | None = None
    basis_fits: Mapping[str, BasisFit] = field(default_factory=dict)


@dataclass(frozen=True)
class Category:
    """The estimate for the events that one `analysis` selects. Each step is computed once, when it is first needed.

    Args:
        key: What tells its checkpoints from others.
        samples: All the samples.
        scheme: What is mixed.
        analysis: What is done with each event.
        secret: That of the data.
        plan: What the run wants.
    """

    key: object
    samples: MixingSamples
    scheme: Scheme
    analysis: Analysis
    secret: Secret
    plan: Plan

    @cached_property
    def backgrounds(self) -> dict[str, list[Contribution]]:
        """What each known background adds to the data, and then to the mixed events."""
        most, found = int(np.clip(len(self.scheme.recipients) // 10, *_BACKGROUND_EVENTS)), {}
        for name, process in self.samples.backgrounds.items():
            found[name] = [self._recorded(process), *self._mixed(name, process, most, shifts=True)]
        return found

    @cached_property
    def fit(self) -> SidebandFit:
        """Mix, subtract the known backgrounds, and learn the weights in the sidebands."""
        plan, parts = self.plan, [part for each in self.backgrounds.values() for part in each]
        mix = partial(apply, self.samples.data, self.scheme, self.analysis, self.secret, blind=plan.blind, map=plan.map)
        recorded, mixed = ([each.table for each in parts if each.recorded == kind] for kind in (True, False))
        application = plan.checkpoint((self.key, "mix"), mix).less(recorded, mixed)
        return SidebandFit.of(application, self.scheme, self.analysis.windows, plan.weight_inputs)

    @cached_property
    def validations(self) -> dict[str, SidebandFit]:
        """The same for each validation sample, which is mixed with itself."""
        plan, fits = self.plan, {}
        for name, sample in self.samples.validation.items():
            scheme = scheme_of(sample, sample, plan.settings, sample)
            mix = partial(apply, sample, scheme, self.analysis, None, blind=False, map=plan.map)
            try:
                application = plan.checkpoint((self.key, "validation", name), mix)
            except InputError as error:
                raise InputError(f"In the validation sample {name!r}: {error}") from error
            fits[name] = SidebandFit.of(application, scheme, self.analysis.windows, plan.weight_inputs)
        return fits

    @cached_property
    def signals(self) -> dict[str, tuple[tuple[Columns, Variations], Responses]]:
        """Each signal in the windows with its variations, and the part of it that survives."""
        found = {}
        for name, process in self.samples.signals.items():
            recorded = self._recorded(process)
            parts = [recorded, *self._mixed(name, process, _SIGNAL_EVENTS, shifts=False)]
            found[name] = _in_windows(recorded), signal_response(self.fit, parts)
        return found

    @cached_property
    def binnings(self) -> dict[str, Binning]:
        """Each feature's bins, the fitted one first."""
        predicted = concatenate(each.table for each in self.fit.inside)
        chosen = self.plan.choose_bins(public(predicted), [events for (events, _), _ in self.signals.values()])
        return {name: chosen[name] for name in self.plan.features}

    @cached_property
    def replicas(self) -> ReplicaStudy:
        """Predict pseudo-data as the data are predicted."""
        plan, fit, library, binnings = self.plan, self.fit, self.scheme.library, self.binnings
        if library is None or not (count := plan.settings.replica_count):
            return ReplicaStudy()
        share = min(1, len(self.samples.data) / len(library))
        draws = Replicas(library, self.scheme.neighbourhood, share, self.analysis, fit.weights, binnings, plan.seed)
        key = (self.key, "replicas", count, {name: each.edges for name, each in binnings.items()})
        drawn, predicted, scan = plan.checkpoint(key, partial(study, draws, count, plan.map))
        fits, (fitted, binning) = {}, next(iter(binnings.items()))
        if plan.settings.reweights:
            predicted = refitted(drawn, predicted, fit.weights, fit.sensitivities, binnings)
            for at, window in enumerate(fit.windows.ranges):
                net = {
                    name: self.analysis.histograms(events, {fitted: binning})[fitted][at]
                    - each[window].change(binning).values
                    for name, ((events, _), each) in self.signals.items()
                }
                background = binning.fill(fit.inside[at].table).values * fit.normalisation
                fits[window] = fit_replicas(drawn[fitted][:, at], predicted[fitted][:, at], background, net)
        return ReplicaStudy(
            {name: median_bias(drawn[name], predicted[name], plan.seed) for name in binnings}, scan, fits
        )

    def estimate(self, roc_area: float | None = None, study: ReplicaStudy | None = None) -> Estimate:
        """Correct, test and widen. `roc_area` is the classifier's, and a given `study` replaces its own."""
        study, windows = study or self.replicas, self.analysis.windows
        fit, binning = self.corrected(self.fit, study), next(iter(self.binnings.values()))
        control, sidebands = fit.application.control, fit.held_out
        pulls = measure_pulls(fit.application.sidebands, sidebands, control, binning)
        predictions = fit.predictions(in_fit=True, alpha=pulls.alpha)
        closes = pulls.alpha == 1
        for name, prediction in predictions.items():
            total = prediction.total
            if scatter := yield_scatter(
                sidebands, control, windows.columns, total.value / fit.application.observed_total
            ):
                total, closes = Yield(total.value, {**total.rates, YIELD_EXTRAPOLATION: Rate.symmetric(scatter)}), False
            predictions[name] = replace(prediction, total=total)
            if name in study.basis_fits:
                predictions[name] = with_basis_nuisances(predictions[name], study.basis_fits[name], binning)
        responses = {name: each for name, (_, each) in self.signals.items()}
        predictions = with_responses(predictions, self.fit, responses, self._subtracted())
        inputs = self.analysis.inputs
        closures = tuple(replace(each, also_tested=inputs, binning=binning) for each in self._closures(fit, study))
        diagnostics = self._diagnostics(fit, study, pulls, predictions, closes=closes)
        return Estimate(predictions, closures, diagnostics=replace(diagnostics, roc_area=roc_area))

    def tables(self) -> Samples:
        """The sidebands' data, and the simulated processes in the windows."""
        known = {name: _in_windows(parts[0]) for name, parts in self.backgrounds.items()}
        signals = {name: each for name, (each, _) in self.signals.items()}
        return Samples(
            public(self.fit.application.control),
            backgrounds={
                name: Background(known[name][0], each.uncertainty) for name, each in self.samples.backgrounds.items()
            },
            signals={name: events for name, (events, _) in signals.items()},
            variations={name: each for name, (_, each) in (known | signals).items() if each.nuisances},
        )

    def _recorded(self, process: Process) -> Contribution:
        tables = process.in_data.each(partial(tabulated, analysis=self.analysis, map=self.plan.map))
        return Contribution(*process.in_data.join(tables), recorded=True)

    def _mixed(self, name: str, process: Process, most: int, *, shifts: bool) -> Iterator[Contribution]:
        mix = partial(process.influences, self.scheme, self.analysis, most, self.plan.map, shifts=shifts)
        parts = (process.in_data, process.in_recipients)
        for part, tables in zip(parts, self.plan.checkpoint((self.key, "influence", name), mix), strict=True):
            if part and tables and shifts:
                yield Contribution(*part.join(tables), recorded=False)
            elif tables:
                yield Contribution(concatenate(map(without_varied_weights, tables.values())), Variations(), False)

    def _subtracted(self) -> Iterator[Contribution]:
        for name, parts in self.backgrounds.items():
            size = self.samples.backgrounds[name].uncertainty
            yield from (part.with_rate(normalisation(name), Rate.symmetric(size)) if size else part for part in parts)

    def corrected(self, fit: SidebandFit, study: ReplicaStudy) -> SidebandFit:
        """A `fit` as it is used. Without weights, the median bias of the `study` is taken out, as published."""
        if self.plan.settings.reweights or not study.bias:
            return fit
        shapes = [*self.fit.inside, self.fit.application.sidebands]
        corrections = [Correction.fit(each.table, self.binnings, study.bias, at) for at, each in enumerate(shapes)]
        return replace(fit, corrections=corrections)

    def _closures(self, fit: SidebandFit, study: ReplicaStudy) -> Iterator[Closure]:
        yield fit.sideband_closure("the sidebands")
        if fit.inner_band:
            yield fit.inner_band
        for name, each in self.validations.items():
            corrected = self.corrected(each, study)
            yield from corrected.window_closures(name)
            yield corrected.sideband_closure(f"{name}, sidebands")

    def _diagnostics(
        self,
        fit: SidebandFit,
        study: ReplicaStudy,
        pulls: Pulls,
        predictions: Mapping[str, Prediction],
        *,
        closes: bool,
    ) -> MixingDiagnostics:
        plan, binnings, predicted = (
            self.plan,
            self.binnings,
            concatenate(each.events() for each in predictions.values()),
        )
        survival = {
            name: findings.survival(events, responses.values(), predicted, binnings)
            for name, ((events, _), responses) in self.signals.items()
        }
        simulations: dict[str, Any] = {}
        for name, sample in self.samples.simulations.items():
            events = tabulated(sample, self.analysis, plan.map, sidebands=False)
            if not events["weight"].sum() > 0:
                raise InputError(f"The simulation {name!r} has no events in the signal region.")
            simulations[name] = findings.beside_simulation(events, predictions.values(), binnings)
        notes = list(findings.preselection_notes(fit, [*plan.features, *plan.settings.columns], closes=closes))
        processes = {**self.samples.signals, **self.samples.backgrounds}
        if not self.scheme.data_receive and (absent := [k for k, v in processes.items() if v.in_recipients is None]):
            notes.append(f"The recipients are taken to hold no {', '.join(absent[:3])}. Declare any with `part_of`.")
        return MixingDiagnostics(
            binnings,
            plan.settings.replica_count,
            study.bias,
            study.scan,
            pulls,
            survival,
            None,
            fit.application.rejected,
            findings.model_summary(fit),
            study.basis_fits,
            findings.plane(fit),
            simulations,
            tuple(notes),
        )


def _in_windows(recorded: Contribution) -> tuple[Columns, Variations]:
    def select(table: Columns) -> Columns:
        return in_windows(public(table))

    return select(recorded.table), recorded.variations.selected(select)
