"""The whole method: train, mix, correct, validate and inject."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from coffea_abcdnn.core.columns import WEIGHT, Columns, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import YIELD_EXTRAPOLATION, Rate, normalisation, yield_statistics
from coffea_abcdnn.core.prediction import Closure, Estimate, Prediction, Yield
from coffea_abcdnn.core.samples import Background, Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.hemispheres.sharded import Sharded, release
from coffea_abcdnn.methods.mixing import classifier
from coffea_abcdnn.methods.mixing.analysis import INSIDE, OUTSIDE, Analysis, Mapper, serially
from coffea_abcdnn.methods.mixing.application import Application, Role, apply, in_order, tabulate
from coffea_abcdnn.methods.mixing.correction import Correction
from coffea_abcdnn.methods.mixing.diagnostics import MixingDiagnostics
from coffea_abcdnn.methods.mixing.injection import inject, net_signal
from coffea_abcdnn.methods.mixing.replicas import Replicas, study
from coffea_abcdnn.methods.mixing.shape import BIAS, MixedShape
from coffea_abcdnn.methods.mixing.sidebands import measure_pulls, yield_scatter

__all__ = ["MixingOutcome", "MixingSamples", "estimate_mixing"]

Step = Callable[[str, object, Callable[[], Any]], Any]
"""Gives `compute()` for a step's name and settings, or the plain data that it gave before."""


@dataclass(frozen=True)
class MixingSamples:
    """`data` is the library, and the recipients too unless there are others.

    Each of `validation` is mixed with itself, and is not blind. `backgrounds` have a relative uncertainty.
    """

    data: Sharded
    recipients: Sharded | None = None
    validation: Mapping[str, Sharded] = field(default_factory=dict)
    signals: Mapping[str, Sharded] = field(default_factory=dict)
    backgrounds: Mapping[str, tuple[Sharded, float]] = field(default_factory=dict)

    @property
    def roles(self) -> list[Role]:
        """Known backgrounds are subtracted from the data, and so from the data's mix."""
        own = self.recipients is None
        others = [] if self.recipients is None else [Role(self.recipients, observed=False)]
        return [*others, Role(self.data, own), *(Role(each.scaled(-1), own) for each, _ in self.backgrounds.values())]


@dataclass(frozen=True)
class MixingOutcome:
    """`samples` hold the data outside the signal region, and the others inside it. `files` are mixed events."""

    estimate: Estimate
    samples: Samples
    binnings: Mapping[str, Binning]
    observed: Columns | None
    files: list[str]


