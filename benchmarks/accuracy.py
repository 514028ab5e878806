"""Shape and yield errors on the three ttbar cases, beside hep_ml's reweighter and binned ABCD.

    python benchmarks/accuracy.py [--seeds 3] [--only ttjj tt_shapes tt_score simulation]

ABCDnn runs through the command line with its defaults. It needs hep_ml, and about 15 minutes.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import cases
import numpy as np
from hep_ml.reweight import GBReweighter
from training import recipe_seconds

from coffea_abcdnn import Binning, Regions, estimate_abcd, extract
from coffea_abcdnn.core.columns import matrix, take

SCORER = cases.scorer()


def scorer_bins(truth):
    """Each of the scorer's observables: its name, cuts, true fractions and their variances."""
    for name, values in SCORER["observables"](truth, [name for name in truth if name != "weight"]):
        cuts = SCORER["edges"](values, truth["weight"])
        yield name, cuts, *SCORER["fractions"](values, truth["weight"], cuts)


def fractions(events, truth):
    observables = dict(SCORER["observables"](events, [name for name in truth if name != "weight"]))
    bins = scorer_bins(truth)
    return np.concatenate(
        [SCORER["fractions"](observables[n], events["weight"], cuts)[0] / true for n, cuts, true, _ in bins]
    )


def ours(case, seeds, **method):
    """Mean shape error, the RMS difference between two seeds, the yield's error, and the slowest run."""
    truth, errors, binned, seconds = cases.truth(case), [], [], []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run")
            seconds.append(cases.run_command(cases.config(case, seed, **method), folder)[0])
            events, summary = SCORER["read"](folder / "events"), json.loads((folder / "summary.json").read_text())
        errors.append(SCORER["shape_error"](events, truth))
        binned.append(fractions(events, truth))
    spread = np.sqrt(np.mean([(a - b) ** 2 for a, b in itertools.combinations(binned, 2)])) if seeds > 1 else np.nan
    return np.mean(errors), spread, summary["yield"]["value"] / cases.TRUE_YIELDS[case] - 1, max(seconds)


def peers(case):
    """The shape errors of GBReweighter, from low to high nb, and of five-region ABCD, and the latter's yield error."""
    settings, truth, features = cases.config(case), cases.truth(case), cases.FEATURES[case]
    samples, regions = extract(settings), Regions.grid(settings["regions"])
    cells = regions.cells(samples.data)
    low, high, neighbour = (take(samples.data, np.isin(cells, each)) for each in ([0, 2], [1, 3], [4]))
    reweighter = GBReweighter(gb_args={"random_state": 0}).fit(matrix(low, features), matrix(high, features))
    reweighted = {name: neighbour[name].astype(float) for name in features}
    reweighted["weight"] = reweighter.predict_weights(matrix(neighbour, features))

    abcd = estimate_abcd(samples, regions, {name: Binning(name, [0, 1]) for name in features}).predictions["signal"]
    squares = []
    for name, cuts, true, variance in scorer_bins(truth):

        def observable(table, name=name):
            return dict(SCORER["observables"]({f: table[f].astype(float) for f in features}, features))[name]

        template = abcd.template(Binning(observable, np.r_[-np.inf, np.nextafter(cuts, np.inf), np.inf]))
        squares.append(SCORER["squared_error"](template.values / template.total, true, variance))
    return (
        SCORER["shape_error"](reweighted, truth),
        np.sqrt(np.mean(squares)),
        abcd.total.value / cases.TRUE_YIELDS[case] - 1,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[*cases.FEATURES, "simulation"])
    options, recipe = parser.parse_args(), recipe_seconds()
    print("| case | ABCDnn | between seeds | yield | CPU s | recipe ÷ this | GBReweighter | binned ABCD | its yield |")
    print("|---" * 9 + "|")
    for case in options.only:
        simulated = case == "simulation"
        error, spread, miss, seconds = (
            ours("ttjj", options.seeds, source=case) if simulated else ours(case, options.seeds)
        )
        others = "| | | |" if simulated else "| {:.1%} | {:.1%} | {:+.1%} |".format(*peers(case))
        print(
            f"| {case} | {error:.2%} | {spread:.2%} | {miss:+.1%} | {seconds:.0f} | {recipe / seconds:.0f} {others}",
            flush=True,
        )


if __name__ == "__main__":
    main()
