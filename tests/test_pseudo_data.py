"""Pseudo-data as a stand-in for the signal region, for every method, with a planted non-closure."""

import json

import awkward as ak
import numpy as np
import pytest
from flat_files import config_for, rows, write
from scipy.stats import norm
from test_mixing_blinding import written
from test_mixing_estimate import jets, toy

from coffea_abcdnn import Hemispheres, InputError, Result, run
from coffea_abcdnn.hemispheres import write_events

SIZE, EDGES = 8000, np.linspace(0, 1, 9)
GRID = {"nj": [8, 9], "nb": [2, 3]}
COSINE = np.cos(np.pi * (EDGES[1:] + EDGES[:-1]) / 2)


def events(size, seed):
    """x is uniform and the controls are independent, so ABCD is exact. A quarter of the events are in each cell."""
    rng = np.random.default_rng(seed)
    table = {"x": rng.random(size), "y": rng.normal(size=size), "nj": rng.integers(8, 10, size)}
    table |= {"nb": rng.integers(2, 4, size), "run": np.full(size, seed, "u4"), "event": np.arange(size, dtype="u8")}
    return table | {"luminosityBlock": np.ones(size, "u4"), "weight": np.ones(size)}


def planted(table, factor):
    inside = (table["nj"] == 9) & (table["nb"] == 3)
    return table | {"weight": np.where(inside, factor(table["x"]), 1.0)}


def sloped(x):
    return 1.1 + 0.2 * np.cos(np.pi * x)


@pytest.fixture
def run_with(tmp_path, no_figures):
    """Runs with these pseudo-data, and a signal of 200 events in a peak at x = 0.7."""
    signal = events(2000, 2) | {"nj": np.full(2000, 9), "nb": np.full(2000, 3)}
    signal["x"] = np.random.default_rng(3).normal(0.7, 0.04, 2000)
    samples = {"peak": {"files": write(tmp_path / "peak.root", signal), "role": "signal", "scale": 0.1}}
    data = write(tmp_path / "data.root", events(SIZE, 1))

    def run_(table, more=None, **changes):
        own = {"stand_in": {"files": write(tmp_path / "pseudo.root", table), "role": "pseudo_data"}} if table else {}
        settings = {"features": {"x": {"bins": list(EDGES)}, "y": {"bins": 4}}, "regions": GRID, **changes}
        return run(config_for(data, samples=samples | own | (more or {}), **settings), tmp_path / "out")

    return run_


def test_a_planted_non_closure_becomes_the_nuisance_parameters(tmp_path, run_with, monkeypatch):
    plain = run_with(None)
    monkeypatch.undo()
    run_with(planted(events(8 * SIZE, 4), sloped))
    result = Result.load(tmp_path / "out")
    fit = result.pseudo_data["signal"]
    assert fit.sets == 8
    assert fit.coefficients == pytest.approx([0.1, 0.2], abs=0.04)
    assert not fit.spurious["peak"].significant
    assert result.total.value == plain.total.value
    assert result.total.relative_errors["pseudo_data"] == pytest.approx(0.1, abs=0.04)
    varied = result.hist("x")
    assert varied["pseudo_data_1Up", :].values() / varied["nominal", :].values() == pytest.approx(
        1 + 0.2 * COSINE, abs=0.04
    )
    varied = result.hist("y")  # which does not depend on x
    assert varied["pseudo_data_1Up", :].values() == pytest.approx(varied["nominal", :].values(), rel=0.02)
    assert "abcd_x_pseudo_data_1" in (tmp_path / "out/fit/datacard.txt").read_text()
    assert (tmp_path / "out/figures/pseudo_data_sets.pdf").exists()
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["signal_regions"]["signal"]["pseudo_data"]["coefficients"] == fit.coefficients.tolist()


def test_a_planted_peak_is_a_spurious_signal_and_widens_nothing(run_with):
    result = run_with(planted(events(8 * SIZE, 5), lambda x: 1 + 1.5 * 200 / 2000 * norm.pdf(x, 0.7, 0.04)))
    fit = result.pseudo_data["signal"]
    assert fit.spurious["peak"].mu == pytest.approx(1.5, abs=3 * fit.spurious["peak"].error)
    assert fit.spurious["peak"].error < 0.15
    assert fit.coefficients == pytest.approx([0], abs=0.04)
    assert any("fake the signal peak" in remark for remark in result.fit_inputs().remarks)


def test_regions_that_they_do_not_fill_keep_the_data_less_the_backgrounds(tmp_path, run_with):
    """Half of the data at nj = 8 are a known background, which the pseudo-data do not hold."""
    table, known = planted(events(4 * SIZE, 6), sloped), events(SIZE, 7) | {"nj": np.full(SIZE, 8)}
    table["weight"] *= np.where(table["nj"] == 8, 0.5, 1)
    spill = (table["nb"] == 3) | (table["event"] % 50 == 0)
    more = {"known": {"files": write(tmp_path / "known.root", known), "role": "background", "scale": 0.25}}
    result = run_with(
        rows(table, spill),
        more,
        observables={"flipped": {"expression": "1 - x", "bins": list(EDGES)}},
        fit={"observable": "flipped"},
    )
    fit = result.pseudo_data["signal"]
    assert (fit.sets, fit.tests_yield) == (4, True)
    assert (abs(fit.coefficients - [0.1, -0.2]) < 3 * fit.coefficient_errors).all()
    assert fit.coefficient_errors.max() < 0.1


