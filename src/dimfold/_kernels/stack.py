"""Scratch space for kernels, which cannot allocate."""

from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from dimfold._kernels.aligned import CACHE_LINE


@intrinsic(prefer_literal=True)
def stack_array(_: Any, length: Any, dtype: Any) -> Any:
    """An aligned array of constant length on the calling kernel's stack. It holds rubbish."""
    result = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        from numba.np.arrayobj import populate_array  # slow to import, and needed only to compile

        data = cgutils.alloca_once(builder, context.get_data_type(result.dtype), length.literal_value)
        data.align = CACHE_LINE
        size, step = (context.get_constant(types.intp, n) for n in (length.literal_value, result.dtype.bitwidth // 8))
        array = context.make_array(result)(context, builder)
        return populate_array(array, data, [size], [step], step, meminfo=None)._getvalue()

    return result(length, dtype), emit
