"""Make predicted events from trained flows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, concatenate, length, take
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.morph import REPLICAS, Morph, Trained
from coffea_abcdnn.methods.abcd.normalisation import Normalisation
from coffea_abcdnn.methods.abcd.target import labels
from coffea_abcdnn.methods.abcdnn.ensemble import Copies, EnsembleShape
from coffea_abcdnn.methods.abcdnn.model import assign

__all__ = ["Generator"]

_GOLDEN = (5**0.5 - 1) / 2
_COPY_SHARE = 25  # nominal rows for each row of one copy
_LEAST_ROWS = 10_000
_DISPLACEMENT, _MOST_GAIN = 0.12, 5.0  # copies are amplified to about this many standard deviations


@dataclass(frozen=True)
class _Draw:
    """One member's pass over some source rows, with changes to each stage and to the cells' shares."""

    member: int
    rows: Array
    changes: Sequence[Array | float]
    shares: Floats
    morphs: Sequence[Morph] = ()  # in place of the stages' own


class Generator:
    """Sends `source` through `stages`: the first moves it between cells, and any other corrects it there.

    `table` has the source's raw columns.
    """

    def __init__(
        self,
        stages: Sequence[Trained],
        source: Events,
        table: Columns,
        features: Sequence[str],
        seed: Sequence[int],
    ) -> None:
        self._stages, self._source, self._table = stages, source, table
        self._features = features
        self._generator = np.random.default_rng(seed)
        self._noise, self._pick = self._generator.random((2, len(source.cells)))
        self._points = stages[0].morph.warp.forward(source.points, self._noise)
        self._members, self._moves = len(stages[0].fits), stages[0].morph.moves
        self._cells = len(stages[0].morph.design)
        self._unchanged = [0.0] * len(stages)

    def sample(self, shares: Floats, count: int) -> tuple[Columns, Columns]:
        """Source rows and their images, at unit weight, for plots. `shares` has an entry for each fine cell."""
        parts = np.array_split(np.arange(min(count, len(self._pick))), min(self._members, 8))
        images = [self._run(_Draw(member, rows, self._unchanged, shares), shares) for member, rows in enumerate(parts)]
        morphed = concatenate(images)
        return take(self._table, np.concatenate(parts)), {**morphed, WEIGHT: morphed[WEIGHT] / len(parts)}

    def shape(self, normalisation: Normalisation, rows: int) -> EnsembleShape:
        """About `rows` nominal rows, and the copies for their statistical and extrapolation uncertainties."""
        shares, size = normalisation.by_cell(self._cells), len(self._pick)
        each = min(size, max(rows // self._members, _LEAST_ROWS))
        windows = [(np.arange(each) + member * each) % size for member in range(self._members)]
        table = concatenate(self._run(_Draw(m, own, self._unchanged, shares), shares) for m, own in enumerate(windows))
        sources = np.concatenate(windows).astype(np.int32)
        table |= take(labels(self._table), sources)
        short = min(each, rows // _COPY_SHARE)

        def copies(kind: str, tilts: Floats) -> Copies:
            """One for each row of `tilts`, which shifts the shares."""

            def draw(number: int, gain: float, count: int) -> tuple[_Draw, int]:
                own, member = divmod(number, self._members)
                first = own * short % (each - short + 1)
                changes = [gain * getattr(stage.fits[member], kind)[own] for stage in self._stages]
                tilted = shares + gain * normalisation.by_cell(self._cells, tilts[number])
                morphs = [
                    stage.morph.redrawn(self._generator, gain * (kind == "statistical")) for stage in self._stages
                ]
                chosen = windows[member][first : first + count]
                return _Draw(member, chosen, changes, tilted, morphs=morphs), member * each + first

            gain = self._gain(draw(0, 1, 2000)[0], shares)
            draws, starts = zip(*(draw(number, gain, short) for number in range(len(tilts))), strict=True)
            return Copies(concatenate(self._run(each, shares) for each in draws), np.array(starts), gain)

        noise = self._generator.normal(size=(REPLICAS[0], len(normalisation.statistical)))
        statistical = copies("statistical", noise @ normalisation.statistical)
        extrapolation = copies("prior", np.outer(np.resize([1, -1], REPLICAS[1]), normalisation.extrapolation))
        return EnsembleShape(table, sources, self._members, self._moves, statistical, extrapolation)

    def counterpart(self, shape: EnsembleShape, normalisation: Normalisation, gain: float) -> Copies:
        """The first member's rows of `shape`, from this generator's retraining with the same seed."""
        shares = normalisation.by_cell(self._cells)
        rows = shape.sources[: len(shape.sources) // shape.members]
        return Copies(self._run(_Draw(0, rows, self._unchanged, shares), shares), np.zeros(1, int), gain)

    def _gain(self, pilot: _Draw, shares: Floats) -> float:
        if not self._moves:
            return 1.0
        still = _Draw(pilot.member, pilot.rows, self._unchanged, shares)
        (before, old), (after, new) = (self._morph(draw, shares)[:2] for draw in (still, pilot))
        frame = self._stages[-1].morph.members[pilot.member].frames.shared
        displacement = np.sqrt(np.square((after - before) @ frame).mean() + np.log(new / old).var())
        return float(np.clip(_DISPLACEMENT / (displacement + 1e-9), 1, _MOST_GAIN))

    def _morph(self, draw: _Draw, nominal: Floats) -> tuple[Array, Floats, Array, Array]:
        """Warped images and flow weights, for pairs of a position in `draw.rows` and a cell."""
        origins, pick = self._source.cells[draw.rows], (self._pick[draw.rows] + draw.member * _GOLDEN) % 1
        pairs, cells, _ = assign(origins, nominal, pick, moves=self._moves)
        rows, (first, *others) = draw.rows[pairs], draw.morphs or [stage.morph for stage in self._stages]
        points, factors = first.run(draw.member, self._points[rows], origins[pairs], cells, draw.changes[0])
        for morph, change in zip(others, draw.changes[1:], strict=True):
            raw = first.warp.inverse(points) if self._moves else self._source.points[rows]
            warped = morph.warp.forward(raw, self._noise[rows])
            points, correction = morph.run(draw.member, warped, cells, cells, change)
            factors = factors * correction
        return points, factors, pairs, cells

    def _run(self, draw: _Draw, nominal: Floats) -> Columns:
        """A row for each of `draw.rows`. Cells are drawn by the `nominal` shares, so that copies match row for row."""
        points, factors, pairs, cells = self._morph(draw, nominal)
        weight = factors * self._source.weights[draw.rows[pairs]]
        sums = np.bincount(cells, weight, len(nominal))
        weight *= np.divide(draw.shares, sums, out=np.zeros(len(sums)), where=sums > 0)[cells]
        if self._moves:
            columns = np.ascontiguousarray(self._stages[-1].morph.warp.inverse(points).T)
            table = dict(zip(self._features, columns, strict=True))
        else:
            table = take({name: self._table[name] for name in self._features}, draw.rows)
        return {**table, WEIGHT: (np.bincount(pairs, weight, length(table)) / weight.sum()).astype(np.float32)}
