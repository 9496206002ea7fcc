"""Low-level operations that only the projection kernels need."""

from typing import Any

from numba.core import types
from numba.extending import intrinsic

from dimfold._kernels.vector_type import Vector, shuffle


@intrinsic
def interleave(_: Any, even: Any, odd: Any) -> Any:
    """The lanes of two vectors, in turn."""
    order = [lane + side * even.count for lane in range(even.count) for side in (0, 1)]
    result = Vector(even.dtype, len(order))
    return result(even, odd), lambda context, builder, _, values: shuffle(builder, values[0], order, values[1])


@intrinsic
def with_sign_flips(_: Any, values: Any, words: Any) -> Any:
    """``values``, negated in each lane where the 32-bit word has its top bit set."""

    def emit(context: Any, builder: Any, _: Any, operands: Any) -> Any:
        floats, flips = operands
        if values.dtype == types.float64:  # widening the words would cost more than choosing
            return builder.select(builder.icmp_signed("<", flips, flips.type(None)), builder.fneg(floats), floats)
        flips = builder.and_(flips, flips.type([1 << 31] * words.count))
        return builder.bitcast(builder.xor(builder.bitcast(floats, flips.type), flips), floats.type)

    return values(values, words), emit
