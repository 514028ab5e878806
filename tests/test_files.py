"""The files that people have."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest
import uproot
from aiohttp import web
from flat_files import assert_same, config_for, in_control_regions, rows, toy_table, write

from coffea_abcdnn import Config, InputError, extract, run
from coffea_abcdnn.extraction.grid import extract_grid
from coffea_abcdnn.extraction.job import Job
from coffea_abcdnn.extraction.pool import Pool
from coffea_abcdnn.extraction.selection import ChunkSelector
from coffea_abcdnn.extraction.tables import collect, in_order
from coffea_abcdnn.report import page

TABLE = toy_table(1000)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    data = extract(config_for(write(tmp_path_factory.mktemp("plain") / "a.root", TABLE))).data
    assert len(data["x"]) == in_control_regions(TABLE).sum()
    return data


def selected(files, processor, names, **sample):
    """Every event of the files through a processor, with no regions."""
    config = config_for({"files": files, **sample}, processor=processor, execution={"chunksize": 150})
    config |= {} if processor else {"features": names, "regions": {"Jet_size": [0, 1]}}
    job = Job(Config.load(config), Pool())
    return in_order(each.table for each in collect(job, job.datasets, ChunkSelector(job.processor, tuple(names))))


def test_any_tree_name_in_any_folder(tmp_path, expected):
    path = write(tmp_path / "my files [2018]" / "ü b:c.root", TABLE, tree="skims/nominal")
    assert_same(extract(config_for(path)).data, expected)
    (path.parent / "config.yaml").write_text(json.dumps(config_for(".\\*.root")))
    assert_same(extract(path.parent / "config.yaml").data, expected)


def test_one_of_several_trees(tmp_path, expected):
    with uproot.update(path := write(tmp_path / "a.root", TABLE, tree="nominal")) as file:
        file.mktree("other", {"z": "f4"})
    with pytest.raises(InputError, match=r"set the sample's `tree`.*nominal, other"):
        extract(config_for(path))
    assert_same(extract(config_for({"files": path, "tree": "nominal"})).data, expected)
    assert_same(extract(config_for(f"{path}:nominal")).data, expected)


def test_rntuple_beside_files_with_no_events(tmp_path, expected):
    with uproot.recreate(tmp_path / "a.root") as file:
        file.mkrntuple("Events", TABLE)
    with uproot.recreate(tmp_path / "b.root") as file:
        file.mktree("Events", {"z": "f4"})
    write(tmp_path / "c.parquet", rows(TABLE, slice(0)))
    assert_same(extract(config_for(tmp_path, execution={"chunksize": 300})).data, expected)


@pytest.mark.parametrize(("group", "chunksize"), [(64, 200), (300, 200), (1000, 1)])
def test_parquet_with_row_groups_and_text(tmp_path, expected, group, chunksize):
    path = write(tmp_path / "a.parquet", {"process": ["tt"] * 1000, **TABLE}, row_group_size=group)
    assert_same(extract(config_for(path, execution={"chunksize": chunksize})).data, expected)


@pytest.mark.parametrize("statistics", [True, False])
def test_a_null_in_a_parquet_integer_is_not_read_as_a_number(tmp_path, expected, statistics):
    missing = np.arange(1000) == np.flatnonzero(in_control_regions(TABLE))[5]
    path = write(
        tmp_path / "a.parquet", TABLE | {"nj": pa.array(TABLE["nj"], mask=missing)}, write_statistics=statistics
    )
    with pytest.raises(InputError, match="'nj' is NaN, None"):
        extract(config_for(path))
    assert len(extract(config_for(path, drop_invalid=True)).data["x"]) == len(expected["x"]) - 1


def test_parquet_of_records_as_awkward_saves_them(tmp_path):
    counts = np.random.default_rng(0).integers(0, 4, 500)
    pt = ak.unflatten(np.arange(counts.sum(), dtype="f4"), counts)
    jets = ak.zip({"pt": pt, "eta": 0 * pt, "phi": 0 * pt, "mass": 0 * pt})
    events = ak.Array({"label": ["a"] * 500, "Jet": jets, "MET": ak.zip({"pt": 1.0 * counts, "phi": 0.0 * counts})})
    ak.to_parquet(events, tmp_path / "a.parquet", row_group_size=120)
    found = selected(tmp_path / "a.parquet", lambda e: {"x": ak.sum(e.Jet.px, axis=1), "y": e.MET.pt}, ["x", "y"])
    assert (found["x"].tolist(), found["y"].tolist()) == (ak.sum(pt, axis=1).tolist(), counts.tolist())


@pytest.mark.parametrize(
    ("name", "tree", "branch"),
    [
        ("public/nanoAOD_2015_CMS_Open_Data_ttbar.root", "Events", "Jet_pt"),
        ("public/nano_tt_v15.root", "Events", "Jet_pt"),
        ("public/nano_dy_rntuple.root", "Events", "Jet_pt"),
        ("public/nano_dy.parquet", None, "Jet_pt"),
        ("delphes_tt.root", "Delphes", "Jet.PT"),
    ],
)
def test_other_peoples_files(shared, name, tree, branch):
    path = shared / "data" / name
    if tree:
        with uproot.open({path: tree}) as events:
            pt = events[branch].array()
    else:
        pt = ak.from_parquet(path, columns=[branch])[branch]
    files = [path, shared / "data/public/nano_dy_empty.root"]
    found = selected(files, lambda events: {"ht": ak.sum(events.Jet.pt, axis=1)}, ["ht"])
    np.testing.assert_array_equal(np.sort(found["ht"]), np.sort(ak.to_numpy(ak.sum(pt, axis=1))))


def test_delphes_weights(shared):
    path = shared / "data/delphes_tt.root"
    found = selected(path, lambda events: {"n": ak.num(events.Jet)}, ["n"], weight="Event.Weight")
    with uproot.open({path: "Delphes"}) as tree:
        assert found["weight"].tolist() == ak.flatten(tree["Event.Weight"].array()).tolist()


def test_members_of_split_branches_by_name(shared):
    path = shared / "data/delphes_tt.root"
    with uproot.open({path: "Delphes"}) as tree:
        assert (
            selected(path, None, ["MissingET.MET"])["MissingET.MET"].tolist()
            == tree["MissingET.MET"].array()[:, 0].tolist()
        )


def test_giving_events_numbers_reads_no_other_column(tmp_path):
    def processor(events):
        return {"x": events.x, "lazy": np.full(len(events), not events.y.layout.is_all_materialized)}

    assert selected(write(tmp_path / "a.root", toy_table(100, numbered=False)), processor, ["lazy"])["lazy"].all()


def test_a_flat_ntuple_with_its_own_weights(shared):
    path = shared / "data/public/bbbb.root"
    config = config_for(path, regions={"nJets": [4], "m4j": [0, 400, 600]}, features=["pt4j"], unblind=True)
    counts = extract_grid(Job(Config.load(config), Pool())).cutflow["regions"].values()
    with uproot.open({path: "Tree"}) as tree:
        sums = np.histogram(
            tree["m4j"].array(library="np"),
            [0, 400, 600, np.inf],
            weights=tree["weight"].array(library="np").astype(float),
        )[0]
    np.testing.assert_allclose([each["weight"] for each in counts], sums)


@pytest.mark.parametrize(
    "entry",
    [
        ["a.root"],
        {"files": {"a.root": "skim"}},
        {"files": {"a.root": {"object_path": "skim", "steps": [[0, 1000]], "num_entries": 1000}}, "form": None},
        {"files": ["a.root"], "treename": "skim", "metadata": {"isMC": False}},
        {"files": ["a.root"], "metadata": {"isMC": "False", "year": "2018", "nevents": "1000"}},
    ],
)
def test_filesets(tmp_path, expected, entry):
    write(tmp_path / "a.root", TABLE, tree="skim")
    (tmp_path / "set.json").write_text(json.dumps({"JetHT": entry}), encoding="utf-8-sig")
    assert_same(extract(config_for({"fileset": tmp_path / "set.json"})).data, expected)


def test_a_pocketcoffea_fileset_of_data_and_simulation(tmp_path, expected):
    def entry(name, seed, **metadata):
        return {"files": [str(write(tmp_path / name, toy_table(1000, seed)))], "metadata": metadata}

    fileset = {
        "JetHT": entry("a.root", 0, isMC="False"),
        "TT_had": entry("b.root", 1, isMC="True", xsec="3.0"),
        "TT_lep": entry("c.root", 2, isMC="True", xsec="1e0"),
    }
    top = {"fileset": fileset, "role": "background", "datasets": "TT_*"}
    found = extract(config_for({"fileset": fileset, "datasets": "JetHT"}, samples={"top": top}, luminosity=1000))
    assert_same(found.data, expected)
    events = found.backgrounds["top"].events
    np.testing.assert_allclose(events["weight"], np.where(events["run"] == 2, 3, 1))
    with pytest.raises(InputError, match="mixes data and simulation"):
        extract(config_for({"fileset": fileset}, luminosity=1000))
    del fileset["TT_lep"]["metadata"]["xsec"]
    with pytest.raises(InputError, match="'TT_lep' has no xsec"):
        extract(config_for({"fileset": fileset, "datasets": "JetHT"}, samples={"top": top}, luminosity=1000))


def test_mistakes_in_the_list_of_files(tmp_path):
    path = write(tmp_path / "a.root", TABLE)
    copy, text = shutil.copy(path, tmp_path / "copy.root"), tmp_path / "notes.txt"
    text.write_text("hello")
    for config, message in [
        (config_for(tmp_path / "b*.root"), r"No file matches .*b\*.root"),
        (config_for([path, tmp_path / "b.root"]), "b.root: there is no such file"),
        (config_for([path, tmp_path / "a*.root"]), "a.root is listed twice"),
        (config_for([path, copy]), "copy.root is listed twice, also as .*a.root"),
        (config_for(path, samples={"more": {"files": path, "role": "data"}}), "listed twice"),
        (config_for(path, samples={"mc": {"files": copy, "role": "simulation"}}), "would unblind"),
        (config_for({"files": path, "schema": "Delphes"}, processor=lambda events: events), "is not Delphes"),
        (config_for(text), "neither a ROOT nor a Parquet file"),
        (config_for(path, features=["xx"]), "no numeric column 'xx'. Did you mean 'x'"),
        (config_for({"files": path, "weight": "w"}), "no numeric column 'w'"),
        (config_for({"files": path, "schema": "Nano"}, processor=lambda events: events), "Did you mean 'NanoAOD'"),
    ]:
        with pytest.raises(InputError, match=message):
            extract(config)


def damage(path, how):
    """Cut the file short, or spoil a column near its end, which opening the file does not show."""
    content = bytearray(path.read_bytes())
    if how == "cut":
        del content[len(content) // 2 :]
    else:
        with uproot.open({path: "Events"}) as tree:
            start = int(tree["x"].member("fBasketSeek")[1]) + 100
        content[start : start + 200] = bytes(200)
    path.write_bytes(content)


@pytest.mark.parametrize("how", ["cut", "column"])
@pytest.mark.parametrize("role", ["data", "background"])
def test_an_unreadable_file_stops_the_run_or_is_skipped_whole(tmp_path, expected, how, role):
    table = toy_table(1000, 7)
    with uproot.recreate(bad := tmp_path / "bad.root") as file:
        tree = file.mktree("Events", {name: values.dtype for name, values in table.items()})
        tree.extend(rows(table, slice(500)))
        tree.extend(rows(table, slice(500, None)))
    damage(bad, how)
    files = {
        "data": [write(tmp_path / "a.root", TABLE)],
        "background": [write(tmp_path / "b.root", toy_table(1000, 1))],
    }
    files[role].append(bad)
    top = {"files": files["background"], "role": "background", "xsec": 2}
    config = config_for(files["data"], samples={"top": top}, luminosity=500, processor=lambda events: events)
    with pytest.raises(InputError, match=r"Cannot read .*bad.root.*skip_bad_files"):
        extract(config)
    found = extract_grid(Job(Config.load(config | {"execution": {"skip_bad_files": True, "chunksize": 500}}), Pool()))
    assert_same(found.samples.data, expected)
    assert list(found.cutflow["samples"]["data" if role == "data" else "top"]["skipped_files"]) == [str(bad)]
    np.testing.assert_allclose(found.samples.backgrounds["top"].events["weight"], 0.5 if role == "data" else 1)


def test_skipping_bad_files_does_not_hide_the_processors_errors(tmp_path):
    config = config_for(write(tmp_path / "a.root", TABLE), execution={"skip_bad_files": True})
    with pytest.raises(InputError, match=r"processor failed.*corrections.json"):
        extract(config | {"processor": lambda events: (tmp_path / "corrections.json").read_text()})


@pytest.fixture
def http_server(tmp_path):
    application, loop = web.Application(), asyncio.new_event_loop()
    application.router.add_static("/", tmp_path)
    loop.run_until_complete((runner := web.AppRunner(application)).setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


def test_http(tmp_path, http_server, expected):
    write(tmp_path / "a b.root", rows(TABLE, slice(500)))
    write(tmp_path / "c.parquet", rows(TABLE, slice(500, None)))
    urls = [f"{http_server}/a%20b.root", f"{http_server}/c.parquet?token=1"]
    assert_same(extract(config_for(urls, execution={"chunksize": 300})).data, expected)
    with pytest.raises(InputError, match=r"absent.root: there is no such file"):
        extract(config_for(f"{http_server}/absent.root"))


def test_a_token_in_a_url_reaches_no_output(tmp_path, http_server, monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda result, folder: None)
    write(tmp_path / "a.root", toy_table())
    urls = [f"{http_server}/{name}.root?authz=s3cret".replace("//", "//me:s3cret@") for name in ("a", "absent")]
    result = run(config_for(urls, execution={"skip_bad_files": True}), tmp_path / "out")
    assert result.summary()["inputs"] == {"data": [f"{http_server}/a.root"]}
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


@pytest.fixture
def xrootd_server():
    """The server's folder, and its URL."""
    if not shutil.which("xrootd"):
        pytest.skip("no XRootD server is installed")
    pytest.importorskip("fsspec_xrootd")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # The server refuses to run as root, and pytest's folders are closed to other users.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        Path(folder, "config").write_text("xrd.allow host localhost\nxrd.allow host 127.0.0.1\n")
        command = ["xrootd", "-I", "v4", "-p", str(port), "-a", folder, "-c", f"{folder}/config", folder]
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen(command, cwd=folder, user=user, stderr=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with socket.socket() as probe:
                        if probe.connect_ex(("127.0.0.1", port)) == 0:
                            break
                    time.sleep(0.05)
                assert server.poll() is None
                yield Path(folder), f"root://127.0.0.1:{port}/{folder}"
            finally:
                server.kill()


def test_xrootd_for_inputs_and_for_storage(xrootd_server, expected):
    folder, url = xrootd_server
    write(folder / "part 1.root", rows(TABLE, slice(500)))
    write(folder / "part 2.parquet", rows(TABLE, slice(500, None)))
    config = config_for(f"{url}/part*", execution={"chunksize": 300, "storage": f"{url}/storage"})
    assert_same(extract(config).data, expected)
    assert list(folder.glob("storage/*")) == []
    write(folder / "later/part 3.root", more := toy_table(1000, 5))
    shutil.copy(folder / "later/part 3.root", folder)
    assert len(extract(config).data["x"]) == len(expected["x"]) + in_control_regions(more).sum()
    assert len(extract(config_for(f"{url}/later")).data["x"]) == in_control_regions(more).sum()
