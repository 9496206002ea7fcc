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
_NARROW, _WIDE = simd.lanes(4), simd.lanes(8)


@kernel
def _combine_rows(factors: Any, block: np.ndarray, out: np.ndarray, like: Any) -> None:
    n_rows, width = block.shape
    for first in range(0, n_rows, 256):  # a run of rows stays in the cache for all its columns
        for column in range(0, width, len(like)):
            n = width - column
            total = other = simd.splat(0.0, like)
            for row in range(first, min(first + 256, n_rows)):
                run = simd.load_first(block, row * width + column, n, like)
                total, other = other, simd.multiply_add(1.0 if factors is None else factors[np.uintp(row)], run, total)
            simd.store_first(out, column, n, simd.load_first(out, column, n, like) + (total + other))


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


def _count_parts(job: Job, block: np.ndarray, effort: int = 1) -> int:
    return job.threads_for(block.size * effort / 6)


def in_parts(job: Job, block: np.ndarray, function: Callable[[slice], T], effort: int = 1) -> list[T]:
    """``function(rows)`` for each thread's rows of ``block``, where it does ``effort`` small things for an entry."""
    n_rows, n_parts = len(block), _count_parts(job, block, effort)
    if n_parts == 1:
        return [function(slice(0, n_rows))]
    return run_parallel(lambda part: function(slice(n_rows * part // n_parts, n_rows * (part + 1) // n_parts)), n_parts)


def _combined(factors: np.ndarray | None, reals: np.ndarray) -> np.ndarray:
    _combine_rows(factors, reals, out := np.zeros(reals.shape[1]), _NARROW if len(out) <= 4 else _WIDE)
    return out


def combine_rows(job: Job, factors: np.ndarray | None, block: np.ndarray) -> np.ndarray:
    """``factors @ block`` in double precision, where None stands for ones."""
    reals = read_only(as_reals(np.ascontiguousarray(block)))
    if _count_parts(job, block) == 1:
        out = _combined(factors, reals)
    else:
        out = np.sum(in_parts(job, block, lambda rows: _combined(_part(factors, rows), reals[rows])), axis=0)
    return out.view(np.complex128) if block.dtype.kind == "c" else out


def subtract_outer(
    job: Job, block: np.ndarray, left: np.ndarray | None, right: np.ndarray, copies: bool = False
) -> np.ndarray:
    """``block - outer(left, right)``, where None stands for ones. It may overwrite ``block``, unless it ``copies``."""
    block = np.ascontiguousarray(block)
    result = aligned_empty(block.shape, block.dtype) if copies else block
    reals, out = read_only(as_reals(block)), as_reals(result)
    right = as_reals(right.astype(np.complex128 if block.dtype.kind == "c" else np.float64))
    like = _NARROW if len(right) <= 4 else _WIDE
    if _count_parts(job, block) == 1:
        _subtract_outer(reals, left, right, out, like)
    else:
        in_parts(job, block, lambda rows: _subtract_outer(reals[rows], _part(left, rows), right, out[rows], like))
    return result


def _part(factors: np.ndarray | None, rows: slice) -> np.ndarray | None:
    return None if factors is None else factors[rows]


def add_into(job: Job, total: np.ndarray, more: np.ndarray) -> np.ndarray:
    """``total += more``."""
    in_parts(job, total, lambda rows: np.add(total[rows], more[rows], out=total[rows]))
    return total
