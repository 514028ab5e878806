"""The density ratio, its weights, and the share that the held-out regions give them."""

import numpy as np
import pytest
from scipy import stats

from coffea_abcdnn.core.columns import concatenate
from coffea_abcdnn.core.scores import NormalScores
from coffea_abcdnn.flow import constants
from coffea_abcdnn.flow.density_ratio import RatioFit
from coffea_abcdnn.flow.design import Design
from coffea_abcdnn.flow.events import Events
from coffea_abcdnn.flow.reweighter import Reweighter, overlap
from coffea_abcdnn.methods.abcdnn.stacking import Contest, stacked_share

DESIGN = Design.build([np.arange(2.0), np.arange(2.0)], np.array([1, 1, 1, 0.0]))
MEANS = np.array([0, 0.3, 0.5])


def gaussians(seed, size=30_000):
    """Unit Gaussians with these means have ratios that put the fourth cell's mean at their sum."""
    generator = np.random.default_rng(seed)
    cells = generator.choice(3, size, p=[0.6, 0.25, 0.15])
    return Events(generator.normal(MEANS[cells])[:, None], np.ones(size), cells)


def corner(fit, mismodelling=0.1):
    reweighter = Reweighter.of(fit, np.array([3]), mismodelling)
    return reweighter.weights(fit.functions, fit.events.cells)[0] * fit.events.weights


def fitted(events):
    return RatioFit(events, DESIGN, np.random.default_rng(0))


def test_normal_scores_invert_any_rising_map_and_centre_a_tie():
    z = np.random.default_rng(0).normal(size=50_000)
    assert NormalScores.of(np.exp(z), np.ones(len(z)))(np.exp([-2, 0, 1])) == pytest.approx([-2, 0, 1], abs=0.03)
    assert NormalScores.of(z.clip(min=0), np.ones(len(z)))(np.zeros(1)) == pytest.approx(stats.norm.ppf(0.25), abs=0.02)


@pytest.mark.parametrize("mismodelling", [0, 0.1, 1])
def test_any_choice_of_sources_gives_the_product_of_the_ratios(mismodelling):
    fit = fitted(gaussians(1))
    edges = np.r_[-np.inf, stats.norm(0.8).ppf([0.1, 0.3, 0.5, 0.7, 0.9]), np.inf]
    found = np.histogram(fit.events.points[:, 0], edges, weights=corner(fit, mismodelling))[0]
    assert found == pytest.approx([0.1, 0.2, 0.2, 0.2, 0.2, 0.1], rel=0.08)


def test_thinning_the_largest_cell_changes_nothing(monkeypatch):
    monkeypatch.setattr(constants, "FITTED_NUMBERS", 20_000 * (30 + 4))  # functions and cells
    fit = fitted(gaussians(1))
    assert len(fit.rows) == pytest.approx(20_000, abs=3)
    assert fit.ratio.kept[:3] == pytest.approx([8000 / 18_000, 1, 1], abs=0.02)
    assert corner(fit) @ fit.events.points[:, 0] == pytest.approx(0.8, abs=0.04)


def test_the_bootstrap_gives_the_error_of_a_difference_of_means():
    """ln(n₂/n₀) has the slope m₂ − m₀, whose error is √(1/N₂ + 1/N₀)."""
    fit, x = fitted(gaussians(2)), stats.norm(0.3).ppf(np.linspace(0.01, 0.99, 99))
    replicas = fit.bootstrap(200, np.random.default_rng(3))
    slopes = [np.polyfit(x, (each[2] - each[0]) @ fit.ratio.basis(x[:, None]), 1)[0] for each in replicas]
    assert np.std(slopes) == pytest.approx(np.sqrt(1 / 4500 + 1 / 18_000), rel=0.2)


def test_overlap_is_one_for_even_weights_and_vanishes_for_a_few_large_ones():
    assert overlap(np.ones(1000)) > 0.99
    assert overlap(np.r_[np.ones(5), np.zeros(995)]) < 0.01


def sample(generator, mean, size, width=1.0):
    return {"x": generator.normal(mean, width, size), "y": generator.normal(size=size)}


@pytest.mark.parametrize("share", [0, 0.3, 0.7])
def test_the_held_out_data_give_the_share_of_their_own_mixture(share):
    generator = np.random.default_rng(4)
    observed = concatenate(
        [sample(generator, 0, int(20_000 * (1 - share))), sample(generator, 0.5, int(20_000 * share))]
    )
    contest = Contest(sample(generator, 0, 100_000), sample(generator, 0.5, 100_000), observed)
    assert stacked_share([contest], ["x", "y"]) == pytest.approx(share, abs=0.04)


def test_a_region_that_neither_model_describes_hardly_chooses_between_them():
    generator = np.random.default_rng(5)
    contest = Contest(
        sample(generator, 0, 100_000), sample(generator, 0.1, 100_000), sample(generator, -0.05, 20_000, 1.4)
    )
    assert stacked_share([contest], ["x", "y"]) == pytest.approx(stacked_share([], ["x", "y"]), abs=0.1)
