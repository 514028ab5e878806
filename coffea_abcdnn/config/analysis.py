"""The settings of a whole analysis, apart from its method."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from coffea_abcdnn.config.base import Listed, Name, Positive, Section, in_units
from coffea_abcdnn.config.execution import Execution
from coffea_abcdnn.config.features import DerivedObservable, Feature, Figures, Fit
from coffea_abcdnn.config.samples import Sample
from coffea_abcdnn.config.systematics import Systematic
from coffea_abcdnn.config.validation import Cells, UnblindPart, ValidationSettings, listed
from coffea_abcdnn.core.columns import RESERVED
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.core.expressions import Expression
from coffea_abcdnn.core.intervals import parse_interval
from coffea_abcdnn.core.nuisance import SIDES, normalisation, split_side
from coffea_abcdnn.core.regions import Regions

__all__ = ["AnalysisSettings"]

MAX_FEATURES = 64
MAX_CONTROLS = 8
MAX_CHANNELS = 64

_PER_PICOBARN = {
    form.format(unit): factor
    for unit, factor in {"fb": 1e3, "pb": 1}.items()
    for form in ("/{}", "{}-1", "{}^-1", "{}⁻¹")
}
_Luminosity = Annotated[Positive, in_units(_PER_PICOBARN)]


def _lower_edges(given: Any) -> Any:
    """Accept `9+` for the last bin, `< 0.1` for the first, and the closing infinity of a histogram's edges."""
    given = listed(given)
    if not isinstance(given, list | tuple):
        return given
    edges: list[Any] = []
    for place, edge in enumerate(given):
        if isinstance(edge, str) and re.search(r"[<>≤≥]|\+\s*$", edge):
            low, high = parse_interval(edge)
            if high == math.inf and place == len(given) - 1:
                edges += [] if edges[-1:] == [low] and isinstance(given[place - 1], str) else [low]
            elif low == -math.inf and place == 0:
                edges += [low, high]
            else:
                raise ValueError("Only the last bin is open above, and only the first below.")
        elif place and place == len(given) - 1 and str(edge).lower().lstrip("+") in ("inf", "infinity", "∞"):
            continue
        elif not (place == 1 and edges[1:] == [edge]):
            edges.append(edge)
    return edges


def _require(key: str, needed: set[str], known: list[str]) -> None:
    if missing := needed - set(known):
        raise InputError(f"{key}: {min(missing)!r} is no feature or control. {suggest(min(missing), known)}")


_Edges = Annotated[list[float], BeforeValidator(_lower_edges)]


