"""The commands, as a user meets them."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from flat_files import read_parquet
from hatchling.builders.wheel import WheelBuilder

import coffea_abcdnn

ROOT = Path(__file__).parents[1]
OUTPUTS = ["summary.json", "hists.coffea", "report.html", "fit/datacard.txt", "fit/shapes.root", "fit/workspace.json"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """The contents of a freshly built wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    assert Path(wheel).stat().st_size < 6e6
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def abcdnn(unpacked, tmp_path):
    """Runs the wheel's command in an empty folder."""

    def command(*arguments, flags=()):
        environment = os.environ | {"PYTHONPATH": str(unpacked)}
        line = [sys.executable, *flags, "-m", "coffea_abcdnn", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return command


def test_every_public_name_loads():
    assert all(getattr(coffea_abcdnn, name).__name__ == name for name in coffea_abcdnn.__all__)


def test_the_wheel_has_one_top_level_package(unpacked):
    assert [path.name for path in unpacked.iterdir() if not path.name.endswith(".dist-info")] == ["coffea_abcdnn"]


def test_the_demo(abcdnn, unpacked, tmp_path):
    done = abcdnn("demo", "-o", "my demo")
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    for folder, method in [(tmp_path / "my demo", "abcdnn"), (tmp_path / "my demo/mixing", "mixing")]:
        assert [name for name in OUTPUTS if not (folder / name).is_file()] == []
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["method"] == method
        assert summary["inputs"]["data"][0].startswith(str(unpacked))
        assert read_parquet(folder / "events")["weight"].sum() == pytest.approx(summary["yield"]["value"])
    # The slice is 36,000 of 207,905 events, of which 10,406 lie in the signal region.
    predicted = json.loads((tmp_path / "my demo/summary.json").read_text())["yield"]
    assert abs(predicted["value"] - 10406 * 36000 / 207905) < 3 * predicted["error"] < 0.5 * predicted["value"]
    assert "limit" in abcdnn("limit", "my demo/mixing").stdout.lower()


def test_init_gives_an_example_that_extracts_without_torch_and_is_not_overwritten(abcdnn, tmp_path):
    assert abcdnn("init", "mine").returncode == 0
    done = abcdnn("run", "mine/configs/ttjj.yaml", "-o", "out", "--step", "extract", flags=["-X", "importtime"])
    assert done.returncode == 0, done.stderr
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "coffea" in imported
    assert "torch" not in imported

    (config := tmp_path / "mine/configs/ttjj.yaml").write_text("edited")
    again = abcdnn("init", "mine")
    assert (again.returncode, again.stderr.count("\n"), config.read_text()) == (1, 1, "edited")
