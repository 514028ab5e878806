"""From a method's outcome to the results that the config asks for."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from coffea_abcdnn.config.validation import UnblindPart
from coffea_abcdnn.core.columns import concatenate, scaled
from coffea_abcdnn.core.derived import unrolled
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import in_cells
from coffea_abcdnn.core.restriction import passing, scaled_prediction
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.fit import measure
from coffea_abcdnn.fit.model import Channel
from coffea_abcdnn.methods import CategoryOutcome, Outcome
from coffea_abcdnn.methods.eras import Eras
from coffea_abcdnn.result import Result
from coffea_abcdnn.search import Search
from coffea_abcdnn.validation.assessment import Label
from coffea_abcdnn.validation.pseudo_data import with_pseudo_data

__all__ = ["assemble"]


def assemble(job: Job, outcome: Outcome, record: Mapping[str, Any]) -> tuple[Result | Search, Result | Search | None]:
    """Validate a method's estimates.

    Args:
        job: The run.
        outcome: The method's answer.
        record: What every summary.json holds.

    Returns:
        The run's result, and with `unblind_part`, a second one for the part that is opened.
    """
    config, parts = job.config, outcome.categories
    results = {name: _result(job, outcome, name, each, record) for name, each in parts.items()}
    if config.validation.injection:
        tests = {signal: _injection(job, outcome, results, signal) for signal in config.validation.injection}
        notes = [
            f"Injection test: {signal} at μ = {test['injected']:g} raises the fitted μ by {test['recovered']:.3g}."
            for signal, test in tests.items()
        ]
        record = {**record, "injection": tests, "notes": notes}
        results = {
            name: replace(
                each, record={**each.record, "injection": tests, "notes": [*each.record.get("notes", ()), *notes]}
            )
            for name, each in results.items()
        }
    if config.unblind_part is None:
        return _joined(job, results, record), None
    opened = {name: _opened(each, config.unblind_part) for name, each in results.items()}
    blind = {
        name: replace(each, signal_regions={key: replace(r, observed=None) for key, r in each.signal_regions.items()})
        for name, each in results.items()
    }
    return _joined(job, blind, record), _joined(job, opened, record)


def _joined(job: Job, results: Mapping[str, Result], record: Mapping[str, Any]) -> Result | Search:
    return Search(job.config.name, results, record) if job.config.categories else results[""]


def _result(job: Job, outcome: Outcome, category: str, own: CategoryOutcome, record: Mapping[str, Any]) -> Result:
    config, figures = job.config, job.config.figures
    result = Result.build(
        own.estimate,
        own.samples,
        outcome.regions,
        _with_observables(job, own),
        observed=own.observed,
        observable=config.observable,
        name="_".join(filter(None, [config.name, category])),
        record={**record, **own.record, **({"category": category} if category else {})},
    )
    result = replace(
        result,
        label=Label(figures.experiment, figures.energy, config.total_luminosity),
        chosen_signals=None if figures.signals is None else tuple(figures.signals),
        eras=_eras(job, outcome, own) if config.eras else None,
    )
    cut = config.fit.selection
    result = result.select(cut) if cut else result
    if own.pseudo_data is None:
        return result
    return with_pseudo_data(result, own.pseudo_data, job.observables.selection(cut) if cut else None)


def _with_observables(job: Job, own: CategoryOutcome) -> dict[str, Binning]:
    """The features' bins, and those of the config's observables."""
    binnings = dict(own.binnings)
    for name, settings in job.config.observables.items():
        if name in binnings:  # An injection test keeps the nominal bins.
            continue
        if settings.axes:
            binnings[name] = unrolled(
                name, binnings[settings.axes[0]], binnings[settings.axes[1]], settings.label or ""
            )
        else:
            predicted = concatenate(prediction.events() for prediction in own.estimate.predictions.values())
            binnings[name] = settings.binning(job.observables.derived[name], predicted, [*own.samples.signals.values()])
    return binnings


def _eras(job: Job, outcome: Outcome, own: CategoryOutcome) -> Eras:
    regions, features = outcome.regions, list(own.binnings)
    if regions is None:  # The simulated backgrounds are then those of the signal region.
        return Eras.fit(job.config.eras, replace(own.samples, backgrounds={}), features, outcome.controls)

    in_controls = partial(in_cells, regions=regions, cells=regions.control)
    samples = replace(own.samples, simulation=None, shifted={}).selected(in_controls)
    return Eras.fit(job.config.eras, samples, [name for name in features if name in samples.data], list(regions.edges))


def _opened(result: Result, part: UnblindPart) -> Result:
    """The result for the regions, the selection and the share of the data that are unblinded."""
    names, regions = part.regions or list(result.signal_regions), result.regions
    if regions is not None:
        closed = [cell for name, cells in regions.signal.items() if name not in names for cell in cells]
        signal = {name: regions.signal[name] for name in names}
        regions = replace(regions, signal=signal, excluded=tuple(sorted([*regions.excluded, *closed])))
    predictions = {name: scaled_prediction(result.estimate.predictions[name], part.fraction) for name in names}
    share = partial(passing, selection=None, factor=part.fraction)
    samples = {name: result.signal_regions[name] for name in names}
    described = (
        [f"{part.fraction:.3g} of the data"] * (part.fraction < 1) + (part.regions or []) + [part.selection or ""]
    )
    notes = [*result.record.get("notes", ()), f"Only a part is unblinded: {'; '.join(filter(None, described))}."]
    luminosity = result.label.luminosity
    result = replace(
        result,
        estimate=replace(result.estimate, predictions=predictions),
        regions=regions,
        signal_regions={name: replace(each.selected(share), observed=each.observed) for name, each in samples.items()},
        label=replace(result.label, luminosity=luminosity and luminosity * part.fraction),
        record={**result.record, "notes": notes},
    )
    return result.select(part.selection) if part.selection else result


def _injection(job: Job, outcome: Outcome, results: Mapping[str, Result], signal: str) -> dict[str, float]:
    """Fit the nominal background plus a signal, with the prediction from data that hold that signal too."""
    strength, spoilt, channels = job.config.validation.injection[signal], {}, []
    truths: list[Channel] = []
    for name, own in outcome.categories.items():
        nominal = results[name]
        changed = replace(own, estimate=own.injected[signal], binnings=nominal.binnings, observed=None)
        if outcome.regions is not None:  # The eras' shares must see the signal too.
            data = concatenate([own.samples.data, scaled(own.samples.signals[signal], strength)])
            changed = replace(changed, samples=replace(own.samples, data=data))
        spoilt[name] = _result(job, outcome, name, changed, {})
        # A result without responses has the gross signal.
        predictions = {
            key: replace(each, responses={}, systematics={}) for key, each in nominal.estimate.predictions.items()
        }
        gross = replace(
            nominal, estimate=replace(nominal.estimate, predictions=predictions), stored_findings=nominal.findings
        )
        for channel, truth in zip(spoilt[name].fit_inputs().channels, gross.fit_inputs().channels, strict=True):
            truths.append(truth)
            channels.append(replace(channel.for_signal(signal), observed=_expected(truth, signal, strength)))
    if not any(each.signals[signal].total > 0 for each in truths):
        raise InputError(f"validation.injection: {signal!r} has no events in the signal region.")
    inputs = _joined(job, spoilt, {}).fit_inputs()
    with tempfile.TemporaryDirectory() as folder:
        replace(inputs, channels=tuple(channels)).stage(Path(folder))
        fitted = measure(folder)
    return {"injected": strength, "recovered": fitted.mu, "error": fitted.error}


def _expected(channel: Channel, signal: str, strength: float) -> Template:
    parts = [channel.prediction, *channel.backgrounds.values(), channel.signals[signal].scaled(strength)]
    counts = np.sum([each.values for each in parts], axis=0).clip(min=0)
    return Template(channel.prediction.edges, counts, counts)
