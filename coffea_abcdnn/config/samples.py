"""The settings of one sample."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from coffea_abcdnn.config.base import Listed, Name, Number, Positive, Section, Text, in_units

__all__ = ["Role", "Sample"]

Role = Literal["data", "simulation", "background", "signal", "recipients", "validation"]


def _shift_name(name: str) -> str:
    if not name.endswith(("Up", "Down")) or name in ("Up", "Down"):
        raise ValueError(f"A shift's name ends in Up or Down, as jesUp does; {name!r} does not.")
    return name


class Sample(Section):
    files: Listed[Text] = []
    fileset: Text | dict[str, Any] | None = None
    datasets: Listed[str] = ["*"]
    tree: Name | None = None
    schema_name: Name | None = Field(None, alias="schema")
    role: Role | None = None
    weight: Name | None = None
    xsec: Annotated[Positive, in_units({"fb": 1e-3, "pb": 1, "nb": 1e3})] | None = None
    scale: Positive = 1.0
    uncertainty: Annotated[Number, Field(ge=0, le=1), in_units({"%": 0.01})] = 0.0
    shift: Annotated[Name, AfterValidator(_shift_name)] | None = None
    event_numbers: bool = True

    @model_validator(mode="before")
    @classmethod
    def _files_alone(cls, given: Any) -> Any:
        return {"files": given} if isinstance(given, str | list | os.PathLike) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.files) == (self.fileset is not None):
            raise ValueError("A sample needs either `files` or `fileset`.")
        if self.shift and self.role not in (None, "simulation"):
            raise ValueError("`shift` marks a copy of the simulation, so its role is simulation.")
        if self.uncertainty and self.role != "background":
            raise ValueError("`uncertainty` is for samples with `role: background`.")
        return self

    def role_as(self, name: str) -> Role | None:
        """The role of a sample of this name, or None if only a fileset can tell."""
        return self.role or ("simulation" if self.shift else "data" if name == "data" else None)
