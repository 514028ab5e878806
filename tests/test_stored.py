"""Files saved in each format keep opening, and keep their meaning. Never regenerate them: migrate instead."""

import json
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

from coffea_abcdnn import Hemispheres, Model, Result

STORED = Path(__file__).parent / "stored" / "1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
SECOND = STORED.with_name("2")
EXPECTED_SECOND = json.loads((SECOND / "expected.json").read_text())


def test_a_model_morphs_as_it_did():
    applied = Model.load(STORED / "model.safetensors").apply(EXPECTED["model"]["given"])
    for name, values in EXPECTED["model"]["applied"].items():
        np.testing.assert_allclose(applied[name], values, rtol=1e-4)


def test_a_library_mixes_as_it_did():
    mixed = Hemispheres.load(STORED / "library.hemispheres").mix([(2, 1)])[:5]
    for name, values in EXPECTED["library"].items():
        np.testing.assert_allclose(ak.flatten(mixed.Jet[name]), values, rtol=1e-5)


@pytest.mark.parametrize("method", ["abcd", "abcdnn", "mixing"])
def test_a_result_gives_its_templates(method):
    result, expected = Result.load(STORED / method), EXPECTED[method]
    assert result.summary()["yield"]["value"] == pytest.approx(expected["yield"])
    nominal = result.hist(result.observable)["nominal", :]
    np.testing.assert_allclose(nominal.values(), expected["values"], rtol=1e-6)


@pytest.mark.parametrize("method", ["abcd", "abcdnn", "mixing"])
def test_a_result_keeps_its_verdict_and_the_methods_own_uncertainties(method):
    """Format 1 stored neither the non-closure nor extended ABCD's bin errors, which follow today's rules."""
    result, expected = Result.load(STORED / method), EXPECTED[method]
    prediction = result.estimate.predictions["signal"]
    assert (result.passed, prediction.total.error) == (expected["passed"], pytest.approx(expected["yield_error"]))
    if method != "abcd":
        errors = prediction.template(result.binnings[result.observable]).errors()
        np.testing.assert_allclose(errors, expected["errors"], rtol=1e-5, atol=1e-9)


def test_a_model_of_format_2_morphs_as_it_did():
    applied = Model.load(SECOND / "model.safetensors").apply(EXPECTED_SECOND["model"]["given"])
    for name, values in EXPECTED_SECOND["model"]["applied"].items():
        np.testing.assert_allclose(applied[name], np.array(values, float), rtol=1e-4)


@pytest.mark.parametrize("method", ["abcd", "abcdnn", "mixing"])
def test_a_result_of_format_2_keeps_its_verdict_its_uncertainties_and_its_fit(method, monkeypatch):
    result, expected = Result.load(SECOND / method), EXPECTED_SECOND[method]
    np.testing.assert_allclose(
        result.hist("x", [0, 80, 250, 900])["nominal", :].values(), expected["other_bins"], rtol=1e-5
    )
    # Whatever a later release would make of the same events, these were stored.
    for name in ("validate", "widened"):
        monkeypatch.setattr(f"coffea_abcdnn.validation.assessment.{name}", lambda first, *rest: first)
    result = Result.load(SECOND / method)
    found = result.hist(result.observable)
    assert [result.total.value, result.total.error] == pytest.approx([expected["yield"], expected["error"]])
    assert result.validation.p_value == pytest.approx(expected["p_value"])
    assert {name: found[name, :].values().tolist() for name in found.axes["variation"]} == expected["variations"]
    assert found["nominal", :].variances().tolist() == expected["variances"]
    assert result.fit_inputs().summary()["channels"] == expected["channels"]
