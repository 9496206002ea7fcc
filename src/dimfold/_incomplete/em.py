"""Alternating updates with full posterior covariances.

A sweep is one pass over the rows. Each row gathers the moments of its columns, solves for its own, and at once scatters
them to those columns. So there is no transpose, and nothing is kept for any row.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dimfold._incomplete import packed
from dimfold._incomplete.iteration import Columns, Progress
from dimfold._incomplete.priors import Prior, Summary, Weights
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import SparseBlock

# The records of this many bytes of rows are gathered, then solved, then scattered: one table at a time is in the cache.
_TILE_BYTES = 1 << 20
# Sums in single precision are moved to double precision after this many rows.
_ROWS_PER_FLUSH = 16_384
# Single precision serves while the noise is at least this share of the variance, and only pays for long sweeps.
_LEAST_SINGLE_NOISE = 2e-3
_LEAST_SINGLE_WORK = 3e6


def sweep_cost(n_entries: float, n_rows: int, n_columns: int, size: int) -> float:
    """Rough nanoseconds of a sweep on one thread."""
    width = packed.record_width(size)
    per_entry = 1 + width * (0.06 if n_columns * width < 250_000 else 0.1)
    return n_entries * per_entry + n_rows * (15 + width + size**3 / 40) + n_columns * (4 * width + size**3 / 8)


def _tile_rows(width: int, dtype: Any) -> int:
    return max(1, _TILE_BYTES // (np.dtype(dtype).itemsize * width * packed.BATCH)) * packed.BATCH


def _thread_memory(n_columns: int, size: int) -> int:
    width = packed.record_width(size)
    return width * (12 * n_columns + 8 * 5 * packed.BATCH) + _TILE_BYTES


def working_memory(n_columns: int, size: int) -> int:
    """With one thread."""
    return 24 * n_columns * packed.record_width(size) + _thread_memory(n_columns, size)


class _Sums:
    """One thread's share of a pass, and its scratch arrays."""

    def __init__(self, n_rows: int, n_columns: int, size: int, dtype: Any) -> None:
        width = packed.record_width(size)
        self.columns = aligned_zeros((n_columns, width))
        self._recent = self.columns if dtype == np.float64 else aligned_zeros((n_columns, width), dtype)
        self._tile = aligned_zeros((min(n_rows, _tile_rows(width, dtype)), width), dtype)
        self._work = packed.scratch_for(size, dtype)
        self.rows, self.log_determinant, self._n_recent = np.zeros(width), 0.0, 0

    def cleared(self) -> "_Sums":
        self.columns[:] = self.rows[:] = self.log_determinant = 0
        return self

    def add(self, block: SparseBlock, table: np.ndarray, ridge: np.ndarray, noise: float) -> None:
        indptr = block.indptr.astype(np.int64)
        indptr = indptr[np.diff(indptr, prepend=-1) > 0]  # without the empty rows
        for first in range(0, len(indptr) - 1, len(self._tile)):
            rows = (indptr[first : first + len(self._tile) + 1], block.indices, block.data)
            tile = self._tile[: len(rows[0]) - 1]
            packed.gather(*rows, table, len(ridge), tile)
            self.log_determinant += packed.solve(tile, ridge, 1, noise, tile, self._work)
            packed.add_up(tile, self.rows)
            packed.scatter(*rows, tile, len(ridge), self._recent)
            self._n_recent += len(tile)
            if self._n_recent >= _ROWS_PER_FLUSH:
                self.flush()

    def flush(self) -> None:
        if self._recent is not self.columns and self._n_recent:
            self.columns += self._recent
            self._recent[:] = self._n_recent = 0

    def __iadd__(self, other: "_Sums") -> "_Sums":
        other.flush()
        self.columns += other.columns
        self.rows += other.rows
        self.log_determinant += other.log_determinant
        return self


