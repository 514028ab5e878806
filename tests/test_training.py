"""The loss, the prior and the Gauss-Newton step, against closed forms and autograd."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar

from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.embedding import draw_frequencies
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.gauss_newton import GaussNewton
from coffea_abcdnn.flow.mmd import MMD, Target
from coffea_abcdnn.flow.network import HiddenLayers, Network
from coffea_abcdnn.flow.prior import Prior, parameter_widths
from coffea_abcdnn.flow.standardisation import Standardisation
from coffea_abcdnn.flow.subsample import Source

CPU = torch.device("cpu")
RNG = np.random.default_rng(0)
NETWORK = Network(constants.ARCHITECTURE, [HiddenLayers.draw(2, RNG, moves=True)], CPU)
FREQUENCIES = torch.tensor(draw_frequencies(2, 1e4, RNG)[None, None]).float()
OMEGA, PHASE = FREQUENCIES[0, 0, :2].T, FREQUENCIES[0, 0, 2]
WIDTHS = parameter_widths(NETWORK.layout)
IDENTITY = torch.zeros(1, 1, NETWORK.layout.size)
UNCHANGED = Standardisation(np.zeros(2), np.eye(2), np.zeros((1, 2)), np.eye(2)[None])


def events(points, weights=None):
    return Events(points, np.ones(len(points)) if weights is None else weights, np.zeros(len(points), int))


def loss(source, target, weights=None, parameters=IDENTITY, *, drawn=None, source_weights=None):
    mmd = MMD(NETWORK, FREQUENCIES, Target.of([events(target, weights)], FREQUENCIES))
    whole = Source(NETWORK, [UNCHANGED], [events(source, source_weights)], FREQUENCIES)
    mmd.use(whole.subsample(drawn or 10 * len(source), [0]))
    mmd.linearise(parameters)
    return mmd


def gaussian_embedding(mean):
    """⟨cos(ω·y + b)⟩ for y ~ N(mean, 1)."""
    return torch.exp(-OMEGA.square().sum(1) / 2) * torch.cos(OMEGA @ torch.tensor(mean).float() + PHASE)


def test_the_residual_is_the_difference_of_two_gaussian_embeddings():
    source, target = np.random.default_rng(1).normal(size=(2, 60_000, 2))
    mmd = loss(source, target + np.array([0.5, -0.3]))
    assert mmd.flow_embedding(IDENTITY).mean.flatten() == pytest.approx(gaussian_embedding([0, 0]), abs=0.012)
    exact = mmd.whitened((gaussian_embedding([0.5, -0.3]) - gaussian_embedding([0, 0]))[None, None, None])
    assert exact.square().sum() > 100 * mmd.freedom
    assert (mmd.residuals(IDENTITY) - exact).square().sum() < 2 * mmd.freedom


@pytest.mark.parametrize("subtracted", [0, 600])
def test_the_loss_of_equal_distributions_is_a_chi_square(subtracted):
    generator, ratios = np.random.default_rng(2), []
    for _ in range(25):
        source, target = generator.normal(size=(20_000, 2)), generator.normal(size=(3000 + 2 * subtracted, 2))
        target[3000:] += 0.7
        mmd = loss(source, target, np.r_[np.ones(3000 + subtracted), -np.ones(subtracted)], drawn=4096)
        ratios.append(float(mmd.residuals(IDENTITY).square().sum() / mmd.freedom))
    assert np.mean(ratios) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("negative", [0, 0.1])
def test_a_calibrated_subsample_has_a_small_part_of_a_plain_one_s_noise(negative):
    generator = np.random.default_rng(7)
    source, weights = generator.normal(size=(60_000, 2)), np.where(generator.random(60_000) < negative, -1.0, 1.0)
    theta = torch.tensor(generator.normal(size=IDENTITY.shape) * WIDTHS).float()
    whole, few, plain = (
        loss(source[:size], source, parameters=theta, drawn=drawn, source_weights=weights[:size])
        for size, drawn in ((None, None), (None, 2000), (round(2000 / (1 - 2 * negative) ** 2), None))
    )
    exact = whole.flow_embedding(theta).mean
    left, noise = (whole.whitened(each.flow_embedding(theta).mean - exact).square().sum() for each in (few, plain))
    assert float(left / noise) == pytest.approx(constants.UNEXPLAINED_VARIANCE, rel=0.5)


def test_a_subsample_of_very_uneven_weights_is_spent_on_the_events_that_matter():
    generator = np.random.default_rng(8)
    source = events(generator.normal(size=(200_000, 2)), np.where(generator.random(200_000) < 0.02, 1, 1e-4))
    few = Source(NETWORK, [UNCHANGED], [source], FREQUENCIES).subsample(2000, [0])
    assert float(few.drawn) == pytest.approx(2000, rel=0.01)
    assert few.weights.shape[-1] < 2100


def test_the_jacobian_equals_autograd():
    source, target = np.random.default_rng(3).normal(size=(2, 500, 2))
    parameters = torch.tensor(np.random.default_rng(4).normal(size=IDENTITY.shape) * WIDTHS).float()
    mmd = loss(source, target, parameters=parameters)
    inputs = NETWORK.inputs(torch.tensor(source.T[None, None]).float())

    def embedding(theta):
        images, log_weights = NETWORK(theta, inputs)
        return torch.cos(OMEGA @ images[0, 0] + PHASE[:, None]) @ log_weights.flatten().softmax(0)

    exact = torch.autograd.functional.jacobian(embedding, parameters)[:, 0, 0]
    torch.testing.assert_close(mmd.jacobian, mmd.whitened(exact.T[None, None]), atol=2e-3, rtol=1e-3)


class LinearLoss:
    """r = y − J θ in five cells, whose minimum under a Gaussian prior is a ridge regression."""

    def __init__(self, generator):
        self.jacobian, self.wanted = (torch.tensor(generator.normal(size=(1, 5, 40, n))) for n in (len(WIDTHS), 1))
        self.jacobian *= 20

    def linearise(self, parameters):
        return self.wanted - self.jacobian @ parameters[..., None]


def test_one_step_solves_a_ridge_regression_and_gives_its_responses():
    generator, design = np.random.default_rng(5), Design.build([np.arange(3.0), np.arange(2.0)], np.ones(6))
    linear, prior = LinearLoss(generator), Prior(design, NETWORK.layout, WIDTHS, 150, 1, CPU)
    start, every_direction = torch.tensor(generator.normal(size=(1, 150))) * prior.widths(), torch.eye(150).double()
    minimiser = GaussNewton(linear, torch.tensor(design.matrix[:5]), prior, start, 150**0.5 * every_direction[None])
    minimiser.linearise()

    columns, widths = (prior.term * len(WIDTHS) + prior.parameter).numpy(), prior.widths()[0].numpy()
    matrix = np.vstack(list(map(np.kron, design.matrix, linear.jacobian[0].numpy())))[:, columns]
    covariance = np.linalg.inv(matrix.T @ matrix + np.diag(widths**-2))
    solution = covariance @ matrix.T @ linear.wanted.flatten().numpy()
    np.testing.assert_allclose((start + minimiser.step())[0], solution, atol=1e-6)
    np.testing.assert_allclose(minimiser.refit(linear.wanted)[0, 0], solution, atol=1e-10)
    np.testing.assert_allclose(minimiser.measured()[0], 1 - np.diag(covariance) / widths**2, atol=1e-9)
    np.testing.assert_allclose(minimiser.refit_prior(every_direction[None])[0].T, covariance / widths, atol=1e-10)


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
