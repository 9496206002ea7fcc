"""``A' A V`` with each row of V beside the same row of the sum.

A sparse row adds to just the rows of the sum that it read from V. Side by side they share a cache line, or two adjacent
ones, so an entry waits for memory once, not twice. The price is a copy of V for each thread.
"""

from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import CACHE_BYTES, CACHE_LINE, aligned_zeros
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import Block, as_reals
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._operators import products
from dimfold._operators.rank_one import add_into

_FEWEST_ENTRIES, _ENTRIES_FOR_A_COPIED_BYTE = 1_000_000, 1.25
_LANES = simd.lanes(4)


@kernel
def _drain(both: np.ndarray, total: np.ndarray) -> None:
    n_rows, width = total.shape
    for row in range(n_rows):
        for at in range(row * width, (row + 1) * width, len(_LANES)):
            part = simd.convert(simd.load(both, at + row * width, _LANES), total.dtype)
            simd.store(total, at, simd.load(total, at, _LANES) + part)
            simd.store(both, at + row * width, simd.zeros(both, _LANES))


class _Sums:
    """One thread's. ``both`` has the sum of the current block on the left and V on the right."""

    def __init__(self, V: np.ndarray, dtype: np.dtype) -> None:
        n, width = V.shape
        self.both, self.total = aligned_zeros((n + 1, 2 * width), V.dtype), aligned_zeros((n + 1, width), dtype)
        run = f"V{V[0].nbytes}"  # NumPy is slow to copy short rows, unless each is one element
        self.both.view(run)[:n, 1:] = V.view(run)
        self.V = self.both.reshape(-1)[width:-width].reshape(n, -1)  # each of these rows starts with one of V

    def add(self, block: Block, first_row: int, bias: np.ndarray) -> None:
        products.add_gram(self.V, bias, self.both, block, first_row)
        _drain(as_reals(self.both), as_reals(self.total))


def _combined(job: Job, sums: _Sums, more: _Sums) -> _Sums:
    add_into(job, sums.total, more.total)
    return sums


def _memory(V: np.ndarray) -> int:
    return 2 * V.nbytes + 8 * as_reals(V).size


def pays(matrix: Matrix, V: np.ndarray) -> bool:
    """For a padded V."""
    if not (matrix.is_sparse and isinstance(matrix, InMemory)) or matrix.n_entries < _FEWEST_ENTRIES:
        return False
    # Where a row of V fills a line alone, threads gain more by sharing a large V, and long rows by going in groups.
    is_local = V.nbytes <= CACHE_BYTES and matrix.n_entries < products.LONG_ROW * matrix.shape[0]
    is_narrow, n_threads = V[0].nbytes <= (CACHE_LINE if is_local else CACHE_LINE // 2), matrix.job.n_threads
    is_worth_copies = matrix.n_entries > _ENTRIES_FOR_A_COPIED_BYTE * n_threads * V.nbytes
    return is_narrow and is_worth_copies and matrix.job.fits(n_threads * _memory(V))


def gram(matrix: Matrix, V: np.ndarray, bias: np.ndarray, dtype: np.dtype, **options: Any) -> np.ndarray:
    """The W of ``products.add_gram``. Each block is summed in the type of V, and their sums in ``dtype``."""
    function, start = partial(_Sums.add, bias=bias), partial(_Sums, V, dtype)
    return matrix.reduce(function, start, partial(_combined, matrix.job), memory=_memory(V), **options).total
