"""The signal regions' yields and their uncertainties, from extended ABCD."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import YIELD_EXTRAPOLATION, Nuisance, Rate, yield_statistics
from coffea_abcdnn.core.prediction import Yield
from coffea_abcdnn.core.regions import in_cells
from coffea_abcdnn.core.samples import Perturbation
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.stencil import Stencil
from coffea_abcdnn.methods.abcd.target import Target
from coffea_abcdnn.methods.abcd.yields import Extrapolation

__all__ = ["Normalisation", "cell_sums", "normalise"]

_STEP = 1e-3  # of a standard deviation, for derivatives


@dataclass(frozen=True)
class Normalisation:
    """A signal region's yield, and how it divides among the fine `cells`.

    Each row of `statistical` is an independent 1σ shift of `shares`; `extrapolation` is another.
    `responses` has the change of each cell's yield, in events, under each perturbation.
    """

    total: Yield
    cells: Array
    shares: Floats
    statistical: Floats
    extrapolation: Floats
    responses: Mapping[str, Floats] = field(default_factory=dict)

    def by_cell(self, size: int, values: Floats | None = None) -> Floats:
        """The shares, or other values for `cells`, spread over all `size` fine cells."""
        return np.bincount(self.cells, self.shares if values is None else values, size).astype(np.float64)


def cell_sums(grid: RefinedGrid, table: Columns, weight: Floats | None = None) -> Floats:
    """The sum of weights in each fine cell."""
    sums = np.bincount(grid.fine.cells(table), weights(table) if weight is None else weight, grid.fine.size)
    return sums.astype(np.float64)


def normalise(
    target: Target,
    grid: RefinedGrid,
    *,
    refined: bool,
    simulation: Columns | None = None,
    perturbations: Mapping[str, Perturbation] | None = None,
) -> Mapping[str, Normalisation]:
    """Extrapolate the counts, or their ratio to simulation.

    The published formula takes an open bin as one step from its neighbour. The alternative follows the trend to each
    of its true values, with no sign of levelling off. `yield_extrapolation` is the RMS error if the truth lies anywhere
    between the two: the distance to the farther one, less its statistical part, over √3.

    Args:
        target: The control regions' events.
        grid: The regions.
        refined: Whether to take the geometric mean of the two, and not the published formula. The uncertainty then
            also holds c²/2, for the correction c = ln(extended / plain ABCD): a large one leaves a large next term.
        simulation: Its events in all regions, to extrapolate the ratio.
        perturbations: Changes of these inputs, by any key.

    Returns:
        Each signal region's yield, by its name.

    Raises:
        InputError: If the counts rise toward an open bin along a lone control.
    """
    counts, errors = _counts(grid, target.events)
    varied = {name: cell_sums(grid, target.events, target.varied(name)) for name in target.uncertainties}
    trials = np.vstack([counts, *varied.values(), *(counts + _STEP * np.diag(errors)[errors > 0])])
    simulated: list[Floats | None] = [None]
    if simulation is not None:
        sums, errors = _counts(grid, simulation)
        simulated = [sums, *(sums + _STEP * np.diag(errors)[errors > 0])]

    def predict(cell: int) -> Floats:
        """Further trials vary the simulation's counts."""
        tried = [(trials, simulated[0]), *((trials[:1], reference) for reference in simulated[1:])]
        return np.concatenate([_three_ways(grid, cell, *each, refined=refined) for each in tried], axis=1)

    signal = grid.coarse.signal
    predicted = [np.concatenate([predict(cell) for cell in cells], axis=-1) for cells in signal.values()]
    # Signal regions share some control regions and not others. A triangular factor keeps their correlations.
    factor = np.linalg.qr(np.transpose([_slopes(each, len(varied))[0] for each in predicted])).R
    factor *= np.where(np.diag(factor) < 0, -1, 1)[:, None]
    results = {}
    for (region, cells), each, loadings in zip(signal.items(), predicted, factor.T, strict=True):
        children = np.concatenate([np.flatnonzero(grid.parents == cell) for cell in cells])
        rates = {yield_statistics(rank): float(rate) for rank, rate in enumerate(loadings) if rate}
        responses = {
            key: _response(grid, cells, counts, simulated[0], perturbation, refined=refined)
            for key, perturbation in (perturbations or {}).items()
        }
        next_term = _correction(grid, cells, counts, simulated[0]) ** 2 / 2 if refined else 0.0
        results[region] = replace(_summarise(each, children, rates, list(varied), next_term), responses=responses)
    return results


