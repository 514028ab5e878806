"""Arithmetic and cuts on columns, as people type them: `ht + met`, `200 < ht < 800 and abs(eta) < 1`."""

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from coffea_abcdnn.core.columns import Array, column, length
from coffea_abcdnn.core.errors import InputError

__all__ = ["Expression"]

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.float_power,
    ast.Mod: np.mod,
    ast.USub: np.negative,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Not: np.logical_not,
    ast.Invert: np.logical_not,
}
_FUNCTIONS = {
    name: getattr(np, {"min": "minimum", "max": "maximum"}.get(name, name))
    for name in "abs sqrt exp log log10 sin cos tan sinh cosh tanh arctan2 hypot min max where".split()  # noqa: SIM905
}


@dataclass(frozen=True)
class Expression:
    """A formula in the names of columns. It is never run as Python.

    Args:
        text: Numbers, columns, `+ - * / ** %`, comparisons, `and or not` (or `& | ~`), and numpy's usual functions.
    """

    text: str

    def __post_init__(self) -> None:
        self.names  # noqa: B018 (finding them checks the formula)

    @property
    def names(self) -> set[str]:
        """The columns that it uses."""
        found: set[str] = set()
        self._value(self._tree(), lambda name: found.add(name) or np.ones(0))  # type: ignore[func-returns-value]
        return found

    def __call__(self, table: Mapping[str, Array]) -> Array:
        """Its value for each event of `table`."""
        with np.errstate(all="ignore"):
            return np.array(np.broadcast_to(self._value(self._tree(), functools.partial(column, table)), length(table)))

    def _tree(self) -> ast.expr:
        # As words, & and | bind more loosely than comparisons, which is what a cut means by them.
        words = self.text.replace("&&", "&").replace("||", "|").replace("&", " and ").replace("|", " or ")
        try:
            return ast.parse(words.replace("≥", ">=").replace("≤", "<=").strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError) as error:
            raise InputError(f"{self.text!r} is no formula: {getattr(error, 'msg', error)}.") from None

    def _value(self, node: ast.expr, look_up: Callable[[str], Array]) -> Any:
        def value(child: ast.expr) -> Any:
            return self._value(child, look_up)

        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name() | ast.Attribute():
                return look_up(ast.unparse(node))
            case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
                return _OPERATORS[type(operator)](value(operand))
            case ast.BinOp(left=left, op=arithmetic, right=right) if type(arithmetic) in _OPERATORS:
                # In floating point, since a difference of unsigned counts would wrap around.
                return _OPERATORS[type(arithmetic)](value(left) * 1.0, value(right))
            case ast.BoolOp(op=logic, values=parts):
                return functools.reduce(_OPERATORS[type(logic)], map(value, parts))
            case ast.Compare(left=left, ops=tests, comparators=rest) if all(type(t) in _OPERATORS for t in tests):
                sides = [value(each) for each in (left, *rest)]
                results = (_OPERATORS[type(test)](*sides[at : at + 2]) for at, test in enumerate(tests))
                return functools.reduce(np.logical_and, results)
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
                if len(arguments) == getattr(_FUNCTIONS[name], "nin", 3):
                    return _FUNCTIONS[name](*map(value, arguments))
        raise InputError(
            f"{self.text!r}: a formula cannot hold {ast.unparse(node)!r}. Functions: {', '.join(_FUNCTIONS)}."
        )
