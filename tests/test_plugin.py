"""The user's own coffea job gives what a run gives."""

from pathlib import Path

import awkward as ak
import hist
import numpy as np
import pytest
from coffea import processor
from coffea.nanoevents import BaseSchema, NanoAODSchema
from flat_files import config_for, in_control_regions, rows, toy_table, write

from coffea_abcdnn import Collector, InputError, Model, Morpher, run

pytestmark = [
    pytest.mark.usefixtures("no_figures"),
    pytest.mark.filterwarnings("ignore:Missing cross-reference", "ignore:You have set steps_per_file"),
]

ROOT = Path(__file__).parents[1]
FILESET = {
    "JetHT17": {"files": {f"{ROOT}/data/ttjj/data_0.root": "Events"}, "metadata": {"isMC": False, "year": "2017"}},
    "JetHT18": {"files": {f"{ROOT}/data/ttjj/data_1.root": "Events"}, "metadata": {"isMC": False, "year": "2018"}},
    "TT": {"files": {f"{ROOT}/data/ttjj/mc_0.root": "Events"}, "metadata": {"isMC": True, "xsec": 0.01}},
}


def columns(events):
    pt = events.Jet.pt * {"jesUp": 1.03, "jesDown": 0.97}.get(events.metadata.get("shift"), 1)
    nj, nb = ak.sum(pt > 20, axis=1), ak.sum((pt > 20) & (events.Jet.btagDeepFlavB > 0.7), axis=1)
    found = {"selected": nj >= 7, "nj": nj, "nb": nb, "ht": ak.sum(pt, axis=1)}
    if events.metadata["isMC"]:
        found |= {"weight": events.genWeight, "low": events.genWeight * 0.9**nb, "high": events.genWeight * 1.1**nb}
    return found


CONFIG = {
    "eras": {"2017": "40/fb", "2018": "60/fb"},
    "samples": {
        "data": {"fileset": FILESET, "datasets": "JetHT*"},
        "top": {"fileset": FILESET, "datasets": "TT", "role": "background"},
    },
    "processor": columns,
    "regions": {"nj": [7, 8, 9], "nb": [2, 3]},
    "features": {"ht": {"bins": 6, "range": [300, 1500]}},
    "systematics": {"jes": {"shift": True}, "btag": {"weight": ["low", "high"]}},
    "method": "abcd",
}


class Mine(processor.ProcessorABC):
    def __init__(self, collector):
        self.collector = collector

    def process(self, events):
        mine = hist.Hist.new.Reg(5, 0, 100).Double().fill(events.MET.pt)
        return {events.metadata["dataset"]: {"met": mine, "abcd": self.collector.process(events)}}


def assert_same_fit(found, expected):
    for ours, theirs in zip(found.fit_inputs().channels, expected.fit_inputs().channels, strict=True):
        for one, other in ((ours.prediction, theirs.prediction), (ours.backgrounds["top"], theirs.backgrounds["top"])):
            assert one.variations().keys() == other.variations().keys() >= {"jesUp", "btagDown"}
            for name, template in one.variations().items():
                np.testing.assert_allclose(template.values, other.variations()[name].values, rtol=1e-6)
    assert found.validation.p_value == pytest.approx(expected.validation.p_value)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_in_a_runner_beside_the_users_own_histograms(tmp_path, client, on_cluster):
    collector, expected = Collector(CONFIG), run(CONFIG, tmp_path / "run")
    executor = (
        processor.DaskExecutor(client=client, status=False) if on_cluster else processor.IterativeExecutor(status=False)
    )
    runner = processor.Runner(executor, schema=NanoAODSchema, chunksize=7000)
    output = runner(FILESET, collector if on_cluster else Mine(collector))
    assert_same_fit(collector.estimate(output, tmp_path / "own"), expected)
    filled = (output if on_cluster else output["JetHT17"]["abcd"] + output["JetHT18"]["abcd"]).hists["ht"]
    for region in expected.control_regions:
        assert filled["data", region.label, :].sum().value == region.data
    assert filled["data", "nj ≥ 9, nb ≥ 3", :].sum().value == 0


