"""Sparse rows times an R of signs with no zeros, one bit an entry. ``row_checks`` states the contract."""

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import COLUMNS_PER_SIGN_VECTOR, SIXTEEN, keys_of, words
from dimfold._projection.intrinsics import with_sign_flips
from dimfold._projection.row_checks import in_order, row_range, store_part

_CHUNK = 64
_LOOKAHEAD = 256
_N_WORDS = 16 * _CHUNK


@kernel(inline=True)
def _add_signed(sums: np.ndarray, column: int, bits: np.ndarray, values: np.ndarray) -> None:
    """Add to 64 columns, whose sums stay in registers. Each sixteen take one bit of the words, top bit first."""
    a, b = simd.load(sums, column, SIXTEEN), simd.load(sums, column + 16, SIXTEEN)
    c, d = simd.load(sums, column + 32, SIXTEEN), simd.load(sums, column + 48, SIXTEEN)
    for entry in range(len(values)):
        signs = simd.load(bits, 16 * entry, SIXTEEN) << (column >> 4)
        value = simd.splat(values[entry], SIXTEEN)
        a += with_sign_flips(value, signs)
        b += with_sign_flips(value, signs << 1)
        c += with_sign_flips(value, signs << 2)
        d += with_sign_flips(value, signs << 3)
    simd.store(sums, column, a)
    simd.store(sums, column + 16, b)
    simd.store(sums, column + 32, c)
    simd.store(sums, column + 48, d)


@kernel
def project_all_signs(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stream: int,
    n_features: int,
    n_components: int,
    scale: float,
) -> bool:
    sums, bits = stack_array(COLUMNS_PER_SIGN_VECTOR, out.dtype), stack_array(_N_WORDS, np.uint32)
    low, high = stack_array(_CHUNK, np.uint32), stack_array(_CHUNK, np.uint32)
    faults = 0
    for row in range(len(indptr) - 1):
        first, end = row_range(indptr, indices, row)
        if not in_order(indices, first, end, n_features):
            return False
        for strip in range(0, n_components, COLUMNS_PER_SIGN_VECTOR):
            n_columns = min(COLUMNS_PER_SIGN_VECTOR, n_components - strip)
            for column in range(0, (n_columns + 63) & -64, 16):
                simd.store(sums, column, simd.splat(0.0, SIXTEEN))
            for chunk in range(first, end, _CHUNK):
                n = min(_CHUNK, end - chunk)
                for entry in range(0, n, 16):
                    keys = keys_of(stream, simd.load_first(indices, chunk + entry, n - entry, SIXTEEN))
                    simd.prefetch(indices, chunk + entry + _LOOKAHEAD)
                    simd.prefetch(data, chunk + entry + _LOOKAHEAD)
                    simd.store(low, entry, keys[0])
                    simd.store(high, entry, keys[1])
                for entry in range(n):
                    simd.store(bits, 16 * entry, words((low[entry], high[entry]), strip >> 5, 1, SIXTEEN))
                for column in range(0, n_columns, 64):
                    _add_signed(sums, column, bits, data[chunk : chunk + n])
            for column in range(0, n_columns, 16):
                total = simd.load(sums, column, SIXTEEN) * scale
                faults |= store_part(out, row * n_components + strip + column, n_columns - column, total, True)
    return faults == 0
