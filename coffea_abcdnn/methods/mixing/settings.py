"""The settings of `method: mixing`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from coffea_abcdnn.config.base import Listed, Name, Number, Section

__all__ = ["Classifier", "MixingSettings"]

MAX_REPLICAS = 10_000
MAX_INPUTS = 256


class Classifier(Section):
    """Trained on `inputs` against the sample `signal`, by default the first. It adds the column `score`."""

    inputs: Annotated[Listed[Name], Field(min_length=1, max_length=MAX_INPUTS)]
    signal: Name | None = None


class MixingSettings(Section):
    signal_region: dict[Name, tuple[Number | None, Number | None]] = {}
    matching: Literal["momentum", "published"] = "momentum"
    variables: Listed[Name] | None = None
    boost: bool = False
    classifier: Classifier | None = None
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)] = 200
    write: Literal["root", "parquet"] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.signal_region:
            raise ValueError(
                "Mixing needs a `signal_region` to keep blind, and normalises to the events outside it. "
                "Write, for example, method: {name: mixing, signal_region: {m1: [90, 150], m2: [80, 140]}}."
            )
        for name, (low, high) in self.signal_region.items():
            if (low is None and high is None) or (low is not None and high is not None and low >= high):
                raise ValueError(f"signal_region.{name} is [low, high] with low < high. One of them may be null.")
        if 0 < self.replicas < 5:
            raise ValueError("A median needs at least 5 `replicas`. With 0 the bias is not corrected.")
        return self
