"""The flows that each kind of source needs, trained for one layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.columns import Array, Columns, Floats, length, scaled, take, weights
from coffea_abcdnn.errors import InputError
from coffea_abcdnn.estimates.generator import Generator
from coffea_abcdnn.estimates.normalisation import Normalisation, cell_sums
from coffea_abcdnn.estimates.target import in_cells
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.morph import MOST_SOURCE_EVENTS, Trained, Training, fit_morph
from coffea_abcdnn.levels import Levels, cell_sizes
from coffea_abcdnn.model import Model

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
        data = take(data, generator.permutation(length(data)))
        first, scales = slice(MOST_SOURCE_EVENTS), np.ones(fine.size)

        def events(table: Columns) -> Events:
            points = np.stack([table[name] for name in features], axis=1)
            return Events(points, weights(table).astype(np.float32), fine.cells(table))

        def design(table: Columns, slopes: float = 1, free: Sequence[int] = ()) -> Design:
            return Design.build(levels.steps(), cell_sizes(fine, table), slopes=slopes, free=free)

        if source == "data" or simulation is None:
            table, inputs = take(data, first), data
            trained = [fit_morph(events(table), events(data), design(data), signal, training, pooled=True)]
        else:
            simulation = take(simulation, generator.permutation(length(simulation)))
            learnable = np.flatnonzero(cell_sizes(fine, simulation) >= LEAST_EVENTS)
            table = take(in_cells(simulation, fine, fine.control if source == "transfer" else learnable), first)
            pool, goal = events(table), events(in_cells(simulation, fine, learnable))
            own = _part(training, 0, 1 if source == "transfer" else 2)
            trained = [fit_morph(pool, goal, design(simulation, free=signal), signal, own, pooled=True)]
            if source == "transfer":
                # The map was learned for the simulation's mixture of regions.
                sums = cell_sums(levels, data)
                scales = np.divide(cell_sums(levels, table), sums, out=np.zeros(fine.size), where=sums > 0)
                table, inputs = take(scaled(data, scales[fine.cells(data)]), first), data
            else:
                inputs, terms = simulation, design(data, _CORRECTION_SLOPES)
                start = events(take(simulation, _first_of_each(fine.cells(simulation), MOST_SOURCE_EVENTS // 2)))
                trained.append(fit_morph(start, events(data), terms, signal, _part(training, 1, 2), pooled=False))
        if not all(np.isfinite(fit.losses).all() for stage in trained for fit in stage.fits):
            raise InputError("Training failed: a region's weights nearly cancel, or a few events carry all of them.")
        pooled = Generator(trained, events(table), table, features, (*training.seed, 0, 0))
        return cls(levels, tuple(features), tuple(trained), pooled, inputs, scales)

    @property
    def corrects(self) -> bool:
        return len(self.trained) > 1

    def model(self, data: Columns, normalisations: Mapping[str, Normalisation]) -> Model:
        """Its weights take `inputs` to the predicted yield, and corrected simulation to the data's."""
        fine, morph = self.levels.fine, self.trained[-1].morph
        totals = cell_sums(self.levels, data)
        shares = {name: np.zeros(fine.size) for name in normalisations}
        for name, each in normalisations.items():
            shares[name][each.cells], totals[each.cells] = each.shares, each.shares * each.total.value
        origins, generator = fine.cells(self.inputs), np.random.default_rng(0)
        weight = weights(self.inputs) * self.source_scales[origins]
        scales = np.zeros((len(morph.members), fine.size))
        for cell in fine.used if self.corrects else np.flatnonzero(sum(shares.values())).tolist():
            rows = np.flatnonzero(origins == cell) if self.corrects else np.arange(len(origins))
            total, rows = weight[rows].sum(), rows[: max(2000, _SCALE_EVENTS // len(morph.members))]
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