def test_under_apply_to_fileset(tmp_path):
    pytest.importorskip("dask_awkward", minversion="2025.9")
    import dask
    from coffea.dataset_tools import apply_to_fileset, preprocess

    collector = Collector(CONFIG)
    with dask.config.set(scheduler="synchronous"):
        lazy = apply_to_fileset(collector, preprocess(FILESET, step_size=7000)[0], schemaclass=NanoAODSchema)
        with pytest.raises(InputError, match="still lazy"):
            collector.estimate(lazy, tmp_path / "own")
        assert_same_fit(collector.estimate(dask.compute(lazy), tmp_path / "own"), run(CONFIG, tmp_path / "run"))


@pytest.mark.parametrize("lazy", [False, True])
def test_hemispheres_are_split_in_the_users_job(tmp_path, lazy):
    class Jets:
        def jets(self, events, role):
            jets = events.Jet[["pt", "eta", "phi", "mass"]]
            return {"Jet": jets, "tagged": events.Jet.btagDeepFlavB > 0.7, "selected": events.event % 4 == 0}

        def process(self, events):
            return {"ht": ak.sum(events.Jet.pt, axis=1), "pt1": ak.max(events.Jet.pt, axis=1)}

    fileset = {"data": {"files": {f"{ROOT}/data/fourb/qcd_4tag.root": "Events"}}}
    method = {"name": "mixing", "signal_region": {"ht": [300, 350]}, "replicas": 0}
    config = {"samples": {"data": {"fileset": fileset}}, "processor": Jets(), "features": ["pt1"], "method": method}
    collector = Collector(config)
    if lazy:
        pytest.importorskip("dask_awkward", minversion="2025.9")
        import dask
        from coffea.dataset_tools import apply_to_fileset, preprocess

        with dask.config.set(scheduler="synchronous"):
            output = dask.compute(apply_to_fileset(collector, preprocess(fileset, step_size=9000)[0]))
    else:
        output = processor.Runner(processor.IterativeExecutor(status=False), schema=NanoAODSchema, chunksize=9000)(
            fileset, collector
        )
    found, expected = collector.estimate(output, tmp_path / "own"), run(config, tmp_path / "run")
    assert found.hist("pt1").values() == pytest.approx(expected.hist("pt1").values())


def test_a_morpher_on_lazy_events_gives_its_eager_columns(tmp_path):
    pytest.importorskip("dask_awkward", minversion="2025.9")
    import dask
    from coffea.nanoevents import NanoEventsFactory

    table = toy_table()
    run(
        config_for(path := write(tmp_path / "a.root", table), method={"name": "abcdnn", "members": 1}), tmp_path / "out"
    )
    morph = Morpher(
        Model.load(tmp_path / "out/model.safetensors"), lambda e: {n: e[n] for n in e.fields} | {"selected": e.y > 0}
    )
    eager, lazy = (
        NanoEventsFactory.from_root({str(path): "Events"}, schemaclass=BaseSchema, mode=mode, **more).events()
        for mode, more in (("virtual", {}), ("dask", {"steps_per_file": 3}))
    )
    [found] = dask.compute(morph(lazy), scheduler="synchronous")
    assert ak.sum(found["applied"]) == (in_control_regions(table) & (table["y"] > 0)).sum()
    for name, values in morph(eager).items():
        np.testing.assert_allclose(np.asarray(found[name]), values, rtol=1e-5)


def test_a_job_that_saw_other_events_than_the_config_lists_is_refused(tmp_path):
    table = toy_table(numbered=False)
    fileset = {
        "data": [str(write(tmp_path / "a.root", table))],
        "s": [str(write(tmp_path / "s.root", rows(table, slice(900))))],
    }
    runner = processor.Runner(processor.IterativeExecutor(status=False), schema=BaseSchema, chunksize=1000)
    collector = Collector(config_for(fileset["data"]))
    whole = runner(fileset, collector, treename="Events")
    assert collector.estimate(whole, tmp_path / "own").total == run(config_for(fileset["data"]), tmp_path / "run").total
    selected = runner(fileset, lambda events: collector.process(events[events.y > 0]), treename="Events")
    for output, share in ((selected, r"6\d"), ([whole, whole], "200"), ({}, "0")):
        with pytest.raises(InputError, match=rf"has seen {share}\.\d% of the events of 'data'"):
            collector.estimate(output, tmp_path / "own")
    collector = Collector(config_for(fileset["data"], samples={"s": {"files": fileset["s"], "role": "signal"}}))
    with pytest.raises(InputError, match="'s' holds blind events"):
        collector.estimate(runner(fileset, collector, treename="Events"), tmp_path / "own")
