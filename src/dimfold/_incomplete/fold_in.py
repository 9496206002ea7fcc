"""The scores of rows, given the columns."""

from typing import Any

import numpy as np

from dimfold._incomplete import packed
from dimfold._incomplete.observed import block_options
from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel, read_only
from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.seam import Matrix

STEP = 8
LANES = simd.lanes(STEP)
_TILE_BYTES = 1 << 18


def padded(size: int) -> int:
    return -(-size // STEP) * STEP


def column_factors(means: np.ndarray, variances: Any) -> np.ndarray:
    """The columns as kernels read them: for each, the means and then the variances of b, both padded with zeros."""
    n_columns, size = means.shape
    factors = aligned_zeros((n_columns, 2, padded(size)))
    factors[:, 0, :size], factors[:, 1, :size] = means, variances
    return factors


def working_memory(size: int) -> int:
    return 2 * _TILE_BYTES + 8 * 6 * packed.BATCH * packed.record_width(size)


def pass_options(matrix: Matrix, size: int, entry_bytes: int = 20) -> dict[str, Any]:
    """For a pass that folds in each block, and needs ``entry_bytes`` for each entry besides."""
    entries_per_row = 1 + matrix.n_entries / max(1, matrix.shape[0])
    cost = 2 + padded(size) ** 2 / 60 + size**3 / 20 / entries_per_row
    return {"cost": cost, **block_options(matrix, entry_bytes + 16 * size / entries_per_row, working_memory(size))}


@kernel
def _normal_equations(
    indptr: np.ndarray, indices: np.ndarray, x: np.ndarray, factors: np.ndarray, size: int, out: Any, square: Any
) -> None:
    """What ``packed.gather`` gives, from columns with diagonal covariances. ``square`` has two rows to spare."""
    width = factors.shape[2]
    zero = simd.splat(0.0, LANES)
    for row in range(len(indptr) - 1):
        first, end = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        for at in range(0, size, STEP):
            for i in range(np.uintp(at), np.uintp(size), np.uintp(4)):
                a = b = c = d = vector = variances = zero  # each pass repeats the last two, while it waits for the rest
                for entry in range(first, end):
                    column = np.uintp(indices[entry])
                    start = np.intp(column) * 2 * width + at
                    means = simd.load(factors, start, LANES)
                    a = simd.multiply_add(factors[column, 0, i], means, a)
                    b = simd.multiply_add(factors[column, 0, i + np.uintp(1)], means, b)
                    c = simd.multiply_add(factors[column, 0, i + np.uintp(2)], means, c)
                    d = simd.multiply_add(factors[column, 0, i + np.uintp(3)], means, d)
                    vector = simd.multiply_add(x[entry], means, vector)
                    variances += simd.load(factors, start + width, LANES)
                start = np.intp(i) * width + at
                simd.store(square, start, a)
                simd.store(square, start + width, b)
                simd.store(square, start + 2 * width, c)
                simd.store(square, start + 3 * width, d)
                simd.store(square, width * width + at, vector)
                simd.store(square, width * width + width + at, variances)
        for p in range(size):
            square[p, p] += square[width + 1, p]
            for q in range(p + 1):
                out[row, np.uintp(p * (p + 1) // 2 + q)] = square[p, q]
            out[row, np.uintp(size * (size + 1) // 2 + p)] = square[width, p]


def fold_in(factors: np.ndarray, ridge: np.ndarray, block: SparseBlock) -> np.ndarray:
    """The mean of z for each centred row. It is all zeros, the leading 1 included, for a row with no observation."""
    size, n_rows, width = len(ridge), block.shape[0], packed.record_width(len(ridge))
    tile = max(1, _TILE_BYTES // (8 * width * packed.BATCH)) * packed.BATCH
    records, work = np.empty((min(tile, n_rows), width)), packed.scratch_for(size, np.float64)
    square, z = np.empty((padded(size) + 2, padded(size))), np.empty((n_rows, size))
    factors, ridge, indptr = read_only(factors), np.array(ridge), block.indptr.astype(np.int64)
    for first in range(0, n_rows, tile):
        part = records[: n_rows - first]
        _normal_equations(indptr[first : first + tile + 1], block.indices, block.data, factors, size, part, square)
        packed.solve(part, ridge, 1, 0.0, part, work)
        z[first : first + tile] = part[:, packed.triangle(size) :][:, :size]
    z[indptr[1:] == indptr[:-1]] = 0
    return z