def estimate_mixing(
    samples: MixingSamples,
    analysis: Analysis,
    binnings: Callable[[Columns, list[Columns]], Mapping[str, Binning]],
    observable: str,
    *,
    training: classifier.Training | None = None,
    replicas: int = 200,
    seed: int = 0,
    unblind: bool = False,
    target: str | None = None,
    map: Mapper = serially,
    step: Step = lambda name, settings, compute: compute(),
) -> MixingOutcome:
    """`binnings` chooses the bins from the predicted events and the signals. `observable` is the feature to fit.

    With `target`, such as "folder/{}.root", the application set is also written with its jets.
    """
    data, signals, area = samples.data, dict(samples.signals), None
    recipients = data if samples.recipients is None else samples.recipients
    if training is not None:
        mixed = step("train", (), partial(classifier.mixed_sets, recipients, data, analysis, map))
        signal = signals[training.signal].load()
        analysis, area = classifier.train(training, analysis, signal, mixed, seed)
        signals[training.signal] = Sharded.of(classifier.halves(signal)[1])

    def split(sample: Sharded) -> tuple[Columns, float]:
        """The events inside the signal region, and the weight of those outside it."""
        done = list(map(partial(_inside, analysis), list(sample.batches()), None))
        return in_order([table for table, _ in done]), sum(weight for _, weight in done)

    def mix() -> tuple[Application, dict[str, Application]]:
        main = apply(samples.roles, data, analysis, reveal=False, target=target, map=map)
        return main, {name: _validate(name, sample, analysis, map) for name, sample in samples.validation.items()}

    # A classifier is code, so it is trained again on every run. Its ROC area tells whether it came out the same.
    main, validation = step("mix", (area, target), mix)
    gross = {name: split(sample)[0] for name, sample in signals.items()}
    bins = dict(binnings(main.inside.table, list(gross.values())))
    ordered = {observable: bins[observable], **bins}
    mixed_samples = [role.sample for role in samples.roles if role.mixed]
    survival = step(
        "inject",
        ordered,
        lambda: {
            name: inject(s.load(), data, mixed_samples, main, analysis, ordered, map) for name, s in signals.items()
        },
    )
    draws = Replicas(data, analysis, ordered, seed)
    bias, scan = step("replicas", (replicas, seed), lambda: study(draws, replicas, map) if replicas else ({}, None))
    release()

    corrections = [
        Correction.fit(shape.table, ordered, bias, at) for at, shape in ((INSIDE, main.inside), (OUTSIDE, main.outside))
    ]
    sidebands = corrections[OUTSIDE].applied(main.outside)
    pulls = measure_pulls(main.outside, sidebands, main.control, bins[observable])
    prediction, control = _predictions(main, corrections, pulls.alpha)
    closures = [Closure("the sidebands", control, main.control)]
    for name, each in validation.items():
        within, beyond = _predictions(each, corrections, pulls.alpha)
        closures += [
            Closure(f"{name}, signal window", within, each.revealed),
            Closure(f"{name}, sidebands", beyond, each.control),
        ]

    backgrounds, rates = {}, dict(prediction.total.rates)
    if scatter := yield_scatter(sidebands, main.control, list(analysis.window), main.sums[0] / main.sums[1]):
        rates[YIELD_EXTRAPOLATION] = Rate.symmetric(scatter)
    for name, (sample, uncertainty) in samples.backgrounds.items():
        table, subtracted = split(sample)
        backgrounds[name] = Background(table, uncertainty)
        if uncertainty:
            rates[normalisation(name)] = Rate.symmetric(-uncertainty * subtracted / main.sums[2])
    prediction = replace(prediction, total=Yield(prediction.total.value, rates))
    net = {name: net_signal(s, survival[name], observable, bins[observable]) for name, s in gross.items()}
    diagnostics = MixingDiagnostics(ordered, replicas, bias, scan, pulls, survival, area, main.rejected)
    return MixingOutcome(
        Estimate({"signal": prediction}, tuple(closures), diagnostics=diagnostics),
        Samples(main.control, backgrounds=backgrounds, signals=net),
        bins,
        split(data)[0] if unblind else None,
        main.files,
    )


def _validate(name: str, sample: Sharded, analysis: Analysis, map: Mapper) -> Application:
    try:
        return apply([Role(sample)], sample, analysis, reveal=True, target=None, map=map)
    except InputError as error:
        raise InputError(f"In the validation sample {name!r}: {error}") from error


def _inside(analysis: Analysis, batch: Sharded) -> tuple[Columns, float]:
    table = tabulate(analysis, batch.load())[1]
    inside = analysis.inside(table)
    return take(table, inside), float(table[WEIGHT][~inside].sum())


def _predictions(mixed: Application, corrections: list[Correction], alpha: float) -> tuple[Prediction, Prediction]:
    """Inside and outside the signal region. Both are normalised to the data outside, so neither uses blind counts."""
    inside, outside = (
        replace(correction.applied(shape), alpha=alpha)
        for correction, shape in zip(corrections, (mixed.inside, mixed.outside), strict=True)
    )
    change = _gain(inside) / _gain(outside)
    rates = {yield_statistics(): Rate.symmetric(mixed.relative_error)} | (
        {} if inside.uncorrected is None else {BIAS: Rate.symmetric(1 / change - 1)}
    )
    total = Yield(float(mixed.sums[0] * mixed.sums[2] / mixed.sums[1] * change), rates)
    return Prediction(total, inside), Prediction(Yield(float(mixed.control[WEIGHT].sum())), outside)


def _gain(shape: MixedShape) -> float:
    return 1.0 if shape.uncorrected is None else float(shape.table[WEIGHT].sum() / shape.uncorrected.sum())
