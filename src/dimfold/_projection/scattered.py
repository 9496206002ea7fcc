"""Products with an R of few non-zeros, visited one by one: the sparse kind, and signs at a low density.

The walks add ``values[e] * R[features[e], c]`` to ``sums[c]``, where a value and a sum each fill the lanes of ``like``:
one lane for a sparse row, or one for each of several dense rows. ``pattern`` is ``(n_blocks, 0, 0)`` for the sparse
kind and ``(0, gap factor, least word)`` for signs; a feature whose word 1 is below the least word has a row of zeros.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.bits import trailing_zeros
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import SIXTEEN, WIDEST_NARROW_BLOCK, block_start, gaps, keys_of, word
from dimfold._projection.row_checks import all_finite, in_order, lanes_where, row_range

ROWS_AT_ONCE = 16
_ROWS, _ONE = simd.lanes(ROWS_AT_ONCE), simd.lanes(1)
_TILE_SIZE = 16 * ROWS_AT_ONCE


@kernel(inline=True)
def _add(sums: np.ndarray, column: Any, values: np.ndarray, entry: int, weight: Any, like: Any) -> None:
    at = np.intp(column) * len(like)
    simd.store(sums, at, simd.load(sums, at, like) + simd.load(values, entry * len(like), like) * weight)


@kernel(inline=True)
def _walk_blocks(
    sums: np.ndarray, keys: Any, n: int, values: np.ndarray, scale: float, n_blocks: int, like: Any
) -> None:
    columns, weights = stack_array(16, np.uint32), stack_array(16, sums.dtype)
    width, n_wider = divmod(len(sums) // len(like), n_blocks)
    is_narrow = width + (n_wider > 0) <= WIDEST_NARROW_BLOCK
    for block in range(n_blocks):
        draws = word(keys, block >> 1 if is_narrow else block)
        if is_narrow:
            draws = draws & 0xFFFF0000 if block & 1 else draws << 16
        places = simd.convert(draws << 1, np.uint64) * np.uint32(width + (block < n_wider))
        simd.store(columns, 0, (places >> 32) + block_start(block, width, n_wider))
        negated = simd.convert(simd.splat(-scale, SIXTEEN), sums.dtype)
        simd.store(weights, 0, simd.select(simd.reinterpret(draws, np.int32) < 0, negated, scale))
        for entry in range(n):
            _add(sums, columns[entry], values, entry, weights[entry], like)


@kernel(inline=True)
def _walk_gaps(
    sums: np.ndarray, keys: Any, n: int, values: np.ndarray, scale: float, factor: float, least_word: int, like: Any
) -> None:
    steps, weights = stack_array(8, np.float64), stack_array(8, sums.dtype)
    n_components = len(sums) // len(like)
    candidates = ~lanes_where(word(keys, 1) < least_word) & ((1 << n) - 1)
    while candidates:
        entry = trailing_zeros(candidates)
        candidates &= candidates - 1
        key = simd.lane(keys[0], entry), simd.lane(keys[1], entry)
        column, number = -1, 0
        while column < n_components:
            lengths, draws = gaps(key, number, factor)
            simd.store(steps, 0, lengths)
            simd.store(weights, 0, simd.select((draws & 1) == 0, simd.splat(scale, draws), -scale))
            number += 8
            for i in range(8):
                column += int(steps[i]) + 1
                if column >= n_components:
                    break
                _add(sums, column, values, entry, weights[i], like)


@kernel(inline=True)
def _walk(sums: np.ndarray, keys: Any, n: int, values: np.ndarray, scale: float, pattern: Any, like: Any) -> None:
    if pattern[0]:
        _walk_blocks(sums, keys, n, values, scale, pattern[0], like)
    else:
        _walk_gaps(sums, keys, n, values, scale, pattern[1], pattern[2], like)


@kernel(inline=True)
def _clear(sums: np.ndarray) -> None:
    for i in range(len(sums)):
        sums[i] = 0


@kernel
def project_scattered(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stream: int,
    n_features: int,
    n_components: int,
    scale: float,
    pattern: tuple[int, float, int],
) -> bool:
    """For sparse rows. ``row_checks`` states the contract."""
    for row in range(len(indptr) - 1):
        first, end = row_range(indptr, indices, row)
        sums = out[row * n_components : (row + 1) * n_components]
        _clear(sums)
        for entry in range(first, end, 16):
            n = min(16, end - entry)
            _walk(
                sums,
                keys_of(stream, simd.load_first(indices, entry, n, SIXTEEN)),
                n,
                data[entry:],
                scale,
                pattern,
                _ONE,
            )
        # The values are checked too, because one whose feature is dropped leaves no trace in the sums.
        finite = all_finite(sums, 0, n_components) and all_finite(data, first, end)
        if not (finite and in_order(indices, first, end, n_features)):
            return False
    return True


@kernel
def project_dense_scattered(
    rows: np.ndarray, out: np.ndarray, stream: int, scale: float, pattern: tuple[int, float, int], sums: np.ndarray
) -> None:
    """For dense rows, which are transposed a tile at a time. ``sums`` is scratch for ``ROWS_AT_ONCE`` rows."""
    tile = stack_array(_TILE_SIZE, out.dtype)
    n_rows, n_features = rows.shape
    for first_row in range(0, n_rows, ROWS_AT_ONCE):
        height = min(ROWS_AT_ONCE, n_rows - first_row)
        _clear(sums)
        _clear(tile)
        for first in range(0, n_features, 16):
            n = min(16, n_features - first)
            for row in range(height):
                for feature in range(n):
                    value = rows[np.uintp(first_row + row), np.uintp(first + feature)]
                    tile[np.uintp(feature * ROWS_AT_ONCE + row)] = value
            _walk(sums, keys_of(stream, simd.lane_numbers(SIXTEEN) + first), n, tile, scale, pattern, _ROWS)
        for first in range(0, out.shape[1], 16):
            for row in range(height):
                for column in range(first, min(first + 16, out.shape[1])):
                    out[np.uintp(first_row + row), np.uintp(column)] = sums[np.uintp(column * ROWS_AT_ONCE + row)]
