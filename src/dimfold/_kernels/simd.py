"""Operations on the vectors of ``vector_type``, which LLVM lowers to AVX2, AVX-512 or NEON.

The lane count must be known at compile time, so it travels as the length of a tuple: ``lanes(8)``, as an argument or a
global. Wherever a function takes ``like``, such a tuple or another vector will do.

Each operation rounds as IEEE 754 says, so it gives the same bits on every CPU. ``multiply_add`` alone does not.
Offsets count elements from the start of a contiguous array, whatever its shape. Nothing checks them.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.core.types.containers import UniTuple
from numba.core.types.misc import unliteral

from dimfold._kernels.aligned import CACHE_LINE
from dimfold._kernels.parts import as_intrinsic
from dimfold._kernels.vector_type import INT32, Vector, broadcast, coerce, shuffle


def lanes(count: int) -> tuple[None, ...]:
    return (None,) * count  # unlike numbers, these need no code to cross from Python


@functools.cache
def register_bytes() -> int:
    """The size of a vector register of the CPU that Numba compiles for, for kernels whose sums must not spill."""
    return 64 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 32


def _operation(define: Callable[..., Any]) -> Any:
    return as_intrinsic(define, like=define)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset_type: Any, offset: Any, count: int) -> Any:
    assert array_type.layout in "CF", "vectors need a contiguous array"
    data = context.make_array(array_type)(context, builder, array).data
    element = builder.gep(data, [context.cast(builder, offset, offset_type, types.intp)], inbounds=True)
    return builder.bitcast(element, context.get_value_type(Vector(array_type.dtype, count)).as_pointer())


def _ends(context: Any, builder: Any, kinds: tuple[Any, ...], values: tuple[Any, ...], half: int) -> list[Any]:
    """The addresses of the first and the last ``half`` of n elements. Both tuples describe (array, offset, n)."""
    offset, n = (context.cast(builder, values[i], kinds[i], types.intp) for i in (1, 2))
    last = builder.add(offset, builder.sub(n, n.type(half)))
    return [_address(context, builder, kinds[0], values[0], types.intp, at, half) for at in (offset, last)]


def _first_lanes(context: Any, builder: Any, n_type: Any, n: Any, count: int) -> Any:
    limit = coerce(context, builder, n, n_type, Vector(types.int32, count))
    return builder.icmp_signed("<", ir.Constant(limit.type, list(range(count))), limit)


@_operation
def splat(value: Any, like: Any) -> Any:
    """``value`` in every lane."""
    result = Vector(unliteral(value), like.count)
    return result, lambda context, builder, x, _: broadcast(builder, x, like.count)


@_operation
def zeros(array: Any, like: Any) -> Any:
    """Of the array's type."""
    result = Vector(array.dtype, like.count)
    return result, lambda context, *_: context.get_value_type(result)(None)


@_operation
def lane_numbers(like: Any) -> Any:
    """0, 1, 2, ... as uint64."""
    result = Vector(types.uint64, like.count)
    return result, lambda context, builder, _: ir.Constant(context.get_value_type(result), list(range(like.count)))


@_operation
def load(array: Any, offset: Any, like: Any) -> Any:
    def emit(context: Any, builder: Any, a: Any, at: Any, _: Any) -> Any:
        return builder.load(_address(context, builder, array, a, offset, at, like.count), align=1)

    return Vector(array.dtype, like.count), emit


@_operation
def store(array: Any, offset: Any, vector: Any) -> Any:
    """Write ``vector``, converted to the array's type."""

    def emit(context: Any, builder: Any, a: Any, at: Any, v: Any) -> None:
        value = coerce(context, builder, v, vector, Vector(array.dtype, vector.count))
        builder.store(value, _address(context, builder, array, a, offset, at, vector.count), align=1)

    return types.void, emit


@_operation
def load_first(array: Any, offset: Any, n: Any, like: Any) -> Any:
    """Like ``load``, but touch only the first ``n`` elements; the other lanes are zero."""
    result = Vector(array.dtype, like.count)

    def emit(context: Any, builder: Any, a: Any, at: Any, n_value: Any, _: Any) -> Any:
        vector = context.get_value_type(result)
        address = _address(context, builder, array, a, offset, at, like.count)
        mask = _first_lanes(context, builder, n, n_value, like.count)
        return _call(builder, f"llvm.masked.load.{_suffix(vector)}.p0", vector, address, INT32(1), mask, vector(None))

    return result, emit


