"""Plain data as one checksummed safetensors file, with no pickled code.

Plain data are None, booleans, numbers, strings, bytes, numeric arrays, and lists, tuples, mappings and
the schema's records that hold them. An array that is held twice is stored once, and integers in the
narrowest type that holds them.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.storage import format1, schema
from coffea_abcdnn.storage.files import FORMAT_VERSION, Location, atomic, check_format, read_bytes

__all__ = ["borrow", "dumps", "load", "loads", "save"]

_WORTH_BORROWING = 10_000  # bytes


class _UnknownRecord(KeyError):
    pass


def save(location: Location, value: object, kind: str) -> None:
    """Store plain data. `kind` says what it is, as "model", and `load` asks for the same."""
    _write(location, _tensors(value, kind))


def borrow(path: Path, lenders: Sequence[Path]) -> None:
    """Shrink a saved file: the large arrays that one of the `lenders` also holds are from now on read from there.

    If a lender changes, the file reads as damaged. So this is only for what can be computed again.
    """
    arrays, borrowed = _with_borrowed(path), dict[str, dict[str, str]]()
    names = {name: digest(array) for name, array in arrays.items() if array.nbytes > _WORTH_BORROWING}
    for lender in lenders if names else ():
        lent = set(map(digest, _read(lender).values()))
        borrowed[os.path.relpath(lender, path.parent)] = {name: key for name, key in names.items() if key in lent}
    if gone := {name for each in borrowed.values() for name in each}:
        listed = np.frombuffer(json.dumps(borrowed).encode(), np.uint8)
        _write(path, {name: array for name, array in arrays.items() if name not in gone} | {"borrowed": listed})


def _read(path: Path) -> dict[str, Array]:
    return safetensors.numpy.load_file(path, backend="pread")


def _with_borrowed(path: Path) -> dict[str, Array]:
    arrays = _read(path)
    for lender, wanted in json.loads(arrays.pop("borrowed").tobytes()).items() if "borrowed" in arrays else ():
        if wanted and (path.parent / lender).is_file():
            lent = {digest(array): array for array in _read(path.parent / lender).values()}
            arrays |= {name: lent[key] for name, key in wanted.items() if key in lent}
    return arrays


def _write(location: Location, tensors: dict[str, Array]) -> None:
    with atomic(location) as path:
        path.touch()
        mode = path.stat().st_mode  # safetensors would make it readable to its owner alone.
        try:
            safetensors.numpy.save_file(tensors, path)
        except SafetensorError as error:
            raise OSError(f"Cannot write {location}: {error}") from error
        path.chmod(mode)


def load(location: Location, kind: str) -> Any:
    if Path(location).is_file():  # Read in place, it takes half the memory.
        return _value(lambda: _with_borrowed(Path(location)), kind, str(location))
    return loads(read_bytes(location), kind, str(location))


def dumps(value: object, kind: str) -> bytes:
    return safetensors.numpy.save(_tensors(value, kind))


def loads(content: bytes, kind: str, source: str = "The data") -> Any:
    return _value(lambda: safetensors.numpy.load(content), kind, source)


def _tensors(value: object, kind: str) -> dict[str, Array]:
    held: dict[int, tuple[str, Array]] = {}
    header = {"format": kind, "format_version": FORMAT_VERSION, "value": _encode(value, held)}
    arrays = {name: np.require(array, _narrowest(array), "C") for name, array in held.values()}
    header["types"] = {name: each.dtype.name for name, each in held.values() if each.itemsize > arrays[name].itemsize}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    return {**arrays, "checksum": _checksum(arrays)}


def _narrowest(array: Array) -> np.dtype[Any]:
    """The type to store an array in."""
    if array.dtype.kind in "iu" and array.size:
        low, high = int(array.min()), int(array.max())
        narrow = np.min_scalar_type(min(low, -high - 1) if low < 0 else high)
        if narrow.itemsize < array.itemsize:
            return narrow
    return array.dtype.newbyteorder("=")


def _value(read: Callable[[], dict[str, Array]], kind: str, source: str) -> Any:
    damaged = InputError(f"{source} is damaged, or is not a saved {kind}.")
    try:
        arrays = read()
        checksum, header = arrays.pop("checksum"), json.loads(arrays["header"].tobytes())
        check_format(header, kind, source)
        if not np.array_equal(checksum, _checksum(arrays)):
            raise damaged
        arrays |= {name: arrays[name].astype(own) for name, own in header.get("types", {}).items()}
        return _decode(header["value"], arrays)
    except _UnknownRecord as error:
        raise InputError(f"{source} holds a record {error} of another package's method. Import that first.") from None
    except InputError:
        raise
    except (SafetensorError, LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise damaged from error


def _checksum(arrays: Mapping[str, Array]) -> Array:
    hashed = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        hashed.update(f"{name}{array.dtype}{array.shape}".encode())
        hashed.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(hashed.digest(), np.uint8)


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
