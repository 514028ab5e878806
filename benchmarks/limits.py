"""CPU time of our likelihood against pyhf and cabinetry, with their answers side by side.

    python benchmarks/limits.py [--signals 20] [--channels 4] [--systematics 35] [--ranked 3] [--upper-limit]

The toy search has 15 bins in each channel, and its data hold a small excess. We fit every signal, from the files.
pyhf takes one signal, and cabinetry `ranked` parameters, and their times are scaled up to the whole. Both use their
default backend, numpy. pyhf makes a single `hypotest`, which is the least that a limit can cost it. With
`--upper-limit` it finds the limits, which takes it dozens.
"""

import json
import logging
import tempfile
import time
import warnings
from pathlib import Path

import cabinetry
import cases
import numpy as np
import pyhf
from search_workspaces import search
from threadpoolctl import threadpool_limits

from coffea_abcdnn.fit import asymptotics, diagnostics, limits
from coffea_abcdnn.fit.likelihood import Likelihood
from coffea_abcdnn.report.limits import write_limits


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def row(task, ours, theirs, agreement):
    print(f"{task:34} {ours:8.2f} s {theirs:9.1f} s {theirs / ours:8.0f}×  {agreement}", flush=True)


def compare_limits(workspaces, search_limit):
    with tempfile.TemporaryDirectory() as folder:
        for name, specification in workspaces.items():
            (path := Path(folder, "signals", name)).mkdir(parents=True)
            (path / "workspace.json").write_text(json.dumps(specification))
        ours, seconds = timed(lambda: limits(folder))
        _, whole = timed(lambda: write_limits(folder))
    name = list(workspaces)[len(workspaces) // 2]
    (model, data), found = cabinetry.model_utils.model_and_data(workspaces[name]), ours[name]
    if search_limit:
        (observed, expected), spent = timed(lambda: pyhf.infer.intervals.upper_limits.upper_limit(data, model))
        worst = np.abs(np.divide([found.limit, *found.expected_limits], [observed, *expected]) - 1).max()
        task, agreement = "upper_limit", f"six limits within {worst:.2%}"
    else:
        cls, spent = timed(lambda: pyhf.infer.hypotest(found.limit, data, model))
        task, agreement = "hypotest", f"CLs = {cls:.4f} at our limit"
    row(f"{len(workspaces)} signals' limits ({task})", seconds, spent * len(workspaces), agreement)
    row("all of `abcdnn limit` (the same)", whole, spent * len(workspaces), "with a review and its figures")


def compare_statistics(specification, ranked):
    likelihood, (model, data) = Likelihood(specification), cabinetry.model_utils.model_and_data(specification)

    def fit():
        profile = asymptotics.Profile(likelihood, likelihood.observed)
        likelihood.covariance(profile.best, profile.data)
        return profile, asymptotics.error(profile)

    ((profile, error), seconds), (theirs, spent) = timed(fit), timed(lambda: cabinetry.fit.fit(model, data))
    mu, their_error = theirs.bestfit[likelihood.poi], theirs.uncertainty[likelihood.poi]
    row("fit (cabinetry)", seconds, spent, f"μ = {profile.mu:.3f} ± {error:.3f} and {mu:.3f} ± {their_error:.3f}")

    def significance():
        fresh = asymptotics.Profile(likelihood, likelihood.observed)
        return asymptotics.significance(fresh), asymptotics.expected_significance(fresh)

    ((z, _), seconds), (their_z, spent) = timed(significance), timed(lambda: cabinetry.fit.significance(model, data))
    row("significance (cabinetry)", seconds, spent, f"Z = {z:.3f} and {their_z.observed_significance:.3f}")

    def goodness():
        return diagnostics.goodness_of_fit(likelihood, likelihood.fit(likelihood.observed), with_signal=True)

    (ours, seconds), (tested, spent) = (
        timed(goodness),
        timed(lambda: cabinetry.fit.fit(model, data, goodness_of_fit=True)),
    )
    row("goodness of fit (cabinetry)", seconds, spent, f"p = {ours.p_value:.3f} and {tested.goodness_of_fit:.3f}")

    impacts, seconds = timed(lambda: diagnostics.impacts(profile))
    fixed, shifts, spent = model.config.suggested_fixed(), [], 0.0
    for name in list(impacts)[:ranked]:  # `ranking` takes no list of parameters, so these are its post-fit fits
        at = theirs.labels.index(name)
        for sign, impact in ((-1, impacts[name].down), (1, impacts[name].up)):
            start = model.config.suggested_init()
            start[at] = theirs.bestfit[at] + sign * theirs.uncertainty[at]
            settings = {"init_pars": start, "fix_pars": [each or index == at for index, each in enumerate(fixed)]}
            moved, one = timed(lambda: cabinetry.fit.fit(model, data, **settings))  # noqa: B023
            shifts.append(abs(moved.bestfit[likelihood.poi] - mu - impact) / error)
            spent += one * len(impacts) / ranked
    row(f"{len(impacts)} impacts (cabinetry)", seconds, spent, f"within {max(shifts):.3f}σ")


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--signals", type=int, default=20)
    parser.add_argument("--upper-limit", action="store_true")
    parser.add_argument("--ranked", type=int, default=3)
    parser.add_argument("--channels", type=int, default=4)
    parser.add_argument("--systematics", type=int, default=35)
    arguments = parser.parse_args()
    cases.announce("toys")
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", module="pyhf")
    size = {"channels": arguments.channels, "systematics": arguments.systematics, "excess": 1}
    workspaces = {f"x{mass:.0f}": search(mass, **size) for mass in np.linspace(600, 1550, arguments.signals)}
    print(f"{'':34} {'ours':>10} {'theirs':>11} {'ratio':>9}")
    with threadpool_limits(1):
        compare_statistics(search(900, **size), arguments.ranked)
        compare_limits(workspaces, arguments.upper_limit)


if __name__ == "__main__":
    main()
