"""How a prediction that was made from all eras together divides among them.

The chance that an event with the features and controls x belongs to the era e is

    p_e(x) ∝ σ(logit π_e + β_e · φ(x)),

normalised over the eras, where π_e is the era's share of the control data and σ is the logistic function. For each
variable, φ holds cos(kπu) of its quantile u, for k = 1, 2, 3; it also holds the product of each two controls' first.
Each variable's coefficients have a Gaussian prior whose width maximises the evidence, so a difference between eras
counts only as far as the control regions show it. The eras' predictions add up to the pooled one exactly.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from coffea_abcdnn.core.binning import thinned
from coffea_abcdnn.core.columns import (
    ERA,
    Array,
    Columns,
    Floats,
    concatenate,
    effective_size,
    length,
    row_hashes,
    scaled,
    take,
    weights,
)
from coffea_abcdnn.core.nuisance import STATISTICS, Nuisance, Rate, normalisation
from coffea_abcdnn.core.restriction import from_varied
from coffea_abcdnn.core.samples import Samples, signal_key
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.core.variations import Variations

__all__ = ["EraBins", "Eras"]

_ORDERS = np.arange(1, 4)
_QUANTILES = np.linspace(0, 1, 65)
_FITTED_EVENTS, _BINNED_EVENTS = 500_000, 200_000
_WIDTHS = (0.002, 0.1, 1.0)  # of the prior, in log-odds: the least, the first and the greatest
_ITERATIONS = 30


@dataclass(frozen=True)
class Eras:
    """The eras of a run, and the model of their differences.

    Args:
        luminosities: Each era's, in 1/pb, by its name.
        knots: For each variable, its values and their quantiles.
        controls: The variables that are controls.
        coefficients: (eras, 1 + basis functions): the intercept and β.
        covariances: Their posterior covariance, for each era.
        emphasis: By the key of a response or the name of a nuisance parameter, the factor on each era's share of it,
            where it comes from samples that are not spread over the eras as the data are.
    """

    luminosities: Mapping[str, float]
    knots: Mapping[str, tuple[Floats, Floats]]
    controls: tuple[str, ...]
    coefficients: Floats
    covariances: Floats
    emphasis: Mapping[str, Floats] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, luminosities: Mapping[str, float], samples: Samples, features: Sequence[str], controls: Sequence[str]
    ) -> "Eras":
        """Learn the eras' differences.

        Args:
            luminosities: Each era's, by its name, in the order of the column `ERA`.
            samples: The control regions' data and the simulated processes. Subtracted backgrounds must hold their
                events in those regions alone, or none.
            features: The predicted columns.
            controls: The columns that tell the signal region from the control regions.
        """
        parts = [scaled(samples.data, 1.0), *(scaled(each.events, -1.0) for each in samples.backgrounds.values())]
        names = dict.fromkeys([*features, *controls])
        table = thinned(concatenate(parts), _FITTED_EVENTS)
        bare = cls(
            dict(luminosities),
            {name: _knots(thinned(samples.data)[name]) for name in names},
            tuple(controls),
            np.zeros(0),
            np.zeros(0),
        )
        weight = weights(table) * effective_size(weights(table)) / weights(table).sum()
        coefficients, covariances = _regress(bare._basis(table), bare._memberships(table), weight, bare._groups())
        return replace(
            bare, coefficients=coefficients, covariances=covariances, emphasis=bare._emphasis(samples, table)
        )

    def shares(self, table: Columns) -> Floats:
        """p_e, as (events, eras)."""
        return _normalised(self._basis(table) @ self.coefficients.T)

    def of_era(self, table: Columns, era: str) -> Columns:
        """One era's events of a simulated or recorded table. A shared sample counts by the era's luminosity."""
        share = self._memberships(table)[:, list(self.luminosities).index(era)]
        return scaled(take(table, share > 0), share[share > 0])

    def binned(self, events: Columns, binning: Binning) -> "EraBins":
        """The eras' shares of each bin, from the predicted `events`."""
        events = thinned(events, _BINNED_EVENTS)
        index, weight, basis = binning.index(events), abs(weights(events)), self._basis(events)
        shares = _normalised(basis @ self.coefficients.T)

        def means(values: Floats) -> Floats:
            """For each bin, and last for all together, which an empty bin falls back on."""
            sums = np.stack([np.bincount(index, weight * column, binning.size) for column in values.T], axis=1)
            totals, overall = np.bincount(index, weight, binning.size)[:, None], sums.sum(axis=0) / weight.sum()
            return np.vstack(
                [np.divide(sums, totals, out=np.tile(overall, (binning.size, 1)), where=totals > 0), overall]
            )

        by_bin, centres = means(shares), means(basis)
        # d ln p_e = (1 − p_e) φ · dβ_e
        centres[:-1] -= centres[-1]
        variances = np.einsum("bi,eij,bj->be", centres, self.covariances, centres) * (1 - by_bin) ** 2
        return EraBins(self, by_bin[:-1], variances[:-1], by_bin[-1], np.sqrt(variances[-1]))

    def _memberships(self, table: Columns) -> Floats:
        """(events, eras): one for an event's own era, or each era's share of the luminosity."""
        luminosities = np.array(list(self.luminosities.values()))
        return np.asarray(np.vstack([np.eye(len(luminosities)), luminosities / luminosities.sum()])[table[ERA]])

    def _basis(self, table: Columns) -> Floats:
        angles = {name: np.pi * np.interp(table[name], *knots) for name, knots in self.knots.items()}
        waves = [np.cos(order * angle) / order for angle in angles.values() for order in _ORDERS]
        pairs = [np.cos(angles[a]) * np.cos(angles[b]) for a, b in itertools.combinations(self.controls, 2)]
        return np.stack([np.ones(length(table)), *waves, *pairs], axis=1)

    def _groups(self) -> Array:
        """The prior that each basis function but the constant belongs to."""
        pairs = len(self.controls) * (len(self.controls) - 1) // 2
        return np.repeat(np.arange(len(self.knots) + pairs), [len(_ORDERS)] * len(self.knots) + [1] * pairs)

    def _emphasis(self, samples: Samples, data: Columns) -> dict[str, Floats]:
        def sizes(table: Columns, weight: Floats | None = None) -> Floats:
            return np.asarray(abs(weights(table) if weight is None else weight) @ self._memberships(table), np.float64)

        found = {signal_key(name): sizes(table) for name, table in samples.signals.items()}
        for name, background in samples.backgrounds.items():
            variations, events = samples.variations.get(name, Variations()), background.events
            for nuisance in variations.nuisances:
                for varied in variations.varied(events, nuisance):
                    if nuisance in variations.shifts:  # The events that it moves.
                        before, after = (
                            row_hashes(each[key] for key in (*self.knots, ERA)) for each in (events, varied)
                        )
                        change = weights(events) * ~np.isin(before, after)
                    else:
                        change = weights(varied) - weights(events)
                    found[nuisance.name] = found.get(nuisance.name, 0.0) + sizes(events, change)
            found[normalisation(name).name] = sizes(events)
        usual = weights(data) @ self._memberships(data)
        return {key: each / each.sum() / (usual / usual.sum()) for key, each in found.items() if each.sum() > 0}


