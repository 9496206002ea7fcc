"""Kernels for a dense Hermitian eigenproblem.

Householder reflections make the matrix real and tridiagonal, and the QL method with implicit shifts finishes. Both
carry a few columns along into the basis of the eigenvectors, and keep a record from which any eigenvector can be formed
later. All the work adds multiples of rows to rows, so rows are padded to whole SIMD vectors. ``reals`` is the same
memory as an array, with complex numbers as pairs. So is ``carried``.

``work`` is a padded square for the matrix, which is upside down: the caller's has its large values first, and QL keeps
more digits if they come last. The spare rows under it hold the image of the newest reflector, the last reflector and
its image, both again negated and conjugated, zeros, and the phases. The end of ``beside`` is scratch space.
"""

import math
from typing import Any

import numpy as np

from dimfold._kernels import quads, simd
from dimfold._kernels.jit import kernel
from dimfold._spectral.tolerance import EPS

LANES = simd.lanes(8)
SPARE_ROWS = 7
# Beside a largest entry of 1, this is nothing, and its square does not underflow.
_NEGLIGIBLE = 1e-100
# Rotations would fill zeros with subnormal numbers, which are many times slower. This fills them first.
_FILLER = 1e-150


@kernel(inline=True)
def _reflect_rows(work: Any, reals: Any, top: int, m: int, dots: Any) -> None:
    """Four rows take the last reflection, and add to the image of reflector m.

    Real rows end with a square on the diagonal. Their ``dots`` with the reflector stand for the columns above that.
    """
    step, spare, zero = reals.shape[1], work.shape[1], simd.splat(0.0, LANES)
    square, end = (0, 2 * m) if simd.is_complex(work) else (top & -len(LANES), top + 1)
    of_image, of_reflector = quads.numbers(work, spare + 3, top), quads.numbers(work, spare + 4, top)
    factors, sums = quads.numbers(work, m, top), (zero, zero, zero, zero)
    for x in range(0, end, len(LANES)):
        image, last_reflector, last_image, _ = quads.load(reals, spare * step + x, step, 2 * step, LANES)
        runs = quads.multiply_add(of_image, last_image, quads.load(reals, top * step + x, step, 3 * step, LANES))
        runs = quads.multiply_add(of_reflector, last_reflector, runs)
        sums = quads.multiply_add(runs, simd.load(reals, (m if x < square else spare + 5) * step + x, LANES), sums)
        quads.store(reals, top * step + x, step, runs)
        image = simd.multiply_add(factors[1], runs[1], simd.multiply_add(factors[0], runs[0], image))
        image = simd.multiply_add(factors[3], runs[3], simd.multiply_add(factors[2], runs[2], image))
        simd.store(reals, spare * step + x, image)
    for j in range(4):
        dots[np.uintp(top + j)] = simd.total(sums[j])


@kernel(inline=True)
def _reflect(reflector: Any, m: int, phase: Any, columns: Any, first: int, step: int) -> None:
    """Reflect the first m runs of ``columns``. Run m takes its phase: only reflectors beyond m reach it."""
    zero = total = other = simd.splat(0.0, LANES)
    for j in range(m):
        total, other = other, simd.multiply_add(reflector[j], simd.load(columns, first + j * step, LANES), total)
    total += other
    for j in range(m):
        run = simd.multiply_add(-simd.conjugate(reflector[j]), total, simd.load(columns, first + j * step, LANES))
        simd.store(columns, first + j * step, run)
    simd.store(columns, first + m * step, simd.multiply_add(phase, simd.load(columns, first + m * step, LANES), zero))


@kernel(inline=True)
def _rotate(sine: float, cosine: float, columns: Any, at: int, step: int) -> None:
    a, b = simd.load(columns, at, LANES), simd.load(columns, at + step, LANES)
    simd.store(columns, at + step, simd.multiply_add(sine, a, b * cosine))
    simd.store(columns, at, simd.multiply_add(-sine, b, a * cosine))


