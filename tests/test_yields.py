"""Yields along continuous controls, against laws whose signal region is known."""

import numpy as np
import pytest
from scipy import stats

from coffea_abcdnn import Binning, Regions, Samples, estimate_abcd, extended_abcd
from coffea_abcdnn.core.columns import concatenate, scaled, take
from coffea_abcdnn.core.samples import Background, Perturbation
from coffea_abcdnn.methods.abcd.normalisation import normalise
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.stencil import held_out
from coffea_abcdnn.methods.abcd.target import Target

SQUARE = Regions.grid({"a": [-np.inf, 0.3], "b": [-np.inf, 0.5]})
X = {"x": Binning("x", [0, 0.5, 1])}


def normalised(samples, regions, refined=True):
    target = Target.of(samples, regions, [])
    grid = RefinedGrid.choose(regions, target.events)
    return normalise(target, grid, refined=refined, perturbations=samples.perturbations)


def total(table, regions, refined=True):
    return normalised(Samples(table), regions, refined)["signal"].total


def correlated(seed, correlation, size=30_000):
    a, b = np.random.default_rng(seed).multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], size).T
    return {"a": a, "b": b, "x": np.random.default_rng(seed).random(size)}


def corner(correlation, size=30_000):
    return size * stats.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]]).cdf([-0.3, -0.5])


@pytest.mark.parametrize("correlation", [-0.3, 0.3])
def test_a_two_by_two_grid_measures_the_correlation_inside_its_bins(correlation):
    table, true = correlated(0, correlation), corner(correlation)
    found, published = total(table, SQUARE), total(table, SQUARE, refined=False)
    assert found.value == pytest.approx(true, abs=2 * found.error)
    assert found.error < 0.1 * true
    # `method: abcd` keeps BC/A, which is a factor of two off, and its error says so.
    assert published.value == pytest.approx(extended_abcd(np.bincount(SQUARE.cells(table)).reshape(2, 2))[0])
    assert np.log1p(published.error / published.value) == pytest.approx(abs(np.log(published.value / true)), rel=0.2)


def test_independent_controls_get_a_narrow_band_that_covers():
    found = [total(correlated(seed, 0), SQUARE) for seed in range(12)]
    misses, errors = np.array([[each.value - corner(0), each.error] for each in found]).T
    assert np.median(errors) < 0.05 * corner(0)
    assert 0.4 < np.sqrt(np.mean((misses / errors) ** 2)) < 1.3


def test_a_tag_rate_that_bends_is_covered_where_the_grid_cannot_test_it():
    regions, pulls = Regions.grid({"a": [-np.inf, -0.4, 0.4], "tag": [0, 1]}), []
    for seed in range(10):
        generator = np.random.default_rng(seed)
        a, (slope, phase) = generator.normal(size=100_000), generator.normal(0, [0.3, 3])
        tag = (generator.logistic(slope * np.sin(1.3 * a + phase) - 1) > 0).astype(int)
        found = total({"a": a, "tag": tag}, regions)
        pulls.append(np.log(found.value / tag[a >= 0.4].sum()) / np.log1p(found.error / found.value))
    assert 0.5 < np.sqrt(np.mean(np.square(pulls))) < 1.5


def test_the_response_and_a_subtracted_background_agree_with_a_new_estimate():
    table, extra = correlated(1, 0.2), correlated(2, 0.7, 600)
    before = normalised(Samples(table, perturbations={"x": Perturbation(extra)}), SQUARE)["signal"]
    both = concatenate([table, extra])
    assert before.responses["x"].sum() == pytest.approx(total(both, SQUARE).value - before.total.value, rel=0.25)
    known = {"top": Background(scaled(correlated(3, 0.7, 12_000), 0.05), 0.5)}
    after = normalised(Samples(both, backgrounds=known), SQUARE)["signal"].total
    assert after.value == pytest.approx(before.total.value, rel=0.02)
    assert after.value * after.relative_errors["norm_top"] == pytest.approx(-before.responses["x"].sum() / 2, rel=0.4)


