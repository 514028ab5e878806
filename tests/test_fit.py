import json
import re
from dataclasses import replace

import numpy as np
import pyhf
import pytest
import uproot
from hypothesis import given, settings
from hypothesis import strategies as st

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import NONCLOSURE, STATISTICS, Nuisance, Rate, Shift, yield_statistics
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.fit import Channel, write_fit
from coffea_abcdnn.fit.model import identifier

EDGES = np.array([0.0, 1, 2, 4])


OWN = {each.name: each for each in (STATISTICS.component(0), NONCLOSURE, yield_statistics())}


def template(values, variances=(0, 0, 0), shapes=None, **rates):
    def typed(name):
        return OWN.get(name) or Nuisance.systematic(name)

    shapes = {typed(name): Shift.symmetric(np.array(shift, float)) for name, shift in (shapes or {}).items()}
    rates = {typed(name): Rate.symmetric(rate) for name, rate in rates.items()}
    return Template(EDGES, np.array(values, float), np.array(variances, float), shapes, rates)


PREDICTION = template(
    [9000, 4000, 1000],
    [900, 400, 300],
    {"stat_0": [-90, 40, 50], "nonclosure": [30, -70, 40], "norm_top": [-20, 15, 5], "jes": [-9, 4, 5]},
    yield_stat=0.02,
    norm_top=-0.01,
)
CHANNEL = Channel(
    "2018",
    None,
    PREDICTION,
    {"top": template([700, 500, 200], [70, 50, 20], norm_top=0.1)},
    {"X": template([0, 60, 90], [0, 1, 1])},
)


def read_datacard(folder):
    """Apply the rules of Combine's manual, and return its processes and nuisance parameters."""
    text = (folder / "datacard.txt").read_bytes().decode("ascii")
    lines = [line.split() for line in text.splitlines() if not line.startswith(("#", "-"))]
    imax, jmax, kmax, shapes, channels, observations, bins, names, numbers, rates, *nuisances, auto = lines
    assert [line[0] for line in lines[:10]] == [
        "imax",
        "jmax",
        "kmax",
        "shapes",
        "bin",
        "observation",
        "bin",
        "process",
        "process",
        "rate",
    ]
    assert (int(imax[1]), int(jmax[1]), int(kmax[1])) == (len(channels) - 1, len(set(names[1:])) - 1, len(nuisances))
    assert auto[:2] == ["*", "autoMCStats"]
    assert min(map(int, numbers[1:])) <= 0 < max(map(int, numbers[1:]))
    assert len(set(zip(names[1:], numbers[1:], strict=True))) == len(set(numbers[1:])) == len(set(names[1:]))
    assert all(re.fullmatch(r"[A-Za-z]\w*", word) for word in [*bins, *names, *(line[0] for line in nuisances)])
    file = uproot.open(folder / shapes[3])

    def contents(channel, process, systematic=None):
        pattern = shapes[5].replace("$SYSTEMATIC", systematic) if systematic else shapes[4]
        histogram = file[pattern.replace("$CHANNEL", channel).replace("$PROCESS", process)]
        assert histogram.classname == "TH1D"
        assert not histogram.values(flow=True)[[0, -1]].any()
        assert (histogram.values() >= 0).all()
        assert process == "data_obs" or histogram.values().sum() > 0
        return histogram.values()

    for channel, observation in zip(channels[1:], observations[1:], strict=True):
        assert contents(channel, "data_obs").sum() == pytest.approx(float(observation), rel=1e-10)
    model = {}
    for at, key in enumerate(zip(bins[1:], names[1:], strict=True)):
        nominal = contents(*key)
        assert nominal.sum() == pytest.approx(float(rates[at + 1]), rel=1e-10)
        model[key] = {"nominal": nominal, "signal": int(numbers[at + 1]) <= 0}
        for name, kind, *effects in nuisances:
            assert len(effects) == len(bins) - 1
            if effects[at] != "-":
                model[key][name] = (
                    [contents(*key, name + side) for side in ("Up", "Down")]
                    if kind == "shape"
                    else [nominal * float(effects[at]) ** sign for sign in (1, -1)]
                )
    file.close()
    return model, [line[0] for line in nuisances]


def read_workspace(folder):
    return pyhf.Workspace(json.loads((folder / "workspace.json").read_text()))


