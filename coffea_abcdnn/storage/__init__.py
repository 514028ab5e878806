"""Reading and writing at any path or fsspec URL. A file appears whole or not at all."""

from coffea_abcdnn.storage.files import (
    FORMAT_VERSION,
    Location,
    atomic,
    exists,
    file_name,
    filesystem,
    read_bytes,
    read_json,
    write_bytes,
    write_json,
)
from coffea_abcdnn.storage.objects import borrow, dumps, load, loads, save
from coffea_abcdnn.storage.tables import write_parquet, write_root

__all__ = [
    "FORMAT_VERSION",
    "Location",
    "atomic",
    "borrow",
    "dumps",
    "exists",
    "file_name",
    "filesystem",
    "load",
    "loads",
    "read_bytes",
    "read_json",
    "save",
    "write_bytes",
    "write_json",
    "write_parquet",
    "write_root",
]
