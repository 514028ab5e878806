import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pyhf
import pytest
import rich
from scipy import stats
from shapes import shifts_of
from test_fit import CHANNEL, PREDICTION, assert_tools_agree, read_datacard, read_workspace, template

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.fit import Channel, measure, write_fit


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_the_fit_equals_the_closed_form_however_the_signal_is_normalised(tmp_path, scale):
    signal = np.array([0, 60, 90]) * scale
    write_fit([replace(CHANNEL, signals={"X": template(signal)})], tmp_path)
    top = CHANNEL.backgrounds["top"]
    shifts = {**shifts_of(PREDICTION), "norm_top": shifts_of(PREDICTION)["norm_top"] + 0.1 * top.values}
    covariance = np.diag(PREDICTION.values + top.values + PREDICTION.variances + top.variances)
    covariance += sum(np.outer(shift, shift) for shift in shifts.values())
    error = (signal @ np.linalg.solve(covariance, signal)) ** -0.5
    result = measure(tmp_path)
    assert result.asimov
    assert abs(result.mu) < 0.02 * error
    assert result.error == pytest.approx(error, rel=0.03)
    band = [error * (stats.norm.isf(0.05 * stats.norm.cdf(n)) + n) for n in range(-2, 3)]
    assert result.expected_limits == pytest.approx(band, rel=0.04)
    assert "Observed" not in str(result)


def test_an_excess_is_measured(tmp_path, capsys):
    write_fit([replace(CHANNEL, observed=template([9700, 4500 + 360, 1200 + 540]))], tmp_path)
    result = measure(tmp_path / "workspace.json")
    assert result.mu == pytest.approx(6, abs=0.05)
    assert result.limit == pytest.approx(6 + 1.645 * result.error, rel=0.02)
    rich.print(result)
    assert "Observed limit at 95% CL: 7.4" in capsys.readouterr().out


@pytest.mark.parametrize("data", [[60, 14, 0], [50, 30, 9]])
def test_limits_equal_pyhf_s_own_with_few_events(tmp_path, data):
    prediction = template([55, 20, 3], [20, 10, 2], {"stat_0": [-3, 2, 1]}, yield_stat=0.1)
    write_fit([Channel("c", None, prediction, {}, {"X": template([0, 3, 4], [0, 0.1, 0.1])}, template(data))], tmp_path)
    result, workspace = measure(tmp_path), read_workspace(tmp_path)
    model = workspace.model()
    assert pyhf.infer.hypotest(result.limit, workspace.data(model), model) == pytest.approx(0.05, abs=0.002)
    for rank, limit in enumerate(result.expected_limits):
        _, band = pyhf.infer.hypotest(limit, workspace.data(model), model, return_expected_set=True)
        assert band[rank] == pytest.approx(0.05, abs=0.002)


def test_pyhf_s_own_command_line_takes_a_run_without_signal(tmp_path):
    write_fit([replace(CHANNEL, signals={}, backgrounds={})], tmp_path)
    assert assert_tools_agree(tmp_path)[0]["ch2018", "placeholder"]["signal"]
    command = [sys.executable, "-c", "from pyhf.cli import cli; cli()", "cls", str(tmp_path / "workspace.json")]
    answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert answer["CLs_obs"] == pytest.approx(2 * stats.norm.sf(1), abs=0.04)


def test_one_event_in_an_empty_bin_is_no_discovery(tmp_path):
    channel = Channel(
        "c", None, template([50, -2, 0], [50, 9, 0]), {}, {"X": template([0, 0, 3])}, template([48, 0, 1])
    )
    write_fit([channel], tmp_path)
    assert read_datacard(tmp_path)[0]["c", "prediction"]["nominal"].sum() == pytest.approx(48)
    workspace = read_workspace(tmp_path)
    model = workspace.model()
    assert pyhf.infer.hypotest(0, workspace.data(model), model, test_stat="q0") > 0.1


def test_a_bin_without_data_does_not_drive_its_rate_negative(tmp_path):
    prediction = template([40, 20, 0.5], [4, 4, 0], {"nonclosure": [-3, 0, 3]})
    write_fit([Channel("c", None, prediction, {}, {"X": template([0, 10, 0])}, template([40, 20, 0]))], tmp_path)
    result = measure(tmp_path)
    assert abs(result.mu) < 0.05
    assert result.limit == pytest.approx(result.expected_limits[2], rel=0.05)


def test_a_folder_or_file_that_is_no_workspace_is_named(tmp_path):
    with pytest.raises(InputError, match="holds no workspace"):
        measure(tmp_path)
    for text in ("imax 1", "{}", "[1]"):
        (tmp_path / "file").write_text(text)
        with pytest.raises(InputError, match="not a pyhf workspace"):
            measure(tmp_path / "file")
