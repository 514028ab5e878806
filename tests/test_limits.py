"""`abcdnn limit` and the report of a search, on fit inputs as a run leaves them."""

import html
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyhf
import pytest
from test_fit import CHANNEL, template
from test_likelihood import SMALL, search
from typer.testing import CliRunner

from coffea_abcdnn import InputError, Result, plots, storage
from coffea_abcdnn.cli import app
from coffea_abcdnn.fit import limits, measure, review, write_fit
from coffea_abcdnn.fit.about import About, Axis, Origin, Pruned, Verdict, write_about
from coffea_abcdnn.report.limits import write_limits
from coffea_abcdnn.report.overview import write_overview
from coffea_abcdnn.storage.publishing import open_output
from coffea_abcdnn.validation.assessment import Label

MARKUP = '</section><b id="injected">[/red] {{ 7*7 }} \\1 $x^$'
MASSES = {"x1500": 1500, "x600": 600, "x900": 900}
ABOUT = About(
    validation={
        "central": Verdict(verdict="passed"),
        MARKUP: Verdict(verdict="failed", explanation="The shape of ht differs.", report="javascript:alert(1)"),
    },
    label=Label("CMS Preliminary", 13, 138_000),
    channels={"channel0": Axis(edges=[400, 800, 1200, 1600, 2000], title=f"{MARKUP} [GeV]")},
    nuisances={"syst0": Origin(source=MARKUP, scope="era"), "channel0_stat_0": Origin(source="stat", scope="channel")},
    pruned=[Pruned(nuisance="pileup", channel="channel1", process="top", treatment="dropped")],
)


def publish_search(folder, *, excess=None, masses=MASSES, about=ABOUT):
    """The data of every hypothesis are those with `excess` times the signal at 900."""
    size = SMALL | {"channels": 2}
    observations = search(900, **size, excess=excess)["observations"]
    with open_output(folder, "run") as output, output.publishing() as staging:
        for name, mass in masses.items():
            inputs = staging / "fit/signals" / storage.file_name(name)
            workspace = search(mass, **size) | {"observations": observations}
            storage.write_bytes(inputs / "workspace.json", json.dumps(workspace).encode())
            known = {"signal": name, "parameters": {"mass [GeV]": float(mass)}, "xsec": 9 / mass}
            write_about(about.model_copy(update=known), inputs)
        storage.write_bytes(staging / "categories/central/report.html", b"")
        write_overview(staging, MARKUP)
    return folder


