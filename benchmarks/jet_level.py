"""A tagger's inputs: pT, η and φ of the six leading jets of ttjj, which are 17 features.

    python benchmarks/jet_level.py [--steps 100]

It times a whole default run against the paper's recipe with as many features. The shape error is that of observables
that the run is not told of, against the data's own signal region. Jets closer than their radius are unphysical.
"""

import tempfile
from pathlib import Path

import awkward as ak
import cases
import numpy as np
import scoring
from recipe import recipe_seconds

from coffea_abcdnn import Result

JETS = 6
RADIUS = 0.39  # the jets' own is 0.4, before smearing
FEATURES = [f"{name}{jet}" for name in ("pt", "eta", "phi") for jet in range(JETS) if (name, jet) != ("phi", 0)]


def table():
    """φ is measured from the leading jet's."""
    events, jets = cases.ttjj_events()
    for jet in range(JETS):
        own = jets[:, jet]
        columns = {"pt": own.pt, "eta": own.eta, "phi": (own.phi - jets.phi[:, 0]) % (2 * np.pi)}
        events = events.assign(**{f"{name}{jet}": ak.to_numpy(values) for name, values in columns.items()})
    return events[["nj", "nb", *FEATURES]]


def derived(events):
    """What an analysis would compute from the jets, with the events' weights."""
    size = len(events["pt0"])
    pt, eta, phi = (
        np.array([events[key] if (key := f"{name}{jet}") in FEATURES else np.zeros(size) for jet in range(JETS)], float)
        for name in ("pt", "eta", "phi")
    )
    vectors = pt * np.array([np.cosh(eta), np.cos(phi), np.sin(phi), np.sinh(eta)])

    def mass(summed):
        return np.sqrt((summed[0] ** 2 - np.square(summed[1:]).sum(axis=0)).clip(min=0))

    i, j = np.triu_indices(JETS, 1)
    pairs, total = mass(vectors[:, i] + vectors[:, j]), vectors.sum(axis=1)
    return {
        "least ΔR": np.hypot(eta[i] - eta[j], (phi[i] - phi[j] + np.pi) % (2 * np.pi) - np.pi).min(axis=0),
        "least pair mass": pairs.min(axis=0),
        "W candidate's mass": np.take_along_axis(pairs, abs(pairs - 80).argmin(axis=0)[None], 0)[0],
        "six-jet mass": mass(total),
        "missing HT": np.hypot(total[1], total[2]),
        "HT": pt.sum(axis=0),
        "weight": np.asarray(events["weight"], float),
    }


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--steps", type=int, default=100, help="of the recipe that are timed")
    options = parser.parse_args()
    cases.announce(cases.TTJJ)
    events = table()
    hidden = cases.in_signal_region(events, "ttjj")
    with tempfile.TemporaryDirectory() as scratch:
        events[~hidden].to_parquet(path := f"{scratch}/jets.parquet", index=False)
        config = {"samples": {"data": {"files": path}}, "regions": cases.regions("ttjj"), "features": FEATURES}
        seconds, _ = cases.run_command(config, folder := Path(scratch, "run"))
        left, predicted = cases.megabytes(folder), derived(Result.load(folder).events())
    recipe, true = recipe_seconds(len(FEATURES), steps=options.steps), derived(events[hidden].assign(weight=1.0))
    names = [name for name in true if name != "weight"]
    histograms = [scoring.TrueHistogram.of(scoring.observables([name])[name], true) for name in names]
    overlapping = (np.average(each["least ΔR"] < RADIUS, weights=each["weight"]) for each in (predicted, true))
    cases.print_header("whole run, CPU s", "recipe, CPU s", "recipe ÷ run", "MB left", "shape error", "unphysical")
    cases.print_row(
        *(f"{each:.1f}" for each in (seconds, recipe, recipe / seconds, left)),
        scoring.quoted(scoring.shape_error(histograms, predicted), histograms),
        "{:.2%}, and {:.2%} in truth".format(*overlapping),
    )
    errors = (scoring.quoted(scoring.shape_error([each], predicted), [each]) for each in histograms)
    print("\n" + ", ".join(f"{name} {error}" for name, error in zip(names, errors, strict=True)))


if __name__ == "__main__":
    main()
