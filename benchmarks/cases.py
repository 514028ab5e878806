"""The benchmarks' samples with their known signal regions, their options, and a timed run of the command line.

A clone has `ttjj`, as a slice, and `toy`. If ABCDNN_SHARED names the full-size samples, `ttjj` is whole, and there are
`tt_shapes` and `tt_score` too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import awkward as ak
import numpy as np
import pandas as pd
import uproot

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("ABCDNN_SHARED", ROOT.parent / "shared")).resolve()
FULL = (SHARED / "data").is_dir()
DATA = SHARED / "data" if FULL else ROOT / "data"
TTJJ = "the full-size ttjj sample" if FULL else "the slice of ttjj in data/"
FEATURES = {"ttjj": ["met", "ht", "pt5", "pt6"], "toy": ["ht", "met", "pt4", "balance"]}
if FULL:
    FEATURES |= {
        "tt_shapes": ["ht", "mass", "circularity", "pt1", "pt4"],
        "tt_score": ["ht", "b_ht", "score", "circularity"],
    }
_TRUE_YIELDS = {"ttjj": 10406, "tt_shapes": 4218, "tt_score": 10404}  # as the full-size samples' notes give them
_TOY_EVENTS, _TOY_TRUTH = 50_000, 5_000_000


@dataclass(frozen=True)
class Truth:
    """A signal region's events, with their `weight`, and its expected number of data events."""

    events: dict
    total: float


def parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def announce(*samples):
    print(f"Sample: {'; '.join(samples)}\n", flush=True)


def describe(case):
    if case == "toy":
        return f"a toy of {_TOY_EVENTS:,} events"
    if not FULL:
        return f"{TTJJ}, against its own signal region, which is too small to show errors of a few percent"
    return f"the full-size {case} sample"


def ttjj_events():
    """The selected events of ttjj, signal region included: a table of their columns, and their jets by falling pT."""
    events = uproot.concatenate(dict.fromkeys(sorted(map(str, DATA.glob("ttjj/data_*.root"))), "Events"))
    jets = ak.zip({name: events[f"Jet_{name}"] for name in ("pt", "eta", "phi", "btagDeepFlavB")})
    jets = jets[(jets.pt > 20) & (abs(jets.eta) < 2.4)]
    nj, nb = ak.num(jets), ak.sum(jets.btagDeepFlavB > 0.7, axis=1)
    kept = (nj >= 7) & (nb >= 2)
    jets = jets[ak.argsort(jets.pt, ascending=False)][kept]
    columns = {"nj": nj[kept], "nb": nb[kept], "met": events.MET_pt[kept], "ht": ak.sum(jets.pt, axis=1)}
    columns |= {"pt5": jets.pt[:, 4], "pt6": jets.pt[:, 5]}
    return pd.DataFrame({name: ak.to_numpy(values) for name, values in columns.items()}), jets


def toy_events(size, seed):
    """Jets from a falling spectrum whose scale rises with their number. Harder ones are tagged more often."""
    rng = np.random.default_rng(seed)
    nj = (5 + rng.geometric(0.55, size)).clip(max=12)
    scale = rng.lognormal(3.6 + 0.03 * (nj - 6), 0.35)
    ht, extra, pts = np.zeros(size), np.zeros(size, int), []
    for jet in range(12):
        pt = (jet < nj) * (25 + scale * rng.standard_exponential(size, np.float32))
        ht, extra = ht + pt, extra + (rng.random(size) < 0.06 * pt / (pt + 40))
        pts.append(pt.astype(np.float32))
    pts = np.sort(pts, axis=0)
    table = {"nj": nj, "nb": 2 + extra, "ht": ht, "met": rng.rayleigh(0.8 * np.sqrt(ht) + 3 * extra)}
    return pd.DataFrame(table | {"pt4": pts[-4], "balance": pts[-2] / pts[-1]})


def in_signal_region(events, case):
    return np.asarray((events["nj"] >= regions(case)["nj"][-1]) & (events["nb"] >= 3))


def regions(case):
    return {"nj": [7, 8, 9] if case == "ttjj" else [6, 7, 8], "nb": [2, 3]}


@cache
def truth(case):
    if case == "toy":
        parts = (toy_events(_TOY_TRUTH // 10, seed) for seed in range(1, 11))
        events = pd.concat([part[in_signal_region(part, case)] for part in parts])
        total = len(events) * _TOY_EVENTS / _TOY_TRUTH
    elif FULL:
        events, total = pd.read_parquet(DATA / case / "truth.parquet"), _TRUE_YIELDS[case]
    else:
        events = ttjj_events()[0]
        events = events[in_signal_region(events, case)]
        total = len(events)
    events = events if "weight" in events else events.assign(weight=1.0)
    return Truth({name: events[name].to_numpy(float) for name in (*FEATURES[case], "weight")}, total)


@cache
def _toy_folder():
    folder = tempfile.TemporaryDirectory()
    toy_events(_TOY_EVENTS, 0).to_parquet(Path(folder.name, "data.parquet"))
    return folder


def config(case, seed=0, **method):
    jets, folder = case == "ttjj", Path(_toy_folder().name) if case == "toy" else DATA / case
    samples = {"data": {"files": [str(folder / ("data_*.root" if jets else "data.parquet"))]}}
    if method.get("source", "data") != "data":
        samples["ttbar"] = {"files": [str(folder / "mc_*.root")], "role": "simulation"}
    return {
        "samples": samples,
        **({"processor": f"{ROOT}/processors/ttjj.py:TTJets"} if jets else {}),
        "regions": regions(case),
        "features": FEATURES[case],
        "method": {"name": "abcdnn", **method},
        "seed": seed,
    }


def run_command(settings, folder):
    """CPU seconds and peak gigabytes of `abcdnn run` on one thread, imports included."""
    path = folder.with_suffix(".yaml")
    path.write_text(json.dumps(settings))
    command = [sys.executable, "-m", "coffea_abcdnn", "run", path, "-o", folder]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{path} failed:\n{log.read()}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6


def megabytes(folder):
    """Of all files under `folder`, hidden ones too."""
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir()) / 1e6


def print_header(*titles):
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
