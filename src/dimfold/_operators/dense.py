"""Products of dense rows with a few vectors. At such widths BLAS spends most of its time on packing.

Rows are read in place, eight at a time: each entry multiplies one SIMD vector, a run of a row of ``V``. Their scores
wait in a small tile, so for ``X' (X V)`` the rows are still in the cache when they are read the second time.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dimfold._kernels import quads, simd
from dimfold._kernels.aligned import aligned_zeros, padded
from dimfold._kernels.arrays import stack_array, tail
from dimfold._kernels.jit import kernel, read_only

WIDEST = 16
_ROWS = 8
_TILE = _ROWS * WIDEST
# Columns at a time. They stay in the first-level cache for all runs, and short sums lose few digits.
_STRETCH = 128
# BLAS is as fast on a Fortran array with a shorter side.
_SHORTEST_BY_COLUMNS = 40


@kernel(inline=True)
def _four_rows(rows: Any, first: int) -> Any:
    """Past the end, the last one is repeated."""
    entries, n_rows, step = rows
    at, last = first * step, (n_rows - 1) * step
    a, b, c, d = min(at, last), min(at + step, last), min(at + 2 * step, last), min(at + 3 * step, last)
    return tail(entries, a), tail(entries, b), tail(entries, c), tail(entries, d)


@kernel(inline=True)
def _entries(four: Any, column: Any) -> Any:
    return four[0][column], four[1][column], four[2][column], four[3][column]


@kernel(inline=True)
def _add_scores(rows: Any, top: int, columns: Any, V: Any, run: int, tile: Any, ahead: int, like: Any) -> None:
    upper, lower, width = _four_rows(rows, top), _four_rows(rows, top + 4), V.shape[1]
    zero = simd.zeros(V, like)
    above = below = (zero, zero, zero, zero)
    for column in range(np.uintp(columns[0]), np.uintp(columns[1])):
        simd.prefetch(rows[0], ahead + _ROWS * np.intp(column))
        factors = simd.load(V, np.intp(column) * width + run, like)
        above = quads.multiply_add(_entries(upper, column), factors, above)
        below = quads.multiply_add(_entries(lower, column), factors, below)
    for row in range(4):
        at, below_at = row * WIDEST + run, (row + 4) * WIDEST + run
        simd.store(tile, at, simd.load(tile, at, like) + above[row])
        simd.store(tile, below_at, simd.load(tile, below_at, like) + below[row])


@kernel(inline=True)
def _add_rows(rows: Any, top: int, columns: Any, tile: Any, run: int, W: Any, ahead: int, like: Any) -> None:
    upper, lower = _four_rows(rows, top), _four_rows(rows, top + 4)
    above = quads.load(tile, run, WIDEST, 3 * WIDEST, like)
    below = quads.load(tile, run + 4 * WIDEST, WIDEST, 3 * WIDEST, like)
    for column in range(np.uintp(columns[0]), np.uintp(columns[1])):
        simd.prefetch(rows[0], ahead + _ROWS * np.intp(column))
        a, b, at = _entries(upper, column), _entries(lower, column), np.intp(column) * W.shape[1] + run
        total, other = above[0] * a[0], below[0] * b[0]
        for row in range(1, 4):
            total, other = simd.multiply_add(a[row], above[row], total), simd.multiply_add(b[row], below[row], other)
        simd.store(W, at, simd.load(W, at, like) + (total + other))


@kernel
def _products(rows: Any, V: Any, offsets: Any, scores: Any, W: Any, sums: Any, like: Any) -> None:
    """``T = rows @ V + offsets``, where ``offsets`` has one row or all. Each other array may be empty.

    T is written to ``scores``, ``rows' T`` is added to ``W``, and the column sums of T to ``sums``. ``rows`` is their
    memory, their number, and the step from one to the next. ``V`` and ``W`` are padded to whole SIMD vectors.
    """
    (_, n_rows, step), n, width = rows, max(len(V), len(W)), offsets.shape[1]
    tile = stack_array(_TILE, offsets.dtype)
    for top in range(0, n_rows, _ROWS):
        n_real, ahead = min(_ROWS, n_rows - top), (top + _ROWS) * step
        for row in range(_ROWS):
            for run in range(0, width, len(like)):
                at = min(top + row, len(offsets) - 1) * width + run
                simd.store(tile, row * WIDEST + run, simd.load_first(offsets, at, width - run, like))
        for first in range(0, len(V), _STRETCH):
            for run in range(0, width, len(like)):
                _add_scores(rows, top, (first, min(first + _STRETCH, n)), V, run, tile, ahead, like)
        for row in range(n_real * (len(scores) > 0)):
            for column in range(width):
                scores[top + row, column] = tile[row * WIDEST + column]
        for run in range(0, len(sums), len(like)):
            total = simd.load(sums, run, like)
            for row in range(n_real):
                total += simd.convert(simd.load(tile, row * WIDEST + run, like), np.float64)
            simd.store(sums, run, total)
        for at in range(n_real * WIDEST, _TILE):
            tile[at] = 0
        for first in range(0, len(W), _STRETCH):
            for run in range(0, width, len(like)):
                _add_rows(rows, top, (first, min(first + _STRETCH, n)), tile, run, W, ahead, like)


def is_by_rows(rows: np.ndarray) -> bool:
    """If not, each product is the other one of the transpose, and ``X' (X V)`` takes two."""
    return rows.flags.c_contiguous


