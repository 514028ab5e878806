"""The formula itself: a mixed finite difference of ln N is zero."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from coffea_abcdnn.core.columns import Array, Floats
from coffea_abcdnn.core.errors import InputError

__all__ = ["exponents", "extended_abcd", "product"]


def exponents(positions: Sequence[Array]) -> Floats:
    """Each cell's power in the prediction of the last cell, whose own entry is zero.

    `positions` has each control's values at its bins. With even spacing the powers are products of
    alternating binomial coefficients; otherwise they are those of divided differences.
    """
    differences = [1 / (at[:, None] - at + np.eye(len(at))).prod(axis=1) for at in positions]
    powers = -functools.reduce(np.multiply.outer, [each / each[-1] for each in differences])
    powers.flat[-1] = 0
    return np.asarray(powers, np.float64)


def product(counts: Floats, variances: Floats, powers: Floats) -> tuple[Floats, Floats]:
    """Π Nᵢ^pᵢ over the last axis, and its variance to first order. Both are NaN where a count is not positive."""
    used = powers != 0
    counts = np.where(counts[..., used] > 0, counts[..., used], np.nan)
    value = np.exp(np.log(counts) @ powers[used])
    return value, value**2 * ((variances[..., used] / counts**2) @ powers[used] ** 2)


def extended_abcd(counts: ArrayLike, variances: ArrayLike | None = None) -> tuple[float, float]:
    """The yield and its error in the last cell of a grid of counts, whose own count is never read.

    [[A, B], [C, ·]] gives BC/A, and [[X, A, B], [Y, C, ·]] gives BXC²/(A²Y). A 3×3 grid gives the
    eight-region formula, and so on in any number of dimensions.

    Args:
        counts: The events in each cell. A control region with no positive count is refused.
        variances: Σw² for weighted counts. By default the counts themselves.

    Returns:
        The yield and its statistical error.
    """
    grid = np.asarray(counts, np.float64)
    spread = grid if variances is None else np.asarray(variances, np.float64)
    if grid.size < 2 or spread.shape != grid.shape:
        raise InputError("Extended ABCD needs a grid of two or more counts, and variances of the same shape.")
    if len(bad := np.flatnonzero(~(grid.ravel()[:-1] > 0))):
        at = tuple(map(int, np.unravel_index(bad[0], grid.shape)))
        raise InputError(f"The control region at {at} has the count {grid[at]:g}; each must be positive.")
    powers = exponents([np.arange(size, dtype=np.float64) for size in grid.shape])
    value, variance = product(grid.ravel(), spread.ravel(), powers.ravel())
    return float(value), float(np.sqrt(variance))
