"""Event tables as Parquet and ROOT files that NanoEvents opens."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from coffea_abcdnn.storage.files import Location, atomic

__all__ = ["Table", "write_parquet", "write_root"]

Table = Mapping[str, Any]
"""Numpy or awkward columns by name. A column of records `Jet` is written as `nJet`, `Jet_pt`, ..."""

_ROWS_PER_BLOCK = 200_000
_PARQUET = {"use_dictionary": False, "compression": "zstd", "compression_level": 1}


def write_parquet(location: Location, tables: Table | Iterable[Table]) -> None:
    """Write one table, or several of the same columns one after another."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with atomic(location) as path, ExitStack() as stack:
        writer = None
        for block in _blocks(tables):
            table = pa.table(dict(_arrow_columns(block)))
            writer = writer or stack.enter_context(pq.ParquetWriter(path, table.schema, **_PARQUET))
            writer.write_table(table.cast(writer.schema))


def write_root(location: Location, tables: Table | Iterable[Table], tree: str = "Events") -> None:
    """As `write_parquet`, to a TTree. NanoAODSchema needs `run`, `luminosityBlock` and `event` in it."""
    import uproot

    with atomic(location) as path, uproot.recreate(path.open("w+b"), compression=uproot.LZ4(1)) as file:
        written = None
        for block in _blocks(tables):
            if written is None:
                types = {name: c.dtype if isinstance(c, np.ndarray) else c.type.content for name, c in block.items()}
                written = file.mktree(tree, types)
            if len(next(iter(block.values()))):
                written.extend(block)


def _blocks(tables: Table | Iterable[Table]) -> Iterator[dict[str, Any]]:
    for table in [tables] if isinstance(tables, Mapping) else tables:
        for start in range(0, max(len(next(iter(table.values()))), 1), _ROWS_PER_BLOCK):
            yield {name: _bare(values[start : start + _ROWS_PER_BLOCK]) for name, values in table.items()}


def _bare(values: Any) -> Any:
    if isinstance(values, np.ndarray):
        return np.ascontiguousarray(values)
    import awkward as ak

    return ak.to_packed(ak.without_parameters(values))


def _arrow_columns(block: Table) -> Iterator[tuple[str, Any]]:
    import awkward as ak

    for name, column in block.items():
        values = ak.Array(column)  # pyarrow would import pandas to convert a numpy array.
        if values.ndim > 1:
            yield f"n{name}", ak.to_numpy(ak.num(values)).astype(np.int32)
        for leaf, array in ({f"{name}_{field}": values[field] for field in values.fields} or {name: values}).items():
            yield leaf, ak.to_arrow(array, extensionarray=False)