class _Sweeper:
    """The passes of one fit. It keeps the threads' arrays between them, because fresh memory is slow."""

    def __init__(self, prior: Prior) -> None:
        self._prior, self._matrix = prior, prior.observations.matrix
        self._spare: list[_Sums] = []
        self._layout: Any = None

    def _over_columns(self, size: int, function: Callable[[slice, np.ndarray], Any]) -> list[Any]:
        """Share the columns among the threads, as ``function(columns, scratch)``."""
        n_columns = self._matrix.shape[1]
        n_threads = self._matrix.job.threads_for(sweep_cost(0, 0, n_columns, size) / 8)
        parts = [slice(*ends) for ends in itertools.pairwise(np.linspace(0, n_columns, n_threads + 1, dtype=int))]
        return run_parallel(lambda part: function(parts[part], packed.scratch_for(size, np.float64)), n_threads)

    def _pass_over_rows(self, table: np.ndarray, weights: Weights) -> _Sums:
        matrix, size = self._matrix, len(weights.rows)
        if self._layout != (size, table.dtype):
            self._layout, self._spare, self._moments = (size, table.dtype), [], np.zeros(table.shape)
        spare, used = self._spare, []

        def start() -> _Sums:
            try:
                sums = spare.pop().cleared()
            except IndexError:
                sums = _Sums(*matrix.shape, size, table.dtype)
            used.append(sums)
            return sums

        noise = weights.noise * self._prior.rows_vary
        total = matrix.reduce(
            lambda sums, block, _: sums.add(block, table, weights.rows, noise),
            start,
            cost=sweep_cost(matrix.n_entries, matrix.shape[0], 0, size) / (matrix.n_entries + matrix.shape[0]),
            memory=_thread_memory(matrix.shape[1], size),
        )
        self._spare = used
        total.flush()
        return total

    def sweep(self, table: np.ndarray, weights: Weights) -> Summary:
        """Update the rows, then the columns."""
        prior, size = self._prior, len(weights.rows)
        sums = self._pass_over_rows(table, weights)
        vector = slice(packed.triangle(size), packed.triangle(size) + size)
        moments = self._moments

        def update(part: slice, work: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            equations, out = sums.columns[part], moments[part]
            from_data = equations[:, vector.start].copy()
            equations[:, vector.start] += weights.columns[0] * weights.targets[part]
            log_determinant = packed.solve(equations, weights.columns, 0, weights.noise * prior.columns_vary, out, work)
            equations[:, vector.start] = from_data
            packed.add_up(out, total := np.zeros(out.shape[1]))
            return log_determinant, total, np.einsum("jw,jw->w", out, equations)

        log_determinant, total, products = (
            np.sum(parts, axis=0) for parts in zip(*self._over_columns(size, update), strict=True)
        )
        error = prior.observations.squares.sum() - 2 * products[vector].sum() + packed.unpack(products, size).sum()
        log_volume = prior.observations.n_rows * (size - 1) * math.log(weights.noise) - sums.log_determinant
        if prior.columns_vary:
            log_volume += len(table) * size * math.log(weights.noise) - log_determinant
        rows, columns = packed.unpack(sums.rows, size), packed.unpack(total, size)
        return Summary(error, rows, columns, moments[:, vector], log_volume)

    def realigned(self, R: np.ndarray, table: np.ndarray) -> np.ndarray:
        """The last sweep's columns in a new basis. They replace ``table`` unless components are dropped."""
        if len(R) < R.shape[1]:
            table = aligned_zeros((len(table), packed.record_width(len(R))), table.dtype)
        moments = self._moments
        self._over_columns(R.shape[1], lambda part, work: packed.change_basis(moments[part], R, table[part], work))
        return table


def _table_of(columns: Columns, dtype: Any) -> np.ndarray:
    means = columns.means
    n_columns, size = means.shape
    table = aligned_zeros((n_columns, packed.record_width(size)), dtype)
    for i in range(size):
        table[:, packed.triangle(i) : packed.triangle(i + 1)] = means[:, : i + 1] * means[:, i, None]
    table[:, packed.triangle(size) :][:, :size] = means
    table[:, packed.diagonal_places(size)] += columns.variances
    return table


def _columns_of(table: np.ndarray, weights: Weights, prior: Prior) -> Columns:
    size = len(weights.rows)
    means = table[:, packed.triangle(size) :][:, :size].astype(np.float64)
    variances = np.maximum(table[:, packed.diagonal_places(size)] - means**2, 0) * prior.columns_vary
    return Columns(means, variances, weights)


def _suits_single_precision(prior: Prior, size: int, tol: float) -> bool:
    """Only a posterior's noise variance keeps the normal equations well conditioned."""
    matrix = prior.observations.matrix
    n_rows, n_columns = matrix.shape
    flushes_are_rare = matrix.n_entries * min(1, _ROWS_PER_FLUSH / n_rows) > 8 * n_columns
    is_long = sweep_cost(matrix.n_entries, n_rows, n_columns, size) > _LEAST_SINGLE_WORK
    return prior.rows_vary and tol >= 1e-5 and flushes_are_rare and is_long


def iterate(prior: Prior, start: Columns, progress: Progress) -> Columns:
    observations, weights, size = prior.observations, start.weights, len(start.weights.rows)
    job, n_columns = observations.matrix.job, len(start.means)
    with job.holding(working_memory(n_columns, size) - _thread_memory(n_columns, size), "EM"):
        dtype = np.float32 if _suits_single_precision(prior, size, progress.tol) else np.float64
        sweeper, table = _Sweeper(prior), _table_of(start, dtype)
        while progress.goes_on():
            summary = sweeper.sweep(table, weights)
            is_single = table.dtype == np.float32
            is_resolved = not is_single or prior.noise(summary) > _LEAST_SINGLE_NOISE * observations.variance
            if is_resolved and progress.accepts(summary):
                realignment = prior.realignment(summary, prune=progress.noise_has_settled)
                table, weights = sweeper.realigned(realignment.columns, table), prior.weights(summary, realignment)
            elif is_single:
                table = table.astype(np.float64)
            else:  # only rounding can raise the cost
                progress.stop()
        return _columns_of(table, weights, prior)
