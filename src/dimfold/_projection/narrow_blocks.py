"""Sparse rows times the default kind of R, whose blocks are narrow. ``row_checks`` states the contract.

Columns are taken in groups of blocks whose sums fit the first-level cache. Vector code turns a chunk of entries into
slots, and scalar code adds each value to its slots. Positive and negative terms have separate slots, so that the scalar
part is one load, one addition and one store for each non-zero of R.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import SIXTEEN, block_start, keys_of, word
from dimfold._projection.row_checks import in_order, row_range, store_part

_CHUNK = 128
_LOOKAHEAD = 512
_HASHED_AT_ONCE = simd.lanes(64)
_GROUP_COLUMNS, _GROUP_BLOCKS = 2048, 32
# sums[c] has the positive terms of a group's column c, and sums[_NEGATIVE + c] the others. The last block of an odd
# count has an unused partner, whose terms land in the _SPARE columns.
_SPARE = 32
_NEGATIVE = _GROUP_COLUMNS + _SPARE
_N_SUMS = 2 * _NEGATIVE
# A word serves a pair of blocks: slots[_PAIR_STRIDE * pair + 2 * entry + (0 or 1)].
_PAIR_STRIDE = 2 * _CHUNK
_N_SLOTS = _PAIR_STRIDE * _GROUP_BLOCKS // 2


@kernel(inline=True)
def _pair_in_lanes(table: np.ndarray, pair: int) -> Any:
    both = np.uint32(table[2 * pair] | (np.uint32(table[2 * pair + 1]) << 16))
    return simd.reinterpret(simd.splat(both, _HASHED_AT_ONCE), np.uint16)


@kernel(inline=True)
def _find_slots(
    slots: np.ndarray, stream: int, features: np.ndarray, first_pair: int, starts: np.ndarray, widths: np.ndarray
) -> None:
    for entry in range(0, len(features), len(_HASHED_AT_ONCE)):
        keys = keys_of(stream, simd.load_first(features, entry, len(features) - entry, _HASHED_AT_ONCE))
        for pair in range(len(starts) // 2):
            halves = simd.reinterpret(word(keys, first_pair + pair), np.uint16)
            places = simd.convert(halves << 1, np.uint32) * simd.convert(_pair_in_lanes(widths, pair), np.uint32)
            columns = simd.convert(places >> 16, np.uint16) + _pair_in_lanes(starts, pair)
            slot = simd.select(simd.reinterpret(halves, np.int16) < 0, columns + _NEGATIVE, columns)
            simd.store(slots, _PAIR_STRIDE * pair + 2 * entry, slot)


@kernel(inline=True)
def _add_pairs(sums: np.ndarray, slots: np.ndarray, offset: int, values: np.ndarray, n_pairs: int) -> None:
    for entry in range(len(values)):
        value = np.float64(values[entry])
        for pair in range(n_pairs):
            at = offset + _PAIR_STRIDE * pair + 2 * entry
            sums[slots[np.uintp(at)]] += value
            sums[slots[np.uintp(at + 1)]] += value


@kernel(inline=True)
def _clear(sums: np.ndarray, column: int) -> None:
    simd.store(sums, column, simd.splat(0.0, SIXTEEN))
    simd.store(sums, _NEGATIVE + column, simd.splat(0.0, SIXTEEN))


@kernel
def project_narrow_blocks(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stream: int,
    n_features: int,
    n_components: int,
    scale: float,
    n_blocks: int,
) -> bool:
    sums, slots = stack_array(_N_SUMS, np.float64), stack_array(_N_SLOTS, np.uint16)
    starts, widths = stack_array(_GROUP_BLOCKS, np.uint16), stack_array(_GROUP_BLOCKS, np.uint16)
    width, n_wider = n_components // n_blocks, n_components % n_blocks
    group_blocks = min(_GROUP_BLOCKS, _GROUP_COLUMNS // (width + (n_wider > 0)) // 8 * 8)
    n_rows = len(indptr) - 1
    last_entry = min(indptr[n_rows], len(indices))
    faults = 0
    for first_block in range(0, n_blocks, group_blocks):
        count = min(group_blocks, n_blocks - first_block)
        n_pairs = (count + 1) // 2
        first_column = block_start(first_block, width, n_wider)
        n_columns = block_start(first_block + count, width, n_wider) - first_column
        starts[2 * n_pairs - 1], widths[2 * n_pairs - 1] = _GROUP_COLUMNS, _SPARE
        for block in range(count):
            starts[block] = block_start(first_block + block, width, n_wider) - first_column
            widths[block] = width + (first_block + block < n_wider)
        for column in range(0, n_columns, 16):
            _clear(sums, column)
        for column in range(_GROUP_COLUMNS, _NEGATIVE, 16):
            _clear(sums, column)

        chunk = chunk_end = int(indptr[0])  # a chunk runs across rows, to keep the vectors full
        for row in range(n_rows):
            entry, end = row_range(indptr, indices, row)
            if first_block == 0 and not in_order(indices, entry, end, n_features):
                return False
            while entry < end:
                if entry == chunk_end:
                    chunk, chunk_end = entry, min(entry + _CHUNK, last_entry)
                    for ahead in range(chunk + _LOOKAHEAD, chunk + _LOOKAHEAD + _CHUNK, 8):
                        simd.prefetch(indices, ahead)
                        simd.prefetch(data, ahead)
                    features = indices[chunk:chunk_end]
                    _find_slots(slots, stream, features, first_block // 2, starts[: 2 * n_pairs], widths)
                values = data[entry : min(end, chunk_end)]
                for pair in range(0, n_pairs - 3, 4):
                    _add_pairs(sums, slots, _PAIR_STRIDE * pair + 2 * (entry - chunk), values, 4)
                for pair in range(n_pairs & -4, n_pairs):
                    _add_pairs(sums, slots, _PAIR_STRIDE * pair + 2 * (entry - chunk), values, 1)
                entry += len(values)
            for column in range(0, n_columns, 16):
                total = simd.load(sums, column, SIXTEEN) - simd.load(sums, _NEGATIVE + column, SIXTEEN)
                at = row * n_components + first_column + column
                faults |= store_part(out, at, n_columns - column, total * scale, count == n_blocks)
                _clear(sums, column)
    return faults == 0
