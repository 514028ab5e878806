"""What every method returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from coffea_abcdnn.core.binning import default_binning
from coffea_abcdnn.core.columns import Columns, Floats, scaled, weights
from coffea_abcdnn.core.nuisance import Nuisance, Rate, Shift
from coffea_abcdnn.core.template import Binning, Observable, Template, variations_hist

if TYPE_CHECKING:
    from hist import Hist
    from hist.axis import Integer, Regular, Variable

__all__ = [
    "LEAST_FACTOR",
    "Axis",
    "Closure",
    "CombinedResponse",
    "Estimate",
    "Prediction",
    "Response",
    "Shape",
    "Yield",
    "shape_change",
]

Axis: TypeAlias = "Regular | Variable | Integer | Sequence[float] | Floats | int | None"

LEAST_FACTOR = 0.01
"""What a variation must leave of a total or of a bin, since the fitting tools interpolate their logarithms."""


@dataclass(frozen=True)
class Yield:
    """A number of events with its uncertainties.

    Args:
        value: The number.
        rates: Each nuisance parameter's factors on it.
    """

    value: float
    rates: Mapping[Nuisance, Rate] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<Yield {self.value:.6g} ± {self.error:.3g}>"

    @property
    def relative_errors(self) -> dict[str, float]:
        """The signed relative error from each nuisance parameter, by its name."""
        return {nuisance.name: rate.relative for nuisance, rate in self.rates.items()}

    @property
    def error(self) -> float:
        """All uncertainties, added in quadrature."""
        return abs(self.value) * math.hypot(*(rate.relative for rate in self.rates.values()))


class Shape(ABC):
    """A method's way to bin any observable. Subclasses are frozen dataclasses of plain data."""

    @abstractmethod
    def events(self) -> Columns:
        """Give the nominal events.

        Returns:
            A table whose weights have any positive sum.
        """

    @abstractmethod
    def template(self, binning: Binning) -> Template:
        """Bin the shape.

        Args:
            binning: The observable and its bins.

        Returns:
            Contents of any positive sum, with their variances, covariance and shape variations, but no rates.
        """

    def shared_noise(self, binning: Binning, observed: Columns) -> Floats | None:
        """Allow for a closure test whose prediction is made from the events that it is compared with.

        Args:
            binning: The observable and its bins.
            observed: Those events.

        Returns:
            Cov(contents[i], observed[j]), or None if the two are independent.
        """
        return None


class Response(ABC):
    """How a prediction changes under one `Perturbation` of its inputs. Subclasses are stored like shapes."""

    @property
    @abstractmethod
    def total(self) -> float:
        """The change of the yield, in events."""

    @abstractmethod
    def change(self, binning: Binning) -> Template:
        """The change of each bin in events, which sums to `total`, and the variance of its numerical noise."""


@dataclass(frozen=True)
class CombinedResponse(Response):
    """The response to a sum of perturbations, Σ factor × response, for these `terms`."""

    terms: tuple[tuple[float, Response], ...]

    @property
    def total(self) -> float:
        return math.fsum(factor * response.total for factor, response in self.terms)

    def change(self, binning: Binning) -> Template:
        parts = [response.change(binning).scaled(factor) for factor, response in self.terms]
        zeros = np.zeros(binning.size)
        return Template(binning.edges, sum((p.values for p in parts), zeros), sum((p.variances for p in parts), zeros))


