"""The four-b samples, their analysis, and the measures by which the mixing benchmarks judge a prediction."""

import sys

import awkward as ak
import numpy as np
import scoring
import uproot
from cases import DATA, FULL, ROOT, announce, parser, print_row
from scipy.optimize import brentq

from coffea_abcdnn import Hemispheres

sys.path.append(str(ROOT / "processors"))
from hh4b import MEDIUM, HH4b

SAMPLES = "the full-size fourb samples" if FULL else "the slices of fourb in data/"
WINDOW = {"m1": [90, 150], "m2": [80, 140]}
SHAPES = ("m4j", "pt1", "pt4", "pt4j")
LIKENESS_EDGES = [0, 0.02, 0.05, *np.arange(1, 11) / 10]
_PEAK = {"m4j": (430, 50), "m1": (122, 18), "m2": (110, 18)}  # where the signal is, and how wide


def read(name):
    """A sample's jets."""
    return uproot.open(DATA / "fourb" / f"{name}.root")["Events"].arrays(filter_name="Jet_*", how="zip")["Jet"]


def madgraph_jets():
    """The jets and weights of Manole et al.'s pp → bbbb events (arXiv:2208.02807), or None where they are absent."""
    if not (path := DATA / "public" / "bbbb.root").exists():
        return None
    tree = uproot.open(path)["Tree"].arrays()
    mass = np.sqrt(np.maximum(tree.jetEnergy**2 - (tree.jetPt * np.cosh(tree.jetEta)) ** 2, 0))
    fields = {"pt": tree.jetPt, "eta": tree.jetEta, "phi": tree.jetPhi, "mass": mass}
    return ak.zip(fields | {"btagDeepFlavB": ak.ones_like(mass)}), np.asarray(tree.weight, float)


def four_tags(jets):
    """The medium tags, and the next most b-like jets where there are fewer than four."""
    return (jets.btagDeepFlavB > MEDIUM) | (ak.argsort(ak.argsort(jets.btagDeepFlavB, ascending=False)) < 4)


def split(jets, run, weight=1.0, **options):
    ids = {"run": np.full(len(jets), run), "luminosityBlock": np.ones(len(jets), int), "event": np.arange(len(jets))}
    return Hemispheres.from_jets(jets, four_tags(jets), ids=ids, weight=np.ones(len(jets)) * weight, **options)


def process(events):
    """The example's columns, and `likeness`: a fixed discriminant, so that no training adds noise to the measures."""
    table = HH4b().process(events)
    squares = sum(((table[name] - centre) / width) ** 2 for name, (centre, width) in _PEAK.items())
    return {name: table[name] for name in (*WINDOW, *SHAPES)} | {"likeness": np.exp(-squares / 2)}


def columns(jets):
    return process(ak.Array({"Jet": jets}))


def inside(table, window=WINDOW):
    """A mask of the events in a `window`."""
    return np.all([(table[name] >= low) & (table[name] < high) for name, (low, high) in window.items()], axis=0)


def in_window(jets):
    table = columns(jets)
    return {name: values[inside(table)] for name, values in table.items()}


def shape_error(predicted, true, names, *, ratios=True):
    """`scoring.shape_error` over the columns in `names` and, with `ratios`, the ratio of each two."""
    table = {name: true[name] for name in names} | {"weight": true.get("weight", np.ones(len(true[names[0]])))}
    return scoring.shape_error(scoring.true_histograms(table)[: None if ratios else len(names)], predicted)


def ideal_limit(signal, background):
    """The median 95% limit on μ from these histograms, if the background were known exactly."""

    def asimov(mu):
        return 2 * np.sum(mu * signal + background * np.log(background / (background + mu * signal)))

    return brentq(lambda mu: asimov(mu) - 1.96**2, 1e-4, 1e4)


def row(*labels, values):
    print_row(*map(str, labels), *(f"{value:.3f}" for value in values))


def chosen_studies(description, *studies, samples=SAMPLES):
    """Those of the functions that the command line names, or all."""
    options, known = parser(description), {each.__name__: each for each in studies}
    options.add_argument("studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(known)}; by default all")
    names = options.parse_args().studies or list(known)
    if unknown := [name for name in names if name not in known]:
        options.error(f"there is no study {unknown[0]!r}")
    announce(samples)
    return [known[name] for name in names]
