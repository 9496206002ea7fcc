"""A Numba type for a few numbers held in registers, with its conversions and operators.

Vectors have ``+ - * / & | ^ << >> < <= > ==``; a scalar on either side is converted to the vector's own type.
"""

import operator
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import lower_builtin, models, register_model, type_callable

INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.count))


def shuffle(builder: Any, value: Any, order: list[int], other: Any = None) -> Any:
    mask = ir.Constant(ir.VectorType(INT32, len(order)), order)
    return builder.shuffle_vector(value, value if other is None else other, mask)


def broadcast(builder: Any, value: Any, count: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, INT32(0))
    return shuffle(builder, single, [0] * count)


def coerce(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """``value``, a scalar or a vector of type ``source``, as a ``target``."""
    if not isinstance(source, Vector):
        return broadcast(builder, context.cast(builder, value, source, target.dtype), target.count)
    old, new = source.dtype, target.dtype
    result = context.get_value_type(target)
    if value.type == result:
        return value
    grows = old == types.boolean or new.bitwidth > old.bitwidth
    signed = getattr(old, "signed", False)
    if isinstance(old, types.Float) and isinstance(new, types.Float):
        cast = builder.fpext if grows else builder.fptrunc
    elif isinstance(old, types.Float):
        cast = builder.fptosi if new.signed else builder.fptoui
    elif isinstance(new, types.Float):
        cast = builder.sitofp if signed else builder.uitofp
    else:
        cast = (builder.sext if signed else builder.zext) if grows else builder.trunc
    return cast(value, result)


def _define_operator(functions: tuple[Any, ...], real: str | None, signed: str, unsigned: str, test: str = "") -> None:
    """Teach Numba an operator, given the builder's method for each kind of lane. ``test`` is a comparison's symbol."""

    def operand_type(a: Any, b: Any) -> Any:
        vector, other = (a, b) if isinstance(a, Vector) else (b, a)
        if isinstance(vector, Vector) and (other == vector or isinstance(other, types.Number)):
            return vector
        return None

    def result_type(a: Any, b: Any) -> Any:
        vector = operand_type(a, b)
        return Vector(types.boolean, vector.count) if test and vector is not None else vector

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = operand_type(*signature.args)
        x, y = (coerce(context, builder, v, t, vector) for v, t in zip(values, signature.args, strict=True))
        integer = signed if getattr(vector.dtype, "signed", False) else unsigned
        method = getattr(builder, str(real if isinstance(vector.dtype, types.Float) else integer))
        return method(test, x, y) if test else method(x, y)

    for function in functions:
        type_callable(function)(lambda _: result_type)
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *operands)(emit)


_define_operator((operator.add, operator.iadd), "fadd", "add", "add")
_define_operator((operator.sub, operator.isub), "fsub", "sub", "sub")
_define_operator((operator.mul, operator.imul), "fmul", "mul", "mul")
_define_operator((operator.truediv,), "fdiv", "sdiv", "udiv")
_define_operator((operator.and_, operator.iand), None, "and_", "and_")
_define_operator((operator.or_, operator.ior), None, "or_", "or_")
_define_operator((operator.xor, operator.ixor), None, "xor", "xor")
_define_operator((operator.lshift,), None, "shl", "shl")
_define_operator((operator.rshift,), None, "ashr", "lshr")
for _function, _symbol in ((operator.lt, "<"), (operator.le, "<="), (operator.gt, ">"), (operator.eq, "==")):
    _define_operator((_function,), "fcmp_ordered", "icmp_signed", "icmp_unsigned", _symbol)
