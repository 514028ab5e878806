"""Mixing's statistics, on toy events whose truth is known."""

import sys
from dataclasses import replace
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

from coffea_abcdnn import Binning, InputError, Result
from coffea_abcdnn.core.columns import take
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.matching import Matching
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing import application
from coffea_abcdnn.methods.mixing.analysis import serially
from coffea_abcdnn.methods.mixing.application import Role, apply
from coffea_abcdnn.methods.mixing.classifier import Training
from coffea_abcdnn.methods.mixing.estimate import MixingSamples, estimate_mixing
from coffea_abcdnn.methods.mixing.shape import MixedShape
from coffea_abcdnn.methods.mixing.sidebands import measure_pulls

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import mixing_toy as toy


def jets(seed, size, signal=False):
    return toy.jets(np.random.default_rng(seed), size, signal)


def estimate(data, analysis=toy.ANALYSIS, binnings=toy.BINNINGS, replicas=0, options=None, **samples):
    data = data if isinstance(data, Sharded) else toy.sample(data)
    fitted = next(iter(binnings))
    samples = MixingSamples(data, **samples)
    return estimate_mixing(samples, analysis, lambda *_: binnings, fitted, replicas=replicas, **(options or {}))


def applied(data, analysis=toy.ANALYSIS):
    return apply([Role(data)], data, analysis, reveal=False, target=None, map=serially)


def test_the_covariance_equals_its_sum_over_pairs_of_mixes():
    rng = np.random.default_rng(0)
    donors = np.stack([1 + rng.permutation(40)[:8].reshape(4, 2) for _ in range(30)]).astype(np.uint64)
    donors[:5, :, 1] = 0
    slots = np.flatnonzero(rng.random(120) < 0.7)
    index, weight = rng.integers(3, size=len(slots)), rng.normal(1, 1, len(slots))
    shape = MixedShape({"weight": weight}, slots, np.arange(30, dtype=np.uint64), donors)
    mixes = np.zeros((120, 3))
    mixes[slots, index] = weight
    sums = mixes.reshape(30, 4, 3).sum(axis=1)
    residuals, used = mixes - (sums.repeat(4, axis=0) - mixes) / 3, donors.reshape(120, 2)
    shared = sum(
        len(set(used[i]) & set(used[j]) - {0}) * np.outer(residuals[i], residuals[j])
        for i in range(120)
        for j in range(120)
        if i != j
    )
    assert np.allclose(shape.covariances(index, 3), [sums.T @ sums, shared])


def test_variances_are_those_of_repeated_experiments_where_the_sum_of_squares_is_not():
    def columns(events):
        """`one` belongs to a single hemisphere and is not matched, so it is the donors' to decide."""
        rows, table = toy.columns(events)
        pt = ak.to_numpy(events["Jet"].pt[:, :4])
        return rows, table | {"one": pt[:, 3] / pt.sum(axis=1)}

    analysis = replace(toy.ANALYSIS, columns=columns, window={"planes": (None, 1.0)})
    binnings = [Binning("mass", np.linspace(100, 200, 7)), Binning("one", np.linspace(0.06, 0.24, 7))]
    contents, variances, squares, yields, errors = [], [], [], [], []
    for seed in range(150):
        mixed = applied(toy.sample(jets(seed, np.random.default_rng(seed).poisson(1000))), analysis)
        table = mixed.inside.table
        contents.append([each.fill(table).values for each in binnings])
        squares.append([each.fill(table).variances for each in binnings])
        variances.append([np.diag(sum(mixed.inside.covariances(each.index(table), 6))) for each in binnings])
        yields.append(mixed.sums[0] * mixed.sums[2] / mixed.sums[1])
        errors.append(yields[-1] * mixed.relative_error)
    actual = np.var(contents, axis=0)
    assert (np.mean(variances, axis=0) / actual).mean(axis=1) == pytest.approx(1, abs=0.15)
    assert (np.mean(squares, axis=0) / actual).mean() < 0.6
    assert np.mean(errors) / np.std(yields) == pytest.approx(1, abs=0.2)


def test_replicas_find_and_remove_the_bias_of_a_poor_matching():
    """With few donors and many variables, neighbours drift inward at every mixing."""
    variables = ["sqrt_mass", "sqrt_pt", "rapidity", "minor", lambda jets: jets.eta[:, 0], lambda jets: jets.pt[:, 0]]
    events, binnings = jets(1, 4000), {"mass": Binning("mass", np.array([0, 100, 125, 160, 200, 300.0]))}
    data = Sharded.of(Hemispheres.from_jets(events, events.pt > 0, variables=variables))
    analysis = replace(toy.ANALYSIS, matching=Matching(variables=variables), window={"planes": (None, 1.0)})
    raw, corrected = (estimate(data, analysis, binnings, replicas, {"unblind": True}) for replicas in (0, 20))
    truth = binnings["mass"].fill(raw.observed).values
    before, after = (each.estimate.predictions["signal"].template(binnings["mass"]) for each in (raw, corrected))

    def error(values):
        return np.sqrt(np.mean((values / values.sum() * truth.sum() / truth - 1) ** 2))

    assert error(before.values) > 0.05
    assert error(after.values) < 0.5 * error(before.values)
    assert after.variations()["mixing_biasUp"].values == pytest.approx(before.values, rel=0.01)
    diagnostics = corrected.estimate.diagnostics
    low, median, high = diagnostics.bias["mass"].quantiles
    assert (low < median).all()
    assert (median < high).all()
    # The error of a median is 1.25 σ / √n.
    assert np.mean(diagnostics.bias["mass"].errors[1] / (high - low) * 2) == pytest.approx(1.25 / 20**0.5, rel=0.35)
    assert diagnostics.scan.pairs[-1].tolist() == [128, 128]
    assert diagnostics.scan.chi2[-1] > 3 * diagnostics.scan.chi2[0]


