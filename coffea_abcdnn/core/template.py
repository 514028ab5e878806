"""One observable, binned, with its named uncertainties."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, column, length, weights
from coffea_abcdnn.core.covariance import eigen_variations
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import SIDES, STATISTICS, Nuisance, Rate, Shift

if TYPE_CHECKING:
    import hist

__all__ = ["MAX_BINS", "Binning", "Observable", "Template", "Unrolled", "stacked_hist", "variations_hist"]

MAX_BINS = 1000

Observable = str | Callable[[Columns], Array]
"""A column's name, or a function of the columns."""


@dataclass(frozen=True)
class Unrolled:
    """Two dimensions in one row of bins: all bins of the inner observable, for each bin of the outer one in turn.

    Args:
        slices: Each bin of the outer observable, in words.
        edges: The bin edges of the inner one.
    """

    slices: tuple[str, ...]
    edges: tuple[float, ...]


@dataclass(frozen=True)
class Binning:
    """An observable and its bins.

    Args:
        observable: A column's name, or a function from a table of columns to one number for each event.
        edges: The increasing bin edges. Underflow and overflow fold into the outer bins.
        label: The axis title; by default the column's name.
        unrolled: For figures, if the observable is the number of a bin in two dimensions. The label is then that of
            the inner dimension.
    """

    observable: Observable
    edges: Floats
    label: str = ""
    unrolled: Unrolled | None = None

    def __post_init__(self) -> None:
        edges = np.asarray(self.edges, np.float64)
        if edges.ndim != 1 or not 2 <= len(edges) <= MAX_BINS + 1 or not (np.diff(edges) > 0).all():
            raise InputError(f"Bin edges must increase, and give between 1 and {MAX_BINS} bins.")
        object.__setattr__(self, "edges", edges)

    @property
    def size(self) -> int:
        """The number of bins."""
        return len(self.edges) - 1

    @property
    def name(self) -> str:
        """The column's or the derived observable's name, or "observable" for a plain function."""
        return self.observable if isinstance(self.observable, str) else getattr(self.observable, "name", "observable")

    @property
    def title(self) -> str:
        """The axis title."""
        return self.label or self.name

    def values(self, table: Columns) -> Array:
        """Compute the observable.

        Args:
            table: Events, as columns by name.

        Returns:
            Its value for each.
        """
        observable = self.observable
        values = np.asarray(column(table, observable) if isinstance(observable, str) else observable(table))
        if values.shape != (length(table),):
            raise InputError(f"An observable must give one number an event, not an array of shape {values.shape}.")
        if missing := int(np.isnan(values).sum()):
            raise InputError(f"The observable is NaN for {missing} events, which no bin can hold.")
        return values

    def index(self, table: Columns) -> Array:
        """Sort events into the bins.

        Args:
            table: Events, as columns by name.

        Returns:
            Each one's bin, counted from zero.
        """
        return np.searchsorted(self.edges[1:-1], self.values(table), "right")

    def fill(self, table: Columns) -> "Template":
        """Make a plain histogram.

        Args:
            table: Events, as columns by name.

        Returns:
            Σw in each bin, with Σw² as its variance.
        """
        index, weight = self.index(table), weights(table)
        sums, squares = (np.bincount(index, w, self.size).astype(np.float64) for w in (weight, weight**2))
        return Template(self.edges, sums, squares)


