"""The likelihood of a pyhf workspace, and its maximum.

pyhf reads the workspace and defines the parameters. It differentiates numerically, one parameter at a time, so
the same likelihood is evaluated here with exact derivatives. benchmarks/limits.py compares the two.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import kl_div

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.fit.expectation import Expectation, Templates
from coffea_abcdnn.fit.newton import minimise, solve
from coffea_abcdnn.fit.strength import lowest_strength

__all__ = ["Data", "Fit", "Likelihood"]

_ROUNDING = 1e-3  # times √b: the width ε over which an expected count stops at zero. It adds 1e-6 events to a bin


@dataclass(frozen=True)
class Data:
    """What a fit is fitted to.

    Args:
        counts: The events in each bin.
        centres: For each parameter, the value that its constraint prefers: its global observable.
    """

    counts: Floats
    centres: Floats


@dataclass(frozen=True)
class Fit:
    """A maximum of the likelihood.

    Args:
        parameters: The value of each parameter.
        deviance: −2 ln(L / L_saturated) there.
    """

    parameters: Floats
    deviance: float


class Likelihood:
    """The HistFactory likelihood, as its deviance from the saturated model:

        D = Σ_bins 2 (λ − n + n ln(n / λ)) + Σ_Gaussian (θ − θ₀)² / σ² + Σ_Poisson 2 (θ − θ₀ + θ₀ ln(θ₀ / θ)) / σ².

    An expected count λ stops at zero, since a bin without data would reward a negative one. μ has no upper
    bound, and `lowest_strength` as its lower one, whatever the workspace says.

    Args:
        specification: A pyhf workspace. Its first measurement names the signal strength μ.

    Attributes:
        names: Each parameter's name, in pyhf's order.
        poi: The position of μ.
        widths: Each parameter's σ, which is infinite without a constraint.
        lower, upper: Each one's bounds. It is `floating` if they differ.
        channels: Each channel's slice of the bins.
        observed: The workspace's data.
        nominal: The parameters before any fit, with μ = 0.
        signals: The samples that μ scales.
        asimov: Whether the data are exactly the nominal background.
        unit: The error of μ from counting alone, (Σ s² / (b + 1))^(−1/2).
    """

    def __init__(self, specification: Mapping[str, Any]) -> None:
        workspace, config = _parsed(specification)
        self.templates = Templates(specification, config)
        self.names: list[str] = config.par_names
        self.poi: int = config.poi_index
        self.channels: dict[str, slice] = {
            channel["name"]: config.channel_slices[channel["name"]] for channel in specification["channels"]
        }
        self.nominal = np.array(config.suggested_init(), np.float64)
        self.nominal[self.poi] = 0
        centres, self.widths, self._poisson = _constraints(config)
        self.observed = Data(np.concatenate([workspace.observations[name] for name in config.channels]) * 1.0, centres)

        expectation = Expectation(self.templates, self.nominal)
        background, signal = expectation.counts, expectation.jacobian()[:, self.poi]
        _check(self.observed.counts, background, signal)
        scaled = self.templates.row_of[(self.templates.thetas == self.poi).any(axis=0)]
        self.signals = tuple(dict.fromkeys(self.templates.samples[row] for row in scaled))
        self.asimov = bool(np.allclose(self.observed.counts, background, rtol=1e-9))
        self.unit = float(np.sum(signal**2 / (np.abs(background) + 1))) ** -0.5
        self._rounding = _ROUNDING * np.sqrt(background.clip(min=1e-6))

        fixed = np.array(config.suggested_fixed(), bool)
        self.lower, self.upper = np.where(fixed, self.nominal, np.transpose(config.suggested_bounds()))
        self.lower[self.poi], self.upper[self.poi] = lowest_strength(background, signal, ignoring=0.01), np.inf
        self.floating = self.lower < self.upper

    def fit(self, data: Data, fixed: Mapping[int, float] | None = None, *starts: Floats) -> Fit:
        """Maximise the likelihood.

        Args:
            data: What to fit.
            fixed: The values at which to hold parameters, by position.
            starts: The points to start from, by default the nominal one. The best result counts.

        Returns:
            The best parameters and their deviance.

        Raises:
            InputError: If the fit converges from none of the starts.
        """
        lower, upper = self.lower.copy(), self.upper.copy()
        for position, value in (fixed or {}).items():
            lower[position] = upper[position] = value
        cost, derivatives = partial(self.deviance, data=data), partial(self.derivatives, data=data)
        minima = [minimise(cost, derivatives, start, lower, upper) for start in starts or (self.nominal,)]
        if not any(minima):
            raise InputError("The fit did not converge: the data are far from anything that the model can describe.")
        return min((Fit(*each) for each in minima if each), key=lambda fit: fit.deviance)

    def expected(self, parameters: Floats) -> Data:
        """The Asimov data set of a point: the data whose best fit it is.

        Args:
            parameters: The value of each parameter.

        Returns:
            The expected counts, with each constraint centred on its parameter.
        """
        return Data(self._positive(Expectation(self.templates, parameters).counts)[0], parameters)

    def toy(self, expected: Data, random: np.random.Generator) -> Data:
        """Draw a pseudo-experiment.

        Args:
            expected: Its mean.
            random: The source of random numbers.

        Returns:
            Poisson counts, and each constraint's centre drawn from that constraint.
        """
        widths = np.where(self.floating & np.isfinite(self.widths), self.widths, 0.0)
        centres, counted = random.normal(expected.centres, widths), self._poisson & self.floating
        centres[counted] = random.poisson(expected.centres[counted] / widths[counted] ** 2) * widths[counted] ** 2
        return Data(random.poisson(expected.counts).astype(np.float64), centres)

    def deviance(self, parameters: Floats, data: Data) -> float:
        """D, which is −2 ln L up to a constant of the data.

        Args:
            parameters: The value of each parameter.
            data: What is fitted.

        Returns:
            D, which is zero for a perfect fit.
        """
        poisson = 2 * kl_div(data.centres, parameters)
        constraints = np.where(self._poisson, poisson, (parameters - data.centres) ** 2) @ self.widths**-2
        return float(2 * kl_div(data.counts, self.expected(parameters).counts).sum() + constraints)

    def derivatives(self, parameters: Floats, data: Data) -> tuple[Floats, Floats, Floats]:
        """Differentiate D.

        Args:
            parameters: The value of each parameter.
            data: What is fitted.

        Returns:
            The gradient, the Hessian, and a positive scale for the Hessian's diagonal.
        """
        expectation = Expectation(self.templates, parameters)
        jacobian = expectation.jacobian()
        counts, root = self._positive(expectation.counts)
        first = 2 * (counts - data.counts) / root  # ∂D/∂λ, before λ is made positive
        second = 2 * data.counts / root**2 * expectation.counts / root + 4 * self._rounding**2 / root**3
        thetas, precisions = np.where(self._poisson, parameters, 1.0), self.widths**-2
        gradient = first @ jacobian + 2 * precisions * (parameters - data.centres) / thetas
        constraints = 2 * precisions * np.where(self._poisson, data.centres / thetas**2, 1.0)
        hessian = (jacobian.T * second) @ jacobian + expectation.curvature(first) + np.diag(constraints)
        scale = (np.abs(second) + 1 / (counts + 1)) @ jacobian**2 + constraints
        return gradient, hessian, np.where(scale > 0, scale, 1.0)

    def covariance(self, fit: Fit, data: Data, fixed: tuple[int, ...] = ()) -> Floats:
        """V = 2 H⁻¹, from the Hessian H of D.

        Args:
            fit: A maximum.
            data: What was fitted.
            fixed: The positions of the parameters that the fit held.

        Returns:
            V, with zeros for a parameter that is fixed or on a bound.
        """
        _, hessian, scale = self.derivatives(fit.parameters, data)
        inside = np.minimum(fit.parameters - self.lower, self.upper - fit.parameters) > 1e-3 / np.sqrt(scale)
        inside[list(fixed)] = False
        covariance, block = np.zeros_like(hessian), np.ix_(inside, inside)
        covariance[block] = solve(hessian[block], 2 * np.eye(inside.sum()), scale[inside])
        return covariance

    def _positive(self, counts: Floats) -> tuple[Floats, Floats]:
        """max(λ, 0) with a rounded corner, (λ + √(λ² + 4ε²)) / 2, and that root."""
        root = np.hypot(counts, 2 * self._rounding)
        return np.maximum(counts, 0) + 2 * self._rounding**2 / (root + np.abs(counts)), root


def _parsed(specification: Mapping[str, Any]) -> tuple[Any, Any]:
    """pyhf's workspace, and the configuration of its model."""
    import pyhf

    errors = [getattr(pyhf.exceptions, name) for name in pyhf.exceptions.__all__]
    try:
        workspace = pyhf.Workspace(specification)
        config = workspace.model(measurement_name=workspace.measurement_names[0], validate=False).config
    except (*errors, AttributeError, ValueError) as cause:
        raise InputError(f"This is not a pyhf workspace: {str(cause).strip().splitlines()[0]}") from cause
    if config.poi_name is None:
        raise InputError("The workspace names no parameter of interest.")
    if missing := [name for name in config.channels if name not in workspace.observations]:
        raise InputError(f"The workspace has no data for the channel {missing[0]!r}.")
    return workspace, config


def _constraints(config: Any) -> tuple[Floats, Floats, Any]:
    """Each parameter's θ₀ and σ, and whether its constraint is a Poisson's."""
    centres, widths, poisson = np.zeros(config.npars), np.full(config.npars, np.inf), np.zeros(config.npars, bool)
    for name in config.auxdata_order:
        constraint, positions = config.param_set(name), config.par_slice(name)
        centres[positions] = np.divide(constraint.auxdata, getattr(constraint, "factors", 1.0))
        widths[positions], poisson[positions] = constraint.width(), constraint.pdf_type == "poisson"
    return centres, widths, poisson


def _check(counts: Floats, background: Floats, signal: Floats) -> None:
    if counts.shape != background.shape:
        raise InputError(f"The workspace has {len(background)} bins, and data for {len(counts)}.")
    if not np.isfinite([counts, background, signal]).all():
        raise InputError("The workspace holds a number that is not finite, or a `normsys` that is not positive.")
    if (counts < 0).any():
        raise InputError("The data have a negative count, which no Poisson distribution gives.")
    if not (signal > 0).any():
        raise InputError("The signal has no events in any bin.")
