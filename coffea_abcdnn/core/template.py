"""One observable, binned, with its named uncertainties."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, column, length, weights
from coffea_abcdnn.core.covariance import eigen_variations
from coffea_abcdnn.core.errors import InputError

if TYPE_CHECKING:
    import hist

__all__ = ["MAX_BINS", "Binning", "Observable", "Template", "source_label", "source_of", "stacked_hist"]

MAX_BINS = 1000
_SOURCES = {
    "stat": "Statistics",
    "extrapolation": "Extrapolation",
    "nonclosure": "Non-closure",
    "mixing_bias": "Mixing bias",
    "mixing_alpha": "Mixing α",
    "total": "Total",
}

Observable = str | Callable[[Columns], Array]
"""A column's name, or a function of the columns."""


@dataclass(frozen=True)
class Binning:
    """An observable and its bin edges. Underflow and overflow fold into the outer bins."""

    observable: Observable
    edges: Floats
    label: str = ""

    def __post_init__(self) -> None:
        edges = np.asarray(self.edges, np.float64)
        if edges.ndim != 1 or not 2 <= len(edges) <= MAX_BINS + 1 or not (np.diff(edges) > 0).all():
            raise InputError(f"Bin edges must increase, and give between 1 and {MAX_BINS} bins.")
        object.__setattr__(self, "edges", edges)

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    @property
    def name(self) -> str:
        return self.observable if isinstance(self.observable, str) else "observable"

    @property
    def title(self) -> str:
        return self.label or self.name

    def values(self, table: Columns) -> Array:
        observable = self.observable
        values = np.asarray(column(table, observable) if isinstance(observable, str) else observable(table))
        if values.shape != (length(table),):
            raise InputError(f"An observable must give one number an event, not an array of shape {values.shape}.")
        if missing := int(np.isnan(values).sum()):
            raise InputError(f"The observable is NaN for {missing} events, which no bin can hold.")
        return values

    def index(self, table: Columns) -> Array:
        return np.searchsorted(self.edges[1:-1], self.values(table), "right")

    def fill(self, table: Columns) -> "Template":
        """The plain histogram: Σw, with Σw² as its variance."""
        index, weight = self.index(table), weights(table)
        sums, squares = (np.bincount(index, w, self.size).astype(np.float64) for w in (weight, weight**2))
        return Template(self.edges, sums, squares)


@dataclass(frozen=True)
class Template:
    """Bin contents and their uncertainty, in parts that never overlap.

    `variances` are independent between bins. Each of `shapes` is the +1σ shift of the contents
    at fixed total, and each of `rates` the signed relative +1σ shift of the total. A name that
    is in both is one nuisance parameter.

    `spread` is a statistical covariance at fixed total, estimated from `members` replicas, or
    exact if that is 0. Closure tests use it whole; `reduced` turns it into what a fit can take.
    `named_variances` are parts of `variances` that the budget lists apart from the statistics.
    """

    edges: Floats
    values: Floats
    variances: Floats
    shapes: Mapping[str, Floats] = field(default_factory=dict)
    rates: Mapping[str, float] = field(default_factory=dict)
    spread: Floats | None = None
    members: int = 0
    named_variances: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return float(self.values.sum())

    def shifts(self) -> dict[str, Floats]:
        """Each nuisance parameter's whole +1σ shift of the contents, to first order."""
        names = dict.fromkeys([*self.shapes, *self.rates])
        return {name: self.shapes.get(name, 0.0) + self.rates.get(name, 0.0) * self.values for name in names}

    def varied(self, name: str, sign: int) -> Floats:
        """The contents with one nuisance parameter at ±1σ. Rates are log-normal, so totals stay positive."""
        rate = sign * self.rates.get(name, 0.0)
        return (self.values + sign * self.shapes.get(name, 0.0)) * (1 + rate if rate > 0 else 1 / (1 - rate))

    def covariance(self, *, rates: bool = True) -> Floats:
        """Between bins; with `rates=False`, of the shape alone."""
        shifts = np.reshape(list((self.shifts() if rates else self.shapes).values()), (-1, len(self.values)))
        spread = 0.0 if self.spread is None else self.spread
        return np.asarray(np.diag(self.variances) + shifts.T @ shifts + spread, np.float64)

    def errors(self, *, rates: bool = True) -> Floats:
        return np.sqrt(np.diag(self.covariance(rates=rates)))

    def budget(self) -> dict[str, Floats]:
        """Each source's part of the bins' shape variance, with everything statistical as "stat"."""
        own = self.reduced()
        parts = {"stat": own.variances - sum(own.named_variances.values()), **own.named_variances}
        for name, shift in own.shapes.items():
            parts[source_of(name)] = parts.get(source_of(name), 0.0) + shift**2
        return parts

    def scaled(self, factor: float) -> "Template":
        return replace(
            self,
            values=self.values * factor,
            variances=self.variances * factor**2,
            shapes={name: shift * factor for name, shift in self.shapes.items()},
            spread=None if self.spread is None else self.spread * factor**2,
            named_variances={name: part * factor**2 for name, part in self.named_variances.items()},
        )

    def reduced(self) -> "Template":
        """With `spread` as the shapes stat_0, stat_1, ... and the rest of it in the bin variances."""
        if self.spread is None:
            return self
        shifts, rest = eigen_variations(self.spread)
        shapes = {**{f"stat_{rank}": shift for rank, shift in enumerate(shifts)}, **self.shapes}
        return replace(self, variances=self.variances + rest, shapes=shapes, spread=None, members=0)

    def variations(self) -> dict[str, "Template"]:
        """As plain histograms: "nominal", and NAMEUp and NAMEDown for each nuisance parameter."""
        own = self.reduced()
        contents = {"nominal": own.values}
        for name in own.shifts():
            contents |= {f"{name}Up": own.varied(name, 1), f"{name}Down": own.varied(name, -1)}
        return {name: Template(own.edges, values, own.variances) for name, values in contents.items()}


def stacked_hist(
    binning: Binning, axes: tuple[str, ...], templates: Mapping[tuple[str, ...], Template]
) -> "hist.Hist[Any]":
    """One histogram with a category axis for each part of the keys, then the observable's."""
    import hist

    categories = [
        hist.axis.StrCategory(list(dict.fromkeys(key[part] for key in templates)), name=name, overflow=False)
        for part, name in enumerate(axes)
    ]
    name = binning.name + "_" * (binning.name in (*axes, "sample", "threads", "weight"))  # hist reserves these
    last = hist.axis.Variable(binning.edges, name=name, label=binning.title, flow=False)
    result = hist.Hist(*categories, last, storage=hist.storage.Weight())
    for key, template in templates.items():
        at = tuple(axis.index(part) for axis, part in zip(categories, key, strict=True))
        result.view()["value"][at], result.view()["variance"][at] = template.values, template.variances
    return result


def source_of(nuisance: str) -> str:
    """The source that a numbered parameter, such as stat_2, is one component of. Any other is its own."""
    found = re.fullmatch(r"(stat|extrapolation|mixing_[a-z]+)_\d+", nuisance)
    return found[1] if found else nuisance


def source_label(source: str) -> str:
    """A source of uncertainty in words."""
    return (
        f"{source.removeprefix('norm_')} normalisation" if source.startswith("norm_") else _SOURCES.get(source, source)
    )
