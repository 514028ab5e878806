"""Train a batch of members: draw their random parts, set up each cell's loss, minimise, and vary the result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array, Floats, effective_size
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.constants import Architecture, Phase
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.embedding import CPU_TILE, GPU_TILE, as_float32, draw_frequencies
from coffea_abcdnn.flow.ensemble import Member
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.gauss_newton import GaussNewton
from coffea_abcdnn.flow.mmd import MMD, Target
from coffea_abcdnn.flow.network import HiddenLayers, Network
from coffea_abcdnn.flow.prior import Prior, most_coefficients, parameter_widths
from coffea_abcdnn.flow.response import Change, ResidualChanges
from coffea_abcdnn.flow.standardisation import Moments, Standardisation
from coffea_abcdnn.flow.subsample import Source

__all__ = ["MemberFit", "TrainingSet", "train"]


@dataclass(frozen=True)
class TrainingSet:
    """All that the members of one ensemble are trained on.

    Attributes:
        source: Preprocessed events to morph.
        target: Preprocessed events to match, in each cell that they fill.
        design: How the parameters depend on the cell.
        architecture: The network's constants.
        pooled: Whether the whole source is morphed into each cell (Eq. 9), or only that cell's own events (Eq. 10).
        moves: Whether the flow is trained.
        reweights: Whether the event weight is trained.
        members: The size of the whole ensemble.
        seed: With a member's number, the seed of all that is random in that member.
        changes: Perturbations of the source and the target. For each, a member finds the first-order change of β.
    """

    source: Events
    target: Events
    design: Design
    architecture: Architecture
    pooled: bool
    moves: bool
    reweights: bool
    members: int
    seed: tuple[int, ...]
    changes: Sequence[Change] = ()

    @cached_property
    def moments(self) -> tuple[Moments, Moments]:
        """Those of the source and of the target."""
        size = len(self.design.matrix)
        target = Moments.of(self.target, size)
        return target if self.source is self.target else Moments.of(self.source, size), target

    def bytes_for_each_member(self, device: torch.device) -> float:
        """Roughly: a few copies of the curvature, each cell's matrices, a tile's features, and the subsample's."""
        features, cells = self.source.points.shape[1], len(self.target.filled_cells())
        curvature, size = most_coefficients(features, len(self.target.cells)) ** 2, 128 + 32 * features
        tile = CPU_TILE if device.type == "cpu" else GPU_TILE
        events = constants.PHASES[-1].subsample(len(self.target.cells))
        inputs = (80 + 8 * features) * (1 if self.pooled else cells)
        return 4 * float(4 * curvature + 8 * cells * size**2 + 6 * tile * size + events * (2 * size + inputs))


@dataclass(frozen=True)
class MemberFit:
    """A trained member, and changes δβ of its coefficients, each as (cases, terms, parameters).

    Attributes:
        member: The flow.
        bootstrap: δβ for bootstrap replicas of the embeddings. Their spread is the statistical uncertainty.
        prior: δβ drawn from the prior, in the directions that the control regions do not constrain. Their spread is
            the extrapolation uncertainty.
        responses: δβ for each of the training set's `changes`. Only their mean over the ensemble is the response.
        history: χ² over the degrees of freedom, at the start and after each step.
    """

    member: Member
    bootstrap: Array
    prior: Array
    responses: Array
    history: Floats


def train(
    data: TrainingSet, members: Sequence[int], device: torch.device, progress: Callable[[float], None]
) -> list[MemberFit]:
    """Train some members of an ensemble as one batch.

    Args:
        data: What to train on.
        members: The members' numbers. What else is in the batch does not affect a member, beyond rounding.
        device: Where to train.
        progress: Called with the fraction done.

    Returns:
        A fit for each of `members`.
    """
    with torch.inference_mode():
        batch = _Batch(data, members, device)
        for number, phase in enumerate(constants.PHASES):
            for step in batch.descend(phase):
                progress((number + min(1, (step + 1) / (phase.least_steps + 2))) / len(constants.PHASES))
        progress(1.0)
        return batch.results()


