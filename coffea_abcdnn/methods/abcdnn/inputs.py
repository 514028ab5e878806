"""The samples that ABCDnn learns from, checked and cut down to the regions that it may see."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.columns import Columns, check_within_bounds
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.regions import Regions, in_cells
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.flow.preprocessor import Bounds
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.stencil import check_layout
from coffea_abcdnn.methods.abcd.target import Target, check_filled, needed_columns

__all__ = ["LEAST_EVENTS", "Inputs", "check_bounds", "check_size"]

MAX_FEATURES = 32
MAX_CONTROL_REGIONS = 100
LEAST_EVENTS = 50  # effective events that a region needs for its shape to be learned


@dataclass(frozen=True)
class Inputs:
    """What one prediction is made from.

    Attributes:
        features: The columns to predict.
        data: The control regions' data, less the known backgrounds.
        simulation: The simulation in the control and signal regions, or None if no option uses it.
        grid: The regions, and their refinement.
    """

    features: tuple[str, ...]
    data: Target
    simulation: Columns | None
    grid: RefinedGrid

    @classmethod
    def of(cls, samples: Samples, regions: Regions, features: Sequence[str], *, simulated: bool) -> "Inputs":
        """Check the samples, and the simulation too if the prediction is `simulated` in any way."""
        data = Target.of(samples, regions, features)
        check_filled(data.events, regions, regions.control, "data", LEAST_EVENTS)
        simulation = None
        if simulated:
            if samples.simulation is None:
                raise InputError("This `source` or `normalisation` needs a sample with `role: simulation`.")
            names = [*features, *regions.edges]
            simulation = needed_columns(in_cells(samples.simulation, regions, regions.used), names, "the simulation")
            check_filled(simulation, regions, regions.used, "the simulation", LEAST_EVENTS)
        for name in features:
            _check_resolution(data.events, name)
        return cls(tuple(features), data, simulation, RefinedGrid.choose(regions, data.events, simulation))

    def within(self, regions: Regions) -> "Inputs":
        """The same samples on another layout, which hides more of the data."""
        data = self.data.within(regions, regions.control)
        simulation = None if self.simulation is None else in_cells(self.simulation, regions, regions.used)
        return Inputs(self.features, data, simulation, RefinedGrid.choose(regions, data.events, simulation))

    @property
    def columns(self) -> tuple[str, ...]:
        """The features and the controls."""
        return (*self.features, *self.grid.coarse.edges)


def check_size(regions: Regions, features: Sequence[str]) -> None:
    """Refuse what ABCDnn cannot do, before any event is read."""
    if not 1 <= len(features) <= MAX_FEATURES:
        raise InputError(f"ABCDnn takes 1 to {MAX_FEATURES} features, not {len(features)}.")
    if len(regions.control) > MAX_CONTROL_REGIONS:
        raise InputError(f"ABCDnn takes up to {MAX_CONTROL_REGIONS} control regions, not {len(regions.control)}.")
    if both := [name for name in features if name in regions.edges]:
        raise InputError(f"{both[0]!r} is a control variable, so it cannot be a feature of the flow too.")
    check_layout(regions)


def check_bounds(inputs: Inputs, bounds: Mapping[str, Bounds]) -> None:
    """Refuse bounds that name no feature, or that the control regions' data break."""
    for name, (low, high) in bounds.items():
        if name not in inputs.features:
            hint = suggest(name, inputs.features)
            raise InputError(f"There are bounds for {name!r}, which is not a feature. {hint}")
        check_within_bounds(inputs.data.events, name, low, high)


def _check_resolution(table: Columns, name: str) -> None:
    """Refuse integers so large that even float64 blurs their range."""
    if table[name].dtype.kind in "iu":
        low, high = int(table[name].min()), int(table[name].max())
        if (step := np.spacing(float(max(high, -low)))) > 1 and 0 < high - low < 1000 * step:
            raise InputError(f"{name!r} spans only {high - low} near {low}, which float64 blurs. Subtract an offset.")
