"""ABCDnn on ten million events and on a tenth of them, on one and two dask workers.

    python benchmarks/scale.py [--events 10000000]

The events are smeared copies of the ttjj data or of their slice, about 1.5 GB in a temporary folder. Times are
wall times, so the machine should be idle.
"""

import tempfile
import time
from pathlib import Path

import awkward as ak
import cases
import numpy as np
import uproot
from facility import facility

from coffea_abcdnn import Model, apply_model, run, storage

SAMPLES = cases.DATA / "ttjj"
FILES = 50


def smeared_copies(folder, size):
    sample = uproot.concatenate({str(path): "Events" for path in sorted(SAMPLES.glob("data_*.root"))})
    for number, rows in enumerate(np.array_split(np.arange(size) % len(sample), FILES)):
        events = sample[rows]
        jets = {name.removeprefix("Jet_"): events[name] for name in events.fields if name.startswith("Jet_")}
        smear = np.random.default_rng(number).normal(1, 0.01, (2, len(events))).astype(np.float32)
        table = {"run": np.full(len(events), number + 1, np.uint32), "MET_pt": events.MET_pt * smear[0]}
        table |= {"event": np.arange(len(events), dtype=np.uint64)}
        table |= {name: events[name] for name in ("luminosityBlock", "MET_phi")}
        storage.write_root(
            path := folder / f"{number:02}.root", table | {"Jet": ak.zip(jets | {"pt": jets["pt"] * smear[1]})}
        )
        yield str(path)


def config(data, simulation=None, **method):
    samples = {"data": data} | ({"mc": {"files": simulation, "role": "simulation"}} if simulation else {})
    return cases.config("ttjj", **method) | {"samples": samples}


def distributed_steps(site, files, model):
    """Wall seconds of extraction and of writing friends, on workers that have made their imports."""
    small, seconds = [str(SAMPLES / "data_0.root")], {}
    for chosen in (files[:4], files):
        with tempfile.TemporaryDirectory(dir=site.folder) as scratch:
            shared = {"execution": {"storage": f"{scratch}/storage"}}
            start = time.perf_counter()
            run(config(chosen) | shared, f"{scratch}/extract", client=site.client, step="extract")
            seconds["extract"] = (middle := time.perf_counter()) - start
            apply_model(config(small, chosen) | shared, model, f"{scratch}/apply", client=site.client)
            seconds["apply"] = time.perf_counter() - middle
    return seconds


def measure(folder, events):
    files = list(smeared_copies(folder / "inputs", events))
    small = config([str(SAMPLES / "data_0.root")], [str(SAMPLES / "mc_0.root")], source="simulation")
    run(small, folder / "model")
    model, steps, whole = Model.load(folder / "model/model.safetensors"), {}, {}
    for workers in (1, 2):
        with facility(folder / f"site{workers}", workers) as site:
            steps[workers] = distributed_steps(site, files, model)
            if workers == 2:
                tenth = distributed_steps(site, files[:5], model)
                whole = {
                    size: site.command("run", config(files[:size]), "-o", folder / f"out{size}") for size in (5, 50)
                }
                peak = site.worker_peak()
    print("\n           tenth, 2 workers  all, 2 workers  all, 1 worker  all/tenth  1 / 2 workers")
    for name, one in steps[1].items():
        two, small = steps[2][name], tenth[name]
        print(f"{name:12}{small:13.1f} s{two:14.1f} s{one:13.1f} s{two / small:10.1f}{one / two:15.2f}")
    print(f"{'whole run':12}{whole[5][0]:13.1f} s{whole[50][0]:14.1f} s{'':15}{whole[50][0] / whole[5][0]:10.1f}")
    print(f"Peak memory: client {whole[50][1]:.2f} GB, worker {peak:.2f} GB. No worker was restarted.")


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--events", type=int, default=10_000_000, help="at least 100,000")
    options = parser.parse_args()
    cases.announce(f"{options.events:,} smeared copies from {cases.TTJJ}")
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), options.events)


if __name__ == "__main__":
    main()
