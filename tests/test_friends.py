"""A trained model's columns, row for row beside the simulation."""

import logging
import os
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import uproot
from flat_files import config_for, read_parquet, toy_table, write

from coffea_abcdnn import InputError, Model, apply_model, run
from coffea_abcdnn.extraction.pool import Pool
from coffea_abcdnn.report import page

TABLE = toy_table(3000, seed=1)


def die_once(marker):
    with suppress(FileNotFoundError):
        marker.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def processor(events):
    die_once(Path(events.metadata["filename"]).with_name("kill"))
    shift = {"jesUp": 1.02, "jesDown": 0.98, None: 1}[events.metadata["shift"]]
    return {"selected": events.y > -1, "x": shift * events.x, "nj": events.nj, "nb": events.nb}


def read(path):
    if str(path).endswith(".parquet"):
        return read_parquet(path)
    with uproot.open({path: "skim"}) as tree:
        return tree.arrays(library="np")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The data's x is 1.2 times the simulation's. Gives the config, the output folder and the friends."""
    folder, data = tmp_path_factory.mktemp("friends"), toy_table(6000)
    files = [write(folder / "a/mc.root", TABLE, "skim"), write(folder / "b/mc.root", toy_table(900, 2), "skim")]
    files.append(write(folder / "mc.parquet", toy_table(900, 3)))
    config = config_for(
        write(folder / "data.root", data | {"x": 1.2 * data["x"]}),
        samples={"mc": {"files": files, "role": "simulation"}}
        | {side.lower(): {"files": files, "shift": f"jes{side}"} for side in ("Up", "Down")},
        features=["x"],
        processor=processor,
        method={"name": "abcdnn", "source": "simulation", "transform": "morph", "members": 1},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page, "write_report", lambda result, folder: None)
        return config, folder / "out", run(config, folder / "out").summary()["friends"]


def test_each_file_has_a_friend_with_its_rows(trained):
    _, output, friends = trained
    assert len({friend for sample in friends.values() for friend in sample.values()}) == 9
    for source, friend in friends["mc"].items():
        events, columns = read(source), read(output / friend)
        applied = (events["y"] > -1) & (events["nj"] >= 7)
        np.testing.assert_array_equal(columns["event"], events["event"])
        np.testing.assert_array_equal(columns["abcdnn_applied"], applied)
        np.testing.assert_array_equal(np.isnan(columns["abcdnn_x"]), ~applied)
        assert np.median((columns["abcdnn_x"] / events["x"])[applied]) == pytest.approx(1.2, abs=0.05)
        shifted = read(output / friends["up"][source])["abcdnn_x"] / columns["abcdnn_x"]
        assert np.nanmedian(shifted) == pytest.approx(1.02, abs=0.005)


def test_new_bins_need_no_training(trained, monkeypatch, caplog):
    config, output, _ = trained
    monkeypatch.setattr(page, "write_report", lambda result, folder: None)
    with caplog.at_level(logging.INFO, "coffea_abcdnn"):
        result = run(config | {"features": {"x": {"bins": [0, 80, 300]}}}, output)
    assert caplog.messages == ["extract: done", "estimate: reused", "friends: done", "report: done"]
    assert result.binnings["x"].size == 2


@pytest.mark.parametrize("place", ["output", "storage", "beside"])
def test_a_saved_model_gives_the_same_friends_on_a_cluster_that_loses_a_worker(trained, tmp_path, client, place):
    config, output, friends = trained
    config = config | {"execution": {"chunksize": 700, "storage": tmp_path / "storage" if place == "storage" else None}}
    config["friends"] = "beside" if place == "beside" else "output"
    if place == "output":
        (output.parent / "b/kill").touch()
    listed = apply_model(config, Model.load(output / "model.safetensors"), tmp_path / "out", client=client)
    assert not (output.parent / "b/kill").exists()
    for source, friend in listed["mc"].items():
        home = {"output": tmp_path / "out", "storage": tmp_path / "storage", "beside": Path(source).parent}[place]
        assert (tmp_path / "out" / friend).is_relative_to(home / "friends")
        found = read(tmp_path / "out" / friend)
        for name, values in read(output / friends["mc"][source]).items():
            # The last bit of a float32 depends on the size of the batch.
            np.testing.assert_allclose(found[name], values, rtol=1e-6 if values.dtype.kind == "f" else 0)


def test_members_train_on_a_cluster_that_loses_a_worker_as_they_do_here(trained, tmp_path, client, monkeypatch):
    config = trained[0] | {"method": trained[0]["method"] | {"members": 2, "device": "cpu"}, "friends": "none"}
    (marker := tmp_path / "kill").touch()
    monkeypatch.setattr(page, "write_report", lambda result, folder: None)
    expected, plain_map = run(config, tmp_path / "here").hist("x"), Pool.map

    def fragile_map(pool, function, items, label=None):
        def fragile(item):
            die_once(marker)
            return function(item)

        return plain_map(pool, function if label else fragile, items, label)

    monkeypatch.setattr(Pool, "map", fragile_map)
    client.wait_for_workers(2)
    found = run(config, tmp_path / "there", client=client).hist("x")
    assert not marker.exists()
    np.testing.assert_allclose(found["nominal", :].values(), expected["nominal", :].values(), rtol=1e-3)


def test_applying_needs_simulation_and_spares_the_runs_folder(trained, tmp_path):
    config, output, _ = trained
    model = Model.load(output / "model.safetensors")
    with pytest.raises(InputError, match="never overwritten"):
        apply_model(config, model, output)
    with pytest.raises(InputError, match="nothing to apply"):
        apply_model(config | {"samples": {"data": config["samples"]["data"]}, "method": "abcd"}, model, tmp_path)


def test_weights_beside_the_data_give_the_prediction_of_any_column(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write_report", lambda result, folder: None)
    data = toy_table(8000)
    method = {"name": "abcdnn", "transform": "reweight"}
    config = config_for(write(tmp_path / "data.root", data, "skim"), features=["x"], method=method, friends="beside")
    result = run(config, tmp_path / "out")
    [friend] = result.summary()["friends"]["data"].values()
    columns, template = read(friend.removeprefix("file://")), result.templates["signal"]["x"]
    assert not columns["abcdnn_weight"][(data["nj"] >= 9) & (data["nb"] >= 3)].any()

    def histogram(name):
        return np.bincount(np.searchsorted(template.edges[1:-1], data["x"], "right"), columns[name])

    assert histogram("abcdnn_weight") == pytest.approx(template.values, rel=1e-3)
    replicas = np.array([histogram(f"abcdnn_weight_stat_{k}") - template.values for k in range(32)])
    bare = result.estimate.predictions["signal"].shape.template(result.binnings["x"]).scaled(template.total)
    assert np.mean(replicas**2, axis=0) == pytest.approx(np.diag(bare.stat_covariance), rel=0.02)
