"""A bump hunt in HT with many jets and b tags: categories, weight systematics and a jet energy shift."""

import awkward as ak
import numpy as np
from coffea import processor
from coffea.analysis_tools import Weights

JET_SCALE = {"jesDown": 0.98, "jesUp": 1.02}


class Search(processor.ProcessorABC):
    def process(self, events):
        pt = events.Jet.pt * JET_SCALE.get(events.metadata["shift"], 1.0)
        good = (pt > 20) & (abs(events.Jet.eta) < 2.4)
        jets, pt = events.Jet[good], pt[good]
        nj, nb, ht = ak.num(jets), ak.sum(jets.btagDeepFlavB > 0.7, axis=1), ak.sum(pt, axis=1)
        central = ak.fill_none(abs(ak.firsts(jets.eta)) < 0.9, False)
        columns = {"selected": nj >= 6, "nj": nj, "nb": nb, "ht": ht, "met": events.MET.pt}
        columns |= {"central": central, "forward": ~central}
        if not events.metadata["isMC"]:
            return columns
        weights, tags = Weights(len(events)), ak.to_numpy(nb)
        weights.add("generator", ak.to_numpy(events.genWeight))
        weights.add("btag", 0.98**tags, weightUp=1.01**tags, weightDown=0.95**tags)
        if events.metadata["role"] == "signal":
            weights.add("resonance", as_resonance(events, (nj >= 9) & (nb >= 3)))
        return columns | {"weight": weights}


def as_resonance(events, busy):
    """The examples have no signal sample, so this weights ttbar into a peak, mostly in `busy` events. Leave it out."""
    mass, ht = float(events.metadata["sample"].lstrip("x")), ak.sum(events.Jet.pt, axis=1)
    weight = ak.to_numpy(np.exp(-0.5 * ((ht - mass) / (0.1 * mass)) ** 2) * (1 + 14 * busy))
    return weight / weight.mean()
