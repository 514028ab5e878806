"""Save and load this package's frozen dataclasses as one safetensors file, without pickle."""

import dataclasses
import importlib
import json
import re
import zlib
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy

from coffea_abcdnn.columns import Array
from coffea_abcdnn.errors import InputError

__all__ = ["load", "save"]

FORMAT = 1
_OWN_CLASS = re.compile(r"(coffea_abcdnn(?:\.[a-z]\w*)+):(\w+)")

T = TypeVar("T")


def save(value: object, path: str | PathLike[str]) -> None:
    """Write dataclasses, mappings, lists, tuples, arrays and plain values. An array used twice is stored once."""
    seen: dict[int, tuple[str, Array]] = {}
    tree = json.dumps(_encode(value, seen))
    arrays = {key: np.asarray(array, array.dtype.newbyteorder("="), order="C") for key, array in seen.values()}
    header = {"format": str(FORMAT), "tree": tree, "checksum": _checksum(tree, arrays)}
    safetensors.numpy.save_file(arrays, path, header)


def load(path: str | PathLike[str], kind: type[T]) -> T:
    """Read what `save` wrote, which must be a `kind`. It builds nothing but this package's dataclasses."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header, arrays = file.metadata(), {key: file.get_tensor(key) for key in file.offset_keys()}
        if int(header["format"]) > FORMAT:
            raise InputError(f"{path} has format {header['format']}, newer than {FORMAT}: upgrade coffea_abcdnn.")
        if header["checksum"] != _checksum(header["tree"], arrays):
            raise ValueError("its checksum does not match")
        value = _decode(json.loads(header["tree"]), arrays)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError, ImportError) as error:
        raise InputError(f"{path} is damaged, or was not written by coffea_abcdnn: {error}") from error
    if not isinstance(value, kind):
        raise InputError(f"{path} holds the type {type(value).__name__}, not {kind.__name__}.")
    return value


def _checksum(tree: str, arrays: Mapping[str, Array]) -> str:
    crc = zlib.crc32(tree.encode())
    for key, array in sorted(arrays.items()):
        crc = zlib.crc32(array.reshape(-1).data, zlib.crc32(f"{key}{array.dtype}{array.shape}".encode(), crc))
    return str(crc)


def _encode(value: object, seen: dict[int, tuple[str, Array]]) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "UO":
            return {"text": value.tolist()}
        return {"array": seen.setdefault(id(value), (str(len(seen)), value))[0]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key, seen), _encode(item, seen)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, seen) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    if not (dataclasses.is_dataclass(value) and _OWN_CLASS.fullmatch(name)):
        raise TypeError(f"{name} cannot be saved without pickle.")
    fields = (field.name for field in dataclasses.fields(value) if field.init)
    return {"class": name, "fields": {field: _encode(getattr(value, field), seen) for field in fields}}


def _decode(node: Any, arrays: Mapping[str, Array]) -> Any:
    match node:
        case {"array": key}:
            return arrays[key]
        case {"text": items}:
            return np.array(items)
        case {"dict": pairs}:
            return {_decode(key, arrays): _decode(item, arrays) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case {"class": name, "fields": fields}:
            return _own_class(name)(**{field: _decode(item, arrays) for field, item in fields.items()})
        case list():
            return [_decode(item, arrays) for item in node]
    return node


def _own_class(name: str) -> type:
    found = _OWN_CLASS.fullmatch(name)
    kind = getattr(importlib.import_module(found[1]), found[2]) if found else None
    if not (found and isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__module__ == found[1]):
        raise ValueError(f"it names the class {name!r}")
    return kind
