"""Does the uncertainty cover the truth on the full-size ttbar samples, without being wide?

    python benchmarks/sample_coverage.py [ttjj tt_shapes tt_score] [--seed 0] [--output DIR]

Runs the default ABCDnn and compares its shapes with the truth in the scorer's bins. With --output, the
runs are kept and reused. ABCDNN_SHARED names the folder of the samples and the scorer.
"""

import argparse
import tempfile
from pathlib import Path

import cases
import numpy as np

from coffea_abcdnn import Binning, run


def compare(prediction, truth, scorer):
    """For each of the scorer's bins: the relative error, the relative uncertainty, and the truth's own noise."""
    features, rows = [name for name in truth if name != "weight"], []
    for name, values in scorer["observables"](truth, features):

        def observable(table, name=name):
            pairs = scorer["observables"](
                {each: table[each].astype(float) for each in name.split("/")}, name.split("/")
            )
            return np.nan_to_num(dict(pairs)[name], nan=np.inf)

        cuts = scorer["edges"](values, truth["weight"])
        true, variance = scorer["fractions"](values, truth["weight"], cuts)
        template = prediction.template(Binning(observable, np.r_[-np.inf, np.nextafter(cuts, np.inf), np.inf]))
        expected = true * template.total
        rows.append(
            [
                template.values / expected - 1,
                template.errors(rates=False) / expected,
                np.sqrt(variance * (1 - true)) / true,
            ]
        )
    return np.concatenate(rows, axis=1)


def row(case, result, truth, scorer):
    error, uncertainty, noise = compare(result.prediction, truth, scorer)
    covered = np.mean(np.abs(error) < 2 * np.hypot(uncertainty, noise))
    rms_error, rms_uncertainty = np.sqrt(np.mean(error**2 - noise**2)), np.sqrt(np.mean(uncertainty**2))
    total = result.total
    return (
        f"| {case} | {covered:.1%} | {rms_error:.1%} | {rms_uncertainty:.1%} | {rms_uncertainty / rms_error:.2f} "
        f"| {total.value:.0f} ± {total.error:.0f} | {(total.value - cases.TRUE_YIELDS[case]) / total.error:+.1f}σ "
        f"| {result.validation.verdict} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases.TRUE_YIELDS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--source", default="data", help="for ttjj, also simulation or transfer")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    scorer = cases.scorer()
    print("| case | bins within 2σ | RMS error | RMS uncertainty | their ratio | yield | from the truth | verdict |")
    print("|---" * 8 + "|")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            result = run(cases.config(case, options.seed, source=options.source), Path(options.output or scratch, case))
        print(row(case, result, cases.truth(case), scorer), flush=True)


if __name__ == "__main__":
    main()
