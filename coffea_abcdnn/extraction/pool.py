"""An ordered `map` over this process, local processes or a dask cluster.

coffea's own executors merge every result into one, in any order. Here each comes back by itself and
in order, so that it can be saved at once and no worker holds more than its own.
"""

import itertools
import logging
import pickle
import re
import tempfile
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from coffea_abcdnn.config.execution import Execution
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.progress import progress

__all__ = ["Pool", "WorkersDied", "open_pool"]

T = TypeVar("T")
R = TypeVar("R")

_ATTEMPTS = 4
_BACKLOG = 500
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
_DIED = "Workers died repeatedly on one task, most often for lack of memory. Try a smaller execution.chunksize."

_Warning = tuple[str, type[Warning], str, int]


class WorkersDied(InputError):
    """A fault of the machines, which leaves the finished tasks good."""


class Pool:
    """Runs tasks in this process. Subclasses run them elsewhere."""

    shares_disk = True
    remote = False

    def __init__(self) -> None:
        self._warned: set[object] = set()

    @property
    def workers(self) -> int:
        return 1

    def map(self, function: Callable[[T], R], items: Iterable[T], label: str | None = None) -> Iterator[R]:
        """`function` of each item, in order. A task may run twice, so what it writes must be idempotent.

        Only a few of a generator's tasks for each worker are under way at a time, so `items` may be a long generator.
        `function` reaches each worker process once. With a `label`, a progress bar shows. A warning shows once.
        """
        total = len(items) if isinstance(items, Sized) else 0
        with progress(label) as advance:
            for done, (result, raised) in enumerate(self._results(partial(_noting_warnings, function), items), 1):
                for message, category, file, line in sorted(raised, key=str):
                    # Its numbers, such as an entry's, do not make it another warning.
                    if (kind := (re.sub(r"\d+", "", message), file, line)) not in self._warned:
                        self._warned.add(kind)
                        warnings.warn_explicit(message, category, file, line)
                advance(done / total if total else 0)
                yield result

    def _results(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return map(function, items)


def _noting_warnings(function: Callable[[T], R], item: T) -> tuple[R, set[_Warning]]:
    with warnings.catch_warnings(record=True) as caught:
        result = function(item)
    # A class of the user's may not exist on the client.
    kinds = (next(kind for kind in each.category.__mro__ if kind.__module__ == "builtins") for each in caught)
    return result, {(str(w.message), kind, w.filename, w.lineno) for w, kind in zip(caught, kinds, strict=True)}


class _Shipped:
    """A pickled function, unpickled once in each process. Its arrays travel beside it, and are not copied."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._pickled = cloudpickle.dumps(function, protocol=5, buffer_callback=buffers.append)
        self._arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled, "_arrays": self._arrays}

    @cached_property
    def _function(self) -> Any:
        # Compiled code is slow on arrays that the transport has misaligned.
        self._arrays = [each.copy() if each.ctypes.data % 8 else each for each in self._arrays]
        return pickle.loads(self._pickled, buffers=self._arrays)

    def held(self) -> "_Shipped":
        return self

    def call(self, item: bytes) -> Any:
        return self._function(pickle.loads(item))


class _Processes(Pool):
    def __init__(self, workers: int) -> None:
        super().__init__()
        self._workers = workers
        self._executor = self._start()

    @property
    def workers(self) -> int:
        return self._workers

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)

    def _start(self) -> Any:
        import loky

        return loky.ProcessPoolExecutor(self._workers, env=_ONE_THREAD)

    def _results(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        from loky import BrokenProcessPool

        with tempfile.TemporaryDirectory() as folder:
            with (shipped := Path(folder, uuid.uuid4().hex)).open("wb") as file:
                pickle.dump(_Shipped(function), file, protocol=5)
            call = partial(_call_saved, shipped)
            waiting, futures, deaths = deque[bytes](), deque[Any](), 0
            fresh = map(cloudpickle.dumps, items)
            while True:
                waiting.extend(itertools.islice(fresh, 4 * self._workers - len(waiting)))
                if not waiting:
                    return
                try:
                    futures.extend([self._executor.submit(call, item) for item in list(waiting)[len(futures) :]])
                    result = futures.popleft().result()
                except BrokenProcessPool as error:
                    if (deaths := deaths + 1) == _ATTEMPTS:
                        raise WorkersDied(_DIED) from error
                    self.close()
                    self._executor = self._start()
                    futures.clear()
                    continue
                waiting.popleft()
                deaths = 0
                yield result


class _Cluster(Pool):
    remote = True

    def __init__(self, client: Any, *, shares_disk: bool) -> None:
        super().__init__()
        self._client, self.shares_disk = client, shares_disk

    @property
    def workers(self) -> int:
        return max(1, int(sum(self._client.nthreads().values())))

    def _results(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        from distributed import KilledWorker

        # A task, not scattered data: the scheduler can make it again when the worker that held it dies.
        shipped = self._submit(_Shipped.held, _Shipped(function))
        futures, fresh = deque[Any](), map(cloudpickle.dumps, items)
        # An adaptive cluster grows by a worker for each five seconds of queued work. A generator's items may be large.
        backlog = _BACKLOG if isinstance(items, Sized) else 0
        try:
            while True:
                room = max(0, max(4 * self.workers + 4, backlog) - len(futures))
                futures.extend(self._submit(_Shipped.call, shipped, item) for item in itertools.islice(fresh, room))
                if not futures:
                    return
                yield futures.popleft().result()
        except KilledWorker as error:
            raise WorkersDied(_DIED) from error
        except ModuleNotFoundError as error:
            raise InputError(f"The workers need the same packages as the client: {error}.") from error
        finally:
            for future in (*futures, shipped):
                future.release()

    def _submit(self, function: Callable[..., Any], *arguments: object) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, *arguments, pure=False)


@contextmanager
def open_pool(execution: Execution, client: Any = None) -> Iterator[Pool]:
    """The pool that `execution` asks for. A dask `client` takes precedence, and is left open."""
    executor = execution.executor or ("dask" if execution.scheduler else "futures" if execution.workers else None)
    with ExitStack() as stack:
        if client is not None:
            yield _Cluster(client, shares_disk=False)
        elif executor == "dask":
            yield _Cluster(_connect(execution, stack), shares_disk=not execution.scheduler)
        elif executor == "futures":
            yield stack.enter_context(closing(_Processes(execution.workers or _cores())))
        else:
            yield Pool()


def _cores() -> int:
    import loky

    return int(loky.cpu_count())


def _connect(execution: Execution, stack: ExitStack) -> Any:
    from distributed import Client, LocalCluster

    cluster = execution.scheduler or stack.enter_context(
        LocalCluster(
            n_workers=execution.workers or _cores(),
            threads_per_worker=1,
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        )
    )
    try:
        return stack.enter_context(Client(cluster, set_as_default=False))
    except (OSError, ValueError, TypeError) as error:
        if str(cluster).startswith(("tls://", "wss://")) and not isinstance(error, OSError):
            raise InputError(
                f"{cluster} needs TLS certificates, and dask's config (distributed.comm.tls) names none. "
                "Set them there, or call run(..., client=Client(address, security=...))."
            ) from error
        raise InputError(f"Cannot reach the dask scheduler at {cluster}: {error}") from error


@lru_cache(2)
def _saved(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _call_saved(path: Path, item: bytes) -> Any:
    return _saved(path).call(item)
