"""The parts of mixing's correction, against closed forms and other libraries."""

import itertools

import awkward as ak
import numpy as np
import pytest
import vector
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from test_hemispheres import random_jets

from coffea_abcdnn import Binning, Hemispheres, estimate_mixing
from coffea_abcdnn.hemispheres.kinematics import KINEMATICS, kinematics
from coffea_abcdnn.methods.mixing.reweighting import NormalScores, Reweighting, Scored, moments
from coffea_abcdnn.methods.mixing.spurious import fit_replicas
from coffea_abcdnn.methods.mixing.trees import exported

QUADRATIC = np.r_[np.full(5, 1e-3), np.full(8, 1e9)]  # precisions that free the first terms and fix the others


def gaussian(rng, size, mean=(0, 0), covariance=((1, 0), (0, 1))):
    scores = np.vstack([np.ones(size), rng.multivariate_normal(mean, covariance, size).T])
    return Scored(scores.astype(np.float32), np.ones(size))


def test_the_weights_are_the_ratio_of_two_gaussians():
    rng, mean, covariance = np.random.default_rng(0), np.array([0.3, -0.2]), np.array([[0.8, 0.2], [0.2, 0.9]])
    fit = Reweighting.fit(
        NormalScores(), gaussian(rng, 200_000), gaussian(rng, 50_000, mean, covariance), 40_000, QUADRATIC
    )
    inverse = np.linalg.inv(covariance)
    expected = [*(inverse @ mean), (1 - inverse[0, 0]) / 2, -inverse[0, 1], (1 - inverse[1, 1]) / 2]
    assert fit.coefficients[1:6] == pytest.approx(expected, abs=0.02)


def test_the_weights_follow_a_tail_that_no_quadratic_can():
    rng = np.random.default_rng(6)
    mixed, data = gaussian(rng, 100_000), gaussian(rng, 100_000)

    def truth(events):
        return np.exp(0.8 * np.maximum(events.scores[1] - 2.1, 0))

    fit = Reweighting.fit(NormalScores(), mixed, Scored(data.scores, truth(data).astype(float)), 50_000)
    tail = mixed.take(mixed.scores[1] > 2.6)
    assert fit.factors(tail).mean() == pytest.approx(truth(tail).mean(), rel=0.1)
    assert fit.factors(mixed.take(mixed.scores[1] < 2)).std() < 0.03


def test_the_evidence_keeps_the_weights_at_one_where_nothing_differs():
    rng, spreads = np.random.default_rng(1), []
    for precision in (None, QUADRATIC):
        mixed = gaussian(rng, 20_000)
        fits = [Reweighting.fit(NormalScores(), mixed, gaussian(rng, 1000), 950, precision) for _ in range(20)]
        spreads.append(np.mean([fit.factors(mixed).var() for fit in fits]))
    assert spreads[1] == pytest.approx(5 / 950, rel=0.4)
    assert spreads[0] < 0.5 * spreads[1]


def test_the_covariance_is_that_of_repeated_fits_and_the_response_that_of_a_refit():
    rng = np.random.default_rng(2)
    mixed = gaussian(rng, 20_000)
    fits = [Reweighting.fit(NormalScores(), mixed, gaussian(rng, 1000, (0.2, 0)), 1000, QUADRATIC) for _ in range(100)]
    ratios = np.std([fit.coefficients[1:6] for fit in fits], axis=0) / np.sqrt(np.diag(fits[0].covariance)[1:6])
    assert ratios == pytest.approx(1, abs=0.25)
    data, added = gaussian(rng, 10_000), gaussian(rng, 200, (1, 1))
    both = Scored(np.hstack([data.scores, added.scores]), np.ones(10_200))
    before, after = (Reweighting.fit(NormalScores(), mixed, each, 10_000, QUADRATIC) for each in (data, both))
    response = before.response(moments(added.scores, added.weight) / 10_000)
    assert response[1:] == pytest.approx((after.coefficients - before.coefficients)[1:], abs=0.002)
    assert response[0] == pytest.approx(0.02)


def test_a_discriminant_a_copy_and_a_constant_are_no_inputs():
    rng = np.random.default_rng(3)

    def table(shift):
        x, jets = rng.normal(size=5000), np.zeros((5000, len(KINEMATICS)))
        columns = {"x": x, "log": np.exp(x), "other": rng.normal(size=5000), "score": rng.normal(shift, 1, 5000)}
        return columns | {"weight": np.ones(5000), "_jets": jets}

    assert NormalScores.choose(table(3), table(0), ["x"], ["log", "score", "other"]).names == ("x", "other")


