"""One product with a CSC matrix, without a copy by rows: each column is added to the whole result."""

from typing import Any

import numpy as np

from dimfold._matrix.by_columns import ByColumns
from dimfold._operators.matrix import MatrixOperator, entry_cost
from dimfold._operators.products import padded_width

# In nanoseconds: of copying an entry, and of making and adding up the sums.
_COPYING_COST, _COST_OF_A_BYTE = 5.0, 0.7


def _memory(matrix: ByColumns, width: int) -> int:
    """A thread's sums, and the vectors in double precision."""
    return 8 * (matrix.shape[0] * padded_width(width, np.dtype(np.float64)) + matrix.shape[1] * width)


def pays(matrix: ByColumns, width: int) -> bool:
    """Whether it is quicker than the copy, or all that ``max_memory`` allows."""
    n_bytes, job = _memory(matrix, width), matrix.job
    saved = matrix.n_entries * (_COPYING_COST + entry_cost(matrix, width) - entry_cost(matrix.columns, width))
    return (saved > _COST_OF_A_BYTE * n_bytes or not job.fits(matrix.copy_bytes)) and job.fits(n_bytes)


def multiply(matrix: ByColumns, V: np.ndarray, bias: np.ndarray, weights: Any, factors: Any) -> np.ndarray:
    """``(X * weights @ V + bias) * factors``, summed in float64."""
    result = matrix.job.new_result((matrix.shape[0], V.shape[1]), matrix.dtype)
    with matrix.job.holding(8 * V.size, "The components in double precision"):
        sums = MatrixOperator(matrix.columns).adjoint(V if weights is None else V * weights[:, None])
    np.add(sums, bias, out=result)
    if factors is not None:
        result *= factors
    return result
