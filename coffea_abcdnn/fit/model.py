"""One statistical model, in the terms that Combine and pyhf share."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.digest import told_apart
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import OWN_DATA, Nuisance, Rate
from coffea_abcdnn.core.prediction import LEAST_FACTOR
from coffea_abcdnn.core.template import Template

__all__ = [
    "DATA",
    "PLACEHOLDER",
    "PREDICTION",
    "Channel",
    "FitChannel",
    "Process",
    "Variation",
    "build_model",
    "identifier",
]

PREDICTION, PLACEHOLDER, DATA = "prediction", "placeholder", "data_obs"
_FLOOR = 0.1  # an empty bin's content, as a share of its error
_EMPTY_SHARE = 0.01  # of the total, that empty bins may take
_ROUNDING = 1e-6  # a relative change that varied weights at single precision leave behind


@dataclass(frozen=True)
class Channel:
    """One signal region of one era and category.

    Attributes:
        run: The name of the estimate: the run's, with any category's.
        region: The signal region's, or None if there is only one.
        prediction: The predicted background.
        backgrounds: The simulated ones, by name.
        signals: Each hypothesis at μ = 1, net of what the prediction absorbs, in the bins where that is positive.
        observed: The data, or None while blind.
        absorbed: The size of each net signal in the bins where it is negative.
        era: The era's name, if there are eras.
        family: The method and the observable. Estimates of one family share their bias.
        mark: A hash of the estimate, which keeps its statistical parameters apart from another's of the same name.
        period: What stands for the era where there are none: the name of the run, without the category's.
        pruned: Each process and nuisance parameter whose shape was only noise, and is left out.
    """

    run: str
    region: str | None
    prediction: Template
    backgrounds: Mapping[str, Template] = field(default_factory=dict)
    signals: Mapping[str, Template] = field(default_factory=dict)
    observed: Template | None = None
    absorbed: Mapping[str, Template] = field(default_factory=dict)
    era: str | None = None
    family: str = ""
    mark: str = ""
    period: str = ""
    pruned: tuple[tuple[str, Nuisance], ...] = ()

    @property
    def name(self) -> str:
        """Its name in the fit."""
        return _joined(self._run, self.era, self.region)

    def parameter(self, nuisance: Nuisance) -> str:
        """Name a nuisance parameter. Combine and pyhf correlate those of one name, so the name holds the scope.

        Args:
            nuisance: The parameter.

        Returns:
            Its name in the fit.
        """
        family = self.family or self._run
        parts = {
            "channel": (self._run, self.mark, self.region, nuisance.name),
            "run": (self._run, self.mark, nuisance.name),
            "region": (family, self.region, nuisance.name),
            "method": (family, nuisance.name),
            "era": (nuisance.name, self.era or self.period or self._run),
            "all": (nuisance.name,),
        }
        return _joined(*parts[nuisance.scope])

    def for_signal(self, name: str) -> "Channel":
        """Leave out the rival hypotheses.

        Args:
            name: The one to keep.

        Returns:
            The channel with no other signal.
        """
        signals, absorbed = ({name: each[name]} if name in each else {} for each in (self.signals, self.absorbed))
        pruned = tuple(each for each in self.pruned if each[0] == name or each[0] in self.backgrounds)
        return replace(self, signals=signals, absorbed=absorbed, pruned=pruned)

    @property
    def _run(self) -> str:
        return f"ch{self.run}" if self.run[:1].isdigit() else self.run


@dataclass(frozen=True)
class Variation:
    """Contents at +1σ and −1σ with the nominal total, if the shape changes, and the factors on the total."""

    shapes: tuple[Floats, Floats] | None
    rate: Rate

    @property
    def changes_total(self) -> bool:
        return max(abs(self.rate.down - 1), abs(self.rate.up - 1)) > _ROUNDING


@dataclass(frozen=True)
class Process:
    """A template whose `values` are positive. With a `sign` of −1 it is subtracted."""

    name: str
    is_signal: bool
    values: Floats
    variances: Floats
    variations: Mapping[str, Variation]
    sign: int = 1


@dataclass(frozen=True)
class FitChannel:
    name: str
    edges: Floats
    processes: tuple[Process, ...]
    data: Floats
    asimov: bool


def identifier(text: str) -> str:
    """A name that is one word to Combine, ROOT and a shell. Different texts give different names."""
    safe = re.sub(r"[^A-Za-z0-9_]+", "_", text)[:80]
    return told_apart(text, safe if safe[:1].isalpha() else f"n{safe}", "_", 6)


def build_model(channels: Sequence[Channel]) -> list[FitChannel]:
    """Make every template positive, give nuisance parameters their scope, and supply Asimov data."""
    if len({channel.observed is None for channel in channels}) > 1:
        raise InputError("Some of these runs are blind and some are not: a fit cannot mix Asimov and observed data.")
    if not any(signal.total > 0 for channel in channels for signal in channel.signals.values()):
        channels = [
            replace(each, signals={PLACEHOLDER: _placeholder(each.prediction)}, absorbed={}) for each in channels
        ]
    model = [_fit_channel(channel) for channel in channels]
    roles = {(process.name, process.is_signal) for channel in model for process in channel.processes}
    if both := sorted(name for name, is_signal in roles if is_signal and (name, False) in roles):
        raise InputError(f"{both[0]!r} is a signal in one run and a background in another.")
    if len({channel.name for channel in model}) < len(model):
        raise InputError("Two channels have the same name: give each run its own `name`.")
    return model


def _joined(*parts: str | None) -> str:
    return identifier("_".join(filter(None, parts)))


def _placeholder(prediction: Template) -> Template:
    """Neither tool takes a model without signal. This one is a 1σ excess with the background's shape."""
    error = np.sqrt(prediction.covariance().sum() + prediction.total)
    return Template(prediction.edges, prediction.values * error / prediction.total, np.zeros_like(prediction.values))


