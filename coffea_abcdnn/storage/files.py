"""Whole-file reads and atomic writes, and versioned JSON."""

import json
import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from coffea_abcdnn.core.digest import told_apart
from coffea_abcdnn.core.errors import InputError

__all__ = [
    "FORMAT_VERSION",
    "Location",
    "atomic",
    "check_format",
    "exists",
    "file_name",
    "filesystem",
    "read_bytes",
    "read_json",
    "write_bytes",
    "write_json",
]

FORMAT_VERSION = 2
_BLOCK = 2**23

Location = str | os.PathLike[str]


def filesystem(location: Location) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a path or URL, and the path within it."""
    try:
        system, path = fsspec.core.url_to_fs(os.fspath(location))
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot reach {location}: {error}") from error
    return system, path


def exists(location: Location) -> bool:
    system, path = filesystem(location)
    system.invalidate_cache()  # A worker may have written it since.
    return bool(system.exists(path))


def file_name(text: str) -> str:
    """`text` as one harmless path component. Different texts give different names."""
    return told_apart(text, re.sub(r"[^A-Za-z0-9_.+-]|^[.-]", "_", text)[:100], "-", 8)


@contextmanager
def atomic(location: Location) -> Iterator[Path]:
    """A local path to write. If the block succeeds, that file replaces `location`."""
    system, path = filesystem(location)
    folder = posixpath.dirname(path)
    partial = f"{folder}/.{uuid.uuid4().hex}.partial"
    system.makedirs(folder, exist_ok=True)
    if isinstance(system, LocalFileSystem):
        try:
            yield Path(partial)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield (local := Path(scratch, "file"))
        with local.open("rb") as source, system.open(partial, "wb") as target:
            shutil.copyfileobj(source, target, _BLOCK)
        system.mv(partial, path)


def write_bytes(location: Location, content: bytes) -> None:
    with atomic(location) as path:
        path.write_bytes(content)


def read_bytes(location: Location) -> bytes:
    system, path = filesystem(location)
    try:
        with system.open(path, "rb") as file:
            return bytes(file.read())
    except OSError as error:
        raise InputError(f"Cannot read {location}: {error.strerror or type(error).__name__}.") from error


def check_format(header: object, kind: str, source: object) -> None:
    """Refuse a header that is not that of a `kind` in a version that this release reads."""
    if not isinstance(header, dict) or header.get("format") != kind or type(header.get("format_version")) is not int:
        raise InputError(f"{source} is damaged, or is not a saved {kind}.")
    if header["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {header['format_version']}, newer than the {FORMAT_VERSION} "
            "that this release reads. Upgrade coffea_abcdnn."
        )


def write_json(location: Location, content: Mapping[str, object], kind: str) -> None:
    """Write `content` beside the keys `format` (the `kind`) and `format_version`."""
    document = {"format": kind, "format_version": FORMAT_VERSION, **content}
    text = json.dumps(document, indent=2, ensure_ascii=False, default=lambda array: array.tolist())
    write_bytes(location, f"{text}\n".encode())


def read_json(location: Location, kind: str) -> dict[str, Any]:
    content = read_bytes(location)
    try:
        document: dict[str, Any] = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{location} is damaged: {error}") from error
    check_format(document, kind, location)
    return document
