"""`method: abcdnn` (arXiv:2008.03636): a flow for the shape, and extended ABCD for the yield."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, scaled, take, weights
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.nuisance import Nuisance, Rate
from coffea_abcdnn.core.prediction import Closure, Estimate, Prediction, Yield
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.flow.morph import Training
from coffea_abcdnn.flow.schedule import MapLike, choose_device
from coffea_abcdnn.flow.warp import Bounds
from coffea_abcdnn.methods.abcd.levels import Levels
from coffea_abcdnn.methods.abcd.normalisation import Normalisation, cell_sums, normalise
from coffea_abcdnn.methods.abcd.stencil import check_layout, held_out
from coffea_abcdnn.methods.abcd.target import Target, check_filled, in_cells, needed_columns
from coffea_abcdnn.methods.abcdnn.diagnostics import FlowDiagnostics
from coffea_abcdnn.methods.abcdnn.model import Model
from coffea_abcdnn.methods.abcdnn.stages import LEAST_EVENTS, Stages

__all__ = ["check_size", "estimate_abcdnn"]

MAX_FEATURES = 32
MAX_CONTROL_REGIONS = 100
_MEMBERS = 6
_ROWS, _CLOSURE_ROWS, _PLOTTED_ROWS = 1_000_000, 400_000, 40_000
_CHOICES = {
    "transform": ("both", "morph", "reweight"),
    "source": ("data", "simulation", "transfer"),
    "normalisation": ("abcd", "simulation"),
}


def check_size(regions: Regions, features: Sequence[str]) -> None:
    """Refuse what ABCDnn cannot do, before any event is read."""
    if not 1 <= len(features) <= MAX_FEATURES:
        raise InputError(f"ABCDnn takes 1 to {MAX_FEATURES} features, not {len(features)}.")
    if len(regions.control) > MAX_CONTROL_REGIONS:
        raise InputError(f"ABCDnn takes up to {MAX_CONTROL_REGIONS} control regions, not {len(regions.control)}.")
    if both := [name for name in features if name in regions.edges]:
        raise InputError(f"{both[0]!r} is a control variable, so it cannot be a feature of the flow too.")
    check_layout(regions)


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """More gain nothing on these thin matrices, and spin on a busy machine."""
    with threadpool_limits(1, "blas"):
        yield


@_one_blas_thread()
def estimate_abcdnn(
    samples: Samples,
    regions: Regions,
    features: Sequence[str],
    *,
    members: int | None = None,
    transform: str = "both",
    source: str = "data",
    normalisation: str = "abcd",
    bounds: Mapping[str, Bounds] | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: Callable[[float], None] = lambda _: None,
    map_members: MapLike | None = None,
) -> tuple[Estimate, Model]:
    """Predict each signal region, and rehearse the prediction on a held-out control region.

    The options are those of `method: abcdnn` in docs/config.md. `progress` is called with the fraction
    done. `map_members` is a function like `map`, through which the members train as separate tasks.
    """
    features, bounds = list(dict.fromkeys(features)), bounds or {}
    check_size(regions, features)
    _check_options({"transform": transform, "source": source, "normalisation": normalisation}, members)
    if not map_members:
        choose_device(device)
    target = Target.of(samples, regions, features)
    check_filled(target.events, regions, regions.control, "data", LEAST_EVENTS)
    _check_bounds(target.events, bounds, features)
    simulation = None
    if source != "data" or normalisation == "simulation":
        if samples.simulation is None:
            raise InputError("This `source` or `normalisation` needs a sample with `role: simulation`.")
        simulation = _simulated(samples.simulation, regions, features, "the simulation")
    if samples.shifted and source != "simulation":
        raise InputError("Shifted simulation is used only with `source: simulation`.")
    systematics = {name.removesuffix("Up").removesuffix("Down") for name in samples.shifted}
    if missing := {name + side for name in systematics for side in ("Up", "Down")} - set(samples.shifted):
        raise InputError(f"The shifted simulation {min(missing)!r} is missing: each shift needs both Up and Down.")
    count, rehearsal = members or _MEMBERS, held_out(regions)
    sizes = [
        count,
        *[1] * (len(target.uncertainties) + (source != "data")),
        *([min(8, -(-count // 3))] if rehearsal else []),
    ]
    limits = [bounds.get(name, (None, None)) for name in features]

    def fit(
        turn: int, data: Columns, levels: Levels, stream: int = 0, mode: tuple[str, str] = (source, transform)
    ) -> Stages:
        """One of the trainings in `sizes`, each with its part of the progress bar."""

        def report(done: float) -> None:
            progress((sum(sizes[:turn]) + done * sizes[turn]) / sum(sizes))

        training = Training(sizes[turn], mode[1], limits, (seed % 2**63, stream), device, map_members, report)
        return Stages.fit(data, simulated(levels.coarse), levels, features, mode[0], training)

    def simulated(layout: Regions) -> Columns | None:
        return None if simulation is None else in_cells(simulation, layout, layout.used)

    def count_yields(data: Target, layout: Regions) -> tuple[Levels, Mapping[str, Normalisation]]:
        ratio_to = simulated(layout)
        levels = Levels.choose(layout, data.events, ratio_to)
        return levels, normalise(data, levels, refined=True, simulation=ratio_to if normalisation != "abcd" else None)

    levels, yields = count_yields(target, regions)
    stages = fit(0, target.events, levels)
    model = stages.model(target.events, yields)
    shapes = {name: stages.pool.shape(each, _ROWS) for name, each in yields.items()}
    estimate = _with_plots(Estimate({}), stages, model, target, yields)
    for turn, (nuisance, (_, size)) in enumerate(target.uncertainties.items(), 1):
        # Subtracting less is always possible, and a large step stands clear of the retraining's noise.
        sigmas = -min(3, 0.9 / size)
        stages = fit(turn, {**target.events, WEIGHT: target.varied(nuisance, sigmas)}, levels)
        for name, shape in shapes.items():
            copy = stages.pool.counterpart(shape, yields[name], sigmas)
            shapes[name] = replace(shape, varied={**shape.varied, nuisance.name: copy})
    if source != "data":
        stages = fit(len(target.uncertainties) + 1, target.events, levels, mode=("data", "both"))
    predictions = {}
    for name, shape in shapes.items():
        shifted = _shifted(samples.shifted, model, name)
        total = _with_shifts(yields[name].total, shifted) if normalisation != "abcd" else yields[name].total
        if source != "data":
            # No control region can test what simulation adds to the data's own trend.
            shares = yields[name].by_cell(levels.fine.size)
            shape = replace(shape, alternative=stages.pool.sample(shares, _ROWS)[1])
        predictions[name] = Prediction(total, replace(shape, shifted=shifted))
    closures = []
    del stages  # The rehearsal needs the memory.
    if rehearsal:
        layout, tests_yield = rehearsal
        [(label, cells)], known = layout.signal.items(), target.within(layout, layout.control)
        levels, yields = count_yields(known, layout)
        shape = fit(len(sizes) - 1, known.events, levels, stream=1).pool.shape(yields[label], _CLOSURE_ROWS)
        observed = target.within(layout, cells).output(features)
        closures.append(Closure(label, Prediction(yields[label].total, shape), observed, tests_yield))
    return replace(estimate, predictions=predictions, closures=tuple(closures)), model


def _check_options(options: Mapping[str, str], members: int | None) -> None:
    for key, value in options.items():
        if value not in _CHOICES[key]:
            raise InputError(f"`{key}` cannot be {value!r}. {suggest(value, _CHOICES[key])}")
    if members is not None and members < 1:
        raise InputError(f"`members` must be at least 1, not {members}.")


def _check_bounds(events: Columns, bounds: Mapping[str, Bounds], features: Sequence[str]) -> None:
    for name, (low, high) in bounds.items():
        if name not in features:
            raise InputError(f"There are bounds for {name!r}, which is not a feature. {suggest(name, features)}")
        values = events[name]
        if outside := (0 if low is None else (values < low).sum()) + (0 if high is None else (values > high).sum()):
            raise InputError(f"{outside} control-region events have {name!r} outside its bounds [{low}, {high}].")


def _simulated(table: Columns, regions: Regions, features: Sequence[str], sample: str) -> Columns:
    table = needed_columns(in_cells(table, regions, regions.used), [*features, *regions.edges], sample)
    check_filled(table, regions, regions.used, sample, LEAST_EVENTS)
    return table


def _corrected(model: Model, table: Columns) -> Columns:
    result = model.apply(table)
    return {**result, WEIGHT: result[WEIGHT] * weights(table)}


def _shifted(tables: Mapping[str, Columns], model: Model, region: str) -> dict[str, tuple[Columns, Columns]]:
    """Each systematic's up and down simulation in the signal region, corrected."""

    def corrected(name: str) -> Columns:
        table = in_cells(tables[name], model.regions, model.regions.signal[region])
        return _corrected(model, needed_columns(table, model.inputs, name))

    return {name[:-2]: (corrected(name), corrected(f"{name[:-2]}Down")) for name in tables if name.endswith("Up")}


