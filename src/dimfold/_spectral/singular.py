"""Singular triplets of an operator: from A'A where that is accurate enough, else by bidiagonalisation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dimfold._matrix.prepared import transposed, without_empty_columns
from dimfold._matrix.seam import Matrix
from dimfold._matrix.statistics import Moments
from dimfold._operators.base import Adjoint, Demeaned, Operator
from dimfold._operators.matrix import MatrixOperator, suits_single_precision
from dimfold._operators.standardised import Standardisation, safe_norm
from dimfold._spectral import covariance
from dimfold._spectral.problems import EPS, Gram, Pairs, Singular
from dimfold._spectral.restarts import Goal
from dimfold._spectral.signs import fix_signs
from dimfold._spectral.solver import solve, solve_iteratively


@dataclass
class Triplets:
    """Singular triplets, best first, with their vectors as columns and their signs fixed."""

    values: np.ndarray
    residuals: np.ndarray
    right: Any
    left: np.ndarray | None
    scores: np.ndarray | None
    """``A @ right``, where it came for free."""
    converged: bool
    is_dense: bool


class _Covariance(Gram):
    """A'A of a tall, real matrix, which one pass can accumulate."""

    def __init__(self, subject: "Subject", goal: Goal, wants_left: bool) -> None:
        super().__init__(subject.operator, goal, subject.norm, wants_left)
        assert subject.matrix is not None and subject.for_covariance is not None
        self._matrix, self._standardise = subject.matrix, subject.for_covariance

    def dense(self) -> np.ndarray:
        self._standardisation = self._standardise()
        return covariance.gram_matrix(self._matrix, self._standardisation)

    def dense_cost(self) -> float:
        return covariance.gram_matrix_cost(self._matrix)

    def dense_memory(self) -> int:
        return covariance.gram_matrix_memory(self._matrix)

    def verify_formed(self, pairs: Pairs) -> Pairs:
        """No pass is needed if even the worst rounding in the sums leaves the residuals within bounds."""
        rounding = (sum(self._matrix.shape) + 10) * EPS * self._standardisation.uncentred_norm**2
        bounded = replace(pairs, residuals=pairs.residuals + rounding)
        if not self.wants_left and (bounded.residuals <= self.limits(pairs.values)).all():
            return bounded
        self.noise = max(self.noise, 10 * EPS * self._standardisation.uncentred_norm**2)
        return self.verify(pairs.vectors)


def _typical_count(norms: np.ndarray, counts: np.ndarray) -> float:
    """The mean length of the columns, by their squared norms. The very largest mostly lie among the vectors found."""
    if len(norms) > 1000:
        norms = np.where(norms < np.partition(norms, -20)[-20], norms, 0)
    return float(norms**2 @ counts / (norms @ norms or 1))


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

    @classmethod
    def of_matrix(
        cls, matrix: Matrix, moments: Moments, center: np.ndarray | None, scale: np.ndarray | None, min_columns: int
    ) -> "Subject":
        """``(matrix - center) / scale``. If most columns are empty, and ``min_columns`` are not, they are dropped."""
        n_rows, n_columns = matrix.shape
        matrix.job.hold(80 * n_columns, f"Describing {n_columns:,} columns")
        used = moments.n_nonzero > 0
        if center is not None:
            used |= center != 0
        if drops := matrix.is_sparse and min_columns <= np.count_nonzero(used) <= len(used) // 2:
            matrix, moments = without_empty_columns(matrix, used), Moments(*(part[used] for part in moments))
            center, scale = (None if part is None else part[used] for part in (center, scale))
        standardisation = Standardisation.of(moments, n_rows, center, scale)
        typical_count = _typical_count(standardisation.column_norms, moments.n_nonzero)
        by_columns = None
        if n_rows < matrix.shape[1] and (center is None or standardisation.removes_mean):
            by_columns = transposed(standardisation.stored(matrix), standardisation.weights)
        if by_columns is None:
            operator = standardisation.operator(matrix, suits_single_precision(matrix, typical_count))
        else:  # A A' then takes one pass, and no vector of the long side
            single = suits_single_precision(by_columns, max(typical_count, matrix.n_entries / n_rows))
            matrix, operator = by_columns, Adjoint(MatrixOperator(by_columns, single=single))
            operator = operator if center is None else Demeaned(operator)
        mean = standardisation.stored_mean * (1 if standardisation.weights is None else standardisation.weights)
        norm = max(math.sqrt(n_rows) * safe_norm(mean), float(standardisation.column_norms.max()))
        again = partial(Standardisation.of, moments, n_rows, center, scale, covariance.LARGEST_IMPLICIT_CENTRE)
        return cls(operator, standardisation.unit, norm, matrix, again, used if drops else None)


