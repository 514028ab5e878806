"""A trained ABCDnn model, to save, load and apply inside any processor."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import (
    IDENTITY,
    WEIGHT,
    Array,
    Columns,
    Floats,
    length,
    matrix,
    row_hashes,
    weights,
)
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.ensemble import FlowEnsemble
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.methods.abcd.randomness import assign, uniforms
from coffea_abcdnn.methods.abcdnn.chain import FlowChain
from coffea_abcdnn.methods.abcdnn.predictor import Predictor
from coffea_abcdnn.methods.abcdnn.reweighting import RegionWeights
from coffea_abcdnn.storage.files import Location

__all__ = ["Model", "model_of"]

_SCALE_EVENTS, _LEAST_SCALE_EVENTS = 40_000, 2000  # to normalise a cell's weights: over the ensemble, and a member


@dataclass(frozen=True)
class Model:
    """Either a map from control-region data to the signal regions (Eq. 9), or a correction of simulation (Eq. 10).

    `estimate_abcdnn` and `Model.load` make one. It holds every constant that its output depends on.

    Attributes:
        features: The columns that it morphs.
        regions: The user's grid.
        refined: The finer grid that the flow works on.
        ensemble: The trained flows, or None if all events are reweighted.
        shares: For each signal region, the share of its yield in each refined cell. It is empty for a correction.
        even_share: The share of the rows that are sent evenly to a signal region's cells, whatever their yields.
        scales: (members, cells): the factor that normalises the weights of the events sent to each cell.
        source_scales: A factor on an event's weight, by the cell that it comes from.
        reweighters: For each signal region, the weights of the events that are not moved.
        reweighted_share: The share of the rows that take those weights.
    """

    features: tuple[str, ...]
    regions: Regions
    refined: Regions
    ensemble: FlowEnsemble | None
    shares: Mapping[str, Floats]
    even_share: float
    scales: Floats
    source_scales: Floats
    reweighters: Mapping[str, RegionWeights]
    reweighted_share: float

    @classmethod
    def load(cls, location: Location) -> "Model":
        """Read a saved model. Loading runs no code from the file.

        Args:
            location: The path or URL of a `model.safetensors`.

        Returns:
            The model.

        Raises:
            InputError: If the file cannot be read, is damaged, or holds something else.
        """
        model = storage.load(location, "model")
        if not isinstance(model, cls):
            raise InputError(f"{location} is not a saved model.")
        return model

    def save(self, location: Location) -> None:
        """Write the model as one file, which appears whole or not at all.

        Args:
            location: A path or URL.
        """
        storage.save(location, self, "model")

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that `apply` needs: features and controls."""
        return tuple(dict.fromkeys([*self.features, *self.regions.edges]))

    @property
    def doubles(self) -> tuple[str, ...]:
        """The features that float32 would blur. Without flows that is unknown, so it is all of them."""
        if self.ensemble is None:
            return self.features
        return tuple(itertools.compress(self.features, self.ensemble.preprocessor.doubles))

    def apply(self, columns: Any, region: str | None = None, *, variations: bool = False) -> Columns:
        """Morph events, row for row.

        Eq. 9 sends control-region events to a signal region; a correction keeps each event in its own region. Each
        row goes through one member, chosen by `run`, `luminosityBlock` and `event` where they are given and else by
        its features, so that results do not depend on chunking.

        Args:
            columns: A mapping or an awkward record array with each of `inputs`, as one number for each event.
            region: The signal region to send events to. It may be left out if there is only one, or for a correction.
            variations: Add the factors `weight_stat_0`, ... and `weight_extrapolation_0`, ... Each is a replica of
                `weight`: a histogram's uncertainty from either source is the RMS of their differences from the
                nominal. Only a model that moves no event and predicts from data has them.

        Returns:
            The morphed features, and as `weight` a factor for each event's weight. Moved features are float32, unless
            that would blur them. Rows in any other region, and rows with None or NaN, come back as NaN with the
            factor 0, so nothing is unblinded.

        Raises:
            InputError: If a column is missing or jagged, `region` names no signal region, or there are no `variations`.
        """
        table, region = _numpy_columns(columns, self.inputs), self._region(region)
        cells, raw = self.refined.cells(table), matrix(table, self.features)
        allowed = self.refined.control if self.shares else self.refined.used
        valid = np.flatnonzero(np.isin(cells, allowed) & np.isfinite(raw).all(axis=1))
        keys = [name for name in IDENTITY if name in table] if "event" in table else self.features
        hashes = row_hashes(table[name][valid] for name in keys)
        morphed, factors = self._morph(raw[valid], cells[valid], hashes, region)
        found, result = dict(zip(self.features, morphed, strict=True)) | {WEIGHT: factors}, {}
        if variations:
            found |= self._varied(raw[valid], cells[valid], region)
        for name, values in found.items():
            result[name] = np.full(length(table), np.nan if name in self.features else 0, values.dtype)
            result[name][valid] = values
        return result

    def _varied(self, raw: Floats, origins: Array, region: str | None) -> Columns:
        """Each variation of the weight factors of valid rows."""
        if region is None or self.ensemble is not None:
            raise InputError("This model has no weight variations: they need `transform: reweight` and `source: data`.")
        own = self.reweighters[region]
        varied = own.factors(raw, origins, list(own.variations))[1:].astype(np.float32)
        return {f"{WEIGHT}_{name}": values for name, values in zip(own.variations, varied, strict=True)}

    def _morph(self, raw: Floats, origins: Array, hashes: Array, region: str | None) -> tuple[list[Array], Floats]:
        """Each feature and the weight factor of valid rows. With no `region`, each stays in its cell."""
        (noise, pick, choice), share = uniforms(hashes, 3), self.reweighted_share
        morphed, factors, moves = list(raw.T), np.empty(len(raw)), choice >= share
        if region is not None and share:
            factors[~moves] = self.reweighters[region].factors(raw[~moves], origins[~moves])[0]
        if self.ensemble is not None:
            members = ((choice[moves] - share) / (1 - share) * len(self.ensemble.members)).astype(int)
            shares = None if region is None else self.shares[region]
            images, factors[moves] = self._moved(raw[moves], origins[moves], noise[moves], pick[moves], members, shares)
            morphed = [values.astype(image.dtype) for values, image in zip(morphed, images, strict=True)]
            for values, image in zip(morphed, images, strict=True):
                values[moves] = image
        return morphed, factors

    def _moved(
        self, raw: Floats, origins: Array, noise: Floats, pick: Floats, members: Array, shares: Floats | None
    ) -> tuple[list[Array], Floats]:
        """Each feature and the weight factor of rows that go through their `members` of the flows."""
        ensemble = self.ensemble
        assert ensemble is not None
        points, images, factors = ensemble.preprocessor.forward(raw, noise), np.empty(raw.shape), np.empty(len(raw))
        for member in np.flatnonzero(np.bincount(members)).tolist():
            own = np.flatnonzero(members == member)
            pairs, cells, chances = np.arange(len(own)), origins[own], np.ones(len(own))
            if shares is not None:
                pairs, cells, chances = assign(shares, pick[own], self.even_share, one_cell=ensemble.moves)
            moved, weight = ensemble.morph(member, points[own[pairs]], origins[own[pairs]], cells)
            factors[own] = np.bincount(pairs, weight * self.scales[member, cells] / chances, len(own))
            if ensemble.moves:
                images[own] = moved
        morphed = ensemble.preprocessor.inverse(images) if ensemble.moves else list(raw.T)
        return morphed, factors * self.source_scales[origins]

    def _region(self, region: str | None) -> str | None:
        """The signal region's name, or None for a correction."""
        if not self.shares:
            return None
        if region is None and len(self.shares) == 1:
            [region] = self.shares
        if region is None or region not in self.shares:
            raise InputError(f"Name one signal region with `region`. {suggest(region or '', self.shares)}")
        return region


