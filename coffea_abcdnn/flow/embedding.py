"""Random Fourier features φ(y) = cos(ω·y + b), whose weighted mean over a sample is its embedding.

A kernel is the mean of φ(y) φ(y') over ω and b, so the distance between two embeddings is their maximum mean
discrepancy. Tensors have the axes (members, cells, n, events), and are worked on in `tiles`.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array, runs
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.network import random_directions

__all__ = [
    "CPU_TILE",
    "GPU_TILE",
    "as_float32",
    "cosines_",
    "draw_frequencies",
    "embedding",
    "gram",
    "phases",
    "tiles",
]

CPU_TILE, GPU_TILE = 2048, 32768  # events that fit a CPU's cache, and that fill a GPU


def draw_frequencies(features: int, events: float, generator: np.random.Generator) -> Array:
    """ω and, in the last row, b, as (features + 1, n). More features, and more events, get a larger n."""
    count = int(np.clip(64 * features - 32 * (features < 4), 32, 256) + 32 * np.clip(features - 4, 0, 16))
    count = int(min(count, 64 + events / 8))
    frequencies = random_directions(generator, features, count) * generator.uniform(*constants.MMD_FREQUENCIES, count)
    return np.vstack([frequencies, generator.uniform(0, 2 * np.pi, count)])


def tiles(cells: int, events: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """The cells and the events to work on at once. A CPU takes one cell at a time, and a GPU all of them."""
    width, height = (1, CPU_TILE) if device.type == "cpu" else (cells, -(-GPU_TILE // cells))
    return itertools.product(runs(cells, width), runs(events, height))


def phases(frequencies: Tensor, points: Tensor) -> Tensor:
    """ω·y + b as (..., events, n), from (..., features + 1, n) ω and b, and (..., features, events) points y."""
    return torch.cat([points, torch.ones_like(points[..., :1, :])], -2).mT @ frequencies


def cosines_(angles: Tensor) -> Tensor:
    """Their cosines, in place. They are much of a training, and on some CPUs numpy's are three times as fast."""
    if angles.device.type != "cpu":
        return angles.cos_()
    np.cos(angles.numpy(), out=angles.numpy())
    return angles


def gram(rows: Tensor) -> Tensor:
    """AᵀA, for (..., events, n) `rows` A. On a CPU, numpy computes only one triangle."""
    if rows.device.type != "cpu":
        return rows.mT @ rows
    return torch.from_numpy(rows.numpy().mT @ rows.numpy())


def embedding(frequencies: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """Σ w φ(y) as (..., 1, n), for the (..., 1, events) `weights` w. The other arguments are those of `phases`."""
    total = frequencies.new_zeros((*frequencies.shape[:-2], 1, frequencies.shape[-1]), dtype=torch.float64)
    for _, rows in tiles(1, points.shape[-1], points.device):
        total += weights[..., rows] @ cosines_(phases(frequencies, points[..., rows]))
    return total.float()


def as_float32(values: Array, device: torch.device) -> Tensor:
    """The `values` on a `device`."""
    return torch.as_tensor(np.ascontiguousarray(values, np.float32), device=device)
