"""The settings of one sample."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, field_serializer, field_validator, model_validator

from coffea_abcdnn.config.base import Listed, Name, Number, Positive, Section, Text, in_units
from coffea_abcdnn.core.nuisance import split_side

__all__ = ["SIMULATED", "Role", "Sample"]

Role = Literal["data", "simulation", "background", "signal", "recipients", "validation", "pseudo_data"]
SIMULATED = ("simulation", "background", "signal")


def _shift_name(name: str) -> str:
    if split_side(name) is None:
        raise ValueError(f"A shift's name ends in Up or Down, as jesUp does; {name!r} does not.")
    return name


class Sample(Section):
    files: Listed[Text] = []
    fileset: Text | dict[str, Any] | None = None
    datasets: Listed[str] = ["*"]
    tree: Name | None = None
    schema_name: Name | type | None = Field(None, alias="schema")
    role: Role | None = None
    era: Name | None = None
    weight: Name | None = None
    xsec: Annotated[Positive, in_units({"fb": 1e-3, "pb": 1, "nb": 1e3})] | None = None
    sum_of_weights: Positive | None = None
    scale: Positive = 1.0
    uncertainty: Annotated[Number, Field(ge=0, le=1), in_units({"%": 0.01})] = 0.0
    shift: Annotated[Name, AfterValidator(_shift_name)] | None = None
    event_numbers: bool | dict[Literal["run", "luminosityBlock", "event"], Name] = True
    hypothesis: Name | None = None
    part_of: Name | None = None
    mixed_set: Annotated[int, Field(ge=0)] | None = None
    scan: bool = False
    parameters: dict[Name, Number] = {}

    @model_validator(mode="before")
    @classmethod
    def _files_alone(cls, given: Any) -> Any:
        return {"files": given} if isinstance(given, str | list | os.PathLike) else given

    @field_validator("fileset", mode="before")
    @classmethod
    def _plain_fileset(cls, given: Any) -> Any:
        """coffea's DataGroupSpec and DatasetSpec are pydantic models."""
        if not isinstance(given, Mapping):
            return given
        return {name: each.model_dump() if isinstance(each, BaseModel) else each for name, each in given.items()}

    @field_serializer("schema_name")
    def _schema_by_name(self, schema: str | type | None) -> str | None:
        return schema.__name__ if isinstance(schema, type) else schema

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.files) == (self.fileset is not None):
            raise ValueError("A sample needs either `files` or `fileset`.")
        if self.files and self.datasets != ["*"]:
            raise ValueError("`datasets` chooses from a `fileset`, and this sample has `files`.")
        if self.shift and self.role not in (None, "simulation"):
            raise ValueError("`shift` marks a copy of the simulation. For other samples, use `systematics`.")
        if self.uncertainty and self.role != "background":
            raise ValueError("`uncertainty` is for samples with `role: background`. For others, use `systematics`.")
        if (self.hypothesis or self.scan or self.parameters) and self.role != "signal":
            raise ValueError("`hypothesis`, `scan` and `parameters` are for samples with `role: signal`.")
        if self.part_of and self.role != "recipients":
            raise ValueError(
                "`part_of` names the signal or background that a sample with `role: recipients` simulates."
            )
        if self.hypothesis and self.scan:
            raise ValueError("`scan` makes several hypotheses of a sample, and `hypothesis` makes one. Choose.")
        if isinstance(self.event_numbers, dict) and "event" not in self.event_numbers:
            raise ValueError("`event_numbers` names at least the column for `event`.")
        return self

    @property
    def has_scale(self) -> bool:
        """Whether the user gave a `scale`, even one of 1."""
        return "scale" in self.model_fields_set

    def role_as(self, name: str) -> Role | None:
        """The role of a sample of this name, or None if only a fileset can tell."""
        return self.role or ("simulation" if self.shift else "data" if name == "data" else None)
