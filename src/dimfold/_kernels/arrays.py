"""Arrays that kernels make for themselves, though they cannot allocate."""

from typing import Any

from llvmlite import ir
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


@intrinsic
def tail(_: Any, array: Any, start: Any) -> Any:
    """``array[start:]``, at an address that LLVM cannot trace. A loop then keeps one counter for many, not one each."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        first = context.cast(builder, values[1], start, types.intp)
        address = builder.gep(view.data, [first])
        view.data = builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], False)
        view.nitems = builder.sub(view.nitems, first)
        view.shape = cgutils.pack_array(builder, [view.nitems])
        return view._getvalue()

    return array(array, start), emit