def suits(rows: np.ndarray, vectors: np.ndarray) -> bool:
    """Few real vectors, and rows in C order or a range of those of a Fortran array."""
    if vectors.dtype.kind != "f" or vectors.shape[1] > WIDEST or rows.itemsize > vectors.itemsize or len(rows) < 2:
        return False
    is_by_columns = rows.strides[0] == rows.itemsize < rows.strides[1] and rows.flags.aligned
    return is_by_rows(rows) or (is_by_columns and min(rows.shape) >= _SHORTEST_BY_COLUMNS)


def entry_cost(width: int) -> float:
    """Rough nanoseconds for each entry of a product with that many vectors."""
    return 0.18 + (0.015 if simd.register_bytes() == 64 else 0.035) * max(0, width - 4)


def _lanes(vectors: np.ndarray) -> tuple[None, ...]:
    """The eight sums must stay in registers. AVX-512 has twice as many, and each is twice as wide."""
    most = WIDEST if simd.register_bytes() == 64 else simd.register_bytes() // vectors.itemsize
    return simd.lanes(min(most, max(4, 1 << (vectors.shape[1] - 1).bit_length())))


def _run(rows: np.ndarray, V: Any, offsets: np.ndarray, scores: Any = None, W: Any = None) -> np.ndarray:
    """As ``_products``, with None for what is absent. Return the column sums."""
    dtype, width, like = offsets.dtype, offsets.shape[1], _lanes(offsets)
    whole = width + -width % len(like)
    nothing, sums = np.empty((0, width), dtype), np.zeros(0 if W is None else whole)
    part = nothing if W is None else aligned_zeros((len(W), len(sums)), dtype)
    rows = rows.astype(dtype, copy=False)
    if rows.flags.c_contiguous:
        entries, step = rows.reshape(-1), rows.shape[1]
    else:
        step = rows.strides[0] // rows.itemsize
        entries = as_strided(rows, ((len(rows) - 1) * step + rows.shape[1],), (rows.itemsize,))
    entries, V, offsets = map(read_only, (entries, nothing if V is None else padded(V, whole), offsets))
    _products((entries, len(rows), step), V, offsets, nothing if scores is None else scores, part, sums, like)
    if W is not None:
        W += part[:, :width]
    return sums[:width]


def multiply(V: np.ndarray, bias: np.ndarray, out: np.ndarray, rows: np.ndarray) -> None:
    if is_by_rows(rows):
        _run(rows, V, bias.astype(V.dtype)[None], scores=out)
    else:
        out[:] = bias
        _run(rows.T, None, V, W=out)


def add_adjoint(W: np.ndarray, rows: np.ndarray, U: np.ndarray) -> None:
    if is_by_rows(rows):
        _run(rows, None, U, W=W)
    else:
        _run(rows.T, U, np.zeros_like(U[:1]), scores=(part := np.empty(W.shape, U.dtype)))
        W += part


def add_gram(V: np.ndarray, bias: np.ndarray, W: np.ndarray, rows: np.ndarray) -> None:
    W[-1] += _run(rows, V, bias[None], W=W[:-1])
