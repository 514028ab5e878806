"""Content hashes, which say whether a finished step still holds."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np
import xxhash
from pydantic import BaseModel

__all__ = ["digest", "stream_digest", "told_apart"]

_MAX_DEPTH = 16


def digest(*values: object) -> str:
    """The same in every process for equal data. An object that is not data counts by its type alone."""
    hashed = xxhash.xxh3_128()
    for piece in _pieces(values, 0):
        hashed.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
    return hashed.hexdigest()


def stream_digest(file: BinaryIO) -> str:
    """Of all that is left of an open file."""
    hashed = xxhash.xxh3_128()
    while block := file.read(2**23):
        hashed.update(block)
    return hashed.hexdigest()


def told_apart(text: str, safe: str, separator: str, digits: int) -> str:
    """`safe`, which is `text` made harmless. If they differ, a hash of `text` follows, so that no two names merge."""
    return safe if safe and safe == text else f"{safe}{separator}{hashlib.sha256(text.encode()).hexdigest()[:digits]}"


def _pieces(value: Any, depth: int) -> Iterator[str | bytes | memoryview]:
    yield f"<{type(value).__name__}>"
    children: Any = ()
    match value:
        case None | bool() | int() | float() | str() | np.generic() | PurePath():
            yield repr(value)
        case bytes():
            yield value
        case np.ndarray() if not value.dtype.hasobject:
            yield f"{value.dtype}{value.shape}"
            yield np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        case Set():
            children = sorted(map(digest, value))
        case Mapping():
            children = value.items()
        case list() | tuple() | BaseModel():
            children = value
        case _ if dataclasses.is_dataclass(type(value)):
            children = [getattr(value, field.name) for field in dataclasses.fields(value)]
    for child in children if depth < _MAX_DEPTH else ():
        yield from _pieces(child, depth + 1)
    yield "</>"
