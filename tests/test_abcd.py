"""Extended ABCD against published numbers, closed forms and Poisson toys."""

import numpy as np
import pytest
from scipy import stats

from coffea_abcdnn.core.columns import concatenate, take, weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Background, Perturbation, Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.methods.abcd.estimate import estimate_abcd
from coffea_abcdnn.methods.abcd.formula import extended_abcd
from coffea_abcdnn.methods.abcd.normalisation import normalise
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid
from coffea_abcdnn.methods.abcd.stencil import check_layout, held_out
from coffea_abcdnn.methods.abcd.target import Target

CMS = np.array([[379716, 307929, 239622], [154165, 197575, np.nan]])
GRID = Regions.grid({"nb": [0, 1], "nj": [0, 1, 2]})
X = {"x": Binning("x", [0, 1, 2, 3])}


def table_of(counts, names=("nb", "nj", "x"), rows=1):
    """Events that fill an array of counts exactly, `rows` of them in each entry."""
    counts = np.nan_to_num(np.asarray(counts, float))
    places = np.repeat(np.argwhere(counts), rows, axis=0)
    table = {name: places[:, axis] for axis, name in enumerate(names[: counts.ndim])}
    return {"x": np.zeros(len(places))} | table | {"weight": counts[tuple(places.T)] / rows}


def test_the_cms_counts():
    assert extended_abcd(CMS) == pytest.approx((242975.56, 1657.39), abs=0.01)
    assert extended_abcd(CMS[:, 1:])[0] == pytest.approx(153747.51, abs=0.01)


def test_eight_regions():
    (a, b, c), (d, e, f), (g, h, _) = counts = np.random.default_rng(0).uniform(100, 1000, (3, 3))
    assert extended_abcd(counts)[0] == pytest.approx(b**2 * d**2 * f**2 * h**2 / (a * c * e**4 * g))


@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 2), (3, 3), (2, 3, 2)])
def test_exact_where_the_highest_mixed_term_of_the_logarithm_vanishes(shape):
    coefficients = np.random.default_rng(1).normal(0, 0.05, shape)
    coefficients.flat[-1] = 0
    at = np.indices(shape)
    logs = sum(
        coefficients[power] * np.prod([x**p for x, p in zip(at, power, strict=True)], 0) for power in np.ndindex(shape)
    )
    assert extended_abcd(np.exp(logs))[0] == pytest.approx(np.exp(logs.flat[-1]))


def test_the_error_is_the_spread_of_poisson_toys():
    means = np.nan_to_num(CMS) / 100
    toys = [extended_abcd(counts)[0] for counts in np.random.default_rng(2).poisson(means, (2000, 2, 3))]
    assert extended_abcd(means)[1] == pytest.approx(np.std(toys), rel=0.06)
    assert extended_abcd(means, 4 * means)[1] == pytest.approx(2 * extended_abcd(means)[1])


def test_an_empty_control_region_is_refused():
    with pytest.raises(InputError, match=r"at \(0, 1\) has the count 0"):
        extended_abcd([[5, 0], [3, 1]])


def test_the_estimate_is_the_formula_in_all_and_in_each_bin():
    counts = np.random.default_rng(3).uniform(500, 1000, (2, 3, 3))
    table = table_of(counts, rows=100)
    prediction = estimate_abcd(Samples(table), GRID, X).predictions["signal"]
    value, error = extended_abcd(counts.sum(2), (counts**2).sum(2) / 100)
    assert (prediction.total.value, prediction.total.error) == pytest.approx((value, error), rel=2e-3)
    by_bin = np.array([extended_abcd(counts[..., index])[0] for index in range(3)])
    assert prediction.template(X["x"]).values == pytest.approx(by_bin * value / by_bin.sum())
    assert X["x"].fill(prediction.events()).values == pytest.approx(by_bin * value / by_bin.sum())


def test_a_bin_with_an_empty_region_takes_the_numerators_shape_with_a_full_error():
    counts = np.full((2, 3, 3), 400.0)
    counts[0, 1, 2] = 0
    template = estimate_abcd(Samples(table_of(counts, rows=400)), GRID, X).predictions["signal"].template(X["x"])
    assert template.values / template.total == pytest.approx(np.array([1, 1, 2.25]) / 4.25)
    assert template.errors(rates=False)[2] > 0.45 * template.values[2]


def test_one_event_in_the_denominator_does_not_take_the_yield_from_the_other_bins():
    counts = np.full((2, 3, 3), [400, 400, 20])
    counts[0, 1, 2] = 1  # The bare formula gives that bin 8000 events.
    places = np.repeat(np.argwhere(counts), counts.ravel(), axis=0)
    table = dict(zip(("nb", "nj", "x"), places.T, strict=True))
    values = estimate_abcd(Samples(table), GRID, X).predictions["signal"].template(X["x"]).values
    assert values[:2] == pytest.approx(400, rel=0.15)


