"""Mixing's statistics, on toy events whose truth is known."""

import sys
from dataclasses import replace
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

from coffea_abcdnn import Binning, Hemispheres, InputError, Result, estimate_mixing
from coffea_abcdnn.core.columns import take
from coffea_abcdnn.fit.model import build_model
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing import application, sideband_fit
from coffea_abcdnn.methods.mixing.analysis import Analysis, serially
from coffea_abcdnn.methods.mixing.scheme import Neighbourhood, Scheme
from coffea_abcdnn.methods.mixing.secrecy import Secret
from coffea_abcdnn.methods.mixing.shape import MixedShape
from coffea_abcdnn.methods.mixing.sidebands import measure_pulls
from coffea_abcdnn.methods.mixing.windows import Windows

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import mixing_toy as toy

BALANCE, MASS = toy.BINNINGS.values()


def jets(seed, size, signal=False):
    return toy.jets(np.random.default_rng(seed), size, signal)


def estimate(data, binnings=toy.BINNINGS, process=toy.process, settings=None, **options):
    data = toy.sample(data) if isinstance(data, ak.Array) else data
    return estimate_mixing(
        data, process, binnings, {"signal_region": toy.WINDOW, "replicas": 0, **(settings or {})}, **options
    )


def predicted(outcome):
    return outcome.estimate.predictions["signal"]


def result_of(outcome):
    return Result.build(outcome.estimate, outcome.samples, None, outcome.binnings, observed=outcome.observed)


def applied(events, process=toy.process, window=toy.WINDOW, neighbourhood=None):
    data = Sharded.of(toy.sample(events))
    analysis = Analysis(lambda each: (np.arange(len(each)), process(each)), Windows.of(window))
    scheme = Scheme(data, data, neighbourhood or Neighbourhood(), data_receive=True, data_donate=True)
    return application.apply(data, scheme, analysis, Secret.of(data), blind=True, map=serially)


def peaked(seed, size):
    """These have a mass, which survives mixing, and alike decays, which do not."""
    events = jets(seed, 9 * size, signal=True)
    return events[abs(toy.features(events)["mass"] - 200) < 20][:size]


def softened(events, seed):
    """As events with three tags are."""
    ht = ak.to_numpy(ak.sum(events.pt, axis=1))
    return events[np.random.default_rng(seed).random(len(ht)) < np.exp(-(ht - 200) / 400)]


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
    def process(events):
        """`one` belongs to a single hemisphere and is not matched, so it is the donors' to decide."""
        pt = ak.to_numpy(events["Jet"].pt[:, :4])
        return toy.process(events) | {"one": pt[:, 3] / pt.sum(axis=1)}

    binnings = [Binning("mass", np.linspace(100, 200, 7)), Binning("one", np.linspace(0.06, 0.24, 7))]
    contents, variances, squares, yields, errors = [], [], [], [], []
    for seed in range(120):
        events = jets(seed, np.random.default_rng(seed).poisson(1000))
        mixed = applied(events, process, {"planes": (None, 1.0)}, Neighbourhood(8, 8, published=False))
        table = mixed.inside.table
        contents.append([each.fill(table).values for each in binnings])
        squares.append([each.fill(table).variances for each in binnings])
        variances.append([np.diag(sum(mixed.inside.covariances(each.index(table), 6))) for each in binnings])
        yields.append(table["weight"].sum() * mixed.observed_total / mixed.mixed_total)
        errors.append(yields[-1] * mixed.yield_covariance.item() ** 0.5)
    actual = np.var(contents, axis=0)
    assert (np.mean(variances, axis=0) / actual).mean(axis=1) == pytest.approx(1, abs=0.15)
    assert (np.mean(squares, axis=0) / actual).mean() < 0.6
    assert np.mean(errors) / np.std(yields) == pytest.approx(1, abs=0.2)


