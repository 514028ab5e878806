"""`method: mixing`, from files to a report."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
import yaml
from typer.testing import CliRunner

from coffea_abcdnn import InputError, MixingClassifier, Result, run, storage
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


def test_the_example_passes_and_predicts_its_blind_data(tmp_path):
    config = yaml.safe_load((ROOT / "configs" / "hh4b.yaml").read_text().replace("../", f"{ROOT}/"))
    config["method"]["replicas"] = 5
    result = run(config, tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert result.blind
    assert result.passed
    regions = ["the sidebands", "the inner band", "loose, signal window", "loose, sidebands"]
    assert [closure.region for closure in result.estimate.closures] == regions
    assert ("deta",) in [check.features for check in result.validation.checks]
    control = result.estimate.closures[0].observed
    assert not ((abs(control["m1"] - 120) <= 30) & (abs(control["m2"] - 110) <= 30)).any()
    assert abs(summary["yield"]["value"] - (22_000 - len(control["m1"]))) < 3 * summary["yield"]["error"]
    assert abs(summary["diagnostics"]["signal_survival"]["hh"]["total"]) < 0.25
    drawn = {path.stem for path in tmp_path.glob("figures/*")}
    assert {"chi2", "replica_bias", "pseudo_data", "pulls", "survival_hh", "window_plane"} <= drawn
    assert "survives mixing" in (tmp_path / "report.html").read_text()
    events = Result.load(tmp_path).events()
    assert events["weight"].sum() == pytest.approx(summary["yield"]["value"])
    assert (events["donor1_event"] != events["event"]).all()
    assert MixingClassifier.load(tmp_path).score(events) == pytest.approx(events["score"])


def test_the_classifier_never_fits_the_signal_that_it_saw(tmp_path, config, unwritten):
    class Remembering:
        def fit(self, x, y, sample_weight):
            np.save(tmp_path / "seen.npy", x[y == 1, 0])
            assert sample_weight[y == 1].sum() == pytest.approx(sample_weight[y == 0].sum())

        def predict_proba(self, x):
            return np.c_[x[:, 0], np.exp(-(((x[:, 0] - 430) / 100) ** 2))]

    own = type("Own", (runpy.run_path(tmp_path / "hh4b.py")["HH4b"],), {"classifier": lambda self: Remembering()})
    config["samples"]["hh"] = {"files": str(DATA / "hh_4tag.root"), "role": "signal", "scale": 0.01}
    config["method"]["replicas"] = 0
    whole = run(config, tmp_path / "whole").signal_regions["signal"].signals["hh"]
    config["method"] |= {
        "classifier": {"inputs": ["m4j"]},
        "signal_region": {"m1": [90, 150], "m2": [80, 140], "score": "0+"},
    }
    result = run(config | {"processor": own()}, tmp_path / "out")
    fitted = result.signal_regions["signal"].signals["hh"]
    assert result.estimate.diagnostics.roc_area > 0.65
    seen = np.load(tmp_path / "seen.npy")
    assert len(seen) > len(fitted["m4j"])
    assert not set(seen) & set(fitted["m4j"])
    assert fitted["weight"].sum() == pytest.approx(whole["weight"].sum(), rel=0.06)


def test_chunks_file_order_duplicates_and_shards_change_nothing(tmp_path, config, monkeypatch, unwritten):
    expected = run(config | {"unblind": True}, tmp_path / "whole")
    parts = {"a": slice(2000, 3000), "b": slice(1900, None, -1), "c": slice(1800, 2100)}
    config["samples"]["data"]["files"] = [
        copy(DATA / "qcd_4tag.root", tmp_path / f"{k}.root", v) for k, v in parts.items()
    ]
    monkeypatch.setattr(sharded, "BATCH", 1200)
    result = run(config | {"execution": {"chunksize": 700}, "unblind": True}, tmp_path / "sharded")
    assert_same(result, expected)
    assert result.record["cutflow"]["samples"]["data"]["duplicates"] == 201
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


@pytest.mark.parametrize("step", [None, "mix"])
def test_a_file_that_process_reads_is_never_answered_with_the_old_result(tmp_path, config, unwritten, step):
    (tmp_path / "late.py").write_text(
        "from pathlib import Path\nfrom hh4b import HH4b\n"
        "class Late(HH4b):\n    def process(self, events):\n        out = super().process(events)\n"
        "        return out | {'selected': out['m4j'] > float(Path(__file__).with_name('cut').read_text())}\n"
    )
    config |= {"processor": f"{tmp_path}/late.py:Late", "method": config["method"] | {"replicas": 0}}
    (tmp_path / "cut").write_text("0")
    run(config, tmp_path / "out", step=step)
    (tmp_path / "cut").write_text("400")
    assert run(config, tmp_path / "out").events()["m4j"].min() > 400


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"method": "mixing"}, "needs a `signal_region`"),
        ({"method": {"name": "mixing", "signal_region": {"m1": [150, 90]}}}, "low < high"),
        ({"method": {"name": "mixing", "signal_region": {"m3": [90, 150]}}}, "no column 'm3'"),
        ({"method": {"name": "mixing", "signal_region": {"m1": [90, 150]}, "classifier": {"inputs": "m1"}}}, "signal"),
        ({"regions": {"nj": [4, 5, 6], "nb": [3, 4]}}, "would ignore `regions`"),
        ({"friends": "beside"}, "would ignore `friends: beside`"),
        ({"features": {"m4j": {"bounds": [0, None]}}}, "would ignore `bounds`"),
        ({"validation": {"simulation": True}}, "role: validation"),
        ({"method": {"name": "mixing", "signal_region": {"m1": "90+"}, "donors": "none"}}, "role: recipients"),
        ({"method": {"name": "mixing", "signal_region": {"m1": "90+"}, "donors": "none", "boost": True}}, "ignored"),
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
