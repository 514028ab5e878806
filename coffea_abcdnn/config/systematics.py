"""The settings of one systematic uncertainty."""

import fnmatch
import re
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from coffea_abcdnn.config.base import Listed, Name, Number, Section, in_units
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.nuisance import SIDES, Nuisance, Rate

__all__ = ["Systematic"]

_UP = re.compile(r"(Up|UP|(?<![A-Za-z])up)(?![a-z])")
_Change = Annotated[Number, Field(gt=-1), in_units({"%": 0.01})]


class Systematic(Section):
    """One with no `rate`, `weight` or `shift` says how to treat a variation of the processor's `Weights`."""

    rate: _Change | tuple[_Change, _Change] | None = None
    weight: tuple[Name, Name] | None = None
    shift: bool = False
    samples: Listed[str] = ["*"]
    per_era: bool = False

    @model_validator(mode="before")
    @classmethod
    def _no_factors(cls, given: object) -> object:
        rate = given.get("rate") if isinstance(given, dict) else None
        changes = rate if isinstance(rate, list | tuple) else [rate]
        if any(isinstance(change, int | float) and abs(change) > 0.5 for change in changes):
            raise ValueError(f"`rate: {rate}` could be a factor or a change. Write the change in percent, as 2.5%.")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.rate is not None) + (self.weight is not None) + self.shift > 1:
            raise ValueError("A systematic is a `rate`, a `weight` or a `shift`, but only one of them.")
        if self.weight and _UP.search(self.weight[0]) and not _UP.search(self.weight[1]):
            raise ValueError(f"`weight` lists the down column first: [{self.weight[1]}, {self.weight[0]}].")
        return self

    @property
    def factors(self) -> Rate | None:
        if isinstance(self.rate, tuple):
            return Rate(1 + self.rate[0], 1 + self.rate[1])
        return None if self.rate is None else Rate.symmetric(self.rate)

    def nuisance(self, name: str) -> Nuisance:
        return Nuisance.systematic(name, "era" if self.per_era else "all")

    def acts_on(self, *names: str) -> bool:
        """Whether `samples` has any of a sample's names."""
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in self.samples for name in names)

    def weight_columns(self, name: str) -> dict[str, str]:
        """The columns of `weight`, by the variations NAMEDown and NAMEUp."""
        return {name + side: column for side, column in zip(SIDES, self.weight or (), strict=False)}

    def check_samples(self, name: str, simulated: Sequence[str]) -> None:
        """Refuse a pattern that matches none of the `simulated` samples' names."""
        for pattern in self.samples:
            if not Systematic(samples=[pattern]).acts_on(*simulated):
                hint = suggest(pattern, set(simulated))
                raise InputError(f"systematics.{name}: no simulated sample matches {pattern!r}. {hint}")
