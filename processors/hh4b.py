"""HH → 4b, after the CMS search that introduced hemisphere mixing (arXiv:1810.11854)."""

import awkward as ak
import numpy as np
from coffea import processor

LOOSE, MEDIUM = 0.3, 0.7
PAIRINGS = np.array([[0, 1, 2, 3], [0, 2, 1, 3], [0, 3, 1, 2]])


class HH4b(processor.ProcessorABC):
    def jets(self, events, role):
        """Recorded events in, the jets to mix and their tags out."""
        jets = events.Jet[["pt", "eta", "phi", "mass", "btagDeepFlavB"]]
        jets = jets[(jets.pt > 30) & (abs(jets.eta) < 2.4)]
        score = jets.btagDeepFlavB
        medium = ak.sum(score > MEDIUM, axis=1)
        if role == "validation":  # four loose tags and no medium one
            return {
                "Jet": jets,
                "tagged": score > LOOSE,
                "selected": (ak.sum(score > LOOSE, axis=1) >= 4) & (medium == 0),
            }
        if role == "recipients":  # three tags: the next most b-like jet stands in for the fourth
            rank = ak.argsort(ak.argsort(score, ascending=False))
            return {"Jet": jets, "tagged": rank < 4, "selected": (medium == 3) & (ak.num(jets) >= 4)}
        return {"Jet": jets, "tagged": score > MEDIUM, "selected": medium >= 4}

    def process(self, events):
        """Those jets in, recorded or mixed, and columns out. The two pairs closest in mass are the Higgs bosons."""
        best = events.Jet[ak.argsort(events.Jet.btagDeepFlavB, ascending=False)[:, :4]]
        pt, eta, phi, m = (
            ak.to_numpy(ak.flatten(best[name])).reshape(-1, 4).T.astype(float) for name in ("pt", "eta", "phi", "mass")
        )
        p4 = np.stack([pt * np.cos(phi), pt * np.sin(phi), pt * np.sinh(eta), np.hypot(pt * np.cosh(eta), m)])
        one, other = mass(p4[:, PAIRINGS[:, ::2]] + p4[:, PAIRINGS[:, 1::2]]).swapaxes(0, 1)
        chosen = abs(one - other).argmin(axis=0), np.arange(len(events))
        total = p4.sum(axis=1)
        return {
            "m1": np.maximum(one, other)[chosen],
            "m2": np.minimum(one, other)[chosen],
            "m4j": mass(total),
            "pt4j": np.hypot(total[0], total[1]),
            "pt1": pt.max(axis=0),
            "pt4": pt.min(axis=0),
            "ht": pt.sum(axis=0),
            "deta": np.ptp(eta, axis=0),
        }


def mass(p4):
    return np.sqrt(np.maximum(p4[3] ** 2 - p4[0] ** 2 - p4[1] ** 2 - p4[2] ** 2, 0))
