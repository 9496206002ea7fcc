"""Means and variances of columns, accurate at any scale and beside any mean."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._kernels import quads, simd
from dimfold._kernels.aligned import CACHE_BYTES, aligned_zeros
from dimfold._kernels.jit import kernel, read_only
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import IN_PLACE_BLOCK_ENTRIES, Block, SparseBlock
from dimfold._matrix.by_columns import ByColumns
from dimfold._matrix.inputs import as_matrix, check_values
from dimfold._matrix.seam import Matrix, is_dense_in_place

# Each column has one vector of sums over its stored non-zeros x: of 1, d, d^2 and |d|, with d = x * unit - pivot.
_SUMS, _COLUMNS = simd.lanes(4), simd.lanes(8)
# Between these, squares and their sums neither overflow nor lose digits to underflow.
_SAFE_MAGNITUDES = (1e-130, 1e130)
# A variance that is a smaller share than this of the sum of squares has lost digits, and is measured again.
_LEAST_SHARE = 1e-3
_AHEAD = 192  # entries, at which sums that leave the cache are fetched


class ColumnStats(NamedTuple):
    """What ``column_stats`` returns: arrays with one entry for each column."""

    mean: np.ndarray
    variance: np.ndarray
    """With divisor M - 1; zero for a single row."""
    count: np.ndarray  # type: ignore[assignment]
    """Of non-zeros."""


class Moments(NamedTuple):
    """Column statistics in double precision and in a form that cannot overflow."""

    mean: np.ndarray
    spread: np.ndarray
    """The root of the sum of squares about the mean. It is exactly zero for a constant column."""
    n_nonzero: np.ndarray

    def scaled_spread(self, scale: np.ndarray | None) -> np.ndarray:
        return self.spread if scale is None else self.spread / scale


@kernel(inline=True)
def _terms(value: Any, column: Any, frame: Any) -> Any:
    d, one = np.float64(value), np.float64(value != 0)
    if frame is not None:
        d = (d * frame[0, column] - frame[1, column]) * one
    return simd.with_lane(simd.with_lane(simd.with_lane(simd.splat(d, _SUMS), 0, one), 2, d * d), 3, abs(d))


@kernel
def _add_entries(sums: np.ndarray, indices: np.ndarray, data: np.ndarray, frame: Any) -> None:
    is_far = 8 * sums.size > CACHE_BYTES
    for entry in range(len(data)):
        if is_far:
            simd.prefetch(sums, 4 * np.intp(indices[np.uintp(min(entry + _AHEAD, len(data) - 1))]))
        column = np.uintp(indices[entry])
        at = 4 * np.intp(column)
        simd.store(sums, at, simd.load(sums, at, _SUMS) + _terms(data[entry], column, frame))


@kernel
def _sum_columns(sums: np.ndarray, indptr: np.ndarray, data: np.ndarray, first_column: int, frame: Any) -> None:
    for column in range(len(sums)):
        total = simd.splat(0.0, _SUMS)
        for entry in range(np.uintp(indptr[column] - indptr[0]), np.uintp(indptr[column + 1] - indptr[0])):
            total += _terms(data[entry], np.uintp(first_column + column), frame)
        simd.store(sums, 4 * column, total)


@kernel
def _add_dense_rows(sums: np.ndarray, rows: np.ndarray, frame: Any) -> None:
    """Here ``sums`` has a padded row for each kind of term, so that neighbouring columns share a vector."""
    n_rows, n = rows.shape
    zero = simd.splat(0.0, _COLUMNS)
    for first in range(0, n_rows, 8):
        for column in range(0, n, len(_COLUMNS)):
            count, total, squares, size = quads.load(sums, column, sums.shape[1], sums.size, _COLUMNS)
            for row in range(first, min(first + 8, n_rows)):
                simd.prefetch(rows, (row + 8) * n + column)
                d = simd.convert(simd.load_first(rows, row * n + column, n - column, _COLUMNS), np.float64)
                one = simd.select(d == 0, zero, 1.0)
                if frame is not None:
                    unit, pivot = (
                        simd.load_first(frame, column, n - column, _COLUMNS),
                        simd.load_first(frame, n + column, n - column, _COLUMNS),
                    )
                    d = (d * unit - pivot) * one
                count, total, squares, size = count + one, total + d, squares + d * d, size + simd.absolute(d)
            quads.store(sums, column, sums.shape[1], (count, total, squares, size))


@kernel
def _moments_from_sums(sums: np.ndarray, n_rows: int, mean: np.ndarray, spread: np.ndarray, count: np.ndarray) -> bool:
    """Return whether they are accurate."""
    is_accurate = True
    for column in range(len(mean)):
        total, squares, size = sums[column, 1], sums[column, 2], sums[column, 3]
        count[column], mean[column] = sums[column, 0], total / n_rows
        about_mean = squares - total * mean[column]
        spread[column] = math.sqrt(about_mean)
        in_range = (_SAFE_MAGNITUDES[0] < size) & (size < _SAFE_MAGNITUDES[1])
        is_accurate &= (size == 0) | (in_range & (about_mean > _LEAST_SHARE * squares))
    return is_accurate


@kernel
def _fill_variances(spread: np.ndarray, n_rows: int, variance: np.ndarray) -> None:
    root = math.sqrt(max(1, n_rows - 1))
    for column in range(len(spread)):
        deviation = spread[column] / root
        variance[column] = deviation * deviation


@np.errstate(all="ignore")  # an overflow is found in the result
def _add_sums(sums: np.ndarray, more: np.ndarray) -> np.ndarray:
    return np.add(sums, more, sums)


def _values(stored: np.ndarray, part: str) -> np.ndarray:
    return read_only(np.ascontiguousarray(getattr(stored, part)))


def _fill_sums(frame: np.ndarray | None, part: str, sums: np.ndarray, columns: SparseBlock, first: int) -> None:
    _sum_columns(sums, columns.indptr, _values(columns.data[columns.entries], part), first, frame)


def _add_block(frame: np.ndarray | None, part: str, sums: np.ndarray, block: Block, _: int) -> None:
    if isinstance(block, SparseBlock):
        _add_entries(sums, block.indices[entries := block.entries], _values(block.data[entries], part), frame)
    else:
        by_kind = aligned_zeros((4, len(sums) + -len(sums) % len(_COLUMNS)))
        _add_dense_rows(by_kind, _values(block, part), frame)
        _add_sums(sums, by_kind.T[: len(sums)])


def _sums(matrix: Matrix, part: str, frame: np.ndarray | None = None) -> np.ndarray:
    if isinstance(matrix, ByColumns):
        matrix.n_passes += 1
        return matrix.columns.map(partial(_fill_sums, frame, part), 4, np.float64, cost=0.6)
    n_columns, cost, max_entries = matrix.shape[1], 0.6 if matrix.is_sparse else 0.2, None
    if not matrix.is_sparse and is_dense_in_place(matrix) and matrix.dtype.kind == "f":
        max_entries = IN_PLACE_BLOCK_ENTRIES
    function, start = partial(_add_block, frame, part), partial(aligned_zeros, (n_columns, 4))
    return matrix.reduce(function, start, _add_sums, cost=cost, memory=64 * n_columns, max_entries=max_entries)


def _real_moments(matrix: Matrix, part: str) -> Moments:
    n_rows, n_columns = matrix.shape
    sums = _sums(matrix, part)
    mean, spread, count = np.empty(n_columns), np.empty(n_columns), np.empty(n_columns, np.int64)
    is_accurate = _moments_from_sums(sums, n_rows, mean, spread, count)
    if is_accurate and matrix.dtype.kind == "f":
        matrix.unchecked = None  # NaN or infinity would have spoilt the sums
    check_values(matrix)
    return Moments(mean, spread, count) if is_accurate else _measured_again(matrix, part, mean, sums[:, 3])


@np.errstate(all="ignore")
def _measured_again(matrix: Matrix, part: str, mean: np.ndarray, size: np.ndarray) -> Moments:
    """About the mean, and in units of a power of two near each column's size."""
    if not np.isfinite(size).all():
        raise ValueError("The sum of a column overflows float64. Divide the matrix by a large constant first.")
    n_rows = matrix.shape[0]
    unit = np.ldexp(1.0, np.clip(-np.frexp(size)[1], -1000, 1000))
    corrected = mean * unit
    for _ in range(3):
        pivot = corrected
        count, total, squares, _ = _sums(matrix, part, np.array([unit, pivot])).T
        total = total - (n_rows - count) * pivot
        squares = squares + (n_rows - count) * pivot**2
        corrected, about_mean = pivot + total / n_rows, squares - total**2 / n_rows
        # In a constant column, every d is the error of the last mean. If that is large, it could hide a small spread.
        looks_constant = about_mean <= 1e-7 * squares
        if not (looks_constant & (1e-7 * squares > np.spacing(pivot) ** 2 / 4)).any():
            break
    about_mean[looks_constant] = 0
    return Moments(corrected / unit, np.sqrt(about_mean) / unit, count.astype(np.int64))


