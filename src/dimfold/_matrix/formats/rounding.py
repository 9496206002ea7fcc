"""The float64 nearest to ``digits * 10**power``, by the method of Eisel and Lemire."""

from typing import Any

import numpy as np

from dimfold._kernels.bits import leading_zeros
from dimfold._kernels.jit import kernel
from dimfold._matrix.formats.machine_words import high_product

INFINITY, UNDECIDED = np.uint64(0x7FF0 << 48), np.uint64(0x7FFC << 48)  # the second is a NaN that no text gives
_LEAST_POWER, _GREATEST_POWER = -342, 308  # beyond these, 1 to 19 digits give zero or infinity
_SCALE_BITS = 1300  # leaves even the least power 128 bits before the point
_BIAS = 1023
_EXACT_TENS = np.array([float(10**power) for power in range(23)])
_SHORT = np.uint64(10**15)  # not 2**53, which would split numbers of 16 digits unpredictably between two branches
_0, _1 = np.uint64(0), np.uint64(1)


def _power_of_ten(power: int) -> tuple[int, int, int]:
    """Its first 128 bits, rounded down, as two words; and how many bits it has once it is scaled."""
    scaled = (10 ** max(power, 0) << _SCALE_BITS) // 10 ** max(-power, 0)
    return *divmod(scaled >> (scaled.bit_length() - 128), 2**64), scaled.bit_length()


_TENS = np.array([_power_of_ten(power) for power in range(_LEAST_POWER, _GREATEST_POWER + 1)], np.uint64)


@kernel(inline=True)
def nearest_float(digits: Any, power: int) -> Any:
    """Its bits, or ``UNDECIDED`` where 128 bits cannot tell on which side of a tie it lies."""
    if digits < _SHORT and -22 <= power <= 22:  # both operands are exact, so there is one rounding
        exact, ten = np.float64(np.int64(digits)), _EXACT_TENS[np.uintp(abs(power))]
        return np.float64(exact / ten if power < 0 else exact * ten).view(np.uint64)
    if digits == _0 or power < _LEAST_POWER:
        return _0
    if power > _GREATEST_POWER:
        return INFINITY
    row, n_zeros = np.uintp(power - _LEAST_POWER), leading_zeros(digits)
    digits <<= np.uint64(n_zeros)
    carried = high_product(digits, _TENS[row, 1])
    low = digits * _TENS[row, 0] + carried
    high = high_product(digits, _TENS[row, 0]) + np.uint64(low < carried)
    # The true product exceeds (high, low) by less than 2 in the low word. Its top bit is bit 62 or 63 of the high one.
    top = np.int64(high >> np.uint64(63))
    exponent = np.int64(_TENS[row, 2]) - _SCALE_BITS + 62 + top - n_zeros + _BIAS
    if exponent >= 2047:
        return INFINITY
    n_dropped = 10 + top + max(1 - exponent, 0)  # a subnormal number keeps fewer bits
    if n_dropped > 63:
        return _0 if n_dropped > 65 else UNDECIDED
    kept, half = high >> np.uint64(n_dropped), _1 << np.uint64(n_dropped - 1)
    dropped = high & (half + half - _1)
    round_up = np.uint64(dropped >= half)
    if low + _1 <= _1 and dropped + (low & _1) == half:
        if not 0 <= power <= 27:  # only these powers fit in one word, and make the product exact
            return UNDECIDED
        round_up &= kept
    # The leading bit of a normal number adds 1 to the exponent, and so does a carry from rounding.
    return (np.uint64(max(exponent - 1, 0)) << np.uint64(52)) + kept + round_up
