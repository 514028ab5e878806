"""The user's "events in, columns out", and the checks on what it returns."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, Columns
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.shipping import pack, user_errors

__all__ = ["SELECTED", "UserProcessor", "flat"]

SELECTED = "selected"


class UserProcessor:
    """A coffea processor or a function, pickled with its code, or None to read columns by name."""

    def __init__(self, given: Any = None, folder: Path | None = None) -> None:
        """`given` may also be "file.py:Name", relative to `folder`, or "package.module:Name"."""
        self.by_name = given is None
        self._pickled, self.digest = pack(given, folder or Path.cwd())

    @cached_property
    def instance(self) -> Any:
        with user_errors("Cannot load the processor on a worker"):
            return pickle.loads(self._pickled)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "instance"}

    def __call__(self, events: ak.Array) -> Mapping[str, Any]:
        """All that the processor returns, by name."""
        output = events
        if not self.by_name:
            source = (events.layout.parameter("metadata") or {}).get("filename", "its events")
            with user_errors(f"The processor failed on {source}"):
                output = getattr(self.instance, "process", self.instance)(events)
        if isinstance(output, ak.Array):
            return _Fields(output)
        if not isinstance(output, Mapping):
            raise InputError(f"The processor must return a dict of columns, not a {type(output).__name__}.")
        return output

    def columns(self, events: ak.Array, names: Iterable[str]) -> tuple[Array, Columns]:
        """The positions of the selected events, and their named columns, with `weight` if there is one.

        None becomes NaN.
        """
        output, names = self(events), list(names)
        origin = "The file has" if self.by_name else "The processor returns"
        for name in names:
            if name not in output:
                raise InputError(f"{origin} no column {name!r}. {suggest(name, output)}")
        extras = [] if self.by_name else [name for name in (WEIGHT, SELECTED) if name in output]
        found = {name: flat(output[name], name) for name in [*names, *extras]}
        sizes = {name: len(values) for name, values in found.items()}
        if len(set(sizes.values())) > 1:
            short, long = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
            raise InputError(f"The processor's column {short!r} has fewer rows than {long!r}.")
        rows = np.arange(len(events)) if set(sizes.values()) <= {len(events)} else _rows_by_identity(events, output)
        if SELECTED in found:
            mask = np.ma.filled(found.pop(SELECTED), 0)
            if (mask[chosen := np.flatnonzero(mask)] != 1).any():
                raise InputError(f"The processor's {SELECTED!r} must be a mask of True and False.")
            rows, found = rows[chosen], {name: values[chosen] for name, values in found.items()}
        return rows, {name: _with_nan(values) for name, values in found.items()}


class _Fields(Mapping[str, Any]):
    """A record array as a mapping that reads no field until asked."""

    def __init__(self, records: ak.Array) -> None:
        self._records = records

    def __getitem__(self, name: str) -> Any:
        if name not in self._records.fields:
            raise KeyError(name)
        return self._records[name]

    def __iter__(self) -> Iterator[str]:
        yield from self._records.fields

    def __len__(self) -> int:
        return len(self._records.fields)


def flat(values: Any, name: str) -> Array:
    """One number for each event, masked where it is None."""
    array: Any = values if isinstance(values, ak.Array) else np.asanyarray(getattr(values, "value", values))
    if isinstance(array, ak.Array) and array.ndim == 1 and not array.fields:
        array = ak.to_numpy(array)
    if isinstance(array, ak.Array) or array.ndim != 1 or array.dtype.kind not in "biuf":
        held = array.type.content if isinstance(array, ak.Array) else f"{array.ndim}-dimensional {array.dtype}"
        raise InputError(f"The column {name!r} must hold one number for each event, not {str(held)[:60]}.")
    wider = {"bool": np.int32, "float16": np.float32}.get(array.dtype.name, array.dtype.newbyteorder("="))
    return np.asanyarray(array, wider)


def _with_nan(values: Array) -> Array:
    if not np.ma.is_masked(values):
        return np.asarray(values)
    return np.asarray(np.ma.filled(values if values.dtype.kind == "f" else values.astype(np.float64), np.nan))


def _rows_by_identity(events: ak.Array, output: Mapping[str, Any]) -> Array:
    advice = f"Return one row for each event, and a mask {SELECTED!r}"
    if "event" not in output:
        raise InputError(
            f"The processor's rows cannot be traced to its events. {advice}; or add `events.event` as 'event'."
        )
    names = [name for name in IDENTITY if name in output]
    given, kept = (
        np.rec.fromarrays([flat(table[name], name).astype(np.uint64) for name in names]) for table in (events, output)
    )
    order = np.argsort(given, kind="stable")
    first, last = (np.searchsorted(given[order], kept, side) for side in ("left", "right"))
    if (last - first != 1).any():
        raise InputError(f"The processor's {', '.join(names)} do not single out one event each. {advice}.")
    return np.asarray(order[first])
