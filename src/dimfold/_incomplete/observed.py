"""From the caller's matrix to checked blocks in which NaN, or an entry that is not stored, is unknown."""

from typing import Any, NoReturn

import numpy as np
import scipy.sparse

from dimfold._kernels.jit import read_only
from dimfold._kernels.job import Job
from dimfold._matrix import checks
from dimfold._matrix.blocks import Block, SparseBlock, count_entries, result_dtype
from dimfold._matrix.inputs import check_size, hold_conversion
from dimfold._matrix.seam import InMemory, LocalMatrix, Matrix
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.dask_arrays import is_dask, refuse_dask
from dimfold._matrix.sources.stored import as_source_if_mapped
from dimfold._matrix.sources.streamed import bind

_MOST_BLOCK_ENTRIES, _LEAST_BLOCK_ENTRIES = 1 << 18, 1 << 12


def block_options(matrix: Matrix, entry_bytes: float, memory: float = 0, most: int | None = None) -> dict[str, Any]:
    """For a pass whose function needs ``memory``, and ``entry_bytes`` more for each entry of its block."""
    job, size = matrix.job, matrix.n_entries + matrix.shape[0] + 1
    wanted, n_threads = min(most or size, _MOST_BLOCK_ENTRIES), job.threads_for(10 * size)
    each_thread = job.room(n_threads * (memory + wanted * entry_bytes)) / n_threads
    max_entries = min(wanted, max(_LEAST_BLOCK_ENTRIES, int((each_thread - memory) / entry_bytes)))
    return {"memory": int(memory + max_entries * entry_bytes), "max_entries": max_entries}


def _refuse_duplicates(rows: np.ndarray, columns: np.ndarray, first_row: int) -> NoReturn:
    order = np.lexsort((columns, rows))
    twin = order[((np.diff(rows[order]) == 0) & (np.diff(columns[order]) == 0)).argmax()]
    raise ValueError(
        f"X has duplicate entries at row {first_row + rows[twin]}, column {columns[twin]}. Two observations of one "
        "value do not add up: keep one of them, or their mean."
    )


def _check_block(_: object, block: Block, first_row: int) -> None:
    if not isinstance(block, SparseBlock):
        if (infinite := np.isinf(block)).any():
            row, column = np.argwhere(infinite)[0]
            checks.refuse_value(np.inf, first_row + row, column, "X")
        return
    if not count_entries(block):
        return
    low, high, n_falls = checks.scan_indices(block.indptr, block.indices)
    if low < 0 or high >= block.shape[1]:
        checks.check_range(block.indices[block.entries], block.shape[1], "column", "X")
    if (infinite := np.isinf(block.data[block.entries])).any():
        entry = infinite.argmax()
        checks.refuse_value(np.inf, first_row + row_numbers(block)[entry], block.indices[block.entries][entry], "X")
    if n_falls and not block.tocsr().sorted_indices().has_canonical_format:
        _refuse_duplicates(row_numbers(block), block.indices[block.entries], first_row)


def row_numbers(block: SparseBlock) -> np.ndarray:
    """The row of each stored entry."""
    return np.repeat(np.arange(block.shape[0]), np.diff(block.indptr))


def _stored_in_frame(X: Any) -> Any:
    """A DataFrame of sparse columns that omit NaN as a sparse matrix; anything else as it is."""
    if not (checks.is_pandas_frame(X) and X.shape[1]):
        return X
    if not all((omitted := getattr(dtype, "fill_value", 0)) != omitted for dtype in X.dtypes):
        return X
    columns = [column.array for _, column in X.items()]
    values = np.concatenate([column.sp_values for column in columns])
    rows = np.concatenate([column.sp_index.indices for column in columns])
    return scipy.sparse.csc_array((values, rows, np.cumsum([0, *(column.npoints for column in columns)])), X.shape)


def _unchecked_block(X: Any) -> Block:
    is_sparse: bool = scipy.sparse.issparse(X)
    if not is_sparse:
        return checks.dense_numbers(X)
    block = checks.sparse_rows(X)
    if X.format == "coo" and count_entries(block) < X.nnz:  # the conversion has added some up
        _refuse_duplicates(X.row, X.col, 0)
    return block


def _checked_rows(rows: Any, first_row: int) -> Block:
    block = _unchecked_block(rows)
    _check_block(None, block, first_row)
    return block


def as_observed(X: Any, job: Job, min_rows: int) -> LocalMatrix:
    """Check ``X``. Unlike other matrices, the result may hold NaN, and a duplicate entry is an error."""
    if is_dask(X):
        raise refuse_dask()
    if isinstance(X := as_source_if_mapped(X, job, "X"), Source):
        matrix = bind(X, job, _checked_rows)
    else:
        hold_conversion(X := _stored_in_frame(X), job, "X")
        matrix = InMemory(_unchecked_block(X), job)
        matrix.reduce(_check_block, int, cost=0.3, max_entries=block_options(matrix, 24)["max_entries"])
    check_size(matrix.shape, "X", min_rows)
    return matrix


def flattened(block: Block) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """``(indptr, indices, values)`` with floating-point values. A dense block has no indices: each row is whole."""
    if isinstance(block, SparseBlock):
        indptr, indices, values = block.indptr - np.int64(block.indptr[0]), block.indices, block.data[block.entries]
        return indptr, indices[block.entries], read_only(values.astype(result_dtype(values.dtype), copy=False))
    return np.arange(len(block) + 1, dtype=np.int64) * block.shape[1], None, read_only(block.ravel())
