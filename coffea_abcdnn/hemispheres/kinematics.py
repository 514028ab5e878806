"""Variables that describe any multijet event, whatever the analysis."""

import math

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.hemispheres import jets as flat_jets
from coffea_abcdnn.hemispheres.compiled import compiled

__all__ = ["KINEMATICS", "kinematics"]

KINEMATICS = (
    "number of jets",
    "HT",
    "pT of all jets",
    "pT of jet 1",
    "pT of jet 2",
    "pT of jet 3",
    "pT of jet 4",
    "mass of four jets",
    "pT of four jets",
    "speed along the beam",
    "mean |η|",
    "largest Δη",
    "smallest ΔR",
    "ΔR of the other pair",
)
"""All but the first three are of four jets: the hardest tagged ones, filled up with the hardest others."""


def kinematics(jets: ak.Array, tagged: ak.Array) -> Array:
    """Compute the `KINEMATICS`. What needs a jet that an event lacks is zero.

    Args:
        jets: Each event's jets in falling pt, with pt, eta, phi and a mass or an energy.
        tagged: Their mask of tags.

    Returns:
        A float32 array of (events, variables).
    """
    flat, offsets = ak.flatten(jets), np.r_[0, np.cumsum(np.asarray(ak.num(jets)))]
    pt, eta, phi = (np.asarray(flat[name], np.float32) for name in ("pt", "eta", "phi"))
    mass = flat_jets.masses(flat).astype(np.float32)
    momenta = np.stack([pt * np.cos(phi), pt * np.sin(phi), pt * np.sinh(eta), np.hypot(pt * np.cosh(eta), mass)], 1)
    return _kinematics(offsets, pt, eta, phi, momenta, np.asarray(ak.flatten(tagged), bool))


@compiled
def _kinematics(offsets: Array, pt: Array, eta: Array, phi: Array, momenta: Array, tagged: Array) -> Array:
    values, chosen = np.zeros((len(offsets) - 1, len(KINEMATICS)), np.float32), np.zeros(4, np.int64)
    for event in range(len(values)):
        row, start, stop = values[event], offsets[event], offsets[event + 1]
        spare, count, all_x, all_y = 4, 0, 0.0, 0.0
        for jet in range(start, stop):
            spare -= tagged[jet]
        x, y, z, energy = 0.0, 0.0, 0.0, 0.0
        for jet in range(start, stop):
            row[1] += pt[jet]
            all_x, all_y = all_x + momenta[jet, 0], all_y + momenta[jet, 1]
            if count < 4 and (tagged[jet] or spare > 0):
                spare -= not tagged[jet]
                chosen[count], row[3 + count] = jet, pt[jet]
                row[10] += abs(eta[jet]) / 4
                x, y, z = x + momenta[jet, 0], y + momenta[jet, 1], z + momenta[jet, 2]
                energy, count = energy + momenta[jet, 3], count + 1
        row[0], row[2] = stop - start, math.sqrt(all_x**2 + all_y**2)
        row[7], row[8] = math.sqrt(max(energy**2 - x**2 - y**2 - z**2, 0.0)), math.sqrt(x**2 + y**2)
        row[9] = abs(z) / max(energy, 1e-30)
        for first in range(count):
            for second in range(first):
                row[11] = max(row[11], abs(eta[chosen[first]] - eta[chosen[second]]))
                distance = _delta_r(eta, phi, chosen[first], chosen[second])
                if first == 1 or distance < row[12]:
                    row[12] = distance
                    if count == 4:
                        third = 0 if second else 1 if first > 1 else 2
                        row[13] = _delta_r(eta, phi, chosen[third], chosen[6 - first - second - third])
    return values


@compiled
def _delta_r(eta: Array, phi: Array, one: int, other: int) -> float:
    turn = float(phi[one] - phi[other])
    return math.sqrt((eta[one] - eta[other]) ** 2 + (turn - math.tau * round(turn / math.tau)) ** 2)
