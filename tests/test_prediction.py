import hist
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shapes import EventShape, counted_yield, replica_covariance

from coffea_abcdnn import storage
from coffea_abcdnn.core.binning import default_binning
from coffea_abcdnn.core.covariance import MAX_VARIATIONS, at_fixed_total, eigen_variations
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import Nuisance, Rate, Shift
from coffea_abcdnn.core.prediction import Closure, Estimate, Prediction
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.methods.abcdnn.diagnostics import FlowDiagnostics

seeds = st.integers(0, 2**32 - 1)
quick = settings(max_examples=40, deadline=None, derandomize=True)


def small_prediction():
    table = {"x": np.array([-5.0, 0.5, 1.5, 9.0]), "weight": np.array([1.0, 2.0, -1.0, 3.0])}
    return Prediction(counted_yield(10.0, 0.25), EventShape(table))


def test_up_and_down_may_differ():
    jes = Nuisance.systematic("jes")
    shift = Shift(np.array([1.0, -1]), np.array([-3.0, 3]))
    template = Template(np.arange(3.0), np.array([10.0, 20]), np.zeros(2), {jes: shift}, {jes: Rate(0.8, 1.1)})
    varied = template.variations()
    np.testing.assert_allclose([varied["jesDown"].values, varied["jesUp"].values], [[8.8, 15.2], [7.7, 25.3]])
    assert template.budget()["jes"].tolist() == [4, 4]
    assert [Rate.symmetric(r).relative for r in (-0.3, 0, 2)] == pytest.approx([-0.3, 0, 2])


def test_events_sum_to_the_yield():
    assert small_prediction().events()["weight"].tolist() == [2, 4, -2, 6]


@pytest.mark.parametrize("axis", [[0, 1, 2], hist.axis.Regular(2, 0, 2), hist.axis.Integer(0, 2)])
def test_hist_folds_the_flow_and_varies_the_rate_log_normally(axis):
    result = small_prediction().hist("x", axis)
    assert list(result.axes["variation"]) == ["nominal", "yield_statUp", "yield_statDown"]
    np.testing.assert_allclose(result.values(), [[6, 4], [7.5, 5], [4.8, 3.2]])
    np.testing.assert_allclose(result["nominal", :].variances(), [20, 40])


@pytest.mark.parametrize(
    ("observable", "message"),
    [("y", "no column 'y'"), (lambda e: e["x"] * np.nan, "NaN for 4 events"), (lambda e: 1.0, "one number an event")],
)
def test_bad_observables_are_named(observable, message):
    with pytest.raises(InputError, match=message):
        small_prediction().hist(observable, [0, 1])


@quick
@given(seeds, st.integers(1, 40), st.integers(2, 30))
def test_reduction_keeps_every_bin_error_and_the_total(seed, bins, members):
    rng = np.random.default_rng(seed)
    values = rng.exponential(100, bins) * (rng.random(bins) > 0.1) + np.eye(bins)[0]
    spread = replica_covariance(values * rng.lognormal(0, 0.1, (members, bins)), values.sum())
    whole = Template(np.arange(bins + 1.0), values, values, stat_covariance=spread, replicas=members)
    reduced = whole.reduced()
    np.testing.assert_allclose(reduced.errors(), whole.errors(), rtol=5e-3)
    assert len(reduced.shapes) <= MAX_VARIATIONS
    assert all(abs(shift.up.sum()) < 1e-6 * values.sum() for shift in reduced.shapes.values())


def test_reduction_recovers_planted_correlations_and_invents_none():
    x = np.linspace(-1, 1, 30)
    noise = np.diag(np.exp(2 * x))
    planted = noise + 9 * np.outer(x, x) + 4 * np.outer(np.cos(3 * x), np.cos(3 * x))
    for covariance in (planted, noise):
        shifts, rest = eigen_variations(covariance)
        np.testing.assert_allclose(shifts.T @ shifts + np.diag(rest), covariance, atol=0.02)


def test_poisson_at_fixed_total_is_multinomial():
    p = np.array([0.2, 0.3, 0.5])
    np.testing.assert_allclose(at_fixed_total(np.diag(50 * p), p), 50 * (np.diag(p) - np.outer(p, p)))


def test_integers_get_a_bin_each():
    table = {"n": np.random.default_rng(0).integers(3, 8, 1000).astype(np.float32)}
    assert default_binning("n", table).edges.tolist() == [2.5, 3.5, 4.5, 5.5, 6.5, 7.5]


