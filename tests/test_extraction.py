import sys
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from flat_files import assert_same, config_for, in_control_regions, rows, toy_table, write

from coffea_abcdnn import Config, InputError, extract
from coffea_abcdnn.extraction.grid import extract_grid
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.pool import open_pool

ROOT = Path(__file__).parents[1]


def extraction(config):
    config = Config.load(config)
    with open_pool(config.execution) as pool:
        return extract_grid(Job(config, pool))


def ttjj(files, **changes):
    processor = f"{ROOT}/processors/ttjj.py:TTJets"
    return config_for(files, processor=processor, features=["met", "ht", "pt5", "pt6"], **changes)


@pytest.mark.parametrize(("executor", "chunksize"), [("iterative", 9973), ("futures", 30000), ("dask", 10**6)])
def test_the_region_counts_of_the_full_sample(shared, executor, chunksize):
    execution = {"executor": executor, "workers": 2, "chunksize": chunksize}
    counts = extraction(ttjj(shared / "data/ttjj/data_*.root", unblind=True, execution=execution)).cutflow["regions"]
    assert [each["events"] for each in counts.values()] == [82913, 19320, 44968, 12175, 30218, 10406]


def test_the_example_processor_against_a_plain_loop():
    path, expected = ROOT / "data/ttjj/data_0.root", []
    with uproot.open({path: "Events"}) as tree:
        events = tree.arrays(entry_stop=1500).tolist()
    for event in events:
        jets = zip(event["Jet_pt"], event["Jet_eta"], event["Jet_btagDeepFlavB"], strict=True)
        jets = sorted(((pt, tag) for pt, eta, tag in jets if pt > 20 and abs(eta) < 2.4), reverse=True)
        nj, nb = len(jets), sum(tag > 0.7 for _, tag in jets)
        if nj >= 7 and nb >= 2 and not (nj >= 9 and nb >= 3):
            expected.append(
                (event["event"], nj, nb, event["MET_pt"], sum(pt for pt, _ in jets), jets[4][0], jets[5][0])
            )
    data = extract(ttjj(path)).data
    found = np.stack([data[name] for name in ("event", "nj", "nb", "met", "ht", "pt5", "pt6")], axis=1)
    np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("numbered", [True, False])
def test_neither_executor_nor_chunks_nor_file_order_matter(tmp_path, client, numbered):
    files = [write(tmp_path / name, toy_table(300, i, numbered)) for i, name in enumerate(["a.root", "b.parquet"])]
    rng = np.random.default_rng(5)
    simulated = write(tmp_path / "mc.root", toy_table(300, 9, numbered) | {"genWeight": rng.normal(1, 1, 300)})
    more = {"samples": {"mc": {"files": simulated, "role": "simulation", "xsec": 2}}, "luminosity": 10}
    expected = extract(config_for(files, **more))
    executions = [{"chunksize": 7}, {"chunksize": 299}]
    if not numbered:
        executions.append({"executor": "futures", "workers": 2, "chunksize": 100})
    results = [extract(config_for(files[::-1], **more, execution=execution)) for execution in executions]
    for found in [*results, extract(config_for(files, **more, execution={"chunksize": 64}), client=client)]:
        assert_same(found.data, expected.data)
        assert_same(found.simulation, expected.simulation)


def test_chunks_of_one_event_and_chunks_that_keep_none(tmp_path):
    table = toy_table(60)
    data = extract(config_for(write(tmp_path / "a.root", table), execution={"chunksize": 1})).data
    expected = rows(table, in_control_regions(table))
    assert_same(data, rows(expected, np.argsort(expected["event"])) | {"weight": np.ones(len(expected["x"]))})


def test_files_without_event_numbers_get_rank_and_entry_on_request(tmp_path):
    tables = [toy_table(200, seed, numbered=False) for seed in range(2)]
    data = extract(config_for([write(tmp_path / f"{i}.root", tables[i]) for i in (1, 0)], entry_numbers=True)).data
    assert not data["run"].any()
    traced = [tables[rank]["x"][entry] for rank, entry in zip(data["luminosityBlock"], data["event"], strict=True)]
    np.testing.assert_array_equal(data["x"], traced)


