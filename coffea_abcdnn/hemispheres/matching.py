"""What hemispheres are matched on, and the few numbers that stand for one in the search."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns
from coffea_abcdnn.core.errors import InputError, suggest

__all__ = ["CATEGORIES", "MATCHINGS", "VARIABLES", "Keys", "Matching", "Variable", "rapidity"]

CATEGORIES = 256
"""A category is CATEGORIES × jets + tags."""
MAX_VARIABLES = 12

Variable = str | Callable[[Any], Any]
"""A name in VARIABLES, or a function from hemispheres' jagged jets to one number for each hemisphere."""


def rapidity(sums: Columns) -> Array:
    """|y| of each hemisphere, and 0 for an empty one."""
    speed = np.abs(sums["pz"]) / sums["energy"].clip(min=1e-300)
    return np.asarray(np.arctanh(speed.clip(max=1 - 1e-15)))


# Square roots shorten the tails, where neighbours are far apart and lie mostly on the inner side.
VARIABLES: Mapping[str, Callable[[Columns], Array]] = {
    "sqrt_mass": lambda sums: np.sqrt(sums["massless"]),
    "sqrt_pt": lambda sums: np.sqrt(np.sqrt(sums["along"] ** 2 + sums["across"] ** 2)),
    "rapidity": rapidity,
    "mass": lambda sums: sums["mass"],
    "thrust": lambda sums: sums["along"],
    "minor": lambda sums: sums["minor"],
    "pz": lambda sums: np.abs(sums["pz"]),
}
MATCHINGS = {"momentum": ("sqrt_mass", "sqrt_pt", "rapidity"), "published": ("mass", "thrust", "minor", "pz")}


@dataclass(frozen=True)
class Matching:
    """`name` fixes the frame that a donor is moved to, and the default `variables`."""

    name: str = "momentum"
    variables: Sequence[Variable] | None = None

    def __post_init__(self) -> None:
        if self.name not in MATCHINGS:
            raise InputError(f"There is no matching {self.name!r}. {suggest(self.name, MATCHINGS)}")
        if not 1 <= len(self.chosen) <= MAX_VARIABLES:
            raise InputError(f"Match on 1 to {MAX_VARIABLES} variables, not {len(self.chosen)}.")
        for variable in self.chosen:
            if not callable(variable) and variable not in VARIABLES:
                raise InputError(f"There is no matching variable {variable!r}. {suggest(variable, VARIABLES)}")

    @property
    def chosen(self) -> Sequence[Variable]:
        if self.variables is None:
            return MATCHINGS[self.name]
        return self.variables if isinstance(self.variables, list | tuple) else [self.variables]  # type: ignore[list-item]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(each if isinstance(each, str) else getattr(each, "__name__", "function") for each in self.chosen)

    def frames(self, axes: Array, sums: Columns) -> Array:
        """As `Halves.frames`.

        The published frame is the thrust axis, which leaves a donor's momentum across it free and so
        smears the event's total pt. Turning the donor's momentum onto the recipient's fixes that exactly.
        """
        frames = np.ones((len(axes), 2, 3), np.float32)
        azimuth, mirror, flip = frames.reshape(-1, 3).T
        frames[:, :, 0], flip[:] = axes[:, None] - np.copysign([0, np.pi], axes[:, None]), sums["flip"]
        if self.name == "momentum":
            azimuth += np.arctan2(sums["across"], sums["along"])
            mirror[:] = sums["mirror"]
        return frames.reshape(-1, 3)


@dataclass(frozen=True)
class Keys:
    """Each hemisphere's category and (hemispheres, variables) `values`, and each event's two `owners`.

    The owners are hashes of the event's numbers and of its jets. Events that share either count as one.
    """

    matching: str
    variables: tuple[str, ...]
    categories: Array
    values: Array
    owners: Array
    max_eta: float

    @property
    def hashes(self) -> Array:
        """One uint64 for each event."""
        return self.owners.view(np.uint64).ravel()

    def check_like(self, other: "Keys") -> None:
        if (self.matching, self.variables) != (other.matching, other.variables):
            one, another = (f"{keys.matching} ({', '.join(keys.variables)})" for keys in (self, other))
            raise InputError(f"These hemispheres were split for different matchings: {one} and {another}.")

    @classmethod
    def concatenate(cls, parts: Sequence["Keys"]) -> "Keys":
        for part in parts:
            part.check_like(parts[0])
        categories, values, owners = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("categories", "values", "owners")
        )
        return cls(parts[0].matching, parts[0].variables, categories, values, owners, max(p.max_eta for p in parts))
