"""Observables that are computed from the features and the controls: formulae, models, two dimensions and cuts."""

import json

import joblib
import numpy as np
import pandas as pd
import pytest
from flat_files import config_for, in_signal_region, read_parquet, rows, toy_table, write
from sklearn.linear_model import LogisticRegression

from coffea_abcdnn import Binning, InputError, Result, SavedModel, combine, run, unrolled
from coffea_abcdnn.core.expressions import Expression

pytestmark = pytest.mark.usefixtures("no_figures")

TABLE, SIGNAL = toy_table(60_000), toy_table(seed=1) | {"x": np.linspace(100, 140, 3000)}
TRUTH = rows(TABLE, in_signal_region(TABLE))
SLOPES, OFFSET = np.array([0.03, 0.5, 0.2]), -4.5


def score(table):
    return 1 / (1 + np.exp(-(np.stack([table["x"], table["y"], table["nj"]], axis=1) @ SLOPES + OFFSET)))


def chi2(template, counts):
    residual = counts - template.values
    return residual @ np.linalg.solve(template.covariance() + np.diag(template.values), residual)


@pytest.fixture
def config(tmp_path):
    signal = {"files": write(tmp_path / "s.root", SIGNAL), "role": "signal", "scale": 0.1}
    return config_for(write(tmp_path / "a.root", TABLE), samples={"s": signal})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.0 if 1 else 2", None),
        ("__import__('os')", None),
        ("a[0]", None),
        ("sqrt(a, b)", None),
        ("sqrt(a**2 + b**2) / 2", [2.5, np.hypot(1, 2) / 2]),
        ("a - b", [-1, -1]),
        ("a > 2 & b < 5 | not evt.n", [True, False]),
        ("0 < a <= 1 and max(a, b) == 2", [False, True]),
    ],
)
def test_formulae_are_arithmetic_and_never_code(text, expected):
    table = {"a": np.array([3, 1], "u4"), "b": np.array([4, 2], "u4"), "evt.n": np.array([1, 1])}
    if expected is None:
        with pytest.raises(InputError, match="formula"):
            Expression(text)
    else:
        assert Expression(text)(table).tolist() == pytest.approx(expected)


def scikit_learn(folder):
    model = LogisticRegression()
    model.coef_, model.intercept_, model.classes_ = SLOPES[None], np.array([OFFSET]), np.arange(2)
    return joblib.dump(model, folder / "model.joblib")[0]


def torch_network():
    import torch

    layer = torch.nn.Linear(3, 1)
    layer.load_state_dict({"weight": torch.tensor(SLOPES[None]), "bias": torch.tensor([OFFSET])})
    return torch, torch.nn.Sequential(layer, torch.nn.Dropout(), torch.nn.Sigmoid())


def torch_module(folder):
    torch, network = torch_network()
    torch.save(network, folder / "model.pt")
    return folder / "model.pt"


def torch_program(folder):
    torch, network = torch_network()
    program = torch.export.export(network.eval(), (torch.ones(5, 3),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


def torch_script(folder):
    torch, network = torch_network()
    torch.jit.script(network).save(folder / "model.pt")
    return folder / "model.pt"


def onnx_graph(folder):
    from onnx import TensorProto, helper, numpy_helper, save

    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["z"]), helper.make_node("Sigmoid", ["z"], ["y"])]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, n])] for name, n in (("x", 3), ("y", 1))]
    values = [
        numpy_helper.from_array(np.array(each, "f4"), name) for name, each in (("w", SLOPES[:, None]), ("b", [OFFSET]))
    ]
    graph = helper.make_graph(nodes, "tagger", *ends, values)
    save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning:torch")
@pytest.mark.parametrize("saved", [scikit_learn, torch_module, torch_program, torch_script, onnx_graph])
def test_a_saved_model_gives_its_score(tmp_path, saved):
    np.testing.assert_allclose(SavedModel(saved(tmp_path), ["x", "y", "nj"])(TRUTH), score(TRUTH), atol=1e-5)


def test_a_model_that_knows_its_columns_gets_them_in_its_own_order(tmp_path):
    frame = pd.DataFrame({name: TABLE[name] for name in ("x", "y")})
    joblib.dump(model := LogisticRegression().fit(frame, TABLE["nb"] > 2), tmp_path / "model.pkl")
    np.testing.assert_allclose(
        SavedModel(tmp_path / "model.pkl", ["y", "x"])(TABLE), model.predict_proba(frame)[:, 1], atol=1e-5
    )


