"""Each name in the API reference explains all its parameters and what it returns, in Google's style."""

import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path

import griffe
import pytest

from coffea_abcdnn.config.base import Section

PAGES = sorted(Path(__file__).parents[1].glob("docs/api/*.md"))
LISTED = [name for page in PAGES for name in re.findall(r"^::: (\S+)", page.read_text(), re.M)]


def members(cls):
    """Its public methods and properties, with those that it inherits from this package."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        function = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
        function = getattr(function, "__func__", function)
        if (
            not name.startswith("_")
            and inspect.isfunction(function)
            and function.__module__.startswith("coffea_abcdnn")
        ):
            yield function.__qualname__, member if isinstance(member, property | cached_property) else function


def public():
    found = {}
    for listed in map(pkgutil.resolve_name, LISTED):
        for each in [getattr(listed, name) for name in listed.__all__] if inspect.ismodule(listed) else [listed]:
            if inspect.isclass(each) or inspect.isfunction(each):
                found[f"{each.__module__}.{each.__qualname__}"] = each
            if inspect.isclass(each):
                found |= members(each)
    return found


def unexplained(thing):
    """What the docstring leaves out, or names though it does not exist."""
    text = inspect.cleandoc((inspect.getdoc(thing) if inspect.isfunction(thing) else thing.__doc__) or "")
    if not text or text.startswith(f"{getattr(thing, '__name__', '')}("):  # the one that a dataclass makes up
        return ["a docstring"]
    if isinstance(thing, property | cached_property):
        return []
    if inspect.isclass(thing) and issubclass(thing, Exception | Section):  # docs/config.md has a config's keys
        return []
    sections = {each.kind.value: each.value for each in griffe.Docstring(text).parse("google", warnings=False)}
    arguments, attributes = (
        {each.name.lstrip("*") for each in sections.get(kind, ())} for kind in ("parameters", "attributes")
    )
    signature = inspect.signature(thing)
    bound = inspect.isfunction(thing) and "." in thing.__qualname__ and {"self", "cls"} & signature.parameters.keys()
    parameters = {name for name in signature.parameters if not name.startswith("_")} - (bound or set())
    faults = sorted(parameters - arguments - attributes) + [f"no parameter {name}" for name in arguments - parameters]
    returns = not inspect.isclass(thing) and signature.return_annotation not in (None, "None")
    return faults + ["the return value"] * (returns and not {"returns", "yields"} & sections.keys())


def test_every_public_name_explains_itself():
    names = public()
    assert {"coffea_abcdnn.fit.inference.limits", "Result.hist", "Assessment.passed"} <= names.keys()
    assert {name: faults for name, each in names.items() if (faults := unexplained(each))} == {}


@pytest.mark.parametrize(
    ("text", "faults"),
    [
        (None, ["a docstring"]),
        ("Add `a` to `b`.", ["a", "b", "the return value"]),
        ("Add.\n\nArgs:\n    a: One.\n    c: Another.\n\nReturns:\n    The sum.", ["b", "no parameter c"]),
        ("Add.\n\nArgs:\n    a: One.\n    b: Another.\n\nReturns:\n    The sum.", []),
    ],
)
def test_the_check_finds_what_is_missing(text, faults):
    def add(a, *b) -> int: ...

    add.__doc__ = text
    assert unexplained(add) == faults