def _three_ways(grid: RefinedGrid, cell: int, trials: Floats, simulated: Floats | None, *, refined: bool) -> Floats:
    """One cell's yields from (trials, fine cells) counts, as (nominal, textbook, alternative; trials; its parts)."""
    ways = Extrapolation(grid, cell, Stencil.of(grid.coarse, cell), simulated)
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        textbook, alternative = both = np.stack([ways.textbook(trials), ways.alternative(trials)])
    if not (np.isfinite(both) & (both > 0)).all():
        raise InputError(
            f"The yield of {grid.coarse.label(cell)} is undetermined: the counts do not fall toward this open "
            "bin, or a background's normalisation error could empty a control region."
        )
    nominal = np.sqrt(textbook * alternative) if refined and len(ways.stencil.axes) > 1 else textbook
    return np.stack([nominal, textbook, alternative])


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


def _response(
    grid: RefinedGrid,
    cells: tuple[int, ...],
    counts: Floats,
    simulated: Floats | None,
    perturbation: Perturbation,
    *,
    refined: bool,
) -> Floats:
    """The change of the fine cells' yields: to first order in the added events, and whole for a varied simulation."""

    def predict(trials: Floats, reference: Floats | None) -> Floats:
        return np.hstack([_three_ways(grid, cell, trials, reference, refined=refined)[0] for cell in cells])

    added = np.zeros_like(counts)
    if perturbation.added is not None:
        added = cell_sums(grid, in_cells(perturbation.added, grid.fine, grid.fine.control))
    step = _STEP / max(1.0, float(np.max(abs(added) / counts.clip(min=1))))
    nominal, moved = predict(np.stack([counts, counts + step * added]), simulated)
    change: Floats = (moved - nominal) / step
    if simulated is not None and perturbation.simulation is not None:
        varied = cell_sums(grid, in_cells(perturbation.simulation, grid.fine, grid.fine.used))
        change += predict(counts[None], varied)[0] - nominal
    return change


def _counts(grid: RefinedGrid, table: Columns) -> tuple[Floats, Floats]:
    return cell_sums(grid, table), np.sqrt(cell_sums(grid, table, weights(table) ** 2))


def _slopes(predicted: Floats, nuisances: int) -> Floats:
    """How the logarithm of each way's total moves with 1σ of each count."""
    logs = np.log(predicted.sum(axis=-1))
    return np.asarray((logs[:, 1 + nuisances :] - logs[:, :1]) / _STEP, np.float64)


def _summarise(
    predicted: Floats, cells: Array, rates: dict[Nuisance, float], nuisances: list[Nuisance], next_term: float
) -> Normalisation:
    totals, slopes = predicted.sum(axis=-1), _slopes(predicted, len(nuisances))
    gaps, shares = np.log(totals[:, 0] / totals[0, 0]), predicted / totals[..., None]
    farther = 1 + int(np.argmax(abs(gaps[1:])))
    excess = np.sqrt(max(0.0, gaps[farther] ** 2 - np.square(slopes[farther] - slopes[0]).sum()) / 3 + next_term**2)
    if excess > 1e-9:
        rates = rates | {YIELD_EXTRAPOLATION: float(np.copysign(excess, gaps[2] - gaps[1]))}
    rates = rates | {name: float(totals[0, row] / totals[0, 0] - 1) for row, name in enumerate(nuisances, 1)}
    nominal = shares[0, 0]
    statistical = (shares[0, 1 + len(nuisances) :] - nominal) / _STEP
    extrapolation = (shares[farther, 0] - nominal) / np.sqrt(3)
    total = Yield(float(totals[0, 0]), {nuisance: Rate.symmetric(rate) for nuisance, rate in rates.items()})
    return Normalisation(total, cells, nominal, statistical, extrapolation)
