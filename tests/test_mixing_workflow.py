"""`method: mixing`, from files to a report."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot
import yaml
from typer.testing import CliRunner

from coffea_abcdnn import InputError, Result, run, storage
from coffea_abcdnn.cli import app
from coffea_abcdnn.hemispheres import sharded

ROOT = Path(__file__).parents[1]
DATA = ROOT / "data" / "fourb"
FRAGILE = """
import os, signal
import awkward as ak
from pathlib import Path
from hh4b import HH4b

def die_in(step):
    try:
        (Path(__file__).parent / step).unlink()
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)

class Fragile(HH4b):
    def jets(self, events, role):
        die_in("extract")
        given = super().jets(events, role)
        jets = ak.with_field(given["Jet"], 5, "flavour") if role == "signal" else given["Jet"]
        return given | {"Jet": ak.with_name(jets, "PtEtaPhiMLorentzVector"), "lumi": events.luminosityBlock}

    def process(self, events):
        assert "lumi" in events.fields and hasattr(events.Jet, "delta_r")
        if "donor1" in events.fields:
            die_in("replicas" if events.run[0] == 0 else "mix")
        return super().process(events)

    def hardest(self, jets):
        return jets.pt[:, 0]
"""


def copy(source, target, rows):
    events = uproot.open(source)["Events"].arrays()[rows]
    jets = ak.zip({name[4:]: events[name] for name in events.fields if name.startswith("Jet_")})
    storage.write_root(target, {"Jet": jets, **{name: events[name] for name in ("run", "luminosityBlock", "event")}})
    return str(target)


@pytest.fixture
def config(tmp_path):
    shutil.copy(ROOT / "processors" / "hh4b.py", tmp_path)
    (tmp_path / "fragile.py").write_text(FRAGILE)
    files = [copy(DATA / "qcd_4tag.root", tmp_path / f"{at}.root", slice(at, at + 1500)) for at in (0, 1500)]
    return {
        "samples": {"data": {"files": files}},
        "processor": f"{tmp_path}/fragile.py:Fragile",
        "features": ["m4j"],
        "method": {"name": "mixing", "signal_region": {"m1": [90, 150], "m2": [80, 140]}, "replicas": 5},
    }


@pytest.fixture
def unwritten(monkeypatch):
    """Skips the figures and files, which are most of a small run's time."""
    monkeypatch.setattr(Result, "stage", lambda self, folder: None)


def assert_same(one, other):
    first, second = one.events(), other.events()
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=1e-9, err_msg=name)
    np.testing.assert_allclose(*(each.templates["signal"]["m4j"].errors() for each in (one, other)), rtol=1e-6)
    np.testing.assert_allclose(*(each.estimate.diagnostics.scan.chi2 for each in (one, other)), rtol=1e-6)


