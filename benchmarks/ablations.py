"""What each departure from the ABCDnn paper gains: the flows' shape error with that one undone.

    python benchmarks/ablations.py [CASE ...] [--members 2]

The flows are scored alone, without the reweighted events and the closure tests.
"""

from contextlib import ExitStack
from unittest.mock import patch

import cases
import numpy as np
import scoring

from coffea_abcdnn import Regions, estimate_abcdnn, extract
from coffea_abcdnn.flow import constants, fit
from coffea_abcdnn.flow.coordinate import Coordinate
from coffea_abcdnn.flow.prior import Prior
from coffea_abcdnn.methods.abcd import refinement
from coffea_abcdnn.methods.abcdnn import estimate


def linear(values, *_):
    return Coordinate(-np.inf, np.inf, (0, 0), np.empty((2, 0)), constants.SPIKE_REACH, values.mean(), values.std())


UNDONE = {
    "nothing": ([], {}),
    "no logarithms or quantile maps": ([(Coordinate, "choose", linear)], {}),
    "interactions as free as slopes": ([(constants, "INTERACTION_WIDTH", 1.0)], {}),
    "fixed prior widths": ([(Prior, "update", lambda *_: None)], {}),
    "the user's bins alone": ([(refinement, "_ROUNDS", 0)], {}),
    "no residual weights": ([(fit, "fit_residual_weights", lambda *_: ())], {}),
    "no event weights at all": ([], {"transform": "morph"}),
    "one member": ([], {"members": 1}),
}
FLOWS_ALONE = [(estimate, "held_out", lambda _: []), (estimate, "_fixed_share", lambda *_: 0.0)]


def shape_error(case, samples, patches, options):
    with ExitStack() as stack:
        for each in (*FLOWS_ALONE, (constants, "ROWS_FOR_EACH_VARIED_ROW", 1000), *patches):
            stack.enter_context(patch.object(*each))
        found, _ = estimate_abcdnn(
            samples, Regions.grid(cases.config(case)["regions"]), cases.FEATURES[case], **options
        )
    return scoring.shape_error(scoring.true_histograms(cases.truth(case).events), found.predictions["signal"].events())


def main():
    parser = cases.parser(__doc__)
    parser.add_argument(
        "cases", nargs="*", default=["tt_shapes" if cases.FULL else "toy"], help=", ".join(cases.FEATURES)
    )
    parser.add_argument("--members", type=int, default=2)
    arguments = parser.parse_args()
    cases.announce(*map(cases.describe, arguments.cases))
    samples = {case: extract(cases.config(case)) for case in arguments.cases}
    print(f"| undone | {' | '.join(samples)} |\n" + "|---" * (len(samples) + 1) + "|")
    for name, (patches, options) in UNDONE.items():
        errors = (shape_error(*each, patches, {"members": arguments.members} | options) for each in samples.items())
        print(f"| {name} | {' | '.join(f'{error:.1%}' for error in errors)} |", flush=True)


if __name__ == "__main__":
    main()