def test_subtraction_and_its_normalisation():
    signal_free, known = np.full((2, 3), 900.0), np.array([[0, 0, 100.0], [0, 0, 0]])
    samples = Samples(table_of(signal_free + known), backgrounds={"top": Background(table_of(known), 0.3)})
    total = estimate_abcd(samples, GRID, X).predictions["signal"].total
    assert (total.value, total.relative_errors["norm_top"]) == pytest.approx((900, -30 / 900))


def test_a_yields_response_is_the_derivative_of_the_formula():
    counts, added = np.full((2, 3), 900.0), np.array([[0, 9.0, 0], [0, 18, 1e6]])
    found = yields(table_of(counts), GRID, refined=False, perturbations={"x": Perturbation(table_of(added))})
    assert found.responses["x"].sum() == pytest.approx(2 * 18 - 2 * 9, rel=1e-3)


def yields(table, regions, **options):
    target = Target.of(Samples(table), regions, ["x"])
    return normalise(target, RefinedGrid.choose(regions, target.events, options.get("simulation")), **options)["signal"]


def test_an_open_bin_lies_between_one_step_and_its_true_values():
    untagged = 1e5 * 0.5 ** np.arange(5)
    table = table_of([untagged, untagged * 0.1 * 1.3 ** np.arange(5)], rows=20_000)
    one_step, true = untagged[2:].sum() * 0.1 * 1.3**2, (untagged * 0.1 * 1.3 ** np.arange(5))[2:].sum()
    assert yields(table, GRID, refined=False).total.value == pytest.approx(one_step)
    refined = yields(table, GRID, refined=True).total
    assert refined.value == pytest.approx((untagged * 0.1 * 1.3 ** (1 + np.arange(5) / 2))[2:].sum())
    assert refined.relative_errors["yield_extrapolation"] == pytest.approx(
        np.hypot(np.log(true / refined.value) / np.sqrt(3), np.log(1.3) ** 2 / 2), rel=0.02
    )


def test_several_signal_regions_are_correlated_as_far_as_they_share_control_regions():
    regions = Regions.grid({"nb": [0, 1, 2], "nj": [0, 1]}, {"a": {"nb": 1, "nj": 1}, "b": {"nb": 2, "nj": 1}})
    rows = np.repeat([[0, 0], [0, 1], [1, 0], [2, 0]], [400, 400, 100, 25], axis=0)
    samples = Samples({"nb": rows[:, 0], "nj": rows[:, 1], "x": np.zeros(len(rows))})
    totals = [each.total for each in estimate_abcd(samples, regions, X).predictions.values()]
    rates = np.array(
        [[total.relative_errors.get(name, 0) for name in ("yield_stat", "yield_stat2")] for total in totals]
    )
    assert rates @ rates.T == pytest.approx(2 / 400 + np.diag([1 / 100, 1 / 25]), rel=1e-3)


def test_normalising_to_simulation_keeps_its_corner():
    simulated = np.array([[100, 80, 60], [50, 40, 90.0]])
    result = yields(table_of(1.2 * simulated, rows=100), GRID, refined=True, simulation=table_of(simulated, rows=100))
    assert result.total.value == pytest.approx(108)
    assert result.total.relative_errors["yield_stat"] == pytest.approx(np.sqrt((2 * 11 + 1) / 100), rel=0.01)


@pytest.mark.parametrize(("signal", "expected"), [(2, 0.6**2), (5, 0.6**5 / 0.4)])
def test_one_control_interpolates_a_window_and_sums_an_open_tail(signal, expected):
    regions = Regions.grid({"n": range(6)}, {"signal": {"n": signal}})
    table = table_of(1000 * 0.6 ** np.arange(6), ["n"])
    assert yields(table, regions, refined=True).total.value == pytest.approx(1000 * expected)


@pytest.mark.parametrize("edges", [[70, 110, 140, 180], [60, 110, 140, 250], [60, 110, 140, 300, 400]])
@pytest.mark.parametrize("law", [stats.expon(60, 40), stats.pareto(3, scale=60)])
def test_a_window_between_wide_bins_of_a_falling_spectrum(edges, law):
    mass = law.ppf((np.arange(100_000) + 0.5) / 100_000)
    regions = Regions.grid({"mass": edges}, {"signal": {"mass": 110}})
    total = yields({"mass": mass, "x": mass}, regions, refined=True).total
    assert total.value == pytest.approx(
        100_000 * (law.cdf(140) - law.cdf(110)), abs=min(1.5 * total.error, 0.02 * total.value)
    )
    assert total.error < 0.08 * total.value
    assert not held_out(regions)[0].tests_yield  # Every other bin is at an end or far wider, and so harder to predict.


