"""The events that were asked for, all and once, from the files and the code as they are now."""

import json
import os
import sys
import warnings

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot
from coffea import dataset_tools
from flat_files import assert_same, config_for, in_control_regions, rows, toy_table, write

from coffea_abcdnn import InputError, extract, run

TABLE = toy_table(1000)
BARE = toy_table(1000, numbered=False)
KEPT = in_control_regions(TABLE)


def count(files, **more):
    return len(extract(config_for(files, **more)).data["weight"])


def passed_on(events):
    return {name: events[name] for name in ("x", "y", "nj", "nb")}


@pytest.mark.usefixtures("no_figures")
def test_a_folder_gives_every_file_of_events_but_those_of_a_run(tmp_path):
    names = ["a.root", "b.ROOT", "c.root.1", "_0001/deep/d.root", "e.parquet", "no_suffix"]
    for seed, name in enumerate(names):
        write(tmp_path / "grid" / name, toy_table(1000, seed))
    write(tmp_path / "grid/friends/channel-0123abcd/mc/a.root", toy_table(1000, 9))
    write(tmp_path / "grid/.partial.root", toy_table(1000, 8))
    (tmp_path / "grid/job.log").write_text("root of all evil")
    expected = sum(in_control_regions(toy_table(1000, seed)).sum() for seed in range(len(names)))
    run(config_for(tmp_path / "grid"), tmp_path / "grid/out")
    assert count(tmp_path / "grid") == expected
    assert count([tmp_path / "grid/**/[ad].root"]) == KEPT.sum() + in_control_regions(toy_table(1000, 3)).sum()
    write(tmp_path / "grid/0001/failed/d.root", TABLE)
    with pytest.raises(InputError, match="failed jobs"):
        count(tmp_path / "grid")


def test_the_steps_of_a_fileset(tmp_path):
    def fileset(steps, entries=1000):
        return {"d": {"files": {path: {"object_path": "Events", "steps": steps, "num_entries": entries}}}}

    path, wanted = str(write(tmp_path / "a.root", TABLE)), np.r_[0:400, 700:1000]
    expected = extract(config_for(write(tmp_path / "b.root", rows(TABLE, wanted)))).data
    steps = fileset([[700, 1000], [0, 200], [200, 400]])
    for given in (steps, dataset_tools.DataGroupSpec(steps)):
        assert_same(extract(config_for({"fileset": given}, execution={"chunksize": 150})).data, expected)
    with pytest.raises(InputError, match="overlap"):
        count({"fileset": fileset([[0, 600], [500, 1000]])})
    with pytest.raises(InputError, match="Preprocess it again"):
        count({"fileset": fileset([[0, 900]], 900)})


@pytest.mark.parametrize(
    ("names", "sample", "processor"),
    [
        (("runNumber", "eventNumber"), {}, None),
        (("EventInfoAuxDyn.runNumber", "EventInfoAuxDyn.eventNumber"), {}, None),
        (("unused", "evt"), {}, None),
        (("evt_run", "evt_event"), {}, None),
        (("r", "n"), {"event_numbers": {"run": "r", "event": "n"}}, None),
        (("r", "n"), {}, lambda events: passed_on(events) | {"run": events.r, "event": events.n}),
    ],
)
def test_event_numbers_under_other_names_remove_duplicates(tmp_path, names, sample, processor):
    table = BARE | dict(zip(names, (TABLE["run"], TABLE["event"]), strict=True))
    files = [write(tmp_path / f"{start}.root", rows(table, slice(start, start + 700))) for start in (0, 300)]
    assert count({"files": files, **sample}, processor=processor) == KEPT.sum()


def test_event_numbers_in_a_record_and_as_floats(tmp_path):
    numbers = ak.zip({name: TABLE[name].astype(float) for name in ("run", "event")})
    events = ak.Array(BARE | {"evt": numbers})
    ak.to_parquet(events[:700], tmp_path / "a.parquet")
    with uproot.recreate(tmp_path / "b.root") as file:
        file.mkrntuple("Events", events[300:])
    assert count(tmp_path) == KEPT.sum()


