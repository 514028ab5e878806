from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import stats
from shapes import EventShape, counted_yield, rates_of, replica_covariance, shapes_of

from coffea_abcdnn.core.columns import concatenate, scaled
from coffea_abcdnn.core.nuisance import EXTRAPOLATION, YIELD_EXTRAPOLATION, Rate, Shift
from coffea_abcdnn.core.prediction import Closure, Prediction, Shape, Yield
from coffea_abcdnn.core.template import Binning, Template
from coffea_abcdnn.validation import HeldOut, validate, widened
from coffea_abcdnn.validation.reach import reach
from coffea_abcdnn.validation.significance import quadratic_tail, significance


def draw(rng, size, shift=0.0, correlation=0.3):
    x, noise = rng.normal(size=(2, size))
    return {"x": x + shift, "y": np.exp(correlation * x + np.sqrt(1 - correlation**2) * noise)}


def counted(table):
    size = len(table["x"])
    return Prediction(counted_yield(size, size**-0.5), EventShape(table))


@dataclass(frozen=True)
class Ensemble(Shape):
    """Errors of low rank, known only through a few members: tilts of the same events."""

    table: dict
    tilts: np.ndarray

    def weights(self):
        x, z = self.table["x"], np.log(self.table["y"])
        return np.exp(self.tilts @ np.stack([x, z, x * x / 2, x * z]))

    def events(self):
        return scaled(self.table, self.weights().mean(axis=0))

    def template(self, binning):
        index, nominal = binning.index(self.table), binning.fill(self.events())
        replicas = np.array([np.bincount(index, weight, binning.size) for weight in self.weights()])
        spread = replica_covariance(replicas, nominal.total)
        return Template(
            binning.edges, nominal.values, nominal.variances, stat_covariance=spread, replicas=len(replicas)
        )


def plain_closure(rng):
    return Closure("v", counted(draw(rng, rng.poisson(2000))), draw(rng, rng.poisson(2000)))


def subtracted_closure(rng):
    data = concatenate([draw(rng, rng.poisson(2000)), draw(rng, rng.poisson(800), 1.0)])
    observed = concatenate([scaled(data, 1.0), scaled(draw(rng, rng.poisson(1600), 1.0), -0.5)])
    return Closure("v", counted(draw(rng, rng.poisson(2000))), observed)


def ensemble_closure(rng):
    tilts = rng.normal(0, 0.04, 4) + rng.normal(0, 0.04, (8, 4))
    prediction = Prediction(counted_yield(3000, 0.05), Ensemble(draw(rng, 6000), tilts))
    return Closure("v", prediction, draw(rng, rng.poisson(3000 * rng.lognormal(0, 0.05))))


class Smeared(EventShape):
    """Made row for row from the events that it is compared with."""

    def shared_noise(self, binning, observed):
        pairs = binning.index(self.table) * binning.size + binning.index(observed)
        return np.bincount(pairs, minlength=binning.size**2).reshape(binning.size, -1)


def paired_closure(rng):
    observed, fresh = draw(rng, 2000), draw(rng, 2000)
    smeared = {"x": 0.96 * observed["x"] + 0.28 * fresh["x"], "y": observed["y"] ** 0.96 * fresh["y"] ** 0.28}
    return Closure("v", Prediction(Yield(2000), Smeared(smeared)), observed)


@pytest.mark.parametrize("dof", [1, 2, 9, 60])
@pytest.mark.parametrize("p", [0.99, 0.6, 0.3, 0.05, 1e-3, 1e-7])
def test_tail_probabilities_match_closed_forms(dof, p):
    assert quadratic_tail(np.full(dof, 3.0), 3 * stats.chi2.isf(p, dof)) == pytest.approx(p, rel=0.1)
    assert quadratic_tail(np.ones(dof), dof * stats.f.isf(p, dof, 15), 15) == pytest.approx(p, rel=0.12)


def test_tail_probability_is_continuous_at_the_mean():
    assert quadratic_tail(np.ones(9), 9.0) == pytest.approx(stats.chi2.sf(9, 9), abs=0.002)


