"""Nuisance parameters, and their effects on a yield and on a shape."""

from dataclasses import dataclass
from typing import Literal

from coffea_abcdnn.core.columns import Floats

__all__ = [
    "EXTRAPOLATION",
    "NONCLOSURE",
    "OWN_DATA",
    "SIDES",
    "STATISTICS",
    "YIELD_EXTRAPOLATION",
    "YIELD_NONCLOSURE",
    "Nuisance",
    "Rate",
    "Scope",
    "Shift",
    "normalisation",
    "source_label",
    "split_side",
    "yield_statistics",
]

Scope = Literal["channel", "run", "region", "method", "era", "all"]
"""The channels that share a parameter in a fit. Eras that are predicted together are one estimate.

Statistics: `channel` is one signal region of one estimate, and `run` all its signal regions. A method's bias: `method`
is every estimate with the same method and observable, and `region` their signal regions of one name. The user's
systematics: `era` is the channels of one era, and `all` every channel.
"""

SIDES = ("Down", "Up")
"""The endings of a variation's name at −1σ and at +1σ, as Combine and coffea write them."""


@dataclass(frozen=True)
class Nuisance:
    """One parameter of the likelihood, with a unit Gaussian constraint.

    Args:
        name: Its variations are called NAMEUp and NAMEDown.
        source: The row of the uncertainty budget that it counts toward.
        scope: The channels that share it.
    """

    name: str
    source: str
    scope: Scope

    @classmethod
    def systematic(cls, name: str, scope: Scope = "all") -> "Nuisance":
        """Describe a user's systematic.

        Args:
            name: As in the config.
            scope: The channels that share it.

        Returns:
            A parameter that is a source of its own.
        """
        return cls(name, name, scope)

    def component(self, rank: int) -> "Nuisance":
        """Name one of several independent directions of this uncertainty.

        Args:
            rank: Its number, from zero.

        Returns:
            A parameter of the same source. Signal regions do not share it.
        """
        return Nuisance(f"{self.name}_{rank}", self.source, "region" if self.scope == "method" else "channel")


STATISTICS = Nuisance("stat", "stat", "channel")
EXTRAPOLATION = Nuisance("extrapolation", "extrapolation", "method")
NONCLOSURE = Nuisance("nonclosure", "nonclosure", "method")
YIELD_EXTRAPOLATION = Nuisance("yield_extrapolation", "extrapolation", "method")
YIELD_NONCLOSURE = Nuisance("yield_nonclosure", "nonclosure", "method")
OWN_DATA = Nuisance("own_data", "own_data", "channel")
"""The noise that a prediction takes over from the very data that it is fitted to. It belongs in the band around the
truth, but not in a fit: it moves prediction and data together."""

_LABELS = {
    "stat": "Statistics",
    "own_data": "Statistics shared with the data",
    "reweighting": "Reweighting",
    "extrapolation": "Extrapolation",
    "nonclosure": "Non-closure",
    "pseudo_data": "Pseudo-data",
    "mixing_bias": "Mixing bias",
    "mixing_alpha": "Mixing α",
    "total": "Total",
}


def yield_statistics(rank: int = 0) -> Nuisance:
    """Name the statistical error of a yield.

    Args:
        rank: Its number, from zero. Several signal regions need as many, to correlate as they should.

    Returns:
        A parameter that the signal regions of one estimate share.
    """
    return Nuisance(f"yield_stat{rank + 1 if rank else ''}", STATISTICS.source, "run")


def normalisation(background: str) -> Nuisance:
    """The `uncertainty` of a subtracted background."""
    return Nuisance.systematic(f"norm_{background}")


def source_label(source: str) -> str:
    """A source of uncertainty in words. A user's systematic keeps its name."""
    return _LABELS.get(source, source)


def split_side(variation: str) -> tuple[str, str] | None:
    """("jes", "Up") for "jesUp", and None for a name that is no systematic followed by Up or Down."""
    side = next((side for side in SIDES if variation.endswith(side) and variation != side), None)
    return None if side is None else (variation.removesuffix(side), side)


@dataclass(frozen=True)
class Rate:
    """A nuisance parameter's factors on a total.

    Args:
        down: The factor at −1σ.
        up: The factor at +1σ.
    """

    down: float
    up: float

    @classmethod
    def symmetric(cls, relative: float) -> "Rate":
        """Make a log-normal rate.

        Args:
            relative: The signed relative error r.

        Returns:
            1 + |r| on the side of the sign of r, and 1 / (1 + |r|) on the other.
        """
        factor = 1 + abs(relative)
        return cls(1 / factor, factor) if relative >= 0 else cls(factor, 1 / factor)

    @property
    def relative(self) -> float:
        """The signed relative error r of `symmetric`, averaged over the two sides."""
        down, up = (factor - 1 if factor >= 1 else 1 - 1 / factor for factor in (self.down, self.up))
        return (up - down) / 2


@dataclass(frozen=True)
class Shift:
    """The changes of a histogram's contents at fixed total, with a nuisance parameter at −1σ and at +1σ.

    `noise` is the variance of either change that is due to the simulation's size, where that is known.
    """

    down: Floats
    up: Floats
    noise: Floats | None = None

    @classmethod
    def symmetric(cls, up: Floats) -> "Shift":
        return cls(-up, up)

    @property
    def linear(self) -> Floats:
        """The first-order change for +1σ: (up − down) / 2."""
        return (self.up - self.down) / 2

    def scaled(self, factor: float | Floats) -> "Shift":
        return Shift(self.down * factor, self.up * factor, None if self.noise is None else self.noise * factor**2)