def test_the_published_correction_removes_the_bias_of_a_poor_matching():
    """With few donors and many variables, neighbours drift inward at every mixing."""
    data = toy.sample(jets(1, 1500), variables=["sqrt_mass", "sqrt_pt", "rapidity", "minor", "pz"])
    binnings = {"mass": Binning("mass", np.array([0, 100, 125, 160, 200, 300.0]))}
    settings = {"signal_region": {"planes": (None, 1.0)}, "reweight": False, "neighbours": 64}
    raw, corrected = (estimate(data, binnings, settings=settings | {"replicas": n}, unblind=True) for n in (0, 20))
    truth = binnings["mass"].fill(raw.observed).values
    before, after = (predicted(each).template(binnings["mass"]) for each in (raw, corrected))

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
    mixed, binning = applied(jets(2, 6000)), Binning("mass", np.linspace(80, 240, 41))
    assert measure_pulls(mixed.sidebands, mixed.sidebands, mixed.control, binning).alpha == 1
    wiggle = 1 + 0.1 * (-1) ** binning.index(mixed.control)
    pulls = measure_pulls(mixed.sidebands, mixed.sidebands, mixed.control | {"weight": wiggle}, binning)
    assert 1 < pulls.alpha < 2
    assert np.mean(pulls.inflated**2) == pytest.approx(1)
    plain, inflated = (replace(mixed.inside, alpha=alpha).template(binning).errors() for alpha in (1, pulls.alpha))
    assert inflated == pytest.approx(pulls.alpha * plain)


def test_the_verdict_comes_before_alpha():
    def process(events):
        """The data, but not their mixes, have a step in the mass."""
        table = toy.process(events)
        moved = (np.arange(len(events)) % 4 == 0) & (MASS.index(table) == 4) & ("donor1" not in events.fields)
        return table | {"mass": table["mass"] - 16 * moved}

    outcome = estimate(jets(2, 6000), {"mass": MASS}, process)
    assert outcome.estimate.diagnostics.pulls.alpha > 1.2
    assert predicted(outcome).template(MASS).named_variances["mixing_alpha"].all()
    assert result_of(outcome).passed is False
    assert not outcome.estimate.closures[0].prediction.template(MASS).named_variances


def test_a_correlation_that_mixing_loses_fails_the_verdict_and_widens_the_yield():
    settings = {"signal_region": {"balance": (0.2, 0.3)}, "reweight": False}
    assert "yield_extrapolation" not in predicted(estimate(jets(13, 8000), settings=settings)).total.relative_errors
    data = ak.concatenate([jets(13, 6000), jets(14, 1500, signal=True)])
    outcome = estimate(data, settings=settings, unblind=True)
    result = result_of(outcome)
    miss = abs(result.total.value - len(outcome.observed["mass"]))
    assert result.passed is False
    assert 3 * result.total.value * result.total.relative_errors["yield_stat"] < miss < 2 * result.total.error
    assert "preselection" in " ".join(result.remarks)


@pytest.mark.parametrize("donors", ["recipients", "data", "none"])
def test_weights_carry_softer_recipients_onto_the_data(donors):
    data, recipients = jets(20, 8000), toy.sample(softened(jets(21, 40_000), 0))
    truth = 8000 * toy.shares()["mass"]
    plain, weighted = (
        estimate(data, settings={"donors": donors, "reweight": reweight}, recipients=recipients)
        for reweight in (False, True)
    )
    assert abs(predicted(plain).template(MASS).values / truth - 1).max() > 0.2
    assert result_of(plain).passed is False
    template = predicted(weighted).template(MASS)
    assert abs(template.values / truth - 1).max() < 0.12
    assert np.sqrt(np.mean(((template.values - truth) / template.errors()) ** 2)) < 1.7
    assert result_of(weighted).passed
    assert weighted.estimate.diagnostics.model["donors"] == donors


def test_weights_that_overshoot_the_inner_band_are_taken_back(monkeypatch):
    def process(events):
        """The data alone fall toward the window, which no smooth trend from farther away foresees."""
        table = toy.process(events)
        near = (table["mass"] > 155) & ("donor1" not in events.fields)
        return table | {"weight": events.weight * np.where(near, 0.8, 1)}

    data, recipients = jets(31, 12_000), toy.sample(softened(jets(32, 20_000), 1))
    options = {"settings": {"signal_region": {"mass": "200+"}, "donors": "recipients"}, "recipients": recipients}
    restrained = [predicted(estimate(data, process=each, **options)).total.value for each in (toy.process, process)]
    monkeypatch.setattr(sideband_fit, "_CHANCE", 1e3)
    free = [predicted(estimate(data, process=each, **options)).total.value for each in (toy.process, process)]
    assert restrained[0] == pytest.approx(free[0], rel=0.02)
    assert 0.8 * free[1] < restrained[1] < 0.95 * free[1]


