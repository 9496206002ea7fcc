"""``X @ R`` for any matrix, through the seam."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import read_only
from dimfold._kernels.job import ALWAYS_AVAILABLE
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.checks import all_finite
from dimfold._matrix.seam import InMemory, LocalMatrix, Matrix
from dimfold._projection.matrix import RandomMatrix, refuse_overflow
from dimfold._projection.scattered import ROWS_AT_ONCE, project_dense_scattered

_MOST_SPARE_BYTES = 18_000_000
_TILE_BYTES = 1 << 21
_WORK_PER_DENSE_BLOCK = 100_000_000
# A sparse block may be converted to floats, sorted, and have one row in the sort's second buffer.
_BYTES_PER_ENTRY = 40
_LEAST_BLOCK_ENTRIES, _MOST_BLOCK_ENTRIES = 1 << 10, 1 << 20
# A brief job keeps to what a Job takes for granted, because asking the system for more can take a millisecond.
_BRIEF_ENTRIES = 1 << 22


def check_finite(out: np.ndarray) -> None:
    if not all_finite(out):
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


def _blas_cost(R: RandomMatrix, dtype: np.dtype) -> float:
    return R.n_components * dtype.itemsize / 400


def _takes_blas(R: RandomMatrix, dtype: np.dtype) -> bool:
    """Whether dense rows are multiplied sooner by all of R than by its non-zeros."""
    return R.is_dense or _blas_cost(R, dtype) < 0.6 + R.cost / 6


def _project_block(R: RandomMatrix, spare_bytes: int, out: np.ndarray, block: Block, _: int) -> None:
    if isinstance(block, SparseBlock):
        R.project_sparse(block, out, spare_bytes)
        return
    if _takes_blas(R, out.dtype):
        with np.errstate(all="ignore"):
            _project_by_tiles(R, block, out, spare_bytes)
    elif ROWS_AT_ONCE * out[0].nbytes <= spare_bytes:
        sums = aligned_zeros((ROWS_AT_ONCE * R.n_components,), out.dtype)
        project_dense_scattered(read_only(block), out, R.stream, R.scale, R.pattern, sums)
    else:
        for row in range(len(block)):
            one = scipy.sparse.csr_array(block[row : row + 1])
            R.project_sparse(SparseBlock.of(one.indptr, one.indices, one.data, R.n_features), out[row])
    check_finite(out)


def _plan_dense(R: RandomMatrix, matrix: Matrix) -> tuple[int, dict[str, Any]]:
    """The spare bytes for each block, and the options of ``map``."""
    row_bytes = R.n_components * matrix.dtype.itemsize
    if _takes_blas(R, matrix.dtype):
        cost, wanted = 0.2 + _blas_cost(R, matrix.dtype), 2 * min(_TILE_BYTES, R.n_features * (row_bytes + 32))
    else:
        cost, wanted = 0.6 + R.cost / 6, min(_MOST_SPARE_BYTES, ROWS_AT_ONCE * row_bytes)
    spare_bytes = max(matrix.job.room(wanted), 2 * (row_bytes + 32))
    options = {"cost": cost, "memory": spare_bytes}
    if isinstance(matrix, InMemory) and matrix.block.dtype == matrix.dtype:  # type: ignore[union-attr]
        # Each block generates R again, so blocks that need no copy are as tall as Ctrl-C allows.
        options["max_entries"] = int(_WORK_PER_DENSE_BLOCK / (cost * (1 + R.n_components / 50 / R.n_features)))
    return spare_bytes, options


def _plan_sparse(R: RandomMatrix, matrix: Matrix) -> tuple[int, dict[str, Any]]:
    """The same for sparse rows, and for a lazy matrix, which is not asked what it holds: it would compute a chunk."""
    is_local, n_rows = isinstance(matrix, LocalMatrix), matrix.shape[0]
    n_entries = matrix.n_entries if is_local else n_rows * R.n_features
    cost = min(R.cost, 1 + R.n_components / 50 + R.cost * 2 * R.n_features / (n_entries + 1)) if R.is_dense else R.cost
    cost += R.n_components / 4 * n_rows / (n_entries + n_rows + 1)  # for writing the result
    block_entries = min(_MOST_BLOCK_ENTRIES, n_entries + n_rows + 1)
    spare_bytes = min(_MOST_SPARE_BYTES, 4 * R.n_components * n_entries) if R.is_dense else 0
    is_brief = n_entries < _BRIEF_ENTRIES
    if is_brief:
        spare_bytes = min(spare_bytes, R.most_kept_bytes)
    if not is_local:  # its rows may be dense, and want all of R as one tile
        for_tiles = (2 * R.n_features + ROWS_AT_ONCE) * (8 * R.n_components + 32)
        spare_bytes = min(_MOST_SPARE_BYTES, max(spare_bytes, for_tiles))
    n_threads = matrix.job.threads_for((n_entries + n_rows) * cost)
    if is_brief and is_local:
        modest = (ALWAYS_AVAILABLE // n_threads - spare_bytes) // _BYTES_PER_ENTRY
        if modest > max(32 * _LEAST_BLOCK_ENTRIES, 32 * R.n_features * R.is_dense):  # each block makes its rows again
            block_entries = min(block_entries, modest)
    wanted = n_threads * (_BYTES_PER_ENTRY * block_entries + spare_bytes)
    room = matrix.job.room(wanted)
    block_entries = max(block_entries * room // wanted, min(block_entries, _LEAST_BLOCK_ENTRIES))
    spare_bytes = max(0, min(spare_bytes * room // wanted, room - _BYTES_PER_ENTRY * block_entries))
    memory = _BYTES_PER_ENTRY * block_entries + spare_bytes
    return spare_bytes, {"cost": cost, "memory": memory, "max_entries": block_entries}


def project(R: RandomMatrix, matrix: Matrix, out: np.ndarray | None = None) -> Any:
    """``matrix @ R``. Sparse rows may be unsorted: a block is sorted when a kernel finds that it must be."""
    is_dense = isinstance(matrix, LocalMatrix) and not matrix.is_sparse
    spare_bytes, options = (_plan_dense if is_dense else _plan_sparse)(R, matrix)
    return matrix.map(partial(_project_block, R, spare_bytes), R.n_components, matrix.dtype, out=out, **options)
