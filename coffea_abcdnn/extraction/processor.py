"""The user's "events in, columns out", and the checks on what it returns."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import IDENTITY, SELECTED, WEIGHT, Array, Columns, is_weight, varied_weight
from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.extraction.shipping import UserCode, user_errors

__all__ = ["BRANCHES", "UserProcessor", "flat", "flattened_weights", "metadata_of", "returned_weights"]

BRANCHES = "@branches"
"""The key in `events.attrs` of the file's own columns."""


class UserProcessor(UserCode):
    """A coffea processor or a function, pickled with its code.

    Args:
        given: The processor, its class, "file.py:Name" or "package.module:Name"; or None to read columns by name.
        folder: Where a relative path starts.
    """

    def __init__(self, given: Any = None, folder: Path | None = None) -> None:
        super().__init__(given, folder or Path.cwd(), "processor")
        self.by_name = given is None

    def __call__(self, events: ak.Array) -> Mapping[str, Any]:
        """All that the processor returns, by name."""
        if self.by_name:
            return _Fields(events, events.attrs.get(BRANCHES, {}))
        source = metadata_of(events).get("filename", "its events")
        with user_errors(f"The processor failed on {source}"):
            output = getattr(self.instance, "process", self.instance)(events)
        if hasattr(output, "fields") and hasattr(output, "layout"):  # Awkward records, eager or lazy.
            return _Fields(output, {})
        if not isinstance(output, Mapping):
            raise InputError(f"The processor must return a dict of columns, not a {type(output).__name__}.")
        return output

    def columns(
        self,
        events: ak.Array,
        names: Iterable[str],
        *,
        optional: Iterable[str] = (),
        weight_columns: Mapping[str, str] | None = None,
    ) -> tuple[Array, Columns]:
        """Run the processor, and check what it returns.

        Args:
            events: Its input.
            names: The columns that it must return.
            optional: Columns to take if it returns them.
            weight_columns: The column of each weight variation, as in `returned_weights`.

        Returns:
            The positions of the selected events, and their columns, with any weights. None becomes NaN.
        """
        output, names = self(events), list(names)
        origin = "The file has" if self.by_name else "The processor returns"
        for name in names:
            if name not in output:
                raise InputError(f"{origin} no column {name!r}. {suggest(name, output)}")
        extras = [] if self.by_name else [name for name in (SELECTED, *optional) if name in output]
        found = {name: flat(output[name], name) for name in [*names, *extras]}
        found |= {} if self.by_name else returned_weights(output, weight_columns or {})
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

    def _prepared(self, given: Any) -> Any:
        instance = given() if isinstance(given, type) else given
        if not (instance is None or callable(instance) or hasattr(instance, "process")):
            raise InputError("A processor is a function of events, or has a `process(events)` method.")
        return instance


def metadata_of(events: Any) -> Mapping[str, Any]:
    """`events.metadata`, or nothing for a plain array."""
    return events.layout.purelist_parameter("metadata") or {}


def returned_weights(output: Mapping[str, Any], weight_columns: Mapping[str, str]) -> Columns:
    """The weights in a processor's output.

    Args:
        output: What it returned. A coffea `Weights` under any key brings all its variations.
        weight_columns: By the name of a variation, as btagUp, the key of its weights. A missing one is passed over.

    Returns:
        `weight` and each `varied_weight`, as far as there are any.
    """
    found = flattened_weights(output)
    found |= {varied_weight(key): output[name] for key, name in weight_columns.items() if name in output}
    return {name: _with_nan(flat(values, name)) for name, values in found.items()}


def flattened_weights(output: Mapping[str, Any]) -> dict[str, Any]:
    """`weight` and each `varied_weight` in a processor's `output`, with a coffea `Weights` taken apart."""
    held = [] if isinstance(output, _Fields) else [each for each in output.values() if _is_weights_object(each)]
    if len(set(map(id, held))) > 1:
        raise InputError("The processor returns several Weights. Return the one that makes the whole event weight.")
    found = {name: output[name] for name in filter(is_weight, map(str, output)) if not _is_weights_object(output[name])}
    for weights in held[:1]:
        product, further = weights.weight(), 1.0
        if WEIGHT in found:  # It may hold further factors.
            with user_errors(f"The processor's {WEIGHT!r} does not fit its Weights"):
                further = (found[WEIGHT] + (product == 0)) / (product + (product == 0))
        varied = {varied_weight(key): weights.weight(key) * further for key in sorted(weights.variations)}
        found = {WEIGHT: product} | varied | found
    return found


def _is_weights_object(value: Any) -> bool:
    return hasattr(type(value), "variations")


class _Fields(Mapping[str, Any]):
    """A record array as a mapping that reads no field until asked. It also finds `a.b` in `a`, and then `others`."""

    def __init__(self, records: ak.Array, others: Mapping[str, Any]) -> None:
        self._records, self._others = records, others

    def __getitem__(self, name: str) -> Any:
        values = self._records
        if name in values.fields:
            return values[name]
        for member in name.split("."):
            if member in values.fields:
                values = values[member]
            elif values is self._records or not hasattr(type(values), member):
                found = self._others[name]
                # Delphes keeps each event's one MissingET in a list.
                return found[:, 0] if found.ndim == 2 and ak.all(ak.num(found) == 1) else found
            else:
                values = getattr(values, member)
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._records.fields or name in self._others or super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._records.fields, *self._others]))

    def __len__(self) -> int:
        return len(list(self))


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
