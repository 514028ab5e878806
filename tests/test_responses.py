"""One linear step against a whole new estimate. `benchmarks/responses.py` has the cases."""

from importlib import import_module
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("method", "case"),
    [*((method, case) for method in ("abcd", "abcdnn") for case in ("background", "signal")), ("abcdnn", "shift")],
)
def test_a_response_is_within_a_fifth_of_a_new_estimate(monkeypatch, method, case):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    size, miss = import_module("responses").compare(method, case, members=1)
    assert size > 0.005
    assert miss < 0.2
