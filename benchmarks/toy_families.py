"""Coverage in toys of several families, in which the methods' assumptions hold.

    python benchmarks/toy_families.py [abcd abcdnn] [--toys 100] [--families mixture threshold ...]

Each has one feature on a 3 × 2 grid. It prints the share of bins whose true content lies within 1σ and 2σ of the
prediction, and the shares more than 3σ below and above it. A prediction that is too low looks like an excess.
The errors of `abcd`'s sparse bins were developed on "long tail" and "few events". The others set nothing.
"""

import cases
import numpy as np

from coffea_abcdnn import Binning, Regions, Samples, estimate_abcd, estimate_abcdnn
from coffea_abcdnn.core.columns import concatenate
from coffea_abcdnn.validation import HeldOut, widened

GRID = Regions.grid({"nj": [0, 1, 2], "nb": [0, 1]})


def mixture(rng, nj, nb, size):
    """A fixed peak on a continuum, with a share that follows the controls."""
    odds = 0.15 * 1.4**nj * 0.7**nb
    return np.where(rng.random(size) < odds / (1 + odds), rng.normal(90, 5, size), rng.gamma(4, 30, size))


def threshold(rng, nj, nb, size):
    """A hardening spectrum behind a prescaled trigger, whose step stays put."""
    x = rng.lognormal(4.6 + 0.1 * nj + 0.08 * nb, 0.4, 5 * size + 100)
    return x[(x > 110) | (rng.random(len(x)) < 0.25)][:size]


def long_tail(rng, nj, nb, size):
    """A power law. Its last bins lie beyond most toys' last control events."""
    return 50 * (1 + rng.pareto(3.5 - 0.3 * nj - 0.25 * nb, size))


def few_events(rng, nj, nb, size):
    """About 80 events in the signal region."""
    return 100 * 1.08**nj * 1.05**nb * rng.weibull(1.5, size)


def steep_tail(rng, nj, nb, size):
    """An exponential that hardens quickly, binned far beyond its last events."""
    return rng.exponential(100 * 1.2**nj * 1.15**nb, size)


def thirty_events(rng, nj, nb, size):
    """A discriminant that rises with the controls, with about 30 events in the signal region."""
    return rng.beta(1.5 + 0.2 * nj + 0.2 * nb, 5, size)


FAMILIES = {
    "mixture": (mixture, 20_000, [0, 40, 60, 80, 87, 93, 100, 130, 170, 230, 400]),
    "threshold": (threshold, 20_000, [0, 70, 95, 110, 125, 145, 170, 200, 250, 320, 500]),
    "long tail": (long_tail, 20_000, [50, 60, 75, 100, 150, 250, 400, 700, 1200, 2500, 5000]),
    "few events": (few_events, 2000, [0, 30, 60, 90, 120, 160, 200, 250, 300, 400, 600]),
    "steep tail": (steep_tail, 8000, [0, 100, 200, 350, 500, 650, 800, 1000, 1200, 1500, 2000]),
    "thirty events": (thirty_events, 750, np.linspace(0, 1, 11)),
}


def pulls(method, family, toys, members=None):
    """(prediction − truth) / error, as (toys, bins)."""
    draw, size, edges = FAMILIES[family]
    binning, rows = Binning("x", np.array(edges, float)), []
    counts = size * np.outer([4, 2, 1], [0.72, 0.28]).ravel() / 7
    truth = binning.fill({"x": draw(np.random.default_rng(10**6), 2, 1, 2_000_000)}).values * counts[-1] / 2_000_000
    for seed in range(toys):
        rng, parts = np.random.default_rng(seed), []
        for cell in GRID.control:
            x = draw(rng, *GRID.position(cell), rng.poisson(counts[cell]))
            parts.append(
                {"x": x} | {name: np.full(len(x), at) for name, at in zip(GRID.edges, GRID.position(cell), strict=True)}
            )
        samples = Samples(concatenate(parts))
        if method == "abcd":
            estimate = estimate_abcd(samples, GRID, {"x": binning})
        else:
            estimate, _ = estimate_abcdnn(samples, GRID, ["x"], members=members, seed=seed)
        template = widened(estimate.predictions["signal"], list(map(HeldOut, estimate.closures))).template(binning)
        rows.append((template.values - truth) / template.errors())
    return np.array(rows)


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("methods", nargs="*", default=["abcd", "abcdnn"])
    parser.add_argument("--families", nargs="+", default=list(FAMILIES))
    parser.add_argument("--toys", type=int, default=100)
    options = parser.parse_args()
    cases.announce("toys")
    print("| method | family | within 1σ | within 2σ | over 3σ low | over 3σ high |\n" + "|---" * 6 + "|")
    for method in options.methods:
        for family in options.families:
            if method == "abcdnn" and family == "thirty events":  # Its regions have too few events for a flow.
                continue
            found = pulls(method, family, options.toys)
            shares = (abs(found) < 1, abs(found) < 2, found < -3, found > 3)
            print(f"| {method} | {family} | {' | '.join(f'{each.mean():.1%}' for each in shares)} |", flush=True)


if __name__ == "__main__":
    main()