@_operation
def store_first(array: Any, offset: Any, n: Any, vector: Any) -> Any:
    """Like ``store``, but write only the first ``n`` lanes. Slow on some AVX2 CPUs: keep it out of inner loops."""

    def emit(context: Any, builder: Any, a: Any, at: Any, n_value: Any, v: Any) -> None:
        value = coerce(context, builder, v, vector, Vector(array.dtype, vector.count))
        address = _address(context, builder, array, a, offset, at, vector.count)
        mask = _first_lanes(context, builder, n, n_value, vector.count)
        _call(builder, f"llvm.masked.store.{_suffix(value.type)}.p0", ir.VoidType(), value, address, INT32(1), mask)

    return types.void, emit


@_operation
def load_ends(array: Any, offset: Any, n: Any, like: Any) -> Any:
    """``n`` elements, at least half a vector, as two halves that may overlap: the first elements, then the last.

    Unlike ``load_first`` it needs no masks, which on AVX2 take as many registers as the vector does.
    """
    half = like.count // 2

    def emit(context: Any, builder: Any, a: Any, at: Any, n_value: Any, _: Any) -> Any:
        ends = _ends(context, builder, (array, offset, n), (a, at, n_value), half)
        first, last = (builder.load(end, align=1) for end in ends)
        return shuffle(builder, first, list(range(like.count)), last)

    return Vector(array.dtype, like.count), emit


@_operation
def store_ends(array: Any, offset: Any, n: Any, vector: Any) -> Any:
    """Write a vector that is laid out as ``load_ends`` gives it."""
    half = vector.count // 2

    def emit(context: Any, builder: Any, a: Any, at: Any, n_value: Any, v: Any) -> None:
        value = coerce(context, builder, v, vector, Vector(array.dtype, vector.count))
        ends = _ends(context, builder, (array, offset, n), (a, at, n_value), half)
        for first, end in zip((0, half), ends, strict=True):
            builder.store(shuffle(builder, value, list(range(first, first + half))), end, align=1)

    return types.void, emit


@_operation
def load_singles(array: Any, offset: Any) -> Any:
    """Four doubles as a tuple of singles, rounded in one instruction."""
    result = UniTuple(types.float32, 4)

    def emit(context: Any, builder: Any, a: Any, at: Any) -> Any:
        doubles = builder.load(_address(context, builder, array, a, offset, at, 4), align=1)
        singles = builder.fptrunc(doubles, ir.VectorType(ir.FloatType(), 4))
        return context.make_tuple(builder, result, [builder.extract_element(singles, INT32(i)) for i in range(4)])

    return result, emit


