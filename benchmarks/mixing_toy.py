"""Four-jet toy events for which hemisphere mixing is right.

Each event is two dijet systems, back to back. Their momenta, masses and rapidities are correlated, and
given those they decay independently. In the signal they decay alike, which mixing undoes.
"""

from dataclasses import replace
from functools import cache

import awkward as ak
import numpy as np

from coffea_abcdnn import Binning, Hemispheres, Result, estimate_mixing
from coffea_abcdnn.core.columns import scaled, take


def jets(rng, size, signal=False):
    """Jagged jets, all to be tagged."""
    common, own = rng.normal(size=(3, size, 1)), rng.normal(size=(3, size, 2))
    pt = 200 * np.exp(0.25 * common[0] + 0.05 * own[0])
    mass = 0.35 * pt * np.exp(0.15 * common[1] + 0.2 * own[1])
    rapidity = 0.6 * common[2] + 0.4 * own[2]
    azimuth = rng.uniform(-np.pi, np.pi, (size, 1)) + np.array([0, np.pi]) + rng.normal(0, 0.1, (size, 2))
    cosine, turn = rng.uniform(0, 0.7, (size, 2)), rng.uniform(0, 2 * np.pi, (size, 2))
    if signal:
        cosine[:, 1], turn[:, 1] = abs(cosine[:, 0] + rng.normal(0, 0.03, size)), turn[:, 0] + rng.normal(0, 0.2, size)
    # Decay at rest, boost along the system's momentum, and then along the beam.
    transverse, sign = np.hypot(pt, mass), np.array([1, -1])[:, None, None]
    along, sine = (pt + sign * transverse * cosine) / 2, sign * mass / 2 * np.sqrt(1 - cosine**2)
    jet_pt = np.hypot(along, sine * np.cos(turn))
    fields = {
        "pt": jet_pt,
        "eta": np.arcsinh(sine * np.sin(turn) / jet_pt) + rapidity,
        "phi": (np.arctan2(sine * np.cos(turn), along) + azimuth + np.pi) % (2 * np.pi) - np.pi,
        "mass": np.zeros_like(jet_pt),
    }
    flat = {name: values.transpose(1, 2, 0).astype(np.float32).ravel() for name, values in fields.items()}
    return ak.unflatten(ak.zip(flat), np.full(size, 4))


def features(jets):
    """`balance` compares how the two pairs share their pt, `planes` their decay planes; `mass` adds their masses."""
    pt, eta, phi = (ak.to_numpy(jets[name][:, :4]).astype(float) for name in ("pt", "eta", "phi"))
    order = np.argsort(-np.cos(phi - np.take_along_axis(phi, pt.argmax(axis=1)[:, None], 1)), axis=1)
    (pt, other), (eta, other_eta), (phi, other_phi) = (
        np.take_along_axis(each, order, 1).reshape(-1, 2, 2).T for each in (pt, eta, phi)
    )
    share, d_eta, d_phi = abs(pt - other) / (pt + other), eta - other_eta, phi - other_phi
    plane = np.arctan2(abs(d_eta), abs(np.sin(d_phi)))
    mass = np.sqrt(2 * pt * other * (np.cosh(d_eta) - np.cos(d_phi)))
    return {"balance": abs(share[0] - share[1]), "planes": abs(plane[0] - plane[1]), "mass": mass.sum(axis=0)}


def process(events):
    return features(events["Jet"])


def sample(jets, weight=1.0, **options):
    return Hemispheres.from_jets(jets, jets.pt > 0, weight=np.full(len(jets), weight), **options)


def in_window(table):
    return take(table, table["planes"] <= WINDOW["planes"][1])


WINDOW = {"planes": (None, 0.5)}
BINNINGS = {"balance": Binning("balance", np.linspace(0, 0.6, 11)), "mass": Binning("mass", np.linspace(80, 240, 11))}


@cache
def shares():
    """Each bin's share of all background events, in the signal region, from two million of them."""
    size = 2_000_000
    table = features(jets(np.random.default_rng(2**40), size))
    inside = in_window(table)
    return {name: binning.fill(inside).values / size for name, binning in BINNINGS.items()}


class MixingToy:
    """About `size` background and `signal` signal events.

    By default the fit's data are drawn afresh, so the prediction is that of the background alone. With
    `same_data`, the data that are fitted are those that are mixed, signal and all, as in an analysis.
    """

    def __init__(self, size=5000, signal=150, replicas=20, same_data=False):
        self.size, self.signal, self.replicas, self.same_data = size, signal, replicas, same_data

    def truth(self, feature):
        return self.size * shares()[feature]

    def run(self, rng):
        def draw(signal):
            return ak.concatenate([jets(rng, rng.poisson(self.size)), jets(rng, rng.poisson(signal), signal=True)])

        data, simulated = draw(self.signal * self.same_data), jets(rng, 4 * self.size, signal=True)
        signals = {"signal": sample(simulated, self.signal / len(simulated))} if self.same_data else {}
        settings = {"signal_region": WINDOW, "replicas": self.replicas}
        outcome = estimate_mixing(sample(data), process, BINNINGS, settings, signals=signals, unblind=True)
        samples, observed = outcome.samples, outcome.observed
        if not self.same_data:
            observed, signal = (in_window(features(each)) for each in (draw(self.signal), simulated))
            samples = replace(samples, signals={"signal": scaled(signal, self.signal / len(simulated))})
        return Result.build(outcome.estimate, samples, None, BINNINGS, observed=observed)
