"""The random numbers behind R. This is a stored format: docs/generator.md specifies it, and it must never change.

A feature gets a 64-bit key from SplitMix64, and its row of R is read off the 32-bit words of that key. Words take
32-bit multiplications only, which AVX2 and NEON have. Every floating-point step is one correctly rounded IEEE 754
operation, never a fused one or a library function, so all CPUs give the same bits.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel
from dimfold._projection.intrinsics import interleave

WIDEST_NARROW_BLOCK = 256
"""Up to this width, half a word places an entry in a block of the sparse kind."""
LEAST_FULL_DENSITY = 1 / 8
"""From this density on, signs take a word for each column. Below it, they are reached by random gaps."""
COLUMNS_PER_SIGN_VECTOR = 512
FEATURES_PER_RUN = 1 << 14
"""The squares in a column of the unit kind are summed in runs of this length."""

SIXTEEN = simd.lanes(16)

_GOLDEN_64, _MIX_1, _MIX_2 = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_GOLDEN_32, _WORD_1, _WORD_2 = 0x9E3779B9, 0x21F0AAAD, 0x735A2D97

# Minimax fits, lowest power first: -2 ln(1 + f) / f, sin(a pi/2) / a and cos(a pi/2); the last two in powers of a^2.
_LOG = tuple(float(np.float32(c)) for c in (-2, 0.9998348, -0.6654803, 0.5077601, -0.43856695, 0.2843238))
_SINE = (1.570791, -0.64589286, 0.07943433, -0.0043330817)
_COSINE = (1.0, -1.2335417, 0.25269777, -0.019163884)
_TWO_LN_2 = float(np.float32(1.3862944))
# The bits of 181/256, near the root of 1/2: mantissas run from there to twice that.
_LEAST_MANTISSA_32, _LEAST_MANTISSA_64 = 0x3F350000, 0x3FE6A00000000000


def _splitmix(state: Any, index: Any) -> Any:
    """Output number ``index`` of SplitMix64. It serves NumPy arrays and, compiled, scalars and vectors."""
    z = state + (index + np.uint64(1)) * _GOLDEN_64
    z = (z ^ (z >> np.uint64(30))) * _MIX_1
    z = (z ^ (z >> np.uint64(27))) * _MIX_2
    return z ^ (z >> np.uint64(31))


def _minus_two_log1p(f: Any) -> Any:
    """-2 ln(1 + f) to five digits, for 1 + f in the range of a mantissa."""
    return (((((f * _LOG[5] + _LOG[4]) * f + _LOG[3]) * f + _LOG[2]) * f + _LOG[1]) * f + _LOG[0]) * f


_compiled_splitmix = kernel(_splitmix, inline=True)
_compiled_log = kernel(_minus_two_log1p, inline=True)


def stream_of(seed: int) -> int:
    """The state from which the features draw their keys. It is signed, so that Numba sees one type for all seeds."""
    return int(_splitmix(np.array([seed], np.uint64), np.zeros(1, np.uint64)).view(np.int64)[0])


def gap_factor(density: float) -> float:
    return 1 / _minus_two_log1p(-density)


@kernel(inline=True)
def keys_of(stream: int, features: Any) -> Any:
    """The low and the high halves of the keys of a vector of features."""
    keys = _compiled_splitmix(np.uint64(stream), simd.convert(features, np.uint64))
    return simd.convert(keys, np.uint32), simd.convert(keys >> 32, np.uint32)


@kernel(inline=True)
def key_of(stream: int, feature: int) -> Any:
    key = _compiled_splitmix(np.uint64(stream), np.uint64(feature))
    return np.uint32(key), np.uint32(key >> np.uint64(32))


@kernel(inline=True)
def _scrambled(x: Any, high: Any) -> Any:
    x = (x ^ (x >> 16)) * _WORD_1 + high
    x = (x ^ (x >> 15)) * _WORD_2
    return x ^ (x >> 15)


@kernel(inline=True)
def word(keys: Any, number: int) -> Any:
    """Word ``number`` of each lane's key."""
    return _scrambled(keys[0] + number * _GOLDEN_32, keys[1])


@kernel(inline=True)
def words(key: Any, first: int, step: int, like: Any) -> Any:
    """Words ``first``, ``first + step``, ... of one key."""
    offsets = simd.convert(simd.lane_numbers(like), np.uint32) * (step * _GOLDEN_32)
    return _scrambled(offsets + (key[0] + first * _GOLDEN_32), key[1])


@kernel(inline=True)
def block_start(block: int, width: int, n_wider: int) -> int:
    """The first column of a block of the sparse kind. The first ``n_wider`` blocks have one column more."""
    return block * width + min(block, n_wider)


@kernel(inline=True)
def _cubic(x: Any, c: Any) -> Any:
    return ((x * c[3] + c[2]) * x + c[1]) * x + c[0]


@kernel(inline=True)
def gaussians(key: Any, first: int, pairs: Any) -> Any:
    """Standard normal float32 entries from the even column ``first`` on, by Box-Muller: two for each of ``pairs``."""
    signed = simd.convert(simd.reinterpret(words(key, first, 2, pairs) | 1, np.int32), np.float32)
    angle = simd.convert(simd.reinterpret(words(key, first + 1, 2, pairs), np.int32), np.float32) * 2.0**-31
    bits = simd.reinterpret(signed, np.uint32)
    shifted = bits - _LEAST_MANTISSA_32
    mantissa = simd.reinterpret((shifted & 0x7FFFFF) + _LEAST_MANTISSA_32, np.float32)
    halvings = simd.convert(simd.reinterpret(31 - ((shifted >> 23) & 0xFF), np.int32), np.float32)
    radius = simd.sqrt(halvings * _TWO_LN_2 + _compiled_log(mantissa - 1))
    radius = simd.reinterpret(simd.reinterpret(radius, np.uint32) | (bits & 0x80000000), np.float32)
    square = angle * angle
    return interleave(radius * _cubic(square, _COSINE), radius * (_cubic(square, _SINE) * angle))


@kernel(inline=True)
def thinned_signs(key: Any, first: int, threshold: int, like: Any) -> Any:
    """Entries -1, 0 and 1 from column ``first`` on. ``threshold`` is the density in units of 2^-31."""
    draws = words(key, first, 1, like)
    signs = simd.reinterpret((draws & 0x80000000) | 0x3F800000, np.float32)
    return simd.select(simd.reinterpret(draws & 0x7FFFFFFF, np.int32) < threshold, signs, 0)


@kernel(inline=True)
def gaps(key: Any, first: int, factor: float) -> Any:
    """Eight gaps from number ``first`` on, not yet rounded down, and the draws whose lowest bits are the signs."""
    draws = simd.reinterpret(words(key, 2 * first, 1, SIXTEEN), np.uint64)
    uniform = simd.reinterpret((draws >> 12) | 0x3FF0000000000000, np.float64) - (1 - 2.0**-53)
    shifted = simd.reinterpret(uniform, np.int64) - _LEAST_MANTISSA_64
    mantissa = simd.reinterpret((shifted & 0xFFFFFFFFFFFFF) + _LEAST_MANTISSA_64, np.float64)
    halvings = simd.convert(simd.convert(0 - (shifted >> 52), np.int32), np.float64)
    return (halvings * _TWO_LN_2 + _compiled_log(mantissa - 1)) * factor, draws