def model_of(predictor: Predictor, share: float) -> Model:
    """A predictor's model, with weights that take the data to the predicted yield, or the simulation to the data's.

    Args:
        predictor: The trained members. Of a chain of flows, the model holds the last.
        share: The reweighted events' share of the prediction.

    Returns:
        The model.
    """
    grid, chain = predictor.inputs.grid, predictor.sampler.chain if share < 1 else None
    shares = {name: each.by_cell(grid.fine.size) for name, each in predictor.yields.items()}
    reweightings = predictor.reweightings if share else {}
    return Model(
        predictor.inputs.features,
        grid.coarse,
        grid.fine,
        chain.fits[-1].ensemble if chain else None,
        {} if chain and chain.corrects else shares,
        constants.EVEN_CELL_SHARE,
        _scales(chain, shares, predictor.cell_yields) if chain else np.empty((0, grid.fine.size)),
        chain.cell_factors if chain else np.ones(grid.fine.size),
        {name: each.weights(varied=share == 1) for name, each in reweightings.items()},
        share,
    )


def _scales(chain: FlowChain, shares: Mapping[str, Floats], yields: Floats) -> Floats:
    """(members, cells): the factors that give each cell its observed or predicted `yields`."""
    grid, ensemble, generator = chain.inputs.grid, chain.fits[-1].ensemble, np.random.default_rng(0)
    events = Events.of(chain.applied, chain.inputs.features, grid.fine)
    weight = weights(chain.applied) * chain.cell_factors[events.cells]
    scales, device = np.zeros((len(ensemble.members), grid.fine.size)), chain.options.local_device
    for cell in grid.fine.used if chain.corrects else np.flatnonzero(sum(shares.values())).tolist():
        rows = np.flatnonzero(events.cells == cell) if chain.corrects else np.arange(len(weight))
        rows = rows[: max(_LEAST_SCALE_EVENTS, _SCALE_EVENTS // len(scales))]
        total = chain.applied_sums[cell] if chain.corrects else chain.applied_sums @ chain.cell_factors
        if total > 0:
            points = ensemble.preprocessor.forward(events.points[rows], generator.random(len(rows)))
            for member in range(len(scales)):
                factors = ensemble.morph(member, points, events.cells[rows], np.full(len(rows), cell), device=device)[1]
                scales[member, cell] = yields[cell] / total / np.average(factors, weights=weight[rows])
    return scales


def _numpy_columns(columns: Any, names: tuple[str, ...]) -> Columns:
    """The named columns and any that identify the events, as flat arrays with NaN for None."""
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
