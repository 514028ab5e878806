"""What each control region holds: its data, the model fitted to them, and any signal."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from coffea_abcdnn.core.binning import default_binning, thinned
from coffea_abcdnn.core.columns import Columns, Floats, concatenate, length, scaled, take, weights
from coffea_abcdnn.core.nuisance import Nuisance, Rate
from coffea_abcdnn.core.prediction import Estimate
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.core.template import Binning, Template

__all__ = ["ControlRegion", "control_rates", "control_regions", "covering", "split"]

_PEAK = 0.68  # the share of a signal that counts as its peak
_MOST_OUTSIDE = 0.1  # the share of events beyond a binning's range at which a plot needs other bins


@dataclass(frozen=True)
class ControlRegion:
    """`histograms[feature]` holds "data", and "background", "fitted" and "source" where they exist.

    The last two have the total of the data less the background. `signals` are yields. `integers` are the controls
    that are whole numbers in its data. `peaks` has each signal's `contamination`.
    """

    label: str
    cell: int
    data: float
    background: float
    signals: Mapping[str, float]
    histograms: Mapping[str, Mapping[str, Template]]
    integers: tuple[str, ...] = ()
    peaks: Mapping[str, float] = field(default_factory=dict)

    @property
    def contamination(self) -> dict[str, float]:
        """Each signal as a share of the data that the method learns from, where it peaks in the fit observable."""
        learned = max(self.data - self.background, 1.0)
        return {name: self.peaks.get(name, signal / learned) for name, signal in self.signals.items()}


def split(table: Columns, regions: Regions, groups: Mapping[str, tuple[int, ...]]) -> dict[str, Columns]:
    """The rows in each named group of cells."""
    cells = regions.cells(table)
    return {name: take(table, np.flatnonzero(np.isin(cells, group))) for name, group in groups.items()}


def covering(binning: Binning, *samples: Columns) -> Binning:
    """The binning itself if it spans each sample, and otherwise bins that span them all."""
    if binning.unrolled:
        return binning
    thin = [thinned(sample, 10_000) for sample in samples if length(sample)]
    values = [binning.values(sample) for sample in thin]
    # The outer bins may hold a spike on purpose, so ask about the values and not about the events.
    outside = (np.mean((u < binning.edges[0]) | (u > binning.edges[-1])) for u in map(np.unique, values))
    if max(outside, default=0) <= _MOST_OUTSIDE or len(np.unique(np.concatenate(values))) <= 2 * binning.size:
        return binning
    pooled = {
        binning.name: np.concatenate(values),
        "weight": np.concatenate([np.full(len(v), 1 / len(v)) for v in values]),
    }
    return Binning(binning.observable, default_binning(binning.name, pooled).edges, binning.label)


def control_regions(
    estimate: Estimate, samples: Samples, regions: Regions, binnings: Mapping[str, Binning], observable: str
) -> tuple[ControlRegion, ...]:
    groups = {regions.label(cell): (cell,) for cell in regions.control}
    data = split(samples.data, regions, groups)
    tables = [scaled(background.events, 1.0) for background in samples.backgrounds.values()]
    background = split(concatenate(tables), regions, groups) if tables else {}
    signals = {name: split(table, regions, groups) for name, table in samples.signals.items()}
    predicted = [thinned(prediction.shape.events(), 10_000) for prediction in estimate.predictions.values()]
    binnings = {name: covering(binning, *data.values(), *predicted) for name, binning in binnings.items()}
    source = {name: binning.fill(estimate.source) for name, binning in binnings.items()} if estimate.source else {}

    def histograms(label: str, name: str, target: float) -> dict[str, Template]:
        binning = binnings[name]
        counted = {
            kind: binning.fill(parts[label]) for kind, parts in (("data", data), ("background", background)) if parts
        }
        models = {"fitted": binning.fill(estimate.fitted[label])} if label in estimate.fitted else {}
        models |= {"source": source[name]} if source else {}
        return counted | {kind: each.scaled(target / each.total) for kind, each in models.items() if each.total > 0}

    def region(label: str, cell: int) -> ControlRegion:
        count, known = (float(weights(parts.get(label, {})).sum()) for parts in (data, background))
        yields = {name: float(weights(parts[label]).sum()) for name, parts in signals.items()}
        filled = {name: histograms(label, name, count - known) for name in binnings}
        integers = tuple(name for name in regions.edges if np.all(np.modf(data[label][name])[0] == 0))
        counted = filled[observable]
        learned = counted["data"].values - (counted["background"].values if background else 0)
        peaks = {
            name: _at_peak(binnings[observable].fill(parts[label]).values, learned) for name, parts in signals.items()
        }
        return ControlRegion(label, cell, count, known, yields, filled, integers, peaks)

    return tuple(region(label, cell) for label, (cell,) in groups.items())


def control_rates(samples: Samples, regions: Regions) -> dict[str, dict[Nuisance, Rate]]:
    """Each nuisance parameter's factors on each signal's Σ s/N, over the control regions with the data N."""
    counts = np.bincount(regions.cells(samples.data) + 1, weights(samples.data), regions.size + 1)[1:]
    inverse = np.zeros(regions.size + 1)  # The last entry is for events in no cell.
    inverse[list(regions.control)] = 1 / counts[list(regions.control)].clip(min=1)
    rates: dict[str, dict[Nuisance, Rate]] = {}
    for name in samples.signals.keys() & samples.variations.keys():
        events, variations = samples.signals[name], samples.variations[name]
        factors = inverse[regions.cells(events)]
        if (nominal := weights(events) @ factors) > 0:
            rates[name] = dict(variations.rates)
            for nuisance in (*variations.weights, *variations.shifts):
                moved, sides = nuisance in variations.shifts, variations.varied(events, nuisance)
                sums = (weights(side) @ (inverse[regions.cells(side)] if moved else factors) for side in sides)
                rates[name][nuisance] = Rate(*(float(each / nominal) for each in sums))
    return rates


def _at_peak(signal: Floats, data: Floats) -> float:
    """Signal over data, in the bins where that ratio is highest and that hold 68% of the signal."""
    order = np.argsort(-signal / data.clip(min=1), kind="stable")
    peak = order[: 1 + np.argmax(np.cumsum(signal[order]) >= _PEAK * signal.sum())]
    return float(signal[peak].sum() / max(data[peak].sum(), 1))
