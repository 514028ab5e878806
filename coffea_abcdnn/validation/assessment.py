"""An estimate with its validation, and the samples that stand beside it in the signal regions."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from coffea_abcdnn.core.columns import Columns, length, weights
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.nuisance import Nuisance, Rate, normalisation
from coffea_abcdnn.core.prediction import Estimate, Prediction, Yield
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Background, Samples, signal_key
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.core.variations import Variations
from coffea_abcdnn.methods.basis_fit import BasisFit
from coffea_abcdnn.methods.eras import Eras
from coffea_abcdnn.validation.comparison import HeldOut
from coffea_abcdnn.validation.control import ControlRegion
from coffea_abcdnn.validation.nonclosure import widened
from coffea_abcdnn.validation.verdict import Validation, validate

__all__ = ["Assessment", "Findings", "Label", "SignalRegion", "region_title"]

_MOST_BEYOND = 0.25  # the share of a signal in the overflow that is worth a remark
_MOST_ABSORBED = 0.1  # likewise, the share that the prediction takes in


def region_title(name: str) -> str:
    """A signal region's name, for a heading. The default one alone would read as the process."""
    return "signal region" if name == "signal" else name


@dataclass(frozen=True)
class SignalRegion:
    """Everything in a signal region but the prediction.

    Attributes:
        backgrounds: The simulated backgrounds, by name.
        signals: Each signal hypothesis' events.
        observed: The data, or None while blind.
        reference: Extended ABCD's prediction of each feature, where that is not the method itself.
        variations: The systematic variations of each background and signal.
        control_rates: For each signal, the nuisance parameters' factors on its contamination of the control regions.
    """

    backgrounds: Mapping[str, Background]
    signals: Mapping[str, Columns]
    observed: Columns | None
    reference: Mapping[str, Template]
    variations: Mapping[str, Variations] = field(default_factory=dict)
    control_rates: Mapping[str, Mapping[Nuisance, Rate]] = field(default_factory=dict)

    def selected(self, select: Callable[[Columns], Columns]) -> "SignalRegion":
        """With `select` applied to every table."""
        samples = Samples({}, None, self.backgrounds, self.signals, variations=self.variations)
        samples = samples.selected(lambda table: table and select(table))
        observed = None if self.observed is None else select(self.observed)
        return SignalRegion(samples.backgrounds, samples.signals, observed, {}, samples.variations, self.control_rates)

    def background_templates(self, binning: Binning) -> dict[str, Template]:
        """Each background's histogram, with its variations."""
        templates = {}
        for name, each in self.backgrounds.items():
            template = self.variations.get(name, Variations()).template(each.events, binning)
            own = {normalisation(name): Rate.symmetric(each.uncertainty)} if each.uncertainty else {}
            templates[name] = replace(template, rates={**own, **template.rates})
        return templates

    def signal_templates(self, binning: Binning) -> dict[str, Template]:
        return {name: binning.fill(events) for name, events in self.signals.items()}


@dataclass(frozen=True)
class Label:
    """What heads a figure: the experiment, the collision energy in TeV and the luminosity in 1/pb."""

    experiment: str | None = None
    energy: float | None = None
    luminosity: float | None = None


@dataclass(frozen=True)
class Findings:
    """The verdict and the uncertainties. They are stored, so that no later release can change them.

    `totals` are by signal region, and `templates` by signal region and feature. Both include the non-closure.
    """

    validation: Validation
    totals: Mapping[str, Yield]
    templates: Mapping[str, Mapping[str, Template]]


