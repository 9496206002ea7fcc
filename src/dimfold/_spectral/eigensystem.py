"""All eigenvalues of a dense Hermitian matrix, and some of its vectors. LAPACK would always pay for all of them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_interruptibly, run_parallel
from dimfold._matrix.blocks import as_reals
from dimfold._spectral import tridiagonal as kernels

_LANES = len(kernels.LANES)
_STRIPS_OF_A_PANEL = 8
_LARGEST_CARRIED = 64  # up to this size, all vectors come at almost no cost
_LARGEST = np.iinfo(np.uint16).max  # the record of the rotations numbers their rows in 16 bits


def values_cost(size: int, dtype: np.dtype) -> float:
    """In the nanoseconds of a plan. Large matrices leave the cache."""
    return (0.04 + min(size, 1500) / 100_000) * size**3 * (3.5 if dtype.kind == "c" else 1) + 20 * size**2


def _vectors_work(size: int, count: int, dtype: np.dtype, job: Job) -> tuple[float, int]:
    """Their cost on one thread, and the threads that it deserves. Panels of a few columns would be no quicker."""
    cost = 0.3 * size**2 * count * (2.3 if dtype.kind == "c" else 1)
    return cost, max(1, min(job.threads_for(cost / 4), count // (2 * _LANES)))


def _costs(size: int, count: int, dtype: np.dtype, job: Job) -> tuple[float, float]:
    """By the kernels and by LAPACK."""
    vectors, n_threads = _vectors_work(size, count, dtype, job)
    by_lapack = (0.08 * size**3 + 65 * size**2) * (3 if dtype.kind == "c" else 1)
    return values_cost(size, dtype) + vectors / n_threads, by_lapack


def eigh_cost(size: int, count: int, dtype: np.dtype, job: Job) -> float:
    """Of ``count`` eigenpairs."""
    return min(_costs(size, count, dtype, job)) + 80_000


class Eigensystem(NamedTuple):
    values: np.ndarray
    """In no order."""
    images: np.ndarray
    """The rows below the matrix, times all its vectors."""
    vectors: Callable[[np.ndarray], np.ndarray]
    """Those with the given numbers, as columns."""


def _formed_vectors(job: Job, n: int, work: np.ndarray, places: Any, turns: Any, chosen: np.ndarray) -> np.ndarray:
    width, count = 8 * _LANES // work.itemsize, len(chosen)
    n_strips, (_, n_threads) = -(-count // width), _vectors_work(n, count, work.dtype, job)
    n_panels = n_threads * -(-n_strips // (n_threads * _STRIPS_OF_A_PANEL))
    result, waiting = np.empty((n, count), work.dtype), list(range(n_panels))
    panels = iter(waiting)  # each thread takes the next, until an error empties the list

    def form_panels(_: int) -> None:
        for panel in panels:
            first, end = n_strips * panel // n_panels, n_strips * (panel + 1) // n_panels
            columns = slice(first * width, end * width)
            strips, lanes = aligned_zeros((end - first, n, width), work.dtype), np.arange(len(chosen[columns]))
            strips[lanes // width, chosen[columns], lanes % width] = 1
            kernels.form_vectors(work, places, turns, as_reals(strips.reshape(len(strips), -1)))
            # Rounded rotations shorten the vectors a little, which restarts would add up. Spare lanes are zero.
            strips /= np.linalg.norm(strips, axis=1, keepdims=True).clip(0.5)
            result[::-1, columns] = strips.swapaxes(0, 1).reshape(n, -1)[:, : len(lanes)]

    run_parallel(form_panels, n_threads, on_error=waiting.clear)
    return result


def _by_kernels(matrix: np.ndarray, n: int, below: np.ndarray, job: Job) -> Eigensystem | None:
    """None if the entries are out of range, or if QL takes far more than the usual n * n rotations."""
    length, most, is_whole = n + -n % _LANES, int(1.25 * n * (n + 50)), n <= _LARGEST_CARRIED
    work, values = aligned_zeros((length + kernels.SPARE_ROWS, length), matrix.dtype), np.zeros(n)
    beside, places, turns = np.zeros(n + length), np.empty(most, np.uint16), np.empty((most, 2))
    carried = np.zeros((n, length if is_whole else len(below) + -len(below) % _LANES), matrix.dtype)
    if is_whole:
        carried.reshape(-1)[n - 1 :: length - 1][:n] = 1  # the identity, upside down
    else:
        carried[::-1, : len(below)] = below.T.conj()
    unit = kernels.tridiagonalise(matrix, work, as_reals(work), values, beside, as_reals(carried))
    if not unit or (count := kernels.diagonalise(values, beside, as_reals(carried), places, turns)) < 0:
        return None
    if is_whole:
        return _with_all_vectors(below, values * unit, carried[:, :n].T.conj())
    vectors = partial(_formed_vectors, job, n, work, places[:count], turns[:count])
    return Eigensystem(values * unit, carried[:, : len(below)].T.conj(), vectors)


def _with_all_vectors(below: np.ndarray, values: np.ndarray, vectors: np.ndarray) -> Eigensystem:
    return Eigensystem(values, below @ vectors, lambda chosen: vectors.take(chosen, axis=1))


def _suits_kernels(square: np.ndarray, count: int, job: Job) -> bool:
    if (n := len(square)) <= _LARGEST_CARRIED:
        return True
    by_kernels, by_lapack = _costs(n, count, square.dtype, job)
    # With few vectors, the kernels need no more memory than LAPACK does.
    return by_kernels < by_lapack and n <= _LARGEST and (4 * count <= n or job.fits(7 * square.nbytes))


def eigensystem(matrix: np.ndarray, n: int, count: int, job: Job, n_below: int = 0) -> Eigensystem:
    """Of ``matrix[:n, :n]``, for about ``count`` vectors. ``matrix`` is C-contiguous, and its upper half is unread."""
    square, below = matrix[:n, :n], matrix[n : n + n_below, :n]
    if _suits_kernels(square, count, job) and (
        system := run_interruptibly(lambda _: _by_kernels(matrix, n, below, job), square)
    ):
        return system
    return _with_all_vectors(below, *run_interruptibly(np.linalg.eigh, square))
