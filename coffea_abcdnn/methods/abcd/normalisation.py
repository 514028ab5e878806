"""The signal regions' yields and their uncertainties, from extended ABCD."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import YIELD_EXTRAPOLATION, Nuisance, Rate, yield_statistics
from coffea_abcdnn.core.prediction import Yield
from coffea_abcdnn.core.regions import Regions, in_cells
from coffea_abcdnn.core.samples import Perturbation
from coffea_abcdnn.methods.abcd.interaction import through_interaction
from coffea_abcdnn.methods.abcd.kriging import Posterior
from coffea_abcdnn.methods.abcd.parts import Parts
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid, parent_cells
from coffea_abcdnn.methods.abcd.stencil import Stencil
from coffea_abcdnn.methods.abcd.target import Target
from coffea_abcdnn.methods.abcd.window import through_window
from coffea_abcdnn.methods.abcd.yields import Extrapolation

__all__ = ["Normalisation", "UndeterminedYield", "cell_sums", "normalise"]

_STEP = 1e-3  # of a standard deviation, for derivatives
_KRIGED = 3  # the Gaussian process' place among the ways
_LARGEST_ERROR = 3.0  # on ln N: a yield that is known no better is as good as free
_OF_CORRECTION = 0.1  # the share of its distance from the published formula that is also an error


class UndeterminedYield(InputError):
    """The counts give no yield. A control region that meets this cannot be held out, and is passed over."""


@dataclass(frozen=True)
class Normalisation:
    """A signal region's yield, and how it divides among the fine `cells`.

    Each row of `statistical` is an independent 1σ shift of `shares`; `extrapolation` is another.
    `responses` has the change of each cell's yield, in events, under each perturbation.
    `resolved` says that the counts inside the user's bins have shown how the controls are correlated.
    """

    total: Yield
    cells: Array
    shares: Floats
    statistical: Floats
    extrapolation: Floats
    responses: Mapping[str, Floats] = field(default_factory=dict)
    resolved: bool = False

    def by_cell(self, size: int, values: Floats | None = None) -> Floats:
        """The shares, or other values for `cells`, spread over all `size` fine cells."""
        return np.bincount(self.cells, self.shares if values is None else values, size).astype(np.float64)


def cell_sums(grid: RefinedGrid, table: Columns, weight: Floats | None = None) -> Floats:
    """The sum of weights in each fine cell."""
    return _sums(grid.fine, table, weight)


def normalise(
    target: Target,
    grid: RefinedGrid,
    *,
    refined: bool,
    simulation: Columns | None = None,
    perturbations: Mapping[str, Perturbation] | None = None,
) -> Mapping[str, Normalisation]:
    """Extrapolate the counts, or their ratio to simulation.

    Where the bins of the control regions can be split, as a continuous control's can, a Gaussian process through the
    parts' counts gives a second yield with its error. `yield_extrapolation` holds that error and the distance to it.

    Otherwise, the published formula takes an open bin as one step from its neighbour. The alternative follows the trend
    to each of its true values, with no sign of levelling off. `yield_extrapolation` is the RMS error if the truth lies
    anywhere between the two: the distance to the farther one, less its statistical part, over √3.

    Args:
        target: The control regions' events.
        grid: The regions.
        refined: Whether to leave the published formula for the Gaussian process, or else for the geometric mean of the
            two ways. That mean's uncertainty also holds c²/2, for the correction c = ln(extended / plain ABCD): a large
            one leaves a large next term.
        simulation: Its events in all regions, to extrapolate the ratio.
        perturbations: Changes of these inputs, by any key.

    Returns:
        Each signal region's yield, by its name.

    Raises:
        InputError: If the counts rise toward an open bin along a lone control.
    """
    ways = _Ways(grid, target.events, refined=refined, resolves=simulation is None)
    counts, errors = ways.counts, ways.errors
    varied = {name: _sums(ways.counted, target.events, target.varied(name)) for name in target.uncertainties}
    trials = np.vstack([counts, *varied.values(), *(counts + _STEP * np.diag(errors)[errors > 0])])
    simulated: list[Floats | None] = [None]
    if simulation is not None:
        sums, errors = _counts(grid.fine, simulation)
        simulated = [sums, *(sums + _STEP * np.diag(errors)[errors > 0])]

    def predict(cell: int) -> Floats:
        """Further trials vary the simulation's counts."""
        tried = [(trials, simulated[0]), *((trials[:1], reference) for reference in simulated[1:])]
        return np.concatenate([ways(cell, *each) for each in tried], axis=1)

    signal = grid.coarse.signal
    predicted = [np.concatenate([predict(cell) for cell in cells], axis=-1) for cells in signal.values()]
    # Signal regions share some control regions and not others. A triangular factor keeps their correlations.
    factor = np.linalg.qr(np.transpose([_slopes(each, len(varied))[0] for each in predicted])).R
    factor *= np.where(np.diag(factor) < 0, -1, 1)[:, None]
    results = {}
    for (region, cells), each, loadings in zip(signal.items(), predicted, factor.T, strict=True):
        children = np.concatenate([np.flatnonzero(grid.parents == cell) for cell in cells])
        rates = {yield_statistics(rank): float(rate) for rank, rate in enumerate(loadings) if rate}
        responses = {key: _response(ways, cells, simulated[0], change) for key, change in (perturbations or {}).items()}
        slopes, gaps = _slopes(each, len(varied)), np.log(each[:, 0].sum(axis=-1) / each[0, 0].sum())
        # The squared distances from the nominal way, less what the counts' noise explains.
        distances = (gaps**2 - np.square(slopes - slopes[0]).sum(axis=1)).clip(min=0)
        farther, resolved = 1 + int(np.argmax(abs(gaps[1:_KRIGED]))), all(cell in ways.kriged for cell in cells)
        if resolved:
            own = [ways.kriged[cell].extrapolation for cell in grid.parents[children].tolist()]
            correction = _OF_CORRECTION * (gaps[_KRIGED] - np.log(ways.published(cells) / each[0, 0].sum()))
            error = np.sqrt(distances[_KRIGED] + np.average(own, weights=each[0, 0]) ** 2 + correction**2)
            excess = np.copysign(np.expm1(min(error, _LARGEST_ERROR)), 1 if refined else gaps[_KRIGED])
        else:
            next_term = _correction(grid, cells, counts @ ways.merging, simulated[0]) ** 2 / 2 if refined else 0.0
            excess = np.copysign(np.sqrt(distances[farther] / 3 + next_term**2), gaps[2] - gaps[1])
        rates |= {YIELD_EXTRAPOLATION: float(excess)} if abs(excess) > 1e-9 else {}
        summary = _summarise(each, children, rates, list(varied), farther)
        results[region] = replace(summary, responses=responses, resolved=resolved)
    return results


