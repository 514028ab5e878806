"""The tables that the terminal, the notebook and the page share, as text."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from coffea_abcdnn.core.nuisance import source_label
from coffea_abcdnn.plots.checks import contaminating
from coffea_abcdnn.plots.labels import region_text
from coffea_abcdnn.report.summary import summary, with_error
from coffea_abcdnn.validation import Assessment
from coffea_abcdnn.validation.assessment import region_title
from coffea_abcdnn.validation.verdict import p_text

__all__ = ["Table", "budget_tables", "closure_tables", "control_table", "count_text", "yield_table"]


@dataclass(frozen=True)
class Table:
    """A table of text.

    Attributes:
        title: Its caption.
        header: The columns' names.
        rows: The cells. The first of each names its row.
        alarming: The rows that stand out.
        words: How many of the first columns hold words. The others hold numbers.
        links: By row, the relative path that its name leads to.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    alarming: Sequence[int] = ()
    words: int = 1
    links: Mapping[int, str] = field(default_factory=dict)


def count_text(value: float) -> str:
    """Write a number of events.

    Args:
        value: A count or a sum of weights.

    Returns:
        Whole events, or three digits of a sum below 100.
    """
    return f"{value:,.0f}" if abs(value) >= 100 or value == round(value) else f"{value:.3g}"


def yield_table(result: Assessment) -> Table:
    """List the events of each signal region.

    Args:
        result: A run's result.

    Returns:
        The backgrounds with their total, the signals, and once unblinded the data with their p-values.
    """
    regions = summary(result)["signal_regions"]
    columns = list(regions.values())

    def estimated(title: str, key: str) -> list[str]:
        return [title, *(with_error(each[key]["value"], each[key]["error"]) for each in columns)]

    def simulated(group: str, role: str) -> Iterator[list[str]]:
        for name in dict.fromkeys(name for each in columns for name in each[group]):
            yield [f"{name} ({role})", *(count_text(each[group].get(name, 0)) for each in columns)]

    fixed = list(simulated("backgrounds", "fixed"))
    rows = [estimated("Prediction", "yield"), *fixed]
    if fixed or not result.blind:
        rows.append(estimated("Total background", "total_background"))
    rows += simulated("signals", "signal")
    rows.append(["Data", *(count_text(each["observed"]) if "observed" in each else "blind" for each in columns)])
    for test in ("yield", "spectrum"):
        p_values = [each.get("p_values", {}).get(test) for each in columns]
        if any(each is not None for each in p_values):
            rows.append([f"p-value of the {test}", *("–" if each is None else p_text(each) for each in p_values)])
    titles = [
        region_title(name) + f" ({region_text(result, '; '.join(each['cells']))})" * (len(each["cells"]) == 1)
        for name, each in regions.items()
    ]
    return Table("Yields", ["Events", *titles], rows)


def budget_tables(result: Assessment) -> Iterator[Table]:
    """List each source's relative effect on the yield and on each feature's shape.

    Args:
        result: A run's result.

    Yields:
        A table for each signal region.
    """
    regions = summary(result)["signal_regions"]
    for name, region in regions.items():
        rates: dict[str, float] = {}
        for nuisance, rate in result.predictions[name].total.rates.items():
            rates[nuisance.source] = math.hypot(rates.get(nuisance.source, 0), rate.relative)
        columns = [{**rates, "total": math.hypot(*rates.values())}, *region["shape_errors"].values()]
        sources = dict.fromkeys(source for column in columns for source in column if source != "total")
        rows = [
            [source_label(source), *(f"{column[source]:.1%}" if column.get(source) else "–" for column in columns)]
            for source in (*sources, "total")
        ]
        title = "Uncertainty" + (f" in {name}" if len(regions) > 1 else "")
        yield Table(title, ["Source", "yield", *region["shape_errors"]], rows)


def closure_tables(result: Assessment, *, brief: bool = False) -> Iterator[Table]:
    """List the closure tests.

    Args:
        result: A run's result.
        brief: Whether to keep only the least likely of a region's correlations.

    Yields:
        A table for each held-out region.
    """
    validation = result.validation
    for region, group in itertools.groupby(validation.checks, lambda check: check.region):
        checks = list(group)
        pairs = sorted((check for check in checks if check.kind == "correlation"), key=lambda check: check.p_value)
        checks = [check for check in checks if not (brief and check in pairs[1:])]
        failed = [index for index, check in enumerate(checks) if validation.fails(check)]
        rows = [
            [check.subject, check.difference, p_text(check.p_value), "FAIL" if index in failed else "ok"]
            for index, check in enumerate(checks)
        ]
        yield Table(
            f"Closure in {region_text(result, region)}", ["Test", "Difference", "p-value", "Result"], rows, failed
        )


def control_table(result: Assessment) -> Table:
    """List the events of each control region.

    Args:
        result: A run's result.

    Returns:
        The data, the fixed backgrounds, and the share of the signals that the figures show and of the largest.
    """
    regions = result.control_regions
    fixed = any(region.background for region in regions)
    signals = contaminating(result)
    header = ["Region", "Data", *["Fixed backgrounds"] * fixed, *(f"{name} / data at its peak" for name in signals)]
    rows = [
        [region_text(result, region.label), count_text(region.data), *[count_text(region.background)] * fixed]
        + [_share_text(region.contamination[name]) for name in signals]
        for region in regions
    ]
    return Table("Control regions", header, rows)


def _share_text(share: float) -> str:
    return f"{100 * share:.2g}%" if abs(share) < 0.1 else f"{share:.0%}"
