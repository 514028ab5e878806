"""The loss, the prior and the Gauss-Newton step, against closed forms and autograd."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar

from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.gauss_newton import GaussNewton
from coffea_abcdnn.flow.mmd import MMD, SourceSample, TargetSample, draw_frequencies
from coffea_abcdnn.flow.network import HiddenLayers, Network
from coffea_abcdnn.flow.prior import Prior, parameter_widths

CPU = torch.device("cpu")
RNG = np.random.default_rng(0)
NETWORK = Network(constants.ARCHITECTURE, [HiddenLayers.draw(2, RNG, moves=True)], CPU)
FREQUENCIES = torch.tensor(draw_frequencies(2, 1e4, RNG).T[None]).float()
WIDTHS = parameter_widths(NETWORK.layout)
IDENTITY = torch.zeros(1, NETWORK.layout.size)


def loss(source, target, weights=None, parameters=IDENTITY):
    sample = SourceSample(NETWORK.inputs(torch.tensor(source.T[None]).float()), torch.ones(len(source)), 1.0)
    mmd = MMD(
        NETWORK,
        FREQUENCIES,
        sample,
        TargetSample(target, np.ones(len(target)) if weights is None else weights, FREQUENCIES),
    )
    mmd.linearise(parameters, len(source), len(source))
    return mmd


def gaussian_embedding(mean):
    """⟨cos(ω·y + b)⟩ for y ~ N(mean, 1)."""
    omega, phase = FREQUENCIES[0, :, :2].double(), FREQUENCIES[0, :, 2].double()
    return torch.exp(-omega.square().sum(1) / 2) * torch.cos(omega @ torch.tensor(mean).double() + phase)


def test_the_residual_is_the_difference_of_two_gaussian_embeddings():
    source, target = np.random.default_rng(1).normal(size=(2, 60_000, 2))
    mmd = loss(source, target + np.array([0.5, -0.3]))
    assert mmd.flow_embedding(IDENTITY).mean.flatten() == pytest.approx(gaussian_embedding([0, 0]), abs=0.012)
    exact = mmd.whitened((gaussian_embedding([0.5, -0.3]) - gaussian_embedding([0, 0]))[None, :, None])
    assert exact.square().sum() > 100 * mmd.freedom
    assert (mmd.residuals(IDENTITY) - exact).square().sum() < 2 * mmd.freedom


@pytest.mark.parametrize("subtracted", [0, 600])
def test_the_loss_of_equal_distributions_is_a_chi_square(subtracted):
    generator, ratios = np.random.default_rng(2), []
    for _ in range(25):
        source, target = generator.normal(size=(20_000, 2)), generator.normal(size=(3000 + 2 * subtracted, 2))
        target[3000:] += 0.7
        mmd = loss(source, target, np.r_[np.ones(3000 + subtracted), -np.ones(subtracted)])
        ratios.append(float(mmd.residuals(IDENTITY).square().sum() / mmd.freedom))
    assert np.mean(ratios) == pytest.approx(1, abs=0.2)


def test_the_jacobian_equals_autograd():
    source, target = np.random.default_rng(3).normal(size=(2, 500, 2))
    parameters = torch.tensor(np.random.default_rng(4).normal(size=(1, len(WIDTHS))) * WIDTHS).float()
    mmd, inputs = loss(source, target, parameters=parameters), NETWORK.inputs(torch.tensor(source.T[None]).float())

    def embedding(theta):
        images, log_weights = NETWORK(theta, inputs)
        return torch.cos(FREQUENCIES[0, :, :2] @ images[0] + FREQUENCIES[0, :, 2:]) @ log_weights[0].softmax(0)

    exact = torch.autograd.functional.jacobian(embedding, parameters)[:, 0].double()
    torch.testing.assert_close(mmd.jacobian, mmd.whitened(exact[None]), atol=2e-3, rtol=1e-3)


class LinearLoss:
    """r = y − J θ, whose minimum under a Gaussian prior is a ridge regression."""

    events, freedom = 1000, torch.tensor([40.0])

    def __init__(self, generator):
        self.jacobian, self.wanted = (torch.tensor(generator.normal(size=(1, 40, n))) for n in (len(WIDTHS), 1))
        self.jacobian *= 20

    def linearise(self, *_):
        pass

    def residuals(self, parameters):
        return self.wanted - self.jacobian @ parameters.double()[..., None]


def test_one_step_solves_a_ridge_regression_and_gives_its_responses():
    generator, design = np.random.default_rng(5), Design.build([np.arange(3.0), np.arange(2.0)], np.ones(6))
    losses, prior = [LinearLoss(generator) for _ in range(5)], Prior(design, NETWORK.layout, WIDTHS, 150, 1, CPU)
    start = torch.tensor(generator.normal(size=(1, 150))) * prior.widths()
    minimiser = GaussNewton(losses, torch.tensor(design.matrix[:5]), prior, start)
    minimiser.linearise(constants.PHASES[0])

    columns, widths = (prior.term * len(WIDTHS) + prior.parameter).numpy(), prior.widths()[0].numpy()
    matrix = np.vstack(
        [np.kron(row, each.jacobian[0].numpy()) for row, each in zip(design.matrix, losses, strict=False)]
    )[:, columns]
    covariance = np.linalg.inv(matrix.T @ matrix + np.diag(widths**-2))
    solution = covariance @ matrix.T @ np.concatenate([each.wanted.flatten() for each in losses])
    np.testing.assert_allclose((start + minimiser.step())[0], solution, atol=1e-6)
    np.testing.assert_allclose(minimiser.refit([each.wanted for each in losses])[0, 0], solution, atol=1e-10)
    np.testing.assert_allclose(minimiser.measured()[0], 1 - np.diag(covariance) / widths**2, atol=1e-9)
    np.testing.assert_allclose(
        minimiser.refit_prior(torch.eye(150).double()[None])[0].T, covariance / widths, atol=1e-10
    )


@pytest.mark.parametrize("scale", [0.3, 5.0])
def test_the_prior_s_width_maximises_the_evidence(scale):
    """Each coefficient of one group is measured directly, as y ± noise, so y ~ N(0, λσ₀² + noise²)."""
    design, slow = (
        Design.build([np.zeros(1)], np.ones(1)),
        np.r_[np.zeros(len(NETWORK.layout.feature)), NETWORK.layout.band == 1],
    )
    prior, noise = Prior(design, NETWORK.layout, 1.0 * slow, 1000, 1, CPU), 0.2
    measured = torch.tensor(np.random.default_rng(6).normal(0, np.hypot(scale, noise), (1, int(slow.sum()))))
    for _ in range(200):
        widths = prior.widths()
        fixed = widths**2 / (widths**2 + noise**2)
        prior.update(fixed * measured / widths, fixed, torch.tensor([True]))

    def cost(log_width):
        """−2 ln(evidence × hyperprior), for the hyperprior exp(−σ − 1/σ) in ln σ."""
        variance = np.exp(2 * log_width) + noise**2
        return float((measured**2 / variance + np.log(variance)).sum()) + 4 * np.cosh(log_width)

    assert prior.widths().numpy() == pytest.approx(np.exp(minimize_scalar(cost, bounds=(-5, 5)).x), rel=1e-3)


def test_a_width_that_nothing_measures_stays_at_its_first_guess():
    prior = Prior(Design.build([np.arange(3.0), np.arange(2.0)], np.ones(6)), NETWORK.layout, WIDTHS, 300, 1, CPU)
    first = prior.widths()
    prior.update(0 * first, 0 * first, torch.tensor([True]))
    torch.testing.assert_close(prior.widths(), first)
