"""Where an ensemble's members train: on a GPU, on this machine's cores, or as tasks of a cluster."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.flow.ensemble import one_thread
from coffea_abcdnn.flow.train import MemberFit, TrainingSet, train

__all__ = ["MapLike", "choose_device", "train_members"]

MapLike = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""A function like the built-in `map`."""

_CPU_BYTES, _GPU_SHARE = 1.2e9, 0.5  # the memory for members that train at once


def choose_device(name: str | None) -> torch.device:
    """The named torch device, or for None a CUDA GPU if there is one. One that cannot do float64 is refused."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, dtype=torch.float64, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    return device


def train_members(
    data: TrainingSet, device_name: str | None, map_members: MapLike | None, progress: Callable[[float], None]
) -> list[MemberFit]:
    """Train all members: each as a task of `map_members` if that is given, and else here, in batches."""
    if not map_members:
        return _train_in_batches(data, choose_device(device_name), progress)
    fits = []
    for fit in map_members(partial(_train_alone, data, device_name), range(data.members)):
        fits.append(fit)
        progress(len(fits) / data.members)
    return fits


def _train_alone(data: TrainingSet, device_name: str | None, member: int) -> MemberFit:
    """One task of a cluster."""
    with one_thread():
        return train(data, [member], choose_device(device_name), lambda _: None)[0]


def _train_in_batches(data: TrainingSet, device: torch.device, progress: Callable[[float], None]) -> list[MemberFit]:
    """On a GPU, in as few batches as memory allows. On a CPU one at a time for each core, which suits its cache."""
    memory = _GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _CPU_BYTES
    at_once = int(np.clip(memory / data.bytes_for_each_member(device), 1, data.members))
    tracker = _Tracker(data.members, progress)
    with one_thread() as cores:
        threads = min(cores, at_once) if device.type == "cpu" else 1
        count = data.members if device.type == "cpu" else -(-data.members // at_once)
        batches = [each.tolist() for each in np.array_split(np.arange(data.members), count)]
        with ThreadPoolExecutor(threads) as executor:
            try:
                tasks = [executor.submit(train, data, each, device, partial(tracker.report, each)) for each in batches]
                return [fit for task in tasks for fit in task.result()]
            finally:
                # So that Ctrl-C need not wait for the other batches.
                tracker.stopped.set()
                executor.shutdown(cancel_futures=True)


class _Tracker:
    """Joins the progress of batches that run in threads, and ends them once it is `stopped`."""

    def __init__(self, members: int, progress: Callable[[float], None]) -> None:
        self._done, self._progress, self.stopped = np.zeros(members), progress, threading.Event()

    def report(self, members: Sequence[int], fraction: float) -> None:
        if self.stopped.is_set():
            raise CancelledError
        self._done[members] = fraction
        self._progress(float(self._done.mean()))
