"""How far a prediction lies from a signal region whose events are known, and whether its band says so.

The observables are each feature and the ratio of each two, so that a wrong correlation counts too.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import stats

FINE = [*np.linspace(0.05, 0.95, 19), 0.99]
COARSE = [*np.linspace(0.1, 0.9, 9), 0.97]


def observables(features):
    """Functions of a table, by name."""

    def single(name):
        return lambda events: np.asarray(events[name], float)

    def ratio(top, bottom):
        def values(events):
            with np.errstate(divide="ignore", invalid="ignore"):
                return np.nan_to_num(single(top)(events) / single(bottom)(events))

        return values

    ratios = {f"{top}/{bottom}": ratio(top, bottom) for top, bottom in itertools.combinations(features, 2)}
    return {name: single(name) for name in features} | ratios


@dataclass(frozen=True)
class TrueHistogram:
    """One observable in quantile bins of the true events: each bin's share of them, and that share's Σw².

    The outer bins are open, and a value on a cut belongs to the bin below.
    """

    observable: object
    cuts: np.ndarray
    shares: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, observable, events, levels=FINE):
        values, weight = observable(events), events["weight"] / events["weight"].sum()
        cuts = np.unique(np.quantile(values, levels, weights=weight, method="inverted_cdf"))
        cuts = cuts[cuts < values.max()]
        bins = np.digitize(values, cuts, right=True)
        return cls(observable, cuts, np.bincount(bins, weight), np.bincount(bins, weight**2))

    @property
    def edges(self):
        return np.r_[-np.inf, np.nextafter(self.cuts, np.inf), np.inf]

    @property
    def noise(self):
        """Each share's own relative error."""
        return np.sqrt(self.variances * (1 - self.shares)) / self.shares

    def misses(self, contents):
        """Predicted over true share, less one."""
        return contents / contents.sum() / self.shares - 1

    def fill(self, events):
        bins = np.digitize(self.observable(events), self.cuts, right=True)
        return np.bincount(bins, np.asarray(events["weight"], float), len(self.shares))


def true_histograms(events, levels=FINE):
    features = [name for name in events if name != "weight"]
    return [TrueHistogram.of(each, events, levels) for each in observables(features).values()]


def binned_error(histograms, contents):
    """The RMS miss of each histogram's predicted `contents`, less the truth's noise but not the prediction's."""
    squares = [np.mean(true.misses(each) ** 2 - true.noise**2) for true, each in zip(histograms, contents, strict=True)]
    return np.sqrt(max(0.0, np.mean(squares)))


def shape_error(histograms, events):
    """The same, for predicted events with a `weight`."""
    return binned_error(histograms, [true.fill(events) for true in histograms])


def resolution(histograms):
    """The shape error whose square is the RMS of what the truth's noise leaves, if all observables move together."""
    return np.mean([np.sqrt(2 * np.sum(true.noise**4)) / len(true.noise) for true in histograms]) ** 0.5


def quoted(error, histograms):
    """A shape error, or the least that the truth can show."""
    least = resolution(histograms)
    return f"{error:.2%}" if error > least else f"under {least:.1%}"


def band_test(true, result):
    """The p-value of a `Result`'s shape, and its loss: the Gaussian log score per bin, less a perfect prediction's.

    A wide band raises the loss as a wrong prediction does.
    """
    histogram = result.hist(true.observable, true.edges)
    names, nominal = list(histogram.axes["variation"]), histogram["nominal", :]
    shares = {name: (values := histogram[name, :].values()) / values.sum() for name in names}
    shifts = [(shares[name] - shares[f"{name[:-2]}Down"]) / 2 for name in names if name.endswith("Up")]
    covariance = np.diag(true.variances + nominal.variances() / nominal.values().sum() ** 2)
    covariance += sum(np.outer(shift, shift) for shift in shifts)
    miss, freedom = shares["nominal"] - true.shares, max(1, len(true.cuts))
    chi2, width = miss @ np.linalg.solve(covariance, miss), np.linalg.slogdet(covariance / true.variances)[1]
    return stats.chi2.sf(chi2, freedom), (chi2 + width) / freedom - 1


def yield_pull(total, observed):
    """A log-normal yield against a Poisson count."""
    return np.log(total.value / observed) / np.sqrt(np.log1p(total.error / total.value) ** 2 + 1 / observed)
