"""Figures and templates as text and files."""

import base64
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from coffea_abcdnn import storage
from coffea_abcdnn.plots.style import styled

__all__ = ["REPORT", "Image", "embedded", "render", "saved"]

REPORT = "report.html"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("coffea_abcdnn.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_UNDATED = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}  # so that equal results give equal files


@dataclass(frozen=True)
class Image:
    """A figure inside a page.

    Attributes:
        source: Its SVG, as a data URL. In an `img` element, nothing in it can run.
        inches: Its width.
        caption: What it shows.
        file: The path of its PDF, if it has one.
    """

    source: str
    inches: float
    caption: str
    file: str = ""


def render(template: str, content: dict[str, Any]) -> str:
    """Fill a template of this folder. All text is escaped.

    Args:
        template: Its file name.
        content: Its variables.

    Returns:
        The HTML.
    """
    return _TEMPLATES.get_template(template).render(content)


def embedded(figure: Figure, caption: str, file: str = "") -> Image:
    """Prepare a figure for a page that needs no other file.

    Args:
        figure: The figure.
        caption: What it shows.
        file: The path of its PDF, if it has one.

    Returns:
        What the templates take.
    """
    source = "data:image/svg+xml;base64," + base64.b64encode(_drawn(figure, "svg")).decode()
    return Image(source, figure.get_figwidth(), caption, file)


def saved(figure: Figure, caption: str, folder: Path, file: str) -> Image:
    """Write a figure as PDF, and prepare it for a page.

    Args:
        figure: The figure.
        caption: What it shows.
        folder: The output folder.
        file: The PDF's path in it.

    Returns:
        What the templates take.
    """
    storage.write_bytes(folder / file, _drawn(figure, "pdf"))
    return embedded(figure, caption, file)


@styled
def _drawn(figure: Figure, kind: str) -> bytes:
    figure.savefig(content := BytesIO(), format=kind, metadata=_UNDATED[kind])
    return content.getvalue()
