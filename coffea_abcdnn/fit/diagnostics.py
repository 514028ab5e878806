"""What a review asks of a fit: its goodness, the pulls, the impacts and the post-fit distributions."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.fit.about import Axis
from coffea_abcdnn.fit.asymptotics import Profile
from coffea_abcdnn.fit.expectation import Expectation
from coffea_abcdnn.fit.hypotheses import hypothesis
from coffea_abcdnn.fit.inference import Measurement, infer
from coffea_abcdnn.fit.likelihood import Data, Fit, Likelihood
from coffea_abcdnn.validation.verdict import p_text

__all__ = ["Goodness", "Impact", "PostFit", "Pull", "Review", "goodness_of_fit", "impacts", "pulls", "review"]

_MOST_IMPACTS = 20
_FEW_EVENTS = 5  # expected in a bin, below which the deviance is not χ²-distributed
_TOYS = 200


@dataclass(frozen=True)
class Goodness:
    """The saturated-model test of a fit.

    Attributes:
        deviance: −2 ln(L / L_saturated) at the best fit.
        degrees: The bins, less the parameters without a constraint.
        p_value: The chance of a larger deviance. None without degrees of freedom.
        toys: The number of toys that it comes from, or 0 if from the χ² distribution.
    """

    deviance: float
    degrees: int
    p_value: float | None
    toys: int = 0

    @property
    def text(self) -> str:
        """The p-value for a reader. If no toy fitted worse than the data, it is only a bound."""
        if self.p_value is None:
            return "–"
        return "≤ " * (bool(self.toys) and self.p_value < 1.5 / (1 + self.toys)) + p_text(self.p_value)


@dataclass(frozen=True)
class Pull:
    """A nuisance parameter after a fit, in units of its constraint's width σ₀.

    Attributes:
        value: (θ̂ − θ₀) / σ₀.
        error: σ̂ / σ₀, which is below 1 where the data constrain it.
    """

    value: float
    error: float


@dataclass(frozen=True)
class Impact:
    """How far a nuisance parameter moves the signal strength.

    Attributes:
        pull: The parameter after the fit.
        down: The change of μ̂ when it is held at θ̂ − σ̂ and all others are fitted again.
        up: The same at θ̂ + σ̂.
    """

    pull: Pull
    down: float
    up: float


@dataclass(frozen=True)
class PostFit:
    """One channel after the background-only fit.

    Attributes:
        axis: Its observable, or for a bare workspace the bin numbers.
        data: The counts, or None if they are Asimov data.
        backgrounds: Each sample's fitted contents.
        errors: The error of their sum, √diag(J V Jᵀ) with J = ∂λ/∂θ and the fit's covariance V.
        total_error: The error of their sum over the bins too.
        prefit: Their sum before the fit.
        with_signal: Signal and background in the fit that `Review.impacts` describe.
    """

    axis: Axis
    data: Floats | None
    backgrounds: Mapping[str, Floats]
    errors: Floats
    total_error: float
    prefit: Floats
    with_signal: Floats


@dataclass(frozen=True)
class Review:
    """The diagnostics of one signal hypothesis.

    Attributes:
        signal: Its name.
        measurement: Its strength, limits and significance.
        goodness: That of the background-only fit, whose p-value is the data's. None on Asimov data.
        goodness_with_signal: That of the fit with μ free. None on Asimov data.
        pulls: After the background-only fit, by name. The bins' own statistical factors are left out.
        pulls_with_signal: The same with μ free.
        impacts: The largest, in falling order, among all nuisance parameters.
        injected: None if the impacts are those of the data. Otherwise they are of Asimov data with a signal of this
            strength, the expected limit: without a signal, its own uncertainties would show no impact.
        channels: The post-fit distributions.
    """

    signal: str
    measurement: Measurement
    goodness: Goodness | None
    goodness_with_signal: Goodness | None
    pulls: Mapping[str, Pull]
    pulls_with_signal: Mapping[str, Pull]
    impacts: Mapping[str, Impact]
    injected: float | None
    channels: Mapping[str, PostFit]


def review(location: str | os.PathLike[str], signal: str | None = None) -> Review:
    """Fit one signal hypothesis, and examine the fit.

    Args:
        location: A pyhf workspace, its folder, or the folder of a run or a combination.
        signal: The name of the hypothesis, where the folder has several.

    Returns:
        The measurement with its goodness of fit, pulls, impacts and post-fit distributions.
    """
    chosen = hypothesis(location, signal)
    likelihood, about, name = chosen.likelihood(), chosen.about, chosen.name
    with chosen.named_errors():
        measurement, profile = infer(likelihood, about)
        data, null, held = likelihood.observed, profile.at(0.0), (likelihood.poi,)
        ranked, injected = profile, None
        if measurement.asimov or profile.mu <= likelihood.lower[likelihood.poi]:  # on its bound, nothing moves μ̂
            median = measurement.expected_limits[2]
            injected = median if math.isfinite(median) else likelihood.unit
            ranked = Profile.asimov(likelihood, null, injected)
        covariance = likelihood.covariance(null, data, held)
        without = pulls(likelihood, null, data, covariance)
        free = pulls(likelihood, profile.best, data, likelihood.covariance(profile.best, data))
        named = [likelihood.names[at] for at in likelihood.templates.alphas if likelihood.names[at] in without]
        return Review(
            name,
            measurement,
            None if measurement.asimov else goodness_of_fit(likelihood, null, with_signal=False),
            None if measurement.asimov else goodness_of_fit(likelihood, profile.best, with_signal=True),
            {each: without[each] for each in named},
            {each: free[each] for each in named},
            impacts(ranked),
            injected,
            dict(_post_fit(likelihood, null, covariance, ranked.best, measurement)),
        )


def goodness_of_fit(likelihood: Likelihood, fit: Fit, *, with_signal: bool) -> Goodness:
    """Compare a fit with the saturated model, whose expectation is the data.

    The deviance follows χ² with (bins − free parameters) degrees of freedom. If a bin expects under five events,
    p = (1 + k) / (1 + N) instead, where k of N seeded toys about the fit have a larger deviance. A toy draws the
    counts and the centres of the constraints, and is fitted like the data.

    Args:
        likelihood: The model and its data.
        fit: The fit to those data.
        with_signal: Whether μ was free in it, or held at zero.

    Returns:
        The deviance and its p-value.
    """
    fixed = {} if with_signal else {likelihood.poi: 0.0}
    expected = likelihood.expected(fit.parameters)
    degrees = len(expected.counts) + len(fixed) - int(np.sum(np.isinf(likelihood.widths) & likelihood.floating))
    if degrees <= 0:
        return Goodness(fit.deviance, degrees, None)
    if expected.counts.min() >= _FEW_EVENTS:
        return Goodness(fit.deviance, degrees, float(chdtrc(degrees, fit.deviance)))
    random = np.random.default_rng(0)
    toys = (likelihood.fit(likelihood.toy(expected, random), fixed, fit.parameters) for _ in range(_TOYS))
    return Goodness(fit.deviance, degrees, (1 + sum(toy.deviance >= fit.deviance for toy in toys)) / (1 + _TOYS), _TOYS)


def pulls(likelihood: Likelihood, fit: Fit, data: Data, covariance: Floats) -> dict[str, Pull]:
    """(θ̂ − θ₀) / σ₀ and σ̂ / σ₀ of each constrained parameter.

    Args:
        likelihood: The model, which gives σ₀.
        fit: Gives θ̂.
        data: Gives θ₀.
        covariance: The fit's, which gives σ̂.

    Returns:
        The pulls by name.
    """
    values, errors = np.array([fit.parameters - data.centres, np.sqrt(np.diag(covariance))]) / likelihood.widths
    constrained = np.flatnonzero(np.isfinite(likelihood.widths) & likelihood.floating)
    return {likelihood.names[at]: Pull(float(values[at]), float(errors[at])) for at in constrained}


def impacts(profile: Profile, most: int = _MOST_IMPACTS) -> dict[str, Impact]:
    """Δμ̂ = μ̂(θ̂ ± σ̂) − μ̂, from two fits for each parameter.

    Args:
        profile: The data and their best fit.
        most: How many to fit. They are chosen by the first-order impact, cov(μ, θ) / σ̂.

    Returns:
        The impacts by name, the largest first.
    """
    likelihood, best = profile.likelihood, profile.best.parameters
    covariance = likelihood.covariance(profile.best, profile.data)
    errors, pulled = np.sqrt(np.diag(covariance)), pulls(likelihood, profile.best, profile.data, covariance)

    def moved(at: int, sign: int) -> float:
        value = np.clip(best[at] + sign * errors[at], likelihood.lower[at], likelihood.upper[at])
        return float(likelihood.fit(profile.data, {at: value}, best).parameters[likelihood.poi] - profile.mu)

    candidates = [at for at, name in enumerate(likelihood.names) if name in pulled and errors[at] > 0]
    leading = sorted(candidates, key=lambda at: -abs(covariance[likelihood.poi, at]) / errors[at])[:most]
    found = {likelihood.names[at]: Impact(pulled[likelihood.names[at]], moved(at, -1), moved(at, 1)) for at in leading}
    return dict(sorted(found.items(), key=lambda item: -abs(item[1].down) - abs(item[1].up)))


def _post_fit(
    likelihood: Likelihood, null: Fit, covariance: Floats, with_signal: Fit, measurement: Measurement
) -> Iterator[tuple[str, PostFit]]:
    templates = likelihood.templates
    fitted = Expectation(templates, null.parameters)
    jacobian = fitted.jacobian()
    prefit, both = (likelihood.expected(each).counts for each in (likelihood.nominal, with_signal.parameters))
    for name, bins in likelihood.channels.items():
        rows = templates.row_of[templates.bin_of == bins.start]
        samples = {templates.samples[row]: fitted.entries[templates.row_of == row] for row in rows}
        backgrounds = {key: values for key, values in samples.items() if key not in likelihood.signals}
        size, axis = bins.stop - bins.start, measurement.about.channels.get(name)
        if axis is None or (len(axis.edges) - 1) * max(1, len(axis.slices)) != size:
            axis = Axis(edges=[number + 0.5 for number in range(size + 1)], title="Bin")
        data = None if measurement.asimov else likelihood.observed.counts[bins]
        between = jacobian[bins] @ covariance @ jacobian[bins].T
        errors, total_error = np.sqrt(np.diag(between).clip(min=0)), math.sqrt(max(0.0, between.sum()))
        yield name, PostFit(axis, data, backgrounds, errors, total_error, prefit[bins], both[bins])