def test_a_file_of_histograms_is_not_taken_for_lost_data(tmp_path):
    write(tmp_path / "a.root", TABLE)
    with uproot.recreate(tmp_path / "hists.root") as file:
        file["h"] = np.histogram([1, 2])
    with pytest.raises(InputError, match=r"holds no tree. Leave it out"):
        count(tmp_path, execution={"skip_bad_files": True})


@pytest.mark.usefixtures("no_figures")
def test_a_resumed_run_sees_an_edit_that_concerns_one_small_file(tmp_path):
    files = [write(tmp_path / f"{seed}.root", toy_table(3000 - 1000 * seed, seed)) for seed in range(2)]
    (bad_runs := tmp_path / "bad.json").write_text("[]")
    config = config_for(files, processor=lambda e: e[~np.isin(np.asarray(e.run), json.loads(bad_runs.read_text()))])
    run(config, tmp_path / "out", step="extract")
    bad_runs.write_text("[2]")
    assert run(config, tmp_path / "out").total == run(config_for(files[0]), tmp_path / "alone").total


def test_files_that_each_count_their_events_from_zero_are_not_duplicates(tmp_path):
    tables = [toy_table(1000, seed, numbered=False) | {"evt": np.arange(1000)} for seed in range(2)]
    files = [write(tmp_path / f"{i}.root", table) for i, table in enumerate(tables)]
    assert count(files) == sum(in_control_regions(table).sum() for table in tables)


def test_files_with_the_same_ends_are_not_taken_for_copies(tmp_path):
    table = toy_table(30_000, numbered=False)
    other = table | {"y": np.where(np.arange(30_000) == 15_000, 0, table["y"])}
    files = [
        write(tmp_path / f"{i}.parquet", each, compression=None, use_dictionary=False)
        for i, each in enumerate([table, other])
    ]
    assert files[0].read_bytes()[:65536] == files[1].read_bytes()[:65536]
    assert count(files) == 2 * in_control_regions(table).sum()


@pytest.mark.parametrize("on_cluster", [False, True])
@pytest.mark.parametrize("top", ["import my_cuts", "pass"])
def test_a_second_call_sees_an_edit_in_another_folder(tmp_path, client, monkeypatch, top, on_cluster):
    (tmp_path / "common").mkdir()
    monkeypatch.setattr(sys, "path", list(sys.path))
    add_path = f"sys.path.insert(0, {str(tmp_path / 'common')!r})"
    late = "" if "import" in top else f"    {add_path}; import my_cuts\n"
    (tmp_path / "p.py").write_text(f"import sys; {add_path}; {top}\ndef f(e):\n{late}    return e[e.y > my_cuts.Y]\n")
    config = config_for(write(tmp_path / "a.root", TABLE), processor=f"{tmp_path}/p.py:f")
    for cut in (0, 1):
        (module := tmp_path / "common/my_cuts.py").write_text(f"Y = {cut}\n")
        os.utime(module, (1e9, 1e9))  # Neither its size nor its time shows the edit.
        found = extract(config, client=client if on_cluster else None)
        assert len(found.data["y"]) == (KEPT & (TABLE["y"] > cut)).sum()


