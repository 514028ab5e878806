"""Do the uncertainties cover? Small toy experiments whose truth is known.

    python benchmarks/toy_coverage.py [abcd abcdnn mixing] [--toys 100] [--violation step|linear] [--members 1]

For each method it prints the share of bins whose true content lies in the 68% and 95% bands, the pull
of a signal strength fitted by pyhf to fresh signal-region data, and how often the verdict fails.
"""

import tempfile
import time
from dataclasses import dataclass

import cases
import numpy as np
from mixing_toy import MixingToy
from scipy import stats

from coffea_abcdnn import Binning, Regions, Result, Samples
from coffea_abcdnn.core.columns import concatenate, scaled
from coffea_abcdnn.fit import measure
from coffea_abcdnn.methods.abcd.estimate import estimate_abcd

SIGNAL_YIELD = 150


class GridToy:
    """Two correlated features, each shifted by one term per control, on a 3 × 2 grid of 23,000 events.

    A violation adds a shift of x where both controls are high: the same in the held-out and the
    signal region ("step"), or twice as large in the signal region ("linear").
    """

    regions = Regions.grid({"nj": [0, 1, 2], "nb": [0, 1]})

    def __init__(self, method, violation=None, members=None):
        self.method, self.members = method, members
        self.planted = {None: (0, 0, 0), "step": (0, 0.3, 0.3), "linear": (0, 0.3, 0.6)}[violation]
        self.binnings = {"x": Binning("x", np.linspace(-1.5, 3, 11)), "y": Binning("y", np.linspace(0.3, 3.3, 11))}

    def cell(self, nj, nb):
        """The expected count, and the means of x and ln y."""
        return 8000 * 0.6**nj * 0.5**nb, 0.25 * nj + 0.2 * nb + self.planted[nj] * nb, 0.1 * nj - 0.08 * nb

    def draw(self, rng, nj, nb):
        count, x, log_y = self.cell(nj, nb)
        a, b = rng.normal(size=(2, size := rng.poisson(count)))
        y = np.exp(log_y + 0.5 * (0.4 * a + np.sqrt(1 - 0.4**2) * b))
        return {"x": x + a, "y": y, "nj": np.full(size, nj), "nb": np.full(size, nb)}

    def truth(self, feature):
        count, x, log_y = self.cell(2, 1)
        law = stats.norm(x) if feature == "x" else stats.lognorm(0.5, scale=np.exp(log_y))
        return count * np.diff(np.r_[0, law.cdf(self.binnings[feature].edges[1:-1]), 1])

    def signal(self, rng, size):
        return {"x": rng.normal(1.9, 0.5, size), "y": np.ones(size), "nj": np.full(size, 2), "nb": np.ones(size)}

    def run(self, rng):
        data = concatenate(self.draw(rng, *self.regions.position(cell)) for cell in self.regions.control)
        samples = Samples(data, signals={"signal": scaled(self.signal(rng, 30_000), SIGNAL_YIELD / 30_000)})
        observed = concatenate([self.draw(rng, 2, 1), self.signal(rng, rng.poisson(SIGNAL_YIELD))])
        if self.method == "abcd":
            estimate = estimate_abcd(samples, self.regions, self.binnings)
        else:
            from coffea_abcdnn.methods.abcdnn.estimate import estimate_abcdnn

            estimate, _ = estimate_abcdnn(
                samples, self.regions, list(self.binnings), members=self.members, seed=int(rng.integers(2**31))
            )
        return Result.build(estimate, samples, self.regions, self.binnings, observed=observed)


@dataclass
class Outcome:
    bin_pulls: np.ndarray
    shape_pulls: np.ndarray
    fit_pulls: np.ndarray
    failed: np.ndarray

    def covered(self, sigmas=1):
        return np.mean(np.abs(self.bin_pulls) < sigmas)

    def shape_covered(self, sigmas=1):
        """With the yield and its uncertainty, which all bins share, taken out."""
        return np.mean(np.abs(self.shape_pulls) < sigmas)


def experiment(toy, seed, fit):
    result = toy.run(np.random.default_rng(seed))
    [templates] = result.templates.values()
    bins, shapes, pull = [], [], np.nan
    for feature, template in templates.items():
        truth = toy.truth(feature)
        bins.extend((template.values - truth) / template.errors())
        shapes.extend((template.values - truth * template.total / truth.sum()) / template.errors(rates=False))
    if fit:
        with tempfile.TemporaryDirectory() as folder:
            result.write_fit(folder)
            fitted = measure(folder)
        pull = (fitted.mu - 1) / fitted.error
    return bins, shapes, pull, result.passed is False


def study(toy, toys, fit=True):
    return Outcome(*map(np.array, zip(*(experiment(toy, seed, fit) for seed in range(toys)), strict=True)))


def main():
    parser = cases.parser(__doc__)
    parser.add_argument("methods", nargs="*", default=["abcd", "abcdnn", "mixing"])
    parser.add_argument("--toys", type=int, default=100)
    parser.add_argument("--violation", choices=["step", "linear"], help="plant one in the toy of abcd and abcdnn")
    parser.add_argument("--members", type=int, help="of the ABCDnn ensemble, in place of the default")
    options = parser.parse_args()
    cases.announce("toys")
    print("| method | in 68% band | in 95% band | shape only, 68% | pull mean | pull width | verdict fails | CPU s |")
    print("|---" * 8 + "|")
    for method in options.methods:
        start = time.process_time()
        if method == "mixing":
            # A signal raises the prediction, so bands are judged without one, and the pull on the data that are mixed.
            outcome = study(MixingToy(), options.toys, fit=False)
            pulls = study(MixingToy(same_data=True), options.toys).fit_pulls
        else:
            outcome = study(GridToy(method, options.violation, options.members), options.toys)
            pulls = outcome.fit_pulls
        print(
            f"| {method} | {outcome.covered():.1%} | {outcome.covered(2):.1%} | {outcome.shape_covered():.1%} "
            f"| {pulls.mean():+.2f} | {pulls.std(ddof=1):.2f} | {outcome.failed.mean():.0%} "
            f"| {time.process_time() - start:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
