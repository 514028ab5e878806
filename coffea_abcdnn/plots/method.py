"""The figures that belong to one method."""

from collections.abc import Iterator
from functools import singledispatch

from matplotlib.figure import Figure

from coffea_abcdnn.validation import Assessment

__all__ = ["CaptionedFigure", "method_figures"]

CaptionedFigure = tuple[str, str, Figure]
"""A file name without its ending, a caption, and the figure."""


@singledispatch
def method_figures(diagnostics: object, result: Assessment) -> Iterator[CaptionedFigure]:
    """The figures of the report's section on the method, chosen by the type of its diagnostics.

    A method adds its own by decorating a generator with `@method_figures.register(ItsDiagnostics)`.

    Args:
        diagnostics: What the method left in `result.estimate.diagnostics`.
        result: The run's result.

    Returns:
        Each figure's file name, its caption and the figure. Nothing for a type that is not registered.
    """
    return iter(())
