"""The settings of `method: mixing`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from coffea_abcdnn.config.base import Listed, Name, Number, Section
from coffea_abcdnn.methods.mixing.windows import Windows

__all__ = ["Classifier", "MixingSettings"]

MAX_REPLICAS = 10_000
MAX_INPUTS = 256
MAX_WINDOWS = 16

_Limits = tuple[Number | None, Number | None] | str


class Classifier(Section):
    """Trained on `inputs` against the sample `signal`, by default the first. It adds the column `score`."""

    inputs: Annotated[Listed[Name], Field(min_length=1, max_length=MAX_INPUTS)]
    signal: Name | None = None


class MixingSettings(Section):
    """The keys of `method` for mixing. docs/mixing.md describes them."""

    signal_region: dict[Name, _Limits | dict[Name, _Limits]] = Field(default_factory=dict)
    matching: Literal["momentum", "published"] = "momentum"
    variables: Listed[Name] | None = None
    boost: bool = False
    donors: Literal["auto", "data", "recipients", "none"] = "auto"
    neighbours: Annotated[int, Field(ge=10, le=256)] | None = None
    reweight: bool | Annotated[list[Name], Field(max_length=10)] = True
    classifier: Classifier | None = None
    replicas: Annotated[int, Field(ge=0, le=MAX_REPLICAS)] | None = None
    write: Literal["root", "parquet"] | None = None

    @property
    def windows(self) -> Windows:
        """The `signal_region`, or several."""
        return Windows.of(self.signal_region)

    @property
    def reweights(self) -> bool:
        """Whether weights are learned in the sidebands."""
        return self.reweight is not False

    @property
    def replica_count(self) -> int:
        """By default few where they only test the prediction, and as published where they correct it."""
        usual = 0 if self.donors == "none" else 20 if self.reweights else 200
        return usual if self.replicas is None else self.replicas

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that these settings name."""
        given = self.reweight if isinstance(self.reweight, list) else ()
        return tuple(
            dict.fromkeys([*self.windows.columns, *(self.classifier.inputs if self.classifier else ()), *given])
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.windows) > MAX_WINDOWS:
            raise ValueError(f"`signal_region` has {len(self.windows)} windows; the limit is {MAX_WINDOWS}.")
        if 0 < self.replica_count < 5:
            raise ValueError("A median needs at least 5 `replicas`. With 0 there is no study of the bias.")
        if self.donors == "none":
            for key in ("write", "neighbours", "boost", "replicas", "variables"):
                if getattr(self, key):
                    raise ValueError(f"With `donors: none` nothing is mixed, so `{key}` would be ignored.")
        return self
