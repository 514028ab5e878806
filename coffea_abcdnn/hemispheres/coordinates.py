"""Jets in any of the coordinates that the `vector` package knows, and the pt, eta and phi that mixing moves."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from coffea_abcdnn.core.columns import Array, Columns

__all__ = ["DERIVED", "ENERGIES", "MASSES", "fourth_coordinate", "spatial_coordinates", "to_polar"]

MASSES = ("mass", "M", "m", "tau")
ENERGIES = ("energy", "E", "e", "t")
_TRANSVERSE = (("pt", "phi"), ("px", "py"), ("rho", "phi"), ("x", "y"), ("px", "y"), ("x", "py"))
_LONGITUDINAL = ("eta", "pz", "theta", "z")

DERIVED: Mapping[str, Callable[[Array, Array, Array], Array]] = {
    **dict.fromkeys(("px", "x"), lambda pt, eta, phi: pt * np.cos(phi)),
    **dict.fromkeys(("py", "y"), lambda pt, eta, phi: pt * np.sin(phi)),
    **dict.fromkeys(("pz", "z"), lambda pt, eta, phi: pt * np.sinh(eta)),
    "theta": lambda pt, eta, phi: 2 * np.arctan(np.exp(-eta)),
}
"""The coordinates that change when a jet is turned or flipped, from its pt, eta and phi."""


def spatial_coordinates(fields: Collection[str]) -> tuple[str, ...] | None:
    """The three of these `fields` that give a jet's momentum, or None. Polar ones go first."""
    transverse = next((pair for pair in _TRANSVERSE if all(name in fields for name in pair)), None)
    longitudinal = next((name for name in _LONGITUDINAL if name in fields), None)
    return None if transverse is None or longitudinal is None else (*transverse, longitudinal)


def fourth_coordinate(fields: Collection[str]) -> str | None:
    """The one of these `fields` that is a jet's mass or else its energy, or None.

    `tau` and `t` come last, because jets often have such fields with another meaning.
    """
    return next((name for name in (*MASSES[:-1], *ENERGIES[:-1], "tau", "t") if name in fields), None)


def to_polar(given: Columns) -> Columns:
    """pt, eta and phi from the three `given` coordinates, in the order of `spatial_coordinates`.

    η = asinh(p_z / p_T) = −ln tan(θ / 2). It is infinite or NaN for a jet along the beam.
    """
    (_, first), (second_name, second), (third_name, third) = given.items()
    pt, phi = (first, second) if second_name == "phi" else (np.hypot(first, second), np.arctan2(second, first))
    with np.errstate(divide="ignore", invalid="ignore"):
        if third_name == "theta":
            third = -np.log(np.tan(third / 2))
        elif third_name != "eta":
            third = np.arcsinh(third / pt)
    return {"pt": pt, "eta": third, "phi": phi}
