"""`method: mixing` on millions of events, with workers of 2 GB.

    python benchmarks/mixing_scale.py [--events 5000000] [--replicas 5] [--runs 2x1 2x0.1 1x1]

The events are smeared copies of qcd_4tag, analysed as in configs/hh4b.yaml. A run is WORKERSxSHARE of the events.
Each step is timed as a command of its own, so it includes the client's start and its loading of earlier steps.
The table gives wall seconds and, in brackets, the CPU seconds of the busiest worker.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
import yaml
from facility import facility

from coffea_abcdnn import storage

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = Path(os.environ.get("ABCDNN_SHARED", ROOT.parent / "shared")).resolve() / "data" / "fourb"
PER_FILE = 100_000
STEPS = ("extract", "train", "mix", "inject", "replicas", "report")


def write_copies(folder, files):
    source = uproot.open(SAMPLES / "qcd_4tag.root")["Events"].arrays(filter_name="Jet_*", entry_stop=PER_FILE)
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


def timed(site, config, step):
    """Wall seconds, the busiest worker's CPU seconds, and the client's peak memory."""
    before = site.client.run(time.process_time)
    seconds, memory = site.command("run", config, "-o", site.folder / "out", "--step", step)
    return seconds, max(now - before[name] for name, now in site.client.run(time.process_time).items()), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--replicas", type=int, default=5)
    parser.add_argument("--runs", nargs="+", default=["2x1", "2x0.1", "1x1"])
    options = parser.parse_args()
    config = yaml.safe_load((ROOT / "configs" / "hh4b.yaml").read_text())
    config["processor"] = f"{ROOT}/processors/hh4b.py:HH4b"
    config["method"]["replicas"] = options.replicas
    lines = [f"| events | workers | {' | '.join(STEPS)} | all | client GB | worker GB |", "|---" * 11 + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        files = list(write_copies(Path(scratch), options.events // PER_FILE))
        for run in options.runs:
            workers, share = run.split("x")
            chosen, folder = files[: round(len(files) * float(share))], Path(scratch, run)
            signal = {"files": str(SAMPLES / "hh_4tag.root"), "role": "signal"}
            config["samples"] = {"data": {"files": chosen}, "hh": signal}
            with facility(folder, int(workers)) as site:
                steps = np.array([timed(site, config, step) for step in STEPS])
                times = " | ".join(f"{wall:.0f} ({cpu:.0f})" for wall, cpu, _ in (*steps, steps.sum(axis=0)))
                sizes = f"{steps[:, 2].max():.2f} | {site.worker_peak():.2f}"
            lines.append(f"| {len(chosen) * PER_FILE:,} | {workers} | {times} | {sizes} |")
            print(lines[-1], flush=True)
            shutil.rmtree(folder)
    print("\n".join(lines))


if __name__ == "__main__":
    main()
