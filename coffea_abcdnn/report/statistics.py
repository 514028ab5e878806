"""The limits and the reviews of a folder's fits, as tables, as JSON and as a section of its report."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.console import Group
from rich.text import Text

from coffea_abcdnn import plots, storage
from coffea_abcdnn.core.nuisance import source_label
from coffea_abcdnn.fit import Measurement, Review
from coffea_abcdnn.fit.about import joint_remarks
from coffea_abcdnn.fit.inference import PLACEHOLDER_NOTE, limit_text
from coffea_abcdnn.fit.model import PLACEHOLDER
from coffea_abcdnn.plots.scan import cross_section_unit
from coffea_abcdnn.report.rendering import render, saved
from coffea_abcdnn.report.summary import with_error
from coffea_abcdnn.report.tables import Table, count_text
from coffea_abcdnn.report.terminal import rich_table
from coffea_abcdnn.validation.verdict import LEVEL

__all__ = ["Statistics", "fit_section", "limits_record", "statistics_record"]

_MOST_CHANNELS = 12  # panels of one figure


@dataclass(frozen=True)
class Statistics:
    """All that `abcdnn limit` finds. Print it with rich.

    Attributes:
        limits: Each signal hypothesis' strength, limits and significance.
        reviews: The diagnostics of the signals that were examined.
        report: The page that shows them, or None if nothing was written.
    """

    limits: Mapping[str, Measurement]
    reviews: Mapping[str, Review]
    report: Path | None = None

    @property
    def warnings(self) -> list[str]:
        """A sentence for each validation that did not pass."""
        return list(dict.fromkeys(warning for each in self.limits.values() for warning in each.about.warnings))

    @property
    def failed(self) -> bool:
        """Whether any channel failed its validation."""
        return any(one.verdict == "failed" for each in self.limits.values() for one in each.about.validation.values())

    @property
    def notes(self) -> list[str]:
        """What the numbers rest on."""
        notes = joint_remarks({name: each.about for name, each in self.limits.items()})
        blind = any(each.asimov for each in self.limits.values())
        placeholder = any(each.signals == (PLACEHOLDER,) for each in self.limits.values())
        return [
            *["Blind: the fit is to Asimov data, so nothing here is observed."] * blind,
            *[f"The signal is a {PLACEHOLDER}, as {PLACEHOLDER_NOTE}."] * placeholder,
            *notes,
        ]

    def __rich__(self) -> Group:
        first = next(iter(self.limits.values()))
        alone = len(self.limits) == 1
        parts: list[Any] = [Text(first.numbers)] if alone else [rich_table(_limit_table(self.limits, brief=True))]
        goodness = next((each.goodness for each in self.reviews.values()), None)
        if goodness and goodness.p_value is not None:
            parts.append(Text(f"Goodness of the background-only fit: p-value {goodness.text}"))
        parts += map(Text, first.about.remarks if alone else self.notes)
        parts += [Text(warning, "bold red" if self.failed else "yellow") for warning in self.warnings]
        return Group(*parts)


def limits_record(statistics: Statistics) -> dict[str, Any]:
    """Collect the contents of limits.json.

    Args:
        statistics: The fits.

    Returns:
        By signal: `mu`, `error`, `observed` and the five `expected`. None stands for an observed limit that is
        blind, and for any limit that no μ reaches.
    """
    return {
        name: {
            "mu": each.mu,
            "error": _finite(each.error),
            "observed": None if each.asimov else _finite(each.limit),
            "expected": list(map(_finite, each.expected_limits)),
        }
        for name, each in statistics.limits.items()
    }


def statistics_record(statistics: Statistics) -> dict[str, Any]:
    """Collect the contents of statistics.json.

    Args:
        statistics: The fits.

    Returns:
        The warnings, each signal's significances and parameters, and each review's numbers.
    """
    signals = {
        name: {
            "blind": each.asimov,
            "significance": None if each.asimov else each.significance,
            "expected_significance": each.expected_significance,
            "parameters": each.about.parameters,
            "xsec": each.about.xsec,
        }
        for name, each in statistics.limits.items()
    }
    kept = ("goodness", "goodness_with_signal", "pulls", "pulls_with_signal", "impacts", "injected")
    reviews = {
        name: {key: value for key, value in asdict(each).items() if key in kept}
        for name, each in statistics.reviews.items()
    }
    return {"warnings": statistics.warnings, "signals": signals, "reviews": reviews}


def fit_section(statistics: Statistics, folder: Path, against: str | None = None) -> str:
    """Draw the figures of the fits into fit/figures/, and write the report's section on them.

    Args:
        statistics: The fits.
        folder: A staging folder.
        against: The signal parameter to draw the limits against, as for `plots.limit_scan`.

    Returns:
        The section, as HTML.
    """
    caption = "The upper limits. A signal is excluded where its limit is smaller than the value in red."
    scan = saved(plots.limit_scan(statistics.limits, against), caption, folder, "fit/figures/limits.pdf")
    reviews = []
    for name, review in statistics.reviews.items():
        images = [
            saved(figure, caption, folder, f"fit/figures/{storage.file_name(f'{stem}_{name}')}.pdf")
            for stem, caption, figure in _figures(review)
        ]
        reviews.append((name, [_goodness_table(review), _post_fit_table(review)], images, _pull_table(review)))
    content = {"statistics": statistics, "limits": _limit_table(statistics.limits), "scan": [scan], "reviews": reviews}
    return render("statistics.html", content)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _figures(review: Review) -> Iterator[tuple[str, str, Figure]]:
    caption = "After the background-only fit. The band is the post-fit uncertainty of the total background."
    if len(review.channels) <= _MOST_CHANNELS:
        yield "postfit", caption, plots.post_fit(review)
    else:
        yield from ((f"postfit_{name}", caption, plots.post_fit(review, name)) for name in review.channels)
    if review.pulls:
        caption = "The pulls. A bar shorter than the grey band means that the fit constrains that parameter."
        yield "pulls", caption, plots.pulls(review)
    if review.impacts:
        data = "the data" if review.injected is None else "Asimov data with a signal at the expected limit"
        caption = f"The largest impacts on μ, from refits of {data} with each parameter held at ± its post-fit error."
        yield "impacts", caption, plots.impacts(review)


def _limit_table(limits: Mapping[str, Measurement], *, brief: bool = False) -> Table:
    """`brief` leaves out the columns that a terminal has no room for."""
    rows, (unit, per_pb) = [], cross_section_unit(each.about for each in limits.values())
    for name, each in limits.items():
        lowest, low, median, high, highest = map(limit_text, each.expected_limits)
        xsec, seen = 0 if brief else (each.about.xsec or 0) * per_pb, not each.asimov
        cells = {
            "Signal": name,
            "μ" if seen else "μ (Asimov)": each.strength_text,
            "Observed": seen and limit_text(each.limit),
            "Expected": median,
            "68%": f"{low} – {high}",
            "95%": not brief and f"{lowest} – {highest}",
            f"Observed σ [{unit}]": seen and xsec and limit_text(each.limit * xsec),
            f"Expected σ [{unit}]": xsec and limit_text(each.expected_limits[2] * xsec),
            "Z" if brief else "Significance": seen and f"{each.significance:.2f}σ",
            "Expected significance": not (brief and seen) and f"{each.expected_significance:.2f}σ",
        }
        rows.append(cells)
    header = [key for key in rows[0] if any(row.get(key) for row in rows)]
    return Table("Limits on μ at 95% CL", header, [[str(row.get(key) or "–") for key in header] for row in rows])


def _goodness_table(review: Review) -> Table:
    fits = {"Background only": review.goodness, "With signal": review.goodness_with_signal}
    tests = [(name, each, each.p_value) for name, each in fits.items() if each and each.p_value is not None]
    rows = [
        [name, f"{each.deviance:.1f}", str(each.degrees), each.text, f"{each.toys} toys" if each.toys else "χ²"]
        for name, each, _ in tests
    ]
    poor = [row for row, (*_, p_value) in enumerate(tests) if p_value < LEVEL]
    return Table("Goodness of fit (saturated model)", ["Fit", "Deviance", "Degrees", "p-value", "From"], rows, poor)


def _post_fit_table(review: Review) -> Table:
    rows = [
        [
            name,
            count_text(each.prefit.sum()),
            with_error(sum(part.sum() for part in each.backgrounds.values()), each.total_error),
            "blind" if each.data is None else count_text(each.data.sum()),
        ]
        for name, each in review.channels.items()
    ]
    return Table("Total background", ["Channel", "Pre-fit", "Post-fit, without signal", "Data"], rows)


def _pull_table(review: Review) -> Table:
    origins = review.measurement.about.nuisances
    rows = [
        [name, source_label(origins[name].source) if name in origins else "–"]
        + [f"{pull.value:+z.2f} ± {pull.error:.2f}" for pull in (without, review.pulls_with_signal[name])]
        for name, without in review.pulls.items()
    ]
    title = "Pulls" + " (Asimov)" * review.measurement.asimov
    return Table(title, ["Name", "Source", "Background only", "With signal"], rows, words=2)
