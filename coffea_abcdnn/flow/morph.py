"""A trained ensemble, and how to make one from raw events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.detail import Detail, fit_details
from coffea_abcdnn.flow.discrepancy import chunks
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.frames import Moments, whitening
from coffea_abcdnn.flow.network import Network
from coffea_abcdnn.flow.schedule import MapLike, one_thread, train_members
from coffea_abcdnn.flow.train import Fitted, Member, Problem
from coffea_abcdnn.flow.warp import Bounds, Warp

__all__ = ["Morph", "Trained", "Training", "fit_morph"]

MOST_SOURCE_EVENTS = 400_000
REPLICAS = (32, 16)  # over the whole ensemble: of the statistics, and of the prior
_FARTHEST_REWEIGHTING = 1.5  # standard deviations: beyond it, under a tenth of the events carry the weight
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Morph:
    """`design` has a row for each cell. An ensemble that only reweights has `moves` false."""

    warp: Warp
    design: Floats
    members: tuple[Member, ...]
    moves: bool
    details: tuple[Detail, ...] = ()

    def run(
        self, member: int, points: Array, origins: Array, destinations: Array, change: Array | float = 0.0
    ) -> tuple[Floats, Floats]:
        """Warped events from the cells `origins`, morphed into `destinations`, and their unnormalised weights.

        `change` is added to the member's coefficients.
        """
        own = self.members[member]
        entered = own.frames.enter(points, origins)
        morphed, log_weights = np.empty_like(entered), np.empty(len(points), np.float32)
        with one_thread(), torch.inference_mode():
            network = Network([own.layers], _CPU)
            for cell in np.flatnonzero(np.bincount(destinations)):
                parameters = torch.as_tensor(self.design[cell] @ (own.coefficients + change)).float()[None]
                chosen = np.flatnonzero(destinations == cell)
                for piece in chunks(0, len(chosen), len(chosen), _CPU, rows=8192):
                    rows = chosen[piece]
                    moved, logs = network(parameters, network.inputs(torch.as_tensor(entered.take(rows, 1))[None]))
                    morphed[:, rows], log_weights[rows] = moved[0].numpy(), logs[0].numpy()
        images, factors = own.frames.leave(morphed), np.exp(log_weights.astype(np.float64))
        for detail in self.details:
            factors *= detail.factors(images, destinations)
        return images, factors

    def redrawn(self, generator: np.random.Generator, gain: float) -> "Morph":
        """With its details moved within `gain` times their errors."""
        return replace(self, details=tuple(detail.redrawn(generator, gain) for detail in self.details))

    def weights(self, member: int, points: Array, origins: Array, destination: int) -> Floats:
        return self.run(member, points, origins, np.full(len(origins), destination))[1]


class Trained(NamedTuple):
    morph: Morph
    fits: list[Fitted]


@dataclass(frozen=True)
class Training:
    """With `map_members`, each member is a task of its own; otherwise they train here, in batches."""

    members: int
    transform: str
    bounds: Sequence[Bounds]
    seed: tuple[int, ...]
    device: str | None = None
    map_members: MapLike | None = None
    progress: Callable[[float], None] = lambda _: None


def fit_morph(
    source: Events, target: Events, design: Design, wanted: Sequence[int], training: Training, *, pooled: bool
) -> Trained:
    """Learn to morph raw `source` events into `target`'s cells, in order to predict the cells `wanted`.

    Both are in random order, and `source` has at most MOST_SOURCE_EVENTS for each flow that it feeds.
    """
    generator = np.random.default_rng(training.seed)
    warp = _fit_warp(source, target, design, wanted, training.bounds, pooled=pooled)
    source, target = (
        Events(warp.forward(each.points, generator.random(len(each.cells))), each.weights, each.cells)
        for each in (source, target)
    )
    replicas = tuple(-(-count // training.members) for count in REPLICAS)
    problem = Problem(source, target, design, pooled, training.transform, (replicas[0], replicas[1]))
    if training.transform == "reweight":
        _check_overlap(problem, wanted)
    seeds = [(*training.seed, member) for member in range(training.members)]
    fits = train_members(problem, seeds, training.device, training.map_members, training.progress)
    morph = Morph(warp, design.rows, tuple(fit.member for fit in fits), training.transform != "reweight")
    if training.transform != "morph":
        morph = replace(morph, details=fit_details(target, _modelled(morph, problem), warp.coordinates, design))
    return Trained(morph, fits)


def _modelled(morph: Morph, problem: Problem) -> Events:
    """The ensemble's events in each cell of the target."""
    parts, source, counts = [], problem.source, np.bincount(problem.target.cells)
    for cell in np.flatnonzero(counts):
        rows = np.arange(len(source.cells)) if problem.pooled else np.flatnonzero(source.cells == cell)
        # Cells start at different events, so that the source's noise does not look like shared structure.
        rows = np.roll(rows, -len(rows) * cell // len(counts))[: max(10_000, 3 * counts[cell])]
        for member, own in enumerate(np.array_split(rows, int(np.clip(len(rows) // 5000, 1, len(morph.members))))):
            cells = np.full(len(own), cell)
            images, factors = morph.run(member, source.points[own], source.cells[own], cells)
            parts.append(Events(images, source.weights[own] * factors / factors.mean(), cells))
    return Events.joined(*parts)


def _fit_warp(
    source: Events, target: Events, design: Design, wanted: Sequence[int], bounds: Sequence[Bounds], *, pooled: bool
) -> Warp:
    size, events = len(design.rows), target
    if not pooled:  # The simulation passes through the same coordinates, as cells of its own.
        simulated = replace(source, cells=source.cells + size)
        events = Events.joined(target.rows(slice(50_000)), simulated, target.rows(slice(50_000, None)))
    counts = np.bincount(target.cells, minlength=size).astype(np.float64)

    def expect(statistics: Floats) -> Floats:
        known = np.flatnonzero(~np.isnan(statistics[:size, 0]))
        return design.rows[list(wanted)] @ design.regress(known, counts[known], statistics[known])

    return Warp.fit(events, bounds, expect)


def _check_overlap(problem: Problem, wanted: Sequence[int]) -> None:
    """Weights cannot put events where the source has none."""
    size, cells = len(problem.design.rows), problem.target.filled_cells()
    source, target = Moments.of(problem.source, size), Moments.of(problem.target, size)
    if problem.pooled:
        counts = np.bincount(problem.target.cells)[cells].astype(np.float64)
        expected = problem.design.rows[list(wanted)] @ problem.design.regress(cells, counts, target.means[cells])
        gaps = expected[:, None] - source.means[problem.source.filled_cells()]
    else:
        gaps = (target.means - source.means)[cells, None]
    distances = np.linalg.norm(gaps @ whitening(source.within, np.arange(gaps.shape[-1])), axis=-1).min(axis=1)
    if (distance := float(np.median(distances))) > _FARTHEST_REWEIGHTING:
        raise InputError(
            f"The regions do not overlap enough to reweight: the control regions put the target {distance:.1f} "
            f"standard deviations from the nearest source, and the limit is {_FARTHEST_REWEIGHTING}. "
            "Use `transform: both`, which also moves the events."
        )