@_operation
def prefetch(array: Any, offset: Any) -> Any:
    """Start fetching that element's cache line. An offset outside the array is harmless."""

    def emit(context: Any, builder: Any, a: Any, at: Any) -> None:
        data = context.make_array(array)(context, builder, a).data
        address = builder.bitcast(builder.gep(data, [context.cast(builder, at, offset, types.intp)]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(3), INT32(1))

    return types.void, emit


@_operation
def per_cache_line(array: Any) -> Any:
    """How many of its elements fit in a cache line, as a constant."""
    return types.intp, lambda context, *_: context.get_constant(types.intp, 8 * CACHE_LINE // array.dtype.bitwidth)


@_operation
def convert(vector: Any, dtype: Any) -> Any:
    """The same values as ``dtype``, such as ``np.float64`` or ``array.dtype``."""
    result = Vector(dtype.dtype, vector.count)
    return result, lambda context, builder, v, _: coerce(context, builder, v, vector, result)


@_operation
def reinterpret(vector: Any, dtype: Any) -> Any:
    """The same bits as lanes of ``dtype``. A comparison has one bit a lane."""
    bits = 1 if vector.dtype == types.boolean else vector.dtype.bitwidth
    result = Vector(dtype.dtype, vector.count * bits // dtype.dtype.bitwidth)
    return result, lambda context, builder, v, _: builder.bitcast(v, context.get_value_type(result))


@_operation
def lane(vector: Any, index: Any) -> Any:
    return vector.dtype, lambda context, builder, v, i: builder.extract_element(v, i)


@_operation
def with_lane(vector: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, v: Any, i: Any, x: Any) -> Any:
        return builder.insert_element(v, context.cast(builder, x, value, vector.dtype), i)

    return vector, emit


def _interleaved(builder: Any, a: Any, b: Any, first: int) -> Any:
    count = a.type.count
    return shuffle(builder, a, [first + lane // 2 + lane % 2 * count for lane in range(count)], b)


@_operation
def transposed(rows: Any) -> Any:
    """The columns of a square, given as a tuple of vectors. Their number is a power of two."""

    def emit(context: Any, builder: Any, square: Any) -> Any:
        vectors, half = cgutils.unpack_tuple(builder, square), rows.count // 2
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [_interleaved(builder, a, b, first) for a, b in pairs for first in (0, half)]
        return context.make_tuple(builder, rows, vectors)

    return rows, emit


@_operation
def total(vector: Any) -> Any:
    """The sum of the lanes, by halves. The lane count is a power of two."""

    def emit(context: Any, builder: Any, v: Any) -> Any:
        add = builder.fadd if isinstance(vector.dtype, types.Float) else builder.add
        while (half := v.type.count // 2) > 0:
            v = add(shuffle(builder, v, list(range(half))), shuffle(builder, v, list(range(half, 2 * half))))
        return builder.extract_element(v, INT32(0))

    return vector.dtype, emit


@_operation
def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` in the type of ``c``, fused where the CPU can.

    ``a`` may be a scalar. If it is complex, the lanes of ``b`` and ``c`` are (real, imaginary) pairs.
    """

    def emit(context: Any, builder: Any, x: Any, y: Any, z: Any) -> Any:
        fused = functools.partial(_call, builder, f"llvm.fmuladd.{_suffix(z.type)}", z.type)
        y = coerce(context, builder, y, b, c)
        if not isinstance(a, types.Complex):
            return fused(coerce(context, builder, x, a, c), y, z)
        real, imaginary = (coerce(context, builder, builder.extract_value(x, i), a.underlying_float, c) for i in (0, 1))
        swapped = shuffle(builder, y, [i ^ 1 for i in range(c.count)])
        signed = builder.fmul(imaginary, ir.Constant(z.type, [-1.0, 1.0] * (c.count // 2)))
        return fused(signed, swapped, fused(real, y, z))

    return c, emit


@_operation
def is_complex(array: Any) -> Any:
    """As a constant."""
    return types.boolean, lambda context, *_: context.get_constant(
        types.boolean, isinstance(array.dtype, types.Complex)
    )


@_operation
def parts(number: Any) -> Any:
    """The real and the imaginary part of a scalar of any type. One that is not complex stands for both."""
    part = getattr(number, "underlying_float", number)

    def emit(context: Any, builder: Any, x: Any) -> Any:
        pair = [x, x] if part is number else [builder.extract_value(x, i) for i in (0, 1)]
        return context.make_tuple(builder, UniTuple(part, 2), pair)

    return UniTuple(part, 2), emit


@_operation
def conjugate(number: Any) -> Any:
    """Of a scalar of any type; Numba's own lacks bool."""

    def emit(context: Any, builder: Any, x: Any) -> Any:
        is_complex = isinstance(number, types.Complex)
        return builder.insert_value(x, builder.fneg(builder.extract_value(x, 1)), 1) if is_complex else x

    return number, emit


@_operation
def sqrt(vector: Any) -> Any:
    return vector, lambda context, builder, v: _call(builder, f"llvm.sqrt.{_suffix(v.type)}", v.type, v)


@_operation
def absolute(vector: Any) -> Any:
    return vector, lambda context, builder, v: _call(builder, f"llvm.fabs.{_suffix(v.type)}", v.type, v)


@_operation
def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Choose lane by lane. ``if_false`` may be a scalar."""

    def emit(context: Any, builder: Any, mask: Any, x: Any, y: Any) -> Any:
        return builder.select(mask, x, coerce(context, builder, y, if_false, if_true))

    return if_true, emit
