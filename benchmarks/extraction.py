"""Extraction against a bare coffea processor with the same selection, on the ttjj data or their slice.

    python benchmarks/extraction.py [--rounds 31]

Both run in this process on the iterative executor, by turns; the figure is the median ratio of CPU times.
"""

import statistics
import tempfile
import time
import warnings

import awkward as ak
import cases
from coffea import processor
from coffea.nanoevents import NanoAODSchema

from coffea_abcdnn import extract, run

FILES = sorted(map(str, cases.DATA.glob("ttjj/data_*.root")))
CONFIG = cases.config("ttjj")


class Bare(processor.ProcessorABC):
    """The features and controls of the control regions. No identity, weights, checks or cutflow."""

    def process(self, events):
        jets = events.Jet[(events.Jet.pt > 20) & (abs(events.Jet.eta) < 2.4)]
        nj, nb = ak.num(jets), ak.sum(jets.btagDeepFlavB > 0.7, axis=1)
        keep = (nj >= 7) & (nb >= 2) & ~((nj >= 9) & (nb >= 3))
        pt = ak.sort(jets.pt[keep], ascending=False)
        columns = {"nj": nj[keep], "nb": nb[keep], "met": events.MET.pt[keep], "ht": ak.sum(pt, axis=1)}
        columns |= {"pt5": pt[:, 4], "pt6": pt[:, 5]}
        return {name: processor.column_accumulator(ak.to_numpy(values)) for name, values in columns.items()}


def bare():
    runner = processor.Runner(processor.IterativeExecutor(status=False), schema=NanoAODSchema, metadata_cache={})
    return len(runner({"data": FILES}, Bare(), treename="Events")["ht"].value)


def in_memory():
    return len(extract(CONFIG).data["ht"])


def saved_for_resume():
    with tempfile.TemporaryDirectory() as folder:
        run(CONFIG, folder, step="extract")


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    cases.announce(cases.TTJJ)
    warnings.simplefilter("ignore")
    NanoAODSchema.warn_missing_crossrefs = False
    assert bare() == in_memory()
    rounds = [[seconds(function) for function in (bare, in_memory, saved_for_resume)] for _ in range(options.rounds)]
    for index, name in enumerate(["bare coffea processor", "extract()", "run(step='extract')"]):
        ratio = statistics.median(times[index] / times[0] for times in rounds)
        print(f"{name:24}{statistics.median(times[index] for times in rounds):6.3f} s  {ratio:5.2f} × bare")


if __name__ == "__main__":
    main()
