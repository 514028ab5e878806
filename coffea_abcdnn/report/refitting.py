"""A report's section on the fit, which must not outlive the workspaces that it was made from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from coffea_abcdnn import storage
from coffea_abcdnn.fit.export import FIT_FILES
from coffea_abcdnn.storage.publishing import publish, publisher

__all__ = ["replacing_fit", "with_fit_section"]

_SECTION = re.compile(r'<section id="fit">.*?</section>|(?=</main>)|\Z', re.S)  # a report of format 1 has none
_REPLACED = (
    '<section id="fit"><h2>Fit</h2><p>The fit was written anew. Run <code>abcdnn limit</code> again.</p></section>'
)


def with_fit_section(page: str, section: str) -> bytes:
    """A report's `page`, with this `section` on the fit."""
    return _SECTION.sub(lambda _: section, page, 1).encode()


@contextmanager
def replacing_fit(folder: storage.Location) -> Iterator[Path]:
    """An empty folder, whose files replace the fit in `folder`. Any limits go, from the report too."""
    path = Path(folder).expanduser().resolve()
    with publish(folder, FIT_FILES) as staging:
        yield staging
        # A run has its fit in fit/, and a combination beside its report.
        home, staged = (path.parent, staging.parent) if path.name == "fit" else (path, staging)
        if (report := home / "report.html").is_file() and publisher(report) and publisher(home / "fit/limits.json"):
            storage.write_bytes(staged / report.name, with_fit_section(report.read_text("utf-8"), _REPLACED))
