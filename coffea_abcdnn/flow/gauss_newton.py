"""Gauss-Newton minimisation of  Σ_c |r_c(θ_c)|² + Σⱼ (βⱼ/σⱼ)²,  where θ_c = Σₐ D_ca βₐ.

r_c is the whitened residual of cell c, and J_c = −∂r_c/∂θ. With the curvature H = Σ_c (D_c ⊗ J_c)ᵀ (D_c ⊗ J_c),
a step is

    Δβ = (H + σ⁻²)⁻¹ [ Σ_c (D_c ⊗ J_c)ᵀ r_c − β/σ² ].

(H + σ⁻²)⁻¹ is also the posterior covariance of β, so one more such step says how the fit answers any small change.
Every tensor's first axis runs over the members of a batch, which never affect each other.
"""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.constants import Phase
from coffea_abcdnn.flow.mmd import MMD
from coffea_abcdnn.flow.prior import Prior

__all__ = ["GaussNewton"]

_SINGLE_PRECISION_REACH = 1e6  # float32 rounds an entry of this size by 0.06


class GaussNewton:
    """The state of one minimisation.

    Attributes:
        coefficients: β, as (members, coefficients).
        history: Each member's χ² over its degrees of freedom, at the start and after each step.
    """

    def __init__(self, loss: MMD, design: Tensor, prior: Prior, start: Tensor, probes: Tensor) -> None:
        """Prepare to minimise.

        Args:
            loss: That of all cells.
            design: D, as (cells, terms).
            prior: The coefficients to train, and their widths.
            start: The first β.
            probes: (members, coefficients, K) columns ξ whose mean ξ ξᵀ is about the identity, for `measured`.
        """
        self._loss, self._design, self._prior, self._probes = loss, design, prior, probes
        self.coefficients, self._precision = start, start.dtype
        self.history: list[Tensor] = []
        self._cholesky: Tensor | None = None  # Kept until H or σ changes.

    def descend(self, phase: Phase, *, last: bool) -> Iterator[int]:
        """Take the steps of one phase, and yield the number of each. The prior's widths are updated at every step."""
        active = torch.ones(len(self.coefficients), dtype=torch.bool, device=self.coefficients.device)
        for number in range(phase.most_steps):
            if number in phase.linearise_at:
                self.linearise()
            if not self.history:
                self._record()
            if last and number == 1:
                self._inflate_noise()
            widths, step, measured = self._widths(), self.step() * active[:, None], self.measured()
            self._prior.update((self.coefficients + step) / widths, measured, active)
            self._cholesky = None
            taken = self._line_search(step, widths)
            self._record()
            yield number
            if number + 1 >= phase.least_steps:
                chi2_moved = _chi2(self._loss.jacobian @ self.parameters(taken)[..., None]).sum(1)
                active &= chi2_moved > phase.tolerance * measured.sum(1)
                if not active.any():
                    return

    def linearise(self) -> None:
        """Compute the Jacobians, the residuals and the curvature at the present β."""
        self._residuals = self._loss.linearise(self.parameters(self.coefficients))
        self._set_curvature()

    def parameters(self, coefficients: Tensor) -> Tensor:
        """θ_c = Σₐ D_ca βₐ, as (members, cells, parameters)."""
        return self._design @ self._prior.dense(coefficients)

    def step(self) -> Tensor:
        """The whole step Δβ from the present β."""
        prior_gradient = self.coefficients / self._widths() ** 2
        return self._solve(self._gradient(self._residuals) - prior_gradient[..., None])[:, 0]

    def measured(self) -> Tensor:
        """γⱼ = 1 − [(σHσ + 1)⁻¹]ⱼⱼ: 1 for a coefficient that the data fix, and 0 for one that they leave open.

        The diagonal is Hutchinson's estimate ⟨ξⱼ [(σHσ + 1)⁻¹ ξ]ⱼ⟩ over the probes. A sum γ of these has an error under
        √(2γ/K).
        """
        return 1 - (self._probes * self._inverse_times(self._probes)).mean(2)

    def refit(self, changes: Tensor) -> Tensor:
        """How the minimum moves if the residuals change: δβ = (H + σ⁻²)⁻¹ Σ_c (D_c ⊗ J_c)ᵀ δr_c.

        Args:
            changes: δr, as (members, cells, n, cases).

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
        return self._solve(centres / self._widths()[..., None])

    def _widths(self) -> Tensor:
        return self._prior.widths().to(self.coefficients.dtype)

    def _gradient(self, residuals: Tensor) -> Tensor:
        """Σ_c (D_c ⊗ J_c)ᵀ r_c, as (members, coefficients, cases)."""
        by_term = torch.einsum("ct,mcpk->mtpk", self._design, self._loss.jacobian.mT @ residuals)
        return by_term[:, self._prior.term, self._prior.parameter]

    def _solve(self, gradient: Tensor) -> Tensor:
        """(H + σ⁻²)⁻¹ times (members, coefficients, cases) columns, as (members, cases, coefficients)."""
        widths = self._widths()[..., None]
        return (self._inverse_times(gradient * widths) * widths).mT

    def _inverse_times(self, columns: Tensor) -> Tensor:
        """(σHσ + 1)⁻¹ times the columns. That matrix is well conditioned however narrow the prior is."""
        if self._cholesky is None:
            self._cholesky = self._factor()
        half = torch.linalg.solve_triangular(self._cholesky, columns.to(self._precision), upper=False)
        solution: Tensor = torch.linalg.solve_triangular(self._cholesky.mT, half, upper=True)
        return solution.to(columns.dtype)

    def _factor(self) -> Tensor:
        """The Cholesky factor of σHσ + 1. Once σHσ is so large that its rounding rivals the 1, float64 takes over."""
        widths = self._prior.widths().to(self._precision)
        matrix = (self._curvature * widths[:, None]).mul_(widths[..., None])
        diagonal = matrix.diagonal(dim1=1, dim2=2).add_(1)
        factor, failed = torch.linalg.cholesky_ex(matrix.mT)  # Transposed, it is in LAPACK's order.
        if self._precision == torch.float32 and (failed.any() | (diagonal.max() > _SINGLE_PRECISION_REACH)):
            self._precision = torch.float64
            self._set_curvature()
            return self._factor()
        return cast(Tensor, factor.masked_fill_(failed[:, None, None] > 0, torch.nan))

    def _set_curvature(self) -> None:
        """H = Σ_c D_c D_cᵀ ⊗ J_cᵀ J_c, for the trained coefficients alone and one term's rows at a time."""
        jacobian, design = self._loss.jacobian.to(self._precision), self._design.to(self._precision)
        squares, prior, blocks = jacobian.mT @ jacobian, self._prior, []
        columns = prior.term * prior.shape[1] + prior.parameter
        for column, own in zip(design.T, prior.parameter.split(prior.counts), strict=True):
            block = torch.einsum("ct,mcpq->mptq", design * column[:, None], squares.index_select(2, own))
            blocks.append(block.flatten(2).gather(2, columns.expand(*block.shape[:2], -1)))
        self._curvature = torch.cat(blocks, 1)
        self._cholesky = None

    def _line_search(self, step: Tensor, widths: Tensor) -> Tensor:
        """Move each member by the largest fraction of `step` that lowers its loss, and return that move."""
        start, pending = self.coefficients, step.any(dim=1)
        before = _objective(self._residuals, start / widths)
        for fraction in constants.STEP_FRACTIONS:
            trial = start + fraction * step
            residuals = self._loss.residuals(self.parameters(trial))
            better = pending & (_objective(residuals, trial / widths) < before)
            self.coefficients = torch.where(better[:, None], trial, self.coefficients)
            self._residuals = torch.where(better[:, None, None, None], residuals, self._residuals)
            pending &= ~better
            if not pending.any():
                break
        return self.coefficients - start

    def _inflate_noise(self) -> None:
        """Where the flow cannot match a cell within its noise, scale that noise by √(χ²/freedom)."""
        factors = (_chi2(self._residuals) / self._loss.freedom).clamp(min=1).sqrt()[..., None, None]
        self._loss.inflate(factors)
        self._residuals = self._residuals / factors
        self._set_curvature()

    def _record(self) -> None:
        self.history.append(_chi2(self._residuals).sum(1) / self._loss.freedom.sum(1))


def _chi2(residuals: Tensor) -> Tensor:
    """|r_c|², as (members, cells)."""
    return residuals.square().sum((2, 3))


def _objective(residuals: Tensor, standardised: Tensor) -> Tensor:
    """Σ_c |r_c|² + Σⱼ (βⱼ/σⱼ)², for each member."""
    return _chi2(residuals).sum(1) + standardised.square().sum(1)
