"""One statistical model, in the terms that Combine and pyhf share."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import Nuisance, Rate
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
_LEAST_SHARE = 0.01  # of a bin, that a variation must leave; and of the total, that empty bins may take


@dataclass(frozen=True)
class Channel:
    """One signal region of one run. `observed` is None while blind."""

    run: str
    region: str | None
    prediction: Template
    backgrounds: Mapping[str, Template] = field(default_factory=dict)
    signals: Mapping[str, Template] = field(default_factory=dict)
    observed: Template | None = None


@dataclass(frozen=True)
class Variation:
    """Contents at +1σ and −1σ with the nominal total, if the shape changes, and the factors on the total."""

    shapes: tuple[Floats, Floats] | None
    rate: Rate

    @property
    def changes_total(self) -> bool:
        return self.rate != Rate(1, 1)


@dataclass(frozen=True)
class Process:
    name: str
    is_signal: bool
    values: Floats
    variances: Floats
    variations: Mapping[str, Variation]


@dataclass(frozen=True)
class FitChannel:
    name: str
    edges: Floats
    processes: tuple[Process, ...]
    data: Floats
    asimov: bool


def identifier(text: str) -> str:
    """A name that is one word to Combine, ROOT and a shell. Different texts give different names."""
    safe = re.sub(r"[^A-Za-z0-9_]+", "_", text)[:60]
    safe = safe if safe[:1].isalpha() else f"n{safe}"
    return text if safe == text else f"{safe}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def build_model(channels: Sequence[Channel]) -> list[FitChannel]:
    """Make every template positive, give nuisance parameters their scope, and supply Asimov data."""
    if len({channel.observed is None for channel in channels}) > 1:
        raise InputError("Some of these runs are blind and some are not: a fit cannot mix Asimov and observed data.")
    if not any(signal.total > 0 for channel in channels for signal in channel.signals.values()):
        channels = [replace(channel, signals={PLACEHOLDER: _placeholder(channel.prediction)}) for channel in channels]
    model = [_fit_channel(channel) for channel in channels]
    roles = {(process.name, process.is_signal) for channel in model for process in channel.processes}
    if both := sorted(name for name, is_signal in roles if is_signal and (name, False) in roles):
        raise InputError(f"{both[0]!r} is a signal in one run and a background in another.")
    if len({channel.name for channel in model}) < len(model):
        raise InputError("Two channels have the same name: give each run its own `name`.")
    return model


def _placeholder(prediction: Template) -> Template:
    """Neither tool takes a model without signal. This one is a 1σ excess with the background's shape."""
    error = np.sqrt(prediction.covariance().sum() + prediction.total)
    return Template(prediction.edges, prediction.values * error / prediction.total, np.zeros_like(prediction.values))


def _fit_channel(channel: Channel) -> FitChannel:
    run = identifier(f"ch{channel.run}" if channel.run[:1].isdigit() else channel.run)
    name = run if channel.region is None else identifier(f"{run}_{channel.region}")
    processes = tuple(_processes(channel, run, name))
    asimov = np.sum([process.values for process in processes if not process.is_signal], axis=0)
    data = asimov if channel.observed is None else channel.observed.values
    return FitChannel(name, channel.prediction.edges, processes, data, channel.observed is None)


def _processes(channel: Channel, run: str, channel_name: str) -> Iterator[Process]:
    def scoped(nuisance: Nuisance) -> str:
        owner = {"channel": f"{channel_name}_", "run": f"{run}_", "era": f"{run}_", "all": ""}[nuisance.scope]
        return owner + identifier(nuisance.name)

    def process(name: str, template: Template, is_signal: bool) -> Process:
        variations = {scoped(each): _variation(template, each) for each in template.nuisances}
        effective = {name: each for name, each in variations.items() if each.shapes or each.changes_total}
        return Process(name, is_signal, template.values, template.variances, effective)

    def others(templates: Mapping[str, Template], is_signal: bool) -> Iterator[Process]:
        for name, template in templates.items():
            if template.total > 0:  # Combine refuses any other integral
                label = identifier(f"{name} sample" if name in (PREDICTION, DATA) else name)
                yield process(label, _positive(template, fill=False), is_signal)

    yield from others(channel.signals, True)
    yield process(PREDICTION, _positive(channel.prediction.reduced(), fill=True), False)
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
        most = _LEAST_SHARE * template.total / empty.sum()
        raised = np.where(empty, np.minimum(_FLOOR * np.sqrt(variances), most), values)
    else:
        variances, raised = np.where(empty, 0, variances), np.where(empty, 0, values)
    return replace(template, values=raised * template.total / raised.sum(), variances=variances)


def _variation(template: Template, nuisance: Nuisance) -> Variation:
    rate, shift = template.rates.get(nuisance, Rate(1, 1)), template.shapes.get(nuisance)
    if shift is None or np.abs([shift.down, shift.up]).max() <= 1e-9 * template.total:
        return Variation(None, rate)
    up, down = (np.maximum(template.values + side, _LEAST_SHARE * template.values) for side in (shift.up, shift.down))
    return Variation((up * template.total / up.sum(), down * template.total / down.sum()), rate)
