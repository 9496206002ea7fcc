"""The covariance of what the caller passed: of data, which is centred and scaled implicitly, or precomputed."""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dimfold._loadings.covariance import Covariance, Explicit
from dimfold._loadings.selection import copy_size, in_memory, submatrix, with_columns
from dimfold._loadings.vectors import embedded, reciprocals
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.statistics import Moments
from dimfold._operators.base import Adjoint, Weighted
from dimfold._operators.matrix import MatrixOperator
from dimfold._operators.standardised import LARGEST_CENTRE_IN_SQUARES, Standardisation
from dimfold._spectral.covariance import gram_matrix, gram_matrix_cost, gram_matrix_memory
from dimfold._spectral.problems import Hermitian
from dimfold._spectral.restarts import Goal
from dimfold._spectral.singular import find_triplets
from dimfold._spectral.solver import solve
from dimfold._spectral.subject import Subject

# Beyond this many features, a product with their dense covariance is no faster than a pass over sparse rows.
_LARGEST_EXPLICIT = 4096
_ALWAYS_EXPLICIT = 1024
# About as many products as a fit makes.
_TYPICAL_PRODUCTS = 500


class Input(Covariance):
    """``unit**2`` times a covariance, where ``unit`` keeps the numbers in range."""

    unit: float

    @abc.abstractmethod
    def times_columns(self, V: np.ndarray) -> np.ndarray:
        """``C @ V``."""

    def times(self, X: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.times_columns(X.T).T)

    @abc.abstractmethod
    def principal_components(self, goal: Goal) -> tuple[np.ndarray, bool]:
        """The leading eigenvectors, and whether they have converged."""

    @abc.abstractmethod
    def restricted(self, features: np.ndarray) -> contextlib.AbstractContextManager[Covariance]:
        """The covariance of the sorted ``features``, in the fastest form that fits."""


class OfData(Input):
    def __init__(self, matrix: Matrix, moments: Moments, scale: np.ndarray | None) -> None:
        self._matrix, self._moments, self._scale, self.job = matrix, moments, scale, matrix.job
        n_rows = matrix.shape[0]
        self._standardisation = Standardisation.of(moments, n_rows, moments.mean, scale, LARGEST_CENTRE_IN_SQUARES)
        self._operator = self._standardisation.operator(matrix)
        self.diagonal = self._standardisation.column_norms**2
        self.unit = self._standardisation.unit * math.sqrt(max(1, n_rows - 1))

    def times_columns(self, V: np.ndarray) -> np.ndarray:
        return self._operator.gram(V)

    def principal_components(self, goal: Goal) -> tuple[np.ndarray, bool]:
        found = find_triplets(
            Subject.of_matrix(self._matrix, self._moments, self._moments.mean, self._scale, goal.k), goal
        )
        assert found.right is not None
        return found.right.T, found.converged

    @contextlib.contextmanager
    def restricted(self, features: np.ndarray) -> Iterator[Covariance]:
        job, matrix, n = self.job, self._matrix, len(features)
        if n < len(self):
            matrix = with_columns(matrix, features, self._moments.n_nonzero)
        sliced = {name: part[features] for name, part in vars(self._standardisation).items() if np.ndim(part)}
        standardisation = dataclasses.replace(self._standardisation, **sliced)
        pays = n <= _ALWAYS_EXPLICIT or gram_matrix_cost(matrix) < _TYPICAL_PRODUCTS * MatrixOperator(matrix).cost(8)
        purpose = f"A pool of {n:,} features"
        if n <= _LARGEST_EXPLICIT and pays and job.fits(gram_matrix_memory(matrix)):
            entries = gram_matrix(matrix, standardisation)
            with job.holding(entries.nbytes, purpose):
                yield Explicit(entries, job)
        elif n < len(self) and job.fits(3 * copy_size(matrix)):
            with job.holding(copy_size(matrix), purpose):
                yield _ByPasses(in_memory(matrix), standardisation)
        else:
            yield _ByPasses(matrix, standardisation)


def varying_columns(matrix: Matrix, moments: Moments, scale: Any, least: int) -> tuple[np.ndarray, OfData]:
    """Columns and their covariance. Where most are constant, those are left out, but at least ``least`` stay."""
    kept = moments.spread > 0
    kept[:least] = True
    if 2 * np.count_nonzero(kept) > len(kept):
        return np.arange(len(kept)), OfData(matrix, moments, scale)
    columns = np.flatnonzero(kept)
    view = with_columns(matrix, columns, moments.n_nonzero)
    if isinstance(matrix, InMemory) and matrix.job.fits(4 * copy_size(view)):
        matrix.job.hold(copy_size(view), "Dropping the constant columns")
        view = in_memory(view)
    return columns, OfData(view, Moments(*(part[kept] for part in moments)), None if scale is None else scale[kept])


