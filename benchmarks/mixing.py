"""Hemisphere mixing: its bias, its speed and the cost of its replica study.

    python benchmarks/mixing.py [bias speed sizes replicas]

It uses the full four-b samples where they are at hand, and otherwise their slices. Times are CPU seconds on one thread,
the best of three, after compilation. `speed` compares with pykdtree too, if that is installed.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import itertools
import time
import tracemalloc
from importlib.util import find_spec

import awkward as ak
import mixing_scorer as scorer
import numpy as np
from scipy.spatial import cKDTree

from coffea_abcdnn import Binning, Hemispheres, estimate_mixing
from coffea_abcdnn.hemispheres.tree import Tree

PEAK = {"m1": (95, 145), "m2": (85, 135)}
UNPAIRED = scorer.SHAPES
PAIRED = ("m1", "m2", *UNPAIRED)
MATCHINGS = {
    "published": ({"matching": "published"}, {}),
    "momentum (default)": ({}, {}),
    "momentum, boost": ({}, {"boost": True}),
}


def best_time(function, repeats=3):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def other_observables(jets):
    """Of the four most b-like jets. None of them is in `PAIRED`, or depends on how the jets are paired."""
    best = jets[ak.argsort(jets.btagDeepFlavB, ascending=False)][:, :4]
    pt, eta, phi = (ak.to_numpy(best[name]).astype(float) for name in ("pt", "eta", "phi"))
    i, j = np.array(list(itertools.combinations(range(4), 2))).T
    d_eta, d_phi = eta[:, i] - eta[:, j], (phi[:, i] - phi[:, j] + np.pi) % (2 * np.pi) - np.pi
    d_r, mass = np.hypot(d_eta, d_phi), np.sqrt(2 * pt[:, i] * pt[:, j] * (np.cosh(d_eta) - np.cos(d_phi)))
    total = (pt * np.exp(1j * phi)).sum(axis=1)
    return {
        "ht": pt.sum(axis=1),
        "pt2": np.sort(pt)[:, 2],
        "pt3": np.sort(pt)[:, 1],
        "least dR": d_r.min(axis=1),
        "greatest dR": d_r.max(axis=1),
        "least mass": mass.min(axis=1),
        "greatest |eta|": abs(eta).max(axis=1),
        "eta spread": np.ptp(eta, axis=1),
        "velocity along z": abs((pt * np.sinh(eta)).sum(axis=1)) / (pt * np.cosh(eta)).sum(axis=1),
        "circularity": 1 - abs((pt**2 * np.exp(2j * phi)).sum(axis=1)) / (pt**2).sum(axis=1),
        "recoil angle": abs(np.angle(total * np.exp(-1j * phi[np.arange(len(pt)), pt.argmax(axis=1)]))),
    }


def bias():
    """The survival is of a signal that adds 5% to the four-tag events."""

    def error(observables, events, jets, weight=1.0, names=None, ratios=False):
        guess = observables(events.Jet) | {"weight": np.asarray(events.weight)}
        truth = observables(jets)
        names = names or list(truth)
        return scorer.shape_error(guess, truth | {"weight": np.ones(len(jets)) * weight}, names, ratios=ratios)

    def in_peak(jets):
        return scorer.inside(scorer.columns(jets), PEAK).mean()

    four, three, public = scorer.read("qcd_4tag"), scorer.read("qcd_3tag"), scorer.madgraph_jets()
    both = ak.concatenate([four, scorer.read("hh_4tag")[: len(four) // 20]])
    excess = in_peak(both) - in_peak(four)
    print("| matching | sample | six observables | survival | eleven others |\n" + "|---" * 5 + "|")
    for name, (split, options) in MATCHINGS.items():
        libraries = [Hemispheres.from_jets(jets, scorer.four_tags(jets), **split) for jets in (four, both)]
        others = Hemispheres.from_jets(three, scorer.four_tags(three), **split)
        for label, recipients in (("4-tag", None), ("3-tag", others)):
            clean, injected = ((recipients or each).mix(library=each, **options) for each in libraries)
            survival = (in_peak(injected.Jet) - in_peak(clean.Jet)) / excess
            errors = (
                error(scorer.columns, clean, four, names=PAIRED, ratios=True),
                error(other_observables, clean, four),
            )
            print(f"| {name} | {label} | {errors[0]:.2%} | {survival:.0%} | {errors[1]:.2%} |", flush=True)
        if public:  # It was selected on its pairs' masses, which mixed events need not pass.
            jets, weight = public
            events = Hemispheres.from_jets(jets, jets.pt > 0, weight=weight, **split).mix(**options)
            errors = error(scorer.columns, events, *public, UNPAIRED), error(other_observables, events, *public)
            print(f"| {name} | MadGraph | {errors[0]:.2%} (without m1 and m2) | | {errors[1]:.2%} |", flush=True)


def scaled_points(hemispheres):
    """Each category's points, as the search sees them."""
    keys = hemispheres.keys
    groups = [keys.values[keys.categories == code] for code in np.unique(keys.categories) if code]
    return [values / np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1) for values in groups]