def test_unnumbered_samples_never_share_an_identity(tmp_path):
    data, top = (write(tmp_path / f"{seed}.root", toy_table(200, seed, numbered=False)) for seed in range(2))
    found = extract(config_for(data, samples={"top": {"files": top, "role": "background"}}))
    assert not set(found.data["luminosityBlock"]) & set(found.backgrounds["top"].events["luminosityBlock"])


def masked(events):
    return {"selected": events.y > 0, "x": ak.mask(events.x, events.y > 0), **{n: events[n] for n in ("y", "nj", "nb")}}


def filtered(events):
    events = events[events.y > 0]
    return {name: ak.to_numpy(events[name]) for name in ("x", "y", "nj", "nb", "event")}


@pytest.mark.parametrize("processor", [masked, filtered, lambda events: events[events.y > 0][::-1]])
def test_a_processor_may_mask_or_filter(tmp_path, processor):
    table = toy_table()
    found = extraction(config_for(write(tmp_path / "a.root", table), processor=processor, unblind=True))
    assert_same(found.samples.data, extract(config_for(write(tmp_path / "b.root", rows(table, table["y"] > 0)))).data)
    assert found.cutflow["samples"]["data"]["rejected"] == (table["y"] <= 0).sum()


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda events: {"x": events.x, "yy": events.y}, "no column 'y'. Did you mean 'yy'"),
        (lambda events: {name: events[name][:5] for name in ("x", "y", "nj", "nb")}, "cannot be traced"),
        (lambda events: masked(events) | {"x": events.x[:5]}, "'x' has fewer rows"),
        (lambda events: masked(events) | {"x": ak.singletons(events.x)}, "'x' must hold one number"),
        (lambda events: masked(events) | {"selected": events.y > -1}, "'x' is NaN, None"),
        (lambda events: events.Jett, r"a.root \(test_extraction.py, line \d+\): AttributeError.*Jett"),
        (lambda events: masked(events) | {"selected": ak.argsort(events.y)}, "mask of True and False"),
        (lambda events: None, "dict of columns"),
        ("absent.py:Mine", "absent.py does not exist"),
        (f"{ROOT}/processors/ttjj.py:TTjets", "Did you mean 'TTJets'"),
    ],
)
def test_a_processors_mistake_is_named(tmp_path, processor, message):
    with pytest.raises(InputError, match=message):
        extract(config_for(write(tmp_path / "a.root", toy_table()), processor=processor))


def test_a_processor_file_and_its_neighbours_reach_workers_that_cannot_import_them(tmp_path, client):
    (tmp_path / "my_cuts.py").write_text(
        "import functools\n@functools.cache\ndef cut():\n    return 0\n"
        "def passes(events):\n    return events.y > cut()\n"
    )
    (tmp_path / "mine.py").write_text(
        "import my_cuts\n\ndef columns(events):\n"
        "    return {'selected': my_cuts.passes(events), **{name: events[name] for name in events.fields}}\n"
    )
    config = config_for(write(tmp_path / "a.root", toy_table()), processor=f"{tmp_path}/mine.py:columns")
    assert extract(config, client=client).data["y"].min() > 0
    (tmp_path / "my_cuts.py").write_text("def passes(events):\n    return events.y < -0.1\n")
    assert extract(config, client=client).data["y"].max() < -0.1


def test_a_processor_imported_on_the_client_alone_reaches_workers(tmp_path, client):
    config = config_for(write(tmp_path / "a.root", toy_table()), processor=masked)
    assert not any(client.run(lambda: "test_extraction" in sys.modules).values())
    assert_same(extract(config, client=client).data, extract(config).data)
    assert not any(client.run(lambda: "test_extraction" in sys.modules).values())


@pytest.mark.parametrize(("name", "value"), [("y", np.nan), ("y", np.inf), ("nb", np.nan), ("weight", np.nan)])
def test_invalid_values_stop_the_run_or_are_counted(tmp_path, name, value):
    table = toy_table() | {"weight": np.ones(3000)}
    expected, first = in_control_regions(table).sum() - 3, np.flatnonzero(in_control_regions(table))[:3]
    table[name] = table[name].astype(float)
    table[name][first] = value
    path = write(tmp_path / "a.root", table)
    with pytest.raises(InputError, match=f"'{name}' is NaN.*entry {first[0]} of .*a.root"):
        extract(config_for(path))
    account = extraction(config_for(path, drop_invalid=True)).cutflow["samples"]["data"]
    assert (account["invalid"], account["kept"]) == (3, expected)


