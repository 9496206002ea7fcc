"""Views of a matrix whose blocks are changed on their way to a function: columns shifted, weighted or dropped."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from dimfold._matrix.blocks import DENSE_BLOCK_ENTRIES, Block, SparseBlock, index_dtype
from dimfold._matrix.by_columns import ByColumns
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.transposing import transposed_rows

T = TypeVar("T")


def _call_prepared(prepare: Callable[[Block], Block], function: Any, target: Any, block: Block, *rest: Any) -> None:
    function(target, prepare(block), *rest)


class Prepared(Matrix):
    def __init__(self, inner: Matrix, prepare: Callable[[Block], Block], n_columns: int) -> None:
        self._inner, self._prepare = inner, prepare
        self.job, self.dtype, self.is_sparse, self.n_entries = inner.job, inner.dtype, inner.is_sparse, inner.n_entries
        self.shape = (inner.shape[0], n_columns)
        self.sum_cost = inner.sum_cost
        self.read_cost = inner.read_cost + (2.0 if inner.is_sparse else 0.4)

    def _forward(self, function: Any, max_entries: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        if self.is_sparse:  # each block is copied, so it must be small
            max_entries = min(max_entries or DENSE_BLOCK_ENTRIES, DENSE_BLOCK_ENTRIES)
        return partial(_call_prepared, self._prepare, function), {**options, "max_entries": max_entries}

    def map(self, function: Callable[..., object], n_columns: int, dtype: Any, **options: Any) -> Any:
        function, options = self._forward(function, **options)
        return self._inner.map(function, n_columns, dtype, **options)

    def reduce(
        self,
        function: Callable[..., object],
        start: Callable[[], T],
        combine: Callable[[T, T], T] = operator.iadd,
        **options: Any,
    ) -> T:
        function, options = self._forward(function, **options)
        return self._inner.reduce(function, start, combine, **options)


def _subtract(offsets: np.ndarray, block: Block) -> Block:
    if not isinstance(block, SparseBlock):
        return block - offsets
    indptr, indices, data, (n_rows, n_columns) = block = block.trimmed()
    columns = np.flatnonzero(offsets)
    shifts = offsets.take(indices)
    every_row = np.tile(columns, n_rows)
    row_starts = np.arange(n_rows + 1) * len(columns)
    hits = np.flatnonzero(shifts)
    if np.array_equal(indices[hits], every_row) and np.array_equal(hits.searchsorted(indptr), row_starts):
        return SparseBlock.of(indptr, indices, data - shifts, n_columns)
    # Some row lacks one of those columns, so its entries must be made.
    shifted = block.tocsr() - scipy.sparse.csr_array((offsets[every_row], every_row, row_starts), shape=block.shape)
    return SparseBlock.of(shifted.indptr, shifted.indices, shifted.data, n_columns)


def with_offsets(matrix: Matrix, offsets: np.ndarray) -> Matrix:
    """``matrix`` with ``offsets`` subtracted from each row. For sparse rows, only full columns should have one."""
    return Prepared(matrix, partial(_subtract, offsets), matrix.shape[1]) if offsets.any() else matrix


def _weigh(weights: np.ndarray, block: Block) -> Block:
    if not isinstance(block, SparseBlock):
        return block * weights
    indptr, indices, data, shape = block.trimmed()
    return SparseBlock.of(indptr, indices, data * weights.take(indices), shape[1])


def with_weights(matrix: Matrix, weights: np.ndarray) -> Matrix:
    """``matrix @ diag(weights)``."""
    return Prepared(matrix, partial(_weigh, weights), matrix.shape[1])


def transposed(matrix: Matrix, weights: np.ndarray | None) -> Matrix | None:
    """``(matrix @ diag(weights))'`` for a matrix in memory, or None.

    Sparse rows are copied, if that leaves plenty of room. Dense ones must be real and need no weights.
    """
    if not isinstance(matrix, InMemory):
        return None
    if not isinstance(block := matrix.block, SparseBlock):
        return InMemory(block.T, matrix.job) if weights is None and block.dtype.kind != "c" else None
    if isinstance(matrix, ByColumns) and weights is None and matrix.dtype.kind != "c":
        return InMemory(matrix.columns.block, matrix.job)
    n_bytes = (matrix.n_entries + matrix.shape[1]) * (block.indices.itemsize + max(8, block.data.itemsize))
    if not matrix.job.fits(4 * n_bytes):
        return None
    matrix.job.hold(n_bytes, "A transposed copy")
    columns = transposed_rows(block, matrix.job)
    data = columns.data if weights is None else columns.data * np.repeat(weights, np.diff(columns.indptr))
    data = data.conj() if data.dtype.kind == "c" else data
    return InMemory(SparseBlock.of(columns.indptr, columns.indices, data, matrix.shape[0]), matrix.job)


def _renumber(new_numbers: np.ndarray, n_columns: int, block: Block) -> Block:
    assert isinstance(block, SparseBlock)
    indptr, indices, data, _ = block.trimmed()
    return SparseBlock.of(indptr, new_numbers.astype(indices.dtype, copy=False)[indices], data, n_columns)


def without_empty_columns(matrix: Matrix, used: np.ndarray) -> Matrix:
    """The columns of a sparse matrix that the mask ``used`` marks. The others may hold only stored zeros.

    Such a zero lands in a neighbouring column, so the result is fit for products only.
    """
    n_used = int(used.sum())
    new_numbers = np.maximum(np.cumsum(used, dtype=index_dtype(n_used)) - 1, 0)
    renumber = partial(_renumber, new_numbers, n_used)
    if isinstance(matrix, InMemory) and isinstance(block := matrix.block, SparseBlock):
        n_bytes = block.indices.nbytes + block.indptr.nbytes
        if matrix.job.fits(4 * n_bytes):
            matrix.job.hold(n_bytes, "Renumbering the columns")
            return InMemory(renumber(block), matrix.job)
    return Prepared(matrix, renumber, n_used)
