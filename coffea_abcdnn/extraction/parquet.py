"""A range of a Parquet file's rows, in the form that NanoEvents reads correctly.

Left to itself, coffea reads whole columns for each chunk, stops at the end of a row group, and takes
neither nulls in integers, nor text, nor records.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coffea_abcdnn.storage import filesystem

__all__ = ["for_coffea", "open_parquet"]

_TAKES_OPEN_FILES = (2026, 9)


@contextmanager
def open_parquet(url: str, start: int = 0, stop: int = 0) -> Iterator["_Rows"]:
    system, path = filesystem(url)
    with system.open(path, "rb") as file:
        yield _Rows(file, start, stop)


@contextmanager
def for_coffea(rows: "_Rows") -> Iterator["_Rows | str"]:
    """The rows, as NanoEventsFactory takes them. coffea 2026.5 fails on all but a path, so it gets a whole copy."""
    if tuple(map(int, version("coffea").split(".")[:2])) >= _TAKES_OPEN_FILES:
        yield rows
        return
    with tempfile.NamedTemporaryFile(suffix=".parquet") as copy:
        table = pa.table({name: rows.read([name])[0] for name in rows.schema_arrow.names})
        pq.write_table(table, copy.name, row_group_size=len(table), compression=None)
        yield copy.name


class _Rows(pq.ParquetFile):  # type: ignore[misc]
    """Shows the numeric columns alone. Records `Jet` show as NanoAOD has them: `nJet`, `Jet_pt`, ..."""

    def __init__(self, file: Any, start: int, stop: int) -> None:
        super().__init__(file, page_checksum_verification=True)
        bounds = np.cumsum([0, *(self.metadata.row_group(i).num_rows for i in range(self.num_row_groups))])
        self._groups = np.flatnonzero((bounds[:-1] < stop) & (bounds[1:] > start)).tolist()
        self._offset, self._length = start - int(bounds[self._groups[0]]) if self._groups else 0, stop - start
        self._leaves: dict[str, tuple[int, pa.DataType]] = {}
        self._counters: dict[str, int] = {}
        index = 0
        for field in self.reader.schema_arrow:
            index = self._add(_dotted(field.name), field.type, index, None)

    @cached_property
    def schema_arrow(self) -> pa.Schema:
        counters = dict.fromkeys(self._counters, pa.int32())
        return pa.schema(counters | {name: kind for name, (_, kind) in self._leaves.items()})

    def read(self, columns: list[str], use_threads: bool = False) -> pa.Table:
        (name,) = columns
        index = self._leaves[name][0] if name in self._leaves else self._counters[name]
        table = self.reader.read_row_groups(self._groups, column_indices=[index], use_threads=False)
        values = _leaf(table[0].slice(self._offset, self._length).combine_chunks())
        if name not in self._leaves:
            return pa.table({name: pc.list_value_length(values).cast(pa.int32())})
        return pa.table({name: values.cast(self._leaves[name][1])})

    def _add(self, name: str, kind: pa.DataType, index: int, counter: str | None, depth: int = 0) -> int:
        """Note the leaves under one field, the first of which has this `index`. Returns the next index."""
        kind = getattr(kind, "storage_type", kind)
        if pa.types.is_struct(kind):
            for child in kind:
                index = self._add(f"{name}_{child.name}", child.type, index, counter, depth)
            return index
        if pa.types.is_nested(kind):
            return self._add(name, kind.field(0).type, index, f"n{name}", depth + 1)
        if pa.types.is_decimal(kind) or pa.types.is_floating(kind):
            kind = pa.float32() if kind == pa.float32() else pa.float64()
        elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            kind = pa.float64() if not depth and self._has_nulls(index) else kind
        else:
            return index + 1
        if depth <= 1 and not set(name) & set(",!"):
            self._leaves[name] = (index, pa.large_list(kind) if depth else kind)
            if counter and counter != f"n{name}":
                self._counters[counter] = index
        return index + 1

    def _has_nulls(self, index: int) -> bool:
        statistics = [self.metadata.row_group(group).column(index).statistics for group in self._groups]
        if all(each is not None and each.has_null_count for each in statistics):
            return any(each.null_count for each in statistics)
        return bool(self.reader.read_row_groups(self._groups, column_indices=[index], use_threads=False)[0].null_count)


def _dotted(name: str) -> str:
    """pandas writes the column ("nj", 0) of a table with two levels of names as "('nj', '0')". It becomes nj.0."""
    if re.fullmatch(r"\(.+,.*\)", name):
        return ".".join(filter(None, (level.strip(" '\"") for level in name[1:-1].split(","))))
    return name


def _leaf(values: pa.Array) -> pa.Array:
    """Without the records around the one field that was read."""
    values = getattr(values, "storage", values)
    if pa.types.is_struct(values.type):
        return _leaf(values.flatten()[0])
    if pa.types.is_nested(values.type):
        offsets = np.r_[0, np.cumsum(pc.list_value_length(values).fill_null(0).to_numpy())]
        return pa.LargeListArray.from_arrays(offsets, _leaf(values.flatten()))
    return values
