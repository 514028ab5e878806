"""Nothing of the signal regions' data leaves a blind run, and stages open exactly what they name."""

import json
import logging

import numpy as np
import pytest
from flat_files import config_for, contents, in_control_regions, in_signal_region, read_parquet, rows, toy_table, write

from coffea_abcdnn import Config, InputError, Regions, Result, extract, run

pytestmark = pytest.mark.usefixtures("no_figures")

EDGES = {"mass": [60, 90, 110, 140, 170], "nb": [2, 3, 4]}


@pytest.mark.parametrize(
    ("cells", "masses", "tags"),
    [
        *(
            ({"mass": 110, "nb": open_bin}, [110], [3, 4])
            for open_bin in ("3+", ">= 3", "nb≥3", [3, None], [3, np.inf])
        ),
        ({"mass": "90 <= mass < 140", "nb": 4}, [90, 110], [4]),
        ({"mass": "< 110", "nb": [3, 4]}, [60, 90], [3, 4]),
        ({"mass": [None, 90], "nb": "4+"}, [60], [4]),
    ],
)
def test_every_way_to_write_a_range_blinds_all_of_it(cells, masses, tags):
    regions = Regions.grid(EDGES, {"sr": cells})
    found = {
        tuple(edges[at] for edges, at in zip(EDGES.values(), regions.position(cell), strict=True))
        for cell in regions.signal["sr"]
    }
    assert found == {(mass, nb) for mass in masses for nb in tags}


@pytest.mark.parametrize("cells", [{"mass": [90, 140]}, {"nb": "> 2"}, {"nb": "3-4"}, {"nb": "<= 3"}, {"mass": "100+"}])
def test_a_range_that_could_mean_two_things_is_refused(cells):
    with pytest.raises(InputError):
        Regions.grid(EDGES, {"sr": cells})


def test_low_isolation_is_a_signal_region():
    regions = {"iso": ["< 0.1", "0.1+"], "nb": [2, "3+"]}
    grid = Config.load(config_for("a.root", regions=regions, signal_regions={"sr": {"iso": "< 0.1", "nb": "3+"}})).grid
    table = {"iso": np.array([-1, 0, 0.09, 0.1, 0]), "nb": np.array([3, 5, 3, 3, 2])}
    assert np.isin(grid.cells(table), grid.signal["sr"]).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("method", "numbered"), [("abcd", True), ("abcd", False), ({"name": "abcdnn", "members": 1}, False)]
)
def test_nothing_depends_on_the_blind_events(tmp_path, caplog, method, numbered):
    table, seen = toy_table(numbered=numbered), []
    blind = in_signal_region(table)
    spoilt = table | {"x": np.where(blind, np.float32(1e6), table["x"]), "y": np.where(blind, np.nan, table["y"])}
    twice = rows(spoilt, np.r_[np.flatnonzero(blind), np.arange(len(blind))])
    for index, version in enumerate([twice, rows(table, ~blind)]):
        config, output = config_for(write(tmp_path / "data.root", version), method=method), tmp_path / str(index)
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "coffea_abcdnn"):
            run(config, output, step="extract")
            checkpoints = sorted(path.read_bytes() for path in output.glob(".abcdnn/checkpoints/*"))
            run(config, output)
        # ROOT files and pickles hold times and addresses. They are made from result.safetensors.
        files = {name: text for name, text in contents(output).items() if not name.endswith((".root", ".coffea"))}
        steps = sorted(path.read_bytes() for path in output.glob(".abcdnn/steps/*"))
        seen.append((files, checkpoints, steps, caplog.messages))
    assert {"summary.json", "result.safetensors", "events/signal.parquet", "fit/workspace.json"} <= seen[0][0].keys()
    assert all(seen[0])
    assert seen[0] == seen[1]


def test_the_cutflow_and_the_files_size_do_not_give_the_blind_count(tmp_path):
    table = toy_table(20_000)
    config = config_for(write(tmp_path / "a.root", table), processor=lambda events: events[events.y > 0])
    account = run(config, tmp_path / "out").summary()["cutflow"]["samples"]["data"]
    assert (account["read"], account["rejected"], account["outside"]) == (None, 1000, 1000)
    assert account["kept"] == (in_control_regions(table) & (table["y"] > 0)).sum()


def test_unblinding_shows_the_data_and_blinding_again_removes_them(tmp_path):
    table = toy_table(numbered=False)
    config, blind = config_for(write(tmp_path / "data.root", table)), in_signal_region(table)
    opened = run(config | {"unblind": True}, tmp_path / "out")
    account = opened.summary()["cutflow"]["samples"]["data"]
    assert account["read"] == account["kept"] + account["outside"] == 3000
    assert len(opened.signal_regions["signal"].observed["x"]) == blind.sum()
    np.testing.assert_equal(run(config, tmp_path / "out").events(), opened.events())
    secret = table["y"][blind][0].tobytes()
    assert not any(secret in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())


