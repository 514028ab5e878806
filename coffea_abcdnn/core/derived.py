"""Observables that are computed from a table's columns, and that a stored result can name."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, length
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.expressions import Expression
from coffea_abcdnn.core.template import MAX_BINS, Binning, Unrolled

__all__ = ["Derived", "unrolled"]


@dataclass(frozen=True, eq=False)
class Derived:
    """A named function of the columns. It has a `formula`, two `axes` or a `function`.

    Args:
        name: Its name.
        formula: An `Expression`.
        uses: Other observables, which it sees as columns.
        axes: An outer and an inner binning. It is the number of an event's bin, outer × inner.size + inner.
        function: Code, such as a trained model. This alone is not stored.
        is_cut: Whether it must give a mask.
    """

    name: str
    formula: str | None = None
    uses: tuple["Derived", ...] = ()
    axes: tuple[Binning, ...] = ()
    function: Callable[[Columns], Any] | None = field(default=None, repr=False)
    is_cut: bool = False

    @classmethod
    def of(cls, formula: str, known: Iterable["Derived"] = ()) -> "Derived":
        """An observable from a `formula`, which may use the `known` ones."""
        return cls(formula, formula, tuple(each for each in known if each.name in Expression(formula).names))

    @classmethod
    def selection(cls, cut: str | Callable[[Columns], Any], known: Iterable["Derived"] = ()) -> "Derived":
        """A cut, from a formula that may use the `known` observables, or from a function."""
        if not isinstance(cut, str):
            return cls("the selection", function=cut, is_cut=True)
        return replace(cls.of(cut, known), is_cut=True)

    def __call__(self, table: Columns) -> Array:
        if self.axes:
            outer, inner = self.axes
            return np.asarray(outer.index(table) * inner.size + inner.index(table))
        if not length(table):
            return np.zeros(0, bool if self.is_cut else np.float32)
        if self.formula is None and self.function is None:
            if self.name in table:
                return table[self.name]
            raise InputError(
                f"{self.name!r} comes from a model or a function, and a stored result holds no code. "
                "For other bins or new figures, run the config again, or pass that function as the observable."
            )
        call = self.function or Expression(str(self.formula))
        values = np.asarray(call(table | {each.name: each(table) for each in self.uses}))
        if self.is_cut and values.dtype != bool:
            raise InputError(f"{self.name!r} gives no mask of True and False. Write a comparison, such as 'ht > 500'.")
        if values.shape != (length(table),) or values.dtype.kind not in "biuf" or np.isnan(values).any():
            raise InputError(f"{self.name!r} must give one number for each event, and no NaN.")
        return values if self.is_cut or values.dtype != bool else values.astype(np.int8)


def unrolled(name: str, outer: Binning, inner: Binning, label: str = "") -> Binning:
    """Two dimensions as one.

    Args:
        name: The new observable's name.
        outer: The binning whose bins are the slices.
        inner: The binning that repeats in each slice.
        label: The axis title, by default the inner one's.

    Returns:
        A binning with a bin for each pair, which serves wherever one of one dimension does.
    """
    if (size := outer.size * inner.size) > MAX_BINS:
        raise InputError(f"{name!r} would have {size} bins; the limit is {MAX_BINS}.")
    cuts = [f"{edge:.6g}" for edge in outer.edges[1:-1]]
    between = (f"{low} ≤ {outer.name} < {high}" for low, high in itertools.pairwise(cuts))
    slices = (f"{outer.name} < {cuts[0]}", *between, f"{outer.name} ≥ {cuts[-1]}") if cuts else (f"any {outer.name}",)
    layout = Unrolled(slices, tuple(inner.edges.tolist()))
    return Binning(Derived(name, axes=(outer, inner)), np.arange(size + 1.0), label or inner.title, layout)