def test_alpha_brings_wide_pulls_to_one_and_scales_the_variances():
    mixed, binning = applied(toy.sample(jets(2, 6000))), Binning("mass", np.linspace(80, 240, 41))
    assert measure_pulls(mixed.outside, mixed.outside, mixed.control, binning).alpha == 1
    wiggle = 1 + 0.08 * (-1) ** binning.index(mixed.control)
    pulls = measure_pulls(mixed.outside, mixed.outside, mixed.control | {"weight": wiggle}, binning)
    assert 1 < pulls.alpha < 2
    assert np.mean(pulls.inflated**2) == pytest.approx(1)
    plain, inflated = (replace(mixed.inside, alpha=alpha).template(binning).errors() for alpha in (1, pulls.alpha))
    assert inflated == pytest.approx(pulls.alpha * plain)


def test_a_correlation_that_mixing_loses_fails_the_verdict_and_widens_the_yield():
    analysis = replace(toy.ANALYSIS, window={"balance": (0.2, 0.3)})
    assert (
        "yield_extrapolation"
        not in estimate(jets(13, 8000), analysis).estimate.predictions["signal"].total.relative_errors
    )
    outcome = estimate(
        ak.concatenate([jets(13, 6000), jets(14, 1500, signal=True)]), analysis, options={"unblind": True}
    )
    result = Result.build(outcome.estimate, outcome.samples, None, outcome.binnings)
    miss = abs(result.total.value - len(outcome.observed["mass"]))
    assert result.passed is False
    assert 4 * result.total.value * result.total.relative_errors["yield_stat"] < miss < 2 * result.total.error


def test_survival_is_the_rise_of_the_prediction_and_the_fit_gets_the_rest():
    background, signal = jets(3, 8000), jets(4, 400, signal=True)
    binning = toy.BINNINGS["balance"]
    clean = estimate(background, signals={"s": toy.sample(signal)})
    both = estimate(ak.concatenate([background, signal]))
    before, after = (each.estimate.predictions["signal"].template(binning).values for each in (clean, both))
    survival = clean.estimate.diagnostics.survival["s"]
    assert survival.survived["balance"] == pytest.approx(after - before, abs=1e-6)
    assert survival.survived["balance"][0] < 0.4 * survival.injected["balance"][0]
    assert binning.fill(clean.samples.signals["s"]).values[0] == pytest.approx(
        survival.injected["balance"][0] - (after - before)[0]
    )


@pytest.mark.parametrize("recipients", [False, True])
def test_the_yield_is_right_with_known_backgrounds_and_other_recipients(recipients, monkeypatch):
    monkeypatch.setattr(application, "CONTROL_EVENTS", 3000)
    known = toy.sample(jets(7, 6000), 0.5)
    outcome = estimate(
        jets(6, 12_000), backgrounds={"tt": (known, 0.1)}, recipients=toy.sample(jets(8, 5000)) if recipients else None
    )
    total = outcome.estimate.predictions["signal"].total
    share = toy.ANALYSIS.inside(toy.features(jets(9, 100_000))).mean()
    assert total.value == pytest.approx(9000 * share, rel=3 * total.relative_errors["yield_stat"])
    assert total.relative_errors["norm_tt"] == pytest.approx(-0.1 / 3, rel=0.1)
    assert outcome.samples.backgrounds["tt"].events["weight"].sum() == pytest.approx(3000 * share, rel=0.05)
    assert outcome.estimate.closures[0].observed["weight"].sum() == pytest.approx(9000 * (1 - share) / 4, rel=0.1)


def test_the_classifier_separates_and_never_fits_the_signal_that_it_saw():
    seen = []

    class Remembering:
        def fit(self, x, y, sample_weight):
            seen.extend(x[y == 1, 0])
            assert sample_weight[y == 1].sum() == pytest.approx(sample_weight[y == 0].sum())

        def predict_proba(self, x):
            return np.c_[x[:, 0], 1 - x[:, 0]]

    binnings = {"score": Binning("score", np.linspace(0, 1, 6))}
    for model in (None, Remembering):
        options = {"training": Training(("balance", "planes"), "s", model)}
        signals = {"s": toy.sample(jets(11, 2000, signal=True))}
        outcome = estimate(jets(10, 2000), binnings=binnings, options=options, signals=signals)
        assert outcome.estimate.diagnostics.roc_area > 0.8
    assert 900 < len(seen) < 1100
    assert not set(seen) & set(outcome.samples.signals["s"]["balance"])
    assert outcome.estimate.diagnostics.survival["s"].injected["score"].sum() == pytest.approx(2000, rel=0.05)


def test_a_window_with_nothing_on_one_side_and_a_nan_are_named():
    for window, message in (({"mass": (1e5, None)}, "inside"), ({"mass": (0, None)}, "outside")):
        with pytest.raises(InputError, match=f"No mixed events lie {message}"):
            estimate(jets(12, 300), replace(toy.ANALYSIS, window=window))

    def holed(events):
        rows, table = toy.columns(events)
        return rows, table | {"mass": np.where(table["mass"] > 200, np.nan, table["mass"])}

    with pytest.raises(InputError, match="'mass' is NaN"):
        estimate(jets(12, 300), replace(toy.ANALYSIS, columns=holed))
    outcome = estimate(jets(12, 300), replace(toy.ANALYSIS, columns=holed, drop_invalid=True))
    assert 0.03 < outcome.estimate.diagnostics.rejected < 0.3
    assert not len(take(outcome.samples.data, toy.ANALYSIS.inside(outcome.samples.data))["mass"])