def _with_shifts(total: Yield, shifted: Mapping[str, tuple[Columns, Columns]]) -> Yield:
    rates = {
        Nuisance.systematic(name): Rate.symmetric(float(weights(up).sum() - weights(down).sum()) / 2 / total.value)
        for name, (up, down) in shifted.items()
    }
    return Yield(total.value, {**total.rates, **rates})


def _with_plots(
    estimate: Estimate, stages: Stages, model: Model, target: Target, yields: Mapping[str, Normalisation]
) -> Estimate:
    """The model in each control region, and each feature's map there and in the signal regions."""
    levels, regions = stages.levels, stages.levels.coarse
    counts = cell_sums(levels, target.events)
    for each in yields.values():
        counts[each.cells] = each.shares * each.total.value
    rows = max(5000, min(_PLOTTED_ROWS, 10 * _PLOTTED_ROWS // len(regions.used)))
    fitted, maps = {}, {name: dict[str, Floats]() for name in stages.features}
    for cell in regions.used:
        shares = counts * (levels.parents == cell)
        if stages.corrects:
            before = take(in_cells(stages.inputs, regions, [cell]), slice(rows))
            after = _corrected(model, before)
        else:
            before, after = stages.pool.sample(shares / shares.sum(), rows)
        if cell in regions.control:
            fitted[regions.label(cell)] = scaled(after, shares.sum() / weights(after).sum())
        for name in stages.features:
            maps[name][regions.label(cell)] = _quantile_curves(before[name], after[name])
    source = take({name: stages.inputs[name] for name in (*stages.features, *regions.edges, WEIGHT)}, slice(5 * rows))
    losses = [fit.losses for fit in stages.trained[-1].fits]
    steps = max(map(len, losses))
    curves = np.array([np.pad(each, (0, steps - len(each)), "edge") for each in losses]).T
    return replace(
        estimate, fitted=fitted, source=source, diagnostics=FlowDiagnostics(np.arange(float(steps)), curves, maps)
    )


def _quantile_curves(before: Floats, after: Floats) -> Floats:
    count = min(30, len(before))
    groups = np.argsort(before[: len(before) // count * count]).reshape(count, -1)
    return np.vstack([np.median(before[groups], axis=1), np.quantile(after[groups], [0.16, 0.5, 0.84], axis=1)])
