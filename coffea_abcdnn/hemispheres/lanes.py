"""Sixteen numbers at a time, for compiled code.

numba vectorises neither loops this short nor a minimum that is carried between them, so the
neighbour search states its vectors itself. LLVM lowers them to whatever the processor has.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.extending import models, register_model

__all__ = [
    "WIDTH",
    "add",
    "any_less",
    "load",
    "maximum",
    "minimum",
    "pack",
    "splat",
    "square",
    "store",
    "subtract",
    "unless_equal",
]

WIDTH = 16

intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


def _row(context: Any, builder: Any, array: Any, args: Any) -> Any:
    """A pointer to one row of a contiguous (rows, WIDTH) array."""
    data = context.make_array(array)(context, builder, args[0]).data
    return builder.gep(builder.bitcast(data, context.get_value_type(_Lanes(array.dtype)).as_pointer()), [args[1]])


def _less(builder: Any, a: Any, b: Any) -> Any:
    whole = isinstance(a.type.element, ir.IntType)
    return builder.icmp_signed("<", a, b) if whole else builder.fcmp_ordered("<", a, b)


def _binary(operation: Callable[[Any, Any, Any], Any]) -> Any:
    def typed(_: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda context, builder, signature, args: operation(builder, *args)

    return intrinsic(typed)


add = _binary(lambda builder, a, b: builder.fadd(a, b))
subtract = _binary(lambda builder, a, b: builder.fsub(a, b))
minimum = _binary(lambda builder, a, b: builder.select(_less(builder, a, b), a, b))
maximum = _binary(lambda builder, a, b: builder.select(_less(builder, a, b), b, a))


@intrinsic
def square(_: Any, a: Any) -> Any:
    return a(a), lambda context, builder, signature, args: builder.fmul(args[0], args[0])


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_row(context, builder, array, args), align=4)

    return _Lanes(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, row: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _row(context, builder, array, args), align=4)

    return types.void(array, types.intp, _Lanes(array.dtype)), generate


def _repeated(builder: Any, value: Any) -> Any:
    blank = ir.Constant(ir.VectorType(value.type, WIDTH), None)
    first = builder.insert_element(blank, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None))


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The same number in every lane."""
    return _Lanes(value)(value), lambda context, builder, signature, args: _repeated(builder, args[0])


@intrinsic
def any_less(_: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(_less(builder, *args), ir.IntType(WIDTH))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(a, b), generate


@intrinsic
def pack(_: Any, distances: Any, label: Any) -> Any:
    """Integers that order as (distance, label) does: the bits of a float32 ≥ 0 above a 32-bit label."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow, wide = (ir.VectorType(ir.IntType(bits), WIDTH) for bits in (32, 64))
        high = builder.shl(builder.zext(builder.bitcast(args[0], narrow), wide), ir.Constant(wide, [32] * WIDTH))
        return builder.or_(high, _repeated(builder, args[1]))

    return _Lanes(types.int64)(_Lanes(types.float32), types.int64), generate


@intrinsic
def unless_equal(_: Any, values: Any, a: Any, b: Any, otherwise: Any) -> Any:
    """`values` in the lanes where the integers `a` and `b` differ, and `otherwise` in the rest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.icmp_unsigned("==", args[1], args[2]), args[3], args[0])

    return values(values, a, b, otherwise), generate