@dataclass(frozen=True)
class Template:
    """Bin contents and their uncertainty, in parts that never overlap.

    Args:
        edges: The bin edges.
        values: The contents.
        variances: The variances that are independent between bins.
        shapes: Each nuisance parameter's shift of the contents at fixed total.
        rates: Each one's factors on the total. A parameter may be in both.
        stat_covariance: A statistical covariance at fixed total. Closure tests use it whole; `reduced` turns it
            into what a fit can take.
        replicas: The number of replicas that this covariance is estimated from, or 0 if it is exact.
        named_variances: Parts of `variances` that the budget lists apart from the statistics, by source.
    """

    edges: Floats
    values: Floats
    variances: Floats
    shapes: Mapping[Nuisance, Shift] = field(default_factory=dict)
    rates: Mapping[Nuisance, Rate] = field(default_factory=dict)
    stat_covariance: Floats | None = None
    replicas: int = 0
    named_variances: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def total(self) -> float:
        return float(self.values.sum())

    @property
    def nuisances(self) -> list[Nuisance]:
        return list(dict.fromkeys([*self.shapes, *self.rates]))

    def shifts(self) -> dict[Nuisance, Floats]:
        """Each nuisance parameter's whole +1σ shift of the contents, to first order."""
        shifts = {
            each: self.values * (self.rates[each].relative if each in self.rates else 0) for each in self.nuisances
        }
        return shifts | {each: shifts[each] + shift.linear for each, shift in self.shapes.items()}

    def varied(self, nuisance: Nuisance) -> tuple[Floats, Floats]:
        """The contents with one nuisance parameter at −1σ and at +1σ."""
        shift, rate = self.shapes.get(nuisance, Shift.symmetric(0 * self.values)), self.rates.get(nuisance, Rate(1, 1))
        return (self.values + shift.down) * rate.down, (self.values + shift.up) * rate.up

    def covariance(self, *, rates: bool = True) -> Floats:
        """Between bins; with `rates=False`, of the shape alone."""
        own = self if rates else replace(self, rates={})
        shifts = np.reshape(list(own.shifts().values()), (-1, len(self.values)))
        statistical = 0.0 if self.stat_covariance is None else self.stat_covariance
        return np.asarray(np.diag(self.variances) + shifts.T @ shifts + statistical, np.float64)

    def errors(self, *, rates: bool = True) -> Floats:
        """Each bin's whole error; with `rates=False`, at fixed total."""
        return np.sqrt(np.diag(self.covariance(rates=rates)))

    def budget(self) -> dict[str, Floats]:
        """Each source's part of the bins' variance at fixed total."""
        own = self.reduced()
        parts = {STATISTICS.source: own.variances - sum(own.named_variances.values()), **own.named_variances}
        for nuisance, shift in own.shapes.items():
            parts[nuisance.source] = parts.get(nuisance.source, 0.0) + shift.linear**2
        return parts

    def scaled(self, factor: float) -> "Template":
        return replace(
            self,
            values=self.values * factor,
            variances=self.variances * factor**2,
            shapes={nuisance: shift.scaled(factor) for nuisance, shift in self.shapes.items()},
            stat_covariance=None if self.stat_covariance is None else self.stat_covariance * factor**2,
            named_variances={name: part * factor**2 for name, part in self.named_variances.items()},
        )

    def without(self, source: str) -> "Template":
        """Without the nuisance parameters and the named variances of one `source` of uncertainty."""
        named = dict(self.named_variances)
        return replace(
            self,
            variances=(self.variances - named.pop(source, 0.0)).clip(min=0),
            shapes={key: each for key, each in self.shapes.items() if key.source != source},
            rates={key: each for key, each in self.rates.items() if key.source != source},
            named_variances=named,
        )

    def reduced(self) -> "Template":
        """With `stat_covariance` as the shapes stat_0, stat_1, ... and the rest of it in the bin variances."""
        if self.stat_covariance is None:
            return self
        shifts, rest = eigen_variations(self.stat_covariance)
        shapes = {STATISTICS.component(rank): Shift.symmetric(shift) for rank, shift in enumerate(shifts)}
        return replace(
            self, variances=self.variances + rest, shapes={**shapes, **self.shapes}, stat_covariance=None, replicas=0
        )

    def variations(self) -> dict[str, "Template"]:
        """As plain histograms: "nominal", and NAMEUp and NAMEDown for each nuisance parameter."""
        own = self.reduced()
        contents = {"nominal": own.values}
        for nuisance in own.nuisances:
            contents |= reversed([*zip((nuisance.name + side for side in SIDES), own.varied(nuisance), strict=True)])
        return {name: Template(own.edges, values, own.variances) for name, values in contents.items()}


def variations_hist(binning: Binning, template: Template) -> "hist.Hist[Any]":
    """A template as a histogram with the axes `variation` and the observable."""
    return stacked_hist(binning, ("variation",), {(name,): each for name, each in template.variations().items()})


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
