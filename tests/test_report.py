"""The numbers and the page of one result."""

import html
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import integrate, stats
from test_plots import build

from coffea_abcdnn.core.nuisance import OWN_DATA, Nuisance, Rate
from coffea_abcdnn.core.template import Template
from coffea_abcdnn.report.agreement import agreement, count_p_value, spectrum_p_value
from coffea_abcdnn.report.page import write_report
from coffea_abcdnn.report.tables import yield_table


@pytest.mark.parametrize(("count", "mean", "error"), [(0, 3, 1), (9, 3, 1), (1200, 1000, 80), (30, 50, 5)])
def test_the_p_value_of_a_count_is_poisson_s_averaged_over_the_background(count, mean, error):
    prior = stats.gamma(mean**2 / error**2, scale=error**2 / mean)
    tail = (lambda b: stats.poisson.sf(count - 1, b)) if count > mean else (lambda b: stats.poisson.cdf(count, b))
    expected, _ = integrate.quad(lambda b: tail(b) * prior.pdf(b), *prior.interval(1 - 1e-12))
    assert count_p_value(count, mean, error) == pytest.approx(2 * expected, rel=1e-5)
    assert count_p_value(count, mean, 0) == pytest.approx(2 * tail(mean))


def test_the_p_value_of_a_spectrum_is_uniform_with_a_sparse_tail_and_a_shared_error():
    random, values = np.random.default_rng(0), 900 * np.exp(-np.arange(12.0))
    background = Template(
        np.arange(13.0), values, (0.03 * values) ** 2, rates={Nuisance.systematic("a"): Rate.symmetric(0.05)}
    )
    toys = random.poisson(random.multivariate_normal(values, background.covariance(), 600))
    assert stats.kstest([spectrum_p_value(toy, background) for toy in toys], "uniform").pvalue > 0.01
    assert spectrum_p_value(toys[0], background.scaled(0.01)) is None


def test_an_unblinded_result_gives_the_total_background_and_the_data_s_p_values():
    quiet, bump = (build(unblind=True, signal=signal) for signal in (0, 400))
    region = quiet.summary()["signal_regions"]["signal"]
    total, top = region["total_background"], region["backgrounds"]["top"]
    assert total["value"] == pytest.approx(region["yield"]["value"] + top)
    # What is subtracted too much in the control regions comes back in the signal region.
    cancelled = 2 * 0.1 * top * region["yield"]["value"] * region["yield"]["relative_errors"]["norm_top"]
    assert cancelled < 0
    assert total["error"] ** 2 == pytest.approx(
        region["yield"]["error"] ** 2 + (0.1 * top) ** 2 + 0.5 * top + cancelled
    )
    assert min(region["p_values"].values()) > 0.01
    assert bump.summary()["signal_regions"]["signal"]["p_values"]["spectrum"] < 1e-4
    rows = [row[0] for row in yield_table(quiet).rows]
    assert rows[2] == "Total background"
    assert rows[-3:] == ["Data", "p-value of the yield", "p-value of the spectrum"]


def test_noise_that_is_shared_with_the_data_widens_the_error_but_no_test():
    result = build(unblind=True)
    total, templates = result.findings.totals["signal"], result.templates["signal"]
    rates = {**total.rates, OWN_DATA: Rate.symmetric(0.5)}
    widened = {"signal": {name: replace(each, rates=rates) for name, each in templates.items()}}
    findings = replace(result.findings, totals={"signal": replace(total, rates=rates)}, templates=widened)
    before, after = agreement(result, "signal"), agreement(replace(result, stored_findings=findings), "signal")
    assert after.error == pytest.approx(np.hypot(before.error, 0.5 * total.value))
    assert (after.yield_p_value, after.spectrum_p_value) == pytest.approx(
        (before.yield_p_value, before.spectrum_p_value)
    )


@dataclass
class Unknown:
    summary: str = "no method"


@pytest.mark.parametrize("diagnostics", [None, Unknown()])
def test_a_method_that_the_report_does_not_know_gets_all_but_a_section_of_its_own(tmp_path, diagnostics):
    result = build(unblind=False)
    estimate = replace(result.estimate, diagnostics=diagnostics, closures=())
    write_report(
        replace(result, estimate=estimate, control_regions=(), regions=None, record={"method": "mine"}), tmp_path
    )
    page = html.unescape((tmp_path / "report.html").read_text())
    assert re.findall('<section id="(.*?)"', page) == ["signal", "fit", "validation"]
    assert "Method: mine." in page
    assert "Validation: not validated" in page
    assert "p-value" not in page
