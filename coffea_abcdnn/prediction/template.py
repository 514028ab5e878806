"""One observable, binned, with its named uncertainties."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from coffea_abcdnn.columns import Array, Columns, Floats, column, weights
from coffea_abcdnn.errors import InputError

__all__ = ["MAX_BINS", "Binning", "Observable", "Template"]

MAX_BINS = 1000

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

    def values(self, table: Columns) -> Array:
        named = isinstance(self.observable, str)
        values = np.asarray(column(table, self.observable) if named else self.observable(table))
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
    """Bin contents and their uncertainty, in three parts that never overlap.

    `variances` are independent between bins. Each of `shapes` is the +1σ shift of the contents
    at fixed total, and each of `rates` the signed relative +1σ shift of the total. A name that
    is in both is one nuisance parameter.
    """

    edges: Floats
    values: Floats
    variances: Floats
    shapes: Mapping[str, Floats] = field(default_factory=dict)
    rates: Mapping[str, float] = field(default_factory=dict)

    def shifts(self) -> dict[str, Floats]:
        """Each nuisance parameter's whole +1σ shift of the contents."""
        names = dict.fromkeys([*self.shapes, *self.rates])
        return {name: self.shapes.get(name, 0.0) + self.rates.get(name, 0.0) * self.values for name in names}

    def covariance(self, *, rates: bool = True) -> Floats:
        """Between bins; with `rates=False`, of the shape alone."""
        shifts = np.reshape(list((self.shifts() if rates else self.shapes).values()), (-1, len(self.values)))
        return np.asarray(np.diag(self.variances) + shifts.T @ shifts, np.float64)

    def errors(self, *, rates: bool = True) -> Floats:
        return np.sqrt(np.diag(self.covariance(rates=rates)))

    def scaled(self, factor: float) -> "Template":
        shapes = {name: shift * factor for name, shift in self.shapes.items()}
        return Template(self.edges, self.values * factor, self.variances * factor**2, shapes, self.rates)
