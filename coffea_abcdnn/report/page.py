"""report.html, its figures as PDF, and the view in a notebook."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from coffea_abcdnn import plots, storage
from coffea_abcdnn.plots.style import styled
from coffea_abcdnn.report.summary import summary
from coffea_abcdnn.report.tables import budget_tables, closure_tables, control_table, yield_table
from coffea_abcdnn.validation import Assessment
from coffea_abcdnn.validation.assessment import region_title

__all__ = ["notebook_view", "write_report"]

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("coffea_abcdnn.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}  # so that equal results give equal files


@dataclass(frozen=True)
class _Image:
    source: str
    inches: float
    caption: str
    file: str = ""


def write_report(result: Assessment, folder: Path) -> None:
    images: dict[str, list[_Image]] = {}
    for section, stem, caption, figure in _figures(result):
        file = f"figures/{storage.file_name(stem)}.pdf"
        storage.write_bytes(folder / file, _rendered(figure, "pdf"))
        images.setdefault(section, []).append(_image(figure, caption, file))
    record = {**result.record, **{key: value for key, value in summary(result).items() if key == "diagnostics"}}
    shown = {key: _as_text(value) for key, value in record.items() if key != "method"}
    page = _render("report.html", result, images=images, record=shown, controls=control_table(result))
    storage.write_bytes(folder / "report.html", page.encode())


def notebook_view(result: Assessment) -> str:
    images = [
        _image(plots.signal_region(result, name), f"Prediction: {region_title(name)}.")
        for name in result.signal_regions
    ]
    return _render("notebook.html", result, images=images)


def _render(template: str, result: Assessment, **content: Any) -> str:
    tables = {
        "yields": yield_table(result),
        "budgets": list(budget_tables(result)),
        "closures": list(closure_tables(result)),
    }
    return _TEMPLATES.get_template(template).render(result=result, **tables, **content)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=str)


@styled
def _rendered(figure: Figure, kind: str) -> bytes:
    figure.savefig(content := BytesIO(), format=kind, metadata=_UNDATED[kind])
    return content.getvalue()


def _image(figure: Figure, caption: str, file: str = "") -> _Image:
    source = "data:image/svg+xml;base64," + base64.b64encode(_rendered(figure, "svg")).decode()
    return _Image(source, figure.get_figwidth(), caption, file)


def _figures(result: Assessment) -> Iterator[tuple[str, str, str, Figure]]:
    """Each figure's section, file name and caption. One at a time, to bound the memory."""
    for name in result.signal_regions:
        caption = f"Prediction: {region_title(name)}. Outer bins hold the overflow."
        yield "signal", f"prediction_{name}", caption, plots.signal_region(result, name)
        caption = f"The relative uncertainty of each bin, by source: {region_title(name)}."
        yield "signal", f"uncertainty_{name}", caption, plots.uncertainties(result, name)
    for number, held in enumerate(result.held_out, 1):
        if held.has_shape:
            caption = (
                f"{held.closure.region}: the data, and their prediction scaled to them. "
                "The band is the uncertainty of the shape, before any widening."
            )
            yield "validation", f"closure_{number}", caption, plots.closure(result, held.closure.region)
    if len(result.binnings) > 1:
        caption = "Correlation coefficients, with each feature's tails clipped at 2.5 standard widths."
        yield "validation", "correlations", caption, plots.correlations(result)
    if result.control_regions:
        if result.control_regions[0].signals:
            caption = "Each signal as a share of each control region's data. The prediction absorbs what is there."
            yield "controls", "contamination", caption, plots.contamination(result)
        for feature in result.binnings:
            caption = f"{feature} by region. In control regions the model and its source are scaled to the data."
            yield "controls", f"regions_{feature}", caption, plots.region_grid(result, feature)
    for stem, caption, figure in plots.method_figures(result.estimate.diagnostics, result):
        yield "method", stem, caption, figure
