"""The records of the stored format, as the TOML files beside this one define them.

A file holds a record's tag and its fields' names, never a module or a class. Each table of the schema gives one
record: `about` and `fields` describe it, `class` says which dataclass holds it in memory, and `attributes` lists the
fields that have another name there. So code can be renamed and moved without touching a stored file.
"""

import dataclasses
import pkgutil
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

__all__ = ["Record", "record_of", "records", "register"]


@dataclass(frozen=True)
class Record:
    """One kind of stored object: its tag, its class as "module:Name", and the attribute that holds each field."""

    tag: str
    home: str
    attributes: Mapping[str, str]

    def fields_of(self, instance: object) -> dict[str, Any]:
        return {field: getattr(instance, attribute) for field, attribute in self.attributes.items()}

    def build(self, fields: Mapping[str, Any]) -> Any:
        return pkgutil.resolve_name(self.home)(**{self.attributes[field]: value for field, value in fields.items()})


@cache
def records() -> dict[str, Record]:
    """Every known record, by its tag."""
    # As one document, in which TOML refuses a tag that stands twice.
    table = tomllib.loads("\n".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.toml"))))
    return {
        tag: Record(
            tag,
            f"coffea_abcdnn.{entry['class']}",
            {field: entry.get("attributes", {}).get(field, field) for field in entry["fields"]},
        )
        for tag, entry in table.items()
    }


def record_of(cls: type) -> Record:
    """The record that stores instances of `cls`."""
    home = _home(cls)
    for record in records().values():
        if record.home == home:
            return record
    raise TypeError(f"A {cls.__name__} is not plain data or a registered record, and cannot be saved.")


def register(tag: str, cls: type) -> None:
    """Let a dataclass from outside this package be stored, such as the `Shape` of your own method.

    Args:
        tag: The name that files know it by. Never change it, or the names of the fields.
        cls: A dataclass of plain data, defined at the top of a module.
    """
    if tag in records() and records()[tag].home != _home(cls):
        raise ValueError(f"The tag {tag!r} is taken by {records()[tag].home}.")
    records()[tag] = Record(tag, _home(cls), {field.name: field.name for field in dataclasses.fields(cls)})


def _home(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"
