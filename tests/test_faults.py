"""Workers and clients that die, on real processes."""

import json
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from flat_files import assert_same, config_for, toy_table, write

from coffea_abcdnn import InputError, extract, run, storage
from coffea_abcdnn.config.execution import Execution
from coffea_abcdnn.extraction.pool import open_pool

PROCESSOR = """
import os, signal
from pathlib import Path

HERE = Path(__file__).parent

def columns(events):
    with open(HERE / "read.log", "a") as log:
        print(events.metadata["entrystart"], file=log)
    if events.metadata["entrystart"] == 2000 and (HERE / "signal").exists():
        number = int((HERE / "signal").read_text())
        (HERE / "signal").unlink()
        os.kill(os.getpid(), number)
    return events
"""


@pytest.fixture
def config(tmp_path):
    """Its processor sends itself the signal in the file `signal`, once, in the third chunk."""
    (tmp_path / "fragile.py").write_text(PROCESSOR)
    files = str(write(tmp_path / "data.root", toy_table(5000)))
    return config_for(files, processor=f"{tmp_path}/fragile.py:columns", execution={"chunksize": 1000})


@pytest.mark.parametrize("executor", ["futures", "dask"])
def test_map_keeps_order_draws_lazily_and_survives_a_killed_worker(tmp_path, client, executor):
    (marker := tmp_path / "alive").touch()
    drawn = []

    def items():
        for item in range(60):
            drawn.append(item)
            yield item

    def fragile(ballast, item):
        if item == 30 and marker.exists():
            marker.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return item**2 + len(ballast)

    with open_pool(Execution(workers=2), client if executor == "dask" else None) as pool:
        results = pool.map(partial(fragile, bytes(10**6)), items())
        first = next(results)
        assert len(drawn) < 20
        assert [first, *results] == [item**2 + 10**6 for item in range(60)]
        with pytest.raises(ZeroDivisionError):
            list(pool.map(lambda item: 1 / item, [1, 0]))
    assert not marker.exists()


def test_a_task_that_always_kills_its_worker_ends_in_a_message():
    with open_pool(Execution(workers=1)) as pool, pytest.raises(InputError, match="Workers died"):
        list(pool.map(os._exit, [1]))


def test_a_worker_killed_in_extraction_changes_nothing(tmp_path, config, client):
    expected = extract(config).data
    (tmp_path / "signal").write_text(str(int(signal.SIGKILL)))
    config["execution"] |= {"storage": str(tmp_path / "storage"), "scheduler": client.scheduler.address}
    assert_same(extract(config).data, expected)
    assert not (tmp_path / "signal").exists()
    assert list(tmp_path.glob("storage/*")) == []


def test_storage_that_workers_do_not_share_is_named(tmp_path, config, client):
    config["execution"] |= {"storage": f"memory://{tmp_path}"}
    with pytest.raises(InputError, match="all must share that storage"):
        extract(config, client=client)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_run_resumes_from_its_finished_chunks(tmp_path, config, number):
    (path := tmp_path / "config.yaml").write_text(json.dumps(config))
    (tmp_path / "signal").write_text(str(int(number)))
    command = [sys.executable, "-m", "coffea_abcdnn", "run", path, "-o", tmp_path / "out"]
    # A shell that starts the tests in the background makes its children ignore SIGINT.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    stopped = subprocess.run(command, capture_output=True, text=True, preexec_fn=restore)
    assert stopped.returncode != 0
    assert "Traceback" not in stopped.stderr
    assert [each.name for each in (tmp_path / "out").iterdir()] == [".abcdnn"]
    run(path, tmp_path / "out", step="estimate")
    assert (tmp_path / "read.log").read_text().split() == ["0", "1000", "2000", "0", "2000", "3000", "4000"]
    run(path, tmp_path / "calm", step="estimate")
    assert saved_steps(tmp_path / "out") == saved_steps(tmp_path / "calm")


def test_a_client_killed_on_a_cluster_resumes_to_the_same_result(tmp_path, config, client):
    # The worker kills the client, whose process id is in the file `client`.
    (tmp_path / "fragile.py").write_text(PROCESSOR.replace("os.getpid()", "int((HERE / 'client').read_text())"))
    run(config, tmp_path / "calm", step="estimate")
    config["execution"] |= {"scheduler": client.scheduler.address}
    (path := tmp_path / "config.yaml").write_text(json.dumps(config))
    (tmp_path / "signal").write_text(str(int(signal.SIGKILL)))
    with subprocess.Popen([sys.executable, "-m", "coffea_abcdnn", "run", path, "-o", tmp_path / "out"]) as process:
        (tmp_path / "client").write_text(str(process.pid))
    assert process.returncode == -signal.SIGKILL
    run(path, tmp_path / "out", step="estimate")
    assert saved_steps(tmp_path / "out") == saved_steps(tmp_path / "calm")


def saved_steps(folder: Path):
    steps = {path.name: storage.dumps(storage.load(path, "step"), "step") for path in folder.glob(".abcdnn/*/[!.]*")}
    assert len(steps) == 6
    return steps