@pytest.mark.parametrize("strengths", [np.ones(30), 0.5 ** np.arange(30)])
def test_p_values_survive_a_covariance_from_fewer_members_than_bins(strengths):
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(1500, 13, 30)) * np.sqrt(strengths)
    p = np.array([significance(each[0], np.zeros((30, 30)), np.cov(each[1:].T), 12).p_value for each in draws])
    assert 0.03 < (p < 0.05).mean() < 0.08
    assert 0.44 < (p < 0.5).mean() < 0.56


@pytest.mark.parametrize("closure", [plain_closure, subtracted_closure, ensemble_closure, paired_closure])
def test_p_values_are_uniform_when_the_prediction_is_right(closure):
    rng = np.random.default_rng(1)
    runs = [validate([HeldOut(closure(rng))], ["x", "y"]) for _ in range(120)]
    kinds = ["yield"] * (closure is not paired_closure) + ["shape", "shape", "correlation", "classifier"]
    assert [check.kind for check in runs[0].checks] == kinds
    for p_values in np.array([[check.p_value for check in run.checks] for run in runs]).T:
        # A prediction that is made from its data is always granted some of their noise, which only raises p-values.
        side = "greater" if closure is paired_closure else "two-sided"
        assert stats.kstest(p_values, "uniform", alternative=side).pvalue > 0.002
    assert np.mean([not run.passed for run in runs]) <= 0.1


def failures(predicted, observed, features=("x", "y")):
    validation = validate([HeldOut(Closure("v", counted(predicted), observed))], features)
    return {check.subject for check in validation.checks if validation.fails(check)}


def test_each_test_sees_its_own_kind_of_fault():
    rng = np.random.default_rng(2)
    assert failures(draw(rng, 5000), draw(rng, 5600)) == {"yield"}
    assert failures(draw(rng, 5000), draw(rng, 5000, shift=0.2)) == {"shape of x", "classifier"}
    assert failures(draw(rng, 5000), draw(rng, 5000, correlation=0.5)) == {"correlation of x and y", "classifier"}
    independent, parity = (dict(zip("xyz", rng.normal(size=(3, 5000)), strict=True)) for _ in range(2))
    parity["z"][:1500] = (np.abs(parity["z"]) * np.sign(parity["x"] * parity["y"]))[:1500]
    assert failures(independent, parity, "xyz") == {"classifier"}


def test_integers_spikes_and_constants_are_tested_as_they_are():
    rng = np.random.default_rng(3)

    def table(missing):
        spiked = np.where(rng.random(4000) < missing, -999, rng.random(4000)).astype(np.float32)
        return {"x": rng.poisson(0.7, 4000), "y": spiked, "c": np.ones(4000), "flag": rng.random(4000) < 0.1}

    assert failures(table(0.3), table(0.3), ["x", "y", "c", "flag"]) == set()
    assert "shape of y" in failures(table(0.3), table(0.37), ["x", "y", "c", "flag"])
    assert failures(table(0.3), table(0.3), ["c"]) == set()


@pytest.mark.parametrize("size", [0, 1, 30])
def test_a_nearly_empty_region_tests_the_yield_alone(size):
    rng = np.random.default_rng(4)
    held = [HeldOut(Closure("v", counted(draw(rng, 30)), draw(rng, size)))]
    validation = validate(held, ["x", "y"])
    assert [check.kind for check in validation.checks] == ["yield"]
    assert validation.passed == (size == 30)
    assert not widened(counted(draw(rng, 30)), held).template(Binning("x", [-1, 0, 1])).shapes


def test_no_held_out_region_is_said_plainly():
    validation = validate([], ["x"])
    assert (validation.passed, validation.verdict, validation.p_value) == (None, "not validated", None)
    assert "No region could be held out" in validation.explanation


def test_noise_alone_hardly_widens():
    rng = np.random.default_rng(5)
    prediction, binning = counted(draw(rng, 2000)), Binning("x", np.linspace(-2, 2, 9))
    widths = [widened(prediction, [HeldOut(plain_closure(rng))]).template(binning).errors() for _ in range(100)]
    assert np.mean(widths / prediction.template(binning).errors()) < 1.1


@pytest.fixture(scope="module")
def violated():
    """Both regions are 0.3σ higher than predicted, and 20% fuller. They do not overlap."""
    rng = np.random.default_rng(6)
    held = HeldOut(Closure("v", counted(draw(rng, 50_000)), draw(rng, 60_000, 0.3)))
    return counted(draw(rng, 200_000, 20.0)), [HeldOut(plain_closure(rng)), held]


