"""Threaded products of tall, skinny arrays, a cache-sized run of rows at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel


def sum_over_runs(job: Job, shape: tuple[int, ...], function: Callable[[slice], Any]) -> Any:
    """Add up ``function(rows)`` over an array of ``shape``."""
    n_rows, width = shape
    step = max(256, 32_768 // max(1, width))
    starts = range(0, max(1, n_rows), step)
    n_threads = min(len(starts), job.threads_for(n_rows * width * (0.3 + 0.02 * width)))
    stopped: list[bool] = []

    def add_share(thread: int) -> Any:
        return sum(function(slice(first, first + step)) for first in starts[thread::n_threads] if not stopped)

    return sum(run_parallel(add_share, n_threads, on_error=lambda: stopped.append(True)))


def inner_products(job: Job, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """``A' @ B``."""
    return sum_over_runs(job, A.shape, lambda rows: A[rows].conj().T @ B[rows])


def rotate(job: Job, A: np.ndarray, Q: np.ndarray) -> None:
    """``A = A @ Q`` in place, for a square Q."""

    def rotate_run(rows: slice) -> int:
        A[rows] = A[rows] @ Q
        return 0

    sum_over_runs(job, A.shape, rotate_run)


def copy(job: Job, target: np.ndarray, source: np.ndarray) -> None:
    def copy_run(rows: slice) -> int:
        target[rows] = source[rows]
        return 0

    sum_over_runs(job, source.shape, copy_run)


def compact(job: Job, A: np.ndarray) -> np.ndarray:
    """An aligned, contiguous copy."""
    result = simd.aligned_zeros(A.shape, A.dtype)
    copy(job, result, A)
    return result


def column_dots(job: Job, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """The real part of the diagonal of ``A' @ B``."""
    return sum_over_runs(job, A.shape, lambda rows: np.einsum("ij,ij->j", A[rows].conj(), B[rows]).real)


def residual_norms(job: Job, images: np.ndarray, vectors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The norms of the columns of ``images - vectors * values``."""

    def squares(rows: slice) -> np.ndarray:
        difference = vectors[rows] * values
        difference -= images[rows]
        return np.einsum("ij,ij->j", difference.conj(), difference).real

    return np.sqrt(sum_over_runs(job, vectors.shape, squares))
