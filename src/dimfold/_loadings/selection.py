"""Some columns, some rows or a small block of a matrix, wherever its rows are kept."""

from functools import partial

import numpy as np

from dimfold._matrix.blocks import DENSE_BLOCK_ENTRIES, Block, SparseBlock
from dimfold._matrix.gathering import gathered
from dimfold._matrix.prepared import Prepared
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._operators.base import Centred, Operator, Weighted, Wrapper
from dimfold._operators.matrix import MatrixOperator
from dimfold._operators.standardised import Standardisation, add_squared_lengths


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


def copy_size(matrix: Matrix) -> int:
    return matrix.n_entries * (16 if matrix.is_sparse else 8) + 8 * matrix.shape[0]


def in_memory(matrix: Matrix, rows: np.ndarray | None = None) -> InMemory:
    """A copy of the sorted ``rows``, or of all of a view from ``with_columns``, whose blocks are its own."""
    return InMemory(gathered(matrix, rows), matrix.job)


def submatrix(matrix: Matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The entries in the sorted ``rows`` and ``columns``, as a new dense array of float64."""
    X = gathered(matrix, rows, columns)
    return (X.tocsr().toarray() if isinstance(X, SparseBlock) else X).astype(np.float64, copy=False)


def _row_squares(weights: np.ndarray, center: np.ndarray, out: np.ndarray, block: Block, _: int) -> None:
    """Squared norms of the rows of ``(block - center) * weights``, less that of an empty row."""
    if isinstance(block, SparseBlock):
        out[:] = 0
        add_squared_lengths(*block[:3], center, weights, out[:, 0])
    else:
        values = block * weights
        out[:, 0] = np.vecdot(values, values - 2 * center * weights)


class Standardised(Wrapper):
    """A standardised matrix for sparse vectors: it gives blocks of entries, and ``adjoint`` skips unused rows."""

    def __init__(self, matrix: Matrix, standardisation: Standardisation) -> None:
        super().__init__(standardisation.operator(matrix))
        n, self._stored = matrix.shape[1], standardisation.stored(matrix)
        self._weights = np.ones(n) if standardisation.weights is None else standardisation.weights
        self._center = np.zeros(n) if standardisation.center is None else standardisation.center
        self._standardisation = standardisation

    def apply(self, V: np.ndarray) -> np.ndarray:
        return self.inner.apply(V)

    def gram(self, V: np.ndarray) -> np.ndarray:
        return self.inner.gram(V)

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(U.any(axis=1))
        share, size = len(rows) / len(U), copy_size(self._stored)
        if not (0 < share < 0.1 and size > 2_000_000 and self.job.fits(8 * share * size)):
            return self.inner.adjoint(U)
        part: Operator = MatrixOperator(in_memory(self._stored, rows))
        part = part if self._standardisation.center is None else Centred(part, self._center)
        part = part if self._standardisation.weights is None else Weighted(part, self._weights)
        return part.adjoint(U[rows])

    def entries(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return (submatrix(self._stored, rows, columns) - self._center[columns]) * self._weights[columns]

    def squared_norms(self) -> tuple[np.ndarray, np.ndarray]:
        """Of the rows, and of the columns."""
        center = self._center * self._weights
        function = partial(_row_squares, self._weights, self._center)
        squares = self._stored.map(function, 1, np.float64, cost=4, max_entries=DENSE_BLOCK_ENTRIES)
        return squares[:, 0] + center @ center, self._standardisation.column_norms**2
