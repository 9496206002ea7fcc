"""The kernel that orthonormalises a block against a Krylov basis. BLAS is slow at products only 4 or 8 columns wide.

Layout: ``tiles[t, i]`` is a stretch of vector i, so a sweep reads memory in order while the block stays in the cache.
The last tile is padded with zeros, and a tile's length is a whole number of SIMD vectors. ``reals`` is the same memory
with complex numbers as pairs, and ``i`` is then the imaginary unit; for real numbers it is None.
"""

import math
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel

GROUP = 4
"""Vectors are taken this many at a time, so arrays of coefficients are padded by it."""
PUT, REMOVE_COUPLED, REMOVE_REST, NORMALISE = range(4)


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
def _add_scaled(run: Any, factors: Any, sums: Any) -> Any:
    return (
        simd.multiply_add(factors[0], run, sums[0]),
        simd.multiply_add(factors[1], run, sums[1]),
        simd.multiply_add(factors[2], run, sums[2]),
        simd.multiply_add(factors[3], run, sums[3]),
    )


@kernel(inline=True)
def _four(array: Any, row: int, column: int) -> Any:
    return array[row, column], array[row, column + 1], array[row, column + 2], array[row, column + 3]


@kernel
def _subtract(tile: Any, first: int, block: int, end: int, coefficients: Any, sums: Any, like: Any) -> None:
    """Vectors ``block:end`` lose their combinations of vectors ``first:block``, summed apart to round only once."""
    length = tile.shape[1]
    for offset in range(0, -(-(end - block) // GROUP) * GROUP * length, len(like)):
        simd.store(sums, offset, simd.splat(0.0, like))
    for row in range(first, block, GROUP):
        last = (block - 1 - row) * length
        for column in range(0, end - block, GROUP):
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
def _add_totals(products: Any, row: int, column: int, factor: Any, sums: Any) -> None:
    products[row, column] += factor * simd.total(sums[0])
    products[row, column + 1] += factor * simd.total(sums[1])
    products[row, column + 2] += factor * simd.total(sums[2])
    products[row, column + 3] += factor * simd.total(sums[3])


@kernel
def _measure(tile: Any, first: int, block: int, end: int, products: Any, like: Any, i: Any) -> None:
    """Add the inner products of vectors ``first:end`` with vectors ``block:end``.

    It takes two real vectors at a time, or a complex one and i times it, which gives the imaginary parts.
    """
    length = tile.shape[1]
    zero = simd.convert(simd.splat(0.0, like), tile.dtype)
    for row in range(first, end, 2 if i is None else 1):
        other = min(row + 1, end - 1)
        for column in range(0, end - block, GROUP):
            last = (end - 1 - block - column) * length
            upper = lower = (zero, zero, zero, zero)
            for x in range(0, length, len(like)):
                simd.prefetch(tile, (row + 4) * length + 2 * x)
                simd.prefetch(tile, (row + 4) * length + 2 * x + len(like))
                w = _load_group(tile, (block + column) * length + x, length, last, like)
                q = simd.load(tile, row * length + x, like)
                second = simd.load(tile, other * length + x, like) if i is None else simd.multiply_add(i, q, zero)
                upper, lower = _add_scaled(q, w, upper), _add_scaled(second, w, lower)
            _add_totals(products, row, column, 1.0, upper)
            _add_totals(products, row + 1 if i is None else row, column, 1.0 if i is None else i, lower)


@kernel
def _factorise(products: Any, block: int, width: int, factor: Any, inverse: Any) -> float:
    """Cholesky's factor of the block's final inner products, into rows ``block:`` of ``factor``, and its inverse.

    Return the square of how much dividing by it magnifies what the last sweep left of the old vectors.
    """
    growth = 0.0
    for j in range(width):
        for i in range(j + 1):
            rest = products[REMOVE_REST, 0, 0, 0] * 0
            for thread in range(products.shape[1]):
                rest += products[REMOVE_REST, thread, block + i, j]
            for p in range(i):
                rest -= simd.conjugate(factor[block + p, i]) * factor[block + p, j]
            if i < j:
                factor[block + i, j] = rest * (1 / factor[block + i, i].real)
            elif rest.real > 0:
                factor[block + j, j] = math.sqrt(rest.real)
            else:
                return math.inf
        squares = 0.0
        for i in range(j + 1):
            rest = factor[block, 0] * 0 + (i == j)
            for p in range(i, j):
                rest -= inverse[i, p] * factor[block + p, j]
            inverse[i, j] = rest = rest * (1 / factor[block + j, j].real)
            for thread in range(products.shape[1]):
                squares += (rest * simd.conjugate(rest) * products[REMOVE_COUPLED, thread, block + i, i]).real
        growth = max(growth, squares)
    return growth


@kernel
def _put_columns(tiles: Any, tile: int, block: int, columns: Any) -> None:
    """Copy the columns of an ordinary array to one tile of the vectors from ``block`` on."""
    start = tile * tiles.shape[2]
    for column in range(columns.shape[1]):
        for x in range(min(tiles.shape[2], len(columns) - start)):
            tiles[tile, block + column, x] = columns[np.uintp(start + x), column]


@kernel
def _normalise(reals: Any, block: int, width: int, inverse: Any, like: Any) -> None:
    length = reals.shape[1]
    for column in range(width - 1, -1, -1):
        for x in range(block * length, (block + 1) * length, len(like)):
            total = simd.convert(simd.splat(0.0, like), reals.dtype)
            for earlier in range(column + 1):
                total = simd.multiply_add(inverse[earlier, column], simd.load(reals, x + earlier * length, like), total)
            simd.store(reals, x + column * length, total)


@kernel
def orthonormalise(
    stages: Any, span: Any, columns: Any, out: Any, products: Any, thread: int, own: Any, like: Any, i: Any
) -> float:
    """Run some stages of block Gram-Schmidt and Cholesky QR on one thread's tiles. Return ``_factorise``'s growth.

    ``stages`` is (first, end, the greatest growth worth normalising with). ``span`` is (first coupled vector, first
    vector of the block, its end). Each of the first three stages leaves this thread's part of some inner products in
    ``products[stage, thread]``, and the next starts by adding up all the parts. So threads must meet between stages,
    while a lone thread runs them all in one call.

    PUT copies ``columns`` into the block. NORMALISE copies the finished block to ``out``. ``removed`` collects the
    block's coefficients in the whole basis.
    """
    coupled, block, end = span
    tiles, reals, removed, coefficients, inverse, sums = own
    width, length, growth = end - block, tiles.shape[2], 0.0
    for stage in range(stages[0], stages[1]):
        if stage == NORMALISE:
            growth = _factorise(products, block, width, removed, inverse)
            if not growth <= stages[2]:
                break
            for tile in range(len(tiles)):
                _normalise(reals[tile], block, width, inverse, like)
                for column in range(width):
                    for x in range(min(length, len(out) - tile * length)):
                        out[np.uintp(tile * length + x), column] = tiles[tile, block + column, x]
            break
        first_removed = block if stage == PUT else coupled if stage == REMOVE_COUPLED else 0
        first_measured = coupled if stage == PUT else 0 if stage == REMOVE_COUPLED else block
        mine = products[stage, thread]
        for row in range(end + GROUP):
            for column in range(width):
                mine[row, column] = 0
                total = mine[row, column]
                if first_removed <= row < block:
                    for other in range(products.shape[1]):
                        total += products[stage - 1, other, row, column]
                coefficients[row, column] = total
                removed[row, column] = total + removed[row, column] if stage == REMOVE_REST else total
        for tile in range(len(tiles)):
            if stage == PUT:
                _put_columns(tiles, tile, block, columns)
            if first_removed < block:
                _subtract(reals[tile], first_removed, block, end, coefficients, sums, like)
            _measure(reals[tile], first_measured, block, end, mine, like, i)
    return growth