@dataclass(frozen=True)
class EraBins:
    """The eras' shares of one histogram.

    Args:
        eras: The model.
        shares: (bins, eras).
        variances: Their relative variances, at a fixed overall share.
        overall: Each era's share of all events.
        errors: The relative errors of those.
    """

    eras: Eras
    shares: Floats
    variances: Floats
    overall: Floats
    errors: Floats

    def share_of(self, key: str, era: str) -> Floats:
        """An era's share, in each bin, of the response or the nuisance parameter named `key`."""
        shares = self.shares * self.eras.emphasis.get(key, 1.0)
        return np.asarray(shares[:, list(self.eras.luminosities).index(era)] / shares.sum(axis=1).clip(min=1e-300))

    def template(self, pooled: Template, era: str) -> Template:
        """One era's part of the `pooled` prediction.

        Its nuisance parameters are the pooled ones, and one for each era's share, which the other eras make up for.
        Each bin's variance is shared out as its content is, so that the eras' sum keeps it.
        """
        names, pooled = list(self.eras.luminosities), pooled.reduced()
        share = self.shares[:, own := names.index(era)]
        values = pooled.values * share
        varied = {}
        for nuisance in pooled.nuisances:
            down, up = (
                values + (each - pooled.values) * self.share_of(nuisance.name, era) for each in pooled.varied(nuisance)
            )
            varied[nuisance] = (down, up)
        variances = pooled.variances * share + values**2 * self.variances[:, own]
        named = {source: part * share for source, part in pooled.named_variances.items()}
        template = from_varied(Template(pooled.edges, values, variances, named_variances=named), varied)
        rates = dict(template.rates)
        for other, name in enumerate(names if names[1:] else ()):
            # Each of n shares is counted by its own parameter and, 1/(n − 1) times over, by the others'.
            error = self.errors[other] * np.sqrt(1 - 1 / len(names))
            relative = error if other == own else -error * self.overall[other] / (1 - self.overall[other])
            rates[Nuisance(f"share_{name}", STATISTICS.source, "run")] = Rate.symmetric(float(relative))
        return replace(template, rates=rates)