def assert_tools_agree(folder):
    card, nuisances = read_datacard(folder)
    model = read_workspace(folder).model()
    for name in nuisances:
        for side, sign in enumerate((1, -1)):
            parameters = np.array(model.config.suggested_init())
            parameters[model.config.par_slice(name)] = sign
            expected = model.expected_actualdata(parameters)
            for channel, bins in model.config.channel_slices.items():
                parts = [p[name][side] if name in p else p["nominal"] for (c, _), p in card.items() if c == channel]
                np.testing.assert_allclose(expected[bins], np.sum(parts, axis=0), rtol=1e-6, atol=1e-12)
    return card, nuisances


def test_both_tools_get_the_same_model_and_it_is_the_templates(tmp_path):
    write_fit([CHANNEL], tmp_path)
    card, nuisances = assert_tools_agree(tmp_path)
    assert set(nuisances) == {"ch2018_stat_0", "ch2018_nonclosure", "ch2018_yield_stat", "norm_top", "jes"}
    np.testing.assert_allclose(card["ch2018", "prediction"]["ch2018_stat_0"], [[8910, 4040, 1050], [9090, 3960, 950]])
    np.testing.assert_allclose(card["ch2018", "prediction"]["norm_top"][0], np.array([8980, 4015, 1005]) / 1.01)
    np.testing.assert_allclose(card["ch2018", "top"]["norm_top"][0], [770, 550, 220])
    assert read_workspace(tmp_path).observations["ch2018"] == [9700, 4500, 1200]
    with uproot.open(tmp_path / "shapes.root") as file:
        assert file["ch2018/prediction"].variances().tolist() == [900, 400, 300]
        assert file["ch2018/prediction"].axis().edges().tolist() == EDGES.tolist()


contents = st.lists(st.sampled_from([-3.0, 0.0, 1e-4, 2.0, 500.0]), min_size=3, max_size=3)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(contents.filter(lambda values: sum(values) > 0), contents, contents, contents, st.floats(-3, 3))
def test_any_templates_give_a_valid_model(tmp_path_factory, predicted, background, signal, shift, rate):
    prediction = template(predicted, np.abs(predicted), {"nonclosure": shift - np.mean(shift)}, yield_stat=rate)
    others = {"b": template(background, np.abs(background), norm_b=0.2)}, {"s": template(signal, np.abs(signal))}
    write_fit([Channel("c", None, prediction, *others)], folder := tmp_path_factory.mktemp("fit"))
    assert (assert_tools_agree(folder)[0]["c", "prediction"]["nominal"] > 0).all()


def test_runs_share_backgrounds_and_shifts_but_not_their_own_uncertainties(tmp_path):
    channels = [replace(CHANNEL, run="a", region="low"), replace(CHANNEL, run="a", region="high")]
    write_fit([*channels, replace(CHANNEL, run="b", signals={})], tmp_path)
    own = {f"{run}_{name}" for run in "ab" for name in ("nonclosure", "yield_stat")}
    expected = {"norm_top", "jes", "a_low_stat_0", "a_high_stat_0", "b_stat_0", *own}
    assert set(assert_tools_agree(tmp_path)[1]) == expected
    with pytest.raises(InputError, match="blind"):
        write_fit([CHANNEL, replace(CHANNEL, run="b", observed=PREDICTION)], tmp_path)


def test_names_stay_single_words_and_rival_signals_get_their_own_fits(tmp_path):
    names = ["t t", "t_t", "data_obs", "prediction", "$MASS\nrate 1", "../x", "ħ", "0"]
    signals = {name + "!": CHANNEL.signals["X"] for name in names[4:6]}
    backgrounds = {name: template([1, 2, 3], **{f"norm_{name}": 0.1}) for name in names}
    write_fit([Channel("# run *", None, PREDICTION, backgrounds, signals)], tmp_path / "fit")
    assert not (tmp_path / "fit/datacard.txt").exists()
    alone = [assert_tools_agree(folder)[0] for folder in (tmp_path / "fit/signals").iterdir()]
    assert [len(card) for card in alone] == [len(names) + 2] * 2
    assert [sum(process["signal"] for process in card.values()) for card in alone] == [1, 1]
    assert identifier("ttbar_2") == "ttbar_2"
