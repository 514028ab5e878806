"""The one way in which this package compiles a function."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

__all__ = ["compiled"]

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Compile on first use. Without the GIL, so that a dask worker keeps answering its scheduler."""
    try:
        return cast("F", numba.njit(nogil=True, error_model="numpy", cache=True)(function))
    except RuntimeError:  # a read-only install with no writable home has nowhere to cache
        return cast("F", numba.njit(nogil=True, error_model="numpy")(function))
