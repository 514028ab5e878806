"""`method: abcdnn` (arXiv:2008.03636): a flow for the shape, and extended ABCD for the yield."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from coffea_abcdnn.abcd import check_layout, held_out
from coffea_abcdnn.columns import WEIGHT, Columns, Floats, scaled, take, weights
from coffea_abcdnn.errors import InputError, suggest
from coffea_abcdnn.estimates.normalisation import Normalisation, cell_sums, normalise
from coffea_abcdnn.estimates.stages import LEAST_EVENTS, Stages
from coffea_abcdnn.estimates.target import Target, check_filled, in_cells, needed_columns
from coffea_abcdnn.flow.morph import MapLike, Training, choose_device
from coffea_abcdnn.flow.warp import Bounds
from coffea_abcdnn.levels import Levels
from coffea_abcdnn.model import Model
from coffea_abcdnn.prediction import Closure, Estimate, Prediction, Samples, Yield
from coffea_abcdnn.prediction.diagnostics import FlowDiagnostics
from coffea_abcdnn.regions import Regions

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
    count, rehearsal = members or _MEMBERS, held_out(regions)
    rehearsed = min(8, -(-count // 3)) if rehearsal else 0
    share = count / (count + rehearsed)
    limits = [bounds.get(name, (None, None)) for name in features]
    training = Training(
        count, transform, limits, (seed % 2**63, 0), device, map_members, lambda done: progress(done * share)
    )

    def fit(layout: Regions, training: Training) -> tuple[Stages, dict[str, Normalisation]]:
        data = target.within(layout, layout.control)
        simulated = None if simulation is None else in_cells(simulation, layout, layout.used)
        levels = Levels.choose(layout, data.events, simulated)
        yields = normalise(data, levels, refined=True, simulation=simulated if normalisation == "simulation" else None)
        return Stages.fit(data, simulated, levels, features, source, training), dict(yields)

    stages, yields = fit(regions, training)
    model = stages.model(target, yields)
    shifted = _shifted(samples.shifted, stages, model) if stages.corrects else {}
    predictions = {}
    for name, each in yields.items():
        pairs = {key: (tables[0][name], tables[1][name]) for key, tables in shifted.items()}
        total = _with_shifts(each.total, pairs) if normalisation == "simulation" else each.total
        predictions[name] = Prediction(total, stages.pool.shape(each, _ROWS, pairs))
    estimate = _with_plots(Estimate(predictions), stages, model, target, yields)
    del stages
    if rehearsal:
        layout, tests_yield = rehearsal
        [(label, cells)] = layout.signal.items()
        later = replace(
            training,
            members=rehearsed,
            seed=(seed % 2**63, 1),
            progress=lambda done: progress(share + done * (1 - share)),
        )
        stages, yields = fit(layout, later)
        prediction = Prediction(yields[label].total, stages.pool.shape(yields[label], _CLOSURE_ROWS, {}))
        closure = Closure(label, prediction, target.within(layout, cells).output(features), tests_yield)
        estimate = replace(estimate, closures=(closure,))
    return estimate, model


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


def _shifted(tables: Mapping[str, Columns], stages: Stages, model: Model) -> dict[str, list[dict[str, Columns]]]:
    """For each systematic, the corrected up and down samples by signal region. A lone shift is mirrored."""
    regions = model.regions

    def by_region(name: str) -> dict[str, Columns]:
        table = _simulated(tables[name], regions, model.features, name) if name in tables else stages.inputs
        return {key: _corrected(model, in_cells(table, regions, cells)) for key, cells in regions.signal.items()}

    pairs = {}
    for name in dict.fromkeys(key.removesuffix("Up").removesuffix("Down") for key in tables):
        pairs[name] = [by_region(name + side) for side in ("Up", "Down")]
    return pairs


def _with_shifts(total: Yield, shifted: Mapping[str, tuple[Columns, Columns]]) -> Yield:
    rates = {
        name: float(weights(up).sum() - weights(down).sum()) / 2 / total.value for name, (up, down) in shifted.items()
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
        estimate, fitted=fitted, source=source, diagnostics=FlowDiagnostics(np.arange(1.0, steps + 1), curves, maps)
    )


def _quantile_curves(before: Floats, after: Floats) -> Floats:
    groups = np.array_split(np.argsort(before), min(30, len(before)))
    return np.array([[np.median(before[rows]), *np.quantile(after[rows], [0.16, 0.5, 0.84])] for rows in groups]).T
