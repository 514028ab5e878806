"""Train an ensemble as one batched model, by Gauss-Newton steps on the MMD."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Array, Floats, effective_size
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.discrepancy import Discrepancy, Source, draw_frequencies
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.frames import Frames, Moments
from coffea_abcdnn.flow.network import Layers, Network
from coffea_abcdnn.flow.prior import Prior, most_coefficients

__all__ = ["Fitted", "Member", "Problem", "train"]


class _Phase(NamedTuple):
    tangent_events: int
    residual_events: float  # for each effective event of the target
    linearise_at: tuple[int, ...]
    least_steps: int
    most_steps: int
    tolerance: float  # stop once a step moves χ² by less than this for each measured parameter


_PHASES = (_Phase(4096, 0, (0, 1, 3, 5, 7, 9), 3, 12, 1.0), _Phase(16384, 5, (0,), 3, 8, 0.1))
_LEAST_RESIDUAL_EVENTS = 20_000
# The learned widths err on the wide side, which is safe for the fit. Toys cover at 68% with half of them.
_PRIOR_SPREAD = 0.5
_BACKTRACKING = (1.0, 0.4, 0.15, 0.05)


@dataclass(frozen=True)
class Problem:
    """Morph `source` into each cell of `target`: all of it if `pooled` (Eq. 9), else that cell's own (Eq. 10)."""

    source: Events
    target: Events
    design: Design
    pooled: bool
    transform: str
    replicas: tuple[int, int]  # for each member: of the statistics, and of the prior

    def bytes_for_each_member(self) -> float:
        """Roughly: a few copies of the curvature, each cell's matrices, and the source's hidden units."""
        features, cells = self.source.points.shape[1], len(self.target.filled_cells())
        curvature, kernels = (
            32 * most_coefficients(features, len(self.target.cells)) ** 2,
            24 * cells * (128 + 32 * features) ** 2,
        )
        return float(curvature + kernels + 4 * len(self.source.cells) * (80 + 8 * features))


@dataclass(frozen=True)
class Member:
    """One trained flow. A cell's parameters are its row of the design times `coefficients`."""

    layers: Layers
    frames: Frames
    coefficients: Array


@dataclass(frozen=True)
class Fitted:
    """A member, and (n, terms, parameters) changes to its coefficients.

    `statistical` refits it to bootstrap replicas of the embeddings, and `prior` to other draws of what the
    control regions leave open. Each is one more step.
    """

    member: Member
    statistical: Array
    prior: Array
    losses: Floats


def train(
    problem: Problem, seeds: Sequence[Sequence[int]], device: torch.device, progress: Callable[[float], None]
) -> list[Fitted]:
    """A member for each seed. What else is in the batch does not affect it, beyond rounding."""
    with torch.inference_mode():
        trainer = _Trainer(problem, [np.random.default_rng(seed) for seed in seeds], device)
        for number, phase in enumerate(_PHASES):
            for step in trainer.descend(phase):
                progress((number + min(1, (step + 1) / (phase.least_steps + 2))) / len(_PHASES))
        progress(1.0)
        return trainer.results()


