"""A GPU gives the prediction of a CPU. Without one, a CPU works through the GPU's batches."""

import numpy as np
import pytest
import torch
from flow_toys import GRID, deciles, jets, truth_of

from coffea_abcdnn.core.columns import scaled
from coffea_abcdnn.core.samples import Perturbation, Samples
from coffea_abcdnn.flow import constants, embedding, fit, mmd
from coffea_abcdnn.flow.train import train
from coffea_abcdnn.methods.abcdnn import estimate


@pytest.fixture(params=["data", "simulation"])
def predict(request, monkeypatch):
    """A template and a response, from one pool of source events or from each cell's own."""
    monkeypatch.setattr(estimate, "held_out", lambda _: [])
    monkeypatch.setattr(constants, "PREDICTED_ROWS", 40_000)
    data, simulation, extra = (jets(np.random.default_rng(n), size) for n, size in enumerate([8000, 12_000, 2000]))
    perturbations = {"more": Perturbation(scaled(extra | {"x": 1.3 * extra["x"]}, 0.2))}
    samples, binning = Samples(data, simulation, perturbations=perturbations), deciles("x", truth_of(jets, GRID))

    def run(device):
        found, _ = estimate.estimate_abcdnn(samples, GRID, ["x", "y"], members=2, source=request.param, device=device)
        prediction = found.predictions["signal"]
        return prediction.template(binning), prediction.responses["more"].change(binning).values

    return run


def check_same(found, expected):
    errors = expected[0].errors(rates=False)
    assert abs((found[0].values - expected[0].values) / errors).max() < 0.2
    assert found[0].errors(rates=False) == pytest.approx(errors, rel=0.1)
    assert np.linalg.norm(found[1] - expected[1]) < 0.1 * np.linalg.norm(expected[1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_gpu_gives_the_cpu_s_prediction(predict):
    check_same(predict("cuda"), predict("cpu"))


def test_all_members_and_cells_as_one_batch_give_the_same_prediction(predict, monkeypatch):
    expected, cpu = predict("cpu"), torch.device("cpu")

    def as_on_a_gpu(data, *_):
        with torch.device("meta"):  # A tensor that is made without naming its device now breaks the training.
            return train(data, range(data.members), cpu, lambda _: None)

    monkeypatch.setattr(fit, "train_members", as_on_a_gpu)
    monkeypatch.setattr(mmd, "tiles", lambda cells, events, _: embedding.tiles(cells, events, torch.device("cuda")))
    check_same(predict("cpu"), expected)