def test_the_kinematics_are_those_that_vector_computes():
    jets = random_jets(50, dtype=float)
    jets = jets[ak.argsort(jets.pt, ascending=False)]
    tagged = jets.b & (jets.serial % 5 > 0)
    for event, mask, found in zip(jets, tagged, kinematics(jets, tagged), strict=True):
        every = [vector.obj(pt=jet.pt, eta=jet.eta, phi=jet.phi, mass=jet.mass) for jet in event]
        four = [every[at] for at in sorted(np.argsort(~np.asarray(mask), kind="stable")[:4])]
        total, pairs = sum(four[1:], four[0]), list(itertools.combinations(four, 2))
        closest = int(np.argmin(distances := [a.deltaR(b) for a, b in pairs]))
        expected = [
            len(every),
            sum(each.pt for each in every),
            sum(every[1:], every[0]).pt,
            *(each.pt for each in four),
        ]
        expected += [total.mass, total.pt, abs(total.pz) / total.energy, np.mean([abs(each.eta) for each in four])]
        expected += [max(abs(a.eta - b.eta) for a, b in pairs), distances[closest], distances[5 - closest]]
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-3)


@pytest.mark.parametrize(("slope", "strength"), [(0, 0), (0.05, 0), (0.05, 0.5)])
def test_the_basis_fit_finds_a_planted_slope_and_a_planted_signal(slope, strength):
    rng, background = np.random.default_rng(4), np.full(12, 2000.0)
    signal = 400 * np.exp(-((np.arange(12) - 8) ** 2) / 1.5)
    mean = background * (1 + slope * np.cos(np.pi * (np.arange(12) + 0.5) / 12)) + strength * signal
    drawn, predicted = (rng.poisson(each, (20, 12)).astype(float) for each in (mean, background))
    fit = fit_replicas(drawn, predicted, background, {"s": signal})
    assert fit.coefficients == pytest.approx([0, slope] if slope else [0], abs=0.008)
    assert fit.coefficient_errors[0] == pytest.approx((2 / 20 / 24_000) ** 0.5, rel=0.25)
    assert fit.spurious["s"].mu == pytest.approx(strength, abs=0.1)
    assert fit.spurious["s"].significant == bool(strength)


def test_trees_and_linear_models_are_exported_and_others_are_not():
    rng = np.random.default_rng(5)
    x, fresh = rng.normal(size=(2, 2000, 3))
    y = x[:, 0] * x[:, 1] + x[:, 2] > 0
    for model in (HistGradientBoostingClassifier(max_iter=10), LogisticRegression()):
        scores = exported(model.fit(x, y), ("a", "b", "c"), x).score(dict(zip("abc", fresh.T, strict=True)))
        assert scores == pytest.approx(model.predict_proba(fresh)[:, 1], abs=1e-6)
    assert exported(GaussianNB().fit(x, y), ("a", "b", "c"), x) is None


def test_pseudo_tags_recover_the_chance_of_a_mistag_and_the_four_tag_events():
    def sample(seed, chance):
        """Three true tags, and mistags among the other jets."""
        jets = random_jets(30_000, seed, counts=(3, 4, 4, 5, 6, 8))
        lots = ak.unflatten(np.random.default_rng(seed + 9).random(len(ak.flatten(jets))), ak.num(jets))
        jets = ak.with_field(jets, (ak.local_index(jets) < 3) | (lots < chance), "tagged")
        jets = jets[ak.sum(jets.tagged, axis=1) >= 3 + (chance > 0)]
        return Hemispheres.from_jets(jets, jets.tagged)

    def process(events):
        tagged = events.Jet[events.Jet.tagged]
        return {"ht": ak.sum(tagged.pt, axis=1), "tags": ak.num(tagged), "eta": tagged.eta[:, 0]}

    settings = {"signal_region": {"eta": (0, 1)}, "donors": "none", "reweight": False}
    binnings = {"ht": Binning("ht", [0, 250, 300, 400, 999]), "tags": Binning("tags", [3, 4, 5, 6, 7])}
    outcome = estimate_mixing(sample(0, 0.15), process, binnings, settings, recipients=sample(1, 0), unblind=True)
    assert outcome.estimate.diagnostics.model["pseudo_tag_chance"] == pytest.approx(0.15, rel=0.07)
    for binning in binnings.values():
        predicted, observed = outcome.estimate.predictions["signal"].template(binning), binning.fill(outcome.observed)
        assert (abs(predicted.values - observed.values) <= 3 * np.hypot(observed.errors(), predicted.errors())).all()
