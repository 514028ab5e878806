"""Files saved in format 1 keep opening, and keep their meaning. Never regenerate them: migrate instead."""

import json
from pathlib import Path

import awkward as ak
import numpy as np
import pytest

from coffea_abcdnn import Hemispheres, Model, Result

STORED = Path(__file__).parent / "stored" / "1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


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