@pytest.mark.parametrize(("numbered", "shared"), [(True, 10), (False, 1000)])
@pytest.mark.parametrize("role", ["signal", "background", "simulation"])
def test_a_sample_that_holds_blind_events_is_refused_in_any_file(tmp_path, role, numbered, shared):
    table, other = toy_table(numbered=numbered), toy_table(seed=1, numbered=numbered)
    taken = np.flatnonzero(in_signal_region(table))[:1] if numbered else slice(shared)
    mixed = {name: np.r_[other[name], table[name][taken]] for name in table}
    data = write(tmp_path / "data.root", table)
    extract(config_for(data, samples={"mc": {"files": write(tmp_path / "apart.parquet", other), "role": role}}))
    with pytest.raises(InputError, match="'mc' holds blind events"):
        extract(config_for(data, samples={"mc": {"files": write(tmp_path / "mc.parquet", mixed), "role": role}}))


def test_a_recalibrated_copy_is_refused_and_equal_numbers_alone_are_not(tmp_path):
    table = toy_table()
    data, copy = write(tmp_path / "data.root", table), table | {"x": 1.01 * table["x"]}
    with pytest.raises(InputError, match="holds blind events"):
        extract(config_for(data, samples={"mc": {"files": write(tmp_path / "a.root", copy), "role": "signal"}}))
    other = toy_table(seed=1) | {name: table[name] for name in ("run", "event")}
    assert extract(
        config_for(data, samples={"mc": {"files": write(tmp_path / "b.root", other), "role": "signal"}})
    ).signals


def test_a_new_file_leaves_the_opened_fraction_of_the_others_as_it_was(tmp_path):
    files, seen = [write(tmp_path / f"{seed}.root", toy_table(seed=seed, numbered=False)) for seed in range(2)], []
    for chosen in (files[1:], files):
        run(config_for(chosen, unblind_part={"fraction": "20%"}), tmp_path / "out")
        seen.append(set(Result.load(tmp_path / "out/unblinded_part").signal_regions["signal"].observed["y"]))
    assert seen[0] < seen[1]


@pytest.mark.parametrize("rounded", [np.round, lambda x: np.round(x, 1), lambda x: np.round(x, 3)])
def test_values_that_agree_by_chance_are_no_overlap(tmp_path, rounded):
    data, signal = (toy_table(size, seed, False) for seed, size in enumerate([60_000, 20_000]))
    files = [write(tmp_path / f"{i}.root", each | {"x": rounded(each["x"])}) for i, each in enumerate([data, signal])]
    samples = extract(config_for(files[0], samples={"s": {"files": files[1], "role": "signal"}}, features=["x"]))
    assert len(samples.signals["s"]["x"]) == (signal["nj"] >= 7).sum()


@pytest.mark.parametrize(
    ("part", "passes"),
    [
        ({"regions": "low"}, lambda t: t["nj"] == 9),
        ({"selection": "x < 70"}, lambda t: t["x"] < 70),
        ({"regions": ["high"], "selection": "twice < 140"}, lambda t: (t["nj"] == 10) & (t["x"] < 70)),
    ],
)
def test_a_stage_opens_its_part_and_leaves_no_trace_of_the_rest(tmp_path, part, passes):
    table, output = toy_table(30_000), tmp_path / "out"
    regions = {"regions": {"nj": [7, 8, 9, 10], "nb": [2, 3]}, "observables": {"twice": "2 * x"}}
    regions["signal_regions"] = {"low": {"nj": 9, "nb": 3}, "high": {"nj": 10, "nb": 3}}
    result = run(config_for(write(tmp_path / "a.root", table), **regions, unblind_part=part), output)
    opened, chosen = Result.load(output / "unblinded_part"), in_signal_region(table) & passes(table)
    assert result.blind
    assert json.loads((output / "fit/about.json").read_text())["blind"]
    seen = np.concatenate([each.observed["y"] for each in opened.signal_regions.values()])
    assert sorted(seen) == sorted(table["y"][chosen])
    assert abs(opened.total.value - chosen.sum()) < 3 * np.hypot(opened.total.error, np.sqrt(chosen.sum()))
    everything = b"".join(path.read_bytes() for path in output.rglob("*") if path.is_file())
    assert not any(value.tobytes() in everything for value in table["y"][in_signal_region(table) & ~chosen][:20])


def test_a_fraction_of_the_data_is_compared_with_that_share_of_everything(tmp_path):
    table = toy_table(30_000)
    signal = {"files": write(tmp_path / "s.root", toy_table(seed=1)), "role": "signal", "scale": 0.1}
    config, seen = config_for(write(tmp_path / "a.root", table), samples={"s": signal}), []
    for fraction in (0.1, 0.5):
        whole = run(config | {"unblind_part": {"fraction": f"{fraction:.0%}"}}, tmp_path / "out")
        part = Result.load(tmp_path / "out/unblinded_part")
        seen.append(set(part.signal_regions["signal"].observed["event"]))
        assert len(seen[-1]) == pytest.approx(fraction * in_signal_region(table).sum(), rel=0.15)
        assert read_parquet(tmp_path / "out/unblinded_part/events")["weight"].sum() == pytest.approx(
            fraction * whole.total.value
        )
        [ours], [all_of_it] = (each.fit_inputs().channels for each in (part, whole))
        assert ours.signals["s"].values == pytest.approx(fraction * all_of_it.signals["s"].values)
    assert seen[0] < seen[1]
