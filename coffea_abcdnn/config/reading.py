"""YAML as people type it, and errors that name the key."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.storage import read_bytes

__all__ = ["explain", "read_yaml"]

MAX_BYTES = 10_000_000


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: 1e-3 is a number, 010 is not octal, and a column may be called `no`."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?|[-+]?\.(inf|Inf|INF)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)


def read_yaml(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than a config may be ({MAX_BYTES // 10**6} MB).")
    try:
        return yaml.load(read_bytes(path), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        if "escape" in str(error.problem) + str(error.context):
            hint = " Put text with a backslash in single quotes."
        if "block scalar" in str(error.context) or "'>'" in str(error.problem):
            hint = " Put text that starts with > in quotes, as '>= 3'."
        if error.problem_mark and "\xa0" in (error.problem_mark.buffer or ""):
            hint += " The file holds no-break spaces: replace them with plain ones."
        raise InputError(f"{path}{line}: {error.problem}.{hint}") from error
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.position}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a config: {error}") from error


def explain(error: ValidationError, source: str) -> InputError:
    problems: dict[str, str] = {}
    for problem in error.errors():
        # Pydantic adds the alternative of a union that it tried, as "list[float]", to the location.
        keys = [str(key) for key in problem["loc"] if not re.search(r"\[|^(int|float|str|constrained-\w+)$", str(key))]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            message = "This key is required."
        elif problem["type"] in ("model_type", "dict_type", "model_attributes_type"):
            message = "Expected lines of `key: value`, with a space after each colon."
        elif problem["type"] != "value_error" and isinstance(problem["input"], str | int | float):
            message += f", not {str(problem['input'])[:60]!r}."
        problems.setdefault(".".join(keys), message)
    lines = [f"{source}: {key}: {message}" if key else f"{source}: {message}" for key, message in problems.items()]
    return InputError("\n".join(lines[:5]))
