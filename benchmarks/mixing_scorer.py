"""The four-b samples, their analysis, and the measures by which the mixing benchmarks judge a prediction."""

import itertools
import sys

import awkward as ak
import numpy as np
import uproot
from cases import DATA, ROOT
from scipy.optimize import brentq

from coffea_abcdnn import Hemispheres

sys.path.append(str(ROOT / "processors"))
from hh4b import MEDIUM, HH4b

FULL = DATA != ROOT / "data"
SAMPLES = "the full samples" if FULL else "the slices in data/"
WINDOW = {"m1": [90, 150], "m2": [80, 140]}
SHAPES = ("m4j", "pt1", "pt4", "pt4j")
LIKENESS_EDGES = [0, 0.02, 0.05, *np.arange(1, 11) / 10]
_PEAK = {"m4j": (430, 50), "m1": (122, 18), "m2": (110, 18)}  # where the signal is, and how wide
_CUTS = [*np.linspace(0.05, 0.95, 19), 0.99]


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
    """The RMS of predicted / true − 1 at equal totals, less the truth's own noise.

    It is taken over the columns in `names` and, with `ratios`, the ratio of each two. Each has the truth's 5% quantiles
    as bins, and the top 1% as one more. Either table may have a `weight`.
    """
    pairs = [(name, None) for name in names] + list(itertools.combinations(names, 2) if ratios else ())
    shares = [np.asarray(each.get("weight", np.ones(len(each[names[0]]))), float) for each in (predicted, true)]
    guessed, known = (each / each.sum() for each in shares)
    squares = []
    for top, bottom in pairs:
        guess, truth = (np.asarray(t[top], float) / (t[bottom] if bottom else 1) for t in (predicted, true))
        cuts = np.unique(np.quantile(truth, _CUTS, weights=known, method="inverted_cdf"))
        found, wanted, noise = (
            np.bincount(np.searchsorted(cuts, values), weight, len(cuts) + 1)
            for values, weight in ((guess, guessed), (truth, known), (truth, known**2))
        )
        squares.append(np.mean(((found - wanted) ** 2 - noise * (1 - wanted)) / wanted**2))
    return float(np.sqrt(max(np.mean(squares), 0)))


def ideal_limit(signal, background):
    """The median 95% limit on μ from these histograms, if the background were known exactly."""

    def asimov(mu):
        return 2 * np.sum(mu * signal + background * np.log(background / (background + mu * signal)))

    return brentq(lambda mu: asimov(mu) - 1.96**2, 1e-4, 1e4)


def row(*labels, values):
    print("|", " | ".join([*map(str, labels), *(f"{value:.3f}" for value in values)]), "|", flush=True)
