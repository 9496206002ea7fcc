"""Tuples of four SIMD vectors: enough independent sums to keep the multipliers busy, and few enough for registers."""

from typing import Any

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel


@kernel(inline=True)
def load(array: Any, at: int, step: int, last: int, like: Any) -> Any:
    """Four runs ``step`` apart. Those more than ``last`` past the first repeat that one."""
    return (
        simd.load(array, at, like),
        simd.load(array, at + min(step, last), like),
        simd.load(array, at + min(2 * step, last), like),
        simd.load(array, at + min(3 * step, last), like),
    )


@kernel(inline=True)
def numbers(array: Any, row: int, column: int) -> Any:
    """Four neighbours in a row, as factors for ``multiply_add``."""
    return array[row, column], array[row, column + 1], array[row, column + 2], array[row, column + 3]


@kernel(inline=True)
def store(array: Any, at: int, step: int, runs: Any) -> None:
    simd.store(array, at, runs[0])
    simd.store(array, at + step, runs[1])
    simd.store(array, at + 2 * step, runs[2])
    simd.store(array, at + 3 * step, runs[3])


@kernel(inline=True)
def multiply_add(factors: Any, run: Any, sums: Any) -> Any:
    """``factors[i] * run + sums[i]``, for four scalars or vectors."""
    return (
        simd.multiply_add(factors[0], run, sums[0]),
        simd.multiply_add(factors[1], run, sums[1]),
        simd.multiply_add(factors[2], run, sums[2]),
        simd.multiply_add(factors[3], run, sums[3]),
    )