def test_a_rising_count_cannot_be_summed_into_an_open_bin():
    with pytest.raises(InputError, match="do not fall"):
        yields(table_of([10, 20, 40, 1], ["n"]), Regions.grid({"n": range(4)}), refined=True)


def test_a_window_in_two_controls_interpolates_the_ratio():
    regions = Regions.grid({"nb": [0, 1], "nj": [0, 1, 2]}, {"signal": {"nb": 1, "nj": 1}})
    assert yields(table_of([[100, 300, 100], [10, 0, 40]]), regions, refined=False).total.value == pytest.approx(60)


@pytest.mark.parametrize(
    "regions", [Regions.grid({"a": [0, 1], "b": [0, 1]}, exclude=[{"a": 0, "b": 0}]), Regions.grid({"a": [0, 1]})]
)
def test_a_layout_that_cannot_determine_the_signal_region_is_refused(regions):
    with pytest.raises(InputError, match="cannot determine"):
        check_layout(regions)


def test_the_held_out_region():
    def choice(**edges):
        return [(*each.regions.signal, each.tests_yield) for each in held_out(Regions.grid(edges))]

    assert choice(a=[0, 1], b=[0, 1]) == []
    assert choice(a=[0, 1, 2], b=[0, 1]) == [("1 ≤ a < 2, b ≥ 1", False)]
    assert choice(a=[0, 1, 2, 3], b=[0, 1]) == [("2 ≤ a < 3, b ≥ 1", True)]
    assert choice(a=[0, 1, 2], b=[0, 1, 2]) == [("a ≥ 2, 1 ≤ b < 2", False), ("1 ≤ a < 2, b ≥ 2", False)]


def test_signal_region_data_change_nothing():
    table = table_of(np.full((2, 3, 3), 50.0), rows=5)
    extra = {"nb": np.ones(9, int), "nj": np.full(9, 7), "x": np.full(9, np.nan), "weight": np.ones(9)}
    first, second = (
        estimate_abcd(Samples(each), GRID, X).predictions["signal"] for each in (table, concatenate([table, extra]))
    )
    assert first.total == second.total
    np.testing.assert_array_equal(weights(first.events()), weights(second.events()))


def isolated(size=30_000):
    """A control that spans eight decades, with a tag rate that is linear in its logarithm."""
    generator = np.random.default_rng(5)
    isolation = generator.lognormal(2, 2.2, size)
    tag = (generator.random(size) < 0.35 + 0.02 * np.log(isolation)).astype(int)
    return {"isolation": isolation, "tag": tag, "x": generator.uniform(0, 3, size)}


def test_a_long_tailed_control_gives_the_same_yield_as_its_logarithm():
    table, edges = isolated(), np.array([1e-9, 3, 20])
    raw, logarithm = (
        yields(
            table | {"isolation": f(table["isolation"])},
            Regions.grid({"isolation": f(edges), "tag": [0, 1]}),
            refined=True,
        ).total
        for f in (np.asarray, np.log)
    )
    assert (raw.value, raw.error) == pytest.approx((logarithm.value, logarithm.error))
    assert raw.value == pytest.approx(((table["isolation"] >= 20) & table["tag"]).sum(), abs=2 * raw.error)
    assert raw.error < 0.08 * raw.value


@pytest.mark.parametrize("slope", [0, 0.5])
def test_the_features_show_a_two_by_two_grid_how_its_controls_correlate(slope):
    generator, regions = np.random.default_rng(6), Regions.grid({"a": [0, 1], "b": [0, 1]})
    x = generator.normal(size=40_000)
    table = {"x": x} | {name: (generator.logistic(slope * x - 1) > 0).astype(int) for name in "ab"}
    total, true = estimate_abcd(Samples(table), regions, X).predictions["signal"].total, (table["a"] & table["b"]).sum()
    statistical = total.value * total.relative_errors["yield_stat"]
    assert (abs(total.value - true) > 5 * statistical) == bool(slope)
    assert total.error == pytest.approx(
        np.hypot(statistical, true - total.value if slope else 0), rel=0.35 if slope else 0.02
    )


def test_predicted_events_have_controls_inside_the_signal_region():
    table, regions = isolated(), Regions.grid({"isolation": [0, 3, 20], "tag": [0, 1]})
    prediction = estimate_abcd(Samples(table), regions, X).predictions["signal"]
    assert (regions.cells(prediction.events()) == 5).all()
    binning, truth = Binning("isolation", [0, 20, 60, 300, 1e9]), take(table, regions.cells(table) == 5)
    template, true = prediction.template(binning), binning.fill(truth).values
    assert template.values[0] == 0
    assert template.values / template.total == pytest.approx(true / true.sum(), abs=0.05)
