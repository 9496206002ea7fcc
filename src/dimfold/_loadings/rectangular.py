"""Sparse singular vectors: maximise ``u'Av`` over unit vectors with given numbers of non-zeros.

This is GRQI on ``[[0, A'], [A, 0]]``. With u eliminated, its Rayleigh step is that of ``B'B``, where B is the block of A
on the two supports. A is turned so that v has the fewer non-zeros.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dimfold._loadings.grqi import N_STARTS, contenders
from dimfold._loadings.rayleigh import KRYLOV_STEPS, LARGEST_SOLVE, krylov_step, leading_eigenvectors, rayleigh_step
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
        self._operator, self._entries, self.shape, self.job = operator, entries, operator.shape, operator.job
        self.row_squares, self.column_squares = squared_norms
        self._removed: list[tuple[Triplet, np.ndarray, np.ndarray]] = []

    def apply(self, V: np.ndarray) -> np.ndarray:
        result = self._operator.apply(V.T).T
        for (u, value, v, _), rows, columns in self._removed:
            result[:, rows] -= np.outer(V[:, columns] @ v[columns], value * u[rows])
        return result

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        result = self._operator.adjoint(U.T).T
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


def _improved_on_supports(A: Remainder, U: np.ndarray, V: np.ndarray, counts: tuple[int, int]) -> np.ndarray:
    if counts[1] == 1:
        return V
    if counts[1] > LARGEST_SOLVE or counts[0] * counts[1] > LARGEST_BLOCK:
        row_support = U != 0

        def times(X: np.ndarray) -> np.ndarray:
            return A.adjoint(A.apply(X) * row_support)

        return krylov_step(times, V, times(V))
    starts, supports = np.arange(len(V))[:, None], strongest(V, counts[1])
    blocks = A.blocks(strongest(U, counts[0]), supports)
    grams = blocks.mT @ blocks
    stepped = rayleigh_step(grams, V[starts, supports])
    # The step heads for the nearest singular vector. Next to a pass, it costs nothing to see if that is the leading one.
    leading = leading_eigenvectors(grams)
    astray = np.abs(dots(stepped, leading)) < 0.99
    result = np.zeros(V.shape)
    result[starts, supports] = np.where(astray[:, None], leading, stepped)
    return result


def _iterate(A: Remainder, V: np.ndarray, counts: tuple[int, int], max_iter: int) -> Triplet:
    """The best end of all starts."""
    values, active, n_iter = np.zeros(len(V)), np.arange(len(V)), 0
    U, old = np.zeros((len(V), A.shape[0])), V.copy()
    while len(active) and n_iter < max_iter:
        stepped = _improved_on_supports(A, U[active], old, counts) if n_iter else old
        new_left = truncated(A.apply(stepped), counts[0])
        products = A.adjoint(new_left)
        new = truncated(products, counts[1])
        new_values = dots(new, products)
        gains = new_values - values[active]
        U[active], V[active], values[active] = new_left, new, new_values
        n_iter += 1
        unsettled = (gains > 0) & (distances(stepped if n_iter > 1 else old, new) > TOLERANCE)
        is_copy = np.triu(np.abs(new @ new.T) > 1 - TIE, 1).any(axis=0)
        going = unsettled & ~is_copy & contenders(new_values, gains, values.max(), n_iter)
        active, old = active[going], new[going]
    best = first_best(values)
    return Triplet(U[best].copy(), values[best], V[best].copy(), n_iter)


def search_memory(shape: tuple[int, int]) -> int:
    """A few copies of the starts on each side, and a Krylov basis for each."""
    return 8 * N_STARTS * (KRYLOV_STEPS + 6) * sum(shape)


def sparse_triplets(A: Remainder, hints: np.ndarray, k: int, counts: tuple[int, int], max_iter: int) -> list[Triplet]:
    """``hints`` are the leading right singular vectors, each times its value. They are overwritten."""
    triplets: list[Triplet] = []
    for j in range(k):
        A.job.report(f"triplet {j + 1} of {k}")
        columns = unit_vectors(strongest(np.maximum(A.column_squares, 0), N_STARTS // 2 - 1), A.shape[1])
        rows = A.adjoint(unit_vectors(strongest(np.maximum(A.row_squares, 0), 2), A.shape[0]))
        directions = hints[strongest(dots(hints, hints), N_STARTS // 2 - 1)]
        found = _iterate(A, truncated(np.vstack([columns, rows, directions]), counts[1]), counts, max_iter)
        if found.value <= 0:  # nothing is left
            U, V = (
                np.reshape([triplet[side] for triplet in triplets], (j, n))
                for side, n in zip((0, 2), A.shape, strict=True)
            )
            found = Triplet(least_used(U), 0.0, least_used(V), 1)
        triplets.append(found)
        if j + 1 < k:
            A.remove(found)
            support = np.flatnonzero(found.v)
            hints[:, support] -= np.outer(hints[:, support] @ found.v[support], found.v[support])
    return triplets
