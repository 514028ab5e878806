"""The sum that a figure shows in place of many small parts."""

from collections.abc import Mapping

import numpy as np

from coffea_abcdnn.core.columns import Floats

__all__ = ["leading"]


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
