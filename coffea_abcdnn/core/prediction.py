"""What every method returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from coffea_abcdnn.core.binning import default_binning
from coffea_abcdnn.core.columns import Columns, Floats, scaled, weights
from coffea_abcdnn.core.template import Binning, Observable, Template, stacked_hist

if TYPE_CHECKING:
    from hist import Hist
    from hist.axis import Integer, Regular, Variable

__all__ = ["Axis", "Closure", "Estimate", "EventShape", "Prediction", "Shape", "Yield"]

Axis: TypeAlias = "Regular | Variable | Integer | Sequence[float] | Floats | int | None"


@dataclass(frozen=True)
class Yield:
    """A number of events, and the signed relative +1σ shift from each nuisance parameter."""

    value: float
    rates: Mapping[str, float] = field(default_factory=dict)

    @property
    def error(self) -> float:
        return abs(self.value) * math.hypot(*self.rates.values())


class Shape(ABC):
    """A method's way to bin any observable. Subclasses are frozen dataclasses of plain data."""

    @abstractmethod
    def events(self) -> Columns:
        """The nominal events, with weights of any positive sum."""

    @abstractmethod
    def template(self, binning: Binning) -> Template:
        """Contents of any positive sum, their variances, spread and shape variations. No rates."""

    def shared_noise(self, binning: Binning, observed: Columns) -> Floats | None:
        """Cov(contents[i], observed[j]), for a closure's shape made from the events it is compared with."""
        return None


@dataclass(frozen=True)
class EventShape(Shape):
    """Independent weighted events, uncertain by their own statistics alone."""

    table: Columns

    def events(self) -> Columns:
        return self.table

    def template(self, binning: Binning) -> Template:
        return binning.fill(self.table)


@dataclass(frozen=True)
class Prediction:
    """The background in one region: weighted events, a yield and named variations."""

    total: Yield
    shape: Shape

    def events(self) -> Columns:
        """The predicted events. Their `weight` sums to the yield."""
        events = self.shape.events()
        return scaled(events, self.total.value / weights(events).sum())

    def template(self, binning: Binning) -> Template:
        """The binned prediction, with every uncertainty as a named variation or a bin variance."""
        template = self.shape.template(binning)
        return replace(template.scaled(self.total.value / template.total), rates=self.total.rates).reduced()

    def hist(self, observable: Observable, axis: Axis = None) -> "Hist[Any]":
        """A histogram with the axes `variation` ("nominal", NAMEUp, NAMEDown) and the observable.

        `observable` is a column's name or a function of the columns. `axis` is a `hist` axis, bin
        edges, a number of bins or None to choose. Underflow and overflow fold into the outer bins.
        """
        return self.binned(self.binning(observable, axis))

    def binned(self, binning: Binning) -> "Hist[Any]":
        variations = self.template(binning).variations()
        return stacked_hist(binning, ("variation",), {(name,): each for name, each in variations.items()})

    def binning(self, observable: Observable, axis: Axis = None) -> Binning:
        if axis is None or isinstance(axis, int):
            return default_binning(observable, self.shape.events(), bins=axis)
        return Binning(observable, np.asarray(getattr(axis, "edges", axis)), getattr(axis, "label", ""))


@dataclass(frozen=True)
class Closure:
    """A region predicted without its own data, and those data less the known backgrounds.

    `tests_yield` is False where this region's yield needs a cruder formula than the signal region's,
    so that its error would say nothing about the signal region.
    """

    region: str
    prediction: Prediction
    observed: Columns
    tests_yield: bool = True


@dataclass(frozen=True)
class Estimate:
    """A method's whole answer, before validation.

    `fitted` is the model in each control region, by label, and `source` the events that it starts
    from: both are for plots alone, as are the method's own `diagnostics`.
    """

    predictions: Mapping[str, Prediction]
    closures: tuple[Closure, ...] = ()
    fitted: Mapping[str, Columns] = field(default_factory=dict)
    source: Columns | None = None
    diagnostics: object = None
