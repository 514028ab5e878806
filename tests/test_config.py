import subprocess
import sys

import pytest

from coffea_abcdnn import Config, InputError

CLEAN = """\
samples:
  data:
    files: [data.root]
  top: {files: [top.root], role: background, xsec: 0.001, uncertainty: 0.1}
luminosity: 1000
regions:
  nj: [7, 8, 9]
  nb: [2, 3]
features: [met, ht]
method: abcdnn
execution: {chunksize: 100000}
"""


def load(tmp_path, content):
    (path := tmp_path / "config.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return Config.load(path)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        *(CLEAN.replace("8, 9]", f"8, {last}]") for last in ("9+", "'>=9'", "≥9", "9.0", "09", "9, .inf", "9, inf")),
        CLEAN.replace("0.001", "1e-3").replace("100000", "1e5"),
        CLEAN.replace("100000", "100_000"),
        CLEAN.replace("0.001", "1 fb").replace("luminosity: 1000", "luminosity: 1/fb"),
        CLEAN.replace("0.001", "1e-3pb").replace("luminosity: 1000", "luminosity: 1.0 fb^-1"),
        CLEAN.replace("uncertainty: 0.1", "uncertainty: 10%"),
        CLEAN.replace("[data.root]", "data.root"),
        CLEAN.replace("data:\n    files:", "data:"),
        CLEAN.replace("[met, ht]", "met, ht"),
        CLEAN.replace("[met, ht]", "\n  met:\n  ht:"),
        CLEAN.replace("[met, ht]", "\n  - met\n  - ht: {}"),
        CLEAN.replace("abcdnn", "{name: ABCDnn, members: null}"),
        CLEAN + "unblind: no\nfit:\nprocessor: None\n",
    ],
)
def test_as_people_save_and_type_it(tmp_path, content):
    assert load(tmp_path, content).record() == load(tmp_path, CLEAN).record()


def test_names_that_yaml_would_take_for_something_else(tmp_path):
    config = load(tmp_path, CLEAN.replace("[met, ht]", "[no, on, y]") + "name: 2018\nseed: 010\n")
    assert (list(config.features), config.name, config.seed) == (["no", "on", "y"], "2018", 10)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("features", "featurs", "'featurs'.*Did you mean 'features'"),
        ("role", "rolle", "samples.top.*Did you mean 'role'"),
        ("abcdnn", "abcdn", "Unknown method 'abcdn'"),
        ("abcdnn", "{name: abcdnn, member: 1}", "Did you mean 'members'"),
        ("abcdnn", "{name: abcdnn, members: 100000}", "members.*1000"),
        ("abcdnn", "{name: abcdnn, source: simulation}", "role: simulation"),
        ("  nb", "\tnb", "line 8.*spaces, not tabs"),
        ("regions:", "regions:\xa0", "no-break spaces"),
        ("  nb", "  nj", "line 8.*'nj' is given twice"),
        ("[data.root]", '["C:\\data\\x.root"]', "single quotes"),
        ("7, 8, 9", "7, 8+, 9", "last bin"),
        ("7, 8, 9", "7, 9, 8", "increasing"),
        ("7, 8, 9", "7, eight", "regions.nj.*'eight'"),
        ("met, ht", "met, met", "twice"),
        ("met, ht", "met, nj", "both a feature and a control"),
        ("met, ht", "weight", "reserved"),
        ("met, ht", ", ".join(f"f{i}" for i in range(65)), "limit is 64"),
        ("[met, ht]", "{ht: {bins: 1e9}}", "features.ht.bins.*1000"),
        ("[met, ht]", "{ht: {bins: [3, 2]}}", "must increase"),
        ("[met, ht]", "[ht]\nfit: {observable: hT}", "Did you mean|Known"),
        ("luminosity: 1000", "", "needs a `luminosity`"),
        ("role: background, xsec: 0.001, uncertainty: 0.1", "xsec: 1", "'top' needs a `role`"),
        ("role: background, xsec: 0.001, uncertainty: 0.1", "shift: jes", "Up or Down"),
        ("role: background, xsec: 0.001, uncertainty: 0.1", "shift: jesUp", "the simulation has 0"),
        ("  top:", "  mc: {files: a, role: simulation}\n  up: {files: a, shift: jesUp}\n  top:", "no jesDown"),
        ("uncertainty: 0.1", "uncertainty: 10", "uncertainty"),
        ("method: abcdnn", "processor: mine.py", "the file and the name"),
        ("method: abcdnn", "seed: !!python/name:os.getcwd", "line 10"),
        (CLEAN, "", "samples: This key is required"),
        (CLEAN, "- a list", "key: value"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize("option", ["source: transfer", "normalisation: simulation"])
def test_shifts_that_a_prediction_from_simulation_would_ignore_are_refused(tmp_path, option):
    samples = "  mc: {files: a, role: simulation}\n  u: {files: a, shift: jUp}\n  d: {files: a, shift: jDown}\n  top:"
    with pytest.raises(InputError, match="would ignore them"):
        load(tmp_path, CLEAN.replace("  top:", samples).replace("abcdnn", f"{{name: abcdnn, {option}}}"))


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(InputError, match="UTF-8"):
        load(tmp_path, ("# café\n" + CLEAN).encode("cp1252"))


@pytest.mark.parametrize(
    ("arguments", "answer"), [(["--help"], "demo"), (["run", "bad.yaml", "-o", "out"], "'featurs'")]
)
def test_help_and_config_errors_import_nothing_heavy(tmp_path, arguments, answer):
    (tmp_path / "bad.yaml").write_text(CLEAN.replace("features", "featurs"))
    command = [sys.executable, "-X", "importtime", "-m", "coffea_abcdnn", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "coffea", "awkward", "numba", "scipy", "matplotlib"}
    assert answer in done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()
