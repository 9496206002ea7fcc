"""``X' (X V + bias)`` for dense rows and a few vectors. At such widths BLAS spends most of its time on packing.

Layout: inside, ``V`` and the result are transposed, and padded with zeros to whole SIMD vectors and to a multiple of
four vectors. Rows are taken four at a time, and are still in the cache when they are read the second time.
"""

from typing import Any

import numpy as np

from dimfold._kernels import quads, simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel, read_only

_GROUP = 4


@kernel(inline=True)
def _products(rows: Any, first: int, second: int, Vt: Any, group: int, like: Any) -> Any:
    """Of two rows, given by their offsets, with four vectors."""
    n, length = rows.shape[1], Vt.shape[1]
    zero = simd.convert(simd.splat(0.0, like), Vt.dtype)
    upper = lower = (zero, zero, zero, zero)
    for x in range(0, n, len(like)):
        vectors = quads.load(Vt, group * length + x, length, 3 * length, like)
        upper = quads.multiply_add(vectors, simd.load_first(rows, first + x, n - x, like), upper)
        lower = quads.multiply_add(vectors, simd.load_first(rows, second + x, n - x, like), lower)
    return _totals(upper), _totals(lower)


@kernel(inline=True)
def _totals(sums: Any) -> Any:
    return simd.total(sums[0]), simd.total(sums[1]), simd.total(sums[2]), simd.total(sums[3])


@kernel(inline=True)
def _scores(products: Any, bias: Any, group: int, exists: bool, sums: Any) -> Any:
    """A row's products plus the bias, which are also added to ``sums``. Zeros for a row past the end."""
    scores = simd.load(bias, group, products)
    for lane in range(_GROUP):
        scores = simd.with_lane(scores, lane, (simd.lane(scores, lane) + products[lane]) * exists)
    simd.store(sums, group, simd.load(sums, group, scores) + simd.convert(scores, np.float64))
    return simd.lane(scores, 0), simd.lane(scores, 1), simd.lane(scores, 2), simd.lane(scores, 3)


@kernel
def _add_gram(rows: Any, Vt: Any, bias: Any, Wt: Any, sums: Any, like: Any) -> None:
    (n_rows, n), length = rows.shape, Vt.shape[1]
    last = (n_rows - 1) * n
    for row in range(0, n_rows, _GROUP):
        a, b, c, d = row * n, min((row + 1) * n, last), min((row + 2) * n, last), min((row + 3) * n, last)
        for group in range(0, len(Vt), _GROUP):
            (pa, pb), (pc, pd) = _products(rows, a, b, Vt, group, like), _products(rows, c, d, Vt, group, like)
            ta, tb = _scores(pa, bias, group, True, sums), _scores(pb, bias, group, b > a, sums)
            tc, td = _scores(pc, bias, group, c > b, sums), _scores(pd, bias, group, d > c, sums)
            for x in range(0, n, len(like)):
                for line in range(0, _GROUP * len(like), simd.per_cache_line(rows)):
                    simd.prefetch(rows, a + _GROUP * (n + x) + line)
                total = quads.load(Wt, group * length + x, length, 3 * length, like)
                total = quads.multiply_add(ta, simd.load_first(rows, a + x, n - x, like), total)
                total = quads.multiply_add(tb, simd.load_first(rows, b + x, n - x, like), total)
                total = quads.multiply_add(tc, simd.load_first(rows, c + x, n - x, like), total)
                total = quads.multiply_add(td, simd.load_first(rows, d + x, n - x, like), total)
                quads.store(Wt, group * length + x, length, total)


def suits(rows: np.ndarray, V: np.ndarray) -> bool:
    is_real = V.dtype.kind == "f" and rows.itemsize <= V.itemsize
    return is_real and rows.flags.c_contiguous and V.shape[1] <= 16 and rows.shape[1] >= 64


def add_gram(V: np.ndarray, bias: np.ndarray, W: np.ndarray, rows: np.ndarray) -> None:
    """As ``products.add_gram``, for what it ``suits``."""
    (n, width), like = V.shape, simd.lanes(simd.register_bytes() // V.itemsize)
    n_vectors = -(-width // _GROUP) * _GROUP
    Vt, Wt = aligned_zeros((2, n_vectors, -(-n // len(like)) * len(like)), V.dtype)
    padded_bias, sums = np.zeros(n_vectors, V.dtype), np.zeros(n_vectors)
    Vt[:width, :n], padded_bias[:width] = V.T, bias
    _add_gram(read_only(rows), Vt, padded_bias, Wt, sums, like)
    W[:-1] += Wt[:width, :n].T
    W[-1] += sums[:width]
