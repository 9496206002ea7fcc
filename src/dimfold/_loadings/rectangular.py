"""Sparse singular vectors: maximise ``u'Av`` over unit vectors with given numbers of non-zeros.

This is GRQI on ``[[0, A'], [A, 0]]``. With u eliminated, its Rayleigh step is that of ``B'B``, where B is the block of
A on the two supports. A is turned so that v has the fewer non-zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dimfold._loadings.grqi import N_STARTS, contenders
from dimfold._loadings.hints import rough_eigenpairs
from dimfold._loadings.rayleigh import KRYLOV_STEPS, LARGEST_SOLVE, krylov_step, rayleigh_step
from dimfold._loadings.vectors import (
    TIE,
    TOLERANCE,
    distances,
    dots,
    first_best,
    least_used,
    strongest,
    truncated,
    unit_vectors,
)
from dimfold._operators.base import Operator

# The most entries of a block B that is fetched rather than known by its products.
LARGEST_BLOCK = 10_000


class Triplet(NamedTuple):
    u: np.ndarray
    value: float
    v: np.ndarray
    n_iter: int


class Remainder:
    """``A - sum(value * u v')`` over the triplets found so far. ``entries(rows, columns)`` is a block of A."""

    def __init__(
        self,
        operator: Operator,
        entries: Callable[[np.ndarray, np.ndarray], np.ndarray],
        squared_norms: tuple[np.ndarray, np.ndarray],
    ) -> None:
        self.operator, self._entries, self.shape, self.job = operator, entries, operator.shape, operator.job
        self.row_squares, self.column_squares = squared_norms
        self._removed: list[tuple[Triplet, np.ndarray, np.ndarray]] = []

    def apply(self, V: np.ndarray) -> np.ndarray:
        result = self.operator.apply(V.T).T
        for (u, value, v, _), rows, columns in self._removed:
            result[:, rows] -= np.outer(V[:, columns] @ v[columns], value * u[rows])
        return result

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        result = self.operator.adjoint(U.T).T
        for (u, value, v, _), rows, columns in self._removed:
            result[:, columns] -= np.outer(U[:, rows] @ u[rows], value * v[columns])
        return result

    def blocks(self, row_sets: np.ndarray, column_sets: np.ndarray) -> np.ndarray:
        """One block for each pair of supports, all from one pass."""
        rows, columns = np.unique(row_sets), np.unique(column_sets)
        union = self._entries(rows, columns)
        for (u, value, v, _), *_ in self._removed:
            union -= np.outer(value * u[rows], v[columns])
        return union[rows.searchsorted(row_sets)[:, :, None], columns.searchsorted(column_sets)[:, None, :]]

    def remove(self, triplet: Triplet) -> None:
        u, value, v, _ = triplet
        self.row_squares = self.row_squares + value * u * (value * u - 2 * self.apply(v[None])[0])
        self.column_squares = self.column_squares + value * v * (value * v - 2 * self.adjoint(u[None])[0])
        self._removed.append((triplet, np.flatnonzero(u), np.flatnonzero(v)))


def _is_cheap(counts: tuple[int, int]) -> bool:
    return counts[1] <= LARGEST_SOLVE and counts[0] * counts[1] <= LARGEST_BLOCK


def _improved_on_supports(A: Remainder, U: np.ndarray, V: np.ndarray, counts: tuple[int, int]) -> np.ndarray:
    if counts[1] == 1:
        return V
    if not _is_cheap(counts):
        row_support = U != 0

        def times(X: np.ndarray) -> np.ndarray:
            return A.adjoint(A.apply(X) * row_support)

        return krylov_step(times, V, times(V))
    starts, supports = np.arange(len(V))[:, None], strongest(V, counts[1])
    blocks = A.blocks(strongest(U, counts[0]), supports)
    result = np.zeros(V.shape)
    result[starts, supports] = rayleigh_step(blocks.mT @ blocks, V[starts, supports])
    return result


def _iterate(A: Remainder, V: np.ndarray, counts: tuple[int, int], max_iter: int) -> Triplet:
    """The best end of all starts. Only those that are still moving are kept."""
    best = Triplet(np.zeros(A.shape[0]), 0.0, np.zeros(A.shape[1]), 1)
    stepped, values = V, np.zeros(len(V))
    for n_iter in range(1, max_iter + 1):
        U = truncated(A.apply(stepped), counts[0])
        products = A.adjoint(U)
        old, V = V, truncated(products, counts[1])
        gains = dots(V, products) - values
        values = values + gains
        if values[leader := first_best(values)] >= best.value * (1 - 1e-14):
            best = Triplet(U[leader].copy(), values[leader], V[leader].copy(), n_iter)
        is_copy = np.triu(np.abs(V @ V.T) > 1 - TIE, 1).any(axis=0)
        going = (gains > 0) & (distances(old, V) > TOLERANCE) & ~is_copy & contenders(values, gains, best.value, n_iter)
        if not going.any():
            break
        V, values = V[going], values[going]
        stepped = _improved_on_supports(A, U[going], V, counts)
    return best


def _starts(A: Remainder, hints: np.ndarray, count: int) -> np.ndarray:
    """The longest columns and rows, and the leading singular vectors."""
    columns = unit_vectors(strongest(np.maximum(A.column_squares, 0), 3), A.shape[1])
    rows = A.adjoint(unit_vectors(strongest(np.maximum(A.row_squares, 0), 2), A.shape[0]))
    return truncated(np.vstack([columns, rows, hints[strongest(dots(hints, hints), N_STARTS - 5)]]), count)


def sparse_triplets(
    A: Remainder, k: int, counts: tuple[int, int], max_iter: int, rng: np.random.Generator
) -> list[Triplet]:
    n_rows, n_columns = A.shape
    squares, directions = rough_eigenpairs(A.operator.gram, n_columns, k, A.job, rng)
    hints = np.multiply(directions, np.sqrt(squares)[:, None], order="C")
    del directions
    purpose = f"Searching among {n_rows + n_columns:,} rows and columns"
    A.job.hold(hints.nbytes + 16 * N_STARTS * n_columns, purpose)
    per_start = 8 * (5 * n_rows + (6 if _is_cheap(counts) else 8 + KRYLOV_STEPS) * n_columns)
    width = N_STARTS if A.job.fits(N_STARTS * per_start) else 2
    A.job.require(width * per_start, purpose)
    triplets: list[Triplet] = []
    for j in range(k):
        A.job.report(f"triplet {j + 1} of {k}")
        starts = _starts(A, hints, counts[1])
        ends = [_iterate(A, starts[first : first + width], counts, max_iter) for first in range(0, len(starts), width)]
        found = ends[first_best(np.array([end.value for end in ends]))]
        if found.value <= 0:  # nothing is left
            u = least_used(np.reshape([triplet.u for triplet in triplets], (j, n_rows)))
            v = least_used(np.reshape([triplet.v for triplet in triplets], (j, n_columns)))
            found = Triplet(u, 0.0, v, 1)
        triplets.append(found)
        if j + 1 < k:
            A.remove(found)
            support = np.flatnonzero(found.v)
            hints[:, support] -= np.outer(hints[:, support] @ found.v[support], found.v[support])
    return triplets