def search_time(hemispheres, make=cKDTree):
    """Of the k = 11 queries alone, in trees that are already built."""
    trees = [(make(points), points) for points in scaled_points(hemispheres)]
    return best_time(lambda: [tree.query(points, k=11) for tree, points in trees])


def own_search(points):
    rows = np.arange(len(points))
    owners = np.stack([rows, rows], axis=1).astype(np.uint32)
    found = np.empty((len(rows), 10), np.int32), np.empty((len(rows), 10), np.float32)
    Tree(points, rows, owners).query(points, owners, rows, *found)


def speed():
    trees = [cKDTree]
    if find_spec("pykdtree"):
        from pykdtree.kdtree import KDTree

        trees.append(KDTree)
    jets = scorer.read("qcd_4tag")
    tagged = jets.btagDeepFlavB > 0.7
    print("| matching | split, match, assemble | cKDTree's queries | ratio | search: own | cKDTree | pykdtree |")
    print("|---" * 7 + "|")
    for name in ("momentum", "published"):
        hemispheres = Hemispheres.from_jets(jets, tagged, matching=name)
        whole = best_time(lambda name=name: Hemispheres.from_jets(jets, tagged, matching=name).mix(), 4)
        baseline, groups = search_time(hemispheres), scaled_points(hemispheres)
        searches = [own_search, *(lambda p, make=make: make(p).query(p, k=11) for make in trees)]
        built = " | ".join(f"{best_time(lambda s=s, g=groups: list(map(s, g))):.3f} s" for s in searches)
        print(f"| {name} | {whole:.3f} s | {baseline:.3f} s | {whole / baseline:.2f} | {built} |", flush=True)


def sizes():
    """Random jets, which nothing was tuned to."""
    print("| jets an event | events | split | match and assemble | µs an event | over cKDTree's queries |")
    print("|---" * 6 + "|")
    rng = np.random.default_rng(0)
    for count, size in itertools.product((4, 20), (10**3, 10**5, 10**6)):
        draws = rng.random((5, count * size), np.float32)
        fields = {"pt": 30 - 50 * np.log1p(-draws[0]), "eta": 4.8 * draws[1] - 2.4, "phi": 6.28 * draws[2] - 3.14}
        jets = ak.unflatten(ak.zip({**fields, "mass": 10 * draws[3], "tag": draws[4]}), np.full(size, count))
        tagged = ak.argsort(jets.tag) < 4
        hemispheres, repeats = Hemispheres.from_jets(jets, tagged), 3 if size < 10**6 else 1
        split = best_time(lambda j=jets, t=tagged: Hemispheres.from_jets(j, t), repeats)
        whole = best_time(lambda j=jets, t=tagged: Hemispheres.from_jets(j, t).mix(), repeats)
        ratio = f"{whole / search_time(hemispheres):.2f}" if size < 10**6 else ""
        print(f"| {count} | {size:,} | {split:.3f} s | {whole - split:.3f} s | {whole / size * 1e6:.1f} | {ratio} |")


def replicas():
    """The observable is the leading jet's pt, which stands in for a classifier and costs next to nothing."""
    jets = scorer.read("qcd_4tag")
    tagged = jets.btagDeepFlavB > 0.7
    binnings = {"pt1": Binning("pt1", np.linspace(30, 430, 81))}

    def run(count, reweight=False):
        settings = {"signal_region": {"pt1": (100, 200)}, "replicas": count, "reweight": reweight}
        estimate_mixing(Hemispheres.from_jets(jets, tagged), lambda e: {"pt1": e.Jet.pt[:, 0]}, binnings, settings)

    run(5)
    one = best_time(lambda: Hemispheres.from_jets(jets, tagged).mix())
    for count, reweight in ((200, False), (0, True), (20, True)):
        whole = best_time(lambda count=count, reweight=reweight: run(count, reweight), 1)
        print(f"{count} replicas, reweight {reweight}: {whole:.1f} s, or {whole / one:.0f} mixes of {one:.3f} s")
    for count in (5, 50):
        tracemalloc.start()
        run(count)
        print(f"peak memory with {count} replicas: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()


if __name__ == "__main__":
    for study in scorer.chosen_studies(__doc__, bias, speed, sizes, replicas):
        study()
