"""Resuming, and the output folder."""

import json
import logging
import os
from pathlib import Path

import numpy as np
import pytest
from flat_files import config_for, contents, toy_table, write

from coffea_abcdnn import InputError, Result, run, storage
from coffea_abcdnn.report import page
from coffea_abcdnn.storage.publishing import open_output
from coffea_abcdnn.workflow.runs import combine_runs

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def redone(caplog):
    """Runs a config, and returns the steps that were not reused."""

    def steps(*arguments, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "coffea_abcdnn"):
            run(*arguments, **options)
        return [message.removesuffix(": done") for message in caplog.messages if message.endswith(": done")]

    return steps


def test_only_an_unfinished_run_reuses_chunks_and_an_estimate_follows_its_events(tmp_path, redone):
    output, processor, log = tmp_path / "out", tmp_path / "mine.py", tmp_path / "read.log"
    (cut := tmp_path / "cut.txt").write_text("-9")
    processor.write_text(
        "from pathlib import Path\n"
        "def columns(events):\n"
        f"    with open({str(log)!r}, 'a') as log:\n"
        "        print(Path(events.metadata['filename']).name, file=log)\n"
        "    return events[events.y > float(Path(__file__).with_name('cut.txt').read_text())]\n"
    )
    files = [write(tmp_path / f"{name}.root", toy_table(3000 - seed, seed)) for seed, name in enumerate("abc")]
    config = config_for(files, processor=f"{processor}:columns")
    assert redone(config, output, step="extract") == ["extract"]
    assert not contents(output)
    assert redone(config, output, step="estimate") == ["estimate"]
    assert redone(config, output) == ["report"]
    assert log.read_text().split() == ["a.root", "b.root", "c.root", "a.root", "a.root"]  # One is read as a check.
    assert not (output / ".abcdnn/checkpoints").exists()

    assert redone(config, output) == ["extract", "report"]
    assert redone(config | {"fit": {"observable": "y"}}, output) == ["extract", "report"]
    config |= {"features": {"x": {"bins": 5}, "y": {}}}
    assert "estimate" in redone(config, output)
    cut.write_text("-8")  # The same events pass, so the estimate holds.
    assert redone(config, output) == ["extract", "report"]
    assert redone(config, output, fresh=True) == ["extract", "estimate", "report"]
    assert len(list(output.glob(".abcdnn/steps/*"))) == 1

    redone(config, output, step="extract")
    cut.write_text("0")
    assert run(config, output).total == run(config, tmp_path / "new").total


def test_default_bins_follow_the_tail_toward_a_signal(tmp_path):
    signal = write(tmp_path / "signal.root", toy_table(seed=1) | {"x": np.linspace(900, 1100, 3000)})
    data = write(tmp_path / "data.parquet", toy_table(200_000))
    last_bins = [
        run(config_for(data, features=["x"], samples=samples), tmp_path / "out").binnings["x"].edges[-2]
        for samples in ({}, {"heavy": {"files": signal, "role": "signal", "scale": 0.01}})
    ]
    assert last_bins[1] > last_bins[0]


def test_a_kept_step_holds_no_second_copy_of_the_results_events(tmp_path, redone):
    config, output = config_for(write(tmp_path / "data.root", toy_table(100_000))), tmp_path / "out"
    expected = run(config, output).events()
    [step] = output.glob(".abcdnn/steps/*")
    assert step.stat().st_size < 0.2 * (output / "result.safetensors").stat().st_size
    assert "estimate" not in redone(config | {"name": "again"}, output)
    np.testing.assert_equal(Result.load(output).events(), expected)
    (output / "result.safetensors").unlink()
    assert "estimate" in redone(config, output)


def test_damaged_steps_are_redone(tmp_path):
    config = config_for(write(tmp_path / "data.root", toy_table()))
    expected = run(config, tmp_path / "out").total
    for path in tmp_path.glob("out/.abcdnn/steps/*"):
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert run(config | {"name": "again"}, tmp_path / "out").total == expected


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_run_leaves_the_last_results(tmp_path, monkeypatch, failure):
    config = config_for(write(tmp_path / "data.root", toy_table()))
    run(config, output := tmp_path / "out")
    before = contents(output)

    def fail(result, folder):
        raise failure

    monkeypatch.setattr(page, "write_report", fail)
    with pytest.raises(failure):
        run(config | {"features": ["y"]}, output)
    assert contents(output) == before


