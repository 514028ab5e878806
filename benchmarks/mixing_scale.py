"""`method: mixing` on millions of events, with workers of 2 GB.

    python benchmarks/mixing_scale.py [--events 5000000] [--replicas 5] [--runs 2x1 2x0.1 1x1]

The events are smeared copies of qcd_4tag, or else of its slice, analysed as in configs/hh4b.yaml. A run is
WORKERSxSHARE of the events. The table gives wall seconds and, in brackets, the CPU seconds of the busiest worker.
This process is the client, so its memory is the peak over the runs so far.
"""

import logging
import os
import resource
import shutil
import tempfile
import time
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
import yaml
from cases import DATA, FULL, ROOT, announce, parser
from facility import facility

from coffea_abcdnn import run, storage

SAMPLES = DATA / "fourb"
PER_FILE = 100_000
STEPS = ("extract", "train", "mix", "inject", "replicas", "report")


def write_copies(folder, files):
    source = uproot.open(SAMPLES / "qcd_4tag.root")["Events"].arrays(filter_name="Jet_*", entry_stop=PER_FILE)
    source = source[np.arange(PER_FILE) % len(source)]
    jets = {name.removeprefix("Jet_"): ak.to_numpy(ak.flatten(source[name])) for name in source.fields}
    for number in range(files):
        noise = np.random.default_rng(number).standard_normal((3, len(jets["pt"])), np.float32)
        smeared = {
            "pt": 30 + (jets["pt"] - 30) * np.exp(0.15 * noise[0]),
            "eta": 2.4 * np.sin(np.arcsin(jets["eta"] / 2.4) + 0.05 * noise[1]),
            "phi": jets["phi"] + 0.08 * noise[2],
        }
        ids = {"run": np.ones(PER_FILE, np.uint32), "luminosityBlock": np.full(PER_FILE, number, np.uint32)}
        table = {
            "Jet": ak.unflatten(ak.zip(jets | smeared), ak.num(source.Jet_pt)),
            "event": np.arange(PER_FILE),
            **ids,
        }
        storage.write_root(path := folder / f"data_{number:03d}.root", table)
        yield str(path)


class StepClock(logging.Handler):
    """Notes the wall time, and each worker's CPU time, whenever a step ends."""

    def __init__(self, client):
        super().__init__()
        self.client, self.readings = client, []
        self.read()

    def read(self):
        workers = self.client.run(time.process_time)
        self.readings.append([time.perf_counter(), *(workers[name] for name in sorted(workers))])

    def emit(self, record):
        if record.getMessage().endswith(": done"):
            self.read()


def timed(site, config):
    """For each step, the wall seconds and the busiest worker's CPU seconds."""
    workers, log = site.client.run(os.getpid), logging.getLogger("coffea_abcdnn")
    log.setLevel("INFO")
    log.addHandler(clock := StepClock(site.client))
    run(config | {"execution": {"storage": str(site.folder / "storage")}}, site.folder / "out", client=site.client)
    log.removeHandler(clock)
    assert site.client.run(os.getpid) == workers, "a worker was restarted"
    spent = np.diff(clock.readings, axis=0)
    return np.c_[spent[:, 0], spent[:, 1:].max(axis=1)]


def main():
    arguments = parser(__doc__)
    arguments.add_argument("--events", type=int, default=5_000_000)
    arguments.add_argument("--replicas", type=int, default=5)
    arguments.add_argument("--runs", nargs="+", default=["2x1", "2x0.1", "1x1"])
    options = arguments.parse_args()
    announce(f"smeared copies of {'the full-size' if FULL else 'the slice of'} qcd_4tag")
    config = yaml.safe_load((ROOT / "configs" / "hh4b.yaml").read_text())
    config["processor"] = f"{ROOT}/processors/hh4b.py:HH4b"
    config["method"]["replicas"] = options.replicas
    print(f"| events | workers | {' | '.join(STEPS)} | all | client GB | worker GB |\n" + "|---" * 11 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        files = list(write_copies(Path(scratch), options.events // PER_FILE))
        for each in options.runs:
            workers, share = each.split("x")
            chosen, folder = files[: round(len(files) * float(share))], Path(scratch, each)
            signal = {"files": str(SAMPLES / "hh_4tag.root"), "role": "signal"}
            config["samples"] = {"data": {"files": chosen}, "hh": signal}
            with facility(folder, int(workers)) as site:
                steps = timed(site, config)
                times = " | ".join(f"{wall:.1f} ({cpu:.1f})" for wall, cpu in (*steps, steps.sum(axis=0)))
                sizes = (
                    f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} | {site.worker_peak():.2f}"
                )
            print(f"| {len(chosen) * PER_FILE:,} | {workers} | {times} | {sizes} |", flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
