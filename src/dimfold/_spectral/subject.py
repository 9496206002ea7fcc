"""What is to be decomposed, in the form in which its products are fastest."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.prepared import transposed, without_empty_columns
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.statistics import Moments
from dimfold._operators.base import Demeaned, Operator
from dimfold._operators.matrix import BothWays, MatrixOperator, suits_single_precision
from dimfold._operators.panels import single_precision_columns
from dimfold._operators.standardised import LARGEST_CENTRE_IN_SQUARES, Standardisation, safe_norm


def _typical_count(norms: np.ndarray, counts: np.ndarray) -> float:
    """The mean length of the columns, by their squared norms. The very largest mostly lie among the vectors found."""
    if len(norms) > 1000:
        norms = np.where(norms < np.partition(norms, -20)[-20], norms, 0)
    return float(norms**2 @ counts / (norms @ norms or 1))


class Columns(NamedTuple):
    """The columns of a wide, real operator before its centring, as the rows of a matrix."""

    matrix: Matrix
    is_centred: bool
    length: float
    """The root of the mean square of their counts of entries."""
    norm: float
    """Frobenius's."""


@dataclass
class Subject:
    """What is to be decomposed: ``operator / unit``."""

    operator: Operator
    unit: float
    norm: float = 0.0
    """A lower bound on the norm of the operator without its centring."""
    matrix: Matrix | None = None
    """The rows that the operator passes over."""
    for_covariance: Callable[[], Standardisation] | None = None
    used: np.ndarray | None = None
    """The columns that the operator has, if empty ones were dropped."""
    columns: Columns | None = None
    has_large_mean: bool = False
    """It is not centred, and its mean probably makes the first singular value stand far above the rest."""

    @classmethod
    def of_matrix(
        cls, matrix: Matrix, moments: Moments, center: Any, scale: Any, k: int, is_plain: bool = True
    ) -> "Subject":
        """``(matrix - center) / scale``, for k vectors. If most columns are empty, and k are not, they are dropped.

        That, and sparing a copy for a few vectors, suits only a search that ``is_plain``: the largest, from no start.
        """
        n_rows, n_columns = matrix.shape
        matrix.job.use_blas()
        matrix.job.hold(80 * n_columns, f"Describing {n_columns:,} columns")
        used = moments.n_nonzero > 0
        if center is not None:
            used |= center != 0
        if drops := is_plain and matrix.is_sparse and k <= np.count_nonzero(used) <= len(used) // 2:
            matrix, moments = without_empty_columns(matrix, used), Moments(*(part[used] for part in moments))
            center, scale = (None if part is None else part[used] for part in (center, scale))
        standardisation = Standardisation.of(moments, n_rows, center, scale)
        typical_count = _typical_count(standardisation.column_norms, moments.n_nonzero)
        by_columns = columns = None
        may_copy = k > 3 or not is_plain or not matrix.is_sparse  # a copy takes as long as the passes for a few vectors
        if may_copy and n_rows < matrix.shape[1] and (center is None or standardisation.removes_mean):
            by_columns = transposed(standardisation.stored(matrix), standardisation.weights)
        if by_columns is not None and matrix.dtype.kind == "f":
            length = safe_norm(moments.n_nonzero) / math.sqrt(matrix.shape[1]) if matrix.is_sparse else n_rows
            columns = Columns(by_columns, center is not None, length, standardisation.uncentred_norm)
        if by_columns is None or not matrix.is_sparse:
            operator = standardisation.operator(matrix, suits_single_precision(matrix, typical_count))
        else:  # A A' then takes one pass, and no vector of the long side
            assert isinstance(matrix, InMemory) and isinstance(matrix.block, SparseBlock)
            if suits_single_precision(by_columns, max(typical_count, matrix.n_entries / n_rows)):
                of_columns = single_precision_columns(by_columns, matrix.block, standardisation.weights, k)
            else:
                of_columns = MatrixOperator(by_columns)
            operator = BothWays(matrix, standardisation.weights, of_columns)
            operator = operator if center is None else Demeaned(operator)
        mean = standardisation.stored_mean * (1 if standardisation.weights is None else standardisation.weights)
        of_mean, of_column = math.sqrt(n_rows) * safe_norm(mean), float(standardisation.column_norms.max())
        norm, has_large_mean = max(of_mean, of_column), center is None and of_mean > of_column / 2
        again = partial(Standardisation.of, moments, n_rows, center, scale, LARGEST_CENTRE_IN_SQUARES)
        return cls(
            operator, standardisation.unit, norm, matrix, again, used if drops else None, columns, has_large_mean
        )
