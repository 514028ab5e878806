"""What every part of the config shares."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from coffea_abcdnn.core.errors import suggest

__all__ = ["Listed", "Name", "Number", "Positive", "Section", "Text", "as_list", "in_units"]

T = TypeVar("T")


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def in_units(units: Mapping[str, float]) -> BeforeValidator:
    """Lets a number be followed by one of `units`, which gives its factor."""

    def convert(value: Any) -> Any:
        text = value.replace(" ", "") if isinstance(value, str) else ""
        unit = next((unit for unit in units if text.endswith(unit)), None)
        return value if unit is None else float(text.removesuffix(unit)) * units[unit]

    return BeforeValidator(convert)


Listed = Annotated[list[T], BeforeValidator(as_list)]
"""A list, or its only item."""
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Text = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Number = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]


class Section(BaseModel):
    """Refuses unknown keys, and offers the nearest known one. A key left empty keeps its default."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, serialize_by_alias=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return {} if given is None else given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                raise ValueError(f"Unknown key {key!r}. {suggest(key, known)}")
        return {key: value for key, value in given.items() if value is not None}
