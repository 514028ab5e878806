"""Progress bars, on a terminal or in a notebook only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import Progress

__all__ = ["console", "progress"]


@cache
def console() -> Console:
    """Standard error. Nothing printed to it is read as markup."""
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(label: str | None) -> Iterator[Callable[[float], None]]:
    """A function that takes the fraction done. It shows no counts, which could unblind."""
    shown = label is not None and (console().is_terminal or console().is_jupyter)
    with Progress(console=console(), transient=True, disable=not shown) as bar:
        task = bar.add_task(label or "", total=1.0)
        yield lambda fraction: bar.update(task, completed=fraction)
