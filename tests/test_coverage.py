"""Small seeded versions of benchmarks/toy_coverage.py. Bounds allow for the few toys."""

from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture
def toys(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return import_module("toy_coverage")


def test_extended_abcd_covers_and_measures_a_signal(toys):
    outcome = toys.study(toys.GridToy("abcd"), 80)
    assert 0.6 < outcome.covered() < 0.76
    assert 0.6 < outcome.shape_covered() < 0.76
    assert abs(outcome.fit_pulls.mean()) < 0.35
    assert 0.8 < outcome.fit_pulls.std() < 1.2
    assert outcome.failed.mean() < 0.12
