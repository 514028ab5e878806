"""A blind mixing run shows neither the window's data nor their number."""

import json

import awkward as ak
import numpy as np
import pytest
import uproot
from test_hemispheres import random_jets

from coffea_abcdnn import InputError, Result, run, storage

SIZE = 3000
JETS = ak.without_field(random_jets(SIZE), ["serial", "b"])
HT = ak.to_numpy(ak.sum(JETS.pt, axis=1))
BLIND = (HT >= 350) & (HT <= 450)


class Jets:
    def jets(self, events, role):
        return {"Jet": events.Jet, "tagged": events.Jet.pt > 0, "selected": ak.sum(events.Jet.pt, axis=1) < 800}

    def process(self, events):
        return {"ht": ak.sum(events.Jet.pt, axis=1), "pt1": events.Jet.pt[:, 0]}


def written(path, jets, numbers=None, run=1):
    ids = (
        {}
        if numbers is None
        else {"run": np.full(len(jets), run), "luminosityBlock": 0 * numbers + 1, "event": numbers}
    )
    storage.write_root(path, {"Jet": jets, **ids})
    return str(path)


@pytest.fixture
def config(tmp_path):
    return {
        "samples": {"data": written(tmp_path / "data.root", JETS, np.arange(SIZE))},
        "processor": Jets(),
        "features": ["pt1"],
        "method": {"name": "mixing", "signal_region": {"ht": [350, 450]}, "replicas": 0},
    }


@pytest.fixture
def unwritten(monkeypatch):
    monkeypatch.setattr(Result, "stage", lambda self, folder: None)


@pytest.mark.parametrize("role", ["validation", "recipients", "signal", "background", "simulation"])
def test_one_blind_event_in_another_sample_is_refused(tmp_path, config, role):
    jets = ak.concatenate([random_jets(200, seed=1)[JETS.fields], JETS[BLIND][5:6]])
    other = {"files": written(tmp_path / "other.root", jets, np.arange(201), run=7), "role": role, "scale": 0.1}
    with pytest.raises(InputError, match="holds blind events"):
        run(config | {"samples": config["samples"] | {"other": other}}, tmp_path / "out")


def test_recalibrated_blind_events_are_known_by_their_numbers_and_chance_is_not_mistaken(tmp_path, config, unwritten):
    def attempt(name, jets, numbers):
        other = {"files": written(tmp_path / f"{name}.root", jets, numbers), "role": "recipients"}
        return run(config | {"samples": config["samples"] | {"other": other}}, tmp_path / name)

    with pytest.raises(InputError, match="holds blind events"):
        attempt("scaled", ak.with_field(JETS, JETS.pt * 1.02, "pt"), np.arange(SIZE))
    assert attempt("unrelated", random_jets(SIZE, seed=2)[JETS.fields], np.arange(SIZE)).blind
    assert attempt("sidebands", JETS[~BLIND], np.flatnonzero(~BLIND)).blind


def arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, dict | list | tuple) or hasattr(value, "__dataclass_fields__"):
        members = (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list | tuple)
            else vars(value).values()
        )
        for member in members:
            yield from arrays_in(member)


@pytest.mark.parametrize("numbered", [True, False])
def test_no_count_in_the_output_gives_the_blind_one(tmp_path, config, numbered):
    if not numbered:
        config["samples"]["data"] = written(tmp_path / "bare.root", JETS)
    config["method"]["write"] = "root"
    run(config, out := tmp_path / "out")
    selected, blind = int(np.sum(HT < 800)), int(BLIND.sum())
    result, mixed = Result.load(out), uproot.open(next(out.glob("mixed/*.root")))["Events"].arrays(library="np")
    arrays = [*arrays_in(result), *(each for each in mixed.values() if each.dtype != object)]
    counts = {len(each) / mixes for each in arrays for mixes in (1, 4, 8, 16) if each.ndim}
    counts |= {len(np.unique(each)) for each in arrays if each.dtype.kind in "iu"}
    counts.add(len(np.unique(np.r_[mixed["event"], mixed["donor1_event"], mixed["donor2_event"]])))
    assert not [count for count in counts if abs(count - selected) < 10 or count == blind]
    assert "event" not in result.estimate.closures[0].observed
    assert not np.isin(mixed["event"], np.arange(SIZE)).any()
    assert numbered == np.isin(result.events()["event"], np.arange(SIZE)).any()
    cutflow = json.loads((out / "summary.json").read_text())["cutflow"]["samples"]["data"]
    assert (cutflow["read"], cutflow["kept"]) == (None, None)
    assert cutflow["rejected"] == 10 ** int(np.log10(SIZE - selected))
    assert not [path for path in (out / ".abcdnn").rglob("*") if path.is_file() and path.stat().st_size > 20_000]


def test_entry_numbers_can_be_asked_for_and_unblinding_leaves_the_prediction(tmp_path, config, unwritten):
    config["samples"]["data"] = written(tmp_path / "bare.root", JETS)
    blind = run(config, tmp_path / "blind")
    opened = run(config | {"entry_numbers": True, "unblind": True}, tmp_path / "open")
    assert sorted(opened.signal_regions["signal"].observed["event"]) == np.flatnonzero(BLIND).tolist()
    np.testing.assert_array_equal(blind.events()["weight"], opened.events()["weight"])


def test_mixed_files_in_a_storage_outlast_a_rerun_and_the_datas_jets_do_not(tmp_path, config, unwritten):
    config["method"]["write"] = "parquet"
    config["execution"] = {"storage": str(tmp_path / "storage")}
    listed = [file for _ in range(2) for file in run(config, tmp_path / "out").record["mixed_files"]]
    assert sorted(listed) == sorted(str(path) for path in (tmp_path / "storage").rglob("*") if path.is_file())
    assert len(set(listed)) == 2


def test_a_share_is_unblinded_beside_a_blind_result(tmp_path, config):
    assert run(config | {"unblind_part": {"fraction": "25%"}}, tmp_path / "out").blind
    part = Result.load(tmp_path / "out" / "unblinded_part")
    assert len(part.signal_regions["signal"].observed["ht"]) == pytest.approx(BLIND.sum() / 4, rel=0.2)
    assert part.total.value == pytest.approx(BLIND.sum() / 4, rel=0.1)