def _knots(values: Floats) -> tuple[Floats, Floats]:
    """Some of the values, and the middle of the range of quantiles that each one takes up."""
    ordered = np.sort(values.astype(np.float64))
    knots = np.unique(np.quantile(ordered, _QUANTILES, method="nearest"))
    return knots, (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / (2 * len(ordered))


def _logistic(log_odds: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(log_odds.clip(-30, 30) / 2), np.float64)


def _normalised(log_odds: Floats) -> Floats:
    chances = _logistic(log_odds)
    return np.asarray(chances / chances.sum(axis=1, keepdims=True))


def _regress(basis: Floats, members: Floats, weight: Floats, groups: Array) -> tuple[Floats, Floats]:
    """Each era against the others by Newton's method, with MacKay's update of the priors' precisions α.

    For a group of coefficients, α ← γ / Σβ², where γ = Σ (1 − α Cov(β, β)) counts those that the data determine.
    """
    eras, size = members.shape[1], basis.shape[1]
    overall = (weight @ members / weight.sum()).clip(1e-6, 1 - 1e-6)
    coefficients = np.zeros((eras, size))
    coefficients[:, 0] = np.log(overall / (1 - overall))
    least, first, greatest = _WIDTHS
    precision = np.r_[1e-6, np.full(size - 1, first**-2)]
    for _ in range(_ITERATIONS):
        chances = _logistic(basis @ coefficients.T)
        curvatures = np.stack([(basis.T * abs(weight) * p * (1 - p)) @ basis for p in chances.T])
        # With the likelihood as a Gaussian about this point, the priors settle without another pass over the events.
        pull = ((members - chances).T * weight) @ basis + np.einsum("eij,ej->ei", curvatures, coefficients)
        for _ in range(_ITERATIONS):
            covariances = np.linalg.inv(curvatures + np.diag(precision))
            best = np.einsum("eij,ej->ei", covariances, pull)
            determined = (1 - precision * np.einsum("eii->ei", covariances)).sum(axis=0)
            ratios = np.bincount(groups, determined[1:]) / np.bincount(groups, (best**2).sum(axis=0)[1:]).clip(
                min=1e-300
            )
            precision[1:] = ratios.clip(greatest**-2, least**-2)[groups]
        step, coefficients = abs(best - coefficients).max(), best
        if step < 1e-3:
            break
    return coefficients, covariances
