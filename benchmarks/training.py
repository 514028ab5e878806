"""The time and the disk space of a whole default run on ttjj, against the paper's recipe.

    python benchmarks/training.py [--members N] [--steps 300]

The run is `abcdnn run` in a new process, with its imports, closure test, outputs and report.
"""

import tempfile
import time
import timeit
from pathlib import Path

import cases
import scoring
from recipe import recipe_seconds

from coffea_abcdnn import Result, extract


def applying(folder):
    """CPU seconds to apply a run's model to the control regions, and to read and select them: the best of five."""
    from coffea_abcdnn import Model

    def best(function):
        return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=5))

    model, data = Model.load(folder / "model.safetensors"), extract(cases.config("ttjj")).data
    return best(lambda: model.apply(data)), best(lambda: extract(cases.config("ttjj")))


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--members", type=int, help="of the ensemble, in place of the default")
    parser.add_argument("--steps", type=int, default=300, help="of the recipe that are timed")
    options = parser.parse_args()
    cases.announce(cases.describe("ttjj"))
    with tempfile.TemporaryDirectory() as scratch:
        folder, method = Path(scratch, "run"), {"members": options.members} if options.members else {}
        seconds, peak = cases.run_command(cases.config("ttjj", **method), folder)
        recipe, left = recipe_seconds(steps=options.steps), cases.megabytes(folder)
        histograms = scoring.true_histograms(cases.truth("ttjj").events)
        error = scoring.quoted(scoring.shape_error(histograms, Result.load(folder).events()), histograms)
        applied, read = applying(folder)
    cases.print_header("whole run, CPU s", "recipe, CPU s", "recipe ÷ run", "MB left", "peak GB", "shape error")
    cases.print_row(*(f"{each:.1f}" for each in (seconds, recipe, recipe / seconds, left)), f"{peak:.2f}", error)
    print(
        f"\nApplying the model takes {applied:.2f} s, {applied / read:.2f} of the time to read and select its events."
    )


if __name__ == "__main__":
    main()
