"""CPU time of the grid methods through each interface, on toys that no default was tuned to.

    python benchmarks/timing.py [--most 10000000]

Every run is a fresh process on one thread, so imports count. `function` is the estimate on arrays, with its
closure test; `command` is the whole run from a Parquet file, with validation, fits and the report. `processor`
applies the saved model in a coffea Runner, beside the same Runner only reading those columns.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cases
import numpy as np

from coffea_abcdnn import storage

GRIDS = {"2×2": {"a": [0, 1], "b": [0, 1]}, "4×3×2": {"a": [0, 1, 2, 3], "b": [0, 1, 2], "c": [0, 1]}}
ROWS = [(10**3, 1, "2×2"), (10**3, 15, "2×2"), (10**5, 1, "2×2"), (10**5, 1, "4×3×2"), (10**5, 15, "2×2")]
ROWS += [(10**5, 15, "4×3×2"), (10**7, 1, "4×3×2")]

FUNCTION = """
import sys, json, coffea_abcdnn as c, pyarrow.parquet as pq
config = json.load(open(sys.argv[1]))
table = pq.read_table(config["samples"]["data"]["files"][0])
samples = c.Samples({name: table[name].to_numpy() for name in table.column_names})
regions, features = c.Regions.grid(config["regions"]), config["features"]
if config["method"] == "abcd":
    c.estimate_abcd(samples, regions, {name: c.Binning(name, range(11)) for name in features})
else:
    c.estimate_abcdnn(samples, regions, features)
"""
PROCESSOR = """
import sys, awkward as ak, coffea_abcdnn as c
from coffea import nanoevents, processor
model = c.Model.load(sys.argv[2]) if sys.argv[2:] else None
class Sum(processor.ProcessorABC):
    def process(self, events):
        columns = {name: ak.materialize(events[name]) for name in events.fields}
        return {"sum": float(ak.sum(model.apply(columns)["weight"] if model else columns["f0"]))}
runner = processor.Runner(processor.IterativeExecutor(status=False), schema=nanoevents.BaseSchema, chunksize=200_000)
runner({"toy": [sys.argv[1]]}, Sum(), treename="Events")
"""


def toy(events, features, grid):
    rng = np.random.default_rng(events + features)
    table = {
        name: (rng.geometric(0.4, events) - 1).clip(max=len(bins) - 1).astype(np.int8) for name, bins in grid.items()
    }
    common = rng.gamma(2, 0.5, events)
    for i in range(features):
        trend = sum(0.05 * np.sin(1 + i + k) * table[name] for k, name in enumerate(grid))
        table[f"f{i}"] = ((common + rng.gamma(3 + i % 3, 0.7, events)) * np.exp(trend)).astype(np.float32)
    return table


def seconds(*arguments):
    before = os.times()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def row(events, features, grid, folder):
    table, cells = toy(events, features, GRIDS[grid]), []
    storage.write_parquet(folder / "toy.parquet", table)
    storage.write_root(folder / "toy.root", table)
    del table
    for method in ("abcd", "abcdnn"):
        files, names = [str(folder / "toy.parquet")], [f"f{i}" for i in range(features)]
        config = {"samples": {"data": {"files": files}}, "regions": GRIDS[grid], "features": names, "method": method}
        command = cases.run_command(config, folder / method)[0]
        cells += [seconds("-c", FUNCTION, folder / f"{method}.yaml"), command]
    reading = ("-c", PROCESSOR, folder / "toy.root")
    cells += [seconds(*reading, folder / "abcdnn" / "model.safetensors"), seconds(*reading)]
    return f"| {events:,} | {features} | {grid} | " + " | ".join(f"{each:.1f}" for each in cells) + " |"


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--most", type=int, default=10**7, help="the largest number of events")
    parser.add_argument("--least", type=int, default=0, help="the smallest number of events")
    options = parser.parse_args()
    cases.announce("toys")
    os.environ["OMP_NUM_THREADS"] = "1"
    start = time.perf_counter()
    seconds("-m", "coffea_abcdnn", "--help")
    print(f"abcdnn --help: {time.perf_counter() - start:.2f} s; import torch: {seconds('-c', 'import torch'):.1f} s\n")
    print("| events | features | grid | abcd: function | command | abcdnn: function | command | processor | reading |")
    print("|---" * 9 + "|")
    for events, features, grid in ROWS:
        if options.least <= events <= options.most:
            with tempfile.TemporaryDirectory() as scratch:
                print(row(events, features, grid, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
