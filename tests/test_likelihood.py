"""Our likelihood and its statistics, against pyhf's and cabinetry's answers."""

import json
import sys
from pathlib import Path

import cabinetry
import numpy as np
import pyhf
import pytest

from coffea_abcdnn.fit import measure, review
from coffea_abcdnn.fit.diagnostics import goodness_of_fit
from coffea_abcdnn.fit.likelihood import Likelihood
from coffea_abcdnn.fit.strength import SIGNED, with_strength_range

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from search_workspaces import search

SMALL = {"channels": 1, "bins": 4, "systematics": 2, "components": 1, "events": 900}


def saved(specification, folder):
    (path := folder / "workspace.json").write_text(json.dumps(specification))
    return path


def modifier(name, kind, data=None):
    return {"name": name, "type": kind, "data": data}


def counting(background, signal, data, errors=None, rate=1.0):
    """One channel, with a Poisson error on each bin of the background and a log-normal one on all."""
    errors = np.zeros(len(data)) if errors is None else errors
    uncertain = [modifier("bins", "shapesys", list(errors)), modifier("rate", "normsys", {"hi": rate, "lo": 1 / rate})]
    samples = [
        {"name": "x", "data": list(signal), "modifiers": [modifier("mu", "normfactor")]},
        {"name": "b", "data": list(background), "modifiers": uncertain},
    ]
    return with_strength_range(
        {
            "channels": [{"name": "c", "samples": samples}],
            "observations": [{"name": "c", "data": list(map(float, data))}],
            "measurements": [{"name": "measurement", "config": {"poi": "mu", "parameters": []}}],
            "version": "1.0.0",
        }
    )


@pytest.mark.parametrize("spread", [0.4, 1.5])  # within the polynomials, and beyond them
def test_the_deviance_is_pyhf_s_for_every_kind_of_modifier_and_its_derivatives_are_exact(spread):
    specification = search(900, **SMALL | {"channels": 2}, excess=1)
    for channel in specification["channels"]:
        signal, prediction, top = channel["samples"]
        top["modifiers"][0]["name"] = "shared_bins"
        top["modifiers"] += [modifier("lumi", "lumi"), modifier("free", "normfactor")]
        signal["modifiers"].append(modifier("lumi", "lumi"))
        prediction["modifiers"].append(modifier("transfer", "shapefactor"))
    specification["channels"].reverse()
    lumi = {"name": "lumi", "auxdata": [1.0], "sigmas": [0.03], "bounds": [[0.5, 1.5]], "inits": [1.0]}
    specification["measurements"][0]["config"]["parameters"].append(lumi)
    ours, (model, data) = Likelihood(specification), cabinetry.model_utils.model_and_data(specification)
    widths = np.where(np.isinf(ours.widths), 0.1, ours.widths) * ours.floating
    one, other = ours.nominal + np.random.default_rng(0).normal(0, spread, (2, len(widths))) * widths
    one[ours.poi] = 0  # where no logarithm exists
    difference = ours.deviance(one, ours.observed) - ours.deviance(other, ours.observed)
    assert difference == pytest.approx(-2 * (model.logpdf(one, data) - model.logpdf(other, data))[0], abs=1e-4)

    gradient, hessian, _ = ours.derivatives(one, ours.observed)
    for step in np.diag(1e-5 * widths):
        up, down = (ours.deviance(one + sign * step, ours.observed) for sign in (1, -1))
        assert gradient @ step == pytest.approx((up - down) / 2, rel=1e-4, abs=1e-11)
        up, down = (ours.derivatives(one + sign * step, ours.observed)[0] for sign in (1, -1))
        np.testing.assert_allclose(hessian @ step, (up - down) / 2, rtol=1e-4, atol=1e-11)


def test_a_review_gives_cabinetry_s_numbers(tmp_path):
    specification = search(900, **SMALL | {"events": 5000}, excess=20, seed=1)
    ours, (model, data) = review(saved(specification, tmp_path)), cabinetry.model_utils.model_and_data(specification)
    theirs = cabinetry.fit.fit(model, data, goodness_of_fit=True, tolerance=1e-3)
    error = theirs.uncertainty[model.config.poi_index]
    assert ours.measurement.mu == pytest.approx(theirs.bestfit[model.config.poi_index], abs=0.01 * error)
    assert ours.measurement.error == pytest.approx(error, rel=0.03)
    assert ours.goodness_with_signal.degrees == ours.goodness.degrees - 1 == 3
    assert ours.goodness_with_signal.p_value == pytest.approx(theirs.goodness_of_fit, abs=0.002)
    assert ours.measurement.significance == pytest.approx(
        cabinetry.fit.significance(model, data).observed_significance, abs=0.01
    )
    assert ours.measurement.significance > 1.5
    assert set(ours.pulls) == {"syst0", "syst1", "channel0_stat_0"}
    for name, pull in ours.pulls_with_signal.items():
        at = theirs.labels.index(name)
        assert (pull.value, pull.error) == pytest.approx((theirs.bestfit[at], theirs.uncertainty[at]), abs=0.01)
    ranking = cabinetry.fit.ranking(model, data, fit_results=theirs, tolerance=1e-2)
    assert next(iter(ours.impacts)) == ranking.labels[np.argmax(abs(ranking.postfit_up - ranking.postfit_down))]
    for name, impact in ours.impacts.items():
        at = ranking.labels.index(name)
        expected = ranking.postfit_down[at], ranking.postfit_up[at]
        assert (impact.down, impact.up) == pytest.approx(expected, abs=0.015 * error)

    start, fixed = model.config.suggested_init(), model.config.suggested_fixed()
    start[model.config.poi_index], fixed[model.config.poi_index] = 0, True
    null = cabinetry.fit.fit(model, data, init_pars=start, fix_pars=fixed, tolerance=1e-3)
    predicted, channel = cabinetry.model_utils.prediction(model, fit_results=null), ours.channels["channel0"]
    assert list(channel.backgrounds) == ["prediction", "top"]
    np.testing.assert_allclose(sum(channel.backgrounds.values()), np.sum(predicted.model_yields[0], axis=0), rtol=1e-3)
    np.testing.assert_allclose(channel.errors, predicted.total_stdev_model_bins[0][-1], rtol=0.03)


