"""Small seeded versions of benchmarks/toy_coverage.py. Bounds allow for the few toys."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def toys(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return import_module("toy_coverage")


def test_extended_abcd_covers_and_measures_a_signal(toys):
    outcome = toys.study(toys.GridToy("abcd"), 50)
    assert 0.6 < outcome.covered() < 0.76
    assert 0.6 < outcome.shape_covered() < 0.76
    assert abs(outcome.fit_pulls.mean()) < 0.35
    assert 0.8 < outcome.fit_pulls.std() < 1.2
    assert outcome.failed.mean() < 0.12


@pytest.mark.parametrize("family", ["long tail", "few events"])
def test_sparse_bins_of_extended_abcd_do_not_fake_an_excess(toys, family):
    pulls = import_module("toy_families").pulls("abcd", family, 60)
    assert np.mean(pulls < -3) < 0.004
    assert 0.6 < np.mean(abs(pulls) < 1) < 0.88


def test_abcdnn_covers_with_a_single_member(toys):
    outcome = toys.study(toys.GridToy("abcdnn", members=1), 6)
    assert 0.55 < outcome.covered() < 0.85
    assert outcome.covered(2) > 0.9
    assert abs(outcome.fit_pulls.mean()) < 0.7
    assert 0.55 < outcome.fit_pulls.std() < 1.5
    assert outcome.failed.sum() <= 1


def test_mixing_covers(toys):
    outcome = toys.study(toys.MixingToy(size=1500, signal=30, replicas=5, same_data=True), 14)
    assert 0.55 < outcome.covered() < 0.85
    assert abs(outcome.fit_pulls.mean()) < 0.7
    assert 0.55 < outcome.fit_pulls.std() < 1.5


@pytest.mark.parametrize(("method", "count"), [("abcd", 10), ("abcdnn", 1)])
@pytest.mark.parametrize("violation", ["step", "linear"])
def test_a_planted_violation_fails_and_the_widened_band_covers(toys, method, count, violation):
    outcome = toys.study(toys.GridToy(method, violation, members=1), count, fit=False)
    assert outcome.failed.all()
    assert outcome.covered() > 0.6
    assert outcome.covered(2) > 0.9
