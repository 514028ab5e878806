"""The extracted events that a method starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from coffea_abcdnn.core.columns import Columns

__all__ = ["Background", "Samples"]


@dataclass(frozen=True)
class Background:
    """A well-known background, and the relative uncertainty of its normalisation."""

    events: Columns
    uncertainty: float = 0.0


@dataclass(frozen=True)
class Samples:
    """Tables of features, controls, identity and `weight`, scaled to the data's luminosity.

    `data` holds control regions only. `simulation` is the process being predicted, all its samples
    in one table, and `shifted` holds its systematic copies by names that end in Up or Down.
    """

    data: Columns
    simulation: Columns | None = None
    backgrounds: Mapping[str, Background] = field(default_factory=dict)
    signals: Mapping[str, Columns] = field(default_factory=dict)
    shifted: Mapping[str, Columns] = field(default_factory=dict)
