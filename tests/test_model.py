"""A saved model, applied row for row."""

import awkward as ak
import numpy as np
import pytest
from flow_toys import GRID, cells_of, jets, shape_error, truth_of, weighted

from coffea_abcdnn import storage
from coffea_abcdnn.core.columns import concatenate, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.samples import Samples
from coffea_abcdnn.methods.abcdnn.estimate import estimate_abcdnn
from coffea_abcdnn.methods.abcdnn.model import Model

DATA = jets(np.random.default_rng(0), 30_000) | {"event": np.arange(30_000) + 2**33}


@pytest.fixture(scope="module", params=["both", "reweight"])
def trained(request):
    return estimate_abcdnn(Samples(DATA), GRID, ["x", "y"], members=2, transform=request.param)


def test_applying_it_to_the_data_gives_the_prediction(trained):
    estimate, model = trained
    applied, prediction = cells_of(DATA | model.apply(DATA), GRID, GRID.control), estimate.predictions["signal"]
    assert applied["weight"].sum() == pytest.approx(prediction.total.value, rel=0.02)
    assert shape_error(applied, prediction.events(), ["x", "y"]) < 0.035


def test_it_survives_saving_and_does_not_depend_on_chunking(trained, tmp_path):
    trained[1].save(tmp_path / "model")
    loaded = Model.load(tmp_path / "model")
    pieces = [loaded.apply(ak.Array(take(DATA, slice(*ends)))) for ends in [(0, 0), (0, 1), (1, 777), (777, None)]]
    for name, values in trained[1].apply(DATA).items():
        np.testing.assert_allclose(concatenate(pieces)[name], values, rtol=1e-5)


def test_blind_missing_and_outside_rows_come_back_empty(trained):
    columns = {"x": ak.Array([90, None, np.nan, 90, 90, 90]), "y": [40] * 6, "nj": [4, 4, 4, 3, 6, None], "nb": [2] * 6}
    result = trained[1].apply(columns)
    assert (result["weight"] > 0).tolist() == np.isfinite(result["x"]).tolist() == [True] + [False] * 5


def test_bad_input_names_its_cause(trained, tmp_path):
    with pytest.raises(InputError, match="needs the column 'nb'"):
        trained[1].apply({name: DATA[name] for name in ("x", "y", "nj")})
    with pytest.raises(InputError, match="one number for each event"):
        trained[1].apply({"x": ak.Array([[1.0, 2.0]]), "y": [1], "nj": [4], "nb": [1]})
    with pytest.raises(InputError, match="Did you mean 'signal'"):
        trained[1].apply(DATA, "signl")
    storage.save(tmp_path / "other", [1], "model")
    with pytest.raises(InputError, match="not a saved model"):
        Model.load(tmp_path / "other")


def test_a_correction_takes_each_region_of_simulation_to_the_data():
    simulation = weighted(jets(np.random.default_rng(1), 40_000), 3.0)
    simulation["x"] *= 1.15
    model = estimate_abcdnn(Samples(DATA, simulation), GRID, ["x", "y"], members=1, source="simulation")[1]
    applied = simulation | model.apply(simulation)
    for cell in GRID.control:
        assert 3 * cells_of(applied, GRID, [cell])["weight"].sum() == pytest.approx(
            (GRID.cells(DATA) == cell).sum(), rel=0.01
        )
    assert np.median(applied["x"] / simulation["x"]) == pytest.approx(1 / 1.15, rel=0.01)
    assert shape_error(cells_of(applied, GRID, [5]), truth_of(jets, GRID), ["x", "y"]) < 0.08
