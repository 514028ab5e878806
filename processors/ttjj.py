"""All-hadronic ttbar with extra jets, the study of the ABCDnn paper (arXiv:2008.03636)."""

import awkward as ak
from coffea import processor


class TTJets(processor.ProcessorABC):
    """Events in, columns out: one row for each event, and a mask that says which to keep."""

    def process(self, events):
        jets = events.Jet[(events.Jet.pt > 20) & (abs(events.Jet.eta) < 2.4)]
        nj, pt = ak.num(jets), ak.pad_none(ak.sort(jets.pt, ascending=False), 6)
        return {
            "selected": nj >= 6,
            "nj": nj,
            "nb": ak.sum(jets.btagDeepFlavB > 0.7, axis=1),
            "met": (events.PFMET if "PFMET" in events.fields else events.MET).pt,
            "ht": ak.sum(jets.pt, axis=1),
            "pt5": pt[:, 4],
            "pt6": pt[:, 5],
        }
