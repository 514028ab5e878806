import html
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace

import coffea.util
import hist
import matplotlib as mpl
import numpy as np
import pyarrow.parquet as pq
import pytest
import uproot
from coffea.nanoevents import NanoAODSchema, NanoEventsFactory
from matplotlib.figure import Figure
from rich.console import Console

from coffea_abcdnn import Binning, InputError, Regions, Result, Samples, plots, run
from coffea_abcdnn.core.columns import concatenate, scaled, take
from coffea_abcdnn.core.samples import Background
from coffea_abcdnn.fit import measure
from coffea_abcdnn.methods.abcd.estimate import estimate_abcd
from coffea_abcdnn.methods.abcdnn.diagnostics import FlowDiagnostics
from coffea_abcdnn.search import combine

MARKUP = '<b id="injected">[/red] {{ 7*7 }} $x^$'
GRID = Regions.grid({"nj": [0, 1, 2], "nb": [0, 1]})
BINNINGS = {"x": Binning("x", np.linspace(-2, 3, 11), MARKUP), "b_y": Binning("b_y", np.arange(6) - 0.5, "$N_y$")}


def draw(rng, size, centre=0.0, width=1.0):
    nj, nb = rng.choice(3, size, p=[4 / 7, 2 / 7, 1 / 7]), (rng.random(size) < 0.4).astype(int)
    return {"x": rng.normal(centre, width, size), "b_y": rng.poisson(1.5, size), "nj": nj, "nb": nb}


def build(regions=GRID, seed=0, *, unblind=False, name="channel", diagnostics=None):
    rng = np.random.default_rng(seed)
    data = concatenate([draw(rng, 30_000), draw(rng, 3000, 1.0)])
    samples = Samples(
        take(data, np.isin(regions.cells(data), regions.control)),
        backgrounds={"top": Background(scaled(draw(rng, 6000, 1.0), 0.5), 0.1)},
        signals={MARKUP: scaled(draw(rng, 7000, 2.0, 0.3), 0.1)},
    )
    estimate = estimate_abcd(samples, regions, BINNINGS)
    reference = {
        key: {name: each.template(b) for name, b in BINNINGS.items()} for key, each in estimate.predictions.items()
    }
    estimate = replace(estimate, diagnostics=diagnostics, reference=reference if diagnostics else {})
    record = {"method": "abcd", "config": {"note": MARKUP}, "versions": {"numpy": np.__version__}}
    return Result.build(
        estimate, samples, regions, BINNINGS, observed=data if unblind else None, name=name, record=record
    )


@pytest.fixture(scope="module")
def result():
    line = np.linspace(-2, 2, 5) + np.array([[0], [0.1], [0.2], [0.3]])
    maps = {"x": {GRID.label(0): line, "signal": 2 * line}}
    return build(name=MARKUP, diagnostics=FlowDiagnostics(np.arange(3.0), np.array([[4, 5], [2, 3], [1, 1.5]]), maps))


@pytest.fixture(scope="module")
def folder(result, tmp_path_factory):
    result.write(folder := tmp_path_factory.mktemp("result"))
    return folder


def printed(result):
    Console(file=(text := io.StringIO()), width=200).print(result)
    return text.getvalue()


@pytest.mark.filterwarnings("ignore::RuntimeWarning:coffea")  # NanoAODSchema misses the collections of a full file
def test_every_output_holds_the_same_yield(result, folder):
    assert {path.name for path in folder.iterdir()} == {*Result.OUTPUTS, ".abcdnn"}
    summary = json.loads((folder / "summary.json").read_text())
    value, error = summary["yield"]["value"], summary["yield"]["error"]
    assert abs(value - 30_000 * 0.4 / 7) < 2 * error < 0.2 * value
    assert (summary["format_version"], summary["blind"], summary["validation"]["verdict"]) == (2, True, "passed")
    events = pq.read_table(folder / "events").to_pydict()
    assert set(events) == {"x", "b_y", "nj", "nb", "weight", "run", "luminosityBlock", "event", "subtracted"}
    assert sum(events["weight"]) == pytest.approx(value)
    with uproot.open(folder / "events.root") as file:
        nano = NanoEventsFactory.from_root(file, treepath="Events", schemaclass=NanoAODSchema).events()
        assert nano.weight.tolist() == events["weight"]
        assert (nano.b.y.tolist(), nano.value.nb.tolist()) == (events["b_y"], events["nb"])
    hists = coffea.util.load(folder / "hists.coffea")
    assert set(hists) == {"prediction", "regions", "backgrounds", "signals"}
    assert hists["prediction"]["x"]["signal", "nominal", :].sum().value == pytest.approx(value)
    assert {"norm_topUp", "yield_statDown"} <= set(hists["prediction"]["x"].axes["variation"])
    for label, region in summary["control_regions"].items():
        assert hists["regions"]["x"][label, "data", :].sum().value == region["data"]
    assert GRID.label(5) not in list(hists["regions"]["x"].axes["region"])