def test_a_models_score_is_fitted_validated_stored_and_combined(tmp_path, config):
    edges = [0, 0.3, 0.5, 0.7, 0.85, 1]
    config["observables"] = {"tagger": {"model": scikit_learn(tmp_path), "inputs": ["x", "y", "nj"], "bins": edges}}
    result = run(config | {"fit": {"observable": "tagger"}}, tmp_path / "out")
    assert chi2(result.templates["signal"]["tagger"], np.histogram(score(TRUTH), edges)[0]) < 17
    assert ("tagger",) in [check.features for check in result.validation.checks]
    written = read_parquet(tmp_path / "out/events")
    np.testing.assert_allclose(written["tagger"], score(written), atol=1e-5)
    loaded = Result.load(tmp_path / "out")
    assert loaded.hist("tagger") == result.hist("tagger")
    assert loaded.summary() == result.summary()
    combine([loaded], tmp_path / "again")
    assert (tmp_path / "again/workspace.json").read_text() == (tmp_path / "out/fit/workspace.json").read_text()
    with pytest.raises(InputError, match="holds no code"):
        loaded.hist("tagger", 3)
    assert loaded.hist(score, edges).values() == pytest.approx(result.hist("tagger").values(), rel=1e-3)


def test_two_dimensions(tmp_path, config):
    config["features"] = {"x": {"bins": [0, 60, 90, 300]}, "y": {}}
    config["observables"] = {"z": {"expression": "2 * y", "bins": [-9, 1, 9]}, "plane": {"axes": ["z", "x"]}}
    result = run(config | {"fit": {"observable": "plane"}}, tmp_path / "out")
    truth = np.histogram2d(2 * TRUTH["y"], TRUTH["x"].clip(max=299), [[-99, 1, 99], [0, 60, 90, 300]])[0].ravel()
    assert chi2(result.templates["signal"]["plane"], truth) < 18
    assert json.loads((tmp_path / "out/fit/about.json").read_text())["channels"]["channel"]["slices"] == [
        "z < 1",
        "z ≥ 1",
    ]
    by_hand = unrolled("mine", Binning("y", [-9, 0.5, 9]), result.binnings["x"])
    assert Result.load(tmp_path / "out").hist(by_hand).values() == pytest.approx(result.hist("plane").values())


def test_a_selection_predicts_fits_and_validates_the_events_that_pass(tmp_path, config):
    edges = [0, 60, 80, 100, 300]
    config["features"] = {"x": {"bins": edges}, "y": {}}
    whole = run(config, tmp_path / "whole")
    part = run(config | {"fit": {"selection": "y > 1"}, "unblind": True}, tmp_path / "part")
    truth = np.histogram(TRUTH["x"][TRUTH["y"] > 1].clip(max=299), edges)[0]
    [channel] = part.fit_inputs().channels
    assert channel.observed.values.tolist() == truth.tolist()
    assert chi2(channel.prediction, truth) < 15
    assert part.total.error / part.total.value > whole.total.error / whole.total.value
    assert part.events()["y"].min() > 1
    assert part.validation.checks != whole.validation.checks
    assert Result.load(tmp_path / "whole").select(lambda t: t["y"] > 1).hist("x") == Result.load(
        tmp_path / "part"
    ).hist("x")
    with pytest.raises(InputError, match="No predicted event passes"):
        whole.select("x < 0")
    with pytest.raises(InputError, match="no mask"):
        whole.select("x + 1")


def test_two_cuts_in_turn_have_the_error_of_one_and_a_formula_is_an_observable(tmp_path, config):
    result = run(config | {"observables": {"z": "x + y"}}, tmp_path / "out")
    chained, joined = result.select("y > 2").select("x > 40"), result.select("y > 2 and x > 40")
    errors = [each.total.relative_errors["selection_stat"] for each in (chained, joined)]
    assert errors[0] == pytest.approx(errors[1], rel=0.2)
    by_formula, by_hand = (result.hist(each, [0, 30, 50, 200]) for each in ("z / 2", lambda t: (t["x"] + t["y"]) / 2))
    np.testing.assert_allclose(by_formula.values(), by_hand.values())


def test_an_observable_that_fails_its_own_test_does_not_borrow_the_runs_verdict(tmp_path):
    comb = (TABLE["nj"] == 8) & (TABLE["nb"] == 3)
    table = TABLE | {"x": np.where(comb, np.round(TABLE["x"]), TABLE["x"]).astype("f4")}
    result = run(config_for(write(tmp_path / "a.root", table), features=["x"]), tmp_path / "out")
    result.write_fit(tmp_path / "fine", lambda events: events["x"] % 1, 5)
    assert result.validate(lambda events: events["x"] % 1).passed is False
    assert (tmp_path / "fine/datacard.txt").read_text().startswith("# Validation FAILED")


@pytest.mark.parametrize(
    ("observables", "message"),
    [
        ({"z": "x + yy"}, "'yy' is no feature or control. Did you mean 'y'"),
        ({"nj": "x"}, "has this name"),
        ({"z": {"model": "a.onnx"}}, "needs its `inputs`"),
        ({"z": {"axes": ["x", "nj"]}}, "give 'nj' bins first"),
        ({"z": "log(y)"}, "no NaN"),
    ],
)
def test_mistakes_are_named(tmp_path, config, observables, message):
    with pytest.raises(InputError, match=message):
        run(config | {"observables": observables}, tmp_path / "out")