def test_the_residual_transfers_between_regions_that_do_not_overlap(violated):
    template = widened(*violated).template(Binning("x", 20 + np.linspace(-2.5, 2.5, 21)))
    truth = np.diff(np.r_[0, stats.norm.cdf(template.edges[1:-1], 20.3), 1]) * 200_000
    np.testing.assert_allclose(template.values + shapes_of(template)["nonclosure"] / 1.2, truth, rtol=0.1)
    assert rates_of(template)["yield_nonclosure"] == pytest.approx(1.5 * 0.2, abs=0.02)


def test_non_closure_does_not_depend_on_the_binning_and_spares_what_closes(violated):
    prediction = widened(*violated)
    fine, coarse = (prediction.template(Binning(lambda e: e["x"], np.linspace(18, 22, n))) for n in (41, 5))
    np.testing.assert_allclose(
        shapes_of(fine)["nonclosure"].reshape(4, 10).sum(axis=1), shapes_of(coarse)["nonclosure"]
    )
    assert abs(shapes_of(fine)["nonclosure"].sum()) < 1e-6
    closing = prediction.template(Binning("y", [0, 1, 2, 3]))
    assert (closing.errors(rates=False) < 0.01 * closing.values).all()


def test_a_fault_in_a_correlation_widens_the_observables_that_feel_it():
    rng = np.random.default_rng(7)
    held = HeldOut(Closure("v", counted(draw(rng, 20_000)), draw(rng, 20_000, correlation=0.5)))
    binning = Binning(lambda events: events["x"] - np.log(events["y"]), np.linspace(-3, 3, 9))
    plain, truth = counted(draw(rng, 20_000)), binning.fill(draw(rng, 400_000, correlation=0.5)).values / 20
    before, after = plain.template(binning), widened(plain, [held]).template(binning)
    assert np.mean(abs(before.values - truth) < before.errors()) < 0.3
    assert np.mean(abs(after.values - truth) < after.errors()) > 0.7


def test_non_closure_grows_without_a_jump_and_covers_other_directions():
    rng, binning = np.random.default_rng(8), Binning("x", np.linspace(-2, 2, 9))
    predicted, observed, prediction = counted(draw(rng, 20_000)), draw(rng, 5000), counted(draw(rng, 20_000))
    closures = (
        Closure("v", predicted, observed | {"x": observed["x"] + shift}, False) for shift in np.arange(25) / 200
    )
    templates = [widened(prediction, [HeldOut(each)]).template(binning) for each in closures]
    sizes = [np.sqrt(each.budget().get("nonclosure", np.zeros(1)).sum()) for each in templates]
    assert sizes[0] < 0.1 * sizes[-1]
    assert abs(np.diff(sizes)).max() < 0.2 * sizes[-1]
    # The fault was a shift, but a change of the width of the same size is covered too.
    wider = np.diff(np.r_[0, stats.norm.cdf(binning.edges[1:-1], 0, 1.07), 1]) * 20_000
    plain, last = prediction.template(binning), templates[-1]
    chi2 = [(wider - t.values) @ np.linalg.solve(t.covariance(), wider - t.values) for t in (plain, last)]
    assert chi2[1] < stats.chi2.isf(0.01, 8) < 100 < chi2[0]


def test_non_closure_in_two_dimensions_does_not_depend_on_the_order_of_the_bins():
    rng = np.random.default_rng(9)
    held = HeldOut(Closure("v", counted(draw(rng, 20_000)), draw(rng, 20_000, correlation=0.4)))
    prediction, order = widened(counted(draw(rng, 20_000)), [held]), rng.permutation(16)

    def cell(events):
        return 4 * np.searchsorted([-0.7, 0, 0.7], events["x"]) + np.searchsorted([0.5, 1, 2], events["y"])

    first, second = (prediction.template(Binning(f, np.arange(17.0))) for f in (cell, lambda e: order[cell(e)]))
    np.testing.assert_allclose(second.covariance()[np.ix_(order, order)], first.covariance(), rtol=1e-4, atol=1e-2)
    truth = np.bincount(cell(draw(rng, 400_000, correlation=0.4))) / 20
    assert 0.5 < np.sqrt(np.mean(((first.values - truth) / first.errors(rates=False)) ** 2)) < 1.2


