"""One package for each way to predict a background. Importing them loads their settings alone."""

from typing import TypeVar

from coffea_abcdnn.core.errors import InputError, suggest
from coffea_abcdnn.methods.abcd.method import Abcd
from coffea_abcdnn.methods.abcdnn.method import Abcdnn
from coffea_abcdnn.methods.grid import GridMethod
from coffea_abcdnn.methods.mixing.method import Mixing
from coffea_abcdnn.methods.protocol import CategoryOutcome, Method, Outcome

__all__ = ["DEFAULT", "CategoryOutcome", "GridMethod", "Method", "Outcome", "method_named", "register_method"]

M = TypeVar("M", bound=Method)

DEFAULT = "abcdnn"
_METHODS: dict[str, type[Method]] = {"abcd": Abcd, "abcdnn": Abcdnn, "mixing": Mixing}


def register_method(method: type[M]) -> type[M]:
    """Let configs name a method of your own.

    Args:
        method: A subclass of `Method`, with a default for `name` in lower case.

    Returns:
        The same class, so that this serves as a decorator.
    """
    _METHODS[method.model_fields["name"].default] = method
    return method


def method_named(name: str) -> type[Method]:
    """The method that a config calls `name`."""
    if name not in _METHODS:
        raise InputError(
            f"{'Unknown method ' + repr(name) if name else 'It needs a `name`'}. {suggest(name, _METHODS)}"
        )
    return _METHODS[name]
