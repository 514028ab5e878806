"""The simplest shape, and ways to look a template's variations up by name."""

from dataclasses import dataclass

import numpy as np

from coffea_abcdnn.core.nuisance import Rate, yield_statistics
from coffea_abcdnn.core.prediction import Shape, Yield
from coffea_abcdnn.storage.schema import register


@dataclass(frozen=True)
class EventShape(Shape):
    """Independent weighted events, uncertain by their own statistics alone."""

    table: dict

    def events(self):
        return self.table

    def template(self, binning):
        return binning.fill(self.table)


register("toy_events", EventShape)


def counted_yield(value, relative_error):
    return Yield(value, {yield_statistics(): Rate.symmetric(relative_error)})


def replica_covariance(replicas, total):
    return np.atleast_2d(np.cov(replicas * (total / replicas.sum(axis=1, keepdims=True)), rowvar=False))


def shapes_of(template):
    return {nuisance.name: shift.linear for nuisance, shift in template.shapes.items()}


def shifts_of(template):
    return {nuisance.name: shift for nuisance, shift in template.shifts().items()}


def rates_of(template):
    return {nuisance.name: rate.relative for nuisance, rate in template.rates.items()}
