"""Operations on 64-bit words that the CPU has and Numba lacks."""

from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

_WORD, _DOUBLE_WORD = ir.IntType(64), ir.IntType(128)


@intrinsic
def eight_bytes(_: Any, text: Any, at: Any) -> Any:
    """``text[at : at + 8]``, with the first byte lowest. Nothing checks that there are so many."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        address = builder.gep(context.make_array(text)(context, builder, values[0]).data, [values[1]])
        return builder.load(builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.uint64(text, types.intp), emit


@intrinsic
def high_product(_: Any, a: Any, b: Any) -> Any:
    """The upper half of the 128-bit product."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        product = builder.mul(*(builder.zext(value, _DOUBLE_WORD) for value in values))
        return builder.trunc(builder.lshr(product, _DOUBLE_WORD(64)), _WORD)

    return types.uint64(types.uint64, types.uint64), emit
