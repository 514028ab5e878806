"""From raw events to a trained ensemble: preprocess, train the members, and fit the residual weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.spikes import detached
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.ensemble import CPU, FlowEnsemble
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.preprocessor import Bounds, Preprocessor
from coffea_abcdnn.flow.residual_weights import fit_residual_weights
from coffea_abcdnn.flow.response import Change
from coffea_abcdnn.flow.schedule import MapLike, choose_device, train_members
from coffea_abcdnn.flow.standardisation import whitening
from coffea_abcdnn.flow.train import MemberFit, TrainingSet

__all__ = ["EnsembleFit", "FitOptions", "check_distance", "fit_ensemble"]

_MORPHED_EVENTS = (10_000, 100_000)  # in one cell: the most leave 1.2% of noise in a bin of the residual weights


@dataclass(frozen=True)
class FitOptions:
    """How an ensemble is trained.

    Attributes:
        members: The number of flows.
        bounds: What the user stated for each feature.
        seed: Of all that is random.
        moves: Whether events are moved.
        reweights: Whether they are weighted.
        device: A torch device, or None for a GPU if there is one.
        map_members: A function like `map`, which makes each member a task of its own. With None they train here.
        progress: Called with the fraction done.
    """

    members: int
    bounds: Sequence[Bounds]
    seed: tuple[int, ...]
    moves: bool = True
    reweights: bool = True
    device: str | None = None
    map_members: MapLike | None = None
    progress: Callable[[float], None] = lambda _: None

    @property
    def local_device(self) -> torch.device:
        """Where this process makes events. The `device` of a cluster's workers may not exist here."""
        return CPU if self.map_members else choose_device(self.device)


class EnsembleFit(NamedTuple):
    """A trained ensemble, and each member's variations and history."""

    ensemble: FlowEnsemble
    members: list[MemberFit]


def fit_ensemble(
    source: Events,
    target: Events,
    design: Design,
    predicted: Sequence[int],
    options: FitOptions,
    *,
    pooled: bool,
    changes: Sequence[Change] = (),
) -> EnsembleFit:
    """Learn to morph `source` into each cell of `target`.

    Args:
        source: Raw events, in random order.
        target: Likewise.
        design: How the flow may depend on the cell.
        predicted: The cells that the ensemble is meant to predict.
        options: How to train.
        pooled: Whether the whole source is morphed into each cell (Eq. 9), or only that cell's own events (Eq. 10).
        changes: Raw changes of the source and the target, for which each member gives its linear response.

    Raises:
        InputError: If events are only to be weighted and the regions do not overlap, or if a loss is not finite.
    """
    generator = np.random.default_rng(options.seed)
    preprocessor = _fit_preprocessor(source, target, design, predicted, options.bounds, pooled=pooled)
    bulk = _bulk(preprocessor, target)

    def preprocessed(events: Events) -> Events:
        return replace(events, points=preprocessor.forward(events.points, generator.random(len(events.cells))))

    source, target = [preprocessed(target)] * 2 if source is target else map(preprocessed, (source, target))
    data = TrainingSet(
        source,
        target,
        design,
        constants.ARCHITECTURE,
        pooled=pooled,
        moves=options.moves,
        reweights=options.reweights,
        members=options.members,
        seed=options.seed,
        changes=[change.preprocessed(preprocessor) for change in changes],
    )
    if not options.moves:
        _check_overlap(data, predicted)
    fits = train_members(data, options.device, options.map_members, options.progress)
    if not all(np.isfinite(each).all() for fit in fits for each in (fit.history, fit.bootstrap, fit.prior)):
        raise InputError("Training failed: a region's weights nearly cancel, or a few events carry all of them.")
    ensemble = FlowEnsemble(
        preprocessor, data.architecture, design.matrix, tuple(f.member for f in fits), data.moves, bulk=bulk
    )
    if options.reweights:
        morphed = _morphed_source(ensemble, data, options.local_device)
        residual = fit_residual_weights(target, morphed, _spike_intervals(ensemble), design)
        ensemble = replace(ensemble, residual_weights=residual)
    return EnsembleFit(ensemble, fits)


def _fit_preprocessor(
    source: Events, target: Events, design: Design, predicted: Sequence[int], bounds: Sequence[Bounds], *, pooled: bool
) -> Preprocessor:
    """From the target. A source that is another sample passes through the same coordinates, so it takes part too."""
    events, half = target, constants.PREPROCESSING_EVENTS // 2
    if not pooled:
        in_own_cells = replace(source, cells=source.cells + len(design.matrix))
        events = Events.joined(target.rows(slice(half)), in_own_cells, target.rows(slice(half, None)))
    return Preprocessor.fit(events, bounds, partial(_extrapolate, design, target, predicted))