def test_an_empty_control_region_is_named(tmp_path):
    table = toy_table()
    with pytest.raises(InputError, match="8 ≤ nj < 9, nb ≥ 3 has no data"):
        extract(config_for(write(tmp_path / "a.root", rows(table, (table["nj"] != 8) | (table["nb"] < 3)))))


def test_duplicate_events_count_once(tmp_path):
    table = toy_table()
    first, second = write(tmp_path / "a.root", table), write(tmp_path / "b.root", rows(table, slice(100)))
    found = extraction(config_for([first, second], unblind=True))
    assert_same(found.samples.data, extract(config_for(first)).data)
    assert found.cutflow["duplicates"] == (table["nj"] >= 7)[:100].sum()


def test_equal_numbers_on_different_events_are_not_guessed_at(tmp_path):
    table = toy_table()
    files = [write(tmp_path / "a.root", table), write(tmp_path / "b.root", table | {"y": -table["y"]})]
    with pytest.raises(InputError, match="event_numbers: false"):
        extract(config_for(files))
    data = extract(config_for({"files": files, "event_numbers": False})).data
    assert len(data["x"]) == 2 * in_control_regions(table).sum()


@pytest.fixture
def simulated(tmp_path):
    table = toy_table(seed=3) | {"genWeight": np.random.default_rng(1).choice([-50.0, 50.0], 3000, p=[0.2, 0.8])}
    return write(tmp_path / "data.root", toy_table()), write(tmp_path / "mc.root", table), table


@pytest.mark.parametrize("scale_factor", [None, 0.9])
def test_simulation_is_scaled_by_the_weight_sum_before_selection(simulated, scale_factor):
    data, path, table = simulated

    def processor(events):
        weighted = scale_factor and events.metadata["isMC"]
        return masked(events) | ({"weight": scale_factor * events.genWeight} if weighted else {})

    samples = {"top": {"files": path, "role": "background", "xsec": 4, "uncertainty": 0.2}}
    top = extract(config_for(data, samples=samples, luminosity=25, processor=processor)).backgrounds["top"]
    passed = table["genWeight"][(table["y"] > 0) & (table["nj"] >= 7)].sum() / table["genWeight"].sum()
    assert top.events["weight"].sum() == pytest.approx(100 * passed * (scale_factor or 1))
    assert top.uncertainty == 0.2


def test_a_skim_is_scaled_by_the_sum_in_its_runs_tree(simulated):
    data, path, _ = simulated
    with uproot.update(path) as file:
        file.mktree("Runs", {"genEventSumw": "f8"}).extend({"genEventSumw": np.array([4e5, 6e5])})
    samples = {"x450": {"files": path, "role": "signal", "xsec": 4}}
    signal = extract(config_for(data, samples=samples, luminosity=25)).signals["x450"]
    np.testing.assert_allclose(abs(signal["weight"]), 100 * 50 / 1e6)


def test_a_weight_that_forgets_the_generators_is_refused(simulated):
    data, path, _ = simulated
    samples = {"mc": {"files": path, "role": "simulation"}}
    with pytest.raises(InputError, match="Multiply it by genWeight"):
        extract(config_for(data, samples=samples, processor=lambda e: masked(e) | {"weight": np.ones(len(e))}))


def test_a_background_of_no_known_size_is_not_subtracted(simulated):
    data, path, _ = simulated
    top = {"files": path, "role": "background"}
    with pytest.raises(InputError, match="Give its `xsec`, or a `scale`"):
        extract(config_for(data, samples={"top": top}))
    events = extract(config_for(data, samples={"top": top | {"scale": 0.01}})).backgrounds["top"].events
    np.testing.assert_allclose(abs(events["weight"]), 0.5)


def test_a_shifted_copy_may_reread_the_nominal_files(simulated):
    data, path, _ = simulated

    def processor(events):
        return masked(events) | {"x": events.x * (2 if events.metadata["shift"] == "jesUp" else 1)}

    samples = {"mc": {"files": path, "role": "simulation"}, "up": {"files": path, "shift": "jesUp"}}
    samples["down"] = {"files": path, "shift": "jesDown"}
    found = extract(config_for(data, samples=samples, processor=processor))
    assert_same(found.shifted["jesUp"], found.simulation | {"x": 2 * found.simulation["x"]})
    assert_same(found.shifted["jesDown"], found.simulation)
