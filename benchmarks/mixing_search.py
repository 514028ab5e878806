"""Hemisphere mixing as a search uses it, on the full four-b samples.

    python benchmarks/mixing_search.py [parts variants pulls planted madgraph]

parts     closure/hh.py's measures, with each 20,000 four-tag events in turn as the data
variants  the same for other settings, averaged over three parts
pulls     μ / σ in disjoint parts, each fitted to its own data
planted   the verdict when the data gain or lose 7% in the sidebands above a score of 0.5
madgraph  the preselected MadGraph sample
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import json
import logging
import sys
import tempfile
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
from cases import SHARED

from coffea_abcdnn import Binning, Hemispheres, Result, estimate_mixing, measure

sys.path += [str(SHARED / "closure"), str(Path(__file__).parents[1] / "processors")]
import fourb
import hh
import score
from hh4b import HH4b

QCD, THREE, SIGNAL = fourb.read("qcd_4tag"), fourb.read("qcd_3tag"), fourb.read("hh_4tag")[3000:]
SIZE, TRUTH = hh.DATA_EVENTS, hh.in_window(QCD)
BINNINGS = {"likeness": Binning("likeness", hh.EDGES)}
BINNINGS |= {name: Binning(name, np.quantile(TRUTH[name], np.linspace(0, 1, 11))) for name in hh.SHAPES}
VARIANTS = {
    "self": [{}, {"reweight": False, "replicas": 20}, {"neighbours": 10}, {"reweight": False, "neighbours": 66}],
    "realistic": [{}, {"donors": "data"}, {"donors": "none"}, {"reweight": False, "replicas": 20}],
}


def split(jets, run, weight=1.0):
    ids = {"run": np.full(len(jets), run), "luminosityBlock": np.ones(len(jets), int), "event": np.arange(len(jets))}
    tagged = hh.Processor().jets(ak.Array({"Jet": jets}), "")["tagged"]
    return Hemispheres.from_jets(jets, tagged, ids=ids, weight=np.full(len(jets), weight))


def softened(jets):
    return jets[
        np.random.default_rng(0).random(len(jets)) < np.exp(-(ak.to_numpy(ak.sum(jets.pt, axis=1)) - 200) / 700)
    ]


def result_of(outcome):
    return Result.build(outcome.estimate, outcome.samples, None, outcome.binnings, observed=outcome.observed)


def predict(data, recipients=None, leak=0.0, settings=None):
    strength, others = hh.SIGNAL_EVENTS / len(SIGNAL) / SIZE, {}
    if recipients is not None:
        others["recipients"] = split(recipients, 3)
        others["parts"] = {"hh": split(SIGNAL, 4, leak * strength * len(recipients))} if leak else {}
    settings = {"signal_region": hh.WINDOW, **(settings or {})}
    signals = {"hh": split(SIGNAL, 2, strength * len(data))}
    process = hh.Processor().process
    return result_of(
        estimate_mixing(split(data, 1), process, BINNINGS, settings, signals=signals, unblind=True, **others)
    )


def fitted(result, data=None):
    with tempfile.TemporaryDirectory() as folder:
        result.write_fit(folder)
        workspace = json.loads(Path(folder, "workspace.json").read_text())
        if data is not None:
            workspace["observations"][0]["data"] = data.tolist()
        Path(folder, "other.json").write_text(json.dumps(workspace))
        return measure(Path(folder, "other.json"))


def measures(case, part, settings=None):
    """The yield, the shape error, the cost, the fake signal, and the verdict's p-value."""
    own = np.arange(len(QCD)) // SIZE == part
    recipients = None if case == "self" else softened(ak.concatenate([THREE, QCD[~own]]))
    result = predict(QCD[own], recipients, 0.3 * (case == "realistic"), settings)
    truth, signal = hh.histogram(QCD) * SIZE / len(QCD), hh.histogram(SIGNAL) * hh.SIGNAL_EVENTS / len(SIGNAL)
    fit, events = fitted(result, truth), {name: result.events()[name].astype(float) for name in (*hh.SHAPES, "weight")}
    error = score.shape_error(events, {name: TRUTH[name] for name in hh.SHAPES})
    cost = fit.expected_limits[2] / hh.known_background_limit(signal, truth)
    return result.total.value / truth.sum(), error, cost, abs(fit.mu) / fit.error, result.validation.p_value