class _ByPasses(Covariance):
    def __init__(self, matrix: Matrix, standardisation: Standardisation) -> None:
        self._operator, self.job = standardisation.operator(matrix), matrix.job
        self.diagonal = standardisation.column_norms**2

    def times(self, X: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self._operator.gram(X.T).T)


def _copy_diagonal(out: np.ndarray, block: Block, first_row: int) -> None:
    out[:, 0] = (block.tocsr() if isinstance(block, SparseBlock) else block).diagonal(first_row)


def precomputed_variances(matrix: Matrix) -> np.ndarray:
    """The diagonal of ``matrix``, after checking that it can be a covariance."""
    n = matrix.shape[1]
    if matrix.shape[0] != n:
        raise ValueError(
            f"With precomputed=True, X must be a square covariance matrix, but it has shape {matrix.shape}."
        )
    matrix.job.require(128 * n, f"Checking {n:,} columns")
    variances = matrix.map(_copy_diagonal, 1, np.float64, cost=0.3)[:, 0]
    if variances.min() < 0:
        raise ValueError(
            f"With precomputed=True, X must be a covariance matrix, but X[{variances.argmin()}, {variances.argmin()}] "
            "is negative. To fit data, use precomputed=False."
        )
    # Two products show any asymmetry. In units of correlation, one bound on rounding serves every feature.
    deviations, operator = np.sqrt(variances), MatrixOperator(matrix)
    probe = (
        np.random.default_rng(0).uniform(1, 2, (n, 2)) * np.where(variances > 0, reciprocals(deviations), 1)[:, None]
    )
    product = operator.apply(probe)
    gaps = np.abs(product - operator.adjoint(probe)).max(axis=1)
    if (uneven := gaps > 1e-6 * (math.sqrt(n) * deviations + (variances == 0) * np.abs(product).max(axis=1))).any():
        raise ValueError(
            f"With precomputed=True, X must be a covariance matrix, but it is not symmetric: row {uneven.argmax()} "
            f"differs from column {uneven.argmax()}. Pass both triangles, or (X + X.T) / 2 if the cause is rounding."
        )
    if (hollow := (variances == 0) & product.any(axis=1)).any():
        raise ValueError(
            f"With precomputed=True, X must be a covariance matrix, but row {hollow.argmax()} has a variance of zero "
            "beside covariances that are not. Fill in the diagonal."
        )
    return variances


class Precomputed(Input):
    def __init__(self, matrix: Matrix, variances: np.ndarray, scale: np.ndarray | None) -> None:
        self._matrix, self.job = matrix, matrix.job
        weights = np.ones(len(variances)) if scale is None else 1 / scale
        deviations = np.sqrt(variances) * weights
        self.unit = 1 / (float(deviations.max()) or 1)
        self._weights, self.diagonal = weights * self.unit, (deviations * self.unit) ** 2
        self._operator = Weighted(Adjoint(Weighted(MatrixOperator(matrix), self._weights)), self._weights)

    def times_columns(self, V: np.ndarray) -> np.ndarray:
        return self._operator.apply(V)

    def principal_components(self, goal: Goal) -> tuple[np.ndarray, bool]:
        problem = Hermitian(self._operator, goal, float(self.diagonal.max()))
        solution = solve(problem)
        return solution.pairs.vectors[0].T, solution.finished and problem.accepts(solution.pairs)

    @contextlib.contextmanager
    def restricted(self, features: np.ndarray) -> Iterator[Covariance]:
        n_bytes = 8 * len(features) ** 2
        if len(features) > _LARGEST_EXPLICIT or not self.job.fits(3 * n_bytes):
            yield _Part(self, features)
            return
        with self.job.holding(n_bytes, f"A pool of {len(features):,} features"):
            entries = submatrix(self._matrix, features, features)
            entries *= self._weights[features, None]
            entries *= self._weights[features] / 2
            entries += entries.T
            yield Explicit(entries, self.job)


class _Part(Covariance):
    def __init__(self, whole: Covariance, features: Any) -> None:
        self._whole, self._features, self.job, self.diagonal = whole, features, whole.job, whole.diagonal[features]

    def times(self, X: np.ndarray) -> np.ndarray:
        return self._whole.times(embedded(X, self._features, len(self._whole)))[:, self._features]