@pytest.mark.parametrize("moves", range(5))
def test_publishing_that_is_cut_off_is_never_taken_for_whole_and_is_finished_later(tmp_path, monkeypatch, moves):
    def publish(names, text):
        with open_output(tmp_path, "run") as output, output.publishing() as staging:
            for name in names:
                storage.write_bytes(staging / name, text.encode())
            if text == "new":
                monkeypatch.setattr(Path, "replace", dying)

    def dying(source, target, left=[moves]):  # noqa: B006
        left[0] -= 1
        if left[0] < 0:
            raise SystemExit
        os.replace(source, target)  # noqa: PTH105

    publish(["summary.json", "a", "gone/b"], "old")
    with pytest.raises(SystemExit):
        publish(["summary.json", "a", "c/d"], "new")
    monkeypatch.undo()
    left = contents(tmp_path)
    assert "summary.json" not in left or (len(left) == 3 and len(set(left.values())) == 1)
    with open_output(tmp_path, "run"):
        names, text = (["summary.json", "a", "c/d"], b"new") if moves else (["summary.json", "a", "gone/b"], b"old")
        assert contents(tmp_path) == dict.fromkeys(names, text)


def test_other_peoples_files_are_never_overwritten(tmp_path):
    config = config_for(write(tmp_path / "data.root", toy_table()))
    with pytest.raises(InputError, match="holds other files"):
        run(config, tmp_path)
    with pytest.raises(InputError, match="is a file"):
        run(config, tmp_path / "data.root")
    assert list(tmp_path.iterdir()) == [tmp_path / "data.root"]

    run(config, output := tmp_path / "out")
    for name in ("notes.txt", "events/mine.txt", "events/high.parquet"):
        (output / name).write_text("mine")
    with pytest.raises(InputError, match=r"high.parquet is not from an earlier run"):
        run(config | {"signal_regions": {"high": {"nj": 9, "nb": 3}}}, output)
    run(config | {"signal_regions": {"../top": {"nj": 9, "nb": 3}}}, output)
    assert sum(text == b"mine" for text in contents(output).values()) == 3
    assert len(list(output.glob("events/*"))) == 3
    assert not (output / "events/signal.parquet").exists()


def test_an_edited_or_foreign_file_survives_every_way_of_writing(tmp_path):
    config = config_for(write(tmp_path / "data.root", toy_table()))
    result = run(config, output := tmp_path / "out")
    card, original = output / "fit/datacard.txt", (output / "fit/datacard.txt").read_text()
    (output / "fit/higgsCombine.root").write_text("mine")
    writers = [lambda: run(config, output), lambda: result.write(output), lambda: result.write_fit(output / "fit")]
    for number, writer in enumerate(writers):
        card.write_text(f"edit {number}")
        writer()
        assert card.read_text() == original
    assert {b"mine", b"edit 0", b"edit 1", b"edit 2"} <= set(contents(output).values())
    (tmp_path / "cards").mkdir()
    (tmp_path / "cards/datacard.txt").write_text("a stranger's")
    with pytest.raises(InputError, match="is in the way"):
        result.write_fit(tmp_path / "cards")
    assert contents(tmp_path / "cards") == {"datacard.txt": b"a stranger's"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with open_output(tmp_path / "out", "run"), pytest.raises(InputError, match="Another run"):
        run(config_for(write(tmp_path / "data.root", toy_table())), tmp_path / "out")


def test_a_bad_layout_or_step_is_refused_before_any_file_is_read(tmp_path):
    config = config_for(tmp_path / "absent.root")
    with pytest.raises(InputError, match="Did you mean 'estimate'"):
        run(config, tmp_path / "out", step="estimat")
    with pytest.raises(InputError, match="signal region"):
        run(config | {"signal_regions": {"all": {"nb": 3}}}, tmp_path / "out")


def test_runs_combine_into_one_fit(tmp_path):
    folders = [tmp_path / year for year in ("2017", "2018")]
    for seed, folder in enumerate(folders):
        run(config_for(write(tmp_path / f"{seed}.root", toy_table(seed=seed)), name=f"y{folder.name}"), folder)
    with pytest.raises(InputError, match="never overwritten"):
        combine_runs(folders, folders[0])
    combine_runs(folders, tmp_path / "both")
    observations = json.loads((tmp_path / "both/workspace.json").read_text())["observations"]
    expected = {f"y{folder.name}": Result.load(folder).total.value for folder in folders}
    assert {each["name"]: sum(each["data"]) for each in observations} == pytest.approx(expected, rel=1e-3)
