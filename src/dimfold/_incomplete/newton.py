"""Gradient steps scaled by a power of the Hessian's diagonal, with diagonal posterior covariances.

All scores and loadings move together, by ``step * slope / curvature**exponent``. One pass over the rows gives the cost
at a trial point, and also the direction from there. Slopes and curvatures are those of the cost times the noise
variance; a slope is minus a gradient.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._incomplete import fold_in
from dimfold._incomplete.fold_in import LANES, STEP, column_factors, padded
from dimfold._incomplete.iteration import Columns, Progress
from dimfold._incomplete.priors import Prior, Realignment, Summary, Weights
from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel
from dimfold._matrix.blocks import SparseBlock

_GROWTH, _MOST_HALVINGS = 1.1, 40
_TILE_NUMBERS = 1 << 15


def step_cost(n_entries: float, n_rows: int, n_columns: int, size: int) -> float:
    """Rough nanoseconds of a step on one thread."""
    width = padded(size)
    per_entry = 2 + width * (0.4 if n_columns * width < 50_000 else 0.7)
    return n_entries * per_entry + (n_rows + 4 * n_columns) * width * (8 + width / 10)


def _thread_memory(n_columns: int, size: int) -> int:
    return 8 * n_columns * (2 * padded(size) + 1) + 8 * 10 * _TILE_NUMBERS + fold_in.working_memory(size)


def working_memory(n_rows: int, n_columns: int, size: int) -> int:
    """With one thread."""
    return 8 * padded(size) * (4 * n_rows + 14 * n_columns) + _thread_memory(n_columns, size)


@kernel
def _add_rows(
    rows: Any, factors: Any, z: Any, priors: Any, slopes: Any, curvatures: Any, sums: Any, residuals: Any
) -> float:
    """Differentiate by the rows ``z`` and by the columns. Return the rows' expected squared error.

    ``priors`` holds each coordinate's ridge, and the numerator of its variance, which is set to its best value.
    ``sums[j]`` gains the slope and the curvature that the data give column j.
    """
    indptr, indices, x = rows
    width = z.shape[1]
    zero = simd.splat(0.0, LANES)
    error = 0.0
    for row in range(len(z)):
        first, end = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        for entry in range(first, end):
            start, products = np.intp(indices[entry]) * 2 * width, zero
            for at in range(0, width, STEP):
                scores = simd.load(z, row * width + at, LANES)
                products = simd.multiply_add(scores, simd.load(factors, start + at, LANES), products)
            residual = residuals[entry - first] = x[entry] - simd.total(products)
            error += residual * residual
        for at in range(0, width, STEP):
            slope = squares = spread = zero
            for entry in range(first, end):
                start = np.intp(indices[entry]) * 2 * width + at
                means = simd.load(factors, start, LANES)
                slope = simd.multiply_add(residuals[entry - first], means, slope)
                squares = simd.multiply_add(means, means, squares)
                spread += simd.load(factors, start + width, LANES)
            scores, ridge = simd.load(z, row * width + at, LANES), simd.load(priors, at, LANES)
            curvature = squares + spread + ridge + 1e-200
            variances = simd.load(priors, width + at, LANES) / curvature
            simd.store(slopes, row * width + at, slope - scores * (spread + ridge))
            simd.store(curvatures, row * width + at, curvature)
            error += simd.total(variances * (squares + spread) + scores * scores * spread)
            second = scores * scores + variances
            for entry in range(first, end):
                start = np.intp(indices[entry]) * 2 * width + at
                slope = simd.multiply_add(residuals[entry - first], scores, simd.load(sums, start, LANES))
                simd.store(sums, start, slope - variances * simd.load(factors, start, LANES))
                simd.store(sums, start + width, simd.load(sums, start + width, LANES) + second)
    return error


@dataclass
class _Sums:
    """One thread's share of a pass."""

    columns: np.ndarray
    rows: np.ndarray
    residuals: np.ndarray
    error: float = 0.0
    log_volume: float = 0.0

    @classmethod
    def start(cls, n_columns: int, size: int) -> "_Sums":
        return cls(aligned_zeros((n_columns, 2, padded(size))), np.zeros((size, size)), np.empty(n_columns))

    def __iadd__(self, other: "_Sums") -> "_Sums":
        self.columns += other.columns
        self.rows += other.rows
        self.error += other.error
        self.log_volume += other.log_volume
        return self


class Point(NamedTuple):
    """A fit, and the way on from it."""

    z: np.ndarray
    z_direction: np.ndarray
    columns: Columns
    column_slopes: np.ndarray
    """From the data alone, like the curvatures."""
    column_curvatures: np.ndarray
    summary: Summary


def _direction(slopes: np.ndarray, curvatures: np.ndarray, typical: float, exponent: float) -> np.ndarray:
    """Curvatures count in units of a ``typical`` one, so a step of 1 suits any exponent and any scale of the data."""
    return slopes / typical * (curvatures / typical) ** -exponent


