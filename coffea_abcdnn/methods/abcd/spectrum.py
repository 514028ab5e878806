"""The yield along a lone control: a polynomial in ln(density), whose integrals match the nearest bins."""

from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.columns import Floats

__all__ = ["Quadrature", "Spectrum", "over_bin"]

_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(12)
_TAIL_STEPS, _ITERATIONS = 400, 25


class Quadrature(NamedTuple):
    """A bin's count is Σ weights × density(nodes)."""

    nodes: Floats
    weights: Floats


def over_bin(low: float, high: float) -> Quadrature:
    return Quadrature((high + low) / 2 + (high - low) / 2 * _NODES, (high - low) / 2 * _NODE_WEIGHTS)


class Spectrum:
    """Fitted to (trials, bins) counts, each trial apart. The first trial sets the bins' weights in all of them."""

    def __init__(self, bins: list[Quadrature], counts: Floats, degree: int) -> None:
        nodes, weights = (np.array(each) for each in zip(*bins, strict=True))
        self._centre, self._scale, self._degree = nodes.mean(), nodes.std(), degree
        powers, precision = self._powers(nodes), np.sqrt(counts[0])
        self._coefficients = np.zeros((len(counts), degree + 1))
        for _ in range(_ITERATIONS):
            parts = weights * np.exp(np.einsum("bnp,tp->tbn", powers, self._coefficients))
            slopes = np.einsum("tbn,bnp->tbp", parts / parts.sum(-1, keepdims=True), powers) * precision[:, None]
            residuals = np.nan_to_num(np.log(counts / parts.sum(-1))) * precision
            self._coefficients += np.einsum("tpb,tb->tp", np.linalg.pinv(slopes), residuals)

    def count(self, wanted: Quadrature) -> Floats:
        return np.asarray(np.exp(self._logs(wanted.nodes)) @ wanted.weights, np.float64)

    def tail(self, start: float, direction: int) -> Floats:
        """The count from `start` to infinity, or NaN if the density does not fall."""
        step = self._scale / 10
        logs = self._logs(start + direction * step * np.arange(_TAIL_STEPS + 1))
        # A parabola may turn up again, so the fall is never allowed to slow down.
        falls = np.minimum.accumulate(np.diff(logs), axis=-1)
        starts = np.exp((logs[:, :1] + falls.cumsum(-1) - falls).clip(max=300))
        pieces = starts * np.expm1(falls) / falls
        rest = starts[:, -1] * np.exp(falls[:, -1]) / -falls[:, -1]
        return np.where(falls[:, -1] < 0, step * (pieces.sum(-1) + rest), np.nan)

    def _powers(self, nodes: Floats) -> Floats:
        return np.asarray(((nodes - self._centre) / self._scale)[..., None] ** np.arange(self._degree + 1), np.float64)

    def _logs(self, nodes: Floats) -> Floats:
        return self._coefficients @ self._powers(nodes).T