def column_moments(matrix: Matrix) -> Moments:
    """One pass. Up to three more if a column is constant, extreme in size, or has a mean that dwarfs its spread."""
    with matrix.job.holding(64 * matrix.shape[1], f"Measuring {matrix.shape[1]:,} columns"):
        real = _real_moments(matrix, "real")
        if matrix.dtype.kind != "c":
            return real
        imaginary = _real_moments(matrix, "imag")
    with np.errstate(all="ignore"):
        spread = np.hypot(real.spread, imaginary.spread)
        return Moments(real.mean + 1j * imaginary.mean, spread, np.maximum(real.n_nonzero, imaginary.n_nonzero))


def column_stats(
    X: Any, *, n_threads: int | None = None, max_memory: int | str | None = None, progress: bool = False
) -> ColumnStats:
    """The ``mean``, ``variance`` (divisor M - 1) and ``count`` of non-zeros of each column of ``X``.

    Sparse input stays sparse, and sums are kept in float64 whatever its type.
    """
    with Job(n_threads, max_memory, progress) as job:
        matrix = as_matrix(X, job, once=True, converts_late=True, checks_late=True)
        mean, spread, count = column_moments(matrix)
    _fill_variances(spread, matrix.shape[0], variance := np.empty(len(spread), matrix.dtype))
    return ColumnStats(mean.astype(matrix.dtype, copy=False), variance, count)
