"""A'A as a dense matrix, accumulated in one pass over the rows."""

import math
from functools import partial
from typing import Any

import numpy as np

from dimfold._arguments import check_flag
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import Block, SparseBlock, slice_rows
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.prepared import with_weights
from dimfold._matrix.seam import Matrix
from dimfold._matrix.statistics import column_moments
from dimfold._operators import products
from dimfold._operators.matrix import entry_cost
from dimfold._operators.standardised import LARGEST_CENTRE_IN_SQUARES, Standardisation, standard_deviations
from dimfold._spectral import tall
from dimfold._spectral.tolerance import EPS

_SQUARE = 32


@kernel
def _add_outer_products(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, G: np.ndarray) -> None:
    """Each pair of entries in a row is added once, on one side of the diagonal, which gets half its due."""
    for row in range(len(indptr) - 1):
        end = np.uintp(indptr[row + 1])
        for entry in range(np.uintp(indptr[row]), end):
            value, target = np.float64(data[entry]), G[np.uintp(indices[entry])]
            target[np.uintp(indices[entry])] += value * value
            for other in range(entry + np.uintp(1), end):
                target[np.uintp(indices[other])] += 2 * value * data[other]


@kernel
def _spread_rows(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, tile: np.ndarray) -> None:
    for row in range(len(tile)):
        target = tile[row]
        for column in range(len(target)):
            target[column] = 0
        for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
            target[np.uintp(indices[entry])] += data[entry]


@kernel
def _symmetrise_strips(G: Any, left: Any, right: Any, weights: Any, first: int, step: int) -> None:
    """In squares that stay in the cache, for every ``step``-th strip of the lower triangle and its mirror image."""
    for top in range(first * _SQUARE, len(G), step * _SQUARE):
        for start in range(0, top + 1, _SQUARE):
            for i in range(np.uintp(top), np.uintp(min(top + _SQUARE, len(G)))):
                for j in range(np.uintp(start), min(np.uintp(start + _SQUARE), i + np.uintp(1))):
                    both = (G[i, j] - left[i] * right[j]) + (G[j, i] - left[j] * right[i])
                    G[i, j] = G[j, i] = both / 2 * weights[i] * weights[j]


def _symmetrise(job: Job, G: np.ndarray, outer: Any = None, weights: np.ndarray | None = None) -> np.ndarray:
    """In place, the symmetric part of ``G - np.outer(*outer)``, with its rows and its columns weighted."""
    vectors = np.array([*(outer or np.zeros((2, len(G)))), np.ones(len(G)) if weights is None else weights])
    n_threads = job.threads_for(G.size)
    run_parallel(lambda thread: _symmetrise_strips(G, *vectors, thread, n_threads), n_threads)
    return G


