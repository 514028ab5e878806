"""Bins for an observable whose user gave none."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns, Floats, effective_size, length, take, weighted_quantiles, weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.spikes import spikes
from coffea_abcdnn.core.template import MAX_BINS, Binning, Observable

__all__ = ["default_binning", "merged_binning", "quantile_binning", "thinned"]

_MOST_BINS = 20
_LEAST_EVENTS = 10  # effective events in a bin, below which its error is far from Gaussian
_MOST_DEFAULTS = 4  # at one end
_BEYOND = 0.05  # the share of a signal outside the range that makes it worth extending
_TAILS = np.array([0.002, 0.995])


def thinned(table: Columns, rows: int = 50_000) -> Columns:
    """A fixed random subset, enough to find quantiles. A stride could beat with an ensemble's layout."""
    if length(table) <= rows:
        return table
    return take(table, np.sort(np.random.default_rng(0).choice(length(table), rows, replace=False)))


def default_binning(
    observable: Observable,
    table: Columns,
    *,
    bins: int | Sequence[float] | None = None,
    range: Sequence[float] | None = None,
    label: str = "",
    signals: Iterable[Columns] = (),
) -> Binning:
    """Complete what the user said about a binning, from predicted or control-region events.

    Left to itself it gives up to 20 bins with round edges, centred on the values of an integer. Defaults such as −999,
    at either end, get a bin of their own, and bins with under ten events are merged.

    Args:
        observable: A column's name, or a function of the columns.
        table: The events.
        bins: The edges, their number of bins, or None.
        range: The first and the last edge, or None.
        label: The axis title.
        signals: Where one of these lies beyond the range, bins follow that tail as far as the events reach.

    Returns:
        The binning.
    """
    if bins is not None and not isinstance(bins, int):
        return Binning(observable, np.asarray(bins, np.float64), label)
    if bins is not None and not 1 <= bins <= MAX_BINS:
        raise InputError(f"The number of bins must be between 1 and {MAX_BINS}, not {bins}.")
    if range is not None:
        return Binning(observable, np.linspace(range[0], range[1], (bins or _MOST_BINS) + 1), label)
    values, weight = _finite(observable, thinned(table))
    if not weight.any():
        raise InputError("There are no events to choose bins from: give the bin edges.")
    edges = _edges(values, weight, bins)
    if bins is None:
        counts = weight * effective_size(weight) / weight.sum()
        sought = [_finite(observable, thinned(signal)) for signal in signals]
        edges = _toward_signals(edges, values, counts, sought)
        edges = -_toward_signals(-edges[::-1], -values, counts, [(-x, w) for x, w in sought])[::-1]
        edges = _merged(edges, values, counts, _LEAST_EVENTS)
    return Binning(observable, edges, label)


def quantile_binning(observable: Observable, table: Columns, fractions: Floats, least: float) -> Binning:
    """Bins that end at these fractions of the weight and hold at least the share `least`. Ties stay together."""
    values, weight = _finite(observable, table)
    if not weight.any():
        return Binning(observable, np.array([-np.inf, np.inf]))
    cuts = weighted_quantiles(values, weight, fractions)
    edges = np.unique(np.r_[-np.inf, cuts, np.nextafter(cuts, np.inf), np.inf])
    return Binning(observable, _merged(edges, values, weight / weight.sum(), least))


def merged_binning(binning: Binning, table: Columns, least: float) -> Binning:
    """The bins of `binning`, merged until each holds at least the share `least` of the events in `table`."""
    values, weight = _finite(binning.observable, table)
    return Binning(binning.observable, _merged(binning.edges, values, weight / weight.sum(), least))


def _finite(observable: Observable, table: Columns) -> tuple[Floats, Floats]:
    """The finite values, and the sizes of their weights."""
    values = Binning(observable, np.array([0.0, 1.0])).values(table).astype(np.float64)
    finite = np.isfinite(values)
    return values[finite], np.abs(weights(table))[finite]


