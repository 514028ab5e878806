"""ABCDnn's prediction as stored events, and the histogram of any observable with its uncertainties."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy import sparse

from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, length, take, weights
from coffea_abcdnn.core.covariance import eigen_variations, unseen_event_variances
from coffea_abcdnn.core.nuisance import EXTRAPOLATION, Nuisance, Shift
from coffea_abcdnn.core.prediction import Shape
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.flow.preprocessor import Preprocessor

__all__ = ["EnsembleShape", "Images", "VariedEvents"]

_LEAST_VARIANCE = 0.1  # of the source's own, which is kept however much noise is subtracted


@dataclass(frozen=True)
class Images:
    """Events in the flow's coordinates, where half precision blurs them by 0.001σ and cannot make them unphysical.

    Attributes:
        features: The names of the flow's features, in its order.
        points: The float16 coordinates, as (events, features).
        preprocessor: The map from those to the features.
    """

    features: tuple[str, ...]
    points: Array
    preprocessor: Preprocessor

    @cached_property
    def table(self) -> Columns:
        """The features."""
        return dict(zip(self.features, self.preprocessor.inverse(self.points), strict=True))


@dataclass(frozen=True)
class VariedEvents:
    """Variations of the prediction, each a run of the nominal rows that was morphed again with changed parameters.

    Attributes:
        events: The runs' weights on any scale, and any other columns that differ from the nominal rows'. The runs are
            equally long, and follow one another.
        starts: Each run's first nominal row.
        gain: The change was multiplied by this, and its effect is divided by it: the effect grows faster than the
            noise of the events that cross bin edges.
        images: The runs' features, if they moved and are not among `events`.
    """

    events: Columns
    starts: Array
    gain: float
    images: Images | None = None

    def shifts(self, binning: Binning, nominal: Columns, index: Array) -> tuple[Floats, Floats]:
        """Each variation's histogram less that of its own rows of the `nominal` events, whose bins are `index`.

        Returns:
            The (variations, bins) shifts, and the part of their variance that is only the noise of crossing events.
        """
        count, changed = len(self.starts), self.events | (self.images.table if self.images else {})
        rows = (self.starts[:, None] + np.arange(length(changed) // count)).ravel()
        wanted = [binning.observable] if isinstance(binning.observable, str) else nominal
        same = {name: nominal[name][rows] for name in wanted if name not in changed}
        before, after = index[rows].reshape(count, -1), binning.index(same | changed).reshape(count, -1)
        shifts, noise = np.zeros((count, binning.size)), np.zeros(binning.size)
        for number, run in enumerate(rows.reshape(count, -1)):
            old, new = (
                nominal[WEIGHT][run].astype(np.float64),
                changed[WEIGHT].reshape(count, -1)[number].astype(np.float64),
            )
            old, new, ends = old / old.sum(), new / new.sum(), (before[number], after[number])
            shifts[number] = np.bincount(ends[1], new, binning.size) - np.bincount(ends[0], old, binning.size)
            crossed = np.flatnonzero(ends[0] != ends[1])
            noise += sum(np.bincount(bins[crossed], old[crossed] ** 2, binning.size) for bins in ends)
        return shifts / self.gain, noise / count / self.gain**2


@dataclass(frozen=True)
class EnsembleShape(Shape):
    """The events of all members, and their variations.

    Attributes:
        table: Equally many rows for each member, one member after another.
        sources: The number of each row's source event.
        members: The size of the ensemble.
        moves: False if the rows are the source events themselves, with new weights.
        statistical: A variation for each bootstrap replica.
        extrapolation: A variation for each draw from the prior.
        alternative: Events predicted from the data alone. Their distance from the nominal is an uncertainty.
        retrained: Only in a result of format 1, which has no responses: a variation for each normalisation.
        shifted: Likewise: the corrected simulation for each shift, up and down.
        unseen_events: How many more source events each bin's variance allows for. Format 1 had none.
    """

    table: Columns
    sources: Array
    members: int
    moves: bool
    statistical: VariedEvents
    extrapolation: VariedEvents
    alternative: Columns | None = None
    retrained: Mapping[str, VariedEvents] = field(default_factory=dict)
    shifted: Mapping[str, tuple[Columns, Columns]] = field(default_factory=dict)
    unseen_events: int = 1

    def events(self) -> Columns:
        """All rows; or, if events are only weighted, each source event once with the sum of its weights."""
        if self.moves:
            return self.table
        _, first, inverse = np.unique(self.sources, return_index=True, return_inverse=True)
        return {**take(self.table, first), WEIGHT: np.bincount(inverse, weights(self.table))}

    def template(self, binning: Binning) -> Template:
        """The histogram at unit area, with its uncertainties.

        The statistical covariance is that of the bootstrap replicas plus that of the members' mean. The bin variances
        are the source events' own, less the sampling noise that those covariances and the extrapolation's already hold.
        """
        index, weight = binning.index(self.table), weights(self.table)
        weight = weight / weight.sum()
        values = np.bincount(index, weight, binning.size).astype(np.float64)
        # One source event reaches a bin through several members, and fluctuates as one.
        by_source = sparse.csr_array((weight, (self.sources, index)), (self.sources.max() + 1, binning.size))
        own = np.bincount(by_source.indices, by_source.data**2, binning.size).astype(np.float64)

        replicas, replica_noise = self.statistical.shifts(binning, self.table, index)
        of_members, member_noise = self._member_covariance(index, weight, own)
        draws, draw_noise = self.extrapolation.shifts(binning, self.table, index)
        modes, rest = eigen_variations(_covariance(draws))
        variances = (own + rest - replica_noise - member_noise - draw_noise).clip(min=_LEAST_VARIANCE * own)
        variances += self.unseen_events * unseen_event_variances(values, own)

        shapes = {EXTRAPOLATION.component(rank): mode for rank, mode in enumerate(modes)}
        for name, varied in self.retrained.items():
            shapes[Nuisance.systematic(name)] = varied.shifts(binning, self.table, index)[0].mean(axis=0)
        for name, (up, down) in self.shifted.items():
            shapes[Nuisance.systematic(name)] = (_unit_area(binning, up) - _unit_area(binning, down)) / 2
        if self.alternative is not None:
            shapes[EXTRAPOLATION] = _unit_area(binning, self.alternative) - values
        return Template(
            binning.edges,
            values,
            variances,
            {nuisance: Shift.symmetric(shape) for nuisance, shape in shapes.items()},
            stat_covariance=_covariance(replicas) + of_members,
            replicas=len(replicas),
        )

    def _member_covariance(self, index: Array, weight: Floats, source_variances: Floats) -> tuple[Floats, Floats]:
        """The covariance of the members' mean, and the part of its diagonal that is only their differing rows."""
        bins, count = len(source_variances), self.members
        if count == 1:
            return np.zeros((bins, bins)), np.zeros(bins)
        member_and_bin = np.repeat(np.arange(count), len(index) // count) * bins + index
        histograms = np.bincount(member_and_bin, weight, count * bins).reshape(count, bins)
        noise = (count * np.bincount(index, weight**2, bins) - source_variances).clip(min=0) / (count - 1)
        return count * _covariance(histograms), noise


def _covariance(rows: Array) -> Floats:
    return np.atleast_2d(np.cov(rows, rowvar=False))


def _unit_area(binning: Binning, table: Columns) -> Floats:
    histogram = binning.fill(table)
    return histogram.values / histogram.total
