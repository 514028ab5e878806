"""The whole method, in the order of the published one: train, mix, inject, and draw replicas."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, take
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.hemispheres import hashing
from coffea_abcdnn.hemispheres.jets import shared_with
from coffea_abcdnn.hemispheres.sharded import Sharded, release
from coffea_abcdnn.methods.mixing import classifier
from coffea_abcdnn.methods.mixing.analysis import SCORE, Analysis, by_hash, public
from coffea_abcdnn.methods.mixing.category import Category, Plan
from coffea_abcdnn.methods.mixing.choice import choose_scheme
from coffea_abcdnn.methods.mixing.classifier import ClassifierRecipe
from coffea_abcdnn.methods.mixing.diagnostics import MixingDiagnostics
from coffea_abcdnn.methods.mixing.overlap import refuse_blind_events
from coffea_abcdnn.methods.mixing.pseudo_data import predict_pseudo_data
from coffea_abcdnn.methods.mixing.pseudo_tags import with_pseudo_tags
from coffea_abcdnn.methods.mixing.samples import MixingSamples, Simulated, tabulated
from coffea_abcdnn.methods.mixing.scheme import Scheme
from coffea_abcdnn.methods.mixing.secrecy import Secret
from coffea_abcdnn.methods.mixing.trees import CLASSIFIER_FILE, MixingClassifier
from coffea_abcdnn.methods.protocol import CategoryOutcome

__all__ = ["Extras", "MixingOutcome", "predict"]

log = logging.getLogger(__name__)

_PROBED_EVENTS = 20_000
_INJECTION_SEED = 5 << 40


@dataclass(frozen=True)
class Extras:
    """What a run may ask for beside one blind prediction.

    Args:
        recipe: The classifier to train.
        categories: By name, what turns the analysis into that of one category.
        opened: From a table of the windows' data to a mask of those that are unblinded.
        injection: By signal, the strength at which a test adds it to the data.
        numbered: The samples whose event numbers mean what the data's do.
        pseudo_data_sets: How many sets any pseudo-data are divided into, or None to choose.
    """

    recipe: ClassifierRecipe | None = None
    categories: Mapping[str, Callable[[Analysis], Analysis]] = field(default_factory=dict)
    opened: Callable[[Columns], Array] | None = None
    injection: Mapping[str, float] = field(default_factory=dict)
    numbered: Collection[str] = ()
    pseudo_data_sets: int | None = None


@dataclass(frozen=True)
class MixingOutcome:
    """The outcome of each of the `categories`, or of "" if there are none, the `scheme`, and further `files`."""

    categories: Mapping[str, CategoryOutcome]
    scheme: Scheme
    files: Mapping[str, bytes]


def predict(samples: MixingSamples, analysis: Analysis, plan: Plan, extras: Extras) -> MixingOutcome:
    """Run the method.

    Args:
        samples: The split events.
        analysis: What is done with each of them.
        plan: What the run wants, and where it works.
        extras: What else it asks for.

    Returns:
        A prediction for each category and window.
    """
    columns = [name for name in (*plan.features, *plan.settings.columns) if name != SCORE or not extras.recipe]
    for signal in extras.injection:
        if signal not in samples.signals:
            raise InputError(f"validation.injection: there is no signal {signal!r}. {suggest(signal, samples.signals)}")
    unscored = replace(analysis, windows=analysis.windows.on(columns))
    others, (samples, tags) = samples.others(), with_pseudo_tags(samples, unscored, plan.map)
    scheme, area = choose_scheme(samples, plan.settings, unscored, columns, plan.map), None
    scheme = replace(scheme, pseudo_tag_chance=tags.chance if tags else None)
    if extras.recipe:
        samples, trained, area = _train(samples, scheme, unscored, extras.recipe, plan)
        analysis = replace(trained, windows=analysis.windows)
        plan.finish("train")
    if plan.blind:
        refuse_blind_events(samples.data, others, extras.numbered, analysis, plan.map)

    key, secret = (_probe(samples.data, analysis), area), Secret.of(samples.data)
    analyses = {name: restrict(analysis) for name, restrict in extras.categories.items()} or {"": analysis}
    categories = {name: Category((key, name), samples, scheme, each, secret, plan) for name, each in analyses.items()}
    for step, results in {"mix": ("fit", "validations"), "inject": ("signals",), "replicas": ("replicas",)}.items():
        for name, category in categories.items():
            try:
                for result in results:
                    getattr(category, result)
            except InputError as error:
                raise InputError(f"In the category {name!r}: {error}") if name else error from None
        plan.finish(step)
    outcomes = {name: _outcome(category, area, extras) for name, category in categories.items()}
    release()
    saved = isinstance(analysis.classifier, MixingClassifier)
    return MixingOutcome(outcomes, scheme, {CLASSIFIER_FILE: analysis.classifier._content()} if saved else {})


def _train(
    samples: MixingSamples, scheme: Scheme, analysis: Analysis, recipe: ClassifierRecipe, plan: Plan
) -> tuple[MixingSamples, Analysis, float]:
    """The samples with the signal's unseen half, the analysis with its score, and the ROC area."""
    process = samples.signals[recipe.signal]
    mixed = plan.checkpoint(
        ("train", _probe(samples.data, analysis)), partial(classifier.mixed_sets, scheme, analysis, plan.map)
    )
    datasets = process.in_data.nominal.values()
    halves = [
        by_hash([analysis.tabulate(classifier.half(each, seen=seen))[1] for each in datasets]) for seen in (True, False)
    ]
    trained, area = classifier.train(recipe, analysis, halves, mixed, plan.seed)
    signals = {**samples.signals, recipe.signal: replace(process, in_data=process.in_data.unseen())}
    return replace(samples, signals=signals), trained, area


