"""The report of one result: report.html, its figures as PDF, and the view in a notebook."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from coffea_abcdnn import plots, storage
from coffea_abcdnn.plots.labels import region_text
from coffea_abcdnn.plots.non_closure import CAPTION
from coffea_abcdnn.report.rendering import REPORT, Image, embedded, render, saved
from coffea_abcdnn.report.summary import summary
from coffea_abcdnn.report.tables import budget_tables, closure_tables, control_table, yield_table
from coffea_abcdnn.validation import Assessment
from coffea_abcdnn.validation.assessment import region_title

__all__ = ["notebook_view", "write_report"]


def write_report(result: Assessment, folder: Path) -> None:
    """Write report.html and figures/.

    Args:
        result: A run's result.
        folder: A staging folder, for the caller to publish.
    """
    images: dict[str, list[Image]] = {}
    for section, stem, caption, figure in _figures(result):
        images.setdefault(section, []).append(saved(figure, caption, folder, f"figures/{storage.file_name(stem)}.pdf"))
    record = {**result.record, **{key: value for key, value in summary(result).items() if key == "diagnostics"}}
    shown = {key: _as_text(value) for key, value in record.items() if key != "method"}
    content = _tables(result) | {"images": images, "record": shown, "controls": control_table(result)}
    storage.write_bytes(folder / REPORT, render(REPORT, content).encode())


def notebook_view(result: Assessment) -> str:
    """Show a result in a notebook.

    Args:
        result: A run's result.

    Returns:
        HTML with the verdict, the tables and the prediction.
    """
    images = [
        embedded(plots.signal_region(result, name), f"Prediction: {region_title(name)}.")
        for name in result.signal_regions
    ]
    return render("notebook.html", _tables(result) | {"images": images})


def _tables(result: Assessment) -> dict[str, Any]:
    return {
        "result": result,
        "remarks": [region_text(result, remark) for remark in result.remarks],
        "yields": yield_table(result),
        "budgets": list(budget_tables(result)),
        "closures": list(closure_tables(result)),
    }


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False, default=str)


def _figures(result: Assessment) -> Iterator[tuple[str, str, str, Figure]]:
    """Each figure's section, file name and caption. One at a time, to bound the memory."""
    for name in result.signal_regions:
        caption = f"The fitted observable: {region_title(name)}. Outer bins hold the overflow."
        yield "signal", f"observable_{name}", caption, plots.fit_observable(result, name)
        caption = f"Prediction: {region_title(name)}. Outer bins hold the overflow."
        yield "signal", f"prediction_{name}", caption, plots.signal_region(result, name)
        caption = f"The relative uncertainty of each bin, by source: {region_title(name)}."
        yield "signal", f"uncertainty_{name}", caption, plots.uncertainties(result, name)
    for number, held in enumerate(result.held_out, 1):
        if held.has_shape:
            caption = (
                f"{region_text(result, held.closure.region)}: the data, and their prediction scaled to them. "
                "The band is the uncertainty of the shape, before any widening."
            )
            yield "validation", f"closure_{number}", caption, plots.closure(result, held.closure.region)
    if result.pseudo_data:
        yield "validation", "pseudo_data_sets", f"The pseudo-data {CAPTION}", plots.pseudo_data(result)
    if len(result.features) > 1:
        caption = "Correlation coefficients, with each feature's tails clipped at 2.5 standard widths."
        yield "validation", "correlations", caption, plots.correlations(result)
    if result.control_regions:
        if result.control_regions[0].signals:
            caption = (
                "Each signal as a share of the data, where it peaks. The fit takes off what the prediction absorbs."
            )
            yield "controls", "contamination", caption, plots.contamination(result)
        for feature in result.binnings:
            caption = f"{feature} by region. In control regions the model and its source are scaled to the data."
            yield "controls", f"regions_{feature}", caption, plots.region_grid(result, feature)
    for stem, caption, figure in plots.method_figures(result.estimate.diagnostics, result):
        yield "method", stem, caption, figure
