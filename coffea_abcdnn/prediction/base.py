"""What every method returns."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from coffea_abcdnn.columns import Columns
from coffea_abcdnn.prediction.template import Binning, Template

__all__ = ["Closure", "Estimate", "Prediction", "Shape", "Yield"]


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
        """Contents of any positive sum, their variances, and shape variations. No rates."""


@dataclass(frozen=True)
class Prediction:
    """The background in one region: weighted events, a yield and named variations."""

    total: Yield
    shape: Shape

    def template(self, binning: Binning) -> Template:
        template = self.shape.template(binning)
        return replace(template.scaled(self.total.value / template.values.sum()), rates=self.total.rates)


@dataclass(frozen=True)
class Closure:
    """A region predicted without its own data, and those data less the known backgrounds."""

    region: str
    prediction: Prediction
    observed: Columns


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
