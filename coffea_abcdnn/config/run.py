"""The settings of a whole run."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, ValidationError, field_validator, model_validator

from coffea_abcdnn.config.base import Name, Number, Positive, Section, Text, as_list, in_units
from coffea_abcdnn.config.mixing import Mixing
from coffea_abcdnn.config.reading import explain, read_yaml
from coffea_abcdnn.config.samples import Sample
from coffea_abcdnn.core.columns import IDENTITY, WEIGHT
from coffea_abcdnn.core.errors import suggest
from coffea_abcdnn.core.regions import Regions

__all__ = ["Abcd", "Abcdnn", "Config", "ConfigLike", "Execution", "Feature"]

MAX_FEATURES = 64
MAX_CONTROLS = 8
MAX_MEMBERS = 1000
MAX_BINS = 1000

_PER_PICOBARN = {
    form.format(unit): factor
    for unit, factor in {"fb": 1e3, "pb": 1}.items()
    for form in ("/{}", "{}-1", "{}^-1", "{}⁻¹")
}
_OPEN_BIN = re.compile(r"^\s*(>=|≥)|\+\s*$")


def _lower_edges(given: Any) -> Any:
    """Accept `9+` and `≥9` for the last bin, and the closing infinity of a histogram's edges."""
    given = as_list(given.tolist() if hasattr(given, "tolist") else given)
    if not isinstance(given, list | tuple) or not given:
        return given
    *edges, last = given
    if any(isinstance(edge, str) and _OPEN_BIN.search(edge) for edge in edges):
        raise ValueError("Only the last bin is open.")
    if edges and str(last).lower().lstrip("+") in ("inf", "infinity", "∞"):
        return edges
    return [*edges, _OPEN_BIN.sub("", last) if isinstance(last, str) else last]


Edges = Annotated[list[float], BeforeValidator(_lower_edges)]
Cells = Annotated[dict[Name, Edges], Field(min_length=1)]


class Feature(Section):
    bins: Annotated[int, Field(ge=1, le=MAX_BINS)] | Annotated[list[Number], Field(max_length=MAX_BINS + 1)] | None = (
        None
    )
    range: tuple[Number, Number] | None = None
    label: str | None = None
    bounds: tuple[float | None, float | None] = (None, None)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.bins, list) and (self.range or len(self.bins) < 2):
            raise ValueError("`bins` is a count, with or without a `range`, or else two or more edges.")
        low, high = self.bounds
        bounds = (-math.inf if low is None else low, math.inf if high is None else high)
        for key, values in {"bins": self.bins, "range": self.range, "bounds": bounds}.items():
            if isinstance(values, list | tuple) and not all(a < b for a, b in itertools.pairwise(values)):
                raise ValueError(f"`{key}` must increase.")
        return self


class Abcd(Section):
    name: Literal["abcd"] = "abcd"


class Abcdnn(Section):
    name: Literal["abcdnn"] = "abcdnn"
    members: Annotated[int, Field(ge=1, le=MAX_MEMBERS)] | None = None
    transform: Literal["both", "morph", "reweight"] = "both"
    source: Literal["data", "simulation", "transfer"] = "data"
    normalisation: Literal["abcd", "simulation"] = "abcd"
    device: str | None = None


class Fit(Section):
    observable: Name | None = None


class Execution(Section):
    executor: Literal["iterative", "futures", "dask"] | None = None
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    scheduler: str | None = None
    chunksize: Annotated[int, Field(ge=1)] = 200_000
    storage: Text | None = None
    skip_bad_files: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scheduler and self.executor not in (None, "dask"):
            raise ValueError("`scheduler` is the address of a dask cluster, so the executor is dask.")
        return self


