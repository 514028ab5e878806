"""A Gaussian prior on the parameters, whose widths are learned from the control regions.

Each family of terms and kind of parameter has one width, set by the evidence (MacKay, 1992). What the
data do not show is shrunk away, and what they cannot rule out stays in the uncertainty.
"""

import numpy as np
import torch
from torch import Tensor

from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.network import Layout

__all__ = ["Prior", "most_coefficients"]

_KINDS = 6
_WEIGHTS_ALONE = 20.0  # how much wider the weight's prior starts when there is no flow to share the work
_TIE_FIRMNESS = 8.0  # the evidence, in measured parameters, that it takes to move an interaction's size


def most_coefficients(features: int, events: float) -> int:
    """A small sample measures few, whatever the number of features."""
    return int(min(1000 + 120 * features, 300 + events / 8))


class Prior:
    """`term` and `parameter` index the coefficients that are trained; the rest stay zero."""

    def __init__(
        self, design: Design, layout: Layout, transform: str, most: int, members: int, device: torch.device
    ) -> None:
        is_flow = np.arange(len(layout.width)) < len(layout.feature)
        factors = {"both": (1, 1), "morph": (1, 0), "reweight": (0, _WEIGHTS_ALONE)}[transform]
        widths = design.sizes[design.families, None] * layout.width * np.where(is_flow, *factors)
        # The cost of a step is cubic in the count, so the least expected coefficients go first.
        tied = np.isin(design.families, list(design.ties))
        reach = np.where(tied, 6, design.rows.std(axis=0).clip(max=1))
        reach[0] = 1
        expected = (widths * reach[:, None]).ravel()
        kept = np.sort(np.argsort(-expected, kind="stable")[: min(most, np.count_nonzero(expected))])
        term, parameter = np.divmod(kept, widths.shape[1])
        self.term, self.parameter = torch.as_tensor(term, device=device), torch.as_tensor(parameter, device=device)
        self._guess = torch.as_tensor(widths.ravel()[kept], device=device)
        self._group = torch.as_tensor(design.families[term] * _KINDS + layout.kind[parameter], device=device)
        self._ties = design.ties
        self._learned = torch.ones(members, len(design.sizes), _KINDS, dtype=torch.float64, device=device)

    def widths(self) -> Tensor:
        variances = self._learned.clone()
        for family, (first, second) in self._ties.items():
            variances[:, family] *= torch.minimum(variances[:, first], variances[:, second])
        return self._guess * variances.flatten(1)[:, self._group].sqrt()

    def learn(self, standardised: Tensor, measured: Tensor, active: Tensor) -> None:
        """One fixed-point step, from each coefficient over its width and the share of it that the data fix."""
        members = torch.nn.functional.one_hot(self._group, self._learned[0].numel()).double()
        squares, counts = ((each @ members).view_as(self._learned) for each in (standardised**2, measured))
        # An exponential hyperprior on each width keeps one that nothing measures at its first guess.
        pull = self._learned.sqrt()
        for family in self._ties:
            squares[:, family], counts[:, family] = squares[:, family].sum(1, True), counts[:, family].sum(1, True)
            pull[:, family] *= _TIE_FIRMNESS
        learned = (self._learned * squares + pull) / (counts + pull)
        self._learned = torch.where(active[:, None, None], learned, self._learned)
