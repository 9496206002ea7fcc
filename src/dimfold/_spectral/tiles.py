"""Kernels over a Krylov basis. BLAS is slow at products only 4 or 8 columns wide, and these are most of the work.

Layout: ``tiles[t, i]`` is a stretch of vector i, so a sweep reads memory in order while the block that is being
orthogonalised stays in the cache. The last tile is padded with zeros. A tile's length is a whole number of SIMD
vectors. Each kernel takes the tiles of one thread.
"""

import math
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel

GROUP = 4
"""Kernels take this many vectors at a time, so arrays of coefficients are padded by it with zeros."""


@kernel(inline=True)
def _load_group(array: Any, at: int, step: int, last: int, like: Any) -> Any:
    """Four runs ``step`` apart. Those past ``last`` repeat it."""
    return (
        simd.load(array, at, like),
        simd.load(array, at + min(step, last), like),
        simd.load(array, at + min(2 * step, last), like),
        simd.load(array, at + min(3 * step, last), like),
    )


@kernel(inline=True)
def _add_scaled(factor: Any, runs: Any, sums: Any) -> Any:
    return (
        simd.multiply_add(runs[0], factor, sums[0]),
        simd.multiply_add(runs[1], factor, sums[1]),
        simd.multiply_add(runs[2], factor, sums[2]),
        simd.multiply_add(runs[3], factor, sums[3]),
    )


@kernel(inline=True)
def _four(array: Any, row: int, column: int) -> Any:
    return array[row, column], array[row, column + 1], array[row, column + 2], array[row, column + 3]


