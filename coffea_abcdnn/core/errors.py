"""The one exception that users are meant to see."""

import difflib
from collections.abc import Iterable

__all__ = ["InputError", "suggest"]


class InputError(ValueError):
    """Something that the user can fix. The command line prints it without a traceback."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists the first few."""
    names = sorted(map(str, known))
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {close[0]!r}?"
    more = ", ..." if len(names) > 12 else ""
    return f"Known: {', '.join(names[:12]) or 'none'}{more}."
