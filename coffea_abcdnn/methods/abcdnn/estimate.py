"""`method: abcdnn` (arXiv:2008.03636): a flow for the shape, and extended ABCD for the yield."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
from threadpoolctl import threadpool_limits

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.fit import FitOptions, check_distance
from coffea_abcdnn.flow.preprocessor import Bounds
from coffea_abcdnn.flow.schedule import MapLike, choose_device
from coffea_abcdnn.methods.abcd.normalisation import UndeterminedYield
from coffea_abcdnn.methods.abcd.stencil import held_out
from coffea_abcdnn.methods.abcdnn.chain import fit_chain, report_part
from coffea_abcdnn.methods.abcdnn.closure import ClosureTest
from coffea_abcdnn.methods.abcdnn.control_regions import with_diagnostics
from coffea_abcdnn.methods.abcdnn.inputs import Inputs, check_bounds, check_size
from coffea_abcdnn.methods.abcdnn.model import Model, model_of
from coffea_abcdnn.methods.abcdnn.perturbations import Perturbations
from coffea_abcdnn.methods.abcdnn.predictor import Predictor
from coffea_abcdnn.methods.abcdnn.sampler import Sampler
from coffea_abcdnn.methods.abcdnn.settings import Normalisation, Source, Transform
from coffea_abcdnn.methods.abcdnn.shape import EnsembleShape
from coffea_abcdnn.methods.abcdnn.stacking import stacked_share
from coffea_abcdnn.methods.abcdnn.structure import breaks_an_edge, has_angle

__all__ = ["check_size", "estimate_abcdnn"]


def estimate_abcdnn(
    samples: Samples,
    regions: Regions,
    features: Sequence[str],
    *,
    members: int | None = None,
    transform: Transform = "both",
    source: Source = "data",
    normalisation: Normalisation = "abcd",
    bounds: Mapping[str, Bounds] | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: Callable[[float], None] = lambda _: None,
    map_members: MapLike | None = None,
) -> tuple[Estimate, Model]:
    """Predict the background in each signal region, and make a closure test on a held-out control region.

    Args:
        samples: The data, and any simulation, backgrounds to subtract and perturbations. Data in a signal region are
            never read.
        regions: The grid of control variables, and its signal regions.
        features: The columns to predict: 1 to 32, none of them a control.
        members: The number of flows in the ensemble, or None for 4.
        transform: "morph" moves events, "reweight" weights them, and "both" does both.
        source: "data" morphs the control regions' data (the paper's Eq. 9). "simulation" corrects the simulation
            (Eq. 10). "transfer" learns Eq. 9 on the simulation, and applies it to the data.
        normalisation: "abcd" extrapolates the data's counts to the yield, and "simulation" their ratio to simulation.
        bounds: (low, high) for any feature, with None for an open side. Others are read from the control regions.
        seed: Of all that is random.
        device: The torch device to train on, or None for a CUDA GPU if there is one.
        progress: Called with the fraction done.
        map_members: A function like `map`, through which the members train as separate tasks.

    Returns:
        The estimate, and the trained model. The estimate has a prediction for each signal region, with a response to
        each of `samples.perturbations`, and the closure test if the grid allows one. It is not yet widened by any
        non-closure.

    Raises:
        InputError: If an option is unknown, a column is missing or not finite, or a region has too few events.
    """
    features, bounds = list(dict.fromkeys(features)), bounds or {}
    check_size(regions, features)
    _check_options(members, transform, source, normalisation)
    if not map_members:
        choose_device(device)
    # More threads gain nothing on these thin matrices, and spin on a busy machine.
    with threadpool_limits(1, "blas"):
        inputs = Inputs.of(samples, regions, features, simulated=source != "data" or normalisation == "simulation")
        check_bounds(inputs, bounds)
        options = FitOptions(
            members=members or constants.MEMBERS,
            bounds=[bounds.get(name, (None, None)) for name in features],
            seed=(seed % 2**63, 0),
            moves=transform != "reweight",
            reweights=transform != "morph",
            device=device,
            map_members=map_members,
            progress=progress,
        )
        estimate, model = _estimate(samples, inputs, source, transform, normalisation, options)
    progress(1.0)
    return estimate, model


def _estimate(
    samples: Samples,
    inputs: Inputs,
    source: Source,
    transform: Transform,
    normalisation: Normalisation,
    options: FitOptions,
) -> tuple[Estimate, Model]:
    """Train without each held-out region, weigh the members there, and predict from all control regions."""
    layouts = held_out(inputs.grid.coarse)
    nominal, from_data, *others = _trainings(options, from_data=source != "data", closures=len(layouts))
    predictor = partial(Predictor, source=source, simulated_yield=normalisation == "simulation")
    real = predictor(inputs, nominal, Perturbations.of(samples, inputs), rows=constants.PREDICTED_ROWS)

    share = _fixed_share(real, source, transform)
    tests, of_closure = [], partial(predictor, perturbations=Perturbations(), rows=constants.CLOSURE_ROWS)
    for layout, own in zip(layouts, others, strict=True):
        with suppress(UndeterminedYield):
            tests.append(ClosureTest.of(of_closure(inputs.within(layout.regions), own), inputs, layout, share))
    if share is None:
        share = real.overlap * stacked_share([test.contest() for test in tests], inputs.features)
        share *= share >= constants.LEAST_SHARE

    few = len(inputs.features) <= constants.FEW_FEATURES
    estimate = Estimate(
        real.predictions(share, with_flows=share < 1 or (transform == "both" and few)),
        tuple(test.closure(share) for test in tests),
    )
    if source != "data":
        estimate = _with_data_only_alternative(estimate, real, from_data)
    model = model_of(real, share)
    return with_diagnostics(estimate, real, model), model


def _fixed_share(real: Predictor, source: Source, transform: Transform) -> float | None:
    """The share of the prediction that is real events with new weights, or None if the closure tests are to choose."""
    if source != "data" or transform == "morph":
        return 0.0
    if transform == "reweight":
        check_distance(real.distance)
        return 1.0
    within_reach = real.distance <= constants.FARTHEST_REWEIGHTING and real.overlap > 0.5
    return 1.0 if within_reach and _needs_real_events(real) else None


def _needs_real_events(real: Predictor) -> bool:
    """Whether moved events would break some structure. Among many features no test could find it."""
    data, features = real.inputs.data.events, real.inputs.features
    if len(features) > constants.FEW_FEATURES or has_angle(data, features):
        return True
    control = real.cell_yields * np.isin(np.arange(len(real.cell_yields)), real.inputs.grid.fine.control)
    return breaks_an_edge(data, real.sampler.sample(control.clip(min=0), constants.EDGE_TEST_ROWS)[1], features)


def _with_data_only_alternative(estimate: Estimate, real: Predictor, options: FitOptions) -> Estimate:
    """Count the distance to a prediction from the data alone as an uncertainty.

    No control region can test what the simulation adds to the data's own trend.
    """
    chain = fit_chain(real.inputs, "data", options, Perturbations(), max(map(real.rows, real.yields)))
    sampler, predictions = Sampler(chain), {}
    for name, prediction in estimate.predictions.items():
        assert isinstance(prediction.shape, EnsembleShape)
        events = sampler.sample(real.yields[name].by_cell(real.inputs.grid.fine.size), real.rows(name))[1]
        predictions[name] = replace(prediction, shape=replace(prediction.shape, alternative=events))
    return replace(estimate, predictions=predictions)


def _trainings(options: FitOptions, *, from_data: bool, closures: int) -> list[FitOptions]:
    """The options of the nominal training, the data-only one and each closure test's, with their parts of the progress.

    The closure tests together train half as many members as the nominal.
    """
    members = min(8, -(-options.members // (2 * max(closures, 1))))
    tests = [replace(options, members=members, seed=(options.seed[0], 1 + number)) for number in range(closures)]
    trainings = [*tests, options, replace(options, members=int(from_data), moves=True, reweights=True)]
    sizes = [each.members for each in trainings]
    *tests, nominal, data_only = (
        replace(each, progress=partial(report_part, options.progress, sum(sizes[:turn]), sizes[turn], sum(sizes)))
        for turn, each in enumerate(trainings)
    )
    return [nominal, data_only, *tests]


def _check_options(members: int | None, transform: str, source: str, normalisation: str) -> None:
    given = {
        "transform": (transform, get_args(Transform)),
        "source": (source, get_args(Source)),
        "normalisation": (normalisation, get_args(Normalisation)),
    }
    for key, (value, choices) in given.items():
        if value not in choices:
            raise InputError(f"`{key}` cannot be {value!r}. {suggest(value, choices)}")
    if members is not None and members < 1:
        raise InputError(f"`members` must be at least 1, not {members}.")
