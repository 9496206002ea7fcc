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


def subtract_from_columns(job: Job, A: np.ndarray, columns: np.ndarray, B: np.ndarray, factors: np.ndarray) -> None:
    """``A[:, columns] -= B * factors``."""

    def subtract(rows: slice) -> None:
        A[rows, columns] -= B[rows] * factors

    over_runs(job, A.shape, subtract)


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


def rotate_and_measure(
    job: Job, vectors: np.ndarray, rotation: np.ndarray, images: np.ndarray, image_rotation: Any, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rotate both in place. Return the diagonal of ``vectors' images``, and the norms of ``images - vectors * values``.

    An ``image_rotation`` of None leaves the images as they are.
    """

    n_reals = 2 if vectors.dtype.kind == "c" else 1
    factors = values.repeat(n_reals)

    def measure(rows: slice) -> np.ndarray:
        vectors[rows] = new = vectors[rows] @ rotation
        if image_rotation is None:
            new_images = np.ascontiguousarray(images[rows])
        else:
            images[rows] = new_images = images[rows] @ image_rotation
        sums = np.empty((2, len(factors)))
        _dots_and_squares(as_reals(new), as_reals(new_images), factors, sums, simd.lanes(8))
        return sums

    sums = over_runs(job, vectors.shape, measure)
    dots, squares = sums if n_reals == 1 else sums[:, ::2] + sums[:, 1::2]
    return dots, np.sqrt(squares)
