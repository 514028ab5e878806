"""The flows that each kind of `source` needs: the paper's Eq. 9, learned on data or on simulation, and its Eq. 10."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, length, scaled, take
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.fit import EnsembleFit, FitOptions, fit_ensemble
from coffea_abcdnn.flow.response import AddedEvents, Change
from coffea_abcdnn.methods.abcd.normalisation import cell_sums
from coffea_abcdnn.methods.abcd.randomness import event_hashes
from coffea_abcdnn.methods.abcd.refinement import cell_sizes
from coffea_abcdnn.methods.abcd.signed_events import SignedEvents
from coffea_abcdnn.methods.abcdnn.inputs import LEAST_EVENTS, Inputs
from coffea_abcdnn.methods.abcdnn.perturbations import Perturbations
from coffea_abcdnn.methods.abcdnn.settings import Source

__all__ = ["FlowChain", "fit_chain", "report_part"]


@dataclass(frozen=True)
class FlowChain:
    """Trained flows, and the events that they predict from.

    Attributes:
        inputs: What they were trained on.
        fits: The flow that moves events between cells (Eq. 9), and then any that corrects them there (Eq. 10).
        source: The events that enter the first flow, in random order.
        source_is_data: Whether those are data, as opposed to simulation.
        applied: Events like those that users send through the last flow, in random order.
        applied_sums: The weight of all such events in each cell: `applied` may be a sample of them.
        cell_factors: A factor on the weight of such an event, by its cell.
        options: Of the training.
    """

    inputs: Inputs
    fits: tuple[EnsembleFit, ...]
    source: Columns
    source_is_data: bool
    applied: Columns
    applied_sums: Floats
    cell_factors: Floats
    options: FitOptions

    @property
    def corrects(self) -> bool:
        """Whether the last flow is a correction of simulation."""
        return len(self.fits) > 1


def fit_chain(
    inputs: Inputs, source: Source, options: FitOptions, perturbations: Perturbations, rows: int
) -> FlowChain:
    """Train the flows for one `source`. Each member also gets its response to each of `perturbations`.

    Training uses every event. Of pooled data, the chain then keeps as many as will be needed to predict `rows`.
    """
    order = np.argsort(event_hashes(inputs.data.events, inputs.features, inputs.grid.fine, options.seed))
    if source == "data" or inputs.simulation is None:
        return _from_data(inputs, order, options, perturbations, rows)
    data = take(inputs.data.events, order)
    simulation = take(inputs.simulation, np.random.default_rng(options.seed).permutation(length(inputs.simulation)))
    train = _transferred if source == "transfer" else _from_simulation
    return train(inputs, data, simulation, options, perturbations)


def _from_data(inputs: Inputs, order: Array, options: FitOptions, perturbations: Perturbations, rows: int) -> FlowChain:
    """Eq. 9: morph the pooled control regions into each of them. `order` shuffles their events."""
    data = inputs.data.events
    sums = cell_sums(inputs.grid, data)
    changes = [
        Change(_in_each_cell(added, inputs, sums), _in_pool(added, inputs, sums.sum()))
        for added, _ in _differences(inputs, perturbations)
    ]
    events, design = Events.of(data, inputs.features, inputs.grid.fine).rows(order), _design(inputs, data)
    fit = fit_ensemble(events, events, design, _signal_cells(inputs), options, pooled=True, changes=changes)
    source = take(data, order[: max(rows, options.members * constants.LEAST_MEMBER_ROWS)])
    return FlowChain(inputs, (fit,), source, True, source, sums, np.ones(len(sums)), options)


def _transferred(
    inputs: Inputs, data: Columns, simulation: Columns, options: FitOptions, perturbations: Perturbations
) -> FlowChain:
    """Eq. 9, learned on simulation in all regions and applied to the control regions' data."""
    grid, sums = inputs.grid, cell_sums(inputs.grid, data)
    control, simulated_sums = list(grid.fine.control), cell_sums(grid, simulation)
    pool = take(simulation, np.isin(grid.fine.cells(simulation), control))
    changes = [
        Change(
            _in_each_cell(varied, inputs, simulated_sums),
            _in_pool(varied and varied.rows(np.isin(varied.cells, control)), inputs, simulated_sums[control].sum()),
        )
        for _, varied in _differences(inputs, perturbations)
    ]
    design = _design(inputs, simulation, signal_cells=_signal_cells(inputs))
    fit = _fit(inputs, pool, _learnable(inputs, simulation), design, _part(options, 0, 1), changes, pooled=True)
    # The map was learned for the simulation's mixture of cells, so the data are weighted to that mixture.
    factors = np.divide(cell_sums(grid, pool), sums, out=np.zeros(len(sums)), where=sums > 0)
    source = scaled(data, factors[grid.fine.cells(data)])
    return FlowChain(inputs, (fit,), source, True, data, sums, factors, options)


