"""Does one linear step agree with a whole new estimate? Toys with 50,000 events on a 3 × 2 grid.

    python benchmarks/responses.py [--members 4] [--seeds 3]

For each case it prints the size of the change, as its norm over that of the histogram, and the norm of the
response's miss over that of the change.
"""

from dataclasses import replace

import cases
import numpy as np

from coffea_abcdnn import Binning, Regions, Samples, estimate_abcd, estimate_abcdnn
from coffea_abcdnn.core.columns import concatenate, scaled
from coffea_abcdnn.core.samples import Background, Perturbation

GRID = Regions.grid({"nj": [4, 5, 6], "nb": [1, 2]})
BINNING = Binning("x", np.array([0, 90, 110, 130, 155, 185, 225, 400.0]))


def events(generator, size, centre=100, width=0.3, hardening=0.1, tagged=0.3, first=0):
    nj, nb = generator.choice([4, 5, 6], size, p=[0.5, 0.3, 0.2]), 1 + (generator.random(size) < tagged)
    x = centre * np.exp(generator.normal(hardening * (nj + nb - 5), width))
    return scaled({"nj": nj, "nb": nb, "x": x, "event": first + np.arange(size)}, 1.0)


def inputs(case, generator):
    """The nominal samples, the perturbation, and the samples with that change made."""
    data = events(generator, 50_000)
    if case == "background":
        real, top = events(generator, 10_000, 115, tagged=0.5), scaled(events(generator, 25_000, 115, tagged=0.5), 0.4)
        nominal, varied = (
            Samples(concatenate([data, real]), backgrounds={"top": Background(top)}),
            scaled(top, (top["x"] / 115) ** 0.2),
        )
        change = Perturbation(concatenate([top, scaled(varied, -1.0)]))
        return nominal, change, replace(nominal, backgrounds={"top": Background(varied)})
    if case == "signal":
        signal = events(generator, 1000, 170, 0.15, hardening=0, tagged=0.6)
        return Samples(data), Perturbation(signal), Samples(concatenate([data, signal]))
    # The correction undoes a 3% "scale" of all the simulation. A "shift" of its signal region alone passes through.
    simulation = events(generator, 50_000, 108)
    factors = 1 + 0.03 * (GRID.cells(simulation) == 5) if case == "shift" else 1.03
    shifted = simulation | {"x": factors * simulation["x"]}
    return Samples(data, simulation), Perturbation(simulation=shifted), Samples(data, shifted)


def predict(method, samples, members, seed):
    if method == "abcd":
        return estimate_abcd(samples, GRID, {"x": BINNING}).predictions["signal"]
    source = "data" if samples.simulation is None else "simulation"
    return estimate_abcdnn(samples, GRID, ["x"], members=members, source=source, seed=seed)[0].predictions["signal"]


def compare(method, case, members=None, seed=0):
    """The relative size of the change, and the response's miss as a share of it."""
    nominal, perturbation, changed = inputs(case, np.random.default_rng(seed))
    before = predict(method, replace(nominal, perturbations={"change": perturbation}), members, seed)
    contents = before.template(BINNING).values
    change = predict(method, changed, members, seed).template(BINNING).values - contents
    miss = before.responses["change"].change(BINNING).values - change
    return np.linalg.norm(change) / np.linalg.norm(contents), np.linalg.norm(miss) / np.linalg.norm(change)


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("--members", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    cases.announce("toys")
    print("| method | case | size of the change | miss ÷ change, by seed |\n|---|---|---|---|")
    for method, changes in {
        "abcd": ["background", "signal"],
        "abcdnn": ["background", "signal", "shift", "scale"],
    }.items():
        for case in changes:
            sizes, misses = zip(
                *(compare(method, case, options.members, seed) for seed in range(options.seeds)), strict=True
            )
            print(
                f"| {method} | {case} | {np.mean(sizes):.1%} | {', '.join(f'{miss:.2f}' for miss in misses)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
