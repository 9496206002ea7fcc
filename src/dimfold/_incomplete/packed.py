"""Kernels on packed moments, the currency of EM.

A record of ``size`` n holds the lower triangle of an n x n matrix row by row, then a vector of length n, then padding.
For one row or column, these are ``E[z z']`` and ``E[z]``. Summed over the observations x of a row or column, with each
vector weighted by its x, they are the two sides of its normal equations.

Small dense algebra runs on ``BATCH`` records at once, one in each SIMD lane.
"""

import math
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel

BATCH = 16
_LANES, _STRIP = simd.lanes(BATCH), simd.lanes(2 * BATCH)
_WIDEST_IN_STRIPS, _MOST_BYTES_IN_STRIPS = 192, 24_000_000
# A pivot below this share of its diagonal entry is rounding error: the unknown is undetermined, and comes out as zero.
_LEAST_PIVOT = 1e-11


def triangle(size: int) -> int:
    return size * (size + 1) // 2


def record_width(size: int) -> int:
    return -(-(triangle(size) + size) // BATCH) * BATCH


def unpack(record: np.ndarray, size: int) -> np.ndarray:
    """The symmetric matrix of one record."""
    i, j = np.indices((size, size))
    high, low = np.maximum(i, j), np.minimum(i, j)
    return record[high * (high + 1) // 2 + low]


def diagonal_places(size: int) -> np.ndarray:
    return np.arange(1, size + 1).cumsum() - 1


def scratch_for(size: int, dtype: Any) -> np.ndarray:
    return aligned_zeros((record_width(size) + size * size + 3 * size + 2, BATCH), dtype)


@kernel(inline=True)
def _end_of_strips(table: np.ndarray, size: int) -> int:
    """Up to here, all rows visit one strip of the table before the next, because a strip stays in a nearer cache.

    Wide records, and those of a table beyond all caches, are quicker to read from end to end.
    """
    pays = table.shape[1] <= _WIDEST_IN_STRIPS and table.size * table.itemsize <= _MOST_BYTES_IN_STRIPS
    return size * (size + 1) // 2 & -len(_STRIP) if pays else 0


@kernel
def gather(
    indptr: np.ndarray, indices: np.ndarray, x: np.ndarray, table: np.ndarray, size: int, out: np.ndarray
) -> None:
    """``out[i]`` becomes the sum of ``table[j]`` over the entries (i, j), each record's vector weighted by its x."""
    width, n_plain = table.shape[1], size * (size + 1) // 2
    rest = _end_of_strips(table, size)
    for at in range(0, rest, len(_STRIP)):
        for row in range(len(indptr) - 1):
            strip = simd.zeros(table, _STRIP)
            for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
                strip += simd.load(table, np.intp(indices[entry]) * width + at, _STRIP)
            simd.store(out, row * width + at, strip)
    zero = simd.zeros(table, _LANES)
    places = simd.convert(simd.lane_numbers(_LANES), np.int32)
    for row in range(len(indptr) - 1):
        first, end = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        at = rest
        while at + 4 * BATCH <= n_plain:
            a = b = c = d = zero
            for entry in range(first, end):
                start = np.intp(indices[entry]) * width + at
                a += simd.load(table, start, _LANES)
                b += simd.load(table, start + BATCH, _LANES)
                c += simd.load(table, start + 2 * BATCH, _LANES)
                d += simd.load(table, start + 3 * BATCH, _LANES)
            simd.store(out, row * width + at, a)
            simd.store(out, row * width + at + BATCH, b)
            simd.store(out, row * width + at + 2 * BATCH, c)
            simd.store(out, row * width + at + 3 * BATCH, d)
            at += 4 * BATCH
        while at < width:
            a, plain = zero, places < n_plain - at
            for entry in range(first, end):
                weights = simd.select(plain, zero + 1, x[entry])
                a = simd.multiply_add(weights, simd.load(table, np.intp(indices[entry]) * width + at, _LANES), a)
            simd.store(out, row * width + at, a)
            at += BATCH


@kernel(inline=True)
def _target(indices: np.ndarray, x: np.ndarray, entry: int, end: int, width: int) -> Any:
    """Where an entry's record starts, and the weights of its two parts. Past the row's end both are zero."""
    place, is_real = np.uintp(min(entry, end - 1)), entry < end
    return np.intp(indices[place]) * width, np.float32(is_real), x[place] * np.float32(is_real)


@kernel(inline=True)
def _add(table: np.ndarray, target: Any, at: int, plain: Any, vector: Any) -> None:
    start, plain_weight, x = target
    weights = simd.select(plain, simd.convert(simd.splat(plain_weight, _LANES), table.dtype), x)
    simd.store(table, start + at, simd.multiply_add(weights, vector, simd.load(table, start + at, _LANES)))


@kernel
def scatter(
    indptr: np.ndarray, indices: np.ndarray, x: np.ndarray, records: np.ndarray, size: int, table: np.ndarray
) -> None:
    """The transpose of ``gather``: add ``records[i]`` to ``table[j]`` for each entry (i, j), four entries at a time."""
    width, n_plain = table.shape[1], size * (size + 1) // 2
    rest = _end_of_strips(table, size)
    for at in range(0, rest, len(_STRIP)):
        for row in range(len(indptr) - 1):
            strip = simd.load(records, row * width + at, _STRIP)
            for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
                start = np.intp(indices[entry]) * width + at
                simd.store(table, start, simd.load(table, start, _STRIP) + strip)
    places = simd.convert(simd.lane_numbers(_LANES), np.int32)
    for row in range(len(indptr) - 1):
        end = indptr[row + 1]
        for entry in range(indptr[row], end, 4):
            a, b = _target(indices, x, entry, end, width), _target(indices, x, entry + 1, end, width)
            c, d = _target(indices, x, entry + 2, end, width), _target(indices, x, entry + 3, end, width)
            for at in range(rest, width, BATCH):
                vector, plain = simd.load(records, row * width + at, _LANES), places < n_plain - at
                _add(table, a, at, plain, vector)
                _add(table, b, at, plain, vector)
                _add(table, c, at, plain, vector)
                _add(table, d, at, plain, vector)


@kernel
def add_up(records: np.ndarray, total: np.ndarray) -> None:
    for first in range(0, records.size, len(total)):
        for at in range(0, len(total), BATCH):
            record = simd.convert(simd.load(records, first + at, _LANES), np.float64)
            simd.store(total, at, simd.load(total, at, _LANES) + record)


@kernel(inline=True)
def _get(work: np.ndarray, place: int) -> Any:
    return simd.load(work, place * BATCH, _LANES)


@kernel(inline=True)
def _put(work: np.ndarray, place: int, vector: Any) -> None:
    simd.store(work, place * BATCH, vector)


@kernel(inline=True)
def _into_lanes(records: np.ndarray, first: int, length: int, work: np.ndarray) -> None:
    for lane in range(BATCH):
        record = np.uintp(min(first + lane, len(records) - 1))  # spare lanes repeat the last record
        for place in range(length):
            work[place, lane] = records[record, place]


@kernel(inline=True)
def _out_of_lanes(work: np.ndarray, length: int, records: np.ndarray, first: int) -> None:
    for lane in range(min(BATCH, len(records) - first)):
        for place in range(length):
            records[np.uintp(first + lane), place] = work[place, lane]


@kernel
def solve(sums: np.ndarray, ridge: np.ndarray, n_fixed: int, noise: float, out: np.ndarray, work: np.ndarray) -> float:
    """Turn normal equations ``(G, r)`` into moments, and return the sum of ``ln det (G + diag(ridge))``.

    The mean is ``(G + diag(ridge))^-1 r``, and the covariance ``noise`` times that inverse. ``n_fixed`` is 1 for rows,
    whose first coordinate is the constant 1, and 0 for columns. ``out`` may be ``sums``.

    The method is Gauss-Jordan elimination in its symmetric form (the sweep operator), with r as one more row of G.
    """
    size = len(ridge)
    vector = size * (size + 1) // 2
    column = vector + size + 1
    floors = column + size + 1
    log_determinant, product = 0.0, 1.0
    for first in range(0, len(sums), BATCH):
        _into_lanes(sums, first, vector + size, work)
        zero = simd.zeros(work, _LANES)
        for i in range(size):
            start = i * (i + 1) // 2
            if n_fixed:
                _put(work, vector + i, _get(work, vector + i) - _get(work, start))
                _put(work, start, zero)
            _put(work, start + i, _get(work, start + i) + ridge[i])
            _put(work, floors + i, _get(work, start + i) * _LEAST_PIVOT + 1e-36)

        for p in range(n_fixed, size):
            for i in range(size + 1):
                _put(work, column + i, _get(work, max(i, p) * (max(i, p) + 1) // 2 + min(i, p)))
            pivot, floor = _get(work, column + p), _get(work, floors + p)
            inverse = simd.select(pivot > floor, 1 / pivot, 0)
            pivot = simd.select(pivot > floor, pivot, floor)
            for lane in range(min(BATCH, len(sums) - first)):
                product *= simd.lane(pivot, lane)
                if not 1e-200 < product < 1e200:
                    log_determinant, product = log_determinant + math.log(product), 1.0
            for i in range(n_fixed if noise else p + 1, size + 1):  # the rows above p serve only the inverse
                factor, start = _get(work, column + i) * (0 - inverse), i * (i + 1) // 2
                for j in range(n_fixed, i + 1):
                    _put(work, start + j, simd.multiply_add(factor, _get(work, column + j), _get(work, start + j)))
            for i in range(size + 1):
                _put(work, max(i, p) * (max(i, p) + 1) // 2 + min(i, p), _get(work, column + i) * inverse)
            _put(work, p * (p + 3) // 2, 0 - inverse)

        if n_fixed:
            _put(work, 0, zero)
            _put(work, vector, zero + 1)
        for i in range(size):  # the triangle now holds minus the inverse
            start, mean = i * (i + 1) // 2, _get(work, vector + i)
            for j in range(i + 1):
                _put(work, start + j, mean * _get(work, vector + j) - _get(work, start + j) * noise)
        _out_of_lanes(work, vector + size, out, first)
    return log_determinant + math.log(product)


@kernel
def change_basis(records: np.ndarray, R: np.ndarray, out: np.ndarray, work: np.ndarray) -> None:
    """From the moments of b to those of ``R @ b``, which may be shorter."""
    new_size, size = R.shape
    vector, new_vector = size * (size + 1) // 2, new_size * (new_size + 1) // 2
    half = vector + size  # where R @ [E[b b'], E[b]] is kept
    for first in range(0, len(records), BATCH):
        _into_lanes(records, first, vector + size, work)
        zero = simd.splat(0.0, _LANES)
        for i in range(new_size):
            for j in range(size + 1):
                total = zero
                for p in range(size):
                    total = simd.multiply_add(R[i, p], _get(work, max(j, p) * (max(j, p) + 1) // 2 + min(j, p)), total)
                _put(work, half + i * (size + 1) + j, total)
        for i in range(new_size):
            for j in range(i + 1):
                total = zero
                for p in range(size):
                    total = simd.multiply_add(R[j, p], _get(work, half + i * (size + 1) + p), total)
                _put(work, i * (i + 1) // 2 + j, total)
            _put(work, new_vector + i, _get(work, half + i * (size + 1) + size))
        _out_of_lanes(work, new_vector + new_size, out, first)
