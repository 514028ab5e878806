"""ABCDnn's shape and yield errors, and whether its band covers them, beside binned ABCD and hep_ml's reweighter.

    python benchmarks/accuracy.py [CASE ...] [--seeds 1] [--source simulation|transfer] [--no-peers]

It runs the command line with its defaults. The reweighter needs `pip install '.[benchmarks]'`.
"""

import itertools
import tempfile
from importlib.util import find_spec
from pathlib import Path

import cases
import numpy as np
import scoring

from coffea_abcdnn import Binning, Regions, Result, estimate_abcd, extract
from coffea_abcdnn.core.columns import matrix, take


def coverage(histograms, prediction):
    """The share of bins within 2σ, and the RMS of their relative uncertainty."""
    templates = [prediction.template(Binning(true.observable, true.edges)) for true in histograms]
    parts = [
        [true.misses(each.values), each.errors(rates=False) / each.total / true.shares, true.noise]
        for true, each in zip(histograms, templates, strict=True)
    ]
    miss, error, noise = np.concatenate(parts, axis=1)
    return np.mean(abs(miss) < 2 * np.hypot(error, noise)), np.sqrt(np.mean(error**2))


def abcdnn(case, histograms, seeds, source):
    """The row's cells: means over the seeds, and the slowest run."""
    rows, misses, verdicts, seconds = [], [], set(), []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as scratch:
            seconds.append(cases.run_command(cases.config(case, seed, source=source), Path(scratch, "run"))[0])
            result = Result.load(Path(scratch, "run"))
            events, total, true = result.events(), result.total, cases.truth(case).total
            yields = total.value / true - 1, (total.value - true) / total.error
            rows.append([scoring.shape_error(histograms, events), *coverage(histograms, result.prediction), *yields])
        misses.append(np.concatenate([each.misses(each.fill(events)) for each in histograms]))
        verdicts.add(result.validation.verdict)
    differences = [(a - b) ** 2 for a, b in itertools.combinations(misses, 2)]
    error, covered, width, miss, pull = np.mean(rows, axis=0)
    between = f"{np.sqrt(np.mean(differences)):.1%}" if differences else ""
    cells = scoring.quoted(error, histograms), between, f"{covered:.0%}", f"{width:.1%}", f"{miss:+.1%} ({pull:+.1f}σ)"
    return *cells, ", ".join(sorted(verdicts)), f"{max(seconds):.0f}"


def peers(case, histograms):
    """Binned ABCD's shape and yield errors, and the shape error of a GBReweighter from few tags to many."""
    settings, features = cases.config(case), cases.FEATURES[case]
    samples, regions = extract(settings), Regions.grid(settings["regions"])
    abcd = estimate_abcd(samples, regions, {name: Binning(name, [0, 1]) for name in features}).predictions["signal"]
    contents = [abcd.template(Binning(true.observable, true.edges)).values for true in histograms]
    cells = (
        f"{scoring.binned_error(histograms, contents):.1%}",
        f"{abcd.total.value / cases.truth(case).total - 1:+.1%}",
    )
    if not find_spec("hep_ml"):
        return *cells, "not installed"
    from hep_ml.reweight import GBReweighter

    origins = regions.cells(samples.data)
    low, high, neighbour = (take(samples.data, np.isin(origins, each)) for each in ([0, 2], [1, 3], [4]))
    reweighter = GBReweighter(gb_args={"random_state": 0}).fit(matrix(low, features), matrix(high, features))
    neighbour["weight"] = reweighter.predict_weights(matrix(neighbour, features))
    return *cells, f"{scoring.shape_error(histograms, neighbour):.1%}"


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases.FEATURES)}; by default all")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--source", default="data", choices=["data", "simulation", "transfer"], help="ttjj only")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    chosen = options.cases or (list(cases.FEATURES) if options.source == "data" else ["ttjj"])
    if unknown := set(chosen) - set(cases.FEATURES):
        parser.error(f"There is no sample {min(unknown)}. Does ABCDNN_SHARED name the full-size ones?")
    cases.announce(*map(cases.describe, chosen))
    titles = ["case", "shape error", "between seeds", "bins within 2σ", "RMS band", "yield", "verdict", "CPU s"]
    cases.print_header(*titles, *([] if options.no_peers else ["binned ABCD", "its yield", "GBReweighter"]))
    for case in chosen:
        histograms = scoring.true_histograms(cases.truth(case).events)
        ours = abcdnn(case, histograms, options.seeds, options.source)
        cases.print_row(case, *ours, *([] if options.no_peers else peers(case, histograms)))


if __name__ == "__main__":
    main()