def evaluate(prior: Prior, columns: Columns, place_rows: Any, exponent: float) -> Point:
    """One pass. ``place_rows(rows)`` gives z for a slice of the rows."""
    observations, (means, variances, weights) = prior.observations, columns
    matrix, (n_columns, size) = observations.matrix, means.shape
    factors, width = column_factors(means, variances), padded(size)
    priors = np.zeros((2, width))
    priors[0, 1:size], priors[1, 1:size] = weights.rows[1:], weights.noise * prior.rows_vary
    seconds = observations.counts @ (means**2 + variances) / observations.n_rows + weights.rows
    typical = seconds[1:].sum() / max(1, size - 1) or 1.0
    all_z, directions = np.empty((matrix.shape[0], size)), np.zeros((matrix.shape[0], size))

    def add(sums: _Sums, block: SparseBlock, first_row: int) -> None:
        indptr = block.indptr.astype(np.int64)
        for first in range(0, block.shape[0], tile := max(1, _TILE_NUMBERS // width)):
            pointers = indptr[first : first + tile + 1]
            rows = slice(first_row + first, first_row + first + len(pointers) - 1)
            z, slopes, curvatures = aligned_zeros((3, len(pointers) - 1, width))
            used = pointers[1:] > pointers[:-1]
            all_z[rows] = z[:, :size] = place_rows(rows)
            entries = (pointers, block.indices, block.data)
            sums.error += _add_rows(entries, factors, z, priors, slopes, curvatures, sums.columns, sums.residuals)
            directions[rows, 1:] = _direction(slopes, curvatures, typical, exponent)[:, 1:size]
            sums.rows += (z.T @ z)[:size, :size]
            if prior.rows_vary:
                row_variances = weights.noise / curvatures[used, 1:size]
                sums.rows[1:, 1:] += np.diag(row_variances.sum(axis=0))
                sums.log_volume += np.log(row_variances).sum()

    cost = step_cost(matrix.n_entries, matrix.shape[0], 0, size) / (matrix.n_entries + matrix.shape[0])
    sums = matrix.reduce(add, partial(_Sums.start, n_columns, size), cost=cost, memory=_thread_memory(n_columns, size))
    log_volume = sums.log_volume + (np.log(variances).sum() if prior.columns_vary else 0)
    summary = Summary(sums.error, sums.rows, means.T @ means + np.diag(variances.sum(axis=0)), means, log_volume)
    return Point(all_z, directions, columns, sums.columns[:, 0, :size], sums.columns[:, 1, :size], summary)


def column_derivatives(point: Point, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """The slope and the curvature of each coordinate of each b, its prior included."""
    slopes = point.column_slopes - weights.columns * point.columns.means
    slopes[:, 0] += weights.columns[0] * weights.targets
    return slopes, point.column_curvatures + weights.columns + 1e-200


def _advance(prior: Prior, point: Point, step: float, exponent: float, realignment: Realignment | None) -> Point:
    weights = prior.weights(point.summary)
    slopes, curvatures = column_derivatives(point, weights)
    means = point.columns.means + step * _direction(slopes, curvatures, point.column_curvatures.mean(), exponent)
    variances = weights.noise * prior.columns_vary / curvatures
    if realignment is not None:
        means, variances = means @ realignment.columns.T, variances @ realignment.columns.T**2
        weights = prior.weights(point.summary, realignment)

    def place_rows(rows: slice) -> np.ndarray:
        z = point.z[rows] + step * point.z_direction[rows]
        return z if realignment is None else z @ realignment.rows.T

    return evaluate(prior, Columns(means, variances, weights), place_rows, exponent)


def _first_point(prior: Prior, start: Columns, exponent: float) -> Point:
    matrix, size = prior.observations.matrix, start.means.shape[1]
    factors = column_factors(start.means, start.variances)
    z = matrix.map(
        lambda out, block, _: np.copyto(out, fold_in.fold_in(factors, start.weights.rows, block)),
        size,
        np.float64,
        **fold_in.pass_options(matrix, size),
    )
    return evaluate(prior, start, z.__getitem__, exponent)


def iterate(prior: Prior, start: Columns, progress: Progress, exponent: float) -> Columns:
    matrix, size = prior.observations.matrix, start.means.shape[1]
    n_bytes = working_memory(*matrix.shape, size) - _thread_memory(matrix.shape[1], size)
    with matrix.job.holding(n_bytes, "Diagonal Newton"):
        point, step, n_halvings = _first_point(prior, start, exponent), 1.0, 0
        progress.accepts(point.summary)
        while progress.goes_on():
            # Diagonal covariances fit a new basis only roughly, so a retry stays in the old one.
            realignment = None if n_halvings else prior.realignment(point.summary, prune=progress.noise_has_settled)
            trial = _advance(prior, point, step, exponent, realignment)
            if progress.accepts(trial.summary):
                point, step, n_halvings = trial, step * _GROWTH, 0
            else:
                step, n_halvings = step / 2, n_halvings + 1
                if n_halvings == _MOST_HALVINGS:
                    progress.stop()
            del trial
        return point.columns._replace(weights=prior.weights(point.summary))