def test_contamination_is_signal_over_what_the_method_learns_from_where_it_peaks(result):
    # Bins of half a unit: from 1.5 to 2.5 lie 90% of the signal, and 6% of the data less the background.
    for region in result.summary()["control_regions"].values():
        assert region["contamination"][MARKUP] == pytest.approx(700 * 0.92 / (30_000 * 0.064), rel=0.45)


def test_a_signal_in_the_overflow_is_pointed_out(result):
    assert not any("beyond the bins" in remark for remark in result.remarks)
    short = replace(result, binnings={"x": Binning("x", [-1, 0, 1])})
    assert short.remarks[-1].startswith(f"100% of the signal {MARKUP} lies beyond the bins of x")


def test_a_loaded_result_bins_any_observable_as_the_original(result, folder, tmp_path):
    loaded = Result.load(folder)
    assert loaded.summary() == result.summary()
    arguments = (lambda events: events["x"] * events["b_y"], hist.axis.Regular(7, -4, 4))
    assert loaded.hist(*arguments) == result.hist(*arguments)
    assert loaded.hist("x").axes[-1].edges.tolist() == BINNINGS["x"].edges.tolist()
    loaded.write_fit(tmp_path, *arguments)
    assert len(json.loads((tmp_path / "workspace.json").read_text())["observations"][0]["data"]) == 7
    with pytest.raises(InputError, match="not the output folder"):
        Result.load(tmp_path)


def test_several_unblinded_regions_replace_an_earlier_result(folder, tmp_path):
    regions = Regions.grid({"nj": [0, 1, 2], "nb": [0, 1]}, {"a/..": {"nj": 1, "nb": 1}, "b": {"nj": 2, "nb": 1}})
    result = build(regions, unblind=True)
    result.write(output := shutil.copytree(folder, tmp_path / "out"))
    summary = result.summary()
    events = pq.read_table(output / "events").to_pydict()
    yields = [region["yield"]["value"] for region in summary["signal_regions"].values()]
    assert np.bincount(events["signal_region"], events["weight"]) == pytest.approx(yields)
    assert summary["yield"]["value"] == pytest.approx(sum(yields))
    observations = json.loads((output / "fit/workspace.json").read_text())["observations"]
    assert [sum(each["data"]) for each in observations] == [r["observed"] for r in summary["signal_regions"].values()]
    assert result.passed is None
    assert "not validated" in printed(result)
    assert "stat2" not in printed(result)
    with pytest.raises(InputError, match="name one"):
        result.events()


def test_runs_combine_into_a_tighter_fit(tmp_path):
    first, second = build(seed=1), build(seed=2)
    first.write_fit(tmp_path / "one")
    combine([first, second], tmp_path / "two")
    # The statistics halve in square, and the method's bias stays.
    assert 0.66 < measure(tmp_path / "two").error / measure(tmp_path / "one").error < 0.9
    with pytest.raises(InputError, match="twice"):
        combine([first, build(seed=1, name="copy")], tmp_path)


def test_the_terminal_and_the_notebook_show_names_as_typed(result):
    text = printed(result)
    assert f"{MARKUP} (signal)" in text
    assert "Validation: passed. The held-out data agree" in text
    view = result._repr_html_()
    assert "<b id" not in view
    assert MARKUP in html.unescape(view)
    assert "data:image/svg+xml" in view


