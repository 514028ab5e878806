"""A trained ABCDnn model, to save, load and apply inside any processor."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns, Floats, length, matrix, scramble, take
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.flow.morph import Morph
from coffea_abcdnn.storage.files import Location

__all__ = ["Model", "assign"]


@dataclass(frozen=True)
class Model:
    """Either a map from control-region data to the signal regions (Eq. 9), or a correction of simulation (Eq. 10).

    `shares` divides each signal region among the cells of `fine`, and is empty for a correction.
    `scales` (members, cells) normalises each destination, and `source_scales` weights each origin.
    """

    features: tuple[str, ...]
    regions: Regions
    fine: Regions
    morph: Morph
    shares: Mapping[str, Floats]
    scales: Floats
    source_scales: Floats

    @classmethod
    def load(cls, location: Location) -> "Model":
        """From a path or URL. Loading runs no code from the file."""
        model = storage.load(location, "model")
        if not isinstance(model, cls):
            raise InputError(f"{location} is not a saved model.")
        return model

    def save(self, location: Location) -> None:
        storage.save(location, self, "model")

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that `apply` needs: features and controls."""
        return tuple(dict.fromkeys([*self.features, *self.regions.edges]))

    def apply(self, columns: Any, region: str | None = None) -> Columns:
        """The morphed features and a `weight` factor, row for row, for a mapping or record array of columns.

        Eq. 9 sends control-region events to the signal `region`; a correction keeps each event in its own.
        Other rows, and rows with None or NaN, come back as NaN with weight 0, so nothing is unblinded.
        Each row goes through one member, chosen by `run`, `luminosityBlock` and `event` where they are
        given and else by its features, so that results do not depend on chunking.
        """
        table = _numpy_columns(columns, self.inputs)
        allowed = self.fine.control if self.shares else self.fine.used
        cells, raw = self.fine.cells(table), matrix(table, self.features)
        valid = np.flatnonzero(np.isin(cells, allowed) & np.isfinite(raw).all(axis=1))
        keys = [name for name in IDENTITY if name in table] if "event" in table else self.features
        noise, pick, choice = _uniforms(take({name: table[name] for name in keys}, valid), 3)
        result = np.full(raw.shape, np.nan, np.float32 if self.morph.moves else raw.dtype)
        factors, members = np.zeros(length(table)), (choice * len(self.morph.members)).astype(int)
        shares, points = self._shares(region), self.morph.warp.forward(raw[valid], noise)
        for member in np.flatnonzero(np.bincount(members)).tolist():
            own = np.flatnonzero(members == member)
            origins = cells[valid[own]]
            rows, destinations, chance = assign(origins, shares, pick[own], moves=self.morph.moves)
            moved, weight = self.morph.run(member, points[own[rows]], origins[rows], destinations)
            weight *= self.scales[member, destinations] / chance
            factors[valid[own]] = np.bincount(rows, weight, len(own)) * self.source_scales[origins]
            result[valid[own]] = self.morph.warp.inverse(moved) if self.morph.moves else raw[valid[own]]
        return {**dict(zip(self.features, np.ascontiguousarray(result.T), strict=True)), WEIGHT: factors}

    def _shares(self, region: str | None) -> Floats | None:
        if not self.shares:
            return None
        if region is None and len(self.shares) == 1:
            [region] = self.shares
        if region is None or region not in self.shares:
            raise InputError(f"Name one signal region with `region`. {suggest(region or '', self.shares)}")
        return self.shares[region]


def assign(origins: Array, shares: Floats | None, pick: Floats, *, moves: bool) -> tuple[Array, Array, Floats]:
    """Pairs of a row and a cell to send it to, and the chance that the pair had of being chosen.

    With no `shares` each row stays in its cell. A moved row goes to one cell, drawn by the uniform `pick`
    with rare cells favoured, since they fill the tails. A row that is only reweighted goes to all.
    """
    rows = np.arange(len(origins))
    if shares is None:
        return rows, origins, np.ones(len(rows))
    cells = np.flatnonzero(shares)
    if not moves:
        return np.tile(rows, len(cells)), np.repeat(cells, len(rows)), np.ones(len(rows) * len(cells))
    chances = 0.8 * shares[cells] / shares.sum() + 0.2 / len(cells)
    chosen = np.searchsorted(np.cumsum(chances)[:-1], pick)
    return rows, cells[chosen], chances[chosen]


def _numpy_columns(columns: Any, names: tuple[str, ...]) -> Columns:
    import awkward as ak

    known = ak.fields(columns) if isinstance(columns, ak.Array) else list(columns.keys())
    table = {}
    for name in dict.fromkeys([*names, *(name for name in IDENTITY if name in known)]):
        if name not in known:
            raise InputError(f"The model needs the column {name!r}. {suggest(name, known)}")
        values = ak.Array(columns[name])
        if values.ndim != 1:
            raise InputError(f"Column {name!r} must have one number for each event, not a list.")
        masked = ak.to_numpy(values, allow_missing=True)
        if np.ma.is_masked(masked):
            masked = masked.astype(masked.dtype if masked.dtype.kind == "f" else np.float64).filled(np.nan)
        table[name] = np.asarray(masked)
    if len({len(values) for values in table.values()}) > 1:
        raise InputError("The columns differ in length.")
    return table


def _uniforms(keys: Columns, count: int) -> list[Floats]:
    """Uniform numbers that depend on each row's values alone."""
    state, numbers = np.zeros(length(keys), np.uint64), []
    for values in keys.values():
        state = scramble(state ^ values.astype(np.float64).view(np.uint64))
    for _ in range(count):
        state = scramble(state)
        numbers.append((state >> np.uint64(11)) / 2.0**53)
    return numbers
