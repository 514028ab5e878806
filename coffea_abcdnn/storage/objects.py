"""Plain data as one checksummed safetensors file, with no pickled code.

Plain data are None, booleans, numbers, strings, bytes, numeric arrays, and lists, tuples, mappings and
the schema's records that hold them. An array that is held twice is stored once.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.storage import format1, schema
from coffea_abcdnn.storage.files import FORMAT_VERSION, Location, atomic, check_format, read_bytes

__all__ = ["dumps", "load", "loads", "save"]


class _UnknownRecord(KeyError):
    pass


def save(location: Location, value: object, kind: str) -> None:
    """Store plain data. `kind` says what it is, as "model", and `load` asks for the same."""
    with atomic(location) as path:
        path.touch()
        mode = path.stat().st_mode  # safetensors would make it readable to its owner alone.
        try:
            safetensors.numpy.save_file(_tensors(value, kind), path)
        except SafetensorError as error:
            raise OSError(f"Cannot write {location}: {error}") from error
        path.chmod(mode)


def load(location: Location, kind: str) -> Any:
    if Path(location).is_file():  # Read in place, it takes half the memory.
        return _value(lambda: safetensors.numpy.load_file(location, backend="pread"), kind, str(location))
    return loads(read_bytes(location), kind, str(location))


def dumps(value: object, kind: str) -> bytes:
    return safetensors.numpy.save(_tensors(value, kind))


def loads(content: bytes, kind: str, source: str = "The data") -> Any:
    return _value(lambda: safetensors.numpy.load(content), kind, source)


def _tensors(value: object, kind: str) -> dict[str, Array]:
    held: dict[int, tuple[str, Array]] = {}
    header = {"format": kind, "format_version": FORMAT_VERSION, "value": _encode(value, held)}
    arrays = {name: np.require(array, array.dtype.newbyteorder("="), "C") for name, array in held.values()}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return {**arrays, "checksum": _checksum(arrays)}


def _value(read: Callable[[], dict[str, Array]], kind: str, source: str) -> Any:
    damaged = InputError(f"{source} is damaged, or is not a saved {kind}.")
    try:
        arrays = read()
        checksum, header = arrays.pop("checksum"), json.loads(arrays["header"].tobytes())
        check_format(header, kind, source)
        if not np.array_equal(checksum, _checksum(arrays)):
            raise damaged
        return _decode(header["value"], arrays)
    except _UnknownRecord as error:
        raise InputError(f"{source} holds a record {error} of another package's method. Import that first.") from None
    except InputError:
        raise
    except (SafetensorError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged from error


def _checksum(arrays: Mapping[str, Array]) -> Array:
    digest = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _encode(value: Any, held: dict[int, tuple[str, Array]]) -> Any:
    match value:
        case np.generic():
            return value.item()
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return ["bytes", _encode(np.frombuffer(value, np.uint8), held)]
        case np.ndarray() if value.dtype.kind in "biuf":
            return ["array", held.setdefault(id(value), (str(len(held)), value))[0]]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", [_encode(item, held) for item in value]]
        case Mapping():
            return ["dict", [[_encode(key, held), _encode(item, held)] for key, item in value.items()]]
    record = schema.record_of(type(value))
    return ["record", record.tag, {field: _encode(item, held) for field, item in record.fields_of(value).items()}]


def _decode(node: Any, arrays: Mapping[str, Array]) -> Any:
    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["bytes", array]:
            return _decode(array, arrays).tobytes()
        case ["array", name]:
            return arrays[name]
        case ["list" | "tuple" as kind, items]:
            return (list if kind == "list" else tuple)(_decode(item, arrays) for item in items)
        case ["dict", items]:
            return {_decode(key, arrays): _decode(item, arrays) for key, item in items}
        case ["record", tag, fields]:
            if tag not in schema.records():
                raise _UnknownRecord(tag)
            return schema.records()[tag].build({key: _decode(item, arrays) for key, item in fields.items()})
        case ["class", _, name, fields]:
            tag, upgraded = format1.upgraded(name, {key: _decode(item, arrays) for key, item in fields.items()})
            return schema.records()[tag].build(upgraded)
    raise ValueError("not plain data")