def row(*labels, values):
    print("|", " | ".join([*map(str, labels), *(f"{value:.3f}" for value in values)]), "|", flush=True)


def parts():
    print("| case | part | yield | error | cost | fake | p |")
    for case in ("self", "realistic"):
        for part in range(1, len(QCD) // SIZE):
            row(case, part, values=measures(case, part))


def variants():
    print("| case | settings | yield | error | cost | fake |")
    for case, all_settings in VARIANTS.items():
        for settings in all_settings:
            found = [measures(case, part, {"replicas": 0} | settings)[:4] for part in (3, 4, 5)]
            row(case, settings, values=np.mean(found, axis=0))


def pulls():
    print("| case | parts | events | mean | width | failed |")
    for case, count, size in (("self", 24, 5000), ("three", 20, 2000)):
        rest, found = ak.concatenate([THREE, QCD[count * size :]]), []
        for part in range(count):
            recipients = None if case == "self" else softened(rest[part::count])
            result = predict(QCD[part * size : (part + 1) * size], recipients, settings={"replicas": 10})
            found.append(((fit := fitted(result)).mu / fit.error, result.passed is False))
        values, failed = np.transpose(found)
        row(case, count, size, values=(values.mean(), values.std(ddof=1), failed.mean()))


def planted():
    """The classifier is trained once. The change is made to recorded data alone, so that no mixed event inherits it."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    def inputs(events):
        return np.transpose(list(HH4b().process(events).values()))

    training = [inputs(ak.Array({"Jet": each})) for each in (THREE[:20_000], SIGNAL)]
    model = HistGradientBoostingClassifier(max_iter=30, max_leaf_nodes=12, class_weight="balanced", random_state=0)
    model.fit(np.concatenate(training), np.repeat([0, 1], [len(each) for each in training]))
    print("| recipients | change | p |")
    for recipients in (split(THREE, 3), None):
        for change in (0, 0.07, -0.07):

            def process(events, change=change):
                table = HH4b().process(events)
                table["score"] = model.predict_proba(np.transpose(list(table.values())))[:, 1]
                chosen = (table["score"] > 0.5) & np.asarray(events.run == 1) & ("donor1" not in events.fields)
                return table | {"weight": events.weight * (1 + change * chosen)}

            binnings = {
                "score": Binning("score", np.linspace(0, 1, 21)),
                "m4j": Binning("m4j", np.linspace(0, 1500, 16)),
            }
            settings = {"signal_region": hh.WINDOW, "replicas": 0, "reweight": ["m1", "m2"]}
            outcome = estimate_mixing(split(QCD, 1), process, binnings, settings, recipients=recipients)
            print(
                f"| {'3-tag' if recipients else 'data'} | {change:+.0%} | {result_of(outcome).validation.p_value:.2g} |"
            )


def madgraph():
    """The sample was preselected on its pair masses, and `process` does not repeat that cut."""
    tree = uproot.open(SHARED / "data" / "public" / "bbbb.root")["Tree"].arrays()
    jets = ak.zip({key: tree[f"jet{key.title()}"] for key in ("pt", "eta", "phi", "energy")})
    jets = ak.with_field(jets, np.sqrt(np.maximum(jets.energy**2 - (jets.pt * np.cosh(jets.eta)) ** 2, 0)), "mass")
    jets = ak.with_field(jets, ak.ones_like(jets.pt), "btagDeepFlavB")
    data = Hemispheres.from_jets(jets, jets.pt > 0, weight=tree.weight)
    for settings in ({}, {"reweight": False}):
        settings = {"signal_region": hh.WINDOW, "replicas": 10} | settings
        result = result_of(estimate_mixing(data, hh.Processor().process, BINNINGS, settings, unblind=True))
        observed = result.signal_regions["signal"].observed
        events, truth = ({name: each[name] for name in (*hh.SHAPES, "weight")} for each in (result.events(), observed))
        total = observed["weight"].sum()
        print(f"{settings}: yield {result.total.value / total:.3f} ± {result.total.error / total:.3f}", end=", ")
        print(f"error {score.shape_error(events, truth):.3f}, {result.validation.verdict}", result.remarks)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    STUDIES = {each.__name__: each for each in (parts, variants, pulls, planted, madgraph)}
    for name in sys.argv[1:] or STUDIES:
        STUDIES[name]()
