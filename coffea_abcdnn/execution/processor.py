"""The user's "events in, columns out": loading it, carrying it to workers, and checking what it returns."""

import importlib
import pickle
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import awkward as ak
import cloudpickle
import numpy as np

from coffea_abcdnn.columns import IDENTITY, WEIGHT, Array, Columns
from coffea_abcdnn.digest import digest
from coffea_abcdnn.errors import InputError, suggest

__all__ = ["SELECTED", "UserProcessor", "flat"]

SELECTED = "selected"


class UserProcessor:
    """A coffea processor or a function, pickled with its code, or None to read columns by name."""

    def __init__(self, processor: Any = None, code: object = None) -> None:
        instance = processor() if isinstance(processor, type) else processor
        self.by_name = instance is None
        if not (self.by_name or callable(instance) or hasattr(instance, "process")):
            raise InputError("A processor is a function of events, or has a `process(events)` method.")
        try:
            self._pickled: bytes = cloudpickle.dumps(instance)
        except (TypeError, ValueError, pickle.PicklingError) as error:
            raise InputError(f"The processor cannot be sent to workers: {error}") from error
        # Pickles of classes differ from process to process, so source text is the better key where there is one.
        self.digest = digest(self._pickled if code is None else (code, getattr(instance, "__dict__", None)))

    @classmethod
    def load(cls, given: Any, folder: Path) -> "UserProcessor":
        """From an object, "file.py:Name" or "package.module:Name". Modules beside the file travel with it."""
        if isinstance(given, UserProcessor):
            return given
        if not isinstance(given, str):
            source = getattr(sys.modules.get(getattr(given, "__module__", "")), "__file__", None)
            return cls(given)._also_keyed_by(Path(source).read_bytes() if source and Path(source).is_file() else None)
        where, name = (part.strip() for part in given.replace("\\", "/").rsplit(":", 1))
        with _user_errors(f"Cannot load the processor {given}"), _imported(where, folder) as modules:
            if not hasattr(modules[0], name):
                defined = [key for key, value in vars(modules[0]).items() if callable(value)]
                raise InputError(f"{where} defines no {name!r}. {suggest(name, defined)}")
            return cls(getattr(modules[0], name), [name, *map(_code_and_constants, modules)])

    @cached_property
    def instance(self) -> Any:
        with _user_errors("Cannot load the processor on a worker"):
            return pickle.loads(self._pickled)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "instance"}

    def __call__(self, events: ak.Array) -> Mapping[str, Any]:
        """All that the processor returns, by name."""
        output = events
        if not self.by_name:
            source = (events.layout.parameter("metadata") or {}).get("filename", "its events")
            with _user_errors(f"The processor failed on {source}"):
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
            chosen = np.flatnonzero(np.ma.filled(found.pop(SELECTED), 0))
            rows, found = rows[chosen], {name: values[chosen] for name, values in found.items()}
        return rows, {name: _with_nan(values) for name, values in found.items()}

    def _also_keyed_by(self, value: object) -> "UserProcessor":
        self.digest = digest(self.digest, value)
        return self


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


@contextmanager
def _user_errors(context: str) -> Iterator[None]:
    """Shorten an exception of the user's code to its message and the user's last line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = [(frame.f_globals.get("__file__"), line) for frame, line in traceback.walk_tb(error.__traceback__)]
        ours = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix)
        own = [f" ({Path(file).name}, line {line})" for file, line in frames if file and not file.startswith(ours)]
        message = str(error).strip().split("\n")[0][:300]
        raise InputError(f"{context}{own[-1] if own else ''}: {type(error).__name__}: {message}") from error


@contextmanager
def _imported(where: str, folder: Path) -> Iterator[Sequence[ModuleType]]:
    """The named module, then those that it imports from its own folder, all set to pickle by value."""
    if not where.endswith(".py"):
        yield [importlib.import_module(where)]
        return
    candidates = [base / Path(where).expanduser() for base in (folder, Path.cwd())]
    path = next((path.resolve() for path in candidates if path.is_file()), None)
    if path is None:
        raise InputError(f"The processor's file {candidates[0]} does not exist.")
    module, before, own = ModuleType(f"_abcdnn_processor_{path.stem}"), set(sys.modules), []
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        own = [module, *(sys.modules[name] for name in sorted(set(sys.modules) - before) if _is_in(name, path.parent))]
        for each in own:
            cloudpickle.register_pickle_by_value(each)
        yield own
    finally:
        sys.path.remove(str(path.parent))
        # Forget them, so that the next run in this process sees any edits.
        for each in own:
            cloudpickle.unregister_pickle_by_value(each)
        for each in own or [module]:
            del sys.modules[each.__name__]


def _is_in(name: str, folder: Path) -> bool:
    top, file = folder / name.split(".")[0], Path(getattr(sys.modules[name], "__file__", None) or "")
    return top.name != "coffea_abcdnn" and (file == top.with_suffix(".py") or file.is_relative_to(top))


def _code_and_constants(module: ModuleType) -> object:
    """With the constants, an edit to a file of cuts that the module reads counts as a change."""
    constants = {name: value for name, value in vars(module).items() if not name.startswith("__")}
    return Path(module.__file__ or "").read_bytes(), constants
