"""Some columns, or a small block, of a matrix, wherever its rows are kept."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.prepared import Prepared
from dimfold._matrix.seam import InMemory, Matrix


def _take_columns(columns: np.ndarray, block: Block) -> Block:
    if not isinstance(block, SparseBlock):
        return block.take(columns, axis=1)
    taken = block.tocsr()[:, columns]
    return SparseBlock.of(taken.indptr, taken.indices, taken.data, len(columns))


def with_columns(matrix: Matrix, columns: np.ndarray, n_nonzero: np.ndarray) -> Matrix:
    """A view of the sorted ``columns``. ``n_nonzero`` counts the entries in every column of ``matrix``."""
    view = Prepared(matrix, partial(_take_columns, columns), len(columns))
    view.n_entries = max(1, int(n_nonzero[columns].sum())) if matrix.is_sparse else matrix.shape[0] * len(columns)
    view.read_cost *= matrix.n_entries / view.n_entries
    return view


def _keep_block(kept: list[Any], block: Block, first_row: int) -> None:
    kept.append((first_row, block.tocsr() if isinstance(block, SparseBlock) else block))


def copy_size(view: Matrix) -> int:
    return view.n_entries * (16 if view.is_sparse else 8) + 8 * view.shape[0]


def in_memory(view: Matrix) -> InMemory:
    """The rows of a view from ``with_columns``, which briefly take twice their size."""
    blocks = [block for _, block in sorted(view.reduce(_keep_block, list), key=lambda pair: pair[0])]
    if not view.is_sparse:
        return InMemory(np.vstack(blocks), view.job)
    stacked = scipy.sparse.vstack(blocks, format="csr")
    return InMemory(SparseBlock.of(stacked.indptr, stacked.indices, stacked.data, view.shape[1]), view.job)


def _fill_rows(rows: np.ndarray, columns: np.ndarray, out: np.ndarray, _: None, block: Block, first_row: int) -> None:
    first, end = np.searchsorted(rows, [first_row, first_row + block.shape[0]])
    if first == end:
        return
    if isinstance(block, SparseBlock):
        out[first:end] = block.tocsr()[rows[first:end] - first_row][:, columns].toarray()
    else:
        out[first:end] = block[np.ix_(rows[first:end] - first_row, columns)]


def submatrix(matrix: Matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The entries in the sorted ``rows`` and ``columns``, dense. Threads fill separate rows, so not for Dask."""
    out = np.empty((len(rows), len(columns)))
    matrix.reduce(partial(_fill_rows, rows, columns, out), lambda: None, lambda *_: None, cost=0.1)
    return out