def _from_simulation(
    inputs: Inputs, data: Columns, simulation: Columns, options: FitOptions, perturbations: Perturbations
) -> FlowChain:
    """Eq. 10, after Eq. 9 has morphed all the simulation into its signal region, which removes most of its noise."""
    grid, pool = inputs.grid, _learnable(inputs, simulation)
    sums, data_sums = cell_sums(grid, simulation), cell_sums(grid, data)
    pooling_changes, correction_changes = [], []
    for added, varied in _differences(inputs, perturbations):
        # The pool stays nominal and the first flow takes it to the varied regions. Its response is then smooth, and
        # cancels against the correction's as far as it should; that of a varied pool would be mostly noise.
        pooling_changes.append(Change(target=_in_each_cell(varied, inputs, sums)))
        correction_changes.append(Change(_in_each_cell(added, inputs, data_sums), pooling_changes[-1].target))
    design = _design(inputs, simulation, signal_cells=_signal_cells(inputs))
    pooling = _fit(inputs, pool, pool, design, _part(options, 0, 2), pooling_changes, pooled=True)

    design = _design(inputs, data, slopes=constants.CORRECTION_SLOPES)
    correction = _fit(inputs, simulation, data, design, _part(options, 1, 2), correction_changes, pooled=False)
    return FlowChain(inputs, (pooling, correction), pool, False, simulation, sums, np.ones(len(sums)), options)


def _fit(
    inputs: Inputs,
    source: Columns,
    target: Columns,
    design: Design,
    options: FitOptions,
    changes: Sequence[Change],
    *,
    pooled: bool,
) -> EnsembleFit:
    """Train one ensemble to morph the table `source` into the table `target`."""
    wanted = Events.of(target, inputs.features, inputs.grid.fine)
    given = wanted if source is target else Events.of(source, inputs.features, inputs.grid.fine)
    return fit_ensemble(given, wanted, design, _signal_cells(inputs), options, pooled=pooled, changes=changes)


def _design(inputs: Inputs, target: Columns, slopes: float = 1, signal_cells: Sequence[int] = ()) -> Design:
    counts = cell_sizes(inputs.grid.fine, target)
    return Design.build(inputs.grid.steps(), counts, slopes=slopes, signal_cells=signal_cells)


def _signal_cells(inputs: Inputs) -> list[int]:
    return [cell for cells in inputs.grid.fine.signal.values() for cell in cells]


def _learnable(inputs: Inputs, simulation: Columns) -> Columns:
    """The simulation in the cells where it has events enough."""
    fine = inputs.grid.fine
    return take(simulation, (cell_sizes(fine, simulation) >= LEAST_EVENTS)[fine.cells(simulation)])


def _part(options: FitOptions, number: int, count: int) -> FitOptions:
    """The options for one of `count` flows: its own seed, and its share of the progress."""
    progress = partial(report_part, options.progress, number, 1, count)
    return replace(options, seed=(*options.seed, number), progress=progress)


def report_part(progress: Callable[[float], None], start: int, size: int, whole: int, done: float) -> None:
    """Report that a part of the work, which begins at `start` and takes `size` of the `whole`, is `done` so far."""
    progress((start + size * done) / whole)


def _differences(
    inputs: Inputs, perturbations: Perturbations
) -> Iterator[tuple[SignedEvents | None, SignedEvents | None]]:
    """What each perturbation adds to the data and to the simulation, made one at a time to save memory."""
    for key in perturbations.given:
        yield perturbations.added_data(key, inputs), perturbations.added_simulation(key, inputs)


def _in_each_cell(added: SignedEvents | None, inputs: Inputs, sums: Floats) -> AddedEvents | None:
    """A sample of the events, as shares of the weight `sums` of their cells."""
    if added is None:
        return None
    sample = added.thinned(constants.RESPONSE_EVENTS, by_cell=True)
    return _as_shares(sample, inputs, np.where(sums > 0, sums, np.inf)[sample.cells])


def _in_pool(added: SignedEvents | None, inputs: Inputs, total: float) -> AddedEvents | None:
    """A sample of the events, as shares of the `total` weight of a pooled source."""
    return None if added is None else _as_shares(added.thinned(constants.RESPONSE_EVENTS), inputs, total)


def _as_shares(added: SignedEvents, inputs: Inputs, totals: Floats | float) -> AddedEvents:
    return AddedEvents(Events.of(scaled(added.table, 1 / totals), inputs.features, inputs.grid.fine), added.uniform(1))