def test_the_example_predicts_its_blind_data_and_shows_none_of_them(tmp_path):
    config = yaml.safe_load((ROOT / "configs" / "hh4b.yaml").read_text().replace("../", f"{ROOT}/"))
    config["method"] |= {"replicas": 5, "write": "parquet"}
    result = run(config, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert result.blind
    assert [closure.region for closure in result.estimate.closures] == [
        "the sidebands",
        "loose, signal window",
        "loose, sidebands",
    ]
    control = result.estimate.closures[0].observed
    assert not ((abs(control["m1"] - 120) < 30) & (abs(control["m2"] - 110) < 30)).any()
    blind = 22_000 - len(control["m1"])
    assert abs(summary["yield"]["value"] - blind) < 2 * summary["yield"]["error"]
    assert 22_000 not in summary["cutflow"]["samples"]["data"].values()
    assert 0.4 < summary["diagnostics"]["signal_survival"]["hh"]["total"] < 0.9
    assert {"chi2", "replica_bias", "pulls", "survival_hh"} <= {path.stem for path in tmp_path.glob("figures/*")}
    assert "survives mixing" in (tmp_path / "report.html").read_text()
    assert len(pq.read_table(tmp_path / "mixed", columns=["donor1_event"])) == 4 * 22_000
    events = Result.load(tmp_path).events()
    assert events["weight"].sum() == pytest.approx(summary["yield"]["value"])
    assert (events["donor1_event"] != events["event"]).all()


def test_chunks_file_order_duplicates_and_shards_change_nothing(tmp_path, config, monkeypatch, unwritten, caplog):
    expected = run(config, tmp_path / "whole")
    parts = {"a": slice(2000, 3000), "b": slice(1900, None, -1), "c": slice(1800, 2100)}
    config["samples"]["data"]["files"] = [
        copy(DATA / "qcd_4tag.root", tmp_path / f"{k}.root", v) for k, v in parts.items()
    ]
    monkeypatch.setattr(sharded, "BATCH", 1200)
    result = run(config | {"execution": {"chunksize": 700}, "unblind": True}, tmp_path / "sharded")
    assert_same(result, expected)
    assert "201 duplicate" in caplog.text
    observed = result.signal_regions["signal"].observed
    assert len(observed["m4j"]) + len(result.estimate.closures[0].observed["m4j"]) == 3000


@pytest.mark.parametrize("with_storage", [True, False])
def test_killed_workers_change_nothing(tmp_path, config, client, unwritten, with_storage):
    config["method"]["variables"] = ["sqrt_mass", "sqrt_pt", "hardest"]
    expected = run(config, tmp_path / "calm")
    markers = [tmp_path / step for step in ("extract", "mix", "replicas") if with_storage]
    for marker in markers:
        marker.touch()
    execution = {"chunksize": 800, "storage": str(tmp_path / "storage") if with_storage else None}
    assert_same(run(config | {"execution": execution}, tmp_path / "out", client=client), expected)
    assert not any(marker.exists() for marker in markers)


def test_a_client_killed_in_the_replicas_resumes_to_the_same_result(tmp_path, config, unwritten):
    expected = run(config, tmp_path / "calm")
    (path := tmp_path / "config.yaml").write_text(json.dumps(config))
    (tmp_path / "replicas").touch()
    command = [sys.executable, "-m", "coffea_abcdnn", "run", path, "-o", tmp_path / "out"]
    assert subprocess.run(command, check=False, capture_output=True).returncode == -signal.SIGKILL
    resumed = subprocess.run(command, check=True, capture_output=True, text=True)
    assert "mix: reused" in resumed.stdout + resumed.stderr
    assert_same(Result.load(tmp_path / "out"), expected)


def test_a_rerun_redoes_only_what_changed(tmp_path, config, unwritten, caplog):
    run(config, tmp_path / "out")
    config["method"]["replicas"] = 6
    with caplog.at_level("INFO", "coffea_abcdnn"):
        assert run(config, tmp_path / "out").estimate.diagnostics.replicas == 6
    assert {"extract: reused", "mix: reused", "replicas: done"} <= set(caplog.messages)


def test_three_tag_recipients_keep_most_of_the_signal_out(tmp_path, config, unwritten):
    config["method"]["replicas"] = 0
    config["samples"] = {
        "data": str(DATA / "qcd_4tag.root"),
        "hh": {"files": str(DATA / "hh_4tag.root"), "role": "signal"},
    }
    own = run(config, tmp_path / "own")
    config["samples"]["three"] = {"files": str(DATA / "qcd_3tag.root"), "role": "recipients"}
    other = run(config, tmp_path / "other")
    assert other.total.value == pytest.approx(own.total.value, abs=3 * other.total.error)
    assert other.estimate.diagnostics.survival["hh"].share < 0.5 * own.estimate.diagnostics.survival["hh"].share


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "mixing"}, "needs a `signal_region`"),
        ({"method": {"name": "mixing", "signal_region": {"m1": [150, 90]}}}, "low < high"),
        ({"method": {"name": "mixing", "signal_region": {"m3": [90, 150]}}}, "no column 'm3'"),
        ({"method": {"name": "mixing", "signal_region": {"m1": [90, 150]}, "classifier": {"inputs": "m1"}}}, "signal"),
        ({"processor": lambda events: {}}, r"jets\(self, events, role\)"),
        ({"processor": None}, r"jets\(self, events, role\)"),
        ({"samples": {"data": str(DATA / "qcd_loose.root")}}, "selects no event of 'data'"),
    ],
)
def test_mistakes_are_named(tmp_path, config, change, message):
    with pytest.raises(InputError, match=message):
        run(config | change, tmp_path / "out")


def test_a_flat_ntuple_mixes_through_the_command_line_with_the_manuals_processor(tmp_path, shared):
    manual = (ROOT / "docs" / "mixing.md").read_text().split("## Your own files")[1]
    processor, config = (manual.split(fence)[1].split("```")[0] for fence in ("```py\n", "```yaml\n"))
    assert len(processor.splitlines()) <= 20
    (tmp_path / "bbbb.py").write_text(processor)
    config = yaml.safe_load(config.replace("bbbb.root", str(shared / "data" / "public" / "bbbb.root")))
    config["method"]["replicas"] = 0
    (tmp_path / "bbbb.yaml").write_text(json.dumps(config))
    outcome = CliRunner().invoke(app, ["run", str(tmp_path / "bbbb.yaml"), "-o", str(tmp_path / "out")])
    assert outcome.exit_code == 0, outcome.output
    events = uproot.open(shared / "data" / "public" / "bbbb.root")["Tree"].arrays(["m4j", "weight"])
    truth = ak.sum(events.weight[(events.m4j > 400) & (events.m4j < 600)])
    assert Result.load(tmp_path / "out").total.value == pytest.approx(truth, rel=0.05)
