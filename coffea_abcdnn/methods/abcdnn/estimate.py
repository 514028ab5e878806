"""`method: abcdnn` (arXiv:2008.03636): a flow for the shape, and extended ABCD for the yield."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

from threadpoolctl import threadpool_limits

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.prediction import Closure, Estimate, Prediction
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.fit import FitOptions
from coffea_abcdnn.flow.preprocessor import Bounds
from coffea_abcdnn.flow.schedule import MapLike, choose_device
from coffea_abcdnn.methods.abcd.normalisation import Normalisation as RegionYield
from coffea_abcdnn.methods.abcd.normalisation import cell_sums, normalise
from coffea_abcdnn.methods.abcd.stencil import held_out
from coffea_abcdnn.methods.abcdnn.chain import fit_chain, report_part
from coffea_abcdnn.methods.abcdnn.control_regions import with_diagnostics
from coffea_abcdnn.methods.abcdnn.inputs import Inputs, check_bounds, check_size
from coffea_abcdnn.methods.abcdnn.linearisation import responses
from coffea_abcdnn.methods.abcdnn.model import Model, model_of
from coffea_abcdnn.methods.abcdnn.perturbations import Perturbations
from coffea_abcdnn.methods.abcdnn.sampler import Sampler
from coffea_abcdnn.methods.abcdnn.settings import Normalisation, Source, Transform
from coffea_abcdnn.methods.abcdnn.shape import EnsembleShape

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
        members: The number of flows in the ensemble, or None for 6.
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
        perturbations, closure_layout = Perturbations.of(samples, inputs), held_out(regions)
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
        nominal, from_data, closure = _trainings(options, from_data=source != "data", closure=bool(closure_layout))
        method = _Method(source, normalisation)

        yields = method.yields(inputs, perturbations)
        estimate, model = method.predict(inputs, yields, perturbations, nominal)
        if source != "data":
            estimate = _with_data_only_alternative(estimate, inputs, yields, from_data)
        if closure_layout:
            estimate = replace(estimate, closures=(method.closure_test(inputs, *closure_layout, closure),))
    return estimate, model


@dataclass(frozen=True)
class _Method:
    """The steps that the signal regions and the closure test share."""

    source: Source
    normalisation: Normalisation

    def yields(self, inputs: Inputs, perturbations: Perturbations | None = None) -> Mapping[str, RegionYield]:
        """Each signal region's yield and its division among the refined cells, from extended ABCD."""
        simulation = inputs.simulation if self.normalisation == "simulation" else None
        given = perturbations.given if perturbations else None
        return normalise(inputs.data, inputs.grid, refined=True, simulation=simulation, perturbations=given)

    def predict(
        self, inputs: Inputs, yields: Mapping[str, RegionYield], perturbations: Perturbations, options: FitOptions
    ) -> tuple[Estimate, Model]:
        """Train the flows on the control regions, and send their source into each signal region."""
        chain = fit_chain(inputs, self.source, options, perturbations)
        sampler, predictions = Sampler(chain), {}
        for name, each in yields.items():
            shape = sampler.shape(each, constants.PREDICTED_ROWS)
            prediction = Prediction(each.total, shape, responses(sampler, each, perturbations))
            predictions[name] = prediction.with_systematics(perturbations.systematics)
        cell_yields = _cell_yields(inputs, yields)
        model = model_of(chain, {name: each.by_cell(len(cell_yields)) for name, each in yields.items()}, cell_yields)
        return with_diagnostics(Estimate(predictions), sampler, model, cell_yields), model

    def closure_test(self, inputs: Inputs, layout: Regions, tests_yield: bool, options: FitOptions) -> Closure:
        """Predict the control region that `layout` holds out, from the others alone."""
        [(label, cells)], known = layout.signal.items(), inputs.within(layout)
        normalisation = self.yields(known)[label]
        shape = Sampler(fit_chain(known, self.source, options)).shape(normalisation, constants.CLOSURE_ROWS)
        observed = inputs.data.within(layout, cells).output(inputs.columns)
        return Closure(label, Prediction(normalisation.total, shape), observed, tests_yield)


def _with_data_only_alternative(
    estimate: Estimate, inputs: Inputs, yields: Mapping[str, RegionYield], options: FitOptions
) -> Estimate:
    """Count the distance to a prediction from the data alone as an uncertainty.

    No control region can test what the simulation adds to the data's own trend.
    """
    sampler, predictions = Sampler(fit_chain(inputs, "data", options)), {}
    for name, prediction in estimate.predictions.items():
        assert isinstance(prediction.shape, EnsembleShape)
        events = sampler.sample(yields[name].by_cell(inputs.grid.fine.size), constants.PREDICTED_ROWS)[1]
        predictions[name] = replace(prediction, shape=replace(prediction.shape, alternative=events))
    return replace(estimate, predictions=predictions)


def _trainings(options: FitOptions, *, from_data: bool, closure: bool) -> list[FitOptions]:
    """The options of the nominal, the data-only and the closure training, each with its part of the progress."""
    trainings = [
        options,
        replace(options, members=int(from_data), moves=True, reweights=True),
        replace(options, members=closure * min(8, -(-options.members // 3)), seed=(options.seed[0], 1)),
    ]
    sizes = [each.members for each in trainings]
    return [
        replace(each, progress=partial(report_part, options.progress, sum(sizes[:turn]), sizes[turn], sum(sizes)))
        for turn, each in enumerate(trainings)
    ]


def _cell_yields(inputs: Inputs, yields: Mapping[str, RegionYield]) -> Floats:
    """The yield of each refined cell: observed in the control regions, and predicted in the signal regions."""
    totals = cell_sums(inputs.grid, inputs.data.events)
    for each in yields.values():
        totals[each.cells] = each.shares * each.total.value
    return totals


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
