"""Threaded products of tall, skinny arrays, a cache-sized run of rows at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_empty
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import as_reals


def over_runs(job: Job, shape: tuple[int, ...], function: Callable[[slice], Any]) -> Any:
    """Call ``function(rows)`` over an array of ``shape``, and add up what it returns, unless that is None."""
    n_rows, width = shape
    step = max(256, 32_768 // max(1, width))
    if n_rows <= step:
        return function(slice(None))
    starts = range(0, n_rows, step)
    n_threads = min(len(starts), job.threads_for(n_rows * width * (0.3 + 0.02 * width)))
    stopped: list[bool] = []

    def add_share(thread: int) -> Any:
        share = starts[len(starts) * thread // n_threads : len(starts) * (thread + 1) // n_threads]
        results = (function(slice(first, first + step)) for first in share if not stopped)
        return sum(result for result in results if result is not None)

    return sum(run_parallel(add_share, n_threads, on_error=lambda: stopped.append(True)))


def inner_products(job: Job, A: np.ndarray, B: np.ndarray) -> np.ndarray:
    """``A' @ B``."""
    # Unlike np.dot, @ keeps the GIL if its result is small.
    return over_runs(job, A.shape, lambda rows: np.dot(A[rows].conj().T, B[rows]))


def rotate(job: Job, A: np.ndarray, Q: np.ndarray) -> None:
    """``A = A @ Q`` in place, for a square Q."""
    over_runs(job, A.shape, lambda rows: np.copyto(A[rows], A[rows] @ Q))


def _multiply(A: np.ndarray, factors: np.ndarray) -> None:
    A *= factors


def multiply_columns(job: Job, A: np.ndarray, factors: np.ndarray) -> None:
    over_runs(job, A.shape, lambda rows: _multiply(A[rows], factors))


def add_product(job: Job, A: np.ndarray, B: np.ndarray, C: np.ndarray) -> None:
    """``A += B @ C`` for a small C."""

    def add(rows: slice) -> None:
        A[rows] += B[rows] @ C

    over_runs(job, max(A.shape, B.shape), add)


def copy(job: Job, target: np.ndarray, source: np.ndarray) -> None:
    over_runs(job, source.shape, lambda rows: np.copyto(target[rows], source[rows]))


def compact(job: Job, A: np.ndarray) -> np.ndarray:
    """An aligned, contiguous copy."""
    result = aligned_empty(A.shape, A.dtype)
    copy(job, result, A)
    return result


@kernel
def _dots_and_squares(vectors: Any, images: Any, values: Any, sums: Any, like: Any) -> None:
    n_rows, width = vectors.shape
    for column in range(0, width, len(like)):
        n = width - column
        factors = simd.load_first(values, column, n, like)
        dots = squares = simd.splat(0.0, like)
        for at in range(column, n_rows * width, width):
            vector, image = simd.load_first(vectors, at, n, like), simd.load_first(images, at, n, like)
            residual = image - vector * factors
            dots, squares = simd.multiply_add(vector, image, dots), simd.multiply_add(residual, residual, squares)
        simd.store_first(sums, column, n, dots)
        simd.store_first(sums, width + column, n, squares)


def _measured(
    job: Job, shape: tuple[int, ...], runs: Callable[[slice], tuple[np.ndarray, np.ndarray]], values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    def measure_run(rows: slice) -> np.ndarray:
        vectors, images = (as_reals(np.ascontiguousarray(run)) for run in runs(rows))
        sums = np.empty((2, vectors.shape[1]))
        _dots_and_squares(vectors, images, values.repeat(vectors.shape[1] // len(values)), sums, simd.lanes(8))
        return sums

    sums = over_runs(job, shape, measure_run)
    dots, squares = sums if sums.shape[1] == len(values) else sums[:, ::2] + sums[:, 1::2]
    return dots, np.sqrt(squares)


def measure(job: Job, vectors: np.ndarray, images: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The real diagonal of ``vectors' images``, and the norms of ``images - vectors * values``."""
    return _measured(job, vectors.shape, lambda rows: (vectors[rows], images[rows]), values)


def rotate_and_measure(
    job: Job, vectors: np.ndarray, rotation: np.ndarray, images: np.ndarray, image_rotation: Any, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate both in place, and ``measure`` them. An ``image_rotation`` of None leaves the images as they are."""

    def rotated(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        vectors[rows] = new = vectors[rows] @ rotation
        if image_rotation is None:
            return new, images[rows]
        images[rows] = new_images = images[rows] @ image_rotation
        return new, new_images

    return _measured(job, vectors.shape, rotated, values)


def measure_product(job: Job, matrix: np.ndarray, vectors: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The norms of ``matrix @ vectors - vectors * values``."""
    return _measured(job, matrix.shape, lambda rows: (vectors[rows], matrix[rows] @ vectors), values)[1]
