"""The operator of a matrix, wherever its rows are kept."""

from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels.aligned import CACHE_BYTES, aligned_copy, aligned_zeros, padded
from dimfold._matrix.blocks import Block, SparseBlock, single_dtype
from dimfold._matrix.prepared import Prepared
from dimfold._matrix.seam import InMemory, LocalMatrix, Matrix, is_dense_in_place
from dimfold._operators import dense, interleaved, products
from dimfold._operators.base import Adjoint, Operator
from dimfold._operators.rank_one import add_into
from dimfold._operators.sums import Sums, add_up, local_job

# In nanoseconds. Blocks this brief let all threads finish together.
_WORK_PER_SHARED_BLOCK = 2_000_000
_ROWS_PER_SINGLE_SUM = 4096
_CHEAP_READ = 0.5


def entry_cost(matrix: Matrix, width: int) -> float:
    """Rough nanoseconds for each stored entry of a product with ``width`` vectors."""
    if not matrix.is_sparse:
        of_reals = dense.entry_cost(width) if width <= dense.WIDEST else 0.3 + 0.018 * width
        return of_reals * (3 if matrix.dtype.kind == "c" else 1)
    n_bytes = 8 * matrix.shape[1] * width
    per_vector = 0.025 if n_bytes <= CACHE_BYTES else 0.055 if n_bytes < 8e6 else 0.12 if n_bytes < 3e7 else 0.2
    return 0.35 + width * per_vector


