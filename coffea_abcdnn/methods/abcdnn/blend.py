"""A prediction that is part moved events and part reweighted ones. Their disagreement is an uncertainty."""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.binning import thinned
from coffea_abcdnn.core.columns import WEIGHT, Columns, Floats, concatenate, weights
from coffea_abcdnn.core.covariance import eigen_variations
from coffea_abcdnn.core.nuisance import EXTRAPOLATION, Shift
from coffea_abcdnn.core.prediction import Response, Shape
from coffea_abcdnn.core.smooth import numbers_its_bins, smooth_modes, variables_of
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.flow import constants

__all__ = ["BlendedResponse", "BlendedShape", "blended"]

_LEAST_CONTENT = 1e-4  # of the total: in an emptier bin a relative difference is noise


@dataclass(frozen=True)
class BlendedShape(Shape):
    """(1 − λ) times one shape plus λ times another.

    Attributes:
        moved: The flows' shape.
        weighted: That of the reweighted events.
        share: λ.
    """

    moved: Shape
    weighted: Shape
    share: float

    def events(self) -> Columns:
        """The moved events and then the reweighted ones, in the former's precision."""
        if self.share == 1:
            return self.weighted.events()
        moved, weighted = self.moved.events(), self.weighted.events()
        parts = [
            {name: table[name].astype(values.dtype, copy=False) for name, values in moved.items() if name in table}
            | {WEIGHT: (weights(table) * (share / weights(table).sum())).astype(np.float32)}
            for table, share in ((moved, 1 - self.share), (weighted, self.share))
        ]
        return concatenate(parts)

    def template(self, binning: Binning) -> Template:
        """The histogram at unit area. Both parts come from the same data, so their covariances are averaged.

        Their difference d is scaled by √(λ(1 − λ)), the spread of a choice between them, with λ at most 0.8. It is the
        nuisance parameter `extrapolation`. Where two models differ, both may also be wrong in other ways, so a smooth
        random function of 0.6 times that size joins `extrapolation_k`.
        """
        moved, weighted = (each.template(binning) for each in (self.moved, self.weighted))

        def mean(first: Floats, second: Floats) -> Floats:
            return (1 - self.share) * first + self.share * second

        assert moved.stat_covariance is not None
        assert weighted.stat_covariance is not None
        values = mean(moved.values, weighted.values)
        doubted = min(self.share, constants.LARGEST_SHARE)
        disagreement = np.sqrt(doubted * (1 - doubted)) * (weighted.values - moved.values)
        others = self._like(disagreement, values, binning)
        modes, rest = eigen_variations(mean(_shape_covariance(moved), _shape_covariance(weighted)) + others.T @ others)
        shifts = {EXTRAPOLATION: disagreement} | {EXTRAPOLATION.component(k): mode for k, mode in enumerate(modes)}
        return Template(
            binning.edges,
            values,
            mean(moved.variances, weighted.variances) + rest,
            {nuisance: Shift.symmetric(shift) for nuisance, shift in shifts.items()},
            stat_covariance=mean(moved.stat_covariance, weighted.stat_covariance),
            replicas=moved.replicas + weighted.replicas,
        )

    def _like(self, shift: Floats, values: Floats, binning: Binning) -> Floats:
        """The terms of a smooth random function, whose relative size is a part of that of `shift`."""
        sample = thinned(self.weighted.events())
        modes = smooth_modes(
            values, binning, sample if numbers_its_bins(binning, sample) else None, variables_of(sample)
        )
        metric = 1 / values.clip(min=_LEAST_CONTENT)
        wanted, found = shift**2 @ metric, (modes**2 @ metric).sum()
        return np.asarray(modes * constants.OTHER_DISAGREEMENT * np.sqrt(wanted / max(found, 1e-12)), np.float64)


@dataclass(frozen=True)
class BlendedResponse(Response):
    """The response of a `BlendedShape`, at a fixed share λ. The attributes are as there."""

    moved: Response
    weighted: Response
    share: float

    @property
    def total(self) -> float:
        """The change of the yield, which both parts share."""
        return self.moved.total

    def change(self, binning: Binning) -> Template:
        """The change of each bin, and the variance of its numerical noise."""
        moved, weighted = (
            self.moved.change(binning).scaled(1 - self.share),
            self.weighted.change(binning).scaled(self.share),
        )
        return Template(binning.edges, moved.values + weighted.values, moved.variances + weighted.variances)


def blended(moved: Shape | None, weighted: Shape | None, share: float) -> Shape:
    """The shape with the `weighted` events at this `share`. A part with no share may be None."""
    if moved and weighted and share:
        return BlendedShape(moved, weighted, share)
    shape = weighted if share else moved
    assert shape is not None
    return shape


def _shape_covariance(template: Template) -> Floats:
    shifts = np.reshape([shift.linear for shift in template.shapes.values()], (-1, len(template.values)))
    return np.asarray(shifts.T @ shifts, np.float64)
