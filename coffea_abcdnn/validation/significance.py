"""How unlikely a residual is, given a covariance that may itself be estimated from a few replicas."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from coffea_abcdnn.core.columns import Floats

__all__ = ["Significance", "quadratic_tail", "significance"]

_NOISE = 0.1  # the p-value above which a residual is taken for noise alone
_EXACT = 1e7  # degrees of freedom that stand for a known variance


@dataclass(frozen=True)
class Significance:
    """A sum of squares, its mean if the prediction is right, and its p-value."""

    statistic: float = 0.0
    expected: float = 0.0
    p_value: float = 1.0

    def real_excess(self, trials: int = 1) -> float:
        """The part of the statistic that noise does not explain.

        It fades out as the p-value, times the number of `trials`, nears 0.1. Without the fade,
        noise alone would widen half of all bands.
        """
        return max(0.0, self.statistic - self.expected) * max(0.0, 1 - self.p_value * trials / _NOISE) ** 2


def significance(residual: Floats, known: Floats, estimated: Floats | None = None, members: int = 0) -> Significance:
    """Test |residual|² against the covariance `known` + `estimated`, the latter from `members` replicas.

    No covariance is inverted, so a noisy one of low rank does no harm. Its eigenvalues are
    overdispersed and its trace is uncertain, and the null distribution allows for both.
    """
    strengths = np.linalg.eigvalsh(known if estimated is None else known + estimated).clip(min=0)
    statistic, expected = float(residual @ residual), float(strengths.sum())
    if statistic <= 1e-9 * expected or expected <= 0:
        return Significance()
    freedom = _EXACT
    if estimated is not None and (squares := float(np.square(estimated).sum())) > 0:
        dof, trace = max(members - 1, 2), float(np.trace(estimated))
        unbiased = max(dof * (dof * squares - trace**2) / ((dof + 2) * (dof - 1)), trace**2 / len(residual))
        scatter = strengths - strengths.mean()
        if (dispersion := float(scatter @ scatter)) > 0:
            strengths = strengths.mean() + scatter * math.sqrt(np.clip(1 - (squares - unbiased) / dispersion, 0, 1))
        freedom = min(_EXACT, (members - 1) * expected**2 / unbiased)
    return Significance(statistic, expected, quadratic_tail(strengths, statistic, freedom))


def quadratic_tail(strengths: Floats, value: float, freedom: float = _EXACT) -> float:
    """P(Σ λᵢ χ²₁ > value · χ²_f / f) by the saddlepoint method, good to a few percent far into the tail."""
    scales = np.r_[strengths, -value / freedom] / strengths.max()
    counts = np.r_[np.ones(len(strengths)), freedom]
    inside = 0.5 * (1 - 1e-15)
    saddle = brentq(lambda s: counts @ (scales / (1 - 2 * s * scales)), inside / scales[-1], inside, maxiter=500)
    signed = math.copysign(math.sqrt(max(0.0, counts @ np.log1p(-2 * saddle * scales))), saddle)
    if abs(signed) < 1e-4:  # at the mean, where the formula is 0/0
        return 0.5 - (counts @ scales**3) / (3 * math.sqrt(math.pi) * (counts @ scales**2) ** 1.5)  # type: ignore[no-any-return]
    curvature = saddle * math.sqrt(2 * counts @ np.square(scales / (1 - 2 * saddle * scales)))
    return 0.5 * math.erfc((signed + math.log(curvature / signed) / signed) / math.sqrt(2))
