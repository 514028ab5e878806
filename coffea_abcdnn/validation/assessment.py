"""An estimate with its validation, and the samples that stand beside it in the signal regions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from coffea_abcdnn.core.columns import Columns, weights
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.nuisance import Rate, normalisation
from coffea_abcdnn.core.prediction import Estimate, Prediction, Yield
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Background
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.validation.comparison import HeldOut
from coffea_abcdnn.validation.control import ControlRegion
from coffea_abcdnn.validation.nonclosure import widened
from coffea_abcdnn.validation.verdict import Validation, validate

__all__ = ["Assessment", "Findings", "Label", "SignalRegion", "region_title"]

_MOST_BEYOND = 0.25  # the share of a signal in the overflow that is worth a remark


def region_title(name: str) -> str:
    """A signal region's name, for a heading. The default one alone would read as the process."""
    return "signal region" if name == "signal" else name


@dataclass(frozen=True)
class SignalRegion:
    """Everything in a signal region but the prediction. `observed` is None while blind.

    `reference` is extended ABCD's prediction of each feature, where that is not the method itself.
    """

    backgrounds: Mapping[str, Background]
    signals: Mapping[str, Columns]
    observed: Columns | None
    reference: Mapping[str, Template]

    def background_templates(self, binning: Binning) -> dict[str, Template]:
        return {
            name: replace(
                binning.fill(each.events),
                rates={normalisation(name): Rate.symmetric(each.uncertainty)} if each.uncertainty else {},
            )
            for name, each in self.backgrounds.items()
        }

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

    @cached_property
    def held_out(self) -> tuple[HeldOut, ...]:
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
        return Findings(validate(self.held_out, list(self.binnings)), totals, templates)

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
        shares = [
            (share, name, each.label) for each in self.control_regions for name, share in each.contamination.items()
        ]
        if shares:
            share, name, label = max(shares)
            remarks.append(f"The largest signal contamination is {share:.2%}, by {name} in {label}.")
        binning = self.binnings[self.observable]
        for name, events in (each for region in self.signal_regions.values() for each in region.signals.items()):
            values, weight = binning.values(events), abs(weights(events))
            beyond = weight[(values < binning.edges[0]) | (values > binning.edges[-1])].sum()
            if beyond > _MOST_BEYOND * weight.sum():
                remarks.append(
                    f"{beyond / weight.sum():.0%} of the signal {name} lies beyond the bins of {self.observable}, "
                    "and is fitted in the outer ones. Give `bins` that reach it if the prediction has events there."
                )
        return remarks

    def region_name(self, region: str | None) -> str:
        """Check a signal region's name. None means the only one."""
        names = list(self.signal_regions)
        if region is None and len(names) > 1:
            raise InputError(f"There are several signal regions, so name one: {', '.join(names)}.")
        if region is not None and region not in names:
            raise InputError(f"There is no signal region {region!r}. {suggest(region, names)}")
        return names[0] if region is None else region

    def binning(self, feature: str) -> Binning:
        if feature not in self.binnings:
            raise InputError(f"There is no feature {feature!r}. {suggest(feature, self.binnings)}")
        return self.binnings[feature]
