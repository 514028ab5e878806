"""Mixing in a whole search: eras, categories, systematics, other processes, and mixed files as input."""

import awkward as ak
import numpy as np
import pytest
from coffea.analysis_tools import Weights
from test_mixing_blinding import written
from test_mixing_estimate import jets, peaked, toy

from coffea_abcdnn import Hemispheres, InputError, Result, run
from coffea_abcdnn.hemispheres import write_events


class Toy:
    """`slope` and `scale` vary the known background in place, for the full reruns."""

    def __init__(self, slope=0.0, scale=1.0):
        self.slope, self.scale = slope, scale

    def jets(self, events, role):
        jets, known = events.Jet, events.metadata["sample"].startswith("tt")
        scale = {"jesUp": 1.06, "jesDown": 0.94}.get(events.metadata["shift"], self.scale if known else 1)
        returned = {"Jet": ak.with_field(jets, jets.pt * scale, "pt"), "tagged": jets.pt > 0}
        if events.metadata["isMC"]:
            weights, central = Weights(len(events)), np.asarray(abs(jets.eta[:, 0]) < 0.7, float)
            weights.add("pileup", 1 + self.slope * known * central, 1 + 0.5 * central, 1 - 0.5 * central)
            returned["weight"] = weights
        return returned

    def process(self, events):
        central = np.asarray(abs(ak.sum(events.Jet.eta, axis=1)) < 1.8)
        table = toy.process(events) | {"central": central, "forward": ~central}
        return table | {"low": events.weight * 0.9, "high": events.weight * (1 + table["balance"])}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(Result, "stage", lambda self, folder, fit=True: None)
    files = {
        "data": ak.concatenate([jets(0, 6000), peaked(1, 300)]),
        "tt": peaked(2, 3000),
        "s": peaked(3, 1500),
    }
    files = {
        name: written(tmp_path / f"{name}.root", each, np.arange(len(each)), at)
        for at, (name, each) in enumerate(files.items())
    }
    return {
        "samples": {
            "data": {"files": files["data"]},
            "tt": {"files": files["tt"], "role": "background", "scale": 0.1},
            "s": {"files": files["s"], "role": "signal", "scale": 0.1},
        },
        "processor": Toy(),
        "features": {"balance": {"bins": [0, 0.05, 0.15, 0.3, 1]}},
        "method": {"name": "mixing", "signal_region": {"mass": [170, 230]}, "replicas": 0},
    }


def test_a_weight_and_a_shift_move_the_prediction_as_a_rerun_does(tmp_path, config):
    systematics = {"jes": {"shift": True}, "tag": {"weight": ["low", "high"]}, "lumi": {"rate": "10%"}}
    result = run(config | {"systematics": systematics}, tmp_path / "out")
    binning = result.binnings["balance"]
    varied = {
        key: each.values for key, each in result.estimate.predictions["signal"].template(binning).variations().items()
    }
    for name, processor in {"pileupUp": Toy(slope=0.5), "jesUp": Toy(scale=1.06)}.items():
        rerun = run(config | {"processor": processor}, tmp_path / name).prediction.template(binning).values
        assert np.linalg.norm(varied[name] - rerun) < 0.2 * np.linalg.norm(rerun - varied["nominal"]), name
    assert varied["tagDown"] - varied["nominal"] == pytest.approx(varied["nominal"] - varied["lumiUp"], rel=0.05)
    (channel,) = result.fit_inputs().channels
    for template in (channel.prediction, channel.backgrounds["tt"], channel.signals["s"]):
        assert {"jes", "tag", "lumi", "pileup"} <= {nuisance.name for nuisance in template.nuisances}


def test_eras_and_categories_are_channels_and_an_injected_signal_comes_back(tmp_path, config):
    config["samples"]["data"]["era"] = "a"
    later = written(tmp_path / "later.root", ak.concatenate([jets(4, 2000), peaked(5, 100)]), np.arange(2100), 9)
    config["samples"]["later"] = {"files": later, "role": "data", "era": "b"}
    config["samples"]["tt"]["scale"], config["samples"]["s"]["scale"] = 0.4 / 3, 0.4
    config |= {"eras": {"a": 3, "b": 1}, "categories": ["central", "forward"], "unblind": True}
    search = run(config | {"validation": {"injection": ["s"]}}, tmp_path / "out")
    channels = search.fit_inputs().channels
    assert len(channels) == 4
    for channel in channels:
        expected = channel.prediction.total + channel.backgrounds["tt"].total
        assert channel.observed.total == pytest.approx(expected, abs=3.5 * expected**0.5)
    assert search.record["injection"]["s"]["recovered"] == pytest.approx(1, abs=0.2)


def test_a_signal_among_the_recipients_is_in_the_fit(tmp_path, config):
    three = written(tmp_path / "three.root", jets(6, 12_000), np.arange(12_000), 10)
    config["samples"] = {
        "data": config["samples"]["data"],
        "s": config["samples"]["tt"] | {"role": "signal"},
        "three": {"files": three, "role": "recipients"},
        "mc": {"files": written(tmp_path / "mc.root", jets(7, 3000)), "role": "simulation"},
    }
    config["method"]["donors"] = "none"
    without = run(config, tmp_path / "without")
    assert "Declare any with `part_of`" in " ".join(without.remarks)
    predicted, _, simulated, noise = without.estimate.diagnostics.simulations["mc"]["balance"]
    assert abs((predicted - simulated) / noise).max() < 4
    config["samples"]["leak"] = {
        "files": written(tmp_path / "leak.root", peaked(8, 1500)),
        "role": "recipients",
        "part_of": "s",
        "scale": 0.1,
    }
    result = run(config, tmp_path / "with")
    assert result.total.value == without.total.value
    # Half as much signal, among twice as many events.
    assert result.estimate.diagnostics.survival["s"].share == pytest.approx(0.25, abs=0.03)
    assert result.fit_inputs().channels[0].signals["s"].total == pytest.approx(0.75 * 300, rel=0.05)
    config["samples"]["leak"]["part_of"] = "t"
    with pytest.raises(InputError, match="no signal or background"):
        run(config, tmp_path / "wrong")


@pytest.mark.parametrize("method", ["mixing", "abcd"])
def test_our_own_mixed_files_are_read_as_pseudo_data(tmp_path, config, method, monkeypatch):
    events = jets(9, 2000)
    write_events(tmp_path / "mixed.root", Hemispheres.from_jets(events, events.pt > 0).mix())
    config |= {"unblind": True}
    if method == "abcd":
        monkeypatch.undo()
        grid = {"mass": [0, 120, 150], "planes": [0, 0.5]}
        config |= {"method": "abcd", "regions": grid, "processor": lambda events: toy.process(events)}
    observed = []
    for number in (0, 3):
        samples = {"data": {"files": str(tmp_path / "mixed.root"), "mixed_set": number}}
        observed.append(run(config | {"samples": samples}, tmp_path / "out").signal_regions["signal"].observed)
        assert (observed[-1]["weight"] == 1).all()
        assert len(set(observed[-1]["event"])) == len(observed[-1]["event"]) > 200
    assert np.isin(observed[0]["balance"], observed[1]["balance"]).mean() < 0.1
    with pytest.raises(InputError, match="there is no set 4"):
        run(config | {"samples": {"data": samples["data"] | {"mixed_set": 4}}}, tmp_path / "out")
