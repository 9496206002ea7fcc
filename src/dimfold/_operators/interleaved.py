"""``A' A V`` with each row of V beside the same row of the sum.

A sparse row adds to just the rows of the sum that it read from V. Side by side they share a cache line, or two adjacent
ones, so an entry waits for memory once, not twice. The price is a copy of V for each thread.
"""

from functools import partial

import numpy as np

from dimfold._kernels.aligned import CACHE_BYTES, CACHE_LINE, aligned_zeros
from dimfold._matrix.blocks import as_reals
from dimfold._matrix.seam import Matrix
from dimfold._operators import products
from dimfold._operators.sums import Sums, add_up

_FEWEST_ENTRIES, _ENTRIES_FOR_A_COPIED_BYTE = 1_000_000, 1.25


def _start(V: np.ndarray, bias: np.ndarray, dtype: np.dtype) -> Sums:
    """``both`` has the sum on the left and V on the right."""
    n, width = V.shape
    both = aligned_zeros((n + 1, 2 * width), V.dtype)
    run = f"V{V[0].nbytes}"  # NumPy is slow to copy short rows, unless each is one element
    both.view(run)[:n, 1:] = V.view(run)
    shifted = both.reshape(-1)[width:-width].reshape(n, -1)  # each of these rows starts with one of V
    return Sums(partial(products.add_gram, shifted, bias), both, width, dtype)


def _memory(V: np.ndarray) -> int:
    return 2 * V.nbytes + 8 * as_reals(V).size


def pays(matrix: Matrix, V: np.ndarray) -> bool:
    """For a padded V."""
    if not matrix.is_sparse or matrix.n_entries < _FEWEST_ENTRIES or matrix.sum_cost:  # each chunk would copy V
        return False
    # Where a row of V fills a line alone, threads gain more by sharing a large V, and long rows by going in groups.
    is_local = V.nbytes <= CACHE_BYTES and matrix.n_entries < products.LONG_ROW * matrix.shape[0]
    is_narrow, n_threads = V[0].nbytes <= (CACHE_LINE if is_local else CACHE_LINE // 2), matrix.job.n_threads
    is_worth_copies = matrix.n_entries > _ENTRIES_FOR_A_COPIED_BYTE * n_threads * V.nbytes
    return is_narrow and is_worth_copies and matrix.job.fits(n_threads * _memory(V))


def gram(matrix: Matrix, V: np.ndarray, bias: np.ndarray, stretch: int | None, cost: float) -> np.ndarray:
    """The W of ``products.add_gram``. With a ``stretch``, it is in double precision."""
    dtype = np.promote_types(V.dtype, np.float64) if stretch else V.dtype
    return add_up(matrix, partial(_start, V, bias, dtype), stretch, cost=cost, memory=_memory(V))
