"""The three ttbar cases, their scorer, and a timed run of the command line."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("ABCDNN_SHARED", ROOT.parent / "shared")).resolve()
# The full-size samples where they are at hand, and otherwise their slices in this repository.
DATA = SHARED / "data" if (SHARED / "data").is_dir() else ROOT / "data"
TRUE_YIELDS = {"ttjj": 10406, "tt_shapes": 4218, "tt_score": 10404}
FEATURES = {
    "ttjj": ["met", "ht", "pt5", "pt6"],
    "tt_shapes": ["ht", "mass", "circularity", "pt1", "pt4"],
    "tt_score": ["ht", "b_ht", "score", "circularity"],
}


def scorer():
    return runpy.run_path(str(SHARED / "closure" / "score.py"))


def truth(case):
    return scorer()["read"](SHARED / "data" / case / "truth.parquet")


def config(case, seed=0, **method):
    jets, folder = case == "ttjj", DATA / case
    samples = {"data": {"files": [str(folder / ("data_*.root" if jets else "data.parquet"))]}}
    if method.get("source", "data") != "data":
        samples["ttbar"] = {"files": [str(folder / "mc_*.root")], "role": "simulation"}
    return {
        "samples": samples,
        **({"processor": f"{ROOT}/processors/ttjj.py:TTJets"} if jets else {}),
        "regions": {"nj": [7, 8, 9] if jets else [6, 7, 8], "nb": [2, 3]},
        "features": FEATURES[case],
        "method": {"name": "abcdnn", **method},
        "seed": seed,
    }


def run_command(settings, folder):
    """CPU seconds and peak gigabytes of `abcdnn run`, imports included."""
    path = folder.with_suffix(".yaml")
    path.write_text(json.dumps(settings))
    process = subprocess.Popen(
        [sys.executable, "-m", "coffea_abcdnn", "run", path, "-o", folder], stdout=subprocess.DEVNULL
    )
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise SystemExit(f"{path} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6