@pytest.mark.parametrize("others", [False, True])
def test_signed_weights_are_predicted(others):
    def signed(events):
        rng = np.random.default_rng(len(events))
        weight = np.where(rng.random(len(events)) < 0.15, -1, 1) * rng.lognormal(0, 0.3, len(events))
        return Hemispheres.from_jets(events, events.pt > 0, weight=weight)

    data = signed(jets(33, 8000))
    outcome = estimate(data, recipients=signed(softened(jets(34, 25_000), 2)) if others else None)
    template, truth = predicted(outcome).template(MASS), data.weight.sum() * toy.shares()["mass"]
    assert np.sqrt(np.mean(((template.values - truth) / template.errors()) ** 2)) < 1.7
    assert template.total == pytest.approx(truth.sum(), rel=0.08)


def test_a_few_dozen_events_get_no_wild_weights():
    for seed in range(3):
        total = predicted(estimate(jets(40 + seed, 60))).total
        assert total.value == pytest.approx(60 * toy.shares()["mass"].sum(), rel=0.6)


def test_the_data_donate_where_a_column_needs_their_jets():
    def tagged(events, score):
        return toy.sample(ak.with_field(events, score + events.phi / 100, "btag"))

    def process(events):
        return toy.process(events) | {"lowest": ak.min(events.Jet.btag, axis=1)}

    data, recipients = tagged(jets(22, 2000), 0.9), tagged(jets(23, 2000), 0.4)
    assert estimate(data, recipients=recipients).estimate.diagnostics.model["donors"] == "recipients"
    outcome = estimate(data, {"lowest": Binning("lowest", [0, 0.7, 1])}, process, recipients=recipients)
    assert predicted(outcome).events()["lowest"].min() > 0.7


@pytest.mark.parametrize("donors", ["auto", "recipients", "data", "none"])
def test_the_response_to_a_signal_is_the_rise_of_the_prediction(donors):
    background, signal, others, leak = jets(3, 12_000), peaked(4, 500), jets(5, 12_000), peaked(6, 250)
    settings, extra, spoilt = {"donors": donors, "signal_region": {"mass": (175, 215)}}, {}, {}
    if donors != "auto":
        extra = {"recipients": toy.sample(others), "parts": {"s": toy.sample(leak)}}
        spoilt = {"recipients": toy.sample(ak.concatenate([others, leak]))}
    clean = estimate(background, settings=settings, signals={"s": toy.sample(signal)}, **extra)
    both = estimate(ak.concatenate([background, signal]), settings=settings, **spoilt)
    response = predicted(clean).responses["signal:s"]
    for binning in (Binning("mass", [0, 195, 999]), Binning("balance", [0, 0.06, 1])):
        rise = predicted(both).template(binning).values - predicted(clean).template(binning).values
        gross = binning.fill(clean.samples.signals["s"])
        assert response.change(binning).values == pytest.approx(rise, abs=0.12 * gross.total)
        assert response.change(binning).total == pytest.approx(response.total, rel=1e-4)
    assert response.total > 0.25 * gross.total
    assert gross.total == np.sum(toy.features(signal)["mass"] <= 215)


@pytest.mark.parametrize("recipients", [False, True])
def test_a_peaking_background_is_subtracted_and_its_normalisation_acts_as_a_rerun(recipients, monkeypatch):
    monkeypatch.setattr(application, "CONTROL_EVENTS", 10_000)
    data = ak.concatenate([jets(6, 12_000), peaked(7, 400)])
    others = toy.sample(ak.concatenate([jets(8, 20_000), peaked(9, 500)])) if recipients else None

    def run(scale):
        parts = {"tt": toy.sample(peaked(10, 2000), scale / 4)} if recipients else {}
        known = {"tt": toy.sample(peaked(11, 2000), scale / 5)}
        options = {"recipients": others, "backgrounds": known, "parts": parts, "uncertainties": {"tt": 0.3}}
        return estimate(data, settings={"signal_region": {"mass": (175, 215)}}, **options)

    outcome = run(1)
    template, rerun = predicted(outcome).template(BALANCE), predicted(run(1.3)).template(BALANCE).values
    events = toy.features(jets(30, 240_000))
    truth = BALANCE.fill(take(events, abs(events["mass"] - 195) < 20)).values / 20
    assert template.total == pytest.approx(truth.sum(), rel=0.05)
    assert template.values[0] == pytest.approx(truth[0], rel=0.12)
    moved = template.variations()["norm_ttUp"].values - template.values
    assert np.linalg.norm(moved - (rerun - template.values)) < 0.2 * np.linalg.norm(moved)
    assert moved.sum() < -0.02 * template.total


