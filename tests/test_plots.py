"""What the figures of a result show, read back from their artists."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from coffea_abcdnn import Binning, InputError, Regions, Result, Samples, estimate_abcd, plots
from coffea_abcdnn.core.columns import concatenate, scaled, take
from coffea_abcdnn.core.samples import Background
from coffea_abcdnn.core.template import Unrolled
from coffea_abcdnn.fit import Measurement
from coffea_abcdnn.fit.about import About, Axis
from coffea_abcdnn.plots.labels import region_text
from coffea_abcdnn.plots.style import log_axis, panels
from coffea_abcdnn.validation.assessment import Label

GRID = Regions.grid({"nj": [7, 8, 9], "eta": [1, 2]})
BINNINGS = {
    "ht": Binning("ht", [500, 600, 700, 800, 1000, 1400, 1800], "$H_T$ [GeV]"),
    "time": Binning("time", 1.7e9 + np.linspace(-45, 45, 7)),
    "both": Binning("both", np.arange(7), "$H_T$ [GeV]", Unrolled(("early", "late"), (500, 600, 800, 1800))),
}


def draw(random, size, mass=None):
    ht = 500 + random.exponential(200, size) if mass is None else random.normal(mass, 50, size)
    time = random.normal(0, 30, size)
    return {
        "nj": 7.0 + random.choice(3, size, p=[4 / 7, 2 / 7, 1 / 7]),
        "eta": random.uniform(1, 2.7, size),
        "ht": ht,
        "time": 1.7e9 + time,
        "both": 3.0 * (time > 0) + np.searchsorted([600, 800], ht),
    }


def build(*, unblind, signal=0):
    """With `signal` events at 900 in the signal region's data."""
    random = np.random.default_rng(0)
    data = draw(random, 60_000)
    samples = Samples(
        take(data, np.isin(GRID.cells(data), GRID.control)),
        backgrounds={"top": Background(scaled(draw(random, 12_000), 0.5), 0.1)},
        signals={f"x{mass}": scaled(draw(random, 900, mass), 0.5) for mass in (700, 900, 1100, 1300, 1500)},
    )
    data = concatenate([data, draw(random, signal, 900) | {"nj": np.full(signal, 9.0), "eta": np.full(signal, 2.5)}])
    estimate = estimate_abcd(samples, GRID, BINNINGS)
    return Result.build(estimate, samples, GRID, BINNINGS, observed=data if unblind else None)


@pytest.fixture(scope="module")
def blind():
    return build(unblind=False)


@pytest.fixture(scope="module")
def unblinded():
    return build(unblind=True)