def _probe(data: Sharded, analysis: Analysis) -> str:
    """A hash of the analysis' answer for some events, so that no checkpoint outlives a change of what it reads."""
    events = data.shards[0].load()
    return digest(analysis.tabulate(events.take(np.arange(min(len(events), _PROBED_EVENTS))))[1])


def _outcome(category: Category, area: float | None, extras: Extras) -> CategoryOutcome:
    estimate, observed = category.estimate(area), None
    if extras.opened:
        events = public(tabulated(category.samples.data, category.analysis, category.plan.map, sidebands=False))
        observed = take(events, extras.opened(events))
    assert isinstance(estimate.diagnostics, MixingDiagnostics)
    for warning in (warnings := estimate.diagnostics.warnings()):
        log.warning(warning)
    injected = {name: _injected(category, name, strength) for name, strength in extras.injection.items()}
    record = {"notes": warnings} if warnings else {}
    stand_in = predict_pseudo_data(category, extras.pseudo_data_sets)
    return CategoryOutcome(estimate, category.tables(), category.binnings, observed, injected, record, {}, stand_in)


def _injected(category: Category, signal: str, strength: float) -> Estimate:
    """Mix and fit again, with a signal among the recorded events."""
    samples, scheme, process = category.samples, category.scheme, category.samples.signals[signal]
    data = _with_events(samples.data, process.in_data, strength)
    recipients = data if scheme.data_receive else _with_events(scheme.recipients, process.in_recipients, strength)
    library = data if scheme.data_donate else scheme.library and recipients
    spoilt = replace(
        category,
        key=(category.key, signal, strength),
        samples=replace(samples, data=data, signals={signal: process}, validation={}, simulations={}),
        scheme=replace(scheme, recipients=recipients, library=library),
        plan=replace(category.plan, choose_bins=lambda *_: category.binnings),
    )
    return spoilt.estimate(study=category.replicas)


def _with_events(recorded: Sharded, process: Simulated | None, strength: float) -> Sharded:
    """A `recorded` sample with simulated events that weigh what its own do, since donors count as events."""
    model, added = recorded.shards[0].load(), []
    for sample in process.nominal.values() if process else ():
        events, wanted = sample.load(), strength * sample.weight
        share = min(1, wanted / (recorded.weight / len(recorded)) / len(events))
        events = events.take(hashing.draw(events.keys.hashes, 1, share, _INJECTION_SEED))
        if events.weight.sum() > 0:
            halves = replace(events.halves, jets=shared_with(events.halves.jets, model.halves.jets))
            carried = {name: each for name, each in events.carried.items() if name in model.carried}
            weight = events.weight * wanted / events.weight.sum()
            added.append(Sharded.of(replace(events, halves=halves, carried=carried, weight=weight)))
    return Sharded.joined([recorded, *added])
