"""The settings of further tests of a prediction, and of unblinding in stages."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from coffea_abcdnn.config.base import Listed, Name, Positive, Section, as_list, in_units
from coffea_abcdnn.config.features import Formula

__all__ = ["Cells", "UnblindPart", "ValidationSettings", "listed"]


def listed(given: Any) -> Any:
    return as_list(given.tolist() if hasattr(given, "tolist") else given)


def _at_strength_one(given: Any) -> Any:
    return dict.fromkeys(as_list(given), 1) if isinstance(given, str | list) else given


Cells = Annotated[dict[Name, Annotated[list[float | str | None], BeforeValidator(listed)]], Field(min_length=1)]


class ValidationSettings(Section):
    regions: dict[Name, Cells] = {}
    simulation: bool | None = None
    injection: Annotated[dict[Name, Positive], BeforeValidator(_at_strength_one)] = {}
    pseudo_data_sets: Annotated[int, Field(ge=1, le=100)] | None = None


class UnblindPart(Section):
    regions: Annotated[Listed[Name], Field(min_length=1)] | None = None
    selection: Formula | None = None
    fraction: Annotated[Positive, Field(le=1), in_units({"%": 0.01})] = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.regions is None and self.selection is None and self.fraction == 1:
            raise ValueError(
                "Name `regions`, a `selection` or a `fraction` below 100%. To see all, use `unblind: true`."
            )
        return self
