"""Sums over a block of vectors, and the rank-one terms of implicit centring. NumPy is slow at such short rows."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_empty
from dimfold._kernels.jit import kernel, read_only
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import as_reals

T = TypeVar("T")


@kernel
def _combine_rows(factors: Any, block: np.ndarray, out: np.ndarray, like: Any) -> None:
    n_rows, width = block.shape
    for first in range(0, n_rows, 256):  # a run of rows stays in the cache for all its columns
        for column in range(0, width, len(like)):
            n = width - column
            total = simd.load_first(out, column, n, like)
            for row in range(first, min(first + 256, n_rows)):
                run = simd.load_first(block, row * width + column, n, like)
                total = simd.multiply_add(1.0 if factors is None else factors[row], run, total)
            simd.store_first(out, column, n, total)


@kernel
def _subtract_outer(block: np.ndarray, left: Any, right: np.ndarray, out: np.ndarray, like: Any) -> None:
    n_rows, width = block.shape
    for row in range(n_rows):
        factor = -1.0 if left is None else -left[row]
        if width == len(like):  # as in a Lanczos step, where masks would treble the time
            run = simd.convert(simd.load(block, row * len(like), like), np.float64)
            simd.store(out, row * len(like), simd.multiply_add(factor, simd.load(right, 0, like), run))
            continue
        for column in range(0, width, len(like)):
            at, n = row * width + column, width - column
            run = simd.convert(simd.load_first(block, at, n, like), np.float64)
            run = simd.multiply_add(factor, simd.load_first(right, column, n, like), run)
            if n >= len(like):
                simd.store(out, at, run)
            else:
                for lane in range(n):  # a masked store would stall the next row's load
                    out[row, column + lane] = simd.lane(run, lane)


def _lanes(block: np.ndarray) -> tuple[None, ...]:
    return simd.lanes(4 if block.shape[1] <= 4 else 8)


def in_parts(job: Job, block: np.ndarray, function: Callable[[slice], T], effort: int = 1) -> list[T]:
    """``function(rows)`` for each thread's rows of ``block``, where it does ``effort`` small things for an entry."""
    n_rows, n_parts = len(block), job.threads_for(block.size * effort / 6)
    if n_parts == 1:
        return [function(slice(0, n_rows))]
    return run_parallel(lambda part: function(slice(n_rows * part // n_parts, n_rows * (part + 1) // n_parts)), n_parts)


def combine_rows(job: Job, factors: np.ndarray | None, block: np.ndarray) -> np.ndarray:
    """``factors @ block`` in double precision, where None stands for ones."""
    reals = read_only(as_reals(np.ascontiguousarray(block)))
    like = _lanes(reals)

    def combine(rows: slice) -> np.ndarray:
        out = np.zeros(block.shape[1], np.promote_types(block.dtype, np.float64))
        _combine_rows(None if factors is None else factors[rows], reals[rows], as_reals(out), like)
        return out

    first, *others = in_parts(job, block, combine)
    return sum(others, first)


def subtract_outer(
    job: Job, block: np.ndarray, left: np.ndarray | None, right: np.ndarray, copies: bool = False
) -> np.ndarray:
    """``block - outer(left, right)``, where None stands for ones. It may overwrite ``block``, unless it ``copies``."""
    block = np.ascontiguousarray(block)
    result = aligned_empty(block.shape, block.dtype) if copies else block
    reals, out = read_only(as_reals(block)), as_reals(result)
    right, like = as_reals(right.astype(np.promote_types(block.dtype, np.float64))), _lanes(reals)

    def subtract(rows: slice) -> None:
        _subtract_outer(reals[rows], None if left is None else left[rows], right, out[rows], like)

    in_parts(job, block, subtract)
    return result


def add_into(job: Job, total: np.ndarray, more: np.ndarray) -> np.ndarray:
    """``total += more``."""
    in_parts(job, total, lambda rows: np.add(total[rows], more[rows], out=total[rows]))
    return total