class Config(Section):
    """A checked config. Make one with `Config.load`; docs/config.md describes the keys."""

    name: Name = "channel"
    samples: Annotated[dict[Name, Sample], Field(min_length=1)]
    luminosity: Annotated[Positive, in_units(_PER_PICOBARN)] | None = None
    processor: Any = None
    regions: Annotated[dict[Name, Edges], Field(max_length=MAX_CONTROLS)] = {}
    signal_regions: dict[Name, Cells] = {}
    exclude_regions: list[Cells] = []
    features: dict[Name, Feature]
    drop_invalid: bool = False
    method: Annotated[Abcd | Abcdnn | Mixing, Field(discriminator="name")] = Abcdnn()
    fit: Fit = Fit()
    friends: Literal["output", "beside", "none"] = "output"
    execution: Execution = Execution()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    unblind: bool = False

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @classmethod
    def load(cls, source: "ConfigLike") -> "Config":
        """From a YAML file, whose folder anchors its relative paths, or from a mapping of the same keys."""
        if isinstance(source, Config):
            return source
        path = None if isinstance(source, Mapping) else Path(source).expanduser()
        try:
            config = cls.model_validate(read_yaml(path) if path else source)
        except ValidationError as error:
            raise explain(error, str(path or "config")) from None
        if path:
            config._folder = path.absolute().parent
        return config

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def grid(self) -> Regions:
        return Regions.grid(self.regions, self.signal_regions, self.exclude_regions)

    @property
    def observable(self) -> str:
        return self.fit.observable or next(iter(self.features))

    def record(self) -> dict[str, Any]:
        """Every setting, for JSON."""
        processor = self.processor
        if callable(processor) or hasattr(processor, "process"):
            processor = getattr(processor, "__name__", type(processor).__name__)
        samples = {name: {"fileset"} for name, sample in self.samples.items() if isinstance(sample.fileset, dict)}
        return {**self.model_dump(mode="json", exclude={"processor": True, "samples": samples}), "processor": processor}

    @field_validator("method", mode="before")
    @classmethod
    def _method_by_name(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        if not isinstance(given, Mapping):
            return given
        name, known = str(given.get("name") or "").strip().lower(), ("abcd", "abcdnn", "mixing")
        if name not in known:
            raise ValueError(
                f"{'Unknown method ' + repr(name) if name else 'It needs a `name`'}. {suggest(name, known)}"
            )
        return {**given, "name": name}

    @field_validator("features", mode="before")
    @classmethod
    def _features_by_name(cls, given: Any) -> Any:
        given = re.split(r"\s*,\s*", given) if isinstance(given, str) else given
        if not isinstance(given, list | tuple | Mapping) or not 1 <= len(given) <= MAX_FEATURES:
            raise ValueError(f"List at least one feature. The limit is {MAX_FEATURES}.")
        if isinstance(given, Mapping):
            return given
        if any(isinstance(item, list) for item in given):
            raise ValueError("Expected a list of names, not a list of lists.")
        pairs = [pair for item in given for pair in (item.items() if isinstance(item, Mapping) else [(item, None)])]
        if twice := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
            raise ValueError(f"{twice[0]!r} is listed twice.")
        return dict(pairs)

    @field_validator("processor")
    @classmethod
    def _processor_or_its_name(cls, given: Any) -> str | Callable[..., Any] | None:
        given = os.fspath(given) if isinstance(given, os.PathLike) else given
        if not (callable(given) or hasattr(given, "process") or re.fullmatch(r".+:\s*\w+", str(given).strip())):
            raise ValueError("Give the file and the name in it, as processors/ttjj.py:TTJets.")
        return given  # type: ignore[no-any-return]

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        for name in [*self.features, *self.regions]:
            if name in (WEIGHT, "selected", *IDENTITY):
                raise ValueError(f"The name {name!r} is reserved: a feature or control variable needs another.")
        if self.observable not in self.features:
            raise ValueError(
                f"fit.observable {self.observable!r} is no feature. {suggest(self.observable, self.features)}"
            )
        if self.method.name != "mixing":
            self.grid  # noqa: B018 (building it checks it)
            if both := set(self.features) & set(self.regions):
                raise ValueError(f"{min(both)!r} is both a feature and a control variable; it can be only one.")
        return self

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        roles = {name: sample.role_as(name) for name, sample in self.samples.items()}
        for name, sample in self.samples.items():
            if roles[name] is None and sample.fileset is None:
                raise ValueError(f"Sample {name!r} needs a `role`: data, simulation, background or signal.")
            if roles[name] in ("recipients", "validation") and self.method.name != "mixing":
                raise ValueError(f"Sample {name!r}: the role {roles[name]} is for `method: mixing`.")
            if sample.xsec and not self.luminosity:
                raise ValueError(f"Sample {name!r} has an `xsec` (pb), so the config needs a `luminosity` (1/pb).")
        if not {"data", None} & set(roles.values()):
            raise ValueError("No sample has `role: data`.")
        simulated = Counter(sample.shift for name, sample in self.samples.items() if roles[name] == "simulation")
        for shift, count in simulated.items():
            if count != simulated[None]:
                raise ValueError(f"{count} samples have `shift: {shift}`, but the simulation has {simulated[None]}.")
        for shift in filter(None, simulated):
            other = shift.removesuffix("Up") + "Down" if shift.endswith("Up") else shift.removesuffix("Down") + "Up"
            if other not in simulated:
                raise ValueError(f"There is a `shift: {shift}` but no {other}: a shift needs both sides.")
        method = self.method
        uses_simulation = isinstance(method, Abcdnn) and (method.source, method.normalisation) != ("data", "abcd")
        if uses_simulation and not simulated:
            raise ValueError("This `source` and `normalisation` need a sample with `role: simulation`.")
        if uses_simulation and any(simulated) and getattr(method, "source", None) != "simulation":
            raise ValueError("Samples with a `shift` need `source: simulation`; this prediction would ignore them.")
        return self


ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]
