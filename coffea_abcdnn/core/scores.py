"""Normal scores: a scale for any variable that does not depend on its units, or on whether it is x or ln x."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from coffea_abcdnn.core.columns import Array, Floats

__all__ = ["NormalScores"]

_FRACTIONS = np.array([NormalDist().cdf(score) for score in np.linspace(-3.5, 3.5, 71)])


@dataclass(frozen=True)
class NormalScores:
    """u(x) = Φ⁻¹(F(x)), for the distribution function F of a sample. Tied values share the middle of their ranks.

    Attributes:
        knots: Rising values of x, about 0.1 apart in u, out to ±3.5.
        scores: u at the knots. It is linear between them, and constant beyond.
    """

    knots: Floats
    scores: Floats

    @classmethod
    def of(cls, values: Array, weight: Array) -> "NormalScores":
        """The map for a sample.

        Args:
            values: x, for at least one event. Infinite values count as the largest finite ones.
            weight: The events' weights, whose signs are ignored.

        Returns:
            The map.
        """
        distinct, inverse = np.unique(_finite(values), return_inverse=True)
        shares = np.bincount(inverse, abs(weight)) / abs(weight).sum(dtype=np.float64)
        reached = np.cumsum(shares)
        chosen = np.searchsorted(reached, _FRACTIONS).clip(max=len(distinct) - 1)
        # A tie's neighbours are knots too, or the events beside a default such as −999 would all get one score.
        tied = chosen[shares[chosen] > 2 / len(values)]
        chosen = np.unique(np.r_[chosen, tied - 1, tied + 1].clip(0, len(distinct) - 1))
        middles = (reached - shares / 2)[chosen].clip(_FRACTIONS[0], _FRACTIONS[-1])
        return cls(distinct[chosen], np.array([NormalDist().inv_cdf(middle) for middle in middles]))

    def __call__(self, values: Array) -> Floats:
        """u for each of `values`."""
        return np.asarray(np.interp(_finite(values), self.knots, self.scores), np.float64)


def _finite(values: Array) -> Floats:
    return np.asarray(values, np.float64).clip(-1e300, 1e300)