@pytest.mark.parametrize("bins", [None, 8])
@pytest.mark.parametrize("spike", [-999.0, -1.0, 0.0, 1.0, 999.0])
def test_a_spike_is_alone_in_its_bin_and_leaves_the_rest_resolved(spike, bins):
    x = np.r_[np.full(2000, spike), np.random.default_rng(1).random(8000)]
    counts = default_binning("x", {"x": x}, bins=bins).fill({"x": x}).values
    assert counts[0 if spike <= 0 else -1] == 2000
    assert len(counts) == 8 if bins else len(counts) > 15
    assert counts.max() == 2000


@pytest.mark.parametrize("defaults", [[-999], [-999, -998], [-999, -1], [9999], [-99, 99]])
@pytest.mark.parametrize("share", [0.003, 0.008])
@pytest.mark.parametrize("kind", ["score", "count", "rounded"])
def test_rare_defaults_leave_the_rest_resolved(defaults, share, kind):
    rng = np.random.default_rng(3)
    bulk = (
        rng.poisson(9, 30_000) + 3 if kind == "count" else rng.beta(2, 4, 30_000).round(2 if kind == "rounded" else 12)
    )
    x = np.r_[np.repeat(defaults, int(share * 30_000)), bulk]
    binning = default_binning("x", {"x": x})
    assert len(set(binning.index({"x": bulk}))) >= 10
    assert np.isin(binning.index({"x": bulk}), binning.index({"x": np.array(defaults)})).sum() < 10


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0.008, 0.2])
def test_a_default_that_an_observable_has_smeared_leaves_the_rest_resolved(share, sign):
    rng = np.random.default_rng(5)
    missing = rng.random(30_000) < share
    x = sign * (np.where(missing, -999, rng.beta(2, 4, 30_000)) + rng.normal(size=30_000))
    index = default_binning("x", {"x": x}).index({"x": x})
    assert len(set(index[missing])) == 1
    assert len(set(index[~missing])) >= 10


def test_a_narrow_feature_far_from_zero_is_resolved():
    x = np.random.default_rng(4).normal(1.7e9, 30, 20_000)
    counts = default_binning("x", {"x": x}).fill({"x": x}).values
    assert len(counts) >= 10
    assert counts.max() < 0.2 * len(x)


@quick
@given(seeds, st.integers(1, 3000), st.floats(-9, 9), st.sampled_from(["real", "whole", "few", "flag"]))
def test_default_bins_are_few_and_populated(seed, size, magnitude, kind):
    x = np.random.default_rng(seed).standard_cauchy(size)
    x = {"real": x * 10**magnitude, "whole": x.round(), "few": x.clip(-1, 1).round() / 3, "flag": x > 0}[kind]
    counts = default_binning("x", {"x": x}).fill({"x": x}).values
    assert len(counts) <= 23
    assert counts.sum() == size
    assert counts.min() >= min(size, 10)


@pytest.mark.parametrize("sign", [1, -1])
def test_default_bins_follow_the_tail_toward_a_signal(sign):
    table = {"x": sign * np.random.default_rng(2).exponential(50, 40_000)}
    far, near = ({"x": np.full(9, sign * centre)} for centre in (1000.0, 100.0))
    plain, extended = (default_binning("x", table, signals=signals) for signals in ([], [near, far]))
    assert default_binning("x", table, signals=[near]).edges.tolist() == plain.edges.tolist()
    assert plain.fill(table).values[plain.index(far)[0]] > 100
    assert 10 <= extended.fill(table).values[extended.index(far)[0]] < 25
    assert extended.fill(table).values.min() >= 10


def test_what_the_user_says_about_bins_stands():
    table = {"x": np.arange(100.0) / 7}
    assert default_binning("x", table, bins=2, range=(0, 4)).edges.tolist() == [0, 2, 4]
    assert default_binning("x", table, bins=[1, 5, 6], label="L").edges.tolist() == [1, 5, 6]
    with pytest.raises(InputError, match="between 1 and 1000"):
        default_binning("x", table, bins=10**9)


def test_an_estimate_survives_saving(tmp_path):
    prediction = small_prediction()
    observed = {"x": np.arange(20, dtype=np.float32)[::2], "event": np.arange(10, dtype=np.uint64) + 2**63}
    diagnostics = FlowDiagnostics(np.arange(0.0), np.eye(3)[:, :2].T, {"x": {"a ≥ 1": np.ones((4, 2))}})
    estimate = Estimate({"signal": prediction}, (Closure("v", prediction, observed),), diagnostics=diagnostics)
    storage.save(tmp_path / "estimate", estimate, "estimate")
    assert repr(storage.load(tmp_path / "estimate", "estimate")) == repr(estimate)