def test_a_column_that_only_the_prediction_has_can_be_binned(violated):
    prediction = widened(counted({"x": np.zeros(4), "distance": np.arange(4.0)}), violated[1])
    assert prediction.template(Binning("distance", [0, 1, 9])).values.tolist() == [1, 3]


def test_a_closure_of_shapes_alone_neither_tests_nor_widens_the_yield(violated):
    prediction, [_, held] = violated
    held = [HeldOut(replace(held.closure, tests_yield=False))]
    assert "Only shapes could be tested" in validate(held, ["x"]).explanation
    assert widened(prediction, held).total == prediction.total


def test_what_the_method_s_own_uncertainty_covers_is_not_counted_again(violated):
    prediction, [_, held] = violated
    stated = held.closure.prediction

    class Doubtful(EventShape):
        def template(self, binning):
            plain, moved = super().template(binning), binning.fill({**self.table, "x": self.table["x"] + 0.3})
            return replace(plain, shapes={EXTRAPOLATION: Shift.symmetric(moved.values - plain.values)})

    total = Yield(stated.total.value, {YIELD_EXTRAPOLATION: Rate.symmetric(0.2)})
    held = [HeldOut(replace(held.closure, prediction=Prediction(total, Doubtful(stated.shape.table))))]
    template = widened(prediction, held).template(Binning("x", np.linspace(18, 22, 9)))
    assert validate(held, ["x"]).passed
    assert (set(template.shapes), set(rates_of(template))) == (set(), {"yield_stat"})


def test_a_step_in_the_fit_s_bins_is_found_at_its_edge_and_noise_seldom_is():
    rng, binning = np.random.default_rng(21), Binning("x", np.linspace(-2, 2, 17))
    tails = np.triu(np.ones((16, 16)))[1:]

    def largest(factor):
        observed = draw(rng, 8000)
        observed = scaled(observed, np.where(observed["x"] > 1, factor, 1))
        return HeldOut(Closure("v", counted(draw(rng, 8000)), observed)).compare(binning).largest_pull(tails)

    edge, p_value = largest(1.4)
    assert binning.edges[1 + edge] == 1
    assert p_value < 1e-6
    assert 0.03 < np.mean([largest(1)[1] < 0.1 for _ in range(300)]) < 0.12


def reaching(rng, steps, size=20_000):
    """A prediction at x = 0, whose neighbours lie these `steps` away."""
    return replace(counted(draw(rng, size)), neighbours=tuple(draw(rng, 20_000, -step) for step in steps))


def nonclosure_size(prediction, closures=()):
    template = widened(prediction, list(map(HeldOut, closures))).template(Binning("x", np.linspace(-3, 3, 13)))
    return np.sqrt(np.sum(template.budget().get("nonclosure", 0) / template.values) / template.total)


def test_a_small_shift_of_a_gaussian_is_a_step_of_that_size():
    rng, binning = np.random.default_rng(30), Binning("x", np.linspace(-3, 3, 31))
    predicted, near, far = binning.fill(draw(rng, 10**6)).values, draw(rng, 10**5, 0.1), draw(rng, 10**5, 0.3)
    assert reach(predicted, binning, [near, far]) == pytest.approx(0.3 * (0.1 + 0.15), rel=0.06)
    assert reach(predicted, binning, [draw(rng, 3000)]) < 0.01  # Noise alone would be a step of 0.1.


def test_a_long_reach_is_doubted_until_an_equally_long_one_closes():
    rng = np.random.default_rng(31)
    far, exact = reaching(rng, (0.8, 0.5)), draw(rng, 20_000)
    untested, short, long = (
        nonclosure_size(far, [Closure("v", reaching(rng, each), exact) for each in steps])
        for steps in ([], [(0.02, 0.02)], [(0.8, 0.5)])
    )
    assert short == pytest.approx(untested, rel=0.15)
    assert long < 0.5 * untested
    assert nonclosure_size(reaching(rng, (0, 0))) < 0.05 * untested


def test_a_fault_at_a_short_reach_grows_with_the_signal_region_s():
    rng = np.random.default_rng(32)
    closures = [Closure("v", reaching(rng, (0.8, 0.05)), draw(rng, 20_000, 0.06))]
    assert (
        nonclosure_size(reaching(rng, (0.8, 0.7)), closures) > 2 * nonclosure_size(reaching(rng, ()), closures) > 0.08
    )
