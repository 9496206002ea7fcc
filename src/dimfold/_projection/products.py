"""``X @ R`` for any matrix, through the seam."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._kernels.jit import kernel, read_only
from dimfold._kernels.simd import aligned_zeros
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.seam import LocalMatrix, Matrix
from dimfold._projection.matrix import RandomMatrix, refuse_overflow
from dimfold._projection.row_checks import all_finite
from dimfold._projection.scattered import ROWS_AT_ONCE, project_dense_scattered

_MOST_SPARE_BYTES = 18_000_000
_TILE_BYTES = 1 << 21
# A sparse block may be converted to floats, sorted, and have one row in the sort's second buffer.
_BYTES_PER_ENTRY = 40
_LEAST_BLOCK_ENTRIES, _MOST_BLOCK_ENTRIES = 1 << 10, 1 << 20


@kernel
def _is_finite(values: np.ndarray) -> bool:
    return all_finite(values, 0, len(values))


def check_finite(out: np.ndarray) -> None:
    if not _is_finite(out.reshape(-1)):
        refuse_overflow(out.dtype)


def tile_height(R: RandomMatrix, dtype: Any, n_bytes: int) -> int:
    """How many rows of R to generate at a time, in ``n_bytes`` with their numbers."""
    return max(1, min(R.n_features, n_bytes // (R.n_components * np.dtype(dtype).itemsize + 32)))


def tiles(R: RandomMatrix, dtype: Any, height: int, part: int = 0, n_parts: int = 1) -> Iterator[tuple[slice, Any]]:
    """R as (features, rows) pairs, or every ``n_parts``-th of them. Each tile overwrites the last."""
    buffer = np.empty((height, R.n_components), dtype)
    for first in range(part * height, R.n_features, n_parts * height):
        end = min(first + height, R.n_features)
        yield slice(first, end), R.rows(np.arange(first, end), buffer[: end - first])


def _project_by_tiles(R: RandomMatrix, rows: np.ndarray, out: np.ndarray, spare_bytes: int) -> None:
    height = tile_height(R, out.dtype, spare_bytes // 2)
    step = max(1, spare_bytes // 2 // out[0].nbytes)
    for features, tile in tiles(R, out.dtype, height):
        if features.start == 0:
            np.matmul(rows[:, features], tile, out=out)
        else:
            for first in range(0, len(rows), step):
                out[first : first + step] += rows[first : first + step, features] @ tile


def _project_block(R: RandomMatrix, spare_bytes: int, out: np.ndarray, block: Block, _: int) -> None:
    if isinstance(block, SparseBlock):
        R.project_sparse(block, out, spare_bytes)
        return
    if R.family in ("signs", "full"):
        with np.errstate(all="ignore"):
            _project_by_tiles(R, block, out, spare_bytes)
    elif ROWS_AT_ONCE * out[0].nbytes <= spare_bytes:
        sums = aligned_zeros((ROWS_AT_ONCE * R.n_components,), out.dtype)
        project_dense_scattered(read_only(block), out, R.stream, R.scale, R.shape, sums)
    else:
        for row in range(len(block)):
            one = scipy.sparse.csr_array(block[row : row + 1])
            R.project_sparse(SparseBlock.of(one.indptr, one.indices, one.data, R.n_features), out[row])
    check_finite(out)


def project(R: RandomMatrix, matrix: Matrix, out: np.ndarray | None = None) -> Any:
    """``matrix @ R``. Sparse rows may be unsorted: a block is sorted when a kernel finds that it must be."""
    job, row_bytes = matrix.job, R.n_components * matrix.dtype.itemsize
    # A lazy matrix is not asked what it holds, since it would have to compute a chunk.
    n_entries, is_sparse = (matrix.n_entries, matrix.is_sparse) if isinstance(matrix, LocalMatrix) else (2**40, True)
    if not is_sparse:
        few_nonzeros = R.family in ("narrow", "scattered")
        wanted = ROWS_AT_ONCE * row_bytes if few_nonzeros else 2 * min(_TILE_BYTES, R.n_features * (row_bytes + 32))
        spare_bytes = job.room(min(wanted, _MOST_SPARE_BYTES))
        memory = spare_bytes if few_nonzeros else max(spare_bytes, 2 * row_bytes)
        cost = R.cost / 6 if few_nonzeros else R.n_components / 50
        function = partial(_project_block, R, spare_bytes)
        return matrix.map(function, R.n_components, matrix.dtype, out=out, cost=cost, memory=memory)

    cost = R.cost + R.n_components / 8 * matrix.shape[0] / (n_entries + matrix.shape[0] + 1)
    n_threads = job.threads_for(n_entries * cost)
    block_entries = min(_MOST_BLOCK_ENTRIES, n_entries + matrix.shape[0] + 1)
    keeps_rows = R.family == "full" or not isinstance(matrix, LocalMatrix)
    spare_bytes = min(_MOST_SPARE_BYTES, 130 * n_entries) if keeps_rows else 0
    wanted = n_threads * (_BYTES_PER_ENTRY * block_entries + spare_bytes)
    share = job.room(wanted) / wanted
    spare_bytes = int(spare_bytes * share)
    block_entries = max(math.floor(block_entries * share), min(block_entries, _LEAST_BLOCK_ENTRIES))
    return matrix.map(
        partial(_project_block, R, spare_bytes),
        R.n_components,
        matrix.dtype,
        out=out,
        cost=cost,
        memory=_BYTES_PER_ENTRY * block_entries + spare_bytes,
        max_entries=block_entries,
    )
