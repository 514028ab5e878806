"""The sum of templates that share nuisance parameters."""

import numpy as np

from coffea_abcdnn.core.columns import Floats
from coffea_abcdnn.core.nuisance import Nuisance, Shift
from coffea_abcdnn.core.template import Template

__all__ = ["added"]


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