class _Trainer:
    def __init__(self, problem: Problem, generators: list[np.random.Generator], device: torch.device) -> None:
        self._problem, self._generators, self._device = problem, generators, device
        features, size = problem.source.points.shape[1], len(problem.design.rows)
        self._cells = problem.target.filled_cells()
        self._aligned = problem.pooled and problem.transform != "reweight"
        source, target = Moments.of(problem.source, size), Moments.of(problem.target, size)
        self._layers = [
            Layers.draw(features, generator, moves=problem.transform != "reweight") for generator in generators
        ]
        self._frames = [Frames.of(source, each.permutation(features), aligned=self._aligned) for each in generators]
        self._network = Network(self._layers, device)
        self._events = effective_size(problem.target.weights)
        most = most_coefficients(features, self._events)
        self._prior = Prior(problem.design, self._network.layout, problem.transform, most, len(generators), device)
        self._rows = self._tensor(problem.design.rows[self._cells])
        means, factors = map(np.array, zip(*(frames.seen(target) for frames in self._frames), strict=True))
        self._terms = self._discrepancies(means, factors)
        self._coefficients = self._start(means, factors)
        self._losses: list[Tensor] = []

    def descend(self, phase: _Phase) -> Iterator[int]:
        active = torch.ones(len(self._generators), dtype=torch.bool, device=self._device)
        for step in range(phase.most_steps):
            if step in phase.linearise_at:
                self._linearise(phase)
            if not self._losses:
                self._record_loss()
            if step == 1 and phase is _PHASES[-1]:
                self._allow_for_misfit()
            widths, factor = self._posterior()
            gradient = self._gradient(self._residuals)
            pull = gradient * widths[..., None] - (self._coefficients / widths)[..., None]
            change = torch.cholesky_solve(pull, factor)[..., 0] * widths * active[:, None]
            measured = 1 - torch.cholesky_inverse(factor).diagonal(dim1=1, dim2=2)
            self._prior.learn((self._coefficients + change) / widths, measured, active)
            moved = self._move(change, widths)
            self._record_loss()
            yield step
            if step + 1 >= phase.least_steps:
                active &= (
                    moved[:, None] @ self._curvature @ moved[..., None]
                ).flatten() > phase.tolerance * measured.sum(1)
            if not active.any():
                return

    def results(self) -> list[Fitted]:
        widths, factor = self._posterior()

        def respond(pull: Tensor) -> Array:
            change = (torch.cholesky_solve(pull, factor) * widths[..., None]).mT
            return self._dense(change)

        def normal(*shape: int) -> Tensor:
            return self._tensor(np.array([generator.normal(size=shape) for generator in self._generators]))

        count, pooled = self._problem.replicas[0], self._problem.pooled
        noise = [term.fluctuations(normal(term.jacobian.shape[1], count), shared_source=pooled) for term in self._terms]
        statistical = respond(self._gradient(noise) * widths[..., None])
        if pooled:  # What all cells share fluctuates with the source itself, and is counted there.
            statistical[:, :, 0] = 0
        prior = respond(_PRIOR_SPREAD * normal(widths.shape[1], self._problem.replicas[1]))
        coefficients, losses = self._dense(self._coefficients), torch.stack(self._losses, 1).cpu().numpy()
        members = map(Member, self._layers, self._frames, coefficients)
        return list(map(Fitted, members, statistical, prior, losses))

    def _discrepancies(self, means: Floats, factors: Floats) -> list[Discrepancy]:
        """Each cell's kernel is scaled to that cell's own mean and covariance."""
        problem, frames = self._problem, self._frames
        drawn = np.array([draw_frequencies(self._network.features, self._events, each) for each in self._generators])
        shared, centre = np.array([each.shared for each in frames]), frames[0].centre
        pool = self._source(problem.source) if problem.pooled else None
        terms = []
        for number, cell in enumerate(self._cells):
            slopes = np.linalg.inv(factors[:, cell]).mT @ drawn[:, :-1]
            phases = drawn[:, -1:] - means[:, None, cell] @ slopes
            own = problem.target.of_cell(cell)
            in_flow, in_target = (
                self._tensor(np.hstack([each, phases]).mT).float() for each in (slopes, shared @ slopes)
            )
            source = pool or self._source(problem.source.of_cell(cell))
            start = len(source.weights) * number // len(self._cells)
            target = (in_target, own.points - centre.astype(np.float32), own.weights)
            terms.append(Discrepancy(self._network, source, start, in_flow, target))
        return terms

    def _source(self, events: Events) -> Source:
        entered = np.array([frames.enter(events.points, events.cells) for frames in self._frames])
        weights = self._tensor(events.weights / abs(events.weights).mean()).float()
        efficiency = effective_size(events.weights) / len(events.cells)
        return Source(self._network.inputs(self._tensor(entered)), weights, efficiency)

    def _start(self, means: Floats, factors: Floats) -> Tensor:
        """The identity or, from an aligned pool, the linear map that gives each cell its mean and covariance."""
        feature, mode, source = self._network.layout[:3]
        wanted = np.zeros((*means.shape[:2], len(self._network.layout.width)))
        if self._aligned:
            linear = (mode == 0) & (source <= self._network.features)
            shifts = np.concatenate([means[..., None], factors], -1)[..., feature, source * linear]
            scales = np.log(factors[..., feature, feature]) * ((mode == 1) & (source == 0))
            wanted[..., : len(feature)] = shifts * linear + scales
        counts = np.array([term.events for term in self._terms])
        start = self._problem.design.regress(self._cells, counts, wanted[:, self._cells])
        return self._tensor(start)[:, self._prior.term, self._prior.parameter]

    def _linearise(self, phase: _Phase) -> None:
        tangent_events = int(phase.tangent_events * np.clip(10 / len(self._terms), 0.5, 1))
        for term, parameters in zip(self._terms, self._parameters(self._coefficients), strict=True):
            wanted = max(_LEAST_RESIDUAL_EVENTS, int(phase.residual_events * term.events))
            term.linearise(parameters, tangent_events, wanted)
        self._residuals = self._evaluate(self._coefficients)
        self._assemble()

    def _record_loss(self) -> None:
        self._losses.append(self._misfit(self._residuals).sum(0) / sum(term.freedom for term in self._terms))

    def _allow_for_misfit(self) -> None:
        """Where the flow cannot match a cell within its noise, the excess counts as noise too."""
        for number, (term, misfit) in enumerate(zip(self._terms, self._misfit(self._residuals), strict=True)):
            factor = (misfit / term.freedom).clamp(min=1).sqrt()
            term.widen(factor)
            self._residuals[number] = self._residuals[number] / factor[:, None, None]
        self._assemble()

    def _assemble(self) -> None:
        """Σ over cells of (design row)(design row)ᵀ ⊗ JᵀJ, one term's rows at a time."""
        squares = torch.stack([term.jacobian.mT @ term.jacobian for term in self._terms])
        prior, blocks = self._prior, []
        for term, column in enumerate(self._rows.T):
            own = squares[:, :, prior.parameter[prior.term == term]]
            block = torch.tensordot(self._rows.T * column, own, 1).permute(1, 2, 0, 3)
            blocks.append(block[:, :, prior.term, prior.parameter])
        self._curvature = torch.cat(blocks, 1)

    def _posterior(self) -> tuple[Tensor, Tensor]:
        """The prior's widths, and the Cholesky factor of the posterior's precision in their units."""
        widths = self._prior.widths()
        precision = (self._curvature * widths[:, None]).mul_(widths[..., None])
        precision.diagonal(dim1=1, dim2=2).add_(1)
        return widths, torch.linalg.cholesky(precision)

    def _gradient(self, residuals: list[Tensor]) -> Tensor:
        by_cell = torch.stack([term.jacobian.mT @ each for term, each in zip(self._terms, residuals, strict=True)])
        return (by_cell[:, :, self._prior.parameter] * self._rows[:, None, self._prior.term, None]).sum(0)

    def _move(self, change: Tensor, widths: Tensor) -> Tensor:
        """Take as much of the step as lowers each member's loss, and return that part."""
        start = self._coefficients

        def loss(coefficients: Tensor, residuals: list[Tensor]) -> Tensor:
            return self._misfit(residuals).sum(0) + (coefficients / widths).square().sum(1)

        before, pending = loss(start, self._residuals), change.any(dim=1)
        for fraction in _BACKTRACKING:
            trial = start + fraction * change
            residuals = self._evaluate(trial)
            better = pending & (loss(trial, residuals) < 1.02 * before)
            self._coefficients = torch.where(better[:, None], trial, self._coefficients)
            pairs = zip(residuals, self._residuals, strict=True)
            self._residuals = [torch.where(better[:, None, None], new, old) for new, old in pairs]
            pending &= ~better
            if not pending.any():
                break
        return self._coefficients - start

    def _evaluate(self, coefficients: Tensor) -> list[Tensor]:
        return [term.residuals(each) for term, each in zip(self._terms, self._parameters(coefficients), strict=True)]

    def _parameters(self, coefficients: Tensor) -> Tensor:
        """(cells, members, parameters)."""
        return torch.einsum("ct,mtp->cmp", self._rows, self._scattered(coefficients)).float()

    def _scattered(self, coefficients: Tensor) -> Tensor:
        shape = (self._problem.design.rows.shape[1], len(self._network.layout.width))
        dense = coefficients.new_zeros(*coefficients.shape[:-1], *shape)
        dense[..., self._prior.term, self._prior.parameter] = coefficients
        return dense

    def _dense(self, coefficients: Tensor) -> Array:
        return self._scattered(coefficients).float().cpu().numpy()

    @staticmethod
    def _misfit(residuals: list[Tensor]) -> Tensor:
        """χ², as (cells, members)."""
        return torch.stack([each[..., 0].square().sum(1) for each in residuals])

    def _tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(np.ascontiguousarray(values), device=self._device)
