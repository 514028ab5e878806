"""The systematic variations of one simulated process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Columns, Floats, concatenate, scaled, varied_weight, weights
from coffea_abcdnn.core.nuisance import SIDES, Nuisance, Rate, Shift
from coffea_abcdnn.core.prediction import LEAST_FACTOR, shape_change
from coffea_abcdnn.core.template import Binning, Template

__all__ = ["Variations", "difference", "paired_variances"]


@dataclass(frozen=True)
class Variations:
    """What each nuisance parameter does to a process.

    Args:
        rates: Factors on all its weights.
        weights: Parameters whose varied weights are columns of its events, named by `varied_weight`.
        shifts: Its events at −1σ and at +1σ.
    """

    rates: Mapping[Nuisance, Rate] = field(default_factory=dict)
    weights: tuple[Nuisance, ...] = ()
    shifts: Mapping[Nuisance, tuple[Columns, Columns]] = field(default_factory=dict)

    @property
    def nuisances(self) -> list[Nuisance]:
        return [*self.rates, *self.weights, *self.shifts]

    def varied(self, events: Columns, nuisance: Nuisance) -> tuple[Columns, Columns]:
        """The process, whose nominal table is `events`, with one parameter at −1σ and at +1σ."""
        if nuisance in self.shifts:
            return self.shifts[nuisance]
        if nuisance in self.rates:
            return scaled(events, self.rates[nuisance].down), scaled(events, self.rates[nuisance].up)
        down, up = ({**events, WEIGHT: events[varied_weight(nuisance.name + side)]} for side in SIDES)
        return down, up

    def selected(self, select: Callable[[Columns], Columns]) -> "Variations":
        """With `select` applied to the shifted tables, as it is to the nominal one."""
        return replace(self, shifts={key: (select(down), select(up)) for key, (down, up) in self.shifts.items()})

    def template(self, events: Columns, binning: Binning) -> Template:
        """The histogram of `events`, with each parameter's factors on its total and shifts of its shape."""
        nominal, index = binning.fill(events), binning.index(events)
        if not nominal.total > 0:
            return nominal
        rates, shapes = dict(self.rates), {}
        for nuisance in (*self.weights, *self.shifts):
            changes, noises = [], []
            for varied in self.varied(events, nuisance):
                if nuisance in self.shifts:
                    moved = difference(events, varied)
                    changes.append(binning.fill(moved).values)
                    noises.append(paired_variances(moved, binning))
                else:
                    excess = weights(varied) - weights(events)
                    changes.append(np.bincount(index, excess, binning.size).astype(np.float64))
                    uneven = excess - weights(events) * excess.sum() / nominal.total
                    noises.append(np.bincount(index, uneven**2, binning.size).astype(np.float64))
            rates[nuisance] = Rate(*(max(1 + change.sum() / nominal.total, LEAST_FACTOR) for change in changes))
            down, up = (shape_change(nominal.values, change) for change in changes)
            shapes[nuisance] = Shift(down, up, np.mean(noises, axis=0))
        return replace(nominal, rates=rates, shapes=shapes)


def difference(nominal: Columns, varied: Columns) -> Columns:
    """Signed events whose histogram is that of `varied` less that of `nominal`."""
    if all(varied[name] is nominal[name] for name in IDENTITY):  # The same rows, with other weights.
        return {**nominal, WEIGHT: weights(varied) - weights(nominal)}
    return concatenate([varied, {**nominal, WEIGHT: -weights(nominal)}])


def paired_variances(events: Columns, binning: Binning) -> Floats:
    """Each bin's Σ (Σw)², with the inner sum over the rows of one event: one that stays in its bin cancels."""
    index = binning.index(events)
    keys = np.stack([index.astype(np.uint64), *(events[name].astype(np.uint64) for name in IDENTITY)])
    order = np.lexsort(keys)
    starts = np.flatnonzero(np.r_[True, np.diff(keys[:, order]).any(axis=0)])[: len(order)]
    sums = np.add.reduceat(weights(events)[order], starts) if len(order) else np.zeros(0)
    return np.bincount(index[order[starts]], sums**2, binning.size).astype(np.float64)
