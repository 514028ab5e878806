"""The exact transverse thrust axis, and the two hemispheres on either side of it."""

import math

import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.hemispheres.compiled import compiled

__all__ = ["SUMS", "split"]

SUMS = ("along", "across", "minor", "pz", "energy", "mass", "massless", "mirror", "flip", "tags")
"""What `split` returns for each hemisphere. `along` and `across` are its momentum in the frame of its
own end of the thrust axis, `minor` is Σ|across|, and `massless` is its mass without the jets' masses.
`mirror` and `flip` are ±1: the sides to which it leans across the axis and along the beam."""

_BALANCED = 1e-4  # of the momentum along the axis: a smaller one across it may be rounding alone


@compiled
def split(offsets: Array, pt: Array, eta: Array, phi: Array, mass: Array, tagged: Array) -> tuple[Array, ...]:
    """Split events of flat jets. Event e gives hemisphere 2e, which holds its leading jet, and 2e + 1.

    Returns the order that groups jets by hemisphere and falling pt, the hemispheres' offsets in that
    order, the azimuth of each event's axis, and the SUMS as (hemispheres, sums).
    """
    events, most = len(offsets) - 1, 0
    for event in range(events):
        most = max(most, offsets[event + 1] - offsets[event])
    order, bounds = np.empty(len(pt), np.int64), np.zeros(2 * events + 1, np.int64)
    axes, sums = np.zeros(events), np.zeros((2 * events, len(SUMS)))
    ranked, x, y = np.empty(most, np.int64), np.empty(most), np.empty(most)
    filled = 0
    for event in range(events):
        count = offsets[event + 1] - offsets[event]
        for i in range(count):
            jet, place = offsets[event] + i, i
            while place and pt[ranked[place - 1]] < pt[jet]:
                ranked[place] = ranked[place - 1]
                place -= 1
            ranked[place] = jet
        for i in range(count):
            angle = np.float64(phi[ranked[i]])
            x[i], y[i] = pt[ranked[i]] * math.cos(angle), pt[ranked[i]] * math.sin(angle)
        ux, uy = _axis(x, y, count)
        axes[event] = math.atan2(uy, ux)
        for side in range(2):
            hemisphere, start = 2 * event + side, filled
            along = across = minor = pz = energy = momentum = tags = first_across = first_pz = 0.0
            for i in range(count):
                forward = x[i] * ux + y[i] * uy
                if (forward < 0) != side:
                    continue
                jet, sideways = ranked[i], (y[i] * ux - x[i] * uy) * (1 - 2 * side)
                growth = math.exp(abs(np.float64(eta[jet])))
                z = math.copysign(pt[jet] * (growth - 1 / growth) / 2, eta[jet])
                p = pt[jet] * (growth + 1 / growth) / 2
                if filled == start:
                    first_across, first_pz = sideways, z
                along, across, minor, pz = along + abs(forward), across + sideways, minor + abs(sideways), pz + z
                energy, momentum = energy + math.sqrt(p * p + np.float64(mass[jet]) ** 2), momentum + p
                tags += tagged[jet]
                order[filled] = jet
                filled += 1
            bounds[hemisphere + 1] = filled
            squared = along**2 + across**2 + pz**2
            whole, massless = math.sqrt(max(energy**2 - squared, 0.0)), math.sqrt(max(momentum**2 - squared, 0.0))
            if filled - start == 1:  # exactly, for rounding errors would be scaled up to unit variance
                whole, massless = abs(np.float64(mass[order[start]])), 0.0
            mirror = -1.0 if (across if abs(across) > _BALANCED * along else first_across) < 0 else 1.0
            flip = -1.0 if (pz if pz else first_pz) < 0 else 1.0
            for at, value in enumerate((along, across, minor, pz, energy, whole, massless, mirror, flip, tags)):
                sums[hemisphere, at] = value
    return order, bounds, axes, sums


@compiled
def _axis(x: Array, y: Array, count: int) -> tuple[float, float]:
    """The unit vector that maximises Σ|p·n|, on the side of the first jet.

    It lies along Σ ±p for the best division of the jets by a line, and any such line can be turned
    until it meets a jet. So there are only as many candidates as jets.
    """
    best, ux, uy = 0.0, 1.0, 0.0
    for i in range(count):
        sum_x = sum_y = 0.0
        for j in range(count):
            cross = x[i] * y[j] - y[i] * x[j]
            sign = math.copysign(1.0, cross if cross else x[i] * x[j] + y[i] * y[j])
            sum_x, sum_y = sum_x + sign * x[j], sum_y + sign * y[j]
        if sum_x**2 + sum_y**2 > best:
            best, ux, uy = sum_x**2 + sum_y**2, sum_x, sum_y
    if not best:
        return ux, uy
    norm = math.copysign(math.sqrt(best), x[0] * ux + y[0] * uy)
    return ux / norm, uy / norm
