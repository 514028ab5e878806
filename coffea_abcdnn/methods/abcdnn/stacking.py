"""How much of the prediction is moved events and how much is reweighted ones: the held-out regions decide.

Each model predicts a held-out region's histograms, f by moving and r by weighting. The data d are fitted by
(1 − λ) f + λ r, in least squares, with a prior that leaves λ near a half where the data cannot tell.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from coffea_abcdnn.core.binning import thinned
from coffea_abcdnn.core.columns import Array, Columns, weights
from coffea_abcdnn.core.scores import NormalScores
from coffea_abcdnn.flow import constants

__all__ = ["Contest", "stacked_share"]

_FRACTIONS = np.r_[0.01, np.arange(1, 20) / 20, 0.99]
_LEAST_CONTENT = 1e-3  # of the total, in a bin's error
_ROWS = 200_000  # of each table: their noise is then below that of any held-out region that matters


class Contest(NamedTuple):
    """One held-out region's events: as the flows predict them, as the weights do, and as observed."""

    moved: Columns
    weighted: Columns
    observed: Columns


def stacked_share(contests: Sequence[Contest], features: Sequence[str]) -> float:
    """λ, the reweighted events' share.

    Args:
        contests: Each held-out region. With none, λ is the prior's mean.
        features: Each is compared, and so is the difference of each pair's normal scores.

    Returns:
        The posterior's mode, kept between 0 and the largest share that leaves the flows a voice.
    """
    values, errors = np.array([constants.SHARE_PRIOR, *(_measured(each, features) for each in contests)]).T
    return float(np.clip(np.average(values, weights=errors**-2.0), 0, constants.LARGEST_SHARE))


def _measured(contest: Contest, features: Sequence[str]) -> tuple[float, float]:
    """One region's λ = Σ g (d − f) / Σ g (r − f), with g = (r − f) / (r + f) in each bin, and its error.

    The observables share their events, so the noise is taken from each observed event's own sum of g. What neither
    model describes adds to the error: where both miss by more than they differ, the region cannot choose between them.
    """
    tables = [thinned(table, _ROWS) for table in contest]
    shares = [weights(table) / weights(table).sum() for table in tables]
    scores = {name: NormalScores.of(tables[-1][name], shares[-1]) for name in features}
    histograms, influence, freedom = [], np.zeros(len(shares[-1])), 0
    for values in zip(*(_observables(table, scores) for table in tables), strict=True):
        cuts = np.unique(np.quantile(values[-1], _FRACTIONS))
        bins = [np.searchsorted(cuts, each) for each in values]
        moved, weighted, observed = (np.bincount(*each, len(cuts) + 1) for each in zip(bins, shares, strict=True))
        errors = np.sqrt(((weighted + moved) / 2).clip(min=_LEAST_CONTENT))
        histograms.append([(weighted - moved) / errors, (observed - moved) / errors])
        influence, freedom = influence + ((weighted - moved) / errors**2)[bins[-1]], freedom + len(cuts)
    difference, residual = np.hstack(histograms)
    if not (apart := float(difference @ difference)):
        return 0.0, np.inf
    share = float(difference @ residual) / apart
    noise = constants.SHARE_NOISE_FACTOR * np.linalg.norm(shares[-1] * (influence - influence @ shares[-1])) / apart
    expected = constants.SHARE_NOISE_FACTOR**2 * freedom * shares[-1] @ shares[-1]
    misfit = max(0.0, np.square(residual - np.clip(share, 0, 1) * difference).sum() - expected)
    return share, float(np.sqrt(noise**2 + constants.SHARE_MISFIT**2 * misfit / apart + 1e-12))


def _observables(table: Columns, scores: dict[str, NormalScores]) -> Iterator[Array]:
    own = [score(table[name]) for name, score in scores.items()]
    yield from own
    yield from (first - second for first, second in itertools.combinations(own[: constants.FEW_FEATURES], 2))
