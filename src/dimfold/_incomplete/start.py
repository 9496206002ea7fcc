"""Where new components start: along the leading eigenvectors of what the present ones leave unexplained."""

import contextlib
from functools import partial
from typing import Any

import numpy as np

from dimfold._incomplete import fold_in
from dimfold._incomplete.centring import Recomputed
from dimfold._incomplete.iteration import Columns
from dimfold._incomplete.observed import row_numbers
from dimfold._incomplete.predict import dot_pairs
from dimfold._incomplete.priors import Prior, Summary
from dimfold._kernels.jit import read_only
from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.statistics import column_moments
from dimfold._operators.base import Wrapper
from dimfold._operators.matrix import MatrixOperator
from dimfold._spectral.problems import Hermitian
from dimfold._spectral.restarts import Goal
from dimfold._spectral.solver import solve

# The share of the unexplained variance that the first update takes for noise. Too much would hide weak components.
_FIRST_NOISE = 0.1
_MOST_RESTARTS = 1
MOST_REVIVED = 4
# What it takes, for each entry of a block, to compute its residuals.
_RESIDUAL_BYTES = 50


def working_memory(n_columns: int, k: int) -> int:
    """Enough for the eigensolver's smallest basis."""
    return 8 * (n_columns * (6 * k + 80) + 8 * (k + 20) ** 2)


class _Covariance(Wrapper):
    """``X'X`` with zeros in the gaps, corrected for them and with ``weights`` on both sides.

    Two columns meet only in the rows that observe both, but a column always meets itself. Unless the diagonal loses
    that ``excess``, the leading eigenvectors are single columns of high variance, which are local optima of the fit.
    """

    def __init__(self, matrix: Matrix, excess: np.ndarray, weights: np.ndarray) -> None:
        super().__init__(MatrixOperator(matrix))
        self.shape, self._excess, self._weights = (len(excess), len(excess)), excess[:, None], weights[:, None]

    def apply(self, V: np.ndarray) -> np.ndarray:
        V = V * self._weights
        return (self.inner.gram(V) - self._excess * V) * self._weights

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        return self.apply(U)

    def cost(self, width: int) -> float:
        return 2 * self.inner.cost(width)

    def gram_memory(self, width: int) -> int:
        return 2 * self.inner.gram_memory(width)


def _loadings(prior: Prior, unexplained: Matrix, squares: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """For k new components whose scores have unit variance. Without gaps these are PCA's, and are found exactly."""
    n_rows, counts = prior.observations.n_rows, prior.observations.counts
    if not k:
        return np.zeros((len(counts), 0))
    gaps = 1 - counts.mean() / n_rows
    weights = 1 / np.sqrt(counts / counts.mean() + 0.2 * gaps)  # or the most observed columns would lead
    covariance = _Covariance(unexplained, squares * (1 - counts / n_rows), weights)
    tol = max(1e-9, 0.3 * gaps)
    goal = Goal(k, "largest", tol, _MOST_RESTARTS if gaps else 1000, unexplained.job, rng)
    goal.floor = max(goal.floor, 0.03 * gaps)
    pairs = solve(Hermitian(covariance, goal)).pairs  # if it has not converged, it is still a fair start
    values, (vectors,) = pairs.values, pairs.vectors
    # Each column's regression on those scores, damped where it has few observations.
    return vectors * np.sqrt(np.abs(values) * n_rows) / (weights * (counts + k * gaps))[:, None]


def _with_components(prior: Prior, means: np.ndarray, error: float) -> Columns:
    counts = prior.observations.counts
    doubt = np.diag(np.full(means.shape[1], error / counts.sum() * (1 / counts).sum()))
    weights = prior.weights(Summary(error, np.empty(0), means.T @ means + doubt, means, 0.0))
    return Columns(means, weights.noise * prior.columns_vary / (counts[:, None] + weights.columns), weights)


def first_components(prior: Prior, k: int, rng: np.random.Generator) -> Columns:
    observations = prior.observations
    loadings = _loadings(prior, observations.matrix, observations.squares, k, rng)
    means = np.column_stack([np.zeros(len(loadings)), loadings])
    return _with_components(prior, means, _FIRST_NOISE * observations.squares.sum())


def _residuals_of(columns: Columns, factors: np.ndarray, block: SparseBlock) -> np.ndarray:
    z, indices = fold_in.fold_in(factors, columns.weights.rows, block), block.indices[block.entries]
    return block.data[block.entries] - dot_pairs(z, columns.means, row_numbers(block), indices)


def _residual_matrix(matrix: Matrix, columns: Columns, holding: contextlib.ExitStack) -> Matrix:
    """In memory if the observations are and there is room; otherwise computed at each pass."""
    residuals_of = partial(_residuals_of, columns, fold_in.column_factors(columns.means, columns.variances))

    def block_of_residuals(block: Any) -> SparseBlock:
        return block.trimmed()._replace(data=read_only(residuals_of(block).astype(matrix.dtype)))

    n_bytes = matrix.n_entries * matrix.dtype.itemsize
    if not (
        isinstance(matrix, InMemory)
        and matrix.job.fits(2 * n_bytes + working_memory(matrix.shape[1], MOST_REVIVED) + 2e6)
    ):
        return Recomputed(matrix, block_of_residuals, matrix.shape[1], matrix.n_entries, _RESIDUAL_BYTES)
    holding.enter_context(matrix.job.holding(n_bytes, "The residuals"))
    values = np.empty(matrix.n_entries, matrix.dtype)
    options = fold_in.pass_options(matrix, columns.means.shape[1], _RESIDUAL_BYTES)
    matrix.reduce(lambda _, block, __: np.copyto(values[block.entries], residuals_of(block)), int, **options)
    assert isinstance(matrix.block, SparseBlock)
    return InMemory(matrix.block._replace(data=read_only(values)), matrix.job)


def more_components(prior: Prior, columns: Columns, k: int, rng: np.random.Generator) -> Columns:
    with contextlib.ExitStack() as holding:
        residuals = _residual_matrix(prior.observations.matrix, columns, holding)
        loadings = _loadings(prior, residuals, column_moments(residuals).spread ** 2, k, rng)
    error = columns.weights.noise * prior.observations.counts.sum()
    return _with_components(prior, np.column_stack([columns.means, loadings]), error)
