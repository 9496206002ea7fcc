"""Sparse rows put in order, several times faster than SciPy does it."""

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel, read_only
from dimfold._matrix.blocks import SparseBlock, result_dtype

_LANES = simd.lanes(32)
_LONGEST_RANKED_ROW = 256
_DIGIT_BITS = 8


@kernel(inline=True)
def _sort_by_rank(
    indices: np.ndarray, data: np.ndarray, new_indices: np.ndarray, new_data: np.ndarray, ranks: np.ndarray
) -> bool:
    """Put each entry after as many as have a smaller index. Return False if there are duplicates, which then clash."""
    n = len(indices)
    for first in range(0, n, len(_LANES)):
        some = simd.load_first(indices, first, n - first, _LANES)
        rank = some & 0
        for entry in range(n):
            rank = simd.select(indices[entry] < some, rank + 1, rank)
        simd.store(ranks, first, rank)
    total = 0
    for entry in range(n):
        place = np.uintp(ranks[entry])
        new_indices[place], new_data[place] = indices[entry], data[entry]
        total += ranks[entry]
    return 2 * total == n * (n - 1)


@kernel(inline=True)
def _sort_by_digit(
    indices: np.ndarray, data: np.ndarray, new_indices: np.ndarray, new_data: np.ndarray, shift: int, places: np.ndarray
) -> None:
    """One stable pass of a radix sort."""
    mask = len(places) - 1
    for digit in range(len(places)):
        places[digit] = 0
    for entry in range(len(indices)):
        places[np.uintp((indices[entry] >> shift) & mask)] += 1
    total = 0
    for digit in range(len(places)):
        places[digit], total = total, total + places[digit]
    for entry in range(len(indices)):
        bucket = np.uintp((indices[entry] >> shift) & mask)
        place = np.uintp(places[bucket])
        new_indices[place], new_data[place] = indices[entry], data[entry]
        places[bucket] += 1


@kernel(inline=True)
def _add_duplicates(indices: np.ndarray, data: np.ndarray) -> int:
    """Merge equal neighbours in place, and return how many entries are left."""
    last = 0
    for entry in range(1, len(indices)):
        if indices[entry] == indices[last]:
            data[last] += data[entry]
        else:
            last += 1
            indices[last], data[last] = indices[entry], data[entry]
    return last + 1


@kernel
def _sort_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    new_indptr: np.ndarray,
    new_indices: np.ndarray,
    new_data: np.ndarray,
    n_digits: int,
    spare_indices: np.ndarray,
    spare_data: np.ndarray,
    counts: np.ndarray,
) -> None:
    filled = 0
    new_indptr[0] = 0
    for row in range(len(indptr) - 1):
        row_indices, row_data = indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]
        n = len(row_indices)
        here, other = (
            (new_indices[filled : filled + n], new_data[filled : filled + n]),
            (spare_indices[:n], spare_data[:n]),
        )
        if n > _LONGEST_RANKED_ROW or not _sort_by_rank(row_indices, row_data, here[0], here[1], counts):
            if n_digits & 1:  # the passes alternate between the two buffers, and must end in the result
                here, other = other, here
            for entry in range(n):
                here[0][entry], here[1][entry] = row_indices[entry], row_data[entry]
            for digit in range(n_digits):
                _sort_by_digit(here[0], here[1], other[0], other[1], digit * _DIGIT_BITS, counts)
                here, other = other, here
            n = _add_duplicates(here[0], here[1])
        filled += n
        new_indptr[row + 1] = filled


def as_floats(block: SparseBlock) -> SparseBlock:
    """The same rows with values of the result's type. Only these rows are copied, and only if need be."""
    dtype = result_dtype(block.data.dtype)
    if block.data.dtype == dtype:
        return block
    indptr, indices, data, shape = block.trimmed()
    return SparseBlock.of(indptr, indices, data.astype(dtype), shape[1])


def sorted_rows(block: SparseBlock) -> SparseBlock:
    """A copy with sorted rows of floats, and duplicates added up in their stored order. Indices must be in range."""
    indptr, indices, data, shape = as_floats(block)
    n_entries, longest = int(indptr[-1] - indptr[0]), int(np.diff(indptr).max(initial=0))
    new = np.empty_like(indptr), np.empty(n_entries, indices.dtype), np.empty(n_entries, data.dtype)
    spare = np.empty(longest, indices.dtype), np.empty(longest, data.dtype)
    n_digits = -(-(shape[1] - 1).bit_length() // _DIGIT_BITS)
    counts = np.empty(max(1 << _DIGIT_BITS, _LONGEST_RANKED_ROW), indices.dtype)
    _sort_rows(indptr, indices, data, *new, n_digits, *spare, counts)
    return SparseBlock(read_only(new[0]), read_only(new[1][: new[0][-1]]), read_only(new[2][: new[0][-1]]), shape)