def test_a_signal_that_survives_is_said_to_leave_no_sensitivity():
    data, signal = jets(24, 3000), jets(25, 3000)
    peak = toy.sample(signal[abs(toy.features(signal)["mass"] - 140) < 40], 0.05)
    outcome = estimate(data, {"mass": MASS}, signals={"like": peak})
    assert "no sensitivity to like" in outcome.record["notes"][0]
    assert not estimate(data, signals={"s": toy.sample(jets(26, 1000, signal=True), 0.05)}).record


def test_a_fit_leaves_out_the_noise_that_the_data_share_with_their_prediction():
    result = result_of(estimate(jets(27, 3000), settings={"reweight": False}))
    budget = result.templates["signal"]["mass"].budget()
    assert budget["own_data"].sum() > 2 * budget["stat"].sum()
    (channel,) = build_model(result.fit_inputs().channels)
    assert not [
        name for each in channel.processes for name in each.variations if "own_data" in name or "yield_stat" in name
    ]


def test_several_windows_each_get_their_events():
    windows = {"low": {"planes": "< 0.5", "mass": "< 140"}, "rest": {"planes": (None, 0.5)}}
    signals = {"s": toy.sample(jets(29, 500, signal=True))}
    outcome = estimate(
        jets(28, 6000), settings={"signal_region": windows, "replicas": 5}, signals=signals, unblind=True
    )
    result, truth = result_of(outcome), toy.in_window(toy.features(jets(28, 6000)))["mass"]
    for name, count in {"low": np.sum(truth < 140), "rest": np.sum(truth >= 140)}.items():
        region = result.signal_regions[name]
        assert len(region.observed["mass"]) == count
        assert result.predictions[name].total.value == pytest.approx(count, abs=3 * count**0.5)
        assert set(region.signals["s"]["mass"] < 140) == set(result.events(name)["mass"] < 140) == {name == "low"}
    assert len(result.fit_inputs().channels) == 2


def test_a_window_with_nothing_on_one_side_and_a_nan_are_named():
    for window, message in (({"mass": (1e5, None)}, "inside"), ({"mass": (0, None)}, "outside")):
        with pytest.raises(InputError, match=f"No mixed events lie {message}"):
            estimate(jets(12, 300), settings={"signal_region": window})

    def holed(events):
        table = toy.process(events)
        return table | {"mass": np.where(table["mass"] > 200, np.nan, table["mass"])}

    with pytest.raises(InputError, match="'mass' is NaN"):
        estimate(jets(12, 300), process=holed)
    with pytest.raises(InputError, match=r"multiply by events\.weight"):
        estimate(jets(12, 300), process=lambda events: toy.process(events) | {"weight": np.ones(len(events))})


def test_a_window_holds_both_its_ends_and_takes_texts():
    table = {"x": np.array([0.69, 0.7, 0.9, 0.91], np.float32), "n": np.array([2, 3, 4, 5])}
    for window, inside in [
        ({"x": (0.7, 0.9)}, [0.7, 0.9]),
        ({"x": "0.7 <= x < 0.9"}, [0.7]),
        ({"n": "3+"}, [0.7, 0.9, 0.91]),
        ({"n": (4, None), "x": "< 0.91"}, [0.9]),
    ]:
        assert take(table, Windows.of(window).index(table) == 0)["x"] == pytest.approx(inside)
    with pytest.raises(InputError, match="means one thing for a count"):
        Windows.of({"n": "> 3"})


def test_an_eighth_of_a_library_with_an_eighth_of_the_ranks_reaches_as_far():
    whole, near = toy.sample(jets(31, 16_000)), Neighbourhood(64, 4, published=False)
    distances = [
        np.mean(Scheme(Sharded.of(events), Sharded.of(events), ranks).mix(events).events.distance)
        for events, ranks in ((whole, near), (whole.take(np.arange(2000)), near.thinned(8)))
    ]
    assert distances[1] == pytest.approx(distances[0], rel=0.05)
