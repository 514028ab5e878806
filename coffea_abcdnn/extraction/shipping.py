"""The user's code as bytes that a worker can load without the user's files."""

import contextvars
import functools
import importlib
import io
import os
import pickle
import site
import sys
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError, suggest

__all__ = ["UserCode", "file_stamp", "opened_files", "user_errors"]

_PACKAGE = Path(__file__).parents[1]
_MODULE = "_abcdnn_processor"
_CACHED = type(functools.cache(print))

_imported_for_user: set[str] = set()
_loaded: set[str] = set()
_opened: set[str] = set()
_in_user_code = contextvars.ContextVar("in_user_code", default=False)


class UserCode:
    """An object of the user's, pickled with the modules that define it.

    Args:
        given: The object, "file.py:Name" or "package.module:Name".
        folder: Where a relative path starts.
        what: What the object is, for messages.

    Attributes:
        source: A hash of those modules' files, and of those that they opened as they loaded.
    """

    def __init__(self, given: Any, folder: Path, what: str) -> None:
        self._what, self._token = what, uuid.uuid4().hex
        _forget_user_modules()
        if not isinstance(given, str):
            with user_errors(f"Cannot send the {what} to workers"):
                self._pack(given, sys.modules.get(getattr(given, "__module__", "")))
            return
        where, name = (part.strip() for part in given.replace("\\", "/").rsplit(":", 1))
        with user_errors(f"Cannot load the {what} {given}"), _imported(where, folder) as module:
            if not hasattr(module, name):
                defined = [key for key, value in vars(module).items() if callable(value)]
                raise InputError(f"{where} defines no {name!r}. {suggest(name, defined)}")
            self._pack(getattr(module, name), module)

    @functools.cached_property
    def instance(self) -> Any:
        """The object, unpickled in this process."""
        if self._token not in _loaded:  # A worker outlives a run.
            _loaded.add(self._token)
            _forget_user_modules()
        with user_errors(f"Cannot load the {self._what} on a worker"):
            return pickle.loads(self._pickled)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "instance"}

    def _prepared(self, given: Any) -> Any:
        return given

    def _pack(self, given: Any, module: ModuleType | None) -> None:
        with _noting_imports():
            prepared = self._prepared(given)
        own = _own_modules(module)
        new = [each for each in own if each.__name__ not in cloudpickle.list_registry_pickle_by_value()]
        for each in new:
            cloudpickle.register_pickle_by_value(each)
        try:
            _Pickler(pickled := io.BytesIO()).dump(prepared)
        finally:
            for each in new:
                cloudpickle.unregister_pickle_by_value(each)
        files = {_file(each) for each in (module, *own)}
        self._pickled, self.source = (
            pickled.getvalue(),
            digest({f.read_bytes() for f in files if f and f.is_file()}, opened_files()),
        )


@contextmanager
def user_errors(context: str) -> Iterator[None]:
    """Shorten an exception of the user's code to its message and the user's last line."""
    try:
        with _noting_imports():
            yield
    except InputError:
        raise
    except Exception as error:
        frames = [(frame.f_globals.get("__file__"), line) for frame, line in traceback.walk_tb(error.__traceback__)]
        own = [f" ({Path(file).name}, line {line})" for file, line in frames if file and not _installed(Path(file))]
        message = str(error).strip().split("\n")[0][:300]
        if isinstance(error, ModuleNotFoundError):
            message += ". Install it on the client and the workers, or import it at the top of the processor's file."
        raise InputError(f"{context}{own[-1] if own else ''}: {type(error).__name__}: {message}") from error


@contextmanager
def _noting_imports() -> Iterator[None]:
    """Note which of the user's modules get imported. They leave no bytecode, which a quick edit would not outdate."""
    before, setting, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    _watch_files()
    outer = _in_user_code.set(True)
    try:
        yield
    finally:
        _in_user_code.reset(outer)
        sys.dont_write_bytecode = setting
        for name in sys.modules.keys() - before:
            if (file := _file(sys.modules.get(name))) and file.suffix == ".py" and not _installed(file):
                _imported_for_user.add(name)


def opened_files(but: str = "") -> dict[str, list[int]]:
    """The `file_stamp` of each file that the user's Python code has read in this process and run, `but` for one."""
    _opened.discard(but)
    return {path: stamp for path in sorted(_opened) if (stamp := file_stamp(path))}


def file_stamp(path: str) -> list[int]:
    """What changes with a file's content. It is empty if there is no such file."""
    return (
        [(status := Path(path).stat()).st_size, status.st_mtime_ns, status.st_ctime_ns] if Path(path).is_file() else []
    )


@functools.cache
def _watch_files() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _in_user_code.get() and not isinstance(arguments[0], int):
            path, writes = Path(os.fsdecode(arguments[0])).absolute(), arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if not (writes or path.parts[1:2] in (("proc",), ("sys",)) or path.suffix == ".pyc" or _installed(path)):
                _opened.add(str(path))

    sys.addaudithook(note)


def _forget_user_modules() -> None:
    """So that the next import sees the latest edits, to them and to the files that they read."""
    _opened.clear()
    while _imported_for_user:
        sys.modules.pop(_imported_for_user.pop(), None)
    importlib.invalidate_caches()


def _own_modules(module: ModuleType | None) -> set[ModuleType]:
    """What workers cannot be expected to import: this module, its neighbours, and what it took from other folders."""
    if module is None or (module.__name__ != _MODULE and _installed(_file(module) or Path("notebook"))):
        return set()
    imported = (sys.modules[name] for name in _imported_for_user if name in sys.modules)
    scripts = (each for each in imported if not _in_a_project(each))
    return {module, *_modules_in(_import_folder(module)).values(), *scripts}


def _import_folder(module: ModuleType) -> Path:
    file = _file(module) or Path("notebook").absolute()  # A notebook imports from the working folder.
    return file.parents[module.__name__.count(".") + (file.name == "__init__.py")]


def _in_a_project(module: ModuleType) -> bool:
    """Whether it is part of a package that may be installed in place, and too intricate to travel."""
    folder = _import_folder(module)
    root = folder.parent if folder.name == "src" else folder
    return bool(module.__package__) and any((root / name).exists() for name in ("pyproject.toml", "setup.py"))


def _file(module: object) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(file).absolute() if file else None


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


@contextmanager
def _imported(where: str, folder: Path) -> Iterator[ModuleType]:
    if not where.endswith(".py"):
        with _noting_imports():
            module = importlib.import_module(where)
        yield module
        return
    candidates = [base / Path(where).expanduser() for base in (folder, Path.cwd())]
    path = next((path.resolve() for path in candidates if path.is_file()), None)
    if path is None:
        raise InputError(f"The file {candidates[0]} does not exist.")
    module = ModuleType(_MODULE)
    module.__file__ = str(path)
    # Its neighbours are imported anew and then forgotten, so that each run sees the latest edits.
    earlier = {name: sys.modules.pop(name) for name in _modules_in(path.parent)}
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))
    try:
        with _noting_imports():
            exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
        yield module
    finally:
        sys.path.remove(str(path.parent))
        for name in (module.__name__, *_modules_in(path.parent)):
            del sys.modules[name]
            _imported_for_user.discard(name)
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