class _Batch:
    """The random parts, the loss and the minimiser of several members."""

    def __init__(self, data: TrainingSet, members: Sequence[int], device: torch.device) -> None:
        self._data, self._members, self._device, self._cells = data, members, device, data.target.filled_cells()
        self._generators = [np.random.default_rng((*data.seed, member)) for member in members]
        features, events = data.source.points.shape[1], effective_size(data.target.weights)
        self._layers = [HiddenLayers.draw(features, each, moves=data.moves) for each in self._generators]
        self._network = Network(data.architecture, self._layers, device)

        source, target = data.moments
        self._standardisations = [
            Standardisation.of(source, each.permutation(features), by_cell=data.pooled and data.moves)
            for each in self._generators
        ]
        moments = (each.image_moments(target) for each in self._standardisations)
        means, factors = map(np.array, zip(*moments, strict=True))
        frequencies = np.array([draw_frequencies(features, events, each) for each in self._generators])
        self._loss = self._cell_losses(frequencies, means, factors)
        parts = [data.source] if data.pooled else [data.source.of_cell(cell) for cell in self._cells]
        self._source = Source(self._network, self._standardisations, parts, self._tensor(frequencies[:, None]))

        layout, most = self._network.layout, most_coefficients(features, events)
        widths = parameter_widths(layout, moves=data.moves, reweights=data.reweights)
        self._prior = Prior(data.design, layout, widths, most, len(members), device)
        design = self._tensor(data.design.matrix[self._cells])
        probes = self._normal(len(self._prior.term), constants.TRACE_PROBES).sign()
        self._minimiser = GaussNewton(self._loss, design, self._prior, self._start(means, factors), probes)

    def descend(self, phase: Phase) -> Iterator[int]:
        """Take the steps of one phase. The members' subsamples differ, so that their noise averages out."""
        events = phase.subsample(effective_size(self._data.target.weights))
        self._loss.use(self._source.subsample(events, [member / self._data.members for member in self._members]))
        return self._minimiser.descend(phase, last=phase is constants.PHASES[-1])

    def results(self) -> list[MemberFit]:
        """The members, each with its part of the ensemble's bootstrap replicas and prior draws."""
        data, minimiser = self._data, self._minimiser
        replicas, draws = (-(-count // data.members) for count in (constants.BOOTSTRAP_REPLICAS, constants.PRIOR_DRAWS))
        noise = self._loss.bootstrap(self._normal(*self._loss.jacobian.shape[1:3], replicas), shared_source=data.pooled)
        bootstrap = self._dense(minimiser.refit(noise))
        if data.pooled:  # What all cells share fluctuates with the source itself, and is counted there.
            bootstrap[:, :, 0] = 0
        centres = constants.EXTRAPOLATION_SPREAD * self._normal(minimiser.coefficients.shape[1], draws)
        prior = self._dense(minimiser.refit_prior(centres))
        members = map(Member, self._layers, self._standardisations, self._dense(minimiser.coefficients))
        history = torch.stack(minimiser.history, 1).cpu().numpy()
        return list(map(MemberFit, members, bootstrap, prior, self._responses(), history))

    def _responses(self) -> Array:
        """δβ for each change of the training events, as (members, changes, terms, parameters)."""
        data, minimiser = self._data, self._minimiser
        if not data.changes:
            return np.zeros((len(self._members), 0, *self._prior.shape), np.float32)
        residual_changes = ResidualChanges(
            self._network,
            self._standardisations,
            self._members,
            data.members,
            self._loss,
            self._cells,
            minimiser.parameters(minimiser.coefficients),
            data.pooled,
        )
        return self._dense(minimiser.refit(residual_changes(data.changes)))

    def _cell_losses(self, frequencies: Floats, means: Floats, factors: Floats) -> MMD:
        """The MMD, with the kernel scaled to each cell: φ(y) = cos(ω · F⁻¹(y − m) + b).

        m and F are the cell's `means` and the Cholesky `factors` of its covariance, in the flow's coordinates y.
        """
        target, matrices = self._data.target, np.array([[each.matrix] for each in self._standardisations])
        slopes = np.linalg.inv(factors[:, self._cells]).mT @ frequencies[:, None, :-1]
        phases = frequencies[:, None, -1:] - means[:, self._cells, None] @ slopes
        # The target is not standardised for each member: the frequencies are, instead.
        for_flow, for_target = (self._tensor(np.concatenate([each, phases], 2)) for each in (slopes, matrices @ slopes))
        centre = self._standardisations[0].mean.astype(np.float32)
        centred = (replace(each, points=each.points - centre) for each in map(target.of_cell, self._cells))
        return MMD(self._network, for_flow, Target.of(centred, for_target))

    def _start(self, means: Floats, factors: Floats) -> Tensor:
        """The first β: the identity or, for a source that is standardised by cell, y ≈ m_c + F_c z in each cell c."""
        layout = self._network.layout
        wanted = np.zeros((*means.shape[:2], layout.size))
        if self._data.pooled and self._data.moves:
            is_linear_shift = (layout.mode == 0) & (layout.depth < 2)
            is_constant_scale = (layout.mode == 1) & (layout.depth == 0)
            affine = np.concatenate([means[..., None], factors], -1)
            shifts = affine[..., layout.feature, layout.condition * is_linear_shift] * is_linear_shift
            scales = np.log(factors[..., layout.feature, layout.feature]) * is_constant_scale
            wanted[..., : len(layout.feature)] = shifts + scales
        counts = np.array(
            [effective_size(self._data.target.weights[self._data.target.cells == c]) for c in self._cells]
        )
        start = self._data.design.regress(self._cells, counts, wanted[:, self._cells])
        return self._tensor(start)[:, self._prior.term, self._prior.parameter]

    def _normal(self, *shape: int) -> Tensor:
        """Standard normal numbers, from each member's own generator."""
        return self._tensor(np.array([generator.normal(size=shape) for generator in self._generators]))

    def _dense(self, coefficients: Tensor) -> Array:
        return self._prior.dense(coefficients).cpu().numpy()

    def _tensor(self, values: Array) -> Tensor:
        return as_float32(values, self._device)
