"""Gauss-Newton minimisation of  Σ_c |r_c(θ_c)|² + Σⱼ (βⱼ/σⱼ)²,  where θ_c = Σₐ D_ca βₐ.

r_c is the whitened residual of cell c, and J_c = −∂r_c/∂θ. With the curvature H = Σ_c (D_c ⊗ J_c)ᵀ (D_c ⊗ J_c),
a step is

    Δβ = (H + σ⁻²)⁻¹ [ Σ_c (D_c ⊗ J_c)ᵀ r_c − β/σ² ].

(H + σ⁻²)⁻¹ is also the posterior covariance of β, so one more such step says how the fit answers any small change.
Every tensor's first axis runs over the members of a batch, which never affect each other.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.constants import Phase
from coffea_abcdnn.flow.mmd import MMD
from coffea_abcdnn.flow.prior import Prior

__all__ = ["GaussNewton"]


class GaussNewton:
    """The state of one minimisation.

    Attributes:
        coefficients: β, as (members, coefficients).
        history: Each member's χ² over its degrees of freedom, at the start and after each step.
    """

    def __init__(self, losses: Sequence[MMD], design: Tensor, prior: Prior, start: Tensor) -> None:
        """`design` has the row D_c for each of `losses`, and `start` is the first β."""
        self._losses, self._design, self._prior = losses, design, prior
        self.coefficients = start
        self.history: list[Tensor] = []
        self._cholesky: Tensor | None = None  # Kept until H or σ changes.

    def descend(self, phase: Phase, *, last: bool) -> Iterator[int]:
        """Take the steps of one phase, and yield the number of each. The prior's widths are updated at every step."""
        active = torch.ones(len(self.coefficients), dtype=torch.bool, device=self.coefficients.device)
        for number in range(phase.most_steps):
            if number in phase.linearise_at:
                self.linearise(phase)
            if not self.history:
                self._record()
            if last and number == 1:
                self._inflate_noise()
            widths, step, measured = self._prior.widths(), self.step() * active[:, None], self.measured()
            self._prior.update((self.coefficients + step) / widths, measured, active)
            self._cholesky = None
            taken = self._line_search(step, widths)
            self._record()
            yield number
            if number + 1 >= phase.least_steps:
                chi2_moved = (taken[:, None] @ self._curvature @ taken[..., None]).flatten()
                active &= chi2_moved > phase.tolerance * measured.sum(1)
            if not active.any():
                return

    def linearise(self, phase: Phase) -> None:
        """Compute the Jacobians, the residuals and the curvature at the present β."""
        # With many cells each Jacobian may be noisier, as the curvature sums them all.
        jacobian_events = int(phase.jacobian_events * np.clip(10 / len(self._losses), 0.5, 1))
        for loss, parameters in zip(self._losses, self.parameters(self.coefficients), strict=True):
            residual_events = max(constants.LEAST_RESIDUAL_EVENTS, int(phase.residual_events * loss.events))
            loss.linearise(parameters, jacobian_events, residual_events)
        self._residuals = self._evaluate(self.coefficients)
        self._set_curvature()

    def parameters(self, coefficients: Tensor) -> Tensor:
        """θ_c = Σₐ D_ca βₐ, as (cells, members, parameters)."""
        return torch.einsum("ct,mtp->cmp", self._design, self._prior.dense(coefficients)).float()

    def step(self) -> Tensor:
        """The whole step Δβ from the present β."""
        prior_gradient = self.coefficients / self._prior.widths() ** 2
        return self._solve(self._gradient(self._residuals) - prior_gradient[..., None])[:, 0]

    def measured(self) -> Tensor:
        """γⱼ = 1 − [(H + σ⁻²)⁻¹]ⱼⱼ / σⱼ²: 1 for a coefficient that the data fix, and 0 for one that they leave open."""
        return 1 - torch.cholesky_inverse(self._factor).diagonal(dim1=1, dim2=2)

    def refit(self, changes: Sequence[Tensor]) -> Tensor:
        """How the minimum moves if the residuals change: δβ = (H + σ⁻²)⁻¹ Σ_c (D_c ⊗ J_c)ᵀ δr_c.

        Args:
            changes: Each cell's δr, as (members, n, cases).

        Returns:
            δβ, as (members, cases, coefficients).
        """
        return self._solve(self._gradient(changes))

    def refit_prior(self, centres: Tensor) -> Tensor:
        """How the minimum moves if the prior's mean goes from 0 to σ ξ: δβ = (H + σ⁻²)⁻¹ ξ/σ.

        It follows the prior in the directions that the data leave open, and stays put in the others.

        Args:
            centres: ξ, as (members, coefficients, cases).

        Returns:
            δβ, as (members, cases, coefficients).
        """
        return self._solve(centres / self._prior.widths()[..., None])

    def _gradient(self, residuals: Sequence[Tensor]) -> Tensor:
        """Σ_c (D_c ⊗ J_c)ᵀ r_c, as (members, coefficients, cases)."""
        by_cell = (loss.jacobian.mT @ each for loss, each in zip(self._losses, residuals, strict=True))
        gradient = torch.zeros((), dtype=torch.float64, device=self._design.device)
        for row, each in zip(self._design, by_cell, strict=True):
            gradient = gradient + each[:, self._prior.parameter] * row[self._prior.term, None]
        return gradient

    def _solve(self, gradient: Tensor) -> Tensor:
        """(H + σ⁻²)⁻¹ times (members, coefficients, cases) columns, as (members, cases, coefficients)."""
        widths = self._prior.widths()[..., None]
        return (torch.cholesky_solve(gradient * widths, self._factor) * widths).mT

    def _set_curvature(self) -> None:
        """H = Σ_c D_c D_cᵀ ⊗ J_cᵀ J_c, for the trained coefficients alone and one term's rows at a time."""
        squares = torch.stack([loss.jacobian.mT @ loss.jacobian for loss in self._losses])
        prior, blocks = self._prior, []
        for term, column in enumerate(self._design.T):
            own = squares[:, :, prior.parameter[prior.term == term]]
            block = torch.tensordot(self._design.T * column, own, 1).permute(1, 2, 0, 3)
            blocks.append(block[:, :, prior.term, prior.parameter])
        self._curvature = torch.cat(blocks, 1)
        self._cholesky = None

    @property
    def _factor(self) -> Tensor:
        """The Cholesky factor of σ H σ + 1, which is well conditioned however narrow the prior is."""
        if self._cholesky is None:
            widths = self._prior.widths()
            precision = (self._curvature * widths[:, None]).mul_(widths[..., None])
            precision.diagonal(dim1=1, dim2=2).add_(1)
            self._cholesky = torch.linalg.cholesky(precision)
        return self._cholesky

    def _line_search(self, step: Tensor, widths: Tensor) -> Tensor:
        """Move each member by the largest fraction of `step` that lowers its loss, and return that move."""
        start, pending = self.coefficients, step.any(dim=1)
        before = _objective(self._residuals, start / widths)
        for fraction in constants.STEP_FRACTIONS:
            trial = start + fraction * step
            residuals = self._evaluate(trial)
            better = pending & (_objective(residuals, trial / widths) < before)
            self.coefficients = torch.where(better[:, None], trial, self.coefficients)
            pairs = zip(residuals, self._residuals, strict=True)
            self._residuals = [torch.where(better[:, None, None], new, old) for new, old in pairs]
            pending &= ~better
            if not pending.any():
                break
        return self.coefficients - start

    def _inflate_noise(self) -> None:
        """Where the flow cannot match a cell within its noise, scale that noise by √(χ²/freedom)."""
        for number, (loss, chi2) in enumerate(zip(self._losses, _chi2(self._residuals), strict=True)):
            factor = (chi2 / loss.freedom).clamp(min=1).sqrt()
            loss.inflate(factor)
            self._residuals[number] = self._residuals[number] / factor[:, None, None]
        self._set_curvature()

    def _evaluate(self, coefficients: Tensor) -> list[Tensor]:
        """Each cell's residuals r_c."""
        return [loss.residuals(each) for loss, each in zip(self._losses, self.parameters(coefficients), strict=True)]

    def _record(self) -> None:
        self.history.append(_chi2(self._residuals).sum(0) / sum(loss.freedom for loss in self._losses))


def _chi2(residuals: Sequence[Tensor]) -> Tensor:
    """|r_c|², as (cells, members)."""
    return torch.stack([each[..., 0].square().sum(1) for each in residuals])


def _objective(residuals: Sequence[Tensor], standardised: Tensor) -> Tensor:
    """Σ_c |r_c|² + Σⱼ (βⱼ/σⱼ)², for each member."""
    return _chi2(residuals).sum(0) + standardised.square().sum(1)