@kernel
def tridiagonalise(matrix: Any, work: Any, reals: Any, diagonal: Any, beside: Any, carried: Any) -> float:
    """In units of the largest entry, which it returns: 0 if that is out of range.

    It goes from the last row up. Row m is left holding the conjugate of its reflector, whose squared norm is 2 or 0.
    One pass over the rows applies a reflection and prepares the next. Of a real matrix, it reads only the lower
    triangle and the squares along the diagonal.
    """
    n, unit = len(diagonal), 0.0
    for i in range(n):
        for j in range(i + 1):
            unit = max(unit, abs(matrix[i, j].real), abs(matrix[i, j].imag))
    if not 1e-300 < unit < 1e300:
        return 0.0
    for i in range(n):
        work[n - 1 - i, n - 1 - i] = matrix[i, i].real * (1 / unit)  # reflections would spread an imaginary error
        for j in range(i):
            entry = matrix[i, j] * (1 / unit)
            work[n - 1 - i, n - 1 - j], work[n - 1 - j, n - 1 - i] = entry, simd.conjugate(entry)
    spare = work.shape[1]
    image, last_reflector, last_image = work[spare], work[spare + 1], work[spare + 2]
    of_image, of_reflector, phases, dots = work[spare + 3], work[spare + 4], work[-1], beside[n:]
    phases[n - 1] = 1
    for m in range(n - 1, -1, -1):
        own, a, b, squares = work[m], of_image[m], of_reflector[m], 0.0
        diagonal[m], of_image[m], of_reflector[m] = (own[m] + a * last_image[m] + b * last_reflector[m]).real, 0, 0
        if m == 0:
            break
        for j in range(m):
            own[j] += a * last_image[j] + b * last_reflector[j]
            squares += (own[j] * simd.conjugate(own[j])).real
        norm, size = math.sqrt(squares), abs(own[m - 1])
        phase = own[m - 1] * (1 / size) if size > _NEGLIGIBLE**2 else phases[n - 1]
        beside[m - 1], phases[m - 1] = norm, -phases[m] * simd.conjugate(phase)
        own[m - 1] += phase * norm
        factor = 1 / math.sqrt(norm * (norm + size)) if norm > _NEGLIGIBLE else 0.0
        for j in range(len(own)):
            own[j], image[j] = own[j] * (factor if j < m else 0.0), 0
        for row in range(0, m, 4):
            top = row if m & 1 else ((m - 1) & -4) - row  # to and fro, to find the last rows still in the cache
            _reflect_rows(work, reals, top, m, dots)
        half = 0.0
        for j in range(m):
            image[j] += dots[j]
            half += (image[j] * simd.conjugate(own[j])).real / 2
        for j in range(m):
            last_reflector[j], last_image[j] = own[j], image[j] - half * own[j]
            of_image[j], of_reflector[j] = -simd.conjugate(own[j]), -simd.conjugate(last_image[j])
    for x in range(0, carried.shape[1], len(LANES)):
        for m in range(n - 1, -1, -1):
            _reflect(work[m], m, simd.conjugate(phases[m]), carried, x, carried.shape[1])
    return unit


@kernel
def diagonalise(diagonal: Any, beside: Any, carried: Any, places: Any, turns: Any) -> int:
    """Turn ``diagonal`` into the eigenvalues. Return the number of rotations, or -1 if they are too many to record.

    Each has its first row in ``places``, and its sine and cosine in ``turns``.
    """
    (n, length), first, count = carried.shape, 0, 0
    while first < n:
        last = first
        while last < n - 1 and abs(beside[last]) > _NEGLIGIBLE + EPS / 2 * (
            abs(diagonal[last]) + abs(diagonal[last + 1])
        ):
            last += 1
        if last == first:
            first += 1
            continue
        if count + last - first > len(places):
            return -1
        gap = (diagonal[first + 1] - diagonal[first]) / (2 * beside[first])
        shift = diagonal[first] - beside[first] / (gap + math.copysign(math.sqrt(gap * gap + 1), gap))
        pivot, sine, cosine, moved = diagonal[last] - shift, 1.0, 1.0, 0.0
        for i in range(last - 1, first - 1, -1):
            bulge, kept = sine * beside[i], cosine * beside[i]
            beside[i + 1] = radius = math.sqrt(bulge * bulge + pivot * pivot)
            sine, cosine = (bulge / radius, pivot / radius) if radius > _NEGLIGIBLE**1.5 else (0.0, 1.0)
            lower = diagonal[i + 1] - moved
            turn = (diagonal[i] - lower) * sine + 2 * cosine * kept
            moved, pivot = sine * turn, cosine * turn - kept
            diagonal[i + 1] = lower + moved
            places[count], turns[count, 0], turns[count, 1] = i, sine, cosine
            count += 1
            for at in range(i * length, (i + 1) * length, len(LANES)):  # free, while the next root is awaited
                _rotate(sine, cosine, carried, at, length)
        diagonal[first] -= moved
        beside[first], beside[last] = pivot, 0.0
    return count


@kernel
def form_vectors(work: Any, places: Any, turns: Any, strips: Any) -> None:
    """From the basis of the eigenvectors back to that of the matrix. Entries below 1e-116 are lost.

    Each row of ``strips`` holds a SIMD vector's worth of columns, as a run for each of their rows.
    """
    n_strips, size = strips.shape
    for at in range(0, strips.size, len(LANES)):
        simd.store(strips, at, simd.load(strips, at, LANES) + _FILLER)
    for number in range(len(places) - 1, -1, -1):
        sine, cosine, first = turns[number, 0], turns[number, 1], np.intp(places[number]) * len(LANES)
        for strip in range(n_strips):
            _rotate(-sine, cosine, strips, strip * size + first, len(LANES))
    for strip in range(n_strips):
        for m in range(size // len(LANES)):
            _reflect(work[m], m, work[-1, m], strips, strip * size, len(LANES))
    for at in range(0, strips.size, len(LANES)):
        simd.store(strips, at, simd.load(strips, at, LANES) + _NEGLIGIBLE - _NEGLIGIBLE)
