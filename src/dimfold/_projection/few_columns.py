"""Sparse rows times the default R of at most eight columns, which has a sign in each. See ``row_checks``.

In memory, each addition to so few sums would wait for the last, so they stay in registers. The arithmetic is that of
``narrow_blocks`` with zeros added in between, so the bits are the same.
"""

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import keys_of, word
from dimfold._projection.row_checks import row_range

FEW_COLUMNS = 8
_COLUMNS, _HASHED_AT_ONCE = simd.lanes(FEW_COLUMNS), simd.lanes(32)
_CHUNK = 256


@kernel(inline=True)
def _find_signs(signs: np.ndarray, stream: int, features: np.ndarray, n_components: int) -> None:
    """For each feature, set bit c where its row of R is negative in column c."""
    for entry in range(0, len(features), len(_HASHED_AT_ONCE)):
        keys = keys_of(stream, simd.load_first(features, entry, len(features) - entry, _HASHED_AT_ONCE))
        bits = keys[0] & 0
        for column in range(0, n_components, 2):
            draws = word(keys, column >> 1)
            bits |= (((draws >> 15) & 1) | ((draws >> 30) & 2)) << column
        simd.store(signs, entry, bits)


@kernel
def project_few_columns(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stream: int,
    n_features: int,
    n_components: int,
    scale: float,
) -> bool:
    signs, zero = stack_array(_CHUNK, np.uint32), simd.splat(0.0, _COLUMNS)
    bits = simd.convert(1 << simd.lane_numbers(_COLUMNS), np.uint32)
    last_entry = min(indptr[len(indptr) - 1], len(indices))
    chunk = chunk_end = int(indptr[0])  # a chunk runs across rows, to keep the vectors full
    faults = simd.convert(zero, out.dtype)
    for row in range(len(indptr) - 1):
        first, end = row_range(indptr, indices, row)
        positive, negative, previous = zero, zero, -1
        for entry in range(first, end):
            if entry == chunk_end:
                chunk, chunk_end = entry, min(entry + _CHUNK, last_entry)
                _find_signs(signs, stream, indices[chunk:chunk_end], n_components)
            feature, value = indices[np.uintp(entry)], simd.splat(np.float64(data[np.uintp(entry)]), _COLUMNS)
            if not previous < feature < n_features:
                return False
            terms = simd.select((bits & signs[np.uintp(entry - chunk)]) == 0, value, 0)
            positive, negative, previous = positive + terms, negative + (value - terms), feature
        total = simd.convert(simd.select(bits < 1 << n_components, (positive - negative) * scale, 0), out.dtype)
        faults += total - total
        if row * n_components + FEW_COLUMNS <= len(out):  # the next row overwrites the excess
            simd.store(out, row * n_components, total)
        else:
            simd.store_first(out, row * n_components, n_components, total)
    return simd.total(faults) == 0
