"""Newton's method within bounds (Bertsekas, SIAM J. Control Optim. 20 (1982) 221).

With exact second derivatives it needs about five steps, however strongly the data constrain a parameter.
scipy's minimisers take either bounds or a dense Hessian at this speed, but not both.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from coffea_abcdnn.core.columns import Floats

__all__ = ["minimise", "solve"]

_TOLERANCE = 1e-7  # on the expected fall of −2 ln L: the point is then within 0.0003σ of the minimum
_STALLED = 1e-3  # the same, where rounding or a kink stops the descent. Minuit's default goal is 2e-4
_MOST_STEPS = 300
_DAMPINGS = (1e-12, *np.logspace(-4, 8, 25))
_LENGTHS = 0.5 ** np.arange(50)


def minimise(
    cost: Callable[[Floats], float],
    derivatives: Callable[[Floats], tuple[Floats, Floats, Floats]],
    start: Floats,
    lower: Floats,
    upper: Floats,
) -> tuple[Floats, float] | None:
    """Step by −H⁻¹g, halved until the cost falls, with the parameters that press on a bound held there.

    Args:
        cost: −2 ln L at a point.
        derivatives: Its gradient g and Hessian H at a point, and a positive scale for the diagonal of H.
        start: The first point.
        lower: Each parameter's lowest value.
        upper: Each one's highest. A parameter whose bounds are equal is fixed.

    Returns:
        The point of the minimum, and the cost there. None if no minimum is found.
    """
    point = np.clip(start, lower, upper)
    value, fall = cost(point), np.inf
    for _ in range(_MOST_STEPS):
        gradient, hessian, scale = derivatives(point)
        step = -gradient / scale
        near = np.minimum(np.abs(step), 1e-3 / np.sqrt(scale))
        free = (lower < upper) & (np.where(gradient > 0, point - lower, upper - point) >= near)
        step[free] = -solve(hessian[np.ix_(free, free)], gradient[free], scale[free])
        step = np.where(free, step, np.clip(step, lower - point, upper - point))
        if (fall := float(-gradient @ step / 2)) < _TOLERANCE:
            break
        for length in _LENGTHS:
            trial = np.clip(point + length * step, lower, upper)
            if (lowered := cost(trial)) < value + 0.1 * min(0.0, gradient @ (trial - point)):
                point, value = trial, lowered
                break
        else:
            break
    return (point, value) if fall < _STALLED else None


def solve(hessian: Floats, right: Floats, scale: Floats) -> Floats:
    """Solve (H + λ diag(scale)) x = right, with the least damping λ that makes the matrix positive definite.

    Args:
        hessian: The symmetric matrix H.
        right: A vector, or a matrix of columns.
        scale: A positive scale for each diagonal element. At a minimum λ is negligible.

    Returns:
        x, of the shape of `right`.
    """
    for damping in _DAMPINGS:
        try:
            factor = cho_factor(hessian + np.diag(damping * scale), overwrite_a=True, check_finite=False)
        except LinAlgError:
            continue
        solution: Floats = cho_solve(factor, right, check_finite=False)
        return solution
    return np.asarray(right.T / scale).T
