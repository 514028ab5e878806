"""Hemisphere mixing as a search uses it, on the full four-b samples or else on their slices.

    python benchmarks/mixing_search.py [parts variants pulls planted madgraph]

parts     yield, shape error, cost, fake signal and recovery, with each sixth of the four-tag events as the data
variants  the first four for other settings, averaged over three parts
pulls     μ / σ in disjoint parts, each fitted to its own data
planted   the verdict when the data gain or lose 7% in the sidebands above a score of 0.5
madgraph  the preselected MadGraph sample, where it is at hand
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import json
import logging
import tempfile
from pathlib import Path

import awkward as ak
import mixing_scorer as scorer
import numpy as np
from mixing_scorer import SHAPES, WINDOW, row, split

from coffea_abcdnn import Binning, Result, estimate_mixing, measure

QCD, THREE, HH = (scorer.read(name) for name in ("qcd_4tag", "qcd_3tag", "hh_4tag"))
INJECTED, SIGNAL = HH[: 3 * len(HH) // 8], HH[3 * len(HH) // 8 :]
PARTS, PURITY, LEAK = 6, 0.02, 0.3  # μ = 1 adds 2% to the data, and 30% as much to recipients that hold signal
SIZE, TRUTH = len(QCD) // PARTS, scorer.in_window(QCD)
BINNINGS = {"likeness": Binning("likeness", scorer.LIKENESS_EDGES)}
BINNINGS |= {name: Binning(name, np.quantile(TRUTH[name], np.linspace(0, 1, 11))) for name in SHAPES}
VARIANTS = {
    "self": [{}, {"reweight": False, "replicas": 20}, {"neighbours": 10}, {"reweight": False, "neighbours": 66}],
    "realistic": [{}, {"donors": "data"}, {"donors": "none"}, {"reweight": False, "replicas": 20}],
}


def softened(jets):
    """Fewer events at high HT, as real 3-tag data have."""
    chance = np.exp((200 - ak.to_numpy(ak.sum(jets.pt, axis=1))) / 700)
    return jets[np.random.default_rng(0).random(len(jets)) < chance]


def result_of(outcome):
    return Result.build(outcome.estimate, outcome.samples, None, outcome.binnings, observed=outcome.observed)


def predict(data, recipients=None, leak=0.0, settings=None, mu=0):
    """With a signal of strength `mu` added to the `data`, and `leak` as much to the `recipients`."""
    unit, added, others = PURITY / len(SIGNAL), round(mu * PURITY * len(data)), {}
    if recipients is not None:
        leaked = INJECTED[added:][: round(mu * leak * PURITY * len(recipients))]
        others["recipients"] = split(ak.concatenate([recipients, leaked]), 3)
        others["parts"] = {"hh": split(SIGNAL, 4, leak * unit * len(recipients))} if leak else {}
    settings, signals = {"signal_region": WINDOW, **(settings or {})}, {"hh": split(SIGNAL, 2, unit * len(data))}
    data = split(ak.concatenate([data, INJECTED[:added]]), 1)
    return result_of(estimate_mixing(data, scorer.process, BINNINGS, settings, signals=signals, unblind=True, **others))


def fitted(result, data=None):
    with tempfile.TemporaryDirectory() as folder:
        result.write_fit(folder)
        workspace = json.loads(Path(folder, "workspace.json").read_text())
        if data is not None:
            workspace["observations"][0]["data"] = data.tolist()
        Path(folder, "other.json").write_text(json.dumps(workspace))
        return measure(Path(folder, "other.json"))


def measures(case, part, settings=None, *, recovery=False):
    """The yield, the shape error, the cost, the fake signal, the verdict's p-value, and perhaps the recovery."""
    own, fill = np.arange(len(QCD)) // SIZE == part, BINNINGS["likeness"].fill
    recipients = None if case == "self" else softened(ak.concatenate([THREE, QCD[~own]]))
    inputs = (QCD[own], recipients, LEAK * (case == "realistic"), settings)
    truth = fill(TRUTH).values * SIZE / len(QCD)
    signal = fill(scorer.in_window(SIGNAL)).values * PURITY * SIZE / len(SIGNAL)
    fit = fitted(result := predict(*inputs), truth)
    error, cost = scorer.shape_error(result.events(), TRUTH, SHAPES), fit.expected_limits[2]
    found = [result.total.value / truth.sum(), error, cost / scorer.ideal_limit(signal, truth), abs(fit.mu) / fit.error]
    recovered = [(fitted(predict(*inputs, mu=1), truth + signal).mu - fit.mu)] if recovery else []
    return [*found, result.validation.p_value, *recovered]


