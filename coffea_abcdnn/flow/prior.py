"""A Gaussian prior βⱼ ~ N(0, σⱼ²) on the coefficients, whose widths are learned from the control regions.

Coefficients of one family of design terms and one kind of network parameter form a group g. Their widths are
σⱼ = σⱼ⁰ √λ_g, with first guesses σⱼ⁰, and λ_g is set by the evidence (MacKay, 1992). What the data do not show is
shrunk away, and what they cannot rule out stays in the uncertainty.
"""

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.network import Layout

__all__ = ["Prior", "most_coefficients", "parameter_widths"]

_KINDS = 6  # three of the flow's parameters, by roughness, and the weight's three bands


def most_coefficients(features: int, events: float) -> int:
    """How many coefficients are trained. A step's cost is cubic in them, and a small sample measures few."""
    return int(min(1000 + 120 * features, 300 + events / 8))


def parameter_widths(layout: Layout, *, moves: bool = True, reweights: bool = True) -> Floats:
    """The first guess of each network parameter's width: the rougher its effect, the smaller. Zero fixes it."""
    flow = np.take(constants.FLOW_WIDTHS, layout.mode + layout.depth)
    weight = np.take(constants.WEIGHT_WIDTHS, layout.band) * (1 if moves else constants.WEIGHT_WIDTHS_ALONE)
    return np.asarray(np.r_[flow * moves, weight * reweights], np.float64)


class Prior:
    """The prior of each member of a batch.

    Attributes:
        term: For each trained coefficient, its term of the design. The other coefficients stay zero.
        parameter: For each, its parameter of the network.
        shape: The numbers of terms and of parameters.
        counts: How many coefficients of each term are trained. They come in the terms' order.
    """

    def __init__(
        self, design: Design, layout: Layout, widths: Floats, most: int, members: int, device: torch.device
    ) -> None:
        """σ⁰ is the term's width in `design` times the parameter's in `widths`. At most `most` are trained."""
        guesses = design.term_widths[:, None] * widths
        term, parameter = design.largest(guesses, most)
        kinds = np.r_[(layout.mode + layout.depth).clip(max=2), 3 + layout.band]
        self.term, self.parameter = torch.as_tensor(term, device=device), torch.as_tensor(parameter, device=device)
        self.shape, self.counts = guesses.shape, np.bincount(term, minlength=len(guesses)).tolist()
        self._guess = torch.as_tensor(guesses[term, parameter], device=device)
        self._group = torch.as_tensor(design.families[term] * _KINDS + kinds[parameter], device=device)
        self._interactions = design.interactions
        self._factors = torch.ones(members, len(design.widths), _KINDS, dtype=torch.float64, device=device)
        self._in_group = (self._group[:, None] == torch.arange(self._factors[0].numel(), device=device)).double()

    def widths(self) -> Tensor:
        """σ, as (members, coefficients).

        An interaction's λ is multiplied by the smaller λ of its two lines: two controls can act together only as
        much as each of them matters.
        """
        factors = self._factors.clone()
        for family, (first, second) in self._interactions.items():
            factors[:, family] *= torch.minimum(factors[:, first], factors[:, second])
        return self._guess * factors.flatten(1)[:, self._group].sqrt()

    def update(self, standardised: Tensor, measured: Tensor, active: Tensor) -> None:
        """One step of MacKay's fixed-point iteration: λ ← (λ Σⱼ (βⱼ/σⱼ)² + κ√λ) / (Σⱼ γⱼ + κ√λ), summed over a group.

        The terms κ√λ come from the hyperprior exp(−κ√λ − κ/√λ), which keeps a group that nothing measures at λ = 1.
        κ is 1. For an interaction it is larger, and all kinds of parameter are summed together.

        Args:
            standardised: β/σ, as (members, coefficients).
            measured: γ = 1 − (posterior variance)/σ²: how far the data fix each coefficient.
            active: The members to update.
        """
        sums = (each.double() @ self._in_group for each in (standardised**2, measured))
        squares, counts = (each.view_as(self._factors).clamp(min=0) for each in sums)
        hyperprior = self._factors.sqrt()
        for family in self._interactions:
            squares[:, family], counts[:, family] = squares[:, family].sum(1, True), counts[:, family].sum(1, True)
            hyperprior[:, family] *= constants.INTERACTION_FIRMNESS
        updated = (self._factors * squares + hyperprior) / (counts + hyperprior)
        self._factors = torch.where(active[:, None, None], updated, self._factors)

    def dense(self, coefficients: Tensor) -> Tensor:
        """(..., terms, parameters), from the (..., coefficients) that are trained."""
        dense = coefficients.new_zeros(*coefficients.shape[:-1], *self.shape)
        dense[..., self.term, self.parameter] = coefficients
        return dense
