"""Numbers in text, checked and converted in one pass, to the bits that Python's ``float`` gives.

A reader takes the text and a position, and returns 64 bits and where the number ends, or -1 if there is none. The text
comes from ``padded``, so every scan stops at a newline, and eight bytes can be fetched wherever one does.
"""

import re
from typing import Any

import numpy as np

from dimfold._kernels.bits import trailing_zeros
from dimfold._kernels.jit import kernel
from dimfold._matrix.formats.machine_words import eight_bytes
from dimfold._matrix.formats.rounding import INFINITY, UNDECIDED, nearest_float

PADDING = 8
NEWLINE, SPACE, POINT = b"\n ."
_TAB, _RETURN, _PLUS, _MINUS, _ZERO, _E = b"\t\r+-0e"
_MOST_DIGITS = 19  # that always fit in a word
_HUGE_POWER = 2**48  # more than the digits of any text can make up for
_EACH_BYTE = 0x0101_0101_0101_0101
_ZEROS, _PAST_NINE, _TOP_BITS, _LOWER_CASE = (np.uint64(byte * _EACH_BYTE) for byte in (_ZERO, 0x76, 0x80, 0x20))
_INFINITY_WORD, _INF_WORD, _NAN_WORD = (np.uint64(int.from_bytes(w, "little")) for w in (b"infinity", b"inf", b"nan"))
_NAN, _SIGN = np.uint64(0x7FF8 << 48), np.uint64(1 << 63)
_TENS = np.array([10**power for power in range(9)], np.uint64)
_0, _1, _10, _LARGEST_TENTH = np.array([0, 1, 10, 2**64 // 10], np.uint64)
_NUMERAL = re.compile(rb"[-+.\deE]+")


def padded(*lines: bytes) -> np.ndarray:
    return np.frombuffer(b"".join([*lines, b"\n" * (1 + PADDING)]), np.uint8)


@kernel(inline=True)
def byte_at(text: Any, at: int) -> Any:
    return np.int64(text[np.uintp(at)])


@kernel(inline=True)
def is_space(byte: Any) -> Any:
    return (byte == SPACE) | ((byte >= _TAB) & (byte <= _RETURN))


@kernel(inline=True)
def skip_blanks(text: Any, at: int) -> int:
    while is_space(byte_at(text, at)) & (byte_at(text, at) != NEWLINE):
        at += 1
    return at


@kernel(inline=True)
def _digit_at(text: Any, at: int) -> Any:
    """10 or more for any other byte."""
    return np.uint64(byte_at(text, at) - _ZERO)


@kernel(inline=True)
def _read_sign(text: Any, at: int) -> tuple[bool, int]:
    byte = byte_at(text, at)
    return byte == _MINUS, at + ((byte == _MINUS) | (byte == _PLUS))


@kernel(inline=True)
def read_integer(text: Any, at: int, is_signed: bool) -> tuple[Any, int]:
    """An int64 or a uint64. One that does not fit is no number."""
    is_negative = False
    if _digit_at(text, at) >= _10:
        is_negative, at = _read_sign(text, at)
    value, start = _0, at
    while _digit_at(text, at) < _10:
        digit = _digit_at(text, at)
        if value >= _LARGEST_TENTH and (value > _LARGEST_TENTH or digit > np.uint64(5)):
            return _0, -1
        value, at = value * _10 + digit, at + 1
    if is_negative:
        return _0 - value, at if at > start and is_signed and value <= _SIGN else -1
    return value, at if at > start and not (is_signed and value >= _SIGN) else -1


@kernel(inline=True)
def _value_of_eight(digits: Any) -> Any:
    """Neighbours are joined into pairs, fours and the whole, with one product for each round."""
    pairs = (digits * np.uint64(1 + (10 << 8)) >> np.uint64(8)) & np.uint64(0x00FF_00FF_00FF_00FF)
    fours = (pairs * np.uint64(1 + (100 << 16)) >> np.uint64(16)) & np.uint64(0x0000_FFFF_0000_FFFF)
    return fours * np.uint64(1 + (10_000 << 32)) >> np.uint64(32)


@kernel(inline=True)
def _append_digits(text: Any, at: int, value: Any) -> tuple[Any, int]:
    """Eight at a time, since a fraction tends to be long. ``value`` may wrap around."""
    while True:
        digits = eight_bytes(text, at) ^ _ZEROS
        others = (digits | (digits + _PAST_NINE)) & _TOP_BITS
        if others:
            count = trailing_zeros(others) >> 3
            last = digits << np.uint64(56 - 8 * count) << np.uint64(8)  # one shift by 64 would be undefined
            return value * _TENS[np.uintp(count)] + _value_of_eight(last), at + count
        value, at = value * _TENS[8] + _value_of_eight(digits), at + 8


@kernel(inline=True)
def _first_digits(text: Any, start: int, n_digits: int, wrapped: Any) -> tuple[Any, int]:
    """As many significant digits as fit in a word, and how many more there are."""
    while n_digits > _MOST_DIGITS and byte_at(text, start) <= _ZERO:  # leading zeros, and the point among them
        n_digits, start = n_digits - (byte_at(text, start) == _ZERO), start + 1
    if n_digits == _MOST_DIGITS:
        return wrapped, 0
    value, n_left = _0, _MOST_DIGITS
    while n_left:
        digit = _digit_at(text, start)
        if digit < _10:
            value, n_left = value * _10 + digit, n_left - 1
        start += 1
    return value, n_digits - _MOST_DIGITS


@kernel(inline=True)
def read_float(text: Any, start: int, point: int) -> tuple[Any, int]:
    """A float64. The rare one that is too near a tie is a NaN that holds ``start``, for ``settle`` to replace."""
    is_negative, first = _read_sign(text, start)
    sign, digits, at, power = _SIGN * np.uint64(is_negative), _0, first, 0
    while _digit_at(text, at) < _10:
        digits, at = digits * _10 + _digit_at(text, at), at + 1
    n_digits = at - first
    if byte_at(text, at) == point:
        digits, end = _append_digits(text, at + 1, digits)
        power, at = at + 1 - end, end
        n_digits -= power
    if not n_digits:
        word = eight_bytes(text, first) | _LOWER_CASE
        if word & np.uint64(0xFF_FFFF) == _INF_WORD:
            return sign | INFINITY, first + (8 if word == _INFINITY_WORD else 3)
        return sign | _NAN, first + 3 if word & np.uint64(0xFF_FFFF) == _NAN_WORD else -1
    if byte_at(text, at) | 0x20 == _E:
        is_small, at = _read_sign(text, at + 1)
        if _digit_at(text, at) >= _10:
            return _0, -1
        exponent = 0
        while _digit_at(text, at) < _10:
            exponent, at = min(10 * exponent + byte_at(text, at) - _ZERO, _HUGE_POWER), at + 1
        power += -exponent if is_small else exponent
    n_cut = 0
    if n_digits > _MOST_DIGITS:
        digits, n_cut = _first_digits(text, first, n_digits, digits)
    bits = nearest_float(digits, power + n_cut)
    if bits == UNDECIDED or (n_cut and bits != nearest_float(digits + _1, power + n_cut)):
        return UNDECIDED + np.uint64(start), at
    return sign | bits, at


def settle(bits: np.ndarray, text: np.ndarray) -> None:
    """Let Python convert what ``read_float`` left undecided."""
    values = bits.view(np.float64)
    places = np.flatnonzero(np.isnan(values))
    for place in places[bits[places] & UNDECIDED == UNDECIDED] if len(places) else ():
        numeral: Any = _NUMERAL.match(text.data, int(bits[place] - UNDECIDED))
        values[place] = float(numeral[0])