class AnalysisSettings(Section):
    """Every key of a config but `method`. docs/config.md describes them."""

    name: Name = "channel"
    samples: Annotated[dict[Name, Sample], Field(min_length=1)]
    luminosity: _Luminosity | None = None
    eras: Annotated[dict[Name, _Luminosity], Field(max_length=MAX_CHANNELS)] = {}
    categories: Annotated[Listed[Name], Field(max_length=MAX_CHANNELS)] = []
    systematics: dict[Name, Systematic] = {}
    processor: Any = None
    regions: Annotated[dict[Name, _Edges], Field(max_length=MAX_CONTROLS)] = {}
    signal_regions: dict[Name, Cells] = {}
    exclude_regions: list[Cells] = []
    features: dict[Name, Feature]
    observables: Annotated[dict[Name, DerivedObservable], Field(max_length=MAX_FEATURES)] = {}
    validation: ValidationSettings = ValidationSettings()
    drop_invalid: bool = False
    fit: Fit = Fit()
    figures: Figures = Figures()
    friends: Annotated[str, Field(pattern="^(output|beside|none)$")] = "output"
    execution: Execution = Execution()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    unblind: bool = False
    unblind_part: UnblindPart | None = None
    entry_numbers: bool = False

    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self._folder

    @property
    def grid(self) -> Regions:
        """The `regions`, with the signal and excluded ones marked."""
        return Regions.grid(self.regions, self.signal_regions, self.exclude_regions)

    @property
    def observable(self) -> str:
        """The name of what is fitted."""
        return self.fit.observable or next(iter(self.features))

    @property
    def total_luminosity(self) -> float | None:
        """Of all eras, in 1/pb."""
        return math.fsum(self.eras.values()) or self.luminosity

    @property
    def roles(self) -> dict[str, str | None]:
        """Each sample's role, or None where only its fileset can tell."""
        return {name: sample.role_as(name) for name, sample in self.samples.items()}

    def check_observables(self, columns: Iterable[str]) -> None:
        """Refuse an observable or a cut that needs a column which predicted events will not have.

        Args:
            columns: Those that the method's events carry besides the features.
        """
        known = [*self.features, *columns]
        for name, observable in self.observables.items():
            if name in (*known, *RESERVED):
                raise InputError(f"observables.{name}: a feature, a control or a reserved column has this name.")
            _require(f"observables.{name}", observable.needs, known)
            if unbinned := set(observable.axes or ()) - {*self.features, *self.observables}:
                raise InputError(f"observables.{name}: give {min(unbinned)!r} bins first, as an observable of its own.")
            known += [] if observable.axes else [name]
        selections = {"fit": self.fit.selection, "unblind_part": self.unblind_part and self.unblind_part.selection}
        for key, selection in selections.items():
            _require(f"{key}.selection", Expression(selection).names if selection else set(), known)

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
        for name in [*self.features, *self.regions, *self.categories]:
            if name in RESERVED:
                raise ValueError(f"The name {name!r} is reserved: a feature, control or category needs another.")
        if self.observable not in (known := [*self.features, *self.observables]):
            hint = suggest(self.observable, known)
            raise ValueError(f"fit.observable {self.observable!r} is no feature, nor one of the `observables`. {hint}")
        if self.unblind and self.unblind_part:
            raise ValueError("`unblind: true` opens everything, and `unblind_part` only a part. Remove one.")
        if self.regions:
            self.grid  # noqa: B018 (building it checks it)
        if both := set(self.features) & set(self.regions):
            raise ValueError(f"{min(both)!r} is both a feature and a control variable; it can be only one.")
        names = Counter([*self.categories, *{*self.features, *self.regions}])
        if twice := [name for name in self.categories if names[name] > 1]:
            raise ValueError(f"The category {twice[0]!r} is listed twice, or is also a feature or a control.")
        return self

    @model_validator(mode="after")
    def _check_samples(self) -> Self:
        if self.eras and self.luminosity:
            raise ValueError("`eras` gives each era's luminosity, so `luminosity` must go.")
        roles = self.roles
        for name, sample in self.samples.items():
            if roles[name] is None and sample.fileset is None:
                raise ValueError(f"Sample {name!r} needs a `role`: data, simulation, background or signal.")
            if sample.xsec and not self.total_luminosity:
                raise ValueError(f"Sample {name!r} has an `xsec` (pb), so the config needs a `luminosity` (1/pb).")
            if sample.era and sample.era not in self.eras:
                raise ValueError(
                    f"The era {sample.era!r} of {name!r} is not in `eras`. {suggest(sample.era, self.eras)}"
                )
        if not {"data", None} & set(roles.values()):
            raise ValueError("No sample has `role: data`.")
        if self.validation.pseudo_data_sets and "pseudo_data" not in roles.values():
            raise ValueError("validation.pseudo_data_sets needs a sample with `role: pseudo_data`.")
        copies = Counter(sample.shift for name, sample in self.samples.items() if roles[name] == "simulation")
        for shift, count in copies.items():
            if count != copies[None]:
                raise ValueError(f"{count} samples have `shift: {shift}`, but the simulation has {copies[None]}.")
            name, _ = split_side(shift or "") or ("", "")
            if missing := [name + side for side in SIDES if name and name + side not in copies]:
                raise ValueError(f"There is a `shift: {shift}` but no {missing[0]}: a shift needs both sides.")
            if name in self.systematics:
                raise ValueError(f"{name!r} is both a sample's `shift` and one of the `systematics`.")
        return self

    @model_validator(mode="after")
    def _check_systematics(self) -> Self:
        taken = {"mu", *(normalisation(name).name for name, sample in self.samples.items() if sample.uncertainty)}
        taken |= {f"{name}_{era}" for name, each in self.systematics.items() if each.per_era for era in self.eras}
        for name, systematic in self.systematics.items():
            if name in taken:
                raise ValueError(f"systematics.{name}: another parameter of the fit has this name.")
            if systematic.shift and self.processor is None:
                raise ValueError(f"systematics.{name}: a `shift` is applied by the processor, and there is none.")
        return self
