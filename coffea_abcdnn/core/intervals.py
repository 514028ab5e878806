"""Open bins and ranges as people type them: `3+`, `>= 3`, `< 0.1`, `90 <= mass < 140`."""

import math
import re
from typing import NamedTuple

from coffea_abcdnn.core.errors import InputError

__all__ = ["Interval", "parse_interval"]

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_NAME = r"[A-Za-z_][\w.]*"
_FORMS = (
    rf"(?P<low>{_NUMBER})\+",
    rf"(?:{_NAME})?(?P<above>>=?)(?P<low>{_NUMBER})",
    rf"(?:{_NAME})?(?P<below><=?)(?P<high>{_NUMBER})",
    rf"(?P<low>{_NUMBER})(?P<above><=?){_NAME}(?:(?P<below><=?)(?P<high>{_NUMBER}))?",
)


class Interval(NamedTuple):
    """low ≤ value < high. Either end may be infinite."""

    low: float = -math.inf
    high: float = math.inf


def parse_interval(text: str) -> Interval:
    """Refuses what could mean two things: `> 3` starts at 4 for a count and at 3 for a mass, and `3-4` may hold 4."""
    bare = re.sub(r"\s+", "", text).replace("≥", ">=").replace("≤", "<=").replace("−", "-")
    found = next(filter(None, (re.fullmatch(form, bare) for form in _FORMS)), None)
    if found is None:
        raise InputError(f"{text!r} is no number or range. Write, for example, 3+, '< 0.1' or '90 <= x < 140'.")
    parts = found.groupdict()
    low, high = float(parts.get("low") or -math.inf), float(parts.get("high") or math.inf)
    if (parts.get("above") in (">", "<") and low.is_integer()) or (parts.get("below") == "<=" and high.is_integer()):
        raise InputError(f"{text!r} means one thing for a count and another for a mass. Write it as low <= x < high.")
    if low >= high:
        raise InputError(f"The range {text!r} is empty.")
    return Interval(low, high)