def _tall_triplets(gram: Gram, method: str, start: np.ndarray | None) -> tuple[Pairs, bool, bool]:
    """Pairs that hold singular values; whether they are right; and whether they came from the dense matrix."""
    goal = gram.goal
    guess = None if start is None else gram.verify((start,))
    while True:
        pairs, finished, is_dense = solve(gram, method, guess)
        missing = -1 if goal.enough is None else goal.enough - pairs.values.sum()
        if missing < 0 or is_dense or not finished or goal.k == gram.operator.shape[1] or not gram.accepts(pairs):
            break
        # No value still to come exceeds the last one found.
        more = max(goal.k / 2, 1.5 * missing / max(pairs.values[-1], EPS * missing))
        guess, goal.k = pairs, int(min(goal.k + more + 1, gram.operator.shape[1]))
    if not finished or gram.accepts(pairs):
        values = np.sqrt(np.abs(pairs.values))
        is_zero = values <= goal.floor * gram.norm
        residuals = np.where(is_zero, values, pairs.residuals / np.where(is_zero, 1, values))
        return replace(pairs, values=np.where(is_zero, 0, values), residuals=residuals), finished, is_dense

    singular, is_complete = Singular(gram.operator, goal, gram.norm), gram.resolves(pairs.values)
    right = pairs.vectors[0]
    del pairs, guess
    with goal.job.holding(singular.verify_memory(goal.k), "Resolving values too small for the covariance"):
        pairs = singular.verify((right,))
    if not (is_complete and singular.accepts(pairs)):
        pairs, finished, _ = solve_iteratively(singular, pairs)
    converged = finished and singular.accepts(pairs)
    is_zero = pairs.values + pairs.residuals <= goal.floor * singular.norm
    pairs = replace(
        pairs, values=np.where(is_zero, 0, pairs.values), residuals=pairs.residuals + is_zero * pairs.values
    )
    return pairs, converged, is_dense


def find_triplets(
    subject: Subject,
    goal: Goal,
    method: str = "auto",
    *,
    wants_left: bool = False,
    wants_right: bool = True,
    start: np.ndarray | None = None,
) -> Triplets:
    """The triplets that ``goal`` asks for. ``start`` holds orthonormal guesses for the vectors of the short side."""
    operator = subject.operator
    goal.job.use_blas()
    if is_wide := operator.shape[0] < operator.shape[1]:
        # The right vectors set the signs, so they are needed with the left ones too.
        gram = Gram(Adjoint(operator), goal, subject.norm, wants_left or wants_right)
    elif subject.matrix is not None and operator.dtype.kind == "f":
        gram = _Covariance(subject, goal, wants_left)
    else:
        gram = Gram(operator, goal, subject.norm, wants_left)
    pairs, converged, is_dense = _tall_triplets(gram, method, start)

    order = goal.order(pairs.values)
    if goal.enough is not None:
        order = order[: int(np.searchsorted(np.cumsum(pairs.values[order] ** 2), goal.enough, "right")) + 1]
    if not np.array_equal(order, np.arange(len(pairs.values))):
        pairs = pairs.take(order)
    right, left, scores = (
        (pairs.left, pairs.vectors[0], pairs.images) if is_wide else (pairs.vectors[0], pairs.left, None)
    )
    if right is not None:
        fix_signs(right, left, scores, job=goal.job)
        if subject.used is not None:
            right, compact = goal.job.new_result((len(subject.used), right.shape[1]), right.dtype), right
            right[~subject.used], right[subject.used] = 0, compact
    if scores is not None and subject.unit != 1:
        scores /= subject.unit
    return Triplets(
        pairs.values / subject.unit, pairs.residuals / subject.unit, right, left, scores, converged, is_dense
    )