def command(*arguments):
    done = CliRunner().invoke(app, ["limit", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"})
    assert done.exit_code == 0
    return done.output


def read(folder, name):
    return json.loads((folder / "fit" / name).read_text())


def words(page):
    return html.unescape(re.sub(r"<[^>]*>", " ", page.read_text()))


@pytest.fixture(scope="module")
def unblinded(tmp_path_factory):
    folder = publish_search(tmp_path_factory.mktemp("search"), excess=12)
    return folder, command(folder)


def test_each_hypothesis_gets_the_limit_that_pyhf_gives_it_alone(unblinded):
    found = read(unblinded[0], "limits.json")
    assert list(found) == ["x600", "x900", "x1500"]
    for name, each in found.items():
        assert list(each) == ["mu", "error", "observed", "expected"]
        workspace = pyhf.Workspace(read(unblinded[0], f"signals/{name}/workspace.json"))
        model = workspace.model()
        settings = {"par_bounds": model.config.suggested_bounds(), "return_expected": True}
        settings["par_bounds"][model.config.poi_index] = (0, 100)
        observed, _ = pyhf.infer.hypotest(each["observed"], workspace.data(model), model, **settings)
        _, expected = pyhf.infer.hypotest(each["expected"][2], workspace.data(model), model, **settings)
        assert (observed, expected) == pytest.approx((0.05, 0.05), abs=0.002)
        if name == "x900":
            best = pyhf.infer.mle.fit(workspace.data(model), model)[model.config.poi_index]
            assert each["mu"] == pytest.approx(best, abs=0.02 * each["error"])


def test_the_most_significant_signal_is_reviewed_in_the_report(unblinded):
    folder, printed = unblinded
    statistics, page = read(folder, "statistics.json"), words(folder / "report.html")
    assert list(statistics["reviews"]) == ["x900"]
    assert f"{statistics['signals']['x900']['significance']:.2f}σ" in page
    assert f"{statistics['reviews']['x900']['goodness']['deviance']:.1f}" in page
    assert f"{read(folder, 'limits.json')['x900']['observed'] * 10:.3g}" in page  # in fb
    figures = {path.stem for path in (folder / "fit/figures").iterdir()}
    assert figures == {"limits", "postfit_x900", "pulls_x900", "impacts_x900"}
    for text in (page, printed, statistics["warnings"][0]):
        assert f"Validation FAILED in {MARKUP}. The shape of ht differs." in text


def test_the_overview_lists_what_is_fitted_and_keeps_text_as_text(unblinded):
    source, page = (unblinded[0] / "report.html").read_text(), " ".join(words(unblinded[0] / "report.html").split())
    assert "<b id" not in source
    assert re.findall(r'<a href="([^#].*?)"', source) == ["categories/central/report.html", "javascript%3Aalert%281%29"]
    assert page.index("Validation: failed") < page.index("Limits on μ") < page.index("Named parameters")
    assert f"syst0 {MARKUP} era rate, shape signal, prediction, top all" in page
    assert "pileup dropped top in channel1" in page
    workspace = read(unblinded[0], "signals/x900/workspace.json")
    background = sum(sum(sample["data"]) for sample in workspace["channels"][1]["samples"][1:])
    assert re.search(rf"channel1 4 {background:,.0f} ± \d+ {sum(workspace['observations'][1]['data']):,.0f} ", page)


def test_the_scan_is_drawn_in_cross_section_with_its_bands(unblinded):
    found = limits(unblinded[0])
    (axes,) = plots.limit_scan(found).axes
    observed, expected, theory = (line.get_xydata().T for line in axes.lines)
    np.testing.assert_allclose(theory, [[600, 900, 1500], [15, 10, 6]])
    np.testing.assert_allclose(observed[1], theory[1] * [each.limit for each in found.values()])
    bands = theory[1] * np.transpose([each.expected_limits for each in found.values()])
    np.testing.assert_allclose(expected[1], bands[2])
    for band, rows in zip(axes.collections, ([1, 3], [0, 4]), strict=True):
        np.testing.assert_allclose(np.unique(band.get_paths()[0].vertices[:, 1]), np.unique(bands[rows]))
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("mass [GeV]", "95% CL limit on σ [fb]")


@pytest.mark.parametrize(("excess", "blind"), [(None, False), (12, True)])  # found to be Asimov; or said to be
def test_nothing_is_observed_while_blind(tmp_path, excess, blind):
    folder = publish_search(tmp_path, excess=excess, about=ABOUT.model_copy(update={"blind": blind}))
    printed, page = command(folder), words(folder / "report.html")
    assert [each["observed"] for each in read(folder, "limits.json").values()] == [None] * 3
    statistics = read(folder, "statistics.json")
    assert (statistics["signals"]["x900"]["significance"], statistics["reviews"]["x900"]["goodness"]) == (None, None)
    for text in (printed, page):
        assert "Blind" in text
        assert not re.search("Observed|Significance |p-value|Unblinded", text)
    for figure in (plots.limit_scan(limits(folder)), plots.post_fit(review(folder, "x900"))):
        assert {line.get_marker() for axes in figure.axes for line in axes.lines} == {"None"}


def test_a_second_call_replaces_the_first_and_a_new_run_removes_both(unblinded, tmp_path):
    folder = shutil.copytree(unblinded[0], tmp_path / "copy")
    command(folder / "fit", "--review", "x600")
    assert {path.stem.split("_")[-1] for path in (folder / "fit/figures").iterdir()} == {"limits", "x600"}
    assert re.findall("The fit of (.*?) ", words(folder / "report.html")) == ["x600"]
    (folder / "fit/limits.json").write_text("edited")
    (folder / "fit/figures/mine.pdf").write_text("mine")
    publish_search(folder)
    left = {path.name: path.read_text() for path in (folder / "fit").rglob("*.*") if "signals" not in path.parts}
    assert left == {"limits.json.edited-1": "edited", "mine.pdf": "mine"}
    assert "Limits on μ" not in words(folder / "report.html")


def test_a_folder_of_cards_keeps_a_foreign_report_and_loses_its_limits_with_its_cards(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    write_fit([CHANNEL], tmp_path)
    assert write_limits(tmp_path).report == tmp_path / "fit/report.html"
    assert read(tmp_path, "limits.json")["X"]["expected"] == list(measure(tmp_path).expected_limits)
    write_fit([replace(CHANNEL, signals={"X": template([0, 6, 9])})], tmp_path)
    assert not (tmp_path / "fit").exists()
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_signal_in_sparse_or_ill_measured_bins_gets_a_caution(tmp_path):
    prediction = template([900, 40, 2], [900, 2500, 1])
    shapes = {"bulk": [90, 0, 0.01], "vague": [0, 30, 0], "tail": [0, 0, 5]}
    signals = {name: template(values) for name, values in shapes.items()}
    write_fit([replace(CHANNEL, prediction=prediction, backgrounds={}, signals=signals)], tmp_path)
    _, few, vague = write_limits(tmp_path).notes
    assert few.startswith("tail: The signal's bins expect fewer than 5 background events")
    assert vague.startswith("vague: In some of the signal's bins the prediction's statistical error exceeds")
    assert "Use wider bins" in (tmp_path / "signals/vague/datacard.txt").read_text().splitlines()[0]


def test_one_hypothesis_or_a_misspelling_writes_nothing(tmp_path):
    folder = publish_search(tmp_path)
    before = sorted(folder.rglob("*"))
    assert "Expected limit at 95% CL" in command(folder / "fit/signals/x600")
    with pytest.raises(InputError, match="Did you mean 'x900'"):
        command(folder, "--review", "x90")
    with pytest.raises(InputError, match=r"Did you mean 'mass \[GeV\]'"):
        command(folder, "--against", "mass[GeV]")
    assert sorted(folder.rglob("*")) == before


def test_a_run_s_own_report_gains_the_fit(tmp_path):
    result = Result.load(Path(__file__).parent / "stored/1/mixing")
    result.write(tmp_path)
    before = (tmp_path / "report.html").read_text().split('<section id="fit">')[0]
    assert write_limits(tmp_path).report == tmp_path / "report.html"
    assert (tmp_path / "report.html").read_text().startswith(before)
    assert "Limits on μ" in words(tmp_path / "report.html")
    assert not list(tmp_path.glob("*.edited-*"))
    result.write(tmp_path)
    assert not (tmp_path / "fit/limits.json").exists()
