"""The extracted events that a method starts from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from coffea_abcdnn.core.columns import Columns
from coffea_abcdnn.core.variations import Variations

__all__ = ["SIMULATION", "Background", "Perturbation", "Samples", "signal_key"]

SIMULATION = ""
"""The key of the simulation in `Samples.variations`. No sample can have this name."""


def signal_key(name: str) -> str:
    """The key of a prediction's response to the signal `name` at μ = 1, in the events that it learns from."""
    return f"signal:{name}"


@dataclass(frozen=True)
class Background:
    """A well-known background, and the relative uncertainty of its normalisation."""

    events: Columns
    uncertainty: float = 0.0


@dataclass(frozen=True)
class Perturbation:
    """A small change to a method's inputs, whose effect on the prediction is wanted as a `Response`.

    Args:
        added: Events to add to what the method learns from, with signed weights: a signal at μ = 1, or a
            subtracted background's nominal events less its varied ones. Rows in a signal region are ignored.
        simulation: A varied copy that takes the place of `Samples.simulation`.
    """

    added: Columns | None = None
    simulation: Columns | None = None


@dataclass(frozen=True)
class Samples:
    """The events that a method starts from, as tables of numpy arrays by column name.

    A table has the features and the controls, and optionally `weight` (scaled to the data's luminosity), `run`,
    `luminosityBlock` and `event`.

    Args:
        data: The data. Events in a signal region are ignored.
        simulation: The process that is being predicted, with all its samples in one table.
        backgrounds: The well-known backgrounds to subtract, by name.
        signals: Each signal, by name.
        shifted: Systematic copies of the simulation, by names that end in Up or Down.
        variations: The systematic variations of each background and signal, by its name, and of the simulation,
            under `SIMULATION`.
        perturbations: Changes to these inputs, by any key. Each prediction gets a response to each.
    """

    data: Columns
    simulation: Columns | None = None
    backgrounds: Mapping[str, Background] = field(default_factory=dict)
    signals: Mapping[str, Columns] = field(default_factory=dict)
    shifted: Mapping[str, Columns] = field(default_factory=dict)
    perturbations: Mapping[str, Perturbation] = field(default_factory=dict)
    variations: Mapping[str, Variations] = field(default_factory=dict)

    def selected(self, select: Callable[[Columns], Columns]) -> "Samples":
        """Apply a function to every table.

        Args:
            select: Takes a table and returns one, with fewer rows, say.

        Returns:
            The new samples, without any perturbations.
        """
        return Samples(
            select(self.data),
            None if self.simulation is None else select(self.simulation),
            {name: replace(each, events=select(each.events)) for name, each in self.backgrounds.items()},
            {name: select(table) for name, table in self.signals.items()},
            {name: select(table) for name, table in self.shifted.items()},
            variations={name: each.selected(select) for name, each in self.variations.items()},
        )