def test_several_signal_regions_and_a_third_control_that_is_only_a_category():
    table = concatenate(correlated(4 + c, 0.3 * c) | {"c": np.full(30_000, c)} for c in (0, 1))
    regions = Regions.grid({**SQUARE.edges, "c": [0, 1]}, {f"c{c}": {"a": 0.3, "b": 0.5, "c": c} for c in (0, 1)})
    for c, found in enumerate(normalised(Samples(table), regions).values()):
        assert found.total.value == pytest.approx(corner(0.3 * c), rel=0.08)


def test_steps_in_the_sidebands_widen_a_windows_error():
    generator, regions = np.random.default_rng(5), Regions.grid({"m": [0, 1, 2, 3, 4, 5]}, {"signal": {"m": 2}})
    mass = generator.exponential(3, 100_000)
    smooth = total({"m": mass}, regions)
    assert smooth.value == pytest.approx(100_000 * (np.exp(-2 / 3) - np.exp(-1)), rel=0.02)
    assert smooth.error < 0.02 * smooth.value
    stepped = mass[generator.random(len(mass)) < np.where(np.sin(5 * mass) > 0, 1, 0.7)]
    found = total({"m": stepped}, regions)
    assert found.value == pytest.approx(((stepped >= 2) & (stepped < 3)).sum(), abs=2 * found.error)
    assert found.error > 0.04 * found.value


@pytest.mark.parametrize(
    ("edges", "signal"),
    [
        ({"m": [0, 20, 40, 90, 200, 600]}, {"m": 40}),  # a window
        ({"m": [5, 20, 40, 90, 200]}, {"m": 200}),  # an open tail
        ({"m": [0, 10, 25, 60, 150]}, {"m": 0}),  # the low end
        ({"m": [0, 20, 40, 90, 200], "tag": [0, 1]}, {"m": 40}),  # a window in each of two categories
        ({"m": [0, 40], "tag": [0, 1]}, {"m": 40, "tag": 1}),
    ],
)
def test_a_control_and_its_logarithm_give_the_same_estimate(edges, signal):
    generator = np.random.default_rng(6)
    table = {"m": generator.lognormal(3.5, 1, 20_000), "tag": generator.integers(2, size=20_000)}
    table["x"] = generator.random(20_000) ** (1 + 0.1 * np.log1p(table["m"]))

    def outcome(scale):
        with np.errstate(divide="ignore"):
            regions = Regions.grid(edges | {"m": scale(edges["m"])}, {"signal": signal | {"m": scale(signal["m"])}})
        events = table | {"m": scale(table["m"])}
        found, estimate = total(events, regions), estimate_abcd(Samples(events), regions, X)
        true = np.isin(regions.cells(events), regions.signal["signal"]).sum()
        assert found.value == pytest.approx(true, abs=3 * np.hypot(found.error, true**0.5))
        grid = RefinedGrid.choose(regions, take(events, np.isin(regions.cells(events), regions.control)))
        template, tests = estimate.predictions["signal"].template(X["x"]), [e.tests_yield for e in held_out(regions)]
        # The steps are all that ABCDnn's shapes see of a control.
        return [found.value, found.error, *template.values, *template.errors(), *tests, *np.concatenate(grid.steps())]

    assert outcome(np.log) == pytest.approx(outcome(np.float64), rel=1e-4)


def test_a_windows_yield_hardly_depends_on_the_controls_unit():
    mass, edges = np.random.default_rng(7).gamma(3, 40, 50_000), np.array([40, 70, 110, 140, 200, 300])
    gev, *others = (
        total({"m": mass * unit}, Regions.grid({"m": edges * unit}, {"signal": {"m": 110 * unit}}))
        for unit in (1, 1e-3, 1e3)
    )
    assert [each.value for each in others] == pytest.approx([gev.value] * 2, abs=0.3 * gev.error)