class _Ways:
    """The ways to extrapolate into each signal cell, as functions of the control regions' counts.

    Attributes:
        kriged: The Gaussian process' yield, for the cells of the signal regions that it can predict.
        counted: The cells in which the events are counted: the parts, or the fine cells if nothing is kriged.
        counts: Their Σw.
        errors: Its errors.
        merging: (counted cells, fine cells): which lies in which.
    """

    def __init__(self, grid: RefinedGrid, events: Columns, *, refined: bool, resolves: bool) -> None:
        self.grid, self._refined = grid, refined
        self._stencils = {
            cell: Stencil.of(grid.coarse, cell) for cells in grid.coarse.signal.values() for cell in cells
        }
        parts = Parts.of(grid, events) if resolves else None
        self.kriged = _kriged(grid, parts, self._stencils) if parts else {}
        self.counted = parts.grid if parts and self.kriged else grid.fine
        self.counts, self.errors = _counts(self.counted, events)
        self.merging = np.eye(grid.fine.size)[parent_cells(grid.fine, self.counted.edges)]

    def __call__(self, cell: int, trials: Floats, simulated: Floats | None) -> Floats:
        """From (trials, counted cells) counts, as (nominal, textbook, alternative, kriged; trials; its fine cells)."""
        stencil, fine = self._stencils[cell], trials @ self.merging
        ways = Extrapolation(self.grid, cell, stencil, simulated)
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            textbook, alternative = both = np.stack([ways.textbook(fine), ways.alternative(fine)])
        if not (np.isfinite(both) & (both > 0)).all():
            raise UndeterminedYield(
                f"The yield of {self.grid.coarse.label(cell)} is undetermined: the counts do not fall toward this open "
                "bin, or a background's normalisation error could empty a control region."
            )
        lone = len(stencil.axes) == 1
        nominal = np.sqrt(textbook * alternative) if self._refined and not lone else textbook
        factor = np.ones((len(trials), 1))
        if posterior := self.kriged.get(cell):
            total = np.exp(posterior.log_yield + (trials - self.counts) @ posterior.gradient)
            # Beside a kinematic limit the process can run away. Its error then exceeds 1, and the formula is safer.
            trust = 1 if lone else 1 / max(1, posterior.extrapolation) ** 2
            factor = (total[:, None] / nominal.sum(axis=1, keepdims=True)) ** trust
        # The others still share the yield among the fine cells. A lone control has no published formula to keep.
        formulas = np.stack([nominal, textbook, alternative]) * (factor if self._refined or lone else 1)
        return np.vstack([formulas, [nominal * factor]])

    def published(self, cells: Sequence[int]) -> float:
        """The published formula's yield."""
        fine = self.counts[None] @ self.merging
        return float(sum(Extrapolation(self.grid, cell, self._stencils[cell]).textbook(fine).sum() for cell in cells))


