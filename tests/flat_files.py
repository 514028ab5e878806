"""Small input files with known content, and configs for them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uproot


def toy_table(size=3000, seed=0, numbered=True):
    """Two features and a 3×2 grid; about a tenth of the events lie below it."""
    rng = np.random.default_rng(seed)
    nj, nb = rng.choice([6, 7, 8, 9, 10], size, p=[0.1, 0.35, 0.25, 0.2, 0.1]), rng.choice([2, 3], size, p=[0.6, 0.4])
    table = {"x": rng.gamma(4, 10 + nj, size).astype("f4"), "y": rng.normal(0.2 * nb, 1, size), "nj": nj, "nb": nb}
    if numbered:
        event = 2**32 + rng.permutation(size).astype("u8")
        table |= {"run": np.full(size, 1 + seed, "u4"), "luminosityBlock": np.ones(size, "u4"), "event": event}
    return table


def rows(table, chosen):
    return {name: values[chosen] for name, values in table.items()}


def in_signal_region(table):
    return (table["nj"] >= 9) & (table["nb"] >= 3)


def in_control_regions(table):
    return (table["nj"] >= 7) & ~in_signal_region(table)


def write(path, table, tree="Events", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.table(table), path, **options)
    else:
        with uproot.recreate(path.open("w+b")) as file:
            file.mktree(tree, {name: values.dtype for name, values in table.items()}).extend(table)
    return path


def config_for(files, **changes):
    samples = {"data": files if isinstance(files, dict) else {"files": files}, **changes.pop("samples", {})}
    regions = {"nj": [7, 8, 9], "nb": [2, 3]}
    return {"samples": samples, "regions": regions, "features": ["x", "y"], "method": "abcd", **changes}


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name, strict=True)


def read_parquet(path):
    table = pq.read_table(path)
    return {name: table[name].to_numpy() for name in table.column_names}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".abcdnn" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