def parts():
    print("| case | part | yield | error | cost | fake | p | recovery |")
    for case in ("self", "realistic"):
        for part in range(1, PARTS):
            row(case, part, values=measures(case, part, recovery=True))


def variants():
    print("| case | settings | yield | error | cost | fake |")
    for case, all_settings in VARIANTS.items():
        for settings in all_settings:
            found = [measures(case, part, {"replicas": 0} | settings)[:4] for part in (3, 4, 5)]
            row(case, settings, values=np.mean(found, axis=0))


def pulls():
    print("| case | parts | events | mean | width | failed |")
    sizes = {"self": (24, 5000), "three": (20, 2000)} if scorer.FULL else {"self": (11, 2000), "three": (10, 700)}
    for case, (count, size) in sizes.items():
        rest, found = ak.concatenate([THREE, QCD[count * size :]]), []
        for part in range(count):
            recipients = None if case == "self" else softened(rest[part::count])
            result = predict(QCD[part * size : (part + 1) * size], recipients, settings={"replicas": 10})
            found.append(((fit := fitted(result)).mu / fit.error, result.passed is False))
        values, failed = np.transpose(found)
        row(case, count, size, values=(values.mean(), values.std(ddof=1), failed.mean()))


def scored():
    """The example's `process`, with a score that is trained once, on neither the data nor the recipients."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    def inputs(table):
        return np.transpose(list(table.values()))

    training = [inputs(scorer.HH4b().process(ak.Array({"Jet": each}))) for each in (scorer.read("qcd_loose"), SIGNAL)]
    model = HistGradientBoostingClassifier(max_iter=30, max_leaf_nodes=12, class_weight="balanced", random_state=0)
    model.fit(np.concatenate(training), np.repeat([0, 1], [len(each) for each in training]))

    def process(events):
        table = scorer.HH4b().process(events)
        return table | {"score": model.predict_proba(inputs(table))[:, 1]}

    return process


def planted():
    """By `weights`, the change is made to recorded data alone. By `events`, their own mixes inherit a part of it."""
    process, lots = scored(), np.random.default_rng(1).random(len(QCD))
    table = process(ak.Array({"Jet": QCD}))
    high = (table["score"] > 0.5) & ~scorer.inside(table)
    binnings = {"score": Binning("score", np.linspace(0, 1, 21)), "m4j": Binning("m4j", np.linspace(0, 1500, 16))}
    settings = {"signal_region": WINDOW, "replicas": 0, "reweight": ["m1", "m2"]}

    def p_value(data, recipients, change=0.0):
        def changed(events):
            table = process(events)
            chosen = (table["score"] > 0.5) & np.asarray(events.run == 1) & ("donor1" not in events.fields)
            return table | {"weight": events.weight * (1 + change * chosen)}

        outcome = estimate_mixing(split(data, 1), changed, binnings, settings, recipients=recipients)
        return f"{result_of(outcome).validation.p_value:.2g}"

    print(f"{high.sum():,} events in the sidebands have a score above 0.5.")
    print("| recipients | nothing | weights +7% | weights −7% | events +7% | events −7% |")
    for label, recipients in (("3-tag", split(THREE, 3)), ("data", None)):
        found = [p_value(QCD, recipients, change) for change in (0, 0.07, -0.07)]
        found += [p_value(QCD[(high != thinned) | (lots > 0.07)], recipients) for thinned in (False, True)]
        row(label, *found, values=())


def madgraph():
    """The sample was preselected on its pair masses, and `process` does not repeat that cut."""
    if (sample := scorer.madgraph_jets()) is None:
        print("Skipped: the MadGraph sample is not in ABCDNN_SHARED.")
        return
    for settings in ({}, {"reweight": False}):
        settings = {"signal_region": WINDOW, "replicas": 10} | settings
        data = split(sample[0], 1, sample[1])
        result = result_of(estimate_mixing(data, scorer.process, BINNINGS, settings, unblind=True))
        observed = result.signal_regions["signal"].observed
        total, error = observed["weight"].sum(), scorer.shape_error(result.events(), observed, SHAPES)
        print(f"{settings}: yield {result.total.value / total:.3f} ± {result.total.error / total:.3f}", end=", ")
        print(f"error {error:.3f}, {result.validation.verdict}", result.remarks)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for study in scorer.chosen_studies(__doc__, parts, variants, pulls, planted, madgraph):
        study()
