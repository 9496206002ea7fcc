"""Sparse rows turned into columns by a counting sort, on several threads."""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import SparseBlock, count_entries, split_rows

_AHEAD = 96  # entries
_CACHED_ENTRIES = 1 << 19  # a copy of no more stays in the caches, where fetching ahead only adds work


@kernel
def _count(indices: np.ndarray, shift: int, counts: np.ndarray) -> None:
    for entry in range(len(indices)):
        counts[np.uintp(indices[entry] >> shift)] += 1


@kernel
def _accumulate(places: np.ndarray, new_indptr: np.ndarray) -> None:
    """From each part's counts to where its first entry of each column goes."""
    total = new_indptr[0] = 0
    for column in range(places.shape[1]):
        for part in range(len(places)):
            places[part, column], total = total, total + places[part, column]
        new_indptr[column + 1] = total


@kernel
def _place(indptr: Any, indices: Any, data: Any, first_row: int, places: Any, new_indices: Any, new_data: Any) -> None:
    last_fetched = indptr[-1] - 2 * _AHEAD if len(new_data) > _CACHED_ENTRIES else 0
    for row in range(len(indptr) - 1):
        for entry in range(np.intp(indptr[row]), np.intp(indptr[row + 1])):
            if entry < last_fetched:
                simd.prefetch(places, indices[np.uintp(entry + 2 * _AHEAD)])
                coming = places[np.uintp(indices[np.uintp(entry + _AHEAD)])]
                simd.prefetch(new_indices, coming)
                simd.prefetch(new_data, coming)
            column = np.uintp(indices[np.uintp(entry)])
            place = np.uintp(places[column])
            places[column] += 1
            new_indices[place], new_data[place] = first_row + row, data[np.uintp(entry)]


def plan_sort(block: SparseBlock, job: Job, shift: int = 0) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """For sorting entries into buckets by ``column >> shift``.

    Return each thread's part of the rows, where its first entry in each bucket goes, and where the buckets start.
    """
    n_buckets, n_entries = -(-block.shape[1] >> shift), count_entries(block)
    dtype = block.indices.dtype if block.shape[0] < 2**31 else np.int64
    # Each part has a count for every bucket, and those should stay small beside the copy.
    parts: list[Any] = split_rows(block, min(job.threads_for(2 * n_entries), n_entries // (4 * n_buckets + 1)))
    places, starts = np.zeros((len(parts), n_buckets), dtype), np.empty(n_buckets + 1, dtype)
    run_parallel(lambda part: _count(block.indices[parts[part][1].entries], shift, places[part]), len(parts))
    _accumulate(places, starts)
    return parts, places, starts


def transposed_rows(block: SparseBlock, job: Job) -> SparseBlock:
    """A copy of the transpose, with sorted rows. Indices must be in range; duplicates stay."""
    parts, places, indptr = plan_sort(block, job)
    indices, data = np.empty(indptr[-1], indptr.dtype), np.empty(indptr[-1], block.data.dtype)
    run_parallel(lambda part: _place(*parts[part][1][:3], parts[part][0], places[part], indices, data), len(parts))
    return SparseBlock.of(indptr, indices, data, block.shape[0])
