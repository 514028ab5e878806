"""The signal regions' yields and their uncertainties, from extended ABCD."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.prediction import Yield
from coffea_abcdnn.methods.abcd.levels import Levels
from coffea_abcdnn.methods.abcd.stencil import Stencil
from coffea_abcdnn.methods.abcd.target import Target
from coffea_abcdnn.methods.abcd.yields import Extrapolation

__all__ = ["Normalisation", "cell_sums", "normalise"]

_STEP = 1e-3  # of a standard deviation, for derivatives


@dataclass(frozen=True)
class Normalisation:
    """A signal region's yield, and how it divides among the fine `cells`.

    Each row of `statistical` is an independent 1σ shift of `shares`; `extrapolation` is another.
    """

    total: Yield
    cells: Array
    shares: Floats
    statistical: Floats
    extrapolation: Floats

    def by_cell(self, size: int, values: Floats | None = None) -> Floats:
        """The shares, or other values for `cells`, spread over all `size` fine cells."""
        return np.bincount(self.cells, self.shares if values is None else values, size).astype(np.float64)


def cell_sums(levels: Levels, table: Columns, weight: Floats | None = None) -> Floats:
    """The sum of weights in each fine cell."""
    sums = np.bincount(levels.fine.cells(table), weights(table) if weight is None else weight, levels.fine.size)
    return sums.astype(np.float64)


def normalise(
    target: Target, levels: Levels, *, refined: bool, simulation: Columns | None = None
) -> Mapping[str, Normalisation]:
    """Extrapolate the counts or, given `simulation`, their ratio to it.

    The published formula takes an open bin as one step from its neighbour. The alternative follows the
    trend to each of its true values, with no sign of levelling off. `refined` takes their geometric
    mean. `yield_extrapolation` is the RMS error if the truth lies anywhere between the two: the distance
    to the farther one, less its statistical part, over √3.
    """
    counts, errors = _counts(levels, target.events)
    varied = {name: cell_sums(levels, target.events, target.varied(name)) for name in target.uncertainties}
    trials = np.vstack([counts, *varied.values(), *(counts + _STEP * np.diag(errors)[errors > 0])])
    simulated: list[Floats | None] = [None]
    if simulation is not None:
        sums, errors = _counts(levels, simulation)
        simulated = [sums, *(sums + _STEP * np.diag(errors)[errors > 0])]

    def predict(cell: int) -> Floats:
        """(nominal, textbook, alternative; trials; fine cells)."""
        stencil, rows = Stencil.of(levels.coarse, cell), []
        for number, reference in enumerate(simulated):
            ways, tried = Extrapolation(levels, cell, stencil, reference), trials[:1] if number else trials
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                rows.append(np.stack([ways.textbook(tried), ways.alternative(tried)]))
        textbook, alternative = both = np.concatenate(rows, axis=1)
        if not (np.isfinite(both) & (both > 0)).all():
            raise InputError(
                f"The yield of {levels.coarse.label(cell)} is undetermined: the counts do not fall toward this open "
                "bin, or a background's normalisation error could empty a control region."
            )
        nominal = np.sqrt(textbook * alternative) if refined and len(stencil.axes) > 1 else textbook
        return np.stack([nominal, textbook, alternative])

    signal = levels.coarse.signal
    predicted = [np.concatenate([predict(cell) for cell in cells], axis=-1) for cells in signal.values()]
    # Signal regions share some control regions and not others. A triangular factor keeps their correlations.
    factor = np.linalg.qr(np.transpose([_slopes(each, len(varied))[0] for each in predicted])).R
    factor *= np.where(np.diag(factor) < 0, -1, 1)[:, None]
    results = {}
    for (region, cells), each, loadings in zip(signal.items(), predicted, factor.T, strict=True):
        children = np.concatenate([np.flatnonzero(levels.parents == cell) for cell in cells])
        rates = {f"yield_stat{rank + 1 if rank else ''}": float(rate) for rank, rate in enumerate(loadings) if rate}
        results[region] = _summarise(each, children, rates, list(varied))
    return results


def _counts(levels: Levels, table: Columns) -> tuple[Floats, Floats]:
    return cell_sums(levels, table), np.sqrt(cell_sums(levels, table, weights(table) ** 2))


def _slopes(predicted: Floats, nuisances: int) -> Floats:
    """How the logarithm of each way's total moves with 1σ of each count."""
    logs = np.log(predicted.sum(axis=-1))
    return np.asarray((logs[:, 1 + nuisances :] - logs[:, :1]) / _STEP, np.float64)


def _summarise(predicted: Floats, cells: Array, rates: dict[str, float], nuisances: list[str]) -> Normalisation:
    totals, slopes = predicted.sum(axis=-1), _slopes(predicted, len(nuisances))
    gaps, shares = np.log(totals[:, 0] / totals[0, 0]), predicted / totals[..., None]
    farther = 1 + int(np.argmax(abs(gaps[1:])))
    excess = np.sqrt(max(0.0, gaps[farther] ** 2 - np.square(slopes[farther] - slopes[0]).sum()) / 3)
    if excess > 1e-9:
        rates = rates | {"yield_extrapolation": float(np.copysign(excess, gaps[2] - gaps[1]))}
    rates = rates | {name: float(totals[0, row] / totals[0, 0] - 1) for row, name in enumerate(nuisances, 1)}
    nominal = shares[0, 0]
    statistical = (shares[0, 1 + len(nuisances) :] - nominal) / _STEP
    extrapolation = (shares[farther, 0] - nominal) / np.sqrt(3)
    return Normalisation(Yield(float(totals[0, 0]), rates), cells, nominal, statistical, extrapolation)
