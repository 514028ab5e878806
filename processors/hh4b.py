"""HH → 4b, after the CMS search that introduced hemisphere mixing (arXiv:1810.11854)."""

import awkward as ak
import numpy as np
import vector
from coffea import processor

LOOSE, MEDIUM = 0.3, 0.7
P4 = ("pt", "eta", "phi", "mass")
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
        jets = vector.array({name: ak.to_numpy(ak.flatten(best[name])).reshape(-1, 4).astype(float) for name in P4})
        jets = jets.to_pxpypzenergy()  # sums are much faster in these coordinates
        one, other = ((jets[:, first] + jets[:, second]).mass for first, second in PAIRINGS.T.reshape(2, 2, 3))
        chosen = np.arange(len(events)), abs(one - other).argmin(axis=1)
        total, pt = jets.sum(axis=1), jets.pt
        return {
            "m1": np.maximum(one, other)[chosen],
            "m2": np.minimum(one, other)[chosen],
            "m4j": total.mass,
            "pt4j": total.pt,
            "pt1": pt.max(axis=1),
            "pt4": pt.min(axis=1),
            "ht": pt.sum(axis=1),
            "deta": np.ptp(jets.eta, axis=1),
        }
