"""The expected counts of a pyhf workspace, with their first and second derivatives.

One sample expects, in one bin,

    r = (nominal + Σₖ δₖ(αₖ)) · Πₖ κₖ(αₖ) · Πₘ θₘ,

where δ is a `histosys`, κ a `normsys`, and θ any other modifier: μ, or the bin's own statistical factor.
δ and κ are interpolated as pyhf does by default, with its codes 4p and 4.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from scipy import sparse

from coffea_abcdnn.core.columns import Array, Floats

__all__ = ["Expectation", "Templates"]

_INTERPOLATED = ("histosys", "normsys")
_SMOOTH_ABS = np.array([0, 0, 15, 0, -10, 0, 3]) / 8  # the polynomial that joins |α| at ±1


def _basis(alphas: Floats) -> Floats:
    """The powers α⁰ to α⁶ with two derivatives, as (derivative, α, power)."""
    powers = polynomial.polyvander(alphas, 6)
    derive = np.diag(np.arange(1.0, 7), 1)
    return np.array([powers, powers @ derive, powers @ derive @ derive])


class Templates:
    """A workspace's samples as arrays. An entry is one bin of one sample, and a row one sample of one channel.

    Args:
        specification: A pyhf workspace.
        config: The `config` of its pyhf model, which sets the order of the bins and of the parameters.

    Attributes:
        samples: Each row's name.
        row_of, bin_of: Each entry's row and bin.
        alphas: The positions of the α among the parameters.
        thetas: For each entry, the positions of its θ, padded with that of a constant 1 after the last parameter.
    """

    def __init__(self, specification: Mapping[str, Any], config: Any) -> None:
        rows = [(channel["name"], sample) for channel in specification["channels"] for sample in channel["samples"]]
        bins = [np.r_[config.channel_slices[channel]] for channel, _ in rows]
        self.samples: list[str] = [sample["name"] for _, sample in rows]
        self.row_of, self.bin_of = np.repeat(range(len(rows)), list(map(len, bins))), np.concatenate(bins)
        self.nominal = np.concatenate([sample["data"] for _, sample in rows], dtype=np.float64)
        names = list(dict.fromkeys(name for name, kind in config.modifiers if kind in _INTERPOLATED))
        self.alphas = np.array([config.par_slice(name).start for name in names], int)

        shifts, factors = np.zeros((2, len(self.nominal), len(names))), np.ones((2, len(rows), len(names)))
        most = max(sum(each["type"] not in _INTERPOLATED for each in sample["modifiers"]) for _, sample in rows)
        self.thetas = np.full((most, len(self.nominal)), config.npars)
        for row, (channel, sample) in enumerate(rows):
            entries, slot = self.row_of == row, itertools.count()
            for modifier in sample["modifiers"]:
                name, kind, data = modifier["name"], modifier["type"], modifier["data"]
                if kind == "histosys":
                    sides = np.array([data["lo_data"], data["hi_data"]])
                    shifts[:, entries, names.index(name)] = sides - self.nominal[entries]
                elif kind == "normsys":
                    factors[:, row, names.index(name)] = data["lo"], data["hi"]
                else:
                    self.thetas[next(slot), entries] = _positions(modifier, channel, rows, config)
        self._odd, self._even = (shifts[1] - shifts[0]) / 2, (shifts[1] + shifts[0]) / 2
        self._slopes = np.log(factors) * np.array([-1, 1])[:, None, None]  # of ln κ against α, beyond ∓1
        # Inside ±1, κ is the polynomial through κ(0) = 1 that continues both exponentials with two derivatives.
        ends = np.concatenate([factors * self._slopes**order for order in range(3)]).transpose(1, 2, 0)
        conditions = _basis(np.array([-1.0, 1.0])).reshape(6, 7)
        inner = (ends - conditions[:, 0]) @ np.linalg.inv(conditions[:, 1:]).T
        self._coefficients = np.concatenate([np.ones_like(inner[..., :1]), inner], axis=-1)

    def shapes(self, alphas: Floats) -> tuple[Floats, Floats, Floats]:
        """The effect of the `histosys`: δ = α (up − down) / 2 + |α| ((up + down) / 2 − nominal), with |α| smoothed.

        Args:
            alphas: The values of the α.

        Returns:
            nominal + Σ δ for each entry, then the first and second derivatives of δ as (entry, α).
        """
        outer = [np.abs(alphas), np.sign(alphas), np.zeros_like(alphas)]
        size, slope, bend = np.where(np.abs(alphas) < 1, _basis(alphas) @ _SMOOTH_ABS, outer)
        return self.nominal + self._odd @ alphas + self._even @ size, self._odd + self._even * slope, self._even * bend

    def norms(self, alphas: Floats) -> tuple[Floats, Floats, Floats]:
        """The effect of the `normsys`: κ = up^α above α = 1, down^(−α) below −1, and a polynomial between.

        Args:
            alphas: The values of the α.

        Returns:
            Π κ for each entry, then the first and second derivatives of ln κ as (entry, α).
        """
        slopes = np.where(alphas > 0, self._slopes[1], self._slopes[0])
        outer = np.exp(slopes * alphas) * np.array([np.ones_like(slopes), slopes, slopes**2])
        inner = np.einsum("dkp,rkp->drk", _basis(alphas), self._coefficients)
        kappa, first, second = np.where(np.abs(alphas) < 1, inner, outer)
        slope = first / kappa
        return kappa.prod(axis=1)[self.row_of], slope[self.row_of], (second / kappa - slope**2)[self.row_of]


def _positions(modifier: Mapping[str, Any], channel: str, rows: list[tuple[str, Any]], config: Any) -> Array:
    """Which parameter multiplies each bin. A `staterror` of several channels runs through them in order."""
    positions: Array = np.r_[config.par_slice(modifier["name"])]
    if modifier["type"] != "staterror":
        return positions
    users = {name for name, sample in rows if any(each["name"] == modifier["name"] for each in sample["modifiers"])}
    start = sum(config.channel_nbins[name] for name in users if name < channel)
    return positions[start : start + config.channel_nbins[channel]]


class Expectation:
    """The expected counts at one point.

    Args:
        templates: The workspace's samples.
        parameters: The values of all parameters, in pyhf's order.

    Attributes:
        entries: r for each bin of each sample.
        counts: Their sum λ in each bin.
    """

    def __init__(self, templates: Templates, parameters: Floats) -> None:
        self._templates, self._size = templates, len(parameters)
        self._shape, self._shape_slopes, self._shape_bends = templates.shapes(parameters[templates.alphas])
        self._norm, self._norm_slopes, self._norm_bends = templates.norms(parameters[templates.alphas])
        self._thetas = np.append(parameters, 1.0)[templates.thetas]
        self.entries: Floats = self._shape * self._norm * self._product()
        self.counts = np.asarray(np.bincount(templates.bin_of, self.entries), np.float64)

    def jacobian(self) -> Floats:
        """The first derivatives.

        Returns:
            ∂λ / ∂p as (bin, parameter).
        """
        templates = self._templates
        jacobian = np.zeros((len(self.counts), self._size + 1))
        jacobian[:, templates.alphas] = _sum_by(
            templates.bin_of, len(self.counts), self._product(), self._alpha_slopes()
        )
        for slot, positions in enumerate(templates.thetas):
            np.add.at(jacobian, (templates.bin_of, positions), self._shape * self._norm * self._product(slot))
        return jacobian[:, :-1]

    def curvature(self, weights: Floats) -> Floats:
        """The second derivatives, summed over the bins.

        Args:
            weights: A weight w for each bin.

        Returns:
            Σ w ∂²λ / ∂p ∂q as (parameter, parameter).
        """
        alphas, thetas = self._templates.alphas, self._templates.thetas
        weights, slopes = weights[self._templates.bin_of], self._alpha_slopes()
        half = np.zeros((self._size + 1, self._size + 1))  # its sum with its transpose is the whole
        for slot, positions in enumerate(thetas):
            half[:, alphas] += _sum_by(positions, len(half), weights * self._product(slot), slopes)
        for one, other in itertools.combinations(range(len(thetas)), 2):
            np.add.at(
                half, (thetas[one], thetas[other]), weights * self._shape * self._norm * self._product(one, other)
            )
        scale, shape = weights * self._norm * self._product(), self._shape[:, None]
        crossed = (self._norm_slopes.T * scale) @ (self._shape_slopes + shape * self._norm_slopes / 2)
        half[np.ix_(alphas, alphas)] += crossed + np.diag(scale @ (self._shape_bends + shape * self._norm_bends)) / 2
        return (half + half.T)[:-1, :-1]

    def _product(self, *without: int) -> Floats:
        """Π θ for each entry. Leaving a θ out gives the derivative with respect to it, even where it is zero."""
        product: Floats = self._thetas[[slot for slot in range(len(self._thetas)) if slot not in without]].prod(axis=0)
        return product

    def _alpha_slopes(self) -> Floats:
        """∂(r / Π θ) / ∂α as (entry, α)."""
        return self._norm[:, None] * (self._shape_slopes + self._shape[:, None] * self._norm_slopes)


def _sum_by(groups: Array, count: int, weights: Floats, rows: Floats) -> Floats:
    """The weighted sum of the `rows` in each of `count` groups."""
    sums: Floats = sparse.csc_array((weights, groups, np.arange(len(groups) + 1)), (count, len(groups))) @ rows
    return sums