def _bulk(preprocessor: Preprocessor, events: Events) -> Floats | None:
    """`FlowEnsemble.bulk`, from raw events."""
    sample = events.rows(slice(constants.PREPROCESSING_EVENTS))
    bulk = np.tile([-np.inf, np.inf], (len(preprocessor.coordinates), 1))
    for index, (values, coordinate) in enumerate(
        zip(sample.points.T.astype(float), preprocessor.coordinates, strict=True)
    ):
        for side, defaults in enumerate(detached(values)):
            if len(defaults) and np.isin(values, defaults).mean() < constants.RARE_DEFAULT:
                rest = values[~np.isin(values, defaults)]
                end = np.array([rest.max() if side else rest.min()])
                bulk[index, side] = coordinate.forward(end, np.array([float(side)]))[0]
    return bulk if np.isfinite(bulk).any() else None


def _spike_intervals(ensemble: FlowEnsemble) -> list[Floats]:
    """For each coordinate, the (spikes, 2) intervals of its common spikes and of its rare defaults."""
    intervals = [coordinate.spike_intervals() for coordinate in ensemble.preprocessor.coordinates]
    for index, (low, high) in enumerate(() if ensemble.bulk is None else ensemble.bulk):
        inside = intervals[index][(intervals[index].mean(axis=1) > low) & (intervals[index].mean(axis=1) < high)]
        ends = np.array([[-constants.SPIKE_REACH, low], [high, constants.SPIKE_REACH]])
        intervals[index] = np.vstack([inside, ends[np.isfinite([low, high])]])
    return intervals


def _extrapolate(design: Design, target: Events, predicted: Sequence[int], values: Floats) -> Floats:
    """(cells, n) statistics of the target, regressed on the design and evaluated in the `predicted` cells."""
    counts = np.bincount(target.cells, minlength=len(design.matrix)).astype(np.float64)
    known = np.flatnonzero(~np.isnan(values[: len(counts), 0]))
    return design.matrix[list(predicted)] @ design.regress(known, counts[known], values[known])


def _check_overlap(data: TrainingSet, predicted: Sequence[int]) -> None:
    """Refuse to reweight if the target's mean is far from the source's in most cells: weights cannot create events."""
    source, target = data.moments
    if data.pooled:
        expected = _extrapolate(data.design, data.target, predicted, target.means)
        gaps = expected[:, None] - source.means[data.source.filled_cells()]
    else:
        gaps = (target.means - source.means)[data.target.filled_cells(), None]
    metric = whitening(source.pooled_covariance, np.arange(gaps.shape[-1]))
    check_distance(float(np.median(np.linalg.norm(gaps @ metric, axis=-1).min(axis=1))))


def check_distance(distance: float) -> None:
    """Refuse to reweight to a target that is `distance` standard deviations from the nearest source, if that is far."""
    if distance > constants.FARTHEST_REWEIGHTING:
        raise InputError(
            f"The regions do not overlap enough to reweight: the control regions put the target {distance:.1f} "
            f"standard deviations from the nearest source, and the limit is {constants.FARTHEST_REWEIGHTING}. "
            "Use `transform: both`, which also moves the events."
        )


def _morphed_source(ensemble: FlowEnsemble, data: TrainingSet, device: torch.device) -> Events:
    """The ensemble's events in each cell of the target: three for each of its own, within limits."""
    parts, source, counts = [], data.source, np.bincount(data.target.cells)
    for cell in np.flatnonzero(counts):
        rows = np.arange(len(source.cells)) if data.pooled else np.flatnonzero(source.cells == cell)
        # Cells start at different events, so that the source's noise does not look like shared structure.
        rows = np.roll(rows, -len(rows) * cell // len(counts))[: np.clip(3 * counts[cell], *_MORPHED_EVENTS)]
        for member, own in enumerate(np.array_split(rows, int(np.clip(len(rows) // 5000, 1, len(ensemble.members))))):
            cells = np.full(len(own), cell)
            images, factors = ensemble.morph(member, source.points[own], source.cells[own], cells, device=device)
            parts.append(Events(images, source.weights[own] * factors / factors.mean(), cells))
    return Events.joined(*parts)
