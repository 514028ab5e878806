"""Event weights that turn the control cells' real events into any cell k, from a `DensityRatio`.

    w_k(x, c) = α_kc exp η_k(x) / Σ_c' α_kc' exp η_c'(x)        for an event x of cell c

This is right for any α > 0, if η is. With α = 1 all cells are pooled, which gives the least noise. But whatever η
misses of the difference between c and k stays in the prediction, so far cells count less: α_kc = 1 / (1 + ε² N_c d²),
where d² is the variance of η_k − η_c in cell k. That weighs each cell by its inverse squared error, 1/N_c + (ε d)².
"""

from dataclasses import dataclass, replace

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats, effective_size
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.density_ratio import DensityRatio, RatioFit, softmax

__all__ = ["Reweighter", "overlap", "truncated"]


@dataclass(frozen=True)
class Reweighter:
    """The weights for some cells.

    Attributes:
        ratio: η.
        cells: The cells k.
        log_sources: ln α, as (cells k, control cells).
        distances: The least d of each, in standard deviations.
        log_caps: The largest ln w_k.
        log_sums: ln Σ w_k over the fitted events, with their own weights.
    """

    ratio: DensityRatio
    cells: Array
    log_sources: Array
    distances: Floats
    log_caps: Array
    log_sums: Array

    @classmethod
    def of(cls, fit: RatioFit, cells: Array, mismodelling: float) -> "Reweighter":
        """Choose α, and normalise.

        Args:
            fit: The density ratio, and the events that will be weighted.
            cells: The cells k.
            mismodelling: ε, the share of a difference between two cells that η is expected to miss.

        Returns:
            The reweighter.
        """
        ratio, events = fit.ratio, fit.events
        logits, weight = ratio.logits(fit.functions), events.weights.astype(np.float64)
        sizes = np.array([effective_size(weight[events.cells == cell]) for cell in ratio.control])
        zeros, pooled = np.zeros(len(cells)), softmax(logits[ratio.control])[1]
        squares = np.empty((len(cells), len(sizes)))
        for number, cell in enumerate(cells):
            shares = abs(weight) * truncated(logits[cell] - pooled)
            shares, gaps = (shares / shares.sum()).astype(np.float32), logits[cell] - logits[ratio.control]
            squares[number] = np.square(gaps - (gaps @ shares)[:, None]) @ shares
        sources = -np.log1p(mismodelling**2 * sizes * squares).astype(np.float32)
        bare = cls(ratio, cells, sources, np.sqrt(squares.min(axis=1)), zeros + np.inf, zeros)
        logs = bare._log_weights(logits, events.cells)
        caps = np.array([_log_cap(each) for each in logs])
        sums = np.exp(np.minimum(logs - caps[:, None], 0)) @ weight
        return replace(bare, log_caps=caps, log_sums=caps + np.log(sums.clip(min=1e-300)))

    def weights(self, functions: Array, origins: Array) -> Floats:
        """w_k as (cells k, events). Times the fitted events' own weights, each row sums to 1.

        Args:
            functions: φ, as (functions, events).
            origins: Each event's control cell.
        """
        return np.asarray(np.exp(self._log_weights(self.ratio.logits(functions), origins) - self.log_sums[:, None]))

    def sources(self, functions: Array) -> Array:
        """q_kc = α_kc exp η_c / Σ α exp η, as (cells k, control cells, events). δ ln w_k is δη_k − Σ q_kc δη_c."""
        logits = self.ratio.logits(functions)[self.ratio.control]
        return np.array([softmax(logits + each[:, None])[0] for each in self.log_sources])

    def log_changes(self, parameters: Array, functions: Array, sources: Array) -> Array:
        """δ ln w_k as (cells k, events), for δΘ (`parameters`), the events' φ (`functions`) and their `sources` q."""
        logits = parameters @ functions
        return np.asarray(logits[self.cells] - np.einsum("kcn,cn->kn", sources, logits[self.ratio.control]))

    def _log_weights(self, logits: Array, origins: Array) -> Floats:
        control, labels = logits[self.ratio.control], np.searchsorted(self.ratio.control, origins)
        pairs = zip(self.cells, self.log_sources, strict=True)
        logs = [own[labels] + logits[cell] - softmax(control + own[:, None])[1] for cell, own in pairs]
        return np.asarray(np.minimum(np.array(logs, np.float64), self.log_caps[:, None]))


def truncated(logs: Array) -> Floats:
    """Weights from their logarithms, on any scale, capped at √N times the mean that they had before."""
    return np.asarray(np.exp((logs.astype(np.float64) - _log_cap(logs)).clip(max=0)))


def overlap(weight: Floats) -> float:
    """From 1 to 0 as the effective share s of events with these factors falls: s² / (s² + s₀²).

    Where a few events carry all the weight, the cells do not overlap, and a density ratio says nothing.
    """
    share = effective_size(weight) / len(weight)
    return share**2 / (share**2 + constants.LEAST_OVERLAP**2)


def _log_cap(logs: Array) -> float:
    """ln(√N ⟨w⟩). Truncating there bounds the noise of one event, and its bias vanishes as N grows."""
    largest = float(logs.max())
    return largest + float(np.log(np.exp(logs - largest).mean(dtype=np.float64) * np.sqrt(len(logs))))
