"""Where an ensemble's members train: on a GPU, on this machine's cores, or as tasks of a cluster."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.flow.train import Fitted, Problem, train

__all__ = ["MapLike", "choose_device", "one_thread", "train_members"]

MapLike = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_CPU_BYTES, _GPU_SHARE = 1.2e9, 0.5


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, dtype=torch.float64, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"The device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    return device


@contextmanager
def one_thread() -> Iterator[int]:
    """Gives the number of threads that torch had.

    Its threads wait for each other after every small operation, which on a busy machine takes many
    times as long as one thread alone.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


def train_members(
    problem: Problem,
    seeds: Sequence[Sequence[int]],
    device_name: str | None,
    map_members: MapLike | None,
    progress: Callable[[float], None],
) -> list[Fitted]:
    """As one batch where memory allows, shared out among the cores; or each member through `map_members`."""
    if map_members:
        fits = []
        for done in map_members(partial(_train_alone, problem, device_name), seeds):
            fits.append(done)
            progress(len(fits) / len(seeds))
        return fits
    device = choose_device(device_name)
    memory = _GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _CPU_BYTES
    at_once = int(np.clip(memory / problem.bytes_for_each_member(), 1, len(seeds)))
    with one_thread() as cores:
        threads = min(cores, at_once) if device.type == "cpu" else 1
        batches = np.array_split(np.arange(len(seeds)), min(len(seeds), threads * -(-len(seeds) // at_once)))
        done, stopped = np.zeros(len(seeds)), threading.Event()

        def run(batch: Sequence[int]) -> list[Fitted]:
            def report(fraction: float) -> None:
                if stopped.is_set():
                    raise CancelledError
                done[batch] = fraction
                progress(float(done.mean()))

            return train(problem, [seeds[member] for member in batch], device, report)

        with ThreadPoolExecutor(threads) as executor:
            try:
                return [fit for fits in executor.map(run, [each.tolist() for each in batches]) for fit in fits]
            finally:
                stopped.set()  # So that Ctrl-C need not wait for the other batches.


def _train_alone(problem: Problem, device_name: str | None, seed: Sequence[int]) -> Fitted:
    with one_thread():
        return train(problem, [seed], choose_device(device_name), lambda _: None)[0]