def _edges(values: Array, weight: Array, bins: int | None) -> Floats:
    count = bins or int(np.clip(math.sqrt(effective_size(weight)) / 2, 2, _MOST_BINS))
    distinct = np.unique(values)
    whole = bool((distinct == distinct.round()).all())
    if len(distinct) == 1:
        return np.linspace(distinct[0] - 0.5, distinct[0] + 0.5, (bins or 1) + 1)
    if bins is None and len(distinct) <= _MOST_BINS and not whole:
        middles = (distinct[1:] + distinct[:-1]) / 2
        return np.asarray(np.r_[2 * distinct[0] - middles[0], middles, 2 * distinct[-1] - middles[-1]])
    found = np.isin(distinct, spikes(values)) & (count > 2)
    first, last = _defaults(distinct, found, whole=whole), _defaults(distinct[::-1], found[::-1], whole=whole)
    if count > 2:
        first, last = max(first, _cluster(distinct, values)), max(last, _cluster(-distinct[::-1], -values))
    if len(distinct) - first - last < 2:
        first = last = 0
    below, above, inner = bool(first), bool(last), distinct[first : len(distinct) - last]
    bulk = (values >= inner[0]) & (values <= inner[-1])
    low, high = weighted_quantiles(values[bulk], weight[bulk], _TAILS)
    # Defaults reach their bin as underflow or overflow, so no other event may lie beyond the bulk's edge.
    low, high = (inner[0] if below else low), (inner[-1] if above else high)
    if low == high:
        low, high = values[bulk].min(), values[bulk].max()
    if bins is not None:
        edges = np.linspace(low - 0.5 * whole, high + 0.5 * whole, bins - below - above + 1)
    else:
        edges = _round_edges(low, high, _MOST_BINS if whole else count, whole=whole)
    width = edges[1] - edges[0]
    if below:
        edges = np.r_[edges[0] - width, max(edges[0], np.nextafter(distinct[first - 1], np.inf)), edges[1:]]
    if above:
        end = min(np.nextafter(edges[-1], np.inf) if edges[-1] == high else edges[-1], distinct[-last])
        edges = np.r_[edges[:-1], end, end + width]
    return np.unique(edges)


def _defaults(distinct: Floats, is_spike: Array, *, whole: bool) -> int:
    """How many of the first `distinct` values are defaults: spikes, up to a gap that the values after it do not have.

    Every common value of an integer, or of a coarsely rounded feature, is a spike. Only a wide gap tells them apart.
    """
    count = int(np.argmin(np.r_[is_spike[:_MOST_DEFAULTS], False]))
    gaps = abs(np.diff(distinct[: count + _MOST_BINS]))
    if not whole and count < _MOST_DEFAULTS:
        return count
    wide = np.flatnonzero(gaps[:count] > 1.5 * np.quantile(gaps, 0.5, method="lower"))
    return int(wide[-1]) + 1 if len(wide) else 0


def _cluster(distinct: Floats, values: Floats) -> int:
    """How many of the first `distinct` values form a far cluster, as a default does once something is added to it.

    It holds under half of the events, and the gap after it is five times the central 90% range of the others.
    """
    gaps = np.diff(distinct[: np.searchsorted(distinct, np.median(values), "right")])
    if not len(gaps):
        return 0
    count = int(gaps.argmax()) + 1
    low, high = np.quantile(values[values >= distinct[count]], [0.05, 0.95])
    populated = (values < distinct[count]).sum() >= _LEAST_EVENTS
    return count if populated and gaps.max() > 5 * (high - low) > 0 else 0


def _toward_signals(edges: Floats, values: Floats, counts: Floats, signals: Sequence[tuple[Floats, Floats]]) -> Floats:
    """Split the overflow, if a signal is in it, down to a last bin that is just populated."""
    if not any(weight[found > edges[-1]].sum() > _BEYOND * weight.sum() for found, weight in signals):
        return edges
    tails = 1.1 * _LEAST_EVENTS * 3.0 ** np.arange(4)
    cuts = np.unique(weighted_quantiles(values, counts, (1 - tails / counts.sum()).clip(min=0)))
    width = edges[-1] - edges[-2]
    cuts = np.unique(
        edges[-1] + width * np.floor((cuts[(cuts >= edges[-1]) & (cuts < values.max())] - edges[-1]) / width)
    )
    return np.unique(np.r_[edges, cuts, cuts[-1:] + width])


def _round_edges(low: float, high: float, count: int, *, whole: bool) -> Floats:
    least = (high - low + whole) / count
    decade = 10.0 ** math.floor(math.log10(least))
    step = next(decade * factor for factor in (1, 2, 2.5, 4, 5, 10) if decade * factor >= least)
    if whole:
        step = math.ceil(step)
        return np.asarray(low - 0.5 + step * np.arange(math.ceil((high - low + 1) / step) + 1), np.float64)
    multiples = np.arange(math.floor(low / step), math.ceil(high / step) + 1)
    return np.round(step * multiples, 2 - math.floor(math.log10(decade)))


def _merged(edges: Floats, values: Floats, weight: Floats, least: float) -> Floats:
    counts = np.bincount(np.searchsorted(edges[1:-1], values, "right"), weight, len(edges) - 1)
    kept, held = [0], 0.0
    for upper, count in enumerate(counts, 1):
        held += count
        if held >= least:
            kept, held = [*kept, upper], 0.0
    return edges[[*kept[: max(1, len(kept) - 1)], len(counts)]]