def _fit_channel(channel: Channel) -> FitChannel:
    processes = tuple(_processes(channel))
    asimov = np.sum([process.values for process in processes if not process.is_signal], axis=0)
    data = asimov if channel.observed is None else channel.observed.values
    return FitChannel(channel.name, channel.prediction.edges, processes, data, channel.observed is None)


def _processes(channel: Channel) -> Iterator[Process]:
    def process(name: str, template: Template, is_signal: bool) -> Process:
        variations = {channel.parameter(each): _variation(template, each) for each in template.nuisances}
        effective = {name: each for name, each in variations.items() if each.shapes or each.changes_total}
        return Process(name, is_signal, template.values, template.variances, effective)

    def others(templates: Mapping[str, Template], is_signal: bool, suffix: str = "") -> Iterator[Process]:
        for name, template in templates.items():
            if template.total > 0:  # Combine refuses any other integral
                label = identifier(f"{name} sample" if name in (PREDICTION, DATA) else name) + suffix
                yield process(label, _positive(template, fill=False), is_signal)

    yield from others(channel.signals, True)
    yield from (replace(each, sign=-1) for each in others(channel.absorbed, True, "_absorbed"))
    yield process(PREDICTION, _positive(channel.prediction.reduced().without(OWN_DATA.source), fill=True), False)
    yield from others(channel.backgrounds, False)


def _positive(template: Template, *, fill: bool) -> Template:
    """Raise negative bins, add the change to their variance, and keep the total.

    With `fill`, empty bins get a small content and the error of one typical event. A background
    of exactly zero would turn a single observed event into a discovery.
    """
    values, variances = template.values, template.variances
    empty = values <= 1e-9 * template.total
    if not empty.any():
        return template
    if fill:
        one_event = float(np.median(template.errors(rates=False)[~empty] ** 2 / values[~empty])) or 1.0
        variances = np.where(empty, np.maximum(variances + values**2, one_event**2), variances)
        most = _EMPTY_SHARE * template.total / empty.sum()
        raised = np.where(empty, np.minimum(_FLOOR * np.sqrt(variances), most), values)
    else:
        variances, raised = np.where(empty, 0, variances), np.where(empty, 0, values)
    return replace(template, values=raised * template.total / raised.sum(), variances=variances)


def _variation(template: Template, nuisance: Nuisance) -> Variation:
    rate, shift, values = template.rates.get(nuisance, Rate(1, 1)), template.shapes.get(nuisance), template.values
    if shift is None or (np.abs([shift.down, shift.up]) <= _ROUNDING * values + 1e-9 * template.total).all():
        return Variation(None, rate)
    up, down = (np.maximum(values + side, LEAST_FACTOR * values) for side in (shift.up, shift.down))
    return Variation((up * template.total / up.sum(), down * template.total / down.sum()), rate)
