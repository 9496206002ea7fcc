"""The operator of a matrix, wherever its rows are kept."""

from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._matrix.seam import Matrix
from dimfold._operators import products
from dimfold._operators.base import Operator


def entry_cost(matrix: Matrix, width: int) -> float:
    """Rough nanoseconds for each stored entry of a product with ``width`` vectors."""
    if not matrix.is_sparse:
        return 0.3 + 0.03 * width
    leaves_cache = matrix.shape[1] * width > 120_000
    return 0.45 + width * (0.1 if leaves_cache else 0.04)


def multiply(
    matrix: Matrix, V: np.ndarray, bias: np.ndarray, weights: Any = None, factors: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """``(X * weights @ V + bias) * factors``, with no copy of a C-contiguous ``V``. It is lazy for a Dask matrix."""
    function = partial(products.multiply, np.ascontiguousarray(V), bias, weights, factors)
    width = V.shape[1]
    return matrix.map(function, width, dtype or V.dtype, out=out, cost=entry_cost(matrix, width))


class MatrixOperator(Operator):
    def __init__(self, matrix: Matrix, dtype: Any = np.float64) -> None:
        self.matrix, self.job, self.shape = matrix, matrix.job, matrix.shape
        self.result_dtype = matrix.dtype
        self.dtype = np.promote_types(matrix.dtype, dtype)

    def cost(self, width: int) -> float:
        matrix = self.matrix
        return matrix.n_entries * (entry_cost(matrix, width) + matrix.read_cost) + 6 * matrix.shape[0]

    def _padded_width(self, width: int) -> int:
        return products.padded_width(width, self.dtype) if self.matrix.is_sparse else width

    def _sum_over_rows(self, function: Any, n_rows: int, width: int, cost: float, sides: Any = ()) -> np.ndarray:
        shape = (n_rows, self._padded_width(width))
        n_bytes = shape[0] * shape[1] * self.dtype.itemsize * (1 if self.matrix.is_sparse else 2)
        start = partial(simd.aligned_zeros, shape, self.dtype)
        return self.matrix.reduce(function, start, sides=sides, cost=cost, memory=n_bytes)[:, :width]

    def apply(self, V: np.ndarray) -> np.ndarray:
        return np.asarray(multiply(self.matrix, np.asarray(V, self.dtype), np.zeros(V.shape[1], self.dtype)))

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        width, sides = U.shape[1], (np.ascontiguousarray(U, self.dtype),)
        return self._sum_over_rows(products.add_adjoint, self.shape[1], width, entry_cost(self.matrix, width), sides)

    def gram(self, V: np.ndarray) -> np.ndarray:
        return self.gram_with_bias(V, np.zeros(V.shape[1], self.dtype))[0]

    def gram_with_bias(self, V: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        n, width = V.shape
        padded_width = self._padded_width(width)
        if padded_width != width or not V.flags.c_contiguous or V.dtype != self.dtype:
            padded = simd.aligned_zeros((n + 1, padded_width), self.dtype)
            padded[:n, :width], padded[n, :width] = V, bias
            V, bias = padded[:n], padded[n]
        W = self._sum_over_rows(partial(products.add_gram, V, bias), n + 1, width, 2 * entry_cost(self.matrix, width))
        return W[:n], W[n]

    def gram_memory(self, width: int) -> int:
        return 3 * (self.shape[1] + 1) * self._padded_width(width) * self.dtype.itemsize