def _tile_rows(n_columns: int) -> int:
    """Narrow tiles stay in the cache. Wide ones must be tall, to pay for adding their N x N product."""
    return max(65_536 // n_columns, min(n_columns, 1024))


def _row_costs(n_columns: int, row_length: float) -> tuple[float, float]:
    """Nanoseconds for a row, by outer products and by BLAS."""
    per_pair = 0.4 if n_columns <= 350 else 0.8 if n_columns <= 1500 else 1.6
    return row_length * (per_pair * row_length / 2 + 4), n_columns * (0.012 * n_columns + 0.3)


def _add_block(G: np.ndarray, block: Block, _: int) -> None:
    """Add a matrix whose symmetric part is ``block' @ block``."""
    if not isinstance(block, SparseBlock):
        rows = block.astype(np.float64, copy=False)
        G += rows.T @ rows
        return
    n_rows, n_columns = block.shape
    lengths = np.diff(block.indptr).astype(np.float64)
    by_pairs, by_blas = _row_costs(n_columns, math.sqrt(lengths @ lengths / max(1, n_rows)))
    if by_pairs <= by_blas:
        _add_outer_products(block.indptr, block.indices, block.data, G)
        return
    buffer = np.empty((min(n_rows, _tile_rows(n_columns)), n_columns))
    for first in range(0, n_rows, len(buffer)):
        tile = buffer[: n_rows - first]
        _spread_rows(block.indptr[first:], block.indices, block.data, tile)
        G += tile.T @ tile


def gram_matrix_cost(matrix: Matrix, row_length: float | None = None) -> float:
    """Rough nanoseconds on one thread. ``row_length`` is the root of their mean square, if that is known."""
    n_rows, n_columns = matrix.shape
    row_cost = min(_row_costs(n_columns, row_length or matrix.n_entries / n_rows))
    return (
        n_rows * row_cost
        + matrix.n_entries * matrix.read_cost
        + n_columns**2 * (8 * matrix.sum_cost + min(60, 4 + n_columns / 100))
    )


def likely_rounding(n_rows: int) -> float:
    """Of a Gram matrix summed over that many rows, as a share of its trace before centring."""
    return (10 + math.sqrt(n_rows) / 4) * EPS


def gram_matrix_memory(matrix: Matrix) -> int:
    """Bytes for each thread."""
    n_rows, n_columns = matrix.shape
    return 8 * n_columns * (2 * n_columns + 2 * min(n_rows, _tile_rows(n_columns)))


def _outer_products(matrix: Matrix) -> np.ndarray:
    """A matrix whose symmetric part is ``matrix' @ matrix``."""
    n = matrix.shape[1]
    matrix.job.use_blas()
    matrix.job.require(gram_matrix_memory(matrix), f"The covariance of {n:,} columns")
    return matrix.reduce(
        _add_block,
        partial(np.zeros, (n, n)),
        cost=gram_matrix_cost(matrix) / max(1, matrix.n_entries),
        memory=gram_matrix_memory(matrix),
        max_entries=None if matrix.is_sparse else n * _tile_rows(n),
    )


def outer_gram_matrix(transposed: Matrix, is_centred: bool) -> np.ndarray:
    """A A' for a real matrix A, from its transpose. With ``is_centred``, A first loses its column means."""
    G = _symmetrise(transposed.job, _outer_products(transposed))
    if is_centred:
        G -= G.mean(axis=0)
        G -= G.mean(axis=1, keepdims=True)
    return G


def gram_matrix(matrix: Matrix, standardisation: Standardisation) -> np.ndarray:
    """A'A for a real, standardised matrix A."""
    n_rows = matrix.shape[0]
    stored, center, weights = standardisation.stored(matrix), standardisation.center, standardisation.weights
    # An offset leaves the rounding of a mean behind, which the other columns' centres would magnify.
    mean = standardisation.stored_mean if standardisation.offsets is None else column_moments(stored).mean
    if weights is not None and ((weights > 1e100) | ((weights > 0) & (weights < 1e-100)) | (abs(mean) > 1e100)).any():
        # The products of the raw entries would overflow or underflow.
        stored, mean, center = (
            with_weights(stored, weights),
            mean * weights,
            None if center is None else center * weights,
        )
        weights = None
    outer = None if center is None else (n_rows * (2 * mean - center), center)
    return _symmetrise(matrix.job, _outer_products(stored), outer, weights)


def _add_rotated_block(V: np.ndarray, bias: np.ndarray, total: np.ndarray, block: Block, first_row: int) -> None:
    step = _tile_rows(len(V))
    for first in range(0, block.shape[0], step):
        rows = slice_rows(block, first, min(first + step, block.shape[0]))
        rotated = np.empty((rows.shape[0], len(V)))
        products.multiply(V, bias, None, None, rotated, rows, first_row + first)
        total += rotated.T @ rotated


def rotated_gram_matrix(matrix: Matrix, standardisation: Standardisation, V: np.ndarray) -> np.ndarray:
    """``(A V)' (A V)`` for a square V, with each entry accurate against the lengths of its own two columns."""
    n, center, weights = len(V), standardisation.center, standardisation.weights
    V = np.ascontiguousarray(V if weights is None else V * weights[:, None])
    function = partial(_add_rotated_block, V, np.zeros(n) if center is None else -(center @ V))
    cost = entry_cost(matrix, n) + matrix.shape[0] * _row_costs(n, 0)[1] / max(1, matrix.n_entries)
    start, memory = partial(np.zeros, (n, n)), gram_matrix_memory(matrix)
    return standardisation.stored(matrix).reduce(function, start, cost=cost, memory=memory)


def covariance(
    X: Any,
    *,
    correlation: bool = False,
    n_threads: int | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
) -> np.ndarray:
    """The dense N x N covariance of the columns of ``X``, with divisor M - 1. Sparse input stays sparse.

    With ``correlation=True`` each column is first divided by its standard deviation. The row and the column of a
    constant feature are zeros either way.
    """
    check_flag("correlation", correlation)
    with Job(n_threads, max_memory, progress) as job, np.errstate(over="ignore"):
        matrix = as_matrix(X, job, min_rows=2, checks_late=True)
        n_rows, n = matrix.shape
        job.require(gram_matrix_memory(matrix), f"The covariance of {n:,} columns")
        moments = column_moments(matrix)
        deviations = standard_deviations(moments, n_rows)
        standardisation = Standardisation.of(moments, n_rows, moments.mean, deviations, LARGEST_CENTRE_IN_SQUARES)
        G = gram_matrix(matrix, standardisation)
        np.fill_diagonal(G, (n_rows - 1) * (moments.spread > 0))

        def finish(rows: slice) -> None:
            strip = G[rows]
            strip /= n_rows - 1
            strip.clip(-1, 1, out=strip)
            if not correlation:  # 0 times an overflow stays 0
                with np.errstate(over="ignore"):
                    np.multiply(strip, deviations[rows, None] * deviations, out=strip, where=strip != 0)

        tall.over_runs(job, G.shape, finish)
        return G.astype(matrix.dtype, copy=False)
