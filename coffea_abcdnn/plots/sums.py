"""Sums that figures and tables show in place of their parts."""

from collections.abc import Mapping

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.nuisance import Nuisance, Shift
from coffea_abcdnn.core.template import Template

__all__ = ["added", "leading"]


def added(first: Template, *others: Template) -> Template:
    """Add templates, to first order in their nuisance parameters. One that several share moves them together.

    Args:
        first: A template.
        others: Any more, with the same bins.

    Returns:
        The sum, whose `shapes` hold each parameter's whole effect, on the yield too.
    """
    parts = [each.reduced() for each in (first, *others)]
    shifts: dict[Nuisance, Floats] = {}
    for part in parts:
        shifts |= {name: shifts.get(name, 0.0) + shift for name, shift in part.shifts().items()}
    values, variances = np.sum([(part.values, part.variances) for part in parts], axis=0)
    return Template(first.edges, values, variances, {name: Shift.symmetric(shift) for name, shift in shifts.items()})


def leading(parts: Mapping[str, Floats], most: int, rest: str) -> dict[str, Floats]:
    """Keep the parts with the largest sums, in their order, and add up the others.

    Args:
        parts: Arrays of one shape that add, such as contents or variances.
        most: The length of the result, at most.
        rest: What the others are called, after their number.

    Returns:
        The parts that are kept, and last any sum of the others.
    """
    if len(parts) <= most:
        return dict(parts)
    small = sorted(parts, key=lambda name: -np.nansum(parts[name]))[most - 1 :]
    kept = {name: part for name, part in parts.items() if name not in small}
    return kept | {f"{len(small)} {rest}": np.sum([parts[name] for name in small], axis=0)}
