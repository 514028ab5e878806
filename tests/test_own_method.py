"""A method from outside the package reaches a fit and a report."""

import json
from typing import Literal

import numpy as np
import pytest
from flat_files import config_for, rows, toy_table, write
from shapes import EventShape, counted_yield

from coffea_abcdnn import Config, GridMethod, InputError, Prediction, Search, limits, register_method, run
from coffea_abcdnn.core.prediction import Estimate


@register_method
class Neighbour(GridMethod):
    """The cell before each signal region, times a transfer factor."""

    name: Literal["neighbour"] = "neighbour"
    factor: float

    def predict(self, job, samples, regions):
        cells, predictions = regions.cells(samples.data), {}
        for name, [cell] in regions.signal.items():
            events = rows(samples.data, cells == cell - 1)
            count = events["weight"].sum()
            predictions[name] = Prediction(counted_yield(self.factor * count, count**-0.5), EventShape(events))
        return Estimate(predictions)


def test_it_runs_with_categories_and_a_validation_region(tmp_path):
    table, signal = toy_table(20_000), toy_table(seed=1) | {"x": np.linspace(100, 120, 3000)}
    files = [
        write(tmp_path / f"{i}.root", t | {"up": t["y"] > 0, "down": t["y"] <= 0})
        for i, t in enumerate([table, signal])
    ]
    config = config_for(
        files[0],
        samples={"bump": {"files": files[1], "role": "signal", "scale": 0.1}},
        features=["x"],
        method={"name": "neighbour", "factor": 2 / 3},
        categories=["up", "down"],
        validation={"regions": {"eight jets": {"nj": 8, "nb": 3}}},
    )
    search = run(config, output := tmp_path / "out")
    source = (table["nj"] >= 9) & (table["nb"] == 2) & (table["y"] > 0)
    assert Search.load(output)["up"].total.value == pytest.approx(source.sum() * 2 / 3)
    # The share of events with y > 0 grows with nb, and a constant factor misses that.
    assert search.passed is False
    assert "eight jets" in (output / "categories/up/report.html").read_text()
    assert json.loads((output / "summary.json").read_text())["config"]["method"] == config["method"]
    assert (output / "fit/datacard.txt").read_text().startswith("# Validation FAILED in channel_")
    assert 0 < limits(output)["bump"].limit < 10


def test_its_settings_are_checked():
    with pytest.raises(InputError, match="Did you mean 'factor'"):
        Config.load(config_for("a.root", method={"name": "neighbour", "facter": 1}))