def multiply(
    matrix: Matrix,
    V: np.ndarray,
    bias: Any,
    weights: Any = None,
    factors: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """``(X * weights @ V + bias) * factors``. It is lazy for a Dask matrix."""
    V = np.ascontiguousarray(V)
    function, width = partial(products.multiply, V, bias, weights, factors), V.shape[1]
    if not isinstance(matrix, LocalMatrix | Prepared):  # Dask would compute a chunk to tell its cost
        return matrix.map(function, width, dtype or V.dtype, out=out)
    cost = entry_cost(matrix, width)
    max_entries = (
        int(_WORK_PER_SHARED_BLOCK / cost) if matrix.is_sparse else _dense_entries(matrix, V, weights is not None)
    )
    return matrix.map(function, width, dtype or V.dtype, out=out, cost=cost, max_entries=max_entries)


def _dense_entries(matrix: Matrix, vectors: np.ndarray, is_weighted: bool = False) -> int | None:
    """Products with few vectors are so quick that threads would queue for the GIL between blocks of the usual size."""
    if matrix.is_sparse or vectors.shape[1] > dense.WIDEST:
        return None
    if is_dense_in_place(matrix) and matrix.dtype == vectors.dtype and vectors.dtype.kind == "f" and not is_weighted:
        return int(_WORK_PER_SHARED_BLOCK / entry_cost(matrix, vectors.shape[1]))
    return int(max(12 * matrix.shape[1], matrix.job.room(8_000_000) // (8 * matrix.job.n_threads)))


def _entries_per_single_sum(matrix: Matrix) -> int | None:
    """How many entries are summed in float32 before the sum moves to float64. None if moving would cost too much."""
    is_far = 32 * matrix.shape[1] > CACHE_BYTES  # entries then cost twice as much
    entries = max(500_000, (100 if is_far else 200) * matrix.shape[1])
    if entries < matrix.n_entries / 2:
        return entries
    # Several threads have a sum each. A lone one splits its own, so as to be no less accurate.
    is_alone = matrix.n_entries > 1e6 and matrix.job.n_threads == 1
    return int(0.6 * matrix.n_entries) if is_alone else None


def suits_single_precision(matrix: Matrix, column_count: float) -> bool:
    """Whether products in float32 are faster, and likely good to 5e-7. Their error grows as the root of a sum's length.

    ``column_count`` is the length of a typical column, among those whose error matters.
    """
    if not matrix.is_sparse:
        return matrix.dtype == np.float32  # doubles would take longer to round than to multiply
    share = (_entries_per_single_sum(matrix) or matrix.n_entries / 2) / max(1, matrix.n_entries)
    return matrix.n_entries <= 400 * matrix.shape[0] and column_count * share <= 1200


class MatrixOperator(Operator):
    """With ``single``, vectors in single precision are multiplied in that: see ``suits_single_precision``."""

    def __init__(self, matrix: Matrix, dtype: Any = np.float64, single: bool = False) -> None:
        self.matrix, self.job, self.shape = matrix, matrix.job, matrix.shape
        self.result_dtype = matrix.dtype
        self.dtype = np.promote_types(matrix.dtype, dtype)
        self._single_dtype = single_dtype(self.dtype) if single else self.dtype
        self.gains_by_single = single
        self._small_block = matrix.small_block(entry_cost(matrix, 4))

    def cost(self, width: int) -> float:
        matrix = self.matrix
        vectors = (4 + width / 4) * sum(self.shape) + 8 * self.shape[1] * width * matrix.sum_cost
        return matrix.n_entries * (entry_cost(matrix, width) + matrix.read_cost) + vectors

    def _working(self, block: np.ndarray) -> np.ndarray:
        """Contiguous, and of the type to compute in."""
        dtype = block.dtype if block.dtype == self._single_dtype else self.dtype
        return block if block.dtype == dtype and block.flags.c_contiguous else aligned_copy(block, dtype)

    def _padded_width(self, width: int) -> int:
        return products.padded_width(width, self.dtype) if self.matrix.is_sparse else width

    def _quick_rows(self, vectors: np.ndarray) -> SparseBlock | None:
        """All rows, counted as a pass, if their product with these is too brief to go through the seam."""
        rows = self._small_block if vectors.shape[1] <= 4 else None
        self.matrix.n_passes += rows is not None
        return rows

    def _stretch(self, vectors: np.ndarray) -> int | None:
        return _entries_per_single_sum(self.matrix) if self.matrix.is_sparse and vectors.dtype != self.dtype else None

    def _sum_over_rows(self, function: Any, n_rows: int, like: np.ndarray, cost: float, sides: Any = ()) -> np.ndarray:
        matrix, width = self.matrix, like.shape[1]
        shape = (n_rows, self._padded_width(width))
        n_bytes = shape[0] * shape[1] * like.itemsize * (1 if matrix.is_sparse else 2)
        if stretch := self._stretch(like):
            in_two_levels = partial(Sums.of, function, shape, like.dtype, self.dtype)
            return add_up(matrix, in_two_levels, stretch, sides=sides, cost=cost, memory=3 * n_bytes)[:, :width]
        if (max_entries := _dense_entries(matrix, like)) and like.dtype != self.dtype:
            max_entries = min(max_entries, _ROWS_PER_SINGLE_SUM * self.shape[1])
        dtype = like.dtype if matrix.is_sparse else self.dtype  # each dense block is summed apart anyway
        start, add = partial(aligned_zeros, shape, dtype), partial(add_into, local_job(matrix))
        total = matrix.reduce(function, start, add, sides=sides, cost=cost, memory=n_bytes, max_entries=max_entries)
        return total[:, :width]

    def apply(self, V: np.ndarray) -> np.ndarray:
        V = self._working(V)
        bias = np.zeros(V.shape[1], V.dtype)
        if (rows := self._quick_rows(V)) is None:
            return np.asarray(multiply(self.matrix, V, bias))
        out = np.empty((self.shape[0], len(bias)), V.dtype)
        products.multiply(V, bias, None, None, out, rows, 0)
        return out

    def rows_in_memory(self) -> Block | None:
        return self.matrix.block if isinstance(self.matrix, InMemory) else None

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        U = self._working(U)
        if (rows := self._quick_rows(U)) is not None:
            products.add_adjoint(W := np.zeros((self.shape[1], self._padded_width(U.shape[1])), U.dtype), rows, 0, U)
            return W[:, : U.shape[1]]
        return self._sum_over_rows(products.add_adjoint, self.shape[1], U, entry_cost(self.matrix, U.shape[1]), (U,))

    def gram(self, V: np.ndarray) -> np.ndarray:
        return self.gram_with_bias(V, None)[0]

    def gram_with_bias(self, V: np.ndarray, bias: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        V = self._working(V)
        n, width = V.shape
        if width == 4 and (rows := self._quick_rows(V)) is not None:  # a step, which needs no padding
            W = np.zeros((n + 1, width), V.dtype)
            products.add_gram(V, np.zeros(width, V.dtype) if bias is None else bias.astype(V.dtype), W, rows, 0)
            return W[:n], W[n]
        padded_width = self._padded_width(width)
        padded_bias = np.zeros(padded_width, V.dtype)
        if bias is not None:
            padded_bias[:width] = bias
        # A pass of their own costs a few last vectors less than padding them to a whole run would.
        if padded_width - width >= 12 and width < 64 and self.matrix.read_cost < _CHEAP_READ:
            cut = padded_width - products.STEP_WIDTHS[-1]
            parts = [self.gram_with_bias(V[:, part], padded_bias[part]) for part in (slice(cut), slice(cut, width))]
            return np.hstack([W for W, _ in parts]), np.hstack([sums for _, sums in parts])
        V, cost = padded(V, padded_width), 2 * entry_cost(self.matrix, width)
        if interleaved.pays(self.matrix, V):
            W = interleaved.gram(self.matrix, V, padded_bias, self._stretch(V), cost)[:, :width]
        else:
            W = self._sum_over_rows(partial(products.add_gram, V, padded_bias), n + 1, V[:, :width], cost)
        return W[:n], W[n]

    def gram_memory(self, width: int) -> int:
        return 3 * (self.shape[1] + 1) * self._padded_width(width) * self.dtype.itemsize


class BothWays(Adjoint):
    """``rows * weights``, given also by its ``columns``, so that each product fills its result a row at a time."""

    def __init__(self, rows: Matrix, weights: np.ndarray | None, columns: MatrixOperator) -> None:
        super().__init__(columns)
        self._rows, self._weights, self.has_sums = rows, weights, False

    def apply(self, V: np.ndarray) -> np.ndarray:
        return np.asarray(
            multiply(self._rows, V.astype(self.dtype, copy=False), np.zeros(V.shape[1], self.dtype), self._weights)
        )
