"""The user's code as bytes that a worker can load without the user's files."""

import functools
import importlib
import io
import re
import site
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError, suggest

__all__ = ["pack", "user_errors"]

_PACKAGE = Path(__file__).parents[1]
_MODULE = "_abcdnn_processor"
_CACHED = type(functools.cache(print))
_UUID = re.compile(r"[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}")


def pack(given: Any, folder: Path) -> tuple[bytes, str]:
    """The pickle of an object, "file.py:Name" or "package.module:Name", and a hash of its code and data."""
    if not isinstance(given, str):
        with user_errors("Cannot send the processor to workers"):
            return _pack(given, sys.modules.get(getattr(given, "__module__", "")))
    where, name = (part.strip() for part in given.replace("\\", "/").rsplit(":", 1))
    with user_errors(f"Cannot load the processor {given}"), _imported(where, folder) as module:
        if not hasattr(module, name):
            defined = [key for key, value in vars(module).items() if callable(value)]
            raise InputError(f"{where} defines no {name!r}. {suggest(name, defined)}")
        return _pack(getattr(module, name), module)


@contextmanager
def user_errors(context: str) -> Iterator[None]:
    """Shorten an exception of the user's code to its message and the user's last line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = [(frame.f_globals.get("__file__"), line) for frame, line in traceback.walk_tb(error.__traceback__)]
        own = [f" ({Path(file).name}, line {line})" for file, line in frames if file and not _installed(Path(file))]
        message = str(error).strip().split("\n")[0][:300]
        raise InputError(f"{context}{own[-1] if own else ''}: {type(error).__name__}: {message}") from error


def _pack(processor: Any, module: ModuleType | None) -> tuple[bytes, str]:
    instance = processor() if isinstance(processor, type) else processor
    if not (instance is None or callable(instance) or hasattr(instance, "process")):
        raise InputError("A processor is a function of events, or has a `process(events)` method.")
    own, source = [], None
    if module is not None:
        # A notebook has no file, and imports from the working folder.
        file = Path(getattr(module, "__file__", None) or "notebook").absolute()
        if module.__name__ != _MODULE and _installed(file):
            source = file.read_bytes()
        else:
            depth = module.__name__.count(".") + (file.name == "__init__.py")
            own = [module, *_modules_in(file.parents[depth]).values()]
    own = [each for each in set(own) if each.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for each in own:
        cloudpickle.register_pickle_by_value(each)
    try:
        _Pickler(pickled := io.BytesIO()).dump(instance)
        _Repeatable(repeatable := io.BytesIO()).dump(instance)
    finally:
        for each in own:
            cloudpickle.unregister_pickle_by_value(each)
    return pickled.getvalue(), digest(repeatable.getvalue(), source)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends the user's functions under `functools.cache` by value, which cloudpickle does not."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED) and value.__module__ in {
            "__main__",
            *cloudpickle.list_registry_pickle_by_value(),
        }:
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _Repeatable(_Pickler):
    """Leaves out what differs between processes: the order of sets, and the ids of classes and numba functions."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, str) and _UUID.fullmatch(value):
            return "id"
        # A pickle also records which equal strings are one object, and that depends on what ran before.
        return digest(value) if isinstance(value, str | set | frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        is_numba = type(value).__module__.startswith("numba.") and hasattr(value, "py_func")
        return (tuple, ([value.py_func],)) if is_numba else super().reducer_override(value)


@contextmanager
def _imported(where: str, folder: Path) -> Iterator[ModuleType]:
    if not where.endswith(".py"):
        yield importlib.import_module(where)
        return
    candidates = [base / Path(where).expanduser() for base in (folder, Path.cwd())]
    path = next((path.resolve() for path in candidates if path.is_file()), None)
    if path is None:
        raise InputError(f"The processor's file {candidates[0]} does not exist.")
    module = ModuleType(_MODULE)
    module.__file__ = str(path)
    # Its neighbours are imported anew and then forgotten, so that each run sees the latest edits.
    earlier = {name: sys.modules.pop(name) for name in _modules_in(path.parent)}
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        yield module
    finally:
        sys.path.remove(str(path.parent))
        for name in (module.__name__, *_modules_in(path.parent)):
            del sys.modules[name]
        sys.modules.update(earlier)


def _installed(file: Path) -> bool:
    libraries = (*site.getsitepackages(), site.getusersitepackages(), str(Path(io.__file__).parent), str(_PACKAGE))
    return any(file.is_relative_to(folder) for folder in libraries)


def _modules_in(folder: Path) -> dict[str, ModuleType]:
    """The loaded modules that were imported from `folder`."""
    found = {}
    for name, module in list(sys.modules.items()):
        file, top = vars(module).get("__file__") if isinstance(module, ModuleType) else None, name.split(".")[0]
        if file and file.startswith((f"{folder}/{top}.py", f"{folder}/{top}/")) and top != _PACKAGE.name:
            found[name] = module
    return found
