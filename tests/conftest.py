import os
from pathlib import Path

import pytest

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="session")
def shared():
    """The folder of full-size samples and scorers. A test that asks for it skips without it."""
    folder = Path(os.environ.get("ABCDNN_SHARED", ROOT.parent / "shared")).resolve()
    if not (folder / "data").is_dir():
        pytest.skip("the full-size samples are absent; ABCDNN_SHARED names their folder")
    return folder


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """A real cluster on loopback: two one-thread worker processes, restarted if they are killed."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
            local_directory=str(tmp_path_factory.mktemp("workers")),
            memory_limit="2GB",
            silence_logs=50,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a small run's time, and has its own tests."""
    from coffea_abcdnn.report import page

    monkeypatch.setattr(page, "write_report", lambda result, folder: (folder / "report.html").write_text("page"))
