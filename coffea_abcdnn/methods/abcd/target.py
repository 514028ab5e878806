"""What the grid methods predict: the data, less the well-known backgrounds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import (
    IDENTITY,
    SUBTRACTED,
    WEIGHT,
    Columns,
    Floats,
    column,
    concatenate,
    length,
    weights,
)
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import Nuisance, normalisation
from coffea_abcdnn.core.regions import Regions, in_cells
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.methods.abcd.refinement import cell_sizes

__all__ = ["Target", "check_filled", "labels", "needed_columns"]


def needed_columns(table: Columns, names: Iterable[str], sample: str) -> Columns:
    """The named columns, checked to be finite, with identity and weights."""
    kept = {name: np.asarray(column(table, name)) for name in names} | {WEIGHT: weights(table)}
    for name, values in kept.items():
        if bad := len(values) - int(np.isfinite(values).sum()):
            raise InputError(f"Column {name!r} of {sample} is NaN or infinite for {bad} events.")
    count = length(kept)
    numbered: Columns = dict(
        zip(IDENTITY, (np.zeros(count, np.uint32), np.zeros(count, np.uint32), np.arange(count)), strict=True)
    )
    return kept | {name: table.get(name, default) for name, default in numbered.items()}


def labels(table: Columns) -> Columns:
    """The columns that name each row's source event."""
    return {name: table[name] for name in (*IDENTITY, SUBTRACTED) if name in table}


def check_filled(table: Columns, regions: Regions, cells: Iterable[int], sample: str, least: float = 0) -> None:
    """Refuse a region with no positive weight, or with fewer than `least` effective events."""
    sizes, filled = cell_sizes(regions, table), np.bincount(regions.cells(table), minlength=regions.size)
    for cell in cells:
        if not filled[cell]:
            problem = "is empty"
        elif not sizes[cell]:
            problem = "has no positive total weight, after negative weights and subtractions,"
        elif sizes[cell] < least:
            problem = f"has only {sizes[cell]:.0f} effective events, of {least:g} needed,"
        else:
            continue
        raise InputError(f"The region {regions.label(cell)} {problem} in {sample}. Widen its bins, or exclude it.")


@dataclass(frozen=True)
class Target:
    """Control-region events, with the subtracted ones at negative weight.

    `uncertainties` maps each nuisance parameter to its background's number and relative error.
    """

    events: Columns
    uncertainties: Mapping[Nuisance, tuple[int, float]]

    @classmethod
    def of(cls, samples: Samples, regions: Regions, features: Iterable[str]) -> "Target":
        """Nothing from a signal region gets past this call."""
        names = dict.fromkeys([*features, *regions.edges])
        if reserved := {SUBTRACTED, WEIGHT, *IDENTITY} & set(names):
            raise InputError(f"The name {min(reserved)!r} is reserved: give that feature or control another.")
        parts = {"data": samples.data} | {f"background {key}": each.events for key, each in samples.backgrounds.items()}
        tables = []
        for number, (sample, events) in enumerate(parts.items()):
            table = needed_columns(in_cells(events, regions, regions.control), names, sample)
            origin = {SUBTRACTED: np.full(length(table), number, np.int16)} if samples.backgrounds else {}
            tables.append({**table, WEIGHT: -table[WEIGHT] if number else table[WEIGHT], **origin})
        events = concatenate(tables) if samples.backgrounds else tables[0]
        check_filled(events, regions, regions.control, "data")
        numbered = enumerate(samples.backgrounds.items(), 1)
        return cls(
            events, {normalisation(key): (i, each.uncertainty) for i, (key, each) in numbered if each.uncertainty}
        )

    def within(self, regions: Regions, cells: Iterable[int]) -> "Target":
        return Target(in_cells(self.events, regions, cells), self.uncertainties)

    def varied(self, nuisance: Nuisance, sigmas: float = 1) -> Floats:
        """The weights with one background's normalisation moved."""
        number, size = self.uncertainties[nuisance]
        return weights(self.events) * np.where(self.events[SUBTRACTED] == number, 1 + sigmas * size, 1)

    def output(self, features: Iterable[str]) -> Columns:
        return {name: self.events[name] for name in (*features, WEIGHT)} | labels(self.events)
