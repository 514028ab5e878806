"""The flows that each kind of source needs, trained for one layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, length, scaled, take, weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.morph import MOST_SOURCE_EVENTS, Trained, Training, fit_morph
from coffea_abcdnn.methods.abcd.levels import Levels, cell_sizes
from coffea_abcdnn.methods.abcd.normalisation import Normalisation, cell_sums
from coffea_abcdnn.methods.abcdnn.generator import Generator
from coffea_abcdnn.methods.abcdnn.model import Model

__all__ = ["LEAST_EVENTS", "Stages"]

LEAST_EVENTS = 50  # effective events that a region needs for its shape to be learned
_CORRECTION_SLOPES = 0.1  # a correction of simulation is expected to be much the same in all regions
_SCALE_EVENTS = 100_000  # over the ensemble, to normalise each cell's weights


@dataclass(frozen=True)
class Stages:
    """`trained` is applied in order to `pool`. Its last flow is the one that users apply, to rows like `inputs`."""

    levels: Levels
    features: tuple[str, ...]
    trained: tuple[Trained, ...]
    pool: Generator
    inputs: Columns
    input_sums: Floats  # by cell, over all such rows: `inputs` is a sample of them
    source_scales: Floats

    @classmethod
    def fit(
        cls,
        data: Columns,
        simulation: Columns | None,
        levels: Levels,
        features: Sequence[str],
        source: str,
        training: Training,
    ) -> "Stages":
        """`source` is "data" (Eq. 9), "transfer" (Eq. 9 learned on simulation) or "simulation" (Eq. 10)."""
        fine, generator = levels.fine, np.random.default_rng(training.seed)
        signal = [cell for cells in fine.signal.values() for cell in cells]
        order, scales, sums = generator.permutation(length(data)), np.ones(fine.size), cell_sums(levels, data)
        inputs = take(data, order[:MOST_SOURCE_EVENTS])

        def events(table: Columns, rows: Array | slice = slice(None)) -> Events:
            points = np.stack([table[name][rows] for name in features], axis=1)
            return Events(points, weights(table).astype(np.float32)[rows], fine.cells(table)[rows])

        def design(table: Columns, slopes: float = 1, free: Sequence[int] = ()) -> Design:
            return Design.build(levels.steps(), cell_sizes(fine, table), slopes=slopes, free=free)

        if source == "data" or simulation is None:
            table = inputs
            trained = [fit_morph(events(table), events(data, order), design(data), signal, training, pooled=True)]
        else:
            shuffled = generator.permutation(length(simulation))
            cells, learnable = (
                fine.cells(simulation)[shuffled],
                np.flatnonzero(cell_sizes(fine, simulation) >= LEAST_EVENTS),
            )
            pooled_cells = fine.control if source == "transfer" else learnable
            table = take(simulation, shuffled[np.isin(cells, pooled_cells)][:MOST_SOURCE_EVENTS])
            goal, terms = events(simulation, shuffled[np.isin(cells, learnable)]), design(simulation, free=signal)
            own = _part(training, 0, 1 if source == "transfer" else 2)
            trained = [fit_morph(events(table), goal, terms, signal, own, pooled=True)]
            if source == "transfer":
                # The map was learned for the simulation's mixture of regions.
                scales = np.divide(cell_sums(levels, table), sums, out=np.zeros(fine.size), where=sums > 0)
                table = scaled(inputs, scales[fine.cells(inputs)])
            else:
                inputs = take(simulation, shuffled[_first_of_each(cells, MOST_SOURCE_EVENTS // 2)])
                sums, terms, own = (
                    cell_sums(levels, simulation),
                    design(data, _CORRECTION_SLOPES),
                    _part(training, 1, 2),
                )
                trained.append(fit_morph(events(inputs), events(data, order), terms, signal, own, pooled=False))
        if not all(np.isfinite(fit.losses).all() for stage in trained for fit in stage.fits):
            raise InputError("Training failed: a region's weights nearly cancel, or a few events carry all of them.")
        pooled = Generator(trained, events(table), table, features, (*training.seed, 0, 0))
        return cls(levels, tuple(features), tuple(trained), pooled, inputs, sums, scales)

    @property
    def corrects(self) -> bool:
        return len(self.trained) > 1

    def model(self, data: Columns, normalisations: Mapping[str, Normalisation]) -> Model:
        """Its weights take the data to the predicted yield, and corrected simulation to the data's."""
        fine, morph = self.levels.fine, self.trained[-1].morph
        totals = cell_sums(self.levels, data)
        shares = {name: each.by_cell(fine.size) for name, each in normalisations.items()}
        for each in normalisations.values():
            totals[each.cells] = each.shares * each.total.value
        origins, generator = fine.cells(self.inputs), np.random.default_rng(0)
        weight = weights(self.inputs) * self.source_scales[origins]
        scales = np.zeros((len(morph.members), fine.size))
        for cell in fine.used if self.corrects else np.flatnonzero(sum(shares.values())).tolist():
            rows = np.flatnonzero(origins == cell) if self.corrects else np.arange(len(origins))
            total = self.input_sums[cell] if self.corrects else self.input_sums @ self.source_scales
            rows = rows[: max(2000, _SCALE_EVENTS // len(morph.members))]
            if total > 0:
                raw = np.stack([self.inputs[name][rows] for name in self.features], axis=1)
                points = morph.warp.forward(raw, generator.random(len(rows)))
                for member in range(len(morph.members)):
                    factors = morph.weights(member, points, origins[rows], cell)
                    scales[member, cell] = totals[cell] / total / np.average(factors, weights=weight[rows])
        kept = {} if self.corrects else shares
        return Model(self.features, self.levels.coarse, fine, morph, kept, scales, self.source_scales)


def _part(training: Training, number: int, count: int) -> Training:
    """The training of one of several flows: its own seed, and its share of the progress bar."""
    return replace(
        training, seed=(*training.seed, number), progress=lambda done: training.progress((number + done) / count)
    )


def _first_of_each(cells: Array, most: int) -> Array:
    return np.sort(np.concatenate([np.flatnonzero(cells == cell)[:most] for cell in np.unique(cells)]))
