"""Eigenpairs of small Hermitian matrices. At these sizes LAPACK takes three times as long.

Householder reflections make the matrix real and tridiagonal, and the QL method with implicit shifts finishes. All the
work adds multiples of rows to rows, so rows are padded to whole SIMD vectors. ``reals`` is the same memory as an array,
with complex numbers as pairs.

``work`` has n rows for the matrix, n for its eigenvectors as columns, one to spare and one for the phases. Both squares
are upside down: the caller's matrix has its large values first, and QL keeps more digits if they come last.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel
from dimfold._kernels.threads import run_interruptibly
from dimfold._matrix.blocks import as_reals
from dimfold._spectral.tolerance import EPS

_LARGEST = 128
_LANES = simd.lanes(8)
# Beside a largest entry of 1, this is nothing, and its square does not underflow.
_NEGLIGIBLE = 1e-100


@kernel(inline=True)
def _add_row(reals: Any, target: int, factor: Any, source: int, length: int) -> None:
    target, source = target * reals.shape[1], source * reals.shape[1]
    for x in range(0, length, len(_LANES)):
        total = simd.multiply_add(factor, simd.load(reals, source + x, _LANES), simd.load(reals, target + x, _LANES))
        simd.store(reals, target + x, total)


@kernel(inline=True)
def _combine_rows(work: Any, reals: Any, target: int, factors: int, first: int, count: int, length: int) -> None:
    """Row ``target`` becomes the sum of ``count`` rows from ``first`` on, times the entries of row ``factors``."""
    for x in range(0, length, len(_LANES)):
        total = other = simd.splat(0.0, _LANES)
        for j in range(count):
            run = simd.load(reals, (first + j) * reals.shape[1] + x, _LANES)
            total, other = other, simd.multiply_add(work[factors, j], run, total)
        simd.store(reals, target * reals.shape[1] + x, total + other)


@kernel
def _tridiagonalise(matrix: Any, work: Any, reals: Any, diagonal: Any, beside: Any) -> float:
    """In units of the largest entry, which it returns: 0 if that is out of range.

    It goes from the last row up. Row m is left holding the conjugate of its reflector, whose squared norm is 2 or 0.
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
    parts, spare, phases = reals.shape[1] // work.shape[1], 2 * n, work[2 * n + 1]
    phases[n - 1] = 1
    for m in range(n - 1, 0, -1):
        diagonal[m], work[m, m] = work[m, m].real, 0
        squares = 0.0
        for j in range(m):
            squares += (work[m, j] * simd.conjugate(work[m, j])).real
        norm, size = math.sqrt(squares), abs(work[m, m - 1])
        phase = work[m, m - 1] * (1 / size) if size > _NEGLIGIBLE**2 else phases[n - 1]
        beside[m - 1], phases[m - 1] = norm, -phases[m] * simd.conjugate(phase)
        work[m, m - 1] += phase * norm
        factor = 1 / math.sqrt(norm * (norm + size)) if norm > _NEGLIGIBLE else 0.0
        for j in range(work.shape[1]):
            work[m, j] *= factor if j < m else 0.0
        _combine_rows(work, reals, spare, m, 0, m, parts * m)
        half = 0.0
        for j in range(m):
            half += (work[spare, j] * simd.conjugate(work[m, j])).real / 2
        _add_row(reals, spare, -half, m, parts * m)
        for j in range(m):
            _add_row(reals, j, -simd.conjugate(work[m, j]), spare, parts * m)
            _add_row(reals, j, -simd.conjugate(work[spare, j]), m, parts * m)
    diagonal[0] = work[0, 0].real
    return unit


@kernel
def _diagonalise(diagonal: np.ndarray, beside: np.ndarray, vectors: np.ndarray) -> bool:
    """Turn ``diagonal`` into the eigenvalues, and the zeros in ``vectors`` into their vectors as rows."""
    n, length = vectors.shape
    for i in range(n):
        vectors[i, i] = 1
    first = 0
    for _ in range(40 * n):
        last = first
        while last < n - 1 and abs(beside[last]) > _NEGLIGIBLE + EPS / 2 * (
            abs(diagonal[last]) + abs(diagonal[last + 1])
        ):
            last += 1
        if last == first:
            if (first := first + 1) == n:
                return True
            continue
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
            for at in range(i * length, (i + 1) * length, len(_LANES)):
                a, b = simd.load(vectors, at, _LANES), simd.load(vectors, at + length, _LANES)
                simd.store(vectors, at + length, simd.multiply_add(sine, a, b * cosine))
                simd.store(vectors, at, simd.multiply_add(-sine, b, a * cosine))
        diagonal[first] -= moved
        beside[first], beside[last] = pivot, 0.0
    return False


@kernel
def _transform_back(work: Any, reals: Any, vectors: Any, chosen: np.ndarray) -> None:
    """From the ``chosen`` eigenvectors of the tridiagonal matrix to those of the whole one."""
    n, length = len(vectors), reals.shape[1] // work.shape[1] * len(chosen)
    for i in range(n):
        for j in range(len(chosen)):
            work[n + i, j] = work[2 * n + 1, i] * vectors[np.uintp(chosen[j]), i]
    for m in range(1, n):
        _combine_rows(work, reals, 2 * n, m, n, m, length)
        for j in range(m):
            _add_row(reals, n + j, -simd.conjugate(work[m, j]), 2 * n, length)


def eigenpairs(matrix: np.ndarray, n: int, choose: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of ``matrix[:n, :n]`` with the numbers ``choose(values)``. ``matrix`` is C-contiguous.

    Only its lower triangle is read. The values come to ``choose`` in no order.
    """
    if n <= _LARGEST:
        length = -(-n // len(_LANES)) * len(_LANES)
        work, values, beside = np.zeros((2 * n + 2, length), matrix.dtype), np.zeros(n), np.zeros(n)
        reals, vectors = as_reals(work), np.zeros((n, length))
        if (unit := _tridiagonalise(matrix, work, reals, values, beside)) and _diagonalise(values, beside, vectors):
            values *= unit
            _transform_back(work, reals, vectors, chosen := choose(values))
            return values.take(chosen), work[2 * n - 1 : n - 1 : -1, : len(chosen)].copy()
    values, vectors = lapack(np.linalg.eigh, matrix[:n, :n])
    return values.take(chosen := choose(values)), vectors.take(chosen, axis=1)


def lapack(function: Callable[..., Any], matrix: np.ndarray) -> Any:
    """``function(matrix)``, out of Ctrl-C's way if it may take long."""
    return run_interruptibly(lambda: function(matrix)) if len(matrix) > 700 else function(matrix)
