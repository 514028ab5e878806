"""The extracted events that a method starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from coffea_abcdnn.core.columns import Columns

__all__ = ["Background", "Perturbation", "Samples"]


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
        perturbations: Changes to these inputs, by any key. Each prediction gets a response to each.
    """

    data: Columns
    simulation: Columns | None = None
    backgrounds: Mapping[str, Background] = field(default_factory=dict)
    signals: Mapping[str, Columns] = field(default_factory=dict)
    shifted: Mapping[str, Columns] = field(default_factory=dict)
    perturbations: Mapping[str, Perturbation] = field(default_factory=dict)
