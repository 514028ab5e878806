"""From a result to the channels of a fit: its eras, its systematics, and its signals net of what is absorbed."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from coffea_abcdnn.core.columns import Columns, Floats
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.nuisance import Nuisance, Rate, Shift
from coffea_abcdnn.core.restriction import from_varied
from coffea_abcdnn.core.samples import signal_key
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.core.variations import Variations
from coffea_abcdnn.fit.model import Channel
from coffea_abcdnn.validation import Assessment, SignalRegion

__all__ = ["channels_of", "is_noise", "net_signal"]

_NOISE = 0.1  # the p-value above which a variation's shape is taken for noise
_NEGLIGIBLE = 1e-4  # of a signal: a negative part that is smaller is left out


def channels_of(result: Assessment, region: str, binning: Binning, predicted: Template) -> Iterator[Channel]:
    """Make a signal region's channel, or one for each era.

    Args:
        result: A run's result.
        region: The signal region's name.
        binning: The observable and its bins.
        predicted: The prediction in those bins, for all eras together.

    Returns:
        The channels.
    """
    samples, prediction, eras = result.signal_regions[region], result.predictions[region], result.eras
    keys = {name: signal_key(name) for name in samples.signals if signal_key(name) in prediction.responses}
    responses = {name: prediction.responses[key].change(binning) for name, key in keys.items()}
    family = "_".join(filter(None, [result.record.get("method"), binning.name]))
    mark = digest([f"{each.total.value:.9g}" for each in result.estimate.predictions.values()])[:6]
    bare = Channel(result.name, region if len(result.signal_regions) > 1 else None, predicted, family=family, mark=mark)
    bare = replace(bare, period=result.record.get("config", {}).get("name", ""))
    if eras is None:
        yield _filled(bare, samples, binning, responses)
        return
    shares = eras.binned(prediction.shape.events(), binning)
    for era in eras.luminosities:

        def of_era(table: Columns, era: str = era) -> Columns:
            return eras.of_era(table, era)

        own = {name: _times(each, shares.share_of(keys[name], era)) for name, each in responses.items()}
        channel = replace(bare, prediction=shares.template(predicted, era), era=era)
        yield _filled(channel, samples.selected(of_era), binning, own)


def net_signal(
    gross: Template, response: Template, control_rates: Mapping[Nuisance, Rate]
) -> tuple[Template, Template]:
    """A signal less what the prediction absorbs of it.

    Signal among the events that a method learns from raises the prediction b by μr. So the data are expected at
    b + μ(s − r), and s − r is the template to fit. In a variation, r changes its shape as s does.

    Args:
        gross: s, with its variations.
        response: r.
        control_rates: Each nuisance parameter's factors on the signal that the method learns from. Where one is
            missing, it is the factor on s.

    Returns:
        The positive bins of s − r, and the size of the negative ones.
    """
    varied = {}
    for nuisance in dict.fromkeys([*gross.nuisances, *control_rates]):
        rate = control_rates.get(nuisance) or gross.rates.get(nuisance, Rate(1, 1))
        shift = gross.shapes.get(nuisance, Shift.symmetric(0 * gross.values))
        # Where little of the signal is, the response is not made of it.
        typical = np.maximum(gross.values, abs(response.values)).clip(min=1e-300)
        down, up = (
            response.values * f * (1 + (each / typical).clip(-1, 1))
            for f, each in ((rate.down, shift.down), (rate.up, shift.up))
        )
        varied[nuisance] = gross.varied(nuisance)[0] - down, gross.varied(nuisance)[1] - up
    net = gross.values - response.values

    def part(sign: int, variances: Floats) -> Template:
        factors = np.where(sign * net > 0, sign, 0.0)
        nominal = Template(gross.edges, net * factors, variances * abs(factors))
        if nominal.total <= _NEGLIGIBLE * abs(net).sum():
            return nominal.scaled(0)
        # A variation may fill a bin in which the nominal signal has no events.
        factors[net == 0] = max(sign, 0)
        return from_varied(nominal, {key: (down * factors, up * factors) for key, (down, up) in varied.items()})

    return part(1, gross.variances + response.variances), part(-1, 0 * net)


def is_noise(shift: Shift) -> bool:
    """Test whether a variation's shape is only the noise of the simulated events.

    Args:
        shift: The changes Δ of the bins, and their variances σ² from that noise.

    Returns:
        Whether χ² = Σ Δ²/σ², averaged over the two sides, has a p-value above 0.1.
    """
    if shift.noise is None or not (noisy := shift.noise > 0).any():
        return False
    chi2 = np.mean([np.sum(side[noisy] ** 2 / shift.noise[noisy]) for side in (shift.down, shift.up)])
    return bool(chdtrc(noisy.sum(), chi2) > _NOISE)


def _filled(channel: Channel, samples: SignalRegion, binning: Binning, responses: Mapping[str, Template]) -> Channel:
    pruned: list[tuple[str, Nuisance]] = []

    def without_noise(name: str, template: Template) -> Template:
        noise = [nuisance for nuisance, shift in template.shapes.items() if is_noise(shift)]
        pruned.extend((name, each) for each in noise if abs(template.shapes[each].linear).max() > 1e-6 * template.total)
        return replace(template, shapes={key: each for key, each in template.shapes.items() if key not in noise})

    backgrounds = {name: without_noise(name, each) for name, each in samples.background_templates(binning).items()}
    signals, absorbed = {}, {}
    for name, events in samples.signals.items():
        signals[name] = without_noise(name, samples.variations.get(name, Variations()).template(events, binning))
        if name in responses:
            signals[name], absorbed[name] = net_signal(
                signals[name], responses[name], samples.control_rates.get(name, {})
            )
    observed = None if samples.observed is None else binning.fill(samples.observed)
    return replace(
        channel, backgrounds=backgrounds, signals=signals, absorbed=absorbed, observed=observed, pruned=tuple(pruned)
    )


def _times(template: Template, shares: Floats) -> Template:
    return Template(template.edges, template.values * shares, template.variances * shares)
