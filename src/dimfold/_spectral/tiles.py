"""The kernel that orthonormalises a block against a Krylov basis. BLAS is slow at products only 4 or 8 columns wide.

Layout: ``tiles[t, i]`` is a stretch of vector i, so a sweep reads memory in order while the block stays in the cache.
The last tile is padded with zeros, and a tile's length is a whole number of SIMD vectors. ``reals`` is the same memory
with complex numbers as pairs, and ``i`` is then the imaginary unit; for real numbers it is None.
"""

import math
from typing import Any

from dimfold._kernels import quads, simd
from dimfold._kernels.jit import kernel

GROUP = 4
"""Vectors are taken this many at a time, so arrays of coefficients are padded by it."""
PUT, REMOVE_COUPLED, REMOVE_REST, NORMALISE = range(4)
_ONE, _TWO, _FOUR = simd.lanes(1), simd.lanes(2), simd.lanes(4)


@kernel(inline=True)
def _subtract(tile: Any, first: int, block: int, end: int, coefficients: Any, sums: Any, like: Any) -> None:
    """Vectors ``block:end`` lose their combinations of vectors ``first:block``, summed apart to round only once."""
    length = tile.shape[1]
    for offset in range(0, -(-(end - block) // GROUP) * GROUP * length, len(like)):
        simd.store(sums, offset, simd.splat(0.0, like))
    for row in range(first, block, GROUP):
        last = (block - 1 - row) * length
        for column in range(0, end - block, GROUP):
            c0, c1 = quads.numbers(coefficients, row, column), quads.numbers(coefficients, row + 1, column)
            c2, c3 = quads.numbers(coefficients, row + 2, column), quads.numbers(coefficients, row + 3, column)
            for x in range(0, length, len(like)):
                for ahead in range(GROUP):
                    simd.prefetch(tile, (row + GROUP) * length + GROUP * x + ahead * len(like))
                q = quads.load(tile, row * length + x, length, last, like)
                at = column * length + x
                total = quads.load(sums, at, length, GROUP * length, like)
                total = quads.multiply_add(c1, q[1], quads.multiply_add(c0, q[0], total))
                total = quads.multiply_add(c3, q[3], quads.multiply_add(c2, q[2], total))
                quads.store(sums, at, length, total)
    for offset in range(0, (end - block) * length, len(like)):
        at = block * length + offset
        simd.store(tile, at, simd.load(tile, at, like) - simd.load(sums, offset, like))


@kernel(inline=True)
def _add_totals(products: Any, row: int, column: int, factor: Any, sums: Any) -> None:
    products[row, column] += factor * simd.total(sums[0])
    products[row, column + 1] += factor * simd.total(sums[1])
    products[row, column + 2] += factor * simd.total(sums[2])
    products[row, column + 3] += factor * simd.total(sums[3])


@kernel(inline=True)
def _measure(tile: Any, first: int, block: int, end: int, products: Any, like: Any, i: Any) -> None:
    """Add the inner products of vectors ``first:end`` with vectors ``block:end``.

    It takes two real vectors at a time, or a complex one and i times it, which gives the imaginary parts.
    """
    length = tile.shape[1]
    zero = simd.zeros(tile, like)
    for row in range(first, end, 2 if i is None else 1):
        other = min(row + 1, end - 1)
        for column in range(0, end - block, GROUP):
            last = (end - 1 - block - column) * length
            upper = lower = (zero, zero, zero, zero)
            for x in range(0, length, len(like)):
                simd.prefetch(tile, (row + 4) * length + 2 * x)
                simd.prefetch(tile, (row + 4) * length + 2 * x + len(like))
                w = quads.load(tile, (block + column) * length + x, length, last, like)
                q = simd.load(tile, row * length + x, like)
                second = simd.load(tile, other * length + x, like) if i is None else simd.multiply_add(i, q, zero)
                upper, lower = quads.multiply_add(w, q, upper), quads.multiply_add(w, second, lower)
            _add_totals(products, row, column, 1.0, upper)
            _add_totals(products, row + 1 if i is None else row, column, 1.0 if i is None else i, lower)


@kernel(inline=True)
def _factorise(products: Any, block: int, width: int, factor: Any, divider: Any) -> float:
    """Cholesky's factor of the block's final inner products, into rows ``block:`` of ``factor``.

    Return the square of how much dividing by it magnifies what the last sweep left of the old vectors. ``divider``
    holds the inverse meanwhile, and then the coefficients with which ``_normalise`` substitutes.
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
                rest -= divider[i, p] * factor[block + p, j]
            divider[i, j] = rest = rest * (1 / factor[block + j, j].real)
            for thread in range(products.shape[1]):
                squares += (rest * simd.conjugate(rest) * products[REMOVE_COUPLED, thread, block + i, i]).real
        growth = max(growth, squares)
    for j in range(width):
        for i in range(j):
            divider[i, j] = -factor[block + i, j] * divider[j, j]
    return growth


@kernel(inline=True)
def _transpose(source: Any, target: Any, starts: Any, steps: Any, shape: Any, is_complex: bool) -> None:
    """Copy a matrix of ``shape`` to its transpose. ``starts`` and the rows' ``steps`` count reals, in either array."""
    n_rows, n_columns = shape
    whole_rows, whole_columns = (0, 0) if is_complex else (n_rows & -GROUP, n_columns & -GROUP)
    for row in range(0, whole_rows, GROUP):
        for column in range(0, whole_columns, GROUP):
            square = quads.load(source, starts[0] + row * steps[0] + column, steps[0], 3 * steps[0], _FOUR)
            quads.store(target, starts[1] + column * steps[1] + row, steps[1], simd.transposed(square))
    for row in range(whole_rows if whole_columns == n_columns else 0, n_rows):
        for column in range(whole_columns if row < whole_rows else 0, n_columns):
            at, to = starts[0] + row * steps[0], starts[1] + column * steps[1]
            if is_complex:
                simd.store(target, to + 2 * row, simd.load(source, at + 2 * column, _TWO))
            else:
                simd.store(target, to + row, simd.load(source, at + column, _ONE))


@kernel(inline=True)
def _normalise(reals: Any, block: int, width: int, divider: Any, like: Any) -> None:
    """Each vector is made from those just finished. Multiplying by the inverse would break ``block = Q R``."""
    length = reals.shape[1]
    for column in range(width):
        for x in range(block * length, (block + 1) * length, len(like)):
            total = simd.zeros(reals, like)
            for earlier in range(column + 1):
                total = simd.multiply_add(divider[earlier, column], simd.load(reals, x + earlier * length, like), total)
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

    PUT copies ``columns`` into the block. NORMALISE copies the finished block to ``out``; both are seen as
    reals. ``removed`` collects the block's coefficients in the whole basis.
    """
    coupled, block, end = span
    reals, removed, coefficients, divider, sums = own
    is_complex = i is not None
    width, length, growth = end - block, reals.shape[2] >> is_complex, 0.0
    for stage in range(stages[0], stages[1]):
        if stage == NORMALISE:
            growth = _factorise(products, block, width, removed, divider)
            if not growth <= stages[2]:
                break
            for tile in range(len(reals) - 1, -1, -1):
                _normalise(reals[tile], block, width, divider, like)
                starts, steps = (block * reals.shape[2], tile * length * out.shape[1]), (reals.shape[2], out.shape[1])
                _transpose(reals[tile], out, starts, steps, (width, min(length, len(out) - tile * length)), is_complex)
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
        for turn in range(len(reals)):
            tile = len(reals) - 1 - turn if stage & 1 else turn  # start where the last stage left tiles in the cache
            if stage == PUT:
                starts, steps = (tile * length * out.shape[1], block * reals.shape[2]), (out.shape[1], reals.shape[2])
                shape = (min(length, len(out) - tile * length), width)
                _transpose(columns, reals[tile], starts, steps, shape, is_complex)
            if first_removed < block:
                _subtract(reals[tile], first_removed, block, end, coefficients, sums, like)
            _measure(reals[tile], first_measured, block, end, mine, like, i)
    return growth