def test_a_selection_cuts_them_too(run_with):
    table = events(8 * SIZE, 8)
    table = planted(table, lambda x: np.where(table["y"] > 0, 1.3, 0.7))
    fit = run_with(table, fit={"selection": "y > 0"}, validation={"pseudo_data_sets": 2}).pseudo_data["signal"]
    assert fit.sets == 2
    assert fit.coefficients == pytest.approx([0.3], abs=0.06)


def test_a_recipients_mixes_count_as_one_event(run_with):
    table = events(2 * SIZE, 9)
    copies = {name: np.tile(each, 4) for name, each in table.items()}
    copies |= {"weight": copies["weight"] / 4, "mixedSets": np.full(8 * SIZE, 4)}
    once, often = (
        run_with(each).pseudo_data["signal"] for each in (table, copies | {"mixedSet": np.arange(4).repeat(2 * SIZE)})
    )
    assert once.sets == often.sets == 2
    assert often.errors == pytest.approx(once.errors, rel=0.05)
    with pytest.raises(InputError, match="not marked as mixes of one recipient"):
        run_with(copies)


def test_mixes_of_the_data_do_not_show_the_blind_yield(tmp_path, run_with):
    """Mixing keeps nj and nb, so a mix of the data has as many events in the signal region as they have."""
    data = events(SIZE, 1)
    mixed = {name: np.tile(each, 2) for name, each in data.items()} | {"mixedSet": np.arange(2).repeat(SIZE)}
    mixed |= {"x": np.random.default_rng(10).random(2 * SIZE), "mixedSets": np.full(2 * SIZE, 2)}
    result = run_with(mixed)
    fit = result.pseudo_data["signal"]
    assert not fit.tests_yield
    more_blind = run_with(mixed | {"weight": planted(mixed, lambda x: 1.5)["weight"]}).pseudo_data["signal"]
    assert more_blind.residual == pytest.approx(fit.residual)
    assert "pseudo_data" not in result.total.relative_errors
    assert result.record["cutflow"]["samples"]["stand_in"]["kept"] is None
    for copy in (data, mixed | {"x": np.tile(data["x"], 2) + 0.01 * mixed["x"]}):
        with pytest.raises(InputError, match="would unblind"):
            run_with(copy | {"spare": copy["y"]})


def test_what_cannot_be_tested_is_refused(run_with):
    table = events(SIZE, 11)
    with pytest.raises(InputError, match="no events in the signal region"):
        run_with(rows(table, table["nb"] == 2))
    with pytest.raises(InputError, match="needs a sample with `role: pseudo_data`"):
        run_with(None, validation={"pseudo_data_sets": 3})


class Toy:
    def jets(self, events, role):
        return {"Jet": events.Jet, "tagged": events.Jet.pt > 0}

    def process(self, events):
        return toy.process(events)


class Planting(Toy):
    def process(self, events):
        table = toy.process(events)
        return table | {"weight": events.weight * (1 + 0.2 * (events.run == 2) * (table["planes"] < 0.5))}


@pytest.mark.parametrize("method", ["mixing", "abcd"])
def test_our_own_mixed_files_stand_in(tmp_path, no_figures, method):
    """For mixing, the processor plants a non-closure. For ABCD, the toy's two controls are correlated."""
    source = jets(1, 9000)
    ids = {"run": np.full(9000, 2), "luminosityBlock": np.ones(9000, int), "event": np.arange(9000)}
    mixed = Hemispheres.from_jets(source, source.pt > 0, ids=ids).mix()
    write_events(tmp_path / "mixed.root", mixed)
    samples = {
        "data": {"files": written(tmp_path / "data.root", jets(2, 3000), np.arange(3000))},
        "mixed": {"files": str(tmp_path / "mixed.root"), "role": "pseudo_data"},
    }
    config = {"samples": samples, "processor": Toy(), "features": {"balance": {"bins": [0, 0.1, 0.2, 0.3, 1]}}}
    if method == "mixing":
        samples["other"] = {"files": written(tmp_path / "other.root", jets(3, 9000), run=3), "role": "recipients"}
        config["method"] = {"name": "mixing", "signal_region": toy.WINDOW, "donors": "none", "reweight": False}
        config["processor"], expected = Planting(), 0.2
    else:
        config |= {"method": "abcd", "regions": {"planes": [0, 0.5], "mass": [0, 150]}}
        config["signal_regions"] = {"signal": {"planes": 0, "mass": 150}}
        table = toy.features(ak.to_packed(mixed.Jet))
        (a, b), (c, d) = np.histogram2d(table["planes"], table["mass"], [[0, 0.5, 9], [0, 150, 1e9]])[0]
        expected = b * c / (a * d) - 1
    fit = run(config, tmp_path / "out").pseudo_data["signal"]
    assert (fit.sets, fit.tests_yield) == (3, True)
    assert fit.coefficients[0] == pytest.approx(expected, abs=2.5 * fit.coefficient_errors[0])
    assert fit.coefficient_errors[0] < 0.06