@dataclass(frozen=True, repr=False, eq=False)
class Assessment:
    """What the figures, the report and the fits are made from. Users meet it as `Result`."""

    name: str
    estimate: Estimate
    regions: Regions | None
    binnings: Mapping[str, Binning]
    observable: str
    signal_regions: Mapping[str, SignalRegion]
    control_regions: tuple[ControlRegion, ...]
    record: Mapping[str, Any]
    label: Label = field(default_factory=Label)
    chosen_signals: tuple[str, ...] | None = None
    stored_findings: Findings | None = None
    eras: Eras | None = None
    pseudo_data: Mapping[str, BasisFit] = field(default_factory=dict, kw_only=True)

    @property
    def features(self) -> list[str]:
        """The predicted columns among the `binnings`. The others are derived from them."""
        return [name for name, binning in self.binnings.items() if isinstance(binning.observable, str)]

    @cached_property
    def held_out(self) -> tuple[HeldOut, ...]:
        """The regions of the closure tests, each with its data and its prediction."""
        return tuple(map(HeldOut, self.estimate.closures))

    @cached_property
    def findings(self) -> Findings:
        """As they were stored, or else from the estimate."""
        if self.stored_findings is not None:
            return self.stored_findings
        templates = {
            region: {name: prediction.template(binning) for name, binning in self.binnings.items()}
            for region, prediction in self._widened.items()
        }
        totals = {region: prediction.total for region, prediction in self._widened.items()}
        derived = {name: each.observable for name, each in self.binnings.items() if name not in self.features}
        return Findings(validate(self.held_out, self.features, derived), totals, templates)

    @cached_property
    def _widened(self) -> dict[str, Prediction]:
        return {name: widened(each, self.held_out) for name, each in self.estimate.predictions.items()}

    @property
    def validation(self) -> Validation:
        """The closure tests and their verdict."""
        return self.findings.validation

    @property
    def shown_signals(self) -> tuple[str, ...]:
        """The signals to draw: the user's choice, or else the first, the middle and the last."""
        if self.chosen_signals is not None:
            return self.chosen_signals
        names = list(dict.fromkeys(name for region in self.signal_regions.values() for name in region.signals))
        return tuple(dict.fromkeys(names[:1] + names[len(names) // 2 :][:1] + names[-1:]))

    @property
    def passed(self) -> bool | None:
        """The verdict. None where no region could be held out."""
        return self.validation.passed

    @property
    def blind(self) -> bool:
        """Whether the data of the signal regions are hidden."""
        return all(region.observed is None for region in self.signal_regions.values())

    @cached_property
    def predictions(self) -> dict[str, Prediction]:
        """By signal region, with non-closure in their uncertainty."""
        stored = self.stored_findings
        return {
            name: replace(each, total=stored.totals[name]) if stored else each for name, each in self._widened.items()
        }

    @property
    def prediction(self) -> Prediction:
        """That of the only signal region."""
        return self.predictions[self.region_name(None)]

    @property
    def templates(self) -> Mapping[str, Mapping[str, Template]]:
        """By signal region and feature, in the run's own bins."""
        return self.findings.templates

    @property
    def total(self) -> Yield:
        """The yield of all signal regions together, with each nuisance parameter shared between them."""
        totals = [prediction.total for prediction in self.predictions.values()]
        value = math.fsum(total.value for total in totals)
        rates = {}
        for nuisance in dict.fromkeys(nuisance for total in totals for nuisance in total.rates):
            shift = sum(total.value * total.rates[nuisance].relative for total in totals if nuisance in total.rates)
            rates[nuisance] = Rate.symmetric(shift / value)
        return Yield(value, rates)

    @property
    def remarks(self) -> list[str]:
        """What a reader of the yields must also know."""
        remarks = list(getattr(self.estimate.diagnostics, "remarks", list)())
        remarks += [f"The signal region's events pass {cut}." for cut in self.record.get("selections", ())]
        remarks += self.record.get("notes", ())
        shares = [
            (share, name, each.label) for each in self.control_regions for name, share in each.contamination.items()
        ]
        if shares:
            share, name, label = max(shares)
            percent = f"{share:.{0 if share >= 0.1 else 2}%}"
            remarks.append(f"Where a signal peaks, its contamination reaches {percent}: {name} in {label}.")
            remarks += self._absorption()
        binning, beyond = self.binnings[self.observable], []
        for name, events in (each for region in self.signal_regions.values() for each in region.signals.items()):
            if length(events):
                values, weight = binning.values(events), abs(weights(events))
                share = weight[(values < binning.edges[0]) | (values > binning.edges[-1])].sum() / (weight.sum() or 1)
                beyond += [f"{share:.0%} of the signal {name}"] * bool(share > _MOST_BEYOND)
        if beyond:
            remarks.append(
                f"{', '.join(beyond)} lies beyond the bins of {self.observable}, and is fitted in the outer ones. "
                "Give `bins` that reach it if the prediction has events there."
            )
        return remarks

    def _absorption(self) -> list[str]:
        """A remark on the signal of which the control regions put the largest share into the prediction."""
        shares = [
            (response.total / total, name)
            for region, prediction in self.estimate.predictions.items()
            for name, events in self.signal_regions[region].signals.items()
            if (response := prediction.responses.get(signal_key(name))) and (total := weights(events).sum()) > 0
        ]
        share, name = max(shares, default=(0, ""))
        remark = (
            f"The prediction absorbs {share:.0%} of the signal {name}. The fit's template is net of that, so the limit "
            "is weaker than the yields suggest. Control regions with less of that signal would improve it."
        )
        return [remark] * bool(share > _MOST_ABSORBED)

    def region_name(self, region: str | None) -> str:
        """Check a signal region's name.

        Args:
            region: The name, or None for the only one.

        Returns:
            That region's name.
        """
        names = list(self.signal_regions)
        if region is None and len(names) > 1:
            raise InputError(f"There are several signal regions, so name one: {', '.join(names)}.")
        if region is not None and region not in names:
            raise InputError(f"There is no signal region {region!r}. {suggest(region, names)}")
        return names[0] if region is None else region

    def binning(self, feature: str) -> Binning:
        """Look up the run's own bins.

        Args:
            feature: The name of a feature or a derived observable.

        Returns:
            Its bins.
        """
        if feature not in self.binnings:
            raise InputError(f"There is no feature {feature!r}. {suggest(feature, self.binnings)}")
        return self.binnings[feature]
