"""A file's columns by the names that people give them, whatever a schema makes of them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import awkward as ak

from coffea_abcdnn.core.columns import IDENTITY
from coffea_abcdnn.core.errors import InputError, suggest

__all__ = ["Branches", "ColumnNames", "tree_columns"]

_RECORD = r"(EventInfo(AuxDyn|Aux)?|evt|event|header)"
_ALIASES = dict(
    zip(IDENTITY, (r"run", r"lumi(nosity)?(block|sec|section)?|ls|lbn", r"event|evt"), strict=True),
)


class ColumnNames:
    """Finds `Jet.pt` as `Jet_pt`, `EventInfo.w` as `EventInfoAuxDyn.w`, and `evt.nj` as a member of `evt`."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = dict.fromkeys(names)

    def find(self, name: str) -> tuple[str, list[str]] | None:
        """The column that holds `name`, and the members that lead from there to it."""
        parts = name.split(".")
        for count in range(len(parts), 0, -1):
            head = ".".join(parts[:count])
            if column := head if head in self.names else self._plain_names.get(_plain(head)):
                return column, parts[count:]
        return None

    def require(self, name: str, url: str) -> None:
        if self.find(name) is None:
            raise InputError(f"{url} has no numeric column {name!r}. {suggest(name, self.names)}")

    def identity(self, is_integer: Callable[[str], bool]) -> dict[str, str]:
        """The columns that hold the run, luminosity block and event numbers, under any of their usual names."""
        found = {}
        for key, alias in _ALIASES.items():
            pattern = re.compile(rf"({_RECORD}[._/])?({alias})_?(number|num|nr|no|id)?(\.0)?", re.IGNORECASE)
            candidates = sorted(filter(pattern.fullmatch, self.names), key=lambda name: name != key)
            if column := next(filter(is_integer, candidates), None):
                found[key] = column
        return found if "event" in found else {}

    @cached_property
    def _plain_names(self) -> dict[str, str]:
        return {_plain(name): name for name in reversed(self.names)}


class Branches(Mapping[str, Any]):
    """One chunk's columns, each read when it is asked for."""

    def __init__(self, names: ColumnNames, read: Callable[[str], ak.Array]) -> None:
        self._names, self._read = names, read

    def __getitem__(self, name: str) -> ak.Array:
        if (found := self._names.find(name)) is None:
            raise KeyError(name)
        values = self._read(found[0])
        for member in found[1]:
            if member not in values.fields:
                raise InputError(f"There is no column {name!r}. {suggest(member, values.fields)}")
            values = values[member]
        return values

    def __contains__(self, name: object) -> bool:
        return self._names.find(str(name)) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.names)

    def __len__(self) -> int:
        return len(self._names.names)


def tree_columns(tree: Any) -> ColumnNames:
    """Of a TTree or an RNTuple."""
    if hasattr(tree, "field_names"):  # An RNTuple takes a time quadratic in its width to list its keys.
        fields = tree.field_records
        tops = {at: field.field_name for at, field in enumerate(fields) if field.parent_field_id == at}
        members = (
            f for at, f in enumerate(fields) if at not in tops and f.parent_field_id in tops and f.field_name != "_0"
        )
        return ColumnNames([*tops.values(), *(f"{tops[each.parent_field_id]}.{each.field_name}" for each in members)])
    return ColumnNames([*tree.keys(full_paths=False), *tree.keys()])


def _plain(name: str) -> str:
    return re.sub(r"(AuxDyn|Aux)?[./_]", "_", name)
