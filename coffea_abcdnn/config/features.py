"""The settings of what is binned, fitted and drawn."""

import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_serializer, model_validator

from coffea_abcdnn.config.base import Listed, Name, Number, Positive, Section, Text, in_units
from coffea_abcdnn.core.binning import default_binning
from coffea_abcdnn.core.columns import Columns
from coffea_abcdnn.core.expressions import Expression
from coffea_abcdnn.core.template import MAX_BINS, Binning, Observable

__all__ = ["DerivedObservable", "Feature", "Figures", "Fit", "Formula"]

_Bins = Annotated[int, Field(ge=1, le=MAX_BINS)] | Annotated[list[Number], Field(max_length=MAX_BINS + 1)]

Formula = Annotated[str, Field(max_length=2000), AfterValidator(lambda text: Expression(text).text)]


class _Binned(Section):
    bins: _Bins | None = None
    range: tuple[Number, Number] | None = None
    label: str | None = None

    @model_validator(mode="after")
    def _check_bins(self) -> Self:
        if isinstance(self.bins, list) and (self.range or len(self.bins) < 2):
            raise ValueError("`bins` is a count, with or without a `range`, or else two or more edges.")
        for key, values in {"bins": self.bins, "range": self.range}.items():
            if isinstance(values, list | tuple) and not all(a < b for a, b in itertools.pairwise(values)):
                raise ValueError(f"`{key}` must increase.")
        return self

    def binning(self, observable: Observable, table: Columns, signals: Sequence[Columns] = ()) -> Binning:
        """What is left open is chosen from `table`, which must hold no blind data, and reaches the `signals`."""
        label = self.label or ""
        return default_binning(observable, table, bins=self.bins, range=self.range, label=label, signals=signals)


class Feature(_Binned):
    bounds: tuple[float | None, float | None] = (None, None)

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        low, high = self.bounds
        if not (-math.inf if low is None else low) < (math.inf if high is None else high):
            raise ValueError("`bounds` must increase.")
        return self


class DerivedObservable(_Binned):
    """Computed from the predicted events, in one of four ways. A bare text is an `expression`."""

    expression: Formula | None = None
    model: Text | None = None
    inputs: Listed[Name] = []
    output: int = -1
    function: Any = None
    axes: tuple[Name, Name] | None = None

    @model_validator(mode="before")
    @classmethod
    def _alone(cls, given: Any) -> Any:
        return {"expression": given} if isinstance(given, str) else {"function": given} if callable(given) else given

    @field_serializer("function")
    def _by_name(self, function: Any) -> Any:
        return getattr(function, "__name__", type(function).__name__) if callable(function) else function

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(each is not None for each in (self.expression, self.model, self.function, self.axes)) != 1:
            raise ValueError("An observable has one of `expression`, `model`, `function` and `axes`.")
        if bool(self.model) != bool(self.inputs) or ("output" in self.model_fields_set and not self.model):
            raise ValueError("A `model` needs its `inputs`, in order. They and `output` are for a model alone.")
        if self.function is not None and not (callable(self.function) or ":" in str(self.function)):
            raise ValueError("Give the `function`'s file and its name there, as tagger.py:score.")
        if self.axes and (self.bins or self.range):
            raise ValueError("Two `axes` take the bins of those two observables.")
        return self

    @property
    def needs(self) -> set[str]:
        """The columns that it is known to use."""
        return {*self.inputs, *(self.axes or ()), *(Expression(self.expression).names if self.expression else ())}


class Fit(Section):
    observable: Name | None = None
    selection: Formula | None = None


class Figures(Section):
    experiment: str | None = None
    energy: Annotated[Positive, in_units({"TeV": 1, "GeV": 1e-3})] | None = None
    signals: Listed[Name] | None = None
