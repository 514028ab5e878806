"""A small facility on loopback, for the scale benchmarks: one-thread workers of 2 GB, each in its own folder."""

import json
import os
import resource
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from distributed import Client


@dataclass(frozen=True)
class Facility:
    client: Client
    folder: Path

    def command(self, verb, config, *arguments):
        """Run `abcdnn VERB` as a client in a process of its own. Returns wall seconds and its peak memory in GB."""
        execution = {"scheduler": self.client.scheduler.address, "storage": str(self.folder / "storage")}
        (path := self.folder / "config.yaml").write_text(json.dumps(config | {"execution": execution}))
        workers, start = self.client.run(os.getpid), time.perf_counter()
        command = [sys.executable, "-m", "coffea_abcdnn", verb, str(path), *map(str, arguments)]
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        seconds = time.perf_counter() - start
        assert status == 0, "the run failed"
        assert self.client.run(os.getpid) == workers, "a worker was restarted"
        return seconds, usage.ru_maxrss * 1024 / 1e9

    def worker_peak(self):
        """The largest peak memory of any worker so far, in GB."""
        peaks = self.client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        return max(peaks.values()) * 1024 / 1e9


@contextmanager
def facility(folder, workers):
    with ExitStack() as stack:

        def start(name, role, *options):
            (folder / name).mkdir(parents=True, exist_ok=True)
            common = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", str(address)]
            command = [sys.executable, "-m", "dask", role, *common, *options]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder / name, stderr=subprocess.DEVNULL))
            stack.callback(process.terminate)

        (address := folder / "scheduler.json").unlink(missing_ok=True)
        start("scheduler", "scheduler", "--port", "0")
        for number in range(workers):
            start(f"worker{number}", "worker", "--nthreads", "1", "--memory-limit", "2GB", "--local-directory", ".")
        client = stack.enter_context(Client(scheduler_file=str(address), set_as_default=False))
        client.wait_for_workers(workers)
        yield Facility(client, folder)