def _kriged(grid: RefinedGrid, parts: Parts, stencils: Mapping[int, Stencil]) -> dict[int, Posterior]:
    """One fit serves all cells that differ only along their stencils' controls."""
    found, groups = {}, defaultdict(list)
    for cell, stencil in stencils.items():
        if not parts.resolve(stencil):
            continue
        if len(stencil.axes) > 1:
            groups[stencil.axes, tuple(bins for bins in stencil.bins if len(bins) == 1)].append(cell)
        elif posterior := through_window(parts, stencil, cell, grid.scales[stencil.axes[0]]):
            found[cell] = posterior
    for (axes, _), cells in groups.items():
        found |= dict(zip(cells, through_interaction(parts, axes, cells), strict=True))
    return found


def _correction(grid: RefinedGrid, cells: tuple[int, ...], counts: Floats, simulated: Floats | None) -> float:
    """ln of the published formula's yield over that of the next lower order."""
    totals = np.zeros(2)
    for cell in cells:
        stencil = Stencil.of(grid.coarse, cell)
        totals += [
            Extrapolation(grid, cell, each, simulated).textbook(counts[None]).sum()
            for each in (stencil, stencil.lower_order())
        ]
    return float(np.log(totals[0] / totals[1]))


def _response(ways: _Ways, cells: tuple[int, ...], simulated: Floats | None, perturbation: Perturbation) -> Floats:
    """The change of the fine cells' yields: to first order in the added events, and whole for a varied simulation."""

    def predict(trials: Floats, reference: Floats | None) -> Floats:
        return np.hstack([ways(cell, trials, reference)[0] for cell in cells])

    grid, counts = ways.grid, ways.counts
    added = np.zeros_like(counts)
    if perturbation.added is not None:
        added = _sums(ways.counted, in_cells(perturbation.added, grid.fine, grid.fine.control))
    step = _STEP / max(1.0, float(np.max(abs(added) / counts.clip(min=1))))
    nominal, moved = predict(np.stack([counts, counts + step * added]), simulated)
    change: Floats = (moved - nominal) / step
    if simulated is not None and perturbation.simulation is not None:
        varied = cell_sums(grid, in_cells(perturbation.simulation, grid.fine, grid.fine.used))
        change += predict(counts[None], varied)[0] - nominal
    return change


def _sums(regions: Regions, table: Columns, weight: Floats | None = None) -> Floats:
    sums = np.bincount(regions.cells(table), weights(table) if weight is None else weight, regions.size)
    return sums.astype(np.float64)


def _counts(regions: Regions, table: Columns) -> tuple[Floats, Floats]:
    cells, weight = regions.cells(table), weights(table)
    sums, squares = (np.bincount(cells, each, regions.size).astype(np.float64) for each in (weight, weight**2))
    return sums, np.sqrt(squares)


def _slopes(predicted: Floats, nuisances: int) -> Floats:
    """How the logarithm of each way's total moves with 1σ of each count."""
    logs = np.log(predicted.sum(axis=-1))
    return np.asarray((logs[:, 1 + nuisances :] - logs[:, :1]) / _STEP, np.float64)


def _summarise(
    predicted: Floats, cells: Array, rates: dict[Nuisance, float], nuisances: list[Nuisance], farther: int
) -> Normalisation:
    totals = predicted.sum(axis=-1)
    shares = predicted / totals[..., None]
    rates = rates | {name: float(totals[0, row] / totals[0, 0] - 1) for row, name in enumerate(nuisances, 1)}
    nominal = shares[0, 0]
    statistical = (shares[0, 1 + len(nuisances) :] - nominal) / _STEP
    extrapolation = (shares[farther, 0] - nominal) / np.sqrt(3)
    total = Yield(float(totals[0, 0]), {nuisance: Rate.symmetric(rate) for nuisance, rate in rates.items()})
    return Normalisation(total, cells, nominal, statistical, extrapolation)