@pytest.mark.usefixtures("no_figures")
def test_a_file_that_changes_in_its_middle_alone_is_read_again(tmp_path):
    table, options = toy_table(30_000), {"compression": None, "use_dictionary": False}
    config = config_for(path := write(tmp_path / "a.parquet", table, **options), execution={"chunksize": 10_000})
    run(config, tmp_path / "out", step="extract")
    times = path.stat()
    write(path, table | {"nb": np.where(np.arange(30_000) // 1000 == 15, 2, table["nb"])}, **options)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert run(config, tmp_path / "out").total == run(config, tmp_path / "new").total


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {
                "samples": {
                    key: {"files": "mc.root", "role": "simulation", "shift": key if key != "mc" else None}
                    for key in ("mc", "jesUp", "jesDown")
                }
            },
            "ignore the `shift`",
        ),
        ({"friends": "beside"}, "`friends` are written only"),
        ({"method": {"name": "mixing", "signal_region": {"x": [0, 1]}}}, "would ignore `regions`"),
        ({"features": {"x": {"bounds": [50, None]}}}, "outside its bounds"),
        ({"systematics": {"lumi": {"rate": "2%"}}}, "no simulated sample matches"),
    ],
)
def test_no_setting_is_silently_ignored(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        run(config_for(write(tmp_path / "a.root", TABLE), **change), tmp_path / "out")


def test_columns_by_the_names_that_people_give_them(tmp_path):
    def renamed(form, files, **sample):
        regions = {form.format("nj"): [7, 8, 9], form.format("nb"): [2, 3]}
        data = extract(config_for({"files": files, **sample}, regions=regions, features=[form.format("x")])).data
        np.testing.assert_array_equal(data[form.format("x")], BARE["x"][KEPT])

    pq.write_table(pa.table({str((name, "0")): values for name, values in BARE.items()}), tmp_path / "levels.parquet")
    renamed("{}.0", tmp_path / "levels.parquet")
    ak.to_parquet(ak.Array({"evt": ak.zip(BARE)}), tmp_path / "record.parquet")
    renamed("evt.{}", tmp_path / "record.parquet")
    with uproot.recreate(tmp_path / "record.root") as file:
        file.mkrntuple("Events", ak.Array({"outer": ak.zip({"evt": ak.zip(BARE)}, depth_limit=1)}))
    renamed("outer.evt.{}", tmp_path / "record.root")
    lite = write(tmp_path / "lite.root", {f"EventInfoAuxDyn.{name}": values for name, values in BARE.items()})
    renamed("EventInfo.{}", lite)
    renamed("EventInfo.{}", lite, schema="PHYSLITE")
    with pytest.raises(InputError, match="Did you mean 'nj'"):
        extract(config_for(tmp_path / "record.root", regions={"outer.evt.njj": [7, 8, 9]}, features=["outer.evt.x"]))


def test_two_trees_of_a_file_of_any_name(tmp_path):
    with uproot.update(path := write(tmp_path / "both.dat", BARE, "first")) as file:
        file.mktree("dir/second", {name: values.dtype for name, values in BARE.items()}).extend(rows(BARE, slice(600)))
    assert count([f"{path}:first", f"{path}:dir/second"]) == KEPT.sum() + KEPT[:600].sum()
    with pytest.raises(InputError, match="listed twice"):
        count([f"{path}:first", f"{path}:/first"])


def test_a_schema_of_ones_own_reaches_the_workers(tmp_path, client):
    (tmp_path / "mine.py").write_text(
        "from coffea.nanoevents import BaseSchema\nclass Mine(BaseSchema):\n"
        "    def __init__(self, form):\n        super().__init__(form)\n"
        "        self._form['fields'] = [name.replace('y', 'z') for name in self._form['fields']]\n"
    )
    sample = {"files": str(write(tmp_path / "a.root", TABLE)), "schema": "mine.py:Mine"}
    (tmp_path / "config.yaml").write_text(json.dumps(config_for(sample, features=["z"])))
    assert sorted(extract(tmp_path / "config.yaml", client=client).data["z"]) == sorted(TABLE["y"][KEPT])


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_warning_shows_once_a_run(tmp_path, client, on_cluster):
    def processor(events):
        warnings.warn("old corrections", stacklevel=1)
        return events

    config = config_for(write(tmp_path / "a.root", TABLE), processor=processor, execution={"chunksize": 100})
    with pytest.warns(UserWarning, match="old corrections") as caught:
        extract(config, client=client if on_cluster else None)
    assert sum("old corrections" in str(each.message) for each in caught) == 1


def test_missing_certificates_and_modules_are_named(tmp_path, client):
    def processor(events):
        import absent_corrections  # noqa: F401

    config = config_for(write(tmp_path / "a.root", TABLE))
    with pytest.raises(InputError, match="needs TLS certificates"):
        extract(config | {"execution": {"scheduler": client.scheduler.address.replace("tcp", "tls")}})
    with pytest.raises(InputError, match=r"absent_corrections.*Install it on the client and the workers"):
        extract(config | {"processor": processor}, client=client)
