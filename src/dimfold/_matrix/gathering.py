"""Copies of chosen rows of a matrix, in one pass, wherever its rows are kept."""

import operator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._matrix.blocks import DENSE_BLOCK_ENTRIES, Block, SparseBlock
from dimfold._matrix.seam import Matrix


def _keep_rows(rows: np.ndarray | None, columns: Any, kept: list[Any], block: Block, first_row: int) -> None:
    chosen: Any = slice(None)
    if rows is not None:
        chosen = rows[slice(*rows.searchsorted([first_row, first_row + block.shape[0]]))] - first_row
        if not len(chosen):
            return
    part = (block.tocsr() if isinstance(block, SparseBlock) else block)[chosen]
    kept.append((first_row, part if columns is None else part[:, columns]))


def gathered(matrix: Matrix, rows: np.ndarray | None, columns: np.ndarray | None = None, sort: bool = False) -> Block:
    """The sorted ``rows`` and ``columns``, which briefly take twice their size. ``sort`` orders each row's indices.

    Without ``rows``, the blocks of ``matrix`` must be its own, as those of a view that copies them are.
    """
    # A block's rows are copied before its columns are chosen, so where many are wanted it must be small.
    max_entries = DENSE_BLOCK_ENTRIES if rows is not None and len(rows) * 50 > matrix.shape[0] else None
    kept: list[Any] = matrix.reduce(partial(_keep_rows, rows, columns), list, cost=0.1, max_entries=max_entries)
    parts = [part for _, part in sorted(kept, key=operator.itemgetter(0))]
    if not matrix.is_sparse:
        return np.vstack(parts)
    X = scipy.sparse.vstack(parts, format="csr")
    if sort:
        X.sort_indices()
    return SparseBlock.of(X.indptr, X.indices, X.data, X.shape[1])
