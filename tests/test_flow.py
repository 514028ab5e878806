"""The flow's parts, against autograd, closed forms and round trips."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from coffea_abcdnn.flow.constants import ARCHITECTURE
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.network import HiddenLayers, Network
from coffea_abcdnn.flow.preprocessor import Preprocessor
from coffea_abcdnn.flow.prior import parameter_widths


@pytest.fixture(params=[1, 3, 8])
def flow(request):
    generator, features = np.random.default_rng(request.param), request.param
    network = Network(
        ARCHITECTURE, [HiddenLayers.draw(features, generator, moves=True) for _ in range(2)], torch.device("cpu")
    )
    parameters = torch.tensor(generator.normal(size=(2, 3, network.layout.size)) * parameter_widths(network.layout) * 2)
    return network, parameters.float(), torch.tensor(generator.normal(size=(2, 1, features, 200))).float()


def test_zero_parameters_are_the_identity(flow):
    network, parameters, z = flow
    morphed, log_weights = network(0 * parameters, network.inputs(8 * z))
    torch.testing.assert_close(morphed, 8 * z.expand(-1, 3, -1, -1), atol=1e-3, rtol=0)
    assert not log_weights.any()


def test_the_flow_is_autoregressive_and_rising(flow):
    network, parameters, z = flow
    before = network(parameters, network.inputs(z))[0]
    for feature in range(z.shape[2]):
        nudged = z.clone()
        nudged[:, :, feature] += 0.05
        change = network(parameters, network.inputs(nudged))[0] - before
        assert not change[:, :, :feature].any()
        assert (change[:, :, feature] > 0).all()


def test_derivatives_equal_autograd(flow):
    network, parameters, z = flow
    inputs = network.inputs(z[..., :5])
    derivatives = network.with_derivatives(parameters, inputs)[2][0, 1]
    exact = torch.autograd.functional.jacobian(lambda each: network(each, inputs)[0][0, 1], parameters)[:, :, 0, 1]
    torch.testing.assert_close(
        derivatives, exact[network.feature, :, torch.arange(len(derivatives))], atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_preprocessor_returns_its_events_and_keeps_any_point_physical(seed):
    generator, size = np.random.default_rng(seed), 5000
    low, high = np.sort(30 + generator.exponential(20, (2, size)), axis=0)
    spiked = np.where(generator.random(size) < (0.3, 0.002)[seed % 2], -1, generator.gamma(9, 10, size))
    points = np.c_[
        high, low, generator.poisson(3, size), generator.beta(2, 2, size), spiked, generator.normal(size=size)
    ]
    events = Events(points.astype(np.float32), np.ones(size), generator.integers(0, 3, size))
    preprocessor = Preprocessor.fit(events, [(None, None)] * 5 + [(-6, 6)], lambda statistics: statistics + 1)
    images = preprocessor.forward(events.points, generator.random(size))
    np.testing.assert_allclose(preprocessor.inverse(images), events.points.T, rtol=1e-3, atol=1e-4)

    high, low, count, fraction, spiked, bounded = preprocessor.inverse(images * 3 + generator.normal(size=images.shape))
    assert (high >= low).all()
    assert low.min() >= 30
    assert ((count == np.rint(count)) & (count >= 0)).all()
    assert ((fraction >= 0) & (fraction <= 1) & (abs(bounded) <= 6)).all()
    assert ((spiked == -1) | (spiked >= points[points[:, 4] > 0, 4].min() - 1e-3)).all()


def test_the_design_completes_an_additive_table_and_interpolates_a_curve():
    first, second = np.array([0, 1, 2.4]), np.array([0, 1.0])
    table, counts = (first[:, None] ** 2 + 3 * second).reshape(-1, 1), np.full(6, 1e9)
    design = Design.build([first, second], counts)
    assert design.matrix[5] @ design.regress(np.arange(5), counts[:5], table[:5]) == pytest.approx(table[5], abs=0.01)

    line, known = np.arange(5.0), np.array([0, 1, 3, 4])
    design = Design.build([line], np.array([1, 1, 0, 1, 1]) * 1e9)
    assert design.matrix[2] @ design.regress(known, counts[:4], line[known, None] ** 2) == pytest.approx(4, abs=0.2)


def test_the_trainer_needs_only_numpy_and_torch():
    code = "import sys, coffea_abcdnn.flow.fit; print(*{'awkward', 'coffea', 'scipy', 'hist'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