def test_each_figure_is_a_pdf_and_a_function_that_leaves_the_style_alone(result, folder):
    stems = "observable_signal prediction_signal uncertainty_signal closure_1 correlations contamination "
    stems += "regions_x regions_b_y training maps"
    assert {path.stem for path in (folder / "figures").iterdir()} == set(stems.split())
    assert all(path.read_bytes().startswith(b"%PDF") for path in (folder / "figures").iterdir())
    before = dict(mpl.rcParams)
    figure = plots.signal_region(result)
    assert isinstance(figure, Figure)
    assert dict(mpl.rcParams) == before
    assert figure._repr_png_().startswith(b"\x89PNG")
    drawn = figure.axes[0].patches[0].get_data()
    np.testing.assert_allclose(drawn.values - drawn.baseline, result.templates["signal"]["x"].values)
    assert "Extended ABCD" in [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    with pytest.raises(InputError, match="no feature 'z'"):
        plots.region_grid(result, "z")


def test_a_method_s_figures_follow_the_type_of_its_diagnostics(result):
    class Own:
        pass

    assert list(plots.method_figures(Own(), result)) == []

    @plots.method_figures.register(Own)
    def _(diagnostics, result):
        yield "own", result.observable, Figure()

    assert [each[:2] for each in plots.method_figures(Own(), result)] == [("own", "x")]


INSPECTOR = """<iframe src="report.html" style="width: 400px" onload="
const page = this.contentDocument;
document.querySelector('pre').textContent = JSON.stringify({
  loaded: [...page.images].map(image => image.naturalWidth > 0),
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  injected: page.querySelectorAll('#injected').length,
  requests: this.contentWindow.performance.getEntriesByType('resource').length,
  targets: [...page.links].map(link => page.querySelector(link.hash) !== null),
  text: page.body.innerText})"></iframe><pre></pre>"""


def test_the_report_works_alone_in_a_browser(folder, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    shutil.copy(folder / "report.html", tmp_path)
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--allow-file-access-from-files"]
    command = [
        browser,
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "inspector.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=300).stdout
    page = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1]))
    assert page["loaded"] == [True] * 10
    assert (page["overflow"], page["injected"], page["requests"], page["targets"]) == (0, 0, 0, [True] * 6)
    assert f"Background estimate: {MARKUP}" in page["text"]
    places = [
        page["text"].index(part) for part in ("Validation: passed", "Yields", "Uncertainty", "Closure in", "versions")
    ]
    assert places == sorted(places)


def test_from_root_files_to_a_signal_strength(tmp_path):
    rng = np.random.default_rng(3)

    def signal(size):
        return {**draw(rng, size, 1.5, 0.3), "nj": np.full(size, 2), "nb": np.ones(size, int)}

    tables = {
        "data": concatenate([draw(rng, 200_000), draw(rng, 20_000, 1.0), signal(2 * 1000)]),
        "top": scaled(draw(rng, 80_000, 1.0), 0.25),
        "X": scaled(signal(10_000), 0.1),
    }
    for name, table in tables.items():
        with uproot.recreate(tmp_path / f"{name}.root") as file:
            file.mktree("Events", table)
    config = {
        "samples": {
            "data": {"files": [str(tmp_path / "data.root")]},
            "top": {
                "files": [str(tmp_path / "top.root")],
                "role": "background",
                "weight": "weight",
                "uncertainty": 0.1,
            },
            "X": {"files": [str(tmp_path / "X.root")], "role": "signal", "weight": "weight"},
        },
        "regions": {"nj": [0, 1, 2], "nb": [0, 1]},
        "features": {"x": {"bins": 12, "range": [-2, 3]}},
        "method": "abcd",
        "execution": {"executor": "iterative"},
    }
    run(config, tmp_path / "out")
    blind = measure(tmp_path / "out")
    assert blind.asimov
    assert abs(blind.mu) < 0.01
    run({**config, "unblind": True}, tmp_path / "out")
    seen = measure(tmp_path / "out")
    assert abs(seen.mu - 2) < 2 * seen.error < 0.5
    assert seen.expected_limits[2] < 1 < 2 < seen.limit