@pytest.mark.parametrize("excess", [None, 5, -4])
def test_the_bounds_suit_both_cabinetry_s_error_and_pyhf_s_cls(tmp_path, excess):
    specification = search(900, **SMALL, excess=excess)
    ours, workspace = measure(saved(specification, tmp_path)), pyhf.Workspace(specification)
    assert (SIGNED in workspace.measurement_names) == (excess == -4) == (ours.mu < -0.5 * ours.error)
    model = workspace.model(measurement_name=workspace.measurement_names[-1])
    theirs = cabinetry.fit.fit(model, workspace.data(model))
    assert theirs.uncertainty[model.config.poi_index] == pytest.approx(ours.error, rel=0.05)
    model = workspace.model()
    assert pyhf.infer.hypotest(ours.limit, workspace.data(model), model) == pytest.approx(0.05, abs=0.001)


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_cabinetry_finds_the_error_however_the_signal_is_normalised(tmp_path, scale):
    specification = counting([900, 400, 100], scale * np.array([-9, 6, 30]), [900, 400, 100], [9, 6, 3], 1.05)
    model, data = cabinetry.model_utils.model_and_data(specification)
    theirs = cabinetry.fit.fit(model, data).uncertainty[model.config.poi_index]
    assert theirs == pytest.approx(measure(saved(specification, tmp_path)).error, rel=0.05)


def test_the_expected_significance_is_the_closed_form(tmp_path):
    signal, background = np.array([5.0, 8]), np.array([20.0, 3])
    expected = np.sqrt(2 * np.sum((signal + background) * np.log1p(signal / background) - signal))
    result = measure(saved(counting(background, signal, background), tmp_path))
    assert (result.significance, result.expected_significance) == pytest.approx((0, expected), abs=1e-3)


def test_no_events_give_the_closed_form(tmp_path):
    """With n = 0 and an exact b, q̃ = 2 μ s, whatever the curvature at the best fit."""
    result = measure(saved(counting([3.0], [2.0], [0]), tmp_path))
    assert (result.mu, result.error) == pytest.approx((-0.9 * 3 / 2, 1 / (2 * 2)), rel=0.01)
    assert 0 < result.limit < result.expected_limits[1]


def test_fits_converge_with_few_events_empty_bins_deficits_and_any_scale_of_signal(tmp_path):
    random, x = np.random.default_rng(0), np.arange(8)
    for true_background, true_signal in [(1, 0), (0.3, 0), (0, 0), (1, 30)] * 5:
        mean = 10 ** random.uniform(0, 2) * np.exp(-x * random.uniform(0.3, 1.2))
        background = np.maximum(random.poisson(4 * mean) / 4, 0.01)
        bump, scale = np.exp(-0.5 * (x - random.uniform(3, 7)) ** 2), 10 ** random.uniform(-5, 5)
        net = bump - 0.2 * background / background.sum()
        data = random.poisson(true_background * mean + true_signal * bump)
        specification = counting(background, scale * net, data, np.sqrt(background / 4 + 1 / 16), 1.2)
        result = measure(saved(specification, tmp_path))
        assert 0 < result.error < np.inf
        assert 0.1 < result.limit * scale < 3 * true_signal + 30
        assert np.all(np.diff([0, *result.expected_limits]) > 0)
        assert (result.significance > 3) == (true_signal > 0)


def test_the_p_value_of_sparse_data_comes_from_toys():
    """Twenty bins that expect 0.1 events each: χ² would call a total of eight events ordinary."""
    likelihood = Likelihood(counting([0.1] * 20, [1.0] * 20, [1] * 8 + [0] * 12))
    null = likelihood.fit(likelihood.observed, {likelihood.poi: 0.0})
    goodness = goodness_of_fit(likelihood, null, with_signal=False)
    assert goodness.deviance == pytest.approx(2 * (2 - 8 + 8 * np.log(10)), rel=1e-3)
    assert goodness.toys
    assert goodness.p_value < 0.02
    far = Likelihood(counting([0.1] * 20, [1.0] * 20, [1] * 20))
    assert goodness_of_fit(far, far.fit(far.observed, {far.poi: 0.0}), with_signal=False).text == "≤ 0.005"


def test_a_blind_review_has_no_goodness_of_fit_and_ranks_the_signal_s_own_uncertainties(tmp_path):
    specification = counting([400.0, 100], [0.0, 30], [400, 100])
    specification["channels"][0]["samples"][0]["modifiers"].append(modifier("xsec", "normsys", {"hi": 1.2, "lo": 0.9}))
    found = review(saved(specification, tmp_path))
    assert (found.goodness, found.goodness_with_signal, found.channels["c"].data) == (None, None, None)
    assert found.injected == found.measurement.expected_limits[2]
    impact = found.impacts["xsec"]
    assert (impact.down, impact.up) == pytest.approx(found.injected * np.array([1 / 0.9 - 1, 1 / 1.2 - 1]), rel=0.02)