@dataclass(frozen=True)
class Prediction:
    """The background in one region: weighted events, a yield and named variations.

    Args:
        total: The yield.
        shape: The method's way to bin any observable.
        responses: The response to each of `Samples.perturbations`, by the same key.
        systematics: The nuisance parameters that act through responses: the keys of those at −1σ and at +1σ.
        neighbours: For each control, a sample of the data in the nearest control regions along it. The farther the
            prediction lies from them, the more non-closure it is allowed.
    """

    total: Yield
    shape: Shape
    responses: Mapping[str, Response] = field(default_factory=dict)
    systematics: Mapping[Nuisance, tuple[str, str]] = field(default_factory=dict)
    neighbours: tuple[Columns, ...] = ()

    def with_systematics(self, systematics: Mapping[Nuisance, tuple[str, str]]) -> "Prediction":
        """Let further nuisance parameters act through the `responses`.

        Args:
            systematics: For each, the keys of its responses at −1σ and at +1σ.

        Returns:
            A copy, in which they enter the yield's uncertainty and every template.
        """
        value, rates = self.total.value, dict(self.total.rates)
        for nuisance, keys in systematics.items():
            if any(changes := [self.responses[key].total for key in keys]):
                rates[nuisance] = Rate(*(max(1 + change / value, LEAST_FACTOR) for change in changes))
        return replace(self, total=Yield(value, rates), systematics={**self.systematics, **systematics})

    def events(self) -> Columns:
        """Give the predicted events.

        Returns:
            A table whose `weight` sums to the yield.
        """
        events = self.shape.events()
        return scaled(events, self.total.value / weights(events).sum())

    def template(self, binning: Binning) -> Template:
        """Bin the prediction.

        Args:
            binning: The observable and its bins.

        Returns:
            The contents, with every uncertainty as a variation or a bin variance.
        """
        template = self.shape.template(binning)
        template = template.scaled(self.total.value / template.total)
        shapes = dict(template.shapes)
        for nuisance, keys in self.systematics.items():
            changes = (self.responses[key].change(binning).values for key in keys)
            shapes[nuisance] = Shift(*(shape_change(template.values, change) for change in changes))
        return replace(template, shapes=shapes, rates=self.total.rates).reduced()

    def hist(self, observable: Observable, axis: Axis = None) -> "Hist[Any]":
        """Bin the prediction. Underflow and overflow fold into the outer bins.

        Args:
            observable: A column's name, or a function of the columns.
            axis: A `hist` axis, the bin edges, a number of bins, or None to choose from the events.

        Returns:
            A histogram with the axes `variation` ("nominal", NAMEUp, NAMEDown) and the observable.
        """
        binning = self.binning(observable, axis)
        return variations_hist(binning, self.template(binning))

    def binning(self, observable: Observable, axis: Axis = None) -> Binning:
        """Choose bins as `hist` does.

        Args:
            observable: A column's name, or a function of the columns.
            axis: A `hist` axis, the bin edges, a number of bins, or None to choose from the events.

        Returns:
            The observable with its bins.
        """
        if axis is None or isinstance(axis, int):
            return default_binning(observable, self.shape.events(), bins=axis)
        return Binning(observable, np.asarray(getattr(axis, "edges", axis)), getattr(axis, "label", ""))


def shape_change(values: Floats, change: Floats) -> Floats:
    """What is left of a change of the contents once the total is restored: (v + Δ) Σv / Σ(v + Δ) − v."""
    varied = values + change
    return varied * values.sum() / varied.sum() - values if varied.sum() > 0 else np.zeros_like(values)


@dataclass(frozen=True)
class Closure:
    """A region predicted without its own data, and those data less the known backgrounds.

    Args:
        region: Its label.
        prediction: What the method predicts there.
        observed: Its data, with the known backgrounds at negative weight.
        tests_yield: False where its yield needs a cruder formula than the signal region's, so that its error would
            say nothing about the signal region.
        also_tested: Columns whose shapes are tested beside the features', such as a classifier's inputs.
        binning: An observable that is tested in its own bins too, as a fit sees it.
    """

    region: str
    prediction: Prediction
    observed: Columns
    tests_yield: bool = True
    also_tested: tuple[str, ...] = ()
    binning: Binning | None = None


@dataclass(frozen=True)
class Estimate:
    """A method's whole answer, before validation.

    Args:
        predictions: Each signal region's, by name.
        closures: The regions that were predicted without their own data, to test the method.
        fitted: For figures: the model's events in each control region, by label.
        source: For figures: the events that the model starts from.
        diagnostics: The method's own record, for its part of the report.
        reference: For figures: a simpler method's prediction of each feature, by signal region.
    """

    predictions: Mapping[str, Prediction]
    closures: tuple[Closure, ...] = ()
    fitted: Mapping[str, Columns] = field(default_factory=dict)
    source: Columns | None = None
    diagnostics: object = None
    reference: Mapping[str, Mapping[str, Template]] = field(default_factory=dict)
