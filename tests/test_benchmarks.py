"""The benchmarks start from a clone alone, and their scorer gives known answers."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"
SCRIPTS = sorted(path.stem for path in FOLDER.glob("*.py") if '__name__ == "__main__"' in path.read_text())
# One process for all, since the imports take most of the time.
TRY_ALL = """
import runpy, sys
from pathlib import Path
folder, *names = sys.argv[1:]
sys.path.insert(0, folder)

def start(name, *arguments):
    sys.argv = [name, *arguments]
    runpy.run_path(f"{folder}/{name}.py", run_name="__main__")

for name in names:
    try:
        start(name, "--help")
    except SystemExit as stop:
        assert not stop.code, name
    else:
        raise AssertionError(f"{name} ignores --help")

for path in Path(folder).glob("*.py"):
    __import__(path.stem)

import ablations
for owner, name, _ in [*ablations.FLOWS_ALONE, *(each for patches, _ in ablations.UNDONE.values() for each in patches)]:
    getattr(owner, name)
start("hidden_regions", "--only", "met_tags_2x2", "--method", "abcd")
"""


def test_every_benchmark_starts_without_the_full_size_samples(tmp_path):
    environment = os.environ | {"ABCDNN_SHARED": str(tmp_path / "nowhere"), "PYTHONIOENCODING": "utf-8"}
    command = [sys.executable, "-c", TRY_ALL, FOLDER, *SCRIPTS]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage:") == len(SCRIPTS) > 10
    assert "Sample: the slice of ttjj" in done.stdout
    assert "| met_tags_2x2 |" in done.stdout


@pytest.mark.parametrize("tilt", [0, 0.3])
def test_the_shape_error_is_the_rms_miss_without_the_truths_noise(monkeypatch, tilt):
    monkeypatch.syspath_prepend(FOLDER)
    scoring, generator = import_module("scoring"), np.random.default_rng(0)
    x = (np.arange(100_000) + 0.5) / 100_000
    predicted = {"x": x, "weight": 7 * (1 + tilt * (2 * x - 1))}
    truths = ({"x": generator.random(5000), "weight": np.ones(5000)} for _ in range(100))
    histograms = [scoring.true_histograms(each)[0] for each in truths]  # Each alone is 7% noisy in a bin.
    centres = np.convolve(np.r_[np.arange(20) / 20, 0.99, 1], [0.5, 0.5], "valid")
    expected = tilt * np.sqrt(np.mean((2 * centres - 1) ** 2))
    assert scoring.shape_error(histograms, predicted) == pytest.approx(expected, abs=0.01 if tilt else 0.025)