@kernel(inline=True)
def _subtract(tile: Any, block: int, end: int, is_used: Any, coefficients: Any, sums: Any, like: Any) -> None:
    """Vectors ``block:end`` lose their combinations of the used groups before them, summed apart to round only once."""
    length = tile.shape[1]
    for offset in range(0, sums.size, len(like)):
        simd.store(sums, offset, simd.splat(0.0, like))
    for row in range(0, block, GROUP):
        last = (block - 1 - row) * length
        for column in range(0, end - block if is_used[row // GROUP] else 0, GROUP):
            c0, c1 = _four(coefficients, row, column), _four(coefficients, row + 1, column)
            c2, c3 = _four(coefficients, row + 2, column), _four(coefficients, row + 3, column)
            for x in range(0, length, len(like)):
                for ahead in range(GROUP):
                    simd.prefetch(tile, (row + GROUP) * length + GROUP * x + ahead * len(like))
                q = _load_group(tile, row * length + x, length, last, like)
                at = column * length + x
                total = _load_group(sums, at, length, GROUP * length, like)
                total = _add_scaled(q[1], c1, _add_scaled(q[0], c0, total))
                total = _add_scaled(q[3], c3, _add_scaled(q[2], c2, total))
                simd.store(sums, at, total[0])
                simd.store(sums, at + length, total[1])
                simd.store(sums, at + 2 * length, total[2])
                simd.store(sums, at + 3 * length, total[3])
    for offset in range(0, (end - block) * length, len(like)):
        at = block * length + offset
        simd.store(tile, at, simd.load(tile, at, like) - simd.load(sums, offset, like))


@kernel(inline=True)
def _add_totals(products: Any, row: int, column: int, sums: Any) -> None:
    products[row, column] += simd.total(sums[0])
    products[row, column + 1] += simd.total(sums[1])
    products[row, column + 2] += simd.total(sums[2])
    products[row, column + 3] += simd.total(sums[3])


@kernel(inline=True)
def _measure(tile: Any, block: int, end: int, first: int, products: Any, like: Any) -> None:
    """Add the inner products of vectors ``first:end`` with vectors ``block:end``."""
    length = tile.shape[1]
    zero = simd.convert(simd.splat(0.0, like), tile.dtype)
    for row in range(first, end, 2):
        other = min(row + 1, end - 1)
        for column in range(0, end - block, GROUP):
            last = (end - 1 - block - column) * length
            upper = lower = (zero, zero, zero, zero)
            for x in range(0, length, len(like)):
                simd.prefetch(tile, (row + 4) * length + 2 * x)
                simd.prefetch(tile, (row + 4) * length + 2 * x + len(like))
                w = _load_group(tile, (block + column) * length + x, length, last, like)
                upper = _add_scaled(simd.load(tile, row * length + x, like), w, upper)
                lower = _add_scaled(simd.load(tile, other * length + x, like), w, lower)
            _add_totals(products, row, column, upper)
            _add_totals(products, row + 1, column, lower)


@kernel
def sweep(
    tiles: Any, block: int, end: int, is_used: Any, coefficients: Any, first: int, products: Any, sums: Any, like: Any
) -> None:
    """Subtract ``coefficients`` times the used groups of vectors from the block, then measure it against ``first:end``."""
    for tile in range(len(tiles)):
        if len(is_used):
            _subtract(tiles[tile], block, end, is_used, coefficients, sums, like)
        _measure(tiles[tile], block, end, first, products, like)


@kernel
def put_columns(tiles: Any, block: int, columns: Any) -> None:
    """Copy the columns of an ordinary array to the vectors from ``block`` on."""
    length = tiles.shape[2]
    for tile in range(len(tiles)):
        stretch = columns[tile * length : (tile + 1) * length]
        for column in range(columns.shape[1]):
            vector = tiles[tile, block + column]
            for x in range(len(stretch)):
                vector[x] = stretch[x, column]


@kernel
def normalise(tiles: Any, block: int, inverse: Any, columns: Any) -> None:
    """Multiply the block by the upper triangular ``inverse``, and copy it to the columns of an ordinary array."""
    length = tiles.shape[2]
    for tile in range(len(tiles)):
        stretch = columns[tile * length : (tile + 1) * length]
        for column in range(len(inverse) - 1, -1, -1):
            vector, factor = tiles[tile, block + column], inverse[column, column]
            for x in range(length):
                vector[x] *= factor
            for earlier in range(column):
                other, factor = tiles[tile, block + earlier], inverse[earlier, column]
                for x in range(length):
                    vector[x] += factor * other[x]
            for x in range(len(stretch)):
                stretch[x, column] = vector[x]


@kernel
def factorise(gram: Any, sizes: Any, factor: Any, inverse: Any) -> float:
    """Cholesky's ``gram = factor' factor`` and its inverse, into zeros.

    Return by how much dividing a block by ``factor`` magnifies errors whose squares were as large as ``sizes``.
    """
    growth = 0.0
    for j in range(len(factor)):
        for i in range(j + 1):
            rest = gram[i, j]
            for p in range(i):
                rest -= simd.conjugate(factor[p, i]) * factor[p, j]
            if i == j and not rest.real > 0:
                return np.inf
            factor[i, j] = rest * (1 / factor[i, i].real) if i < j else math.sqrt(rest.real)
        squares = 0.0
        for i in range(j + 1):
            rest = gram[0, 0] * 0 + (i == j)
            for p in range(i, j):
                rest -= inverse[i, p] * factor[p, j]
            inverse[i, j] = rest * (1 / factor[j, j].real)
            squares += (inverse[i, j] * simd.conjugate(inverse[i, j])).real * sizes[i, i].real
        growth = max(growth, squares)
    return math.sqrt(growth)


@kernel
def select_groups(products: Any, block: int, negligible: float, coefficients: Any, is_used: Any) -> int:
    """Copy the inner products that are worth removing from a block to ``coefficients``, and zero the others.

    A group of vectors is not worth reading if the block's parts along them are all below ``negligible`` of its length.
    Return how many vectors are used.
    """
    n_used = 0
    for group in range(len(is_used)):
        first, end = group * GROUP, min(block, (group + 1) * GROUP)
        used = False
        for row in range(first, end):
            for column in range(products.shape[1]):
                used |= abs(products[row, column]) > negligible * math.sqrt(products[block + column, column].real)
        for row in range(first, end):
            for column in range(products.shape[1]):
                products[row, column] *= used
                coefficients[row, column] = products[row, column]
        is_used[group] = used
        n_used += used * (end - first)
    return n_used
