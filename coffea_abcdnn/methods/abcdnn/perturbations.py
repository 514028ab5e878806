"""Perturbations of the samples, as the signed events that they add to the data and to the simulation."""

from dataclasses import dataclass, field

import numpy as np

from coffea_abcdnn.core.columns import (
    Columns,
    concatenate,
    length,
    scaled,
)
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import SIDES, Nuisance, normalisation, split_side
from coffea_abcdnn.core.regions import in_cells
from coffea_abcdnn.core.samples import Perturbation, Samples
from coffea_abcdnn.methods.abcd.normalisation import cell_sums
from coffea_abcdnn.methods.abcd.signed_events import SignedEvents, added_events, hashed, merged
from coffea_abcdnn.methods.abcd.target import check_filled, needed_columns
from coffea_abcdnn.methods.abcdnn.inputs import Inputs

__all__ = ["Perturbations"]


@dataclass(frozen=True)
class Perturbations:
    """All changes of the samples that a prediction must respond to.

    Attributes:
        given: `Samples.perturbations`, and one for each shifted simulation and each background's normalisation.
        mirrored: Further keys, each with the key in `given` whose response it is the negative of.
        systematics: The nuisance parameters of the shifts and normalisations, with their keys at −1σ and +1σ.
        nominal_simulation: The simulation as the user gave it, whose rows those of a varied copy may match.
    """

    given: dict[str, Perturbation] = field(default_factory=dict)
    mirrored: dict[str, str] = field(default_factory=dict)
    systematics: dict[Nuisance, tuple[str, str]] = field(default_factory=dict)
    nominal_simulation: Columns | None = None

    @classmethod
    def of(cls, samples: Samples, inputs: Inputs) -> "Perturbations":
        """Collect and check them. A key of `Samples.perturbations` takes the place of an implied one of that name."""
        if samples.shifted and inputs.simulation is None:
            raise InputError("Shifted simulation is used only where `source` or `normalisation` uses the simulation.")
        given = {name: Perturbation(simulation=table) for name, table in samples.shifted.items()}
        nuisances = [Nuisance.systematic(name) for name in _shift_names(samples)]
        mirrored = {}
        for name, background in samples.backgrounds.items():
            if background.uncertainty:
                nuisances.append(normalisation(name))
                down, up = (nuisances[-1].name + side for side in SIDES)
                given[down], mirrored[up] = Perturbation(scaled(background.events, background.uncertainty)), down
        given |= samples.perturbations
        for key, perturbation in given.items():
            _check(key, perturbation, inputs)
        return cls(
            given,
            {key: other for key, other in mirrored.items() if key not in given},
            {nuisance: (nuisance.name + SIDES[0], nuisance.name + SIDES[1]) for nuisance in nuisances},
            None if inputs.simulation is None else samples.simulation,
        )

    def added_data(self, key: str, inputs: Inputs) -> SignedEvents | None:
        """What one perturbation adds to the control regions' data, if anything."""
        return added_events(self.given[key].added, inputs.grid.fine, inputs.columns, key)

    def added_simulation(self, key: str, inputs: Inputs) -> SignedEvents | None:
        """One perturbation's varied simulation less the nominal one, if they differ.

        It is first scaled to the nominal total in each cell, since a flow sees only shapes.
        """
        given, grid = self.given[key].simulation, inputs.grid
        if given is None or self.nominal_simulation is None:
            return None
        varied, nominal = (
            in_cells(hashed(table, np.arange(length(table)), inputs.columns), grid.fine, grid.fine.used)
            for table in (given, self.nominal_simulation)
        )
        wanted, found = cell_sums(grid, nominal), cell_sums(grid, varied)
        factors = np.divide(wanted, found, out=np.zeros(len(found)), where=found > 0)
        varied = scaled(varied, factors[grid.fine.cells(varied)])
        nominal = scaled(nominal, -1.0 * (found > 0)[grid.fine.cells(nominal)])
        return merged(concatenate([varied, nominal]), grid.fine, inputs.columns)


def _shift_names(samples: Samples) -> list[str]:
    """The systematics of `Samples.shifted`, each of which must have both sides."""
    names = list(dict.fromkeys((split_side(key) or (key,))[0] for key in samples.shifted))
    if missing := {name + side for name in names for side in SIDES} - set(samples.shifted):
        raise InputError(f"The shifted simulation {min(missing)!r} is missing: each shift needs both Up and Down.")
    return names


def _check(key: str, perturbation: Perturbation, inputs: Inputs) -> None:
    """Refuse missing or non-finite columns, and a varied simulation that leaves a region empty."""
    regions = inputs.grid.coarse
    if perturbation.added is not None:
        needed_columns(in_cells(perturbation.added, regions, regions.control), inputs.columns, key)
    if perturbation.simulation is not None and inputs.simulation is not None:
        varied = needed_columns(in_cells(perturbation.simulation, regions, regions.used), inputs.columns, key)
        check_filled(varied, regions, regions.used, key)