def texts(figure):
    figure.draw_without_rendering()
    return [each.get_text() for each in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_only_a_falling_spectrum_has_a_log_scale_and_its_unit_is_on_both_axes(blind):
    falling, _, peaked, *_ = plots.signal_region(blind).axes
    assert (falling.get_yscale(), peaked.get_yscale()) == ("log", "linear")
    assert falling.get_ylabel() == "Events / 100 GeV"
    assert plots.fit_observable(blind, log=False).axes[0].get_yscale() == "linear"


def test_the_label_heads_a_figure(blind):
    shown = texts(plots.fit_observable(replace(blind, label=Label("CMS Work in progress", 13.6, 34_650.1))))
    assert {"CMS", "Work in progress", "34.7 fb$^{-1}$ (13.6 TeV)"} <= set(shown)


def test_a_blind_figure_has_no_points(blind):
    for figure in (plots.fit_observable(blind), plots.signal_region(blind)):
        assert {line.get_marker() for axes in figure.axes for line in axes.lines} == {"None"}
    assert not plots.region_grid(blind, "ht").axes[-2].lines


def test_data_are_drawn_per_width_with_poisson_intervals(unblinded):
    counts = BINNINGS["ht"].fill(unblinded.signal_regions["signal"].observed).values
    bars, points = plots.fit_observable(unblinded).axes[0].lines
    widths = np.diff(BINNINGS["ht"].edges) / 100
    np.testing.assert_allclose(points.get_ydata() * widths, counts)
    low, high, _ = bars.get_ydata().reshape(-1, 3).T * widths
    np.testing.assert_allclose([stats.poisson.sf(counts - 1, low), stats.poisson.cdf(counts, high)], 0.158655, 1e-5)


def test_bins_outside_a_selection_have_no_points_and_the_title_names_it(unblinded):
    figure = plots.fit_observable(
        replace(unblinded.select("ht < 800"), record={"category": "forward"}).select("ht > 0")
    )
    assert np.isfinite(figure.axes[0].lines[1].get_xdata()).tolist() == [True] * 3 + [False] * 3
    assert "forward, nj ≥ 9, eta ≥ 2, ht > 0 (unblinded)" in texts(figure)


def test_an_excess_beyond_the_ratio_pad_is_marked():
    lower = plots.fit_observable(build(unblind=True, signal=2000)).axes[1]
    assert [line.get_xdata().tolist() for line in lower.lines if line.get_marker() == "^"] == [[900]]


def test_the_band_is_that_of_the_total_background(blind):
    """The subtracted background's normalisation moves the prediction against it."""
    predicted = blind.templates["signal"]["ht"]
    top = blind.signal_regions["signal"].background_templates(BINNINGS["ht"])["top"]
    (shared,) = top.shifts()
    variance = predicted.errors() ** 2 + top.errors() ** 2 + 2 * predicted.shifts()[shared] * top.shifts()[shared]
    shape, total = plots.fit_observable(blind).axes[1].patches
    np.testing.assert_allclose(total.get_data().values - 1, np.sqrt(variance) / (predicted.values + top.values))
    assert (bool(shape.get_hatch()), bool(total.get_hatch())) == (False, True)


def test_signals_are_of_the_user_s_choice(blind):
    def drawn(figure):
        return [name.split()[0] for name in legend(figure) if name.startswith("x")]

    assert drawn(plots.fit_observable(blind)) == ["x700", "x1100", "x1500"]
    assert drawn(plots.fit_observable(replace(blind, chosen_signals=("x900",)))) == ["x900"]
    assert drawn(plots.signal_region(blind, signals=["x1300", "x700"])) == ["x1300", "x700"]
    with pytest.raises(InputError, match="Did you mean 'x900'"):
        plots.fit_observable(blind, signals=["x90"])


def test_a_bin_of_one_integer_is_named_by_it(blind):
    titles = [axes.get_title("left") for axes in plots.region_grid(blind, "ht").axes[::2]]
    assert titles[:3] == ["nj = 7, 1 ≤ eta < 2", "nj = 8, 1 ≤ eta < 2", "nj ≥ 9, 1 ≤ eta < 2"]
    assert region_text(blind, "7 ≤ nj < 9; -1.5 ≤ nj < -0.5") == "7 ≤ nj < 9; nj = -1"


def test_ticks_and_their_offset_tell_large_values_apart(blind):
    figure = plots.fit_observable(replace(blind, observable="time"))
    figure.draw_without_rendering()
    axis = figure.axes[1].xaxis
    offset, *labels = (float(each.get_text().replace("−", "-")) for each in (axis.offsetText, *axis.get_ticklabels()))
    assert (offset + np.array(labels)).tolist() == axis.get_ticklocs().tolist()


def test_two_dimensions_show_their_slices_and_the_inner_edges(blind):
    figure = plots.fit_observable(replace(blind, observable="both"))
    assert {"early", "late", "Events / bin"} <= set(texts(figure))
    ticks = [(tick.get_position()[0], tick.get_text()) for tick in figure.axes[1].get_xticklabels()]
    assert ticks == [(1, "600"), (2, "800"), (4, "600"), (5, "800")]
    assert Axis.of(BINNINGS["both"]).binning.unrolled == BINNINGS["both"].unrolled


@pytest.mark.parametrize("text", ["$x^$", r"$\nosuch$ [$]", "50% & $5", "_hidden", "$" + "{" * 400 + "$", "a$b$c$"])
def test_any_text_is_drawn_as_typed(blind, text):
    region = blind.signal_regions["signal"]
    result = replace(
        blind,
        binnings={"ht": replace(BINNINGS["ht"], label=text)},
        signal_regions={"signal": replace(region, backgrounds={text: region.backgrounds["top"]})},
        label=Label(text),
    )
    shown = [each.replace(r"\$", "$") for each in texts(plots.fit_observable(result))]
    assert shown.count(text) >= 2  # the axis and the legend


@pytest.mark.parametrize(("bottom", "top"), [(0.51, 1.9), (0.11, 9.9), (2.1, 22), (1.1e-7, 1.2e-5), (0.3, 1e9)])
def test_a_log_axis_has_at_least_two_labels(bottom, top):
    _, (axes,) = panels()
    log_axis(axes, bottom, top)
    assert 2 <= sum(bottom <= tick <= top for tick in axes.get_yticks()) <= 8


def scan(*names, **parameters):
    def about(rank):
        return About(parameters={key: values[rank] for key, values in parameters.items()})

    return {
        name: Measurement(0, 1, 2 + rank, (1, 1.5, 2, 3, 4), (name,), False, about=about(rank))
        for rank, name in enumerate(names)
    }


def test_a_scan_is_laid_out_by_its_parameters_or_else_by_its_names():
    (axes,) = plots.limit_scan(scan("zp1p5", "zp0p75", "zp3")).axes
    assert axes.lines[0].get_xydata().tolist() == [[0.75, 3], [1.5, 2], [3, 4]]
    grid = scan(*"abcdef", mass=[1.0, 2.0, 3.0] * 2, width=[0.1] * 3 + [0.3] * 3)
    assert [axes.get_title("left") for axes in plots.limit_scan(grid).axes] == ["width = 0.1", "width = 0.3"]
    assert [axes.get_xlabel() for axes in plots.limit_scan(grid, "width").axes] == ["width"] * 3
    (axes,) = plots.limit_scan(scan("ggF", "VBF")).axes
    assert [tick.get_text() for tick in axes.get_yticklabels()] == ["ggF", "VBF"]


def test_a_scan_in_which_no_signal_has_a_limit_is_still_drawn():
    none = {name: replace(each, limit=np.inf, expected_limits=(np.inf,) * 5) for name, each in scan("a1", "a2").items()}
    assert legend(plots.limit_scan(none))[0] == "Expected"
    assert "a1" in texts(plots.limit_scan({"a1": none["a1"]}))
