"""Counts of the zero bits at either end of an integer, which the CPU has and Numba lacks."""

from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic


def _zero_counter(instruction: str) -> Any:
    def count_zeros(_: Any, word: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return context.cast(builder, getattr(builder, instruction)(values[0], cgutils.false_bit), word, types.int64)

        return types.int64(word), emit

    return intrinsic(count_zeros)


leading_zeros, trailing_zeros = _zero_counter("ctlz"), _zero_counter("cttz")
