"""One sparse component: maximise ``x'Cx`` over unit vectors with a given number of non-zeros.

The method is Kuleshov's generalised Rayleigh quotient iteration, with safeguards that keep the value from falling.
"""

from typing import NamedTuple

import numpy as np

from dimfold._loadings.covariance import Covariance
from dimfold._loadings.rayleigh import LARGEST_SOLVE, krylov_step, leading_eigenvectors, rayleigh_step
from dimfold._loadings.vectors import (
    TIE,
    TOLERANCE,
    distances,
    dots,
    first_best,
    normalised,
    reciprocals,
    strongest,
    truncated,
    unit_vectors,
)

# Starts that advance together: a pass over the data takes this many vectors at little more than the price of one.
N_STARTS = 8


class Component(NamedTuple):
    vector: np.ndarray
    product: np.ndarray
    """``C @ vector``."""
    value: float
    n_iter: int


def is_cheap(C: Covariance, count: int) -> bool:
    """Whether work on a support of this size is done with dense blocks, in well under a millisecond."""
    return C.has_entries and count <= LARGEST_SOLVE


def contenders(values: np.ndarray, gains: np.ndarray, best: float, n_iter: int) -> np.ndarray:
    """Which starts could still overtake the best one. All get a few iterations first."""
    return (values + 20 * gains >= best) | (n_iter < 4)


def _improved_on_supports(C: Covariance, X: np.ndarray, products: np.ndarray, count: int) -> np.ndarray:
    if not is_cheap(C, count):
        return krylov_step(C.times, X, products)
    rows, supports = np.arange(len(X))[:, None], strongest(X, count)
    result = np.zeros_like(X)
    result[rows, supports] = rayleigh_step(C.blocks(supports), X[rows, supports])
    return result


def iterate(C: Covariance, starts: np.ndarray, count: int, max_iter: int, *, rayleigh: bool = True) -> Component:
    """The best end of all starts. Without the Rayleigh step this is the truncated power method of Yuan and Zhang."""
    X = truncated(starts, count)
    products = C.times(X)
    values = np.where(X.any(axis=1), dots(X, products), -np.inf)
    active, n_iter = np.flatnonzero(values > 0), 0
    while len(active) and n_iter < max_iter:
        n_iter += 1
        old, directions = X[active], products[active]
        if rayleigh:
            directions = C.times(_improved_on_supports(C, old, directions, count))
        new = truncated(directions, count)
        new_products = C.times(new)
        gains = dots(new, new_products) - values[active]
        rounding = 1e-14 * values[active]
        accepted = gains >= -rounding  # only an indefinite C can make a step lose
        moved = active[accepted]
        X[moved], products[moved] = new[accepted], new_products[accepted]
        values[moved] += gains[accepted]
        unsettled = (gains > rounding) & (distances(old, new) > TOLERANCE)
        active = active[unsettled & contenders(values[active], gains, values.max(), n_iter)]
    best = first_best(values)
    return Component(X[best], products[best], values[best], max(n_iter, 1))


def _neighbours(C: Covariance, found: Component, count: int) -> np.ndarray:
    """Starts that may beat a fixed point: the best swaps of one feature.

    A power step cannot see that a weakly correlated feature would add much variance of its own.
    """
    support = strongest(found.vector, count)
    x, product, rows = found.vector[support, None], found.product, C.rows(support)
    # Drop feature i, then mix what is left with feature f: a 2 x 2 eigenproblem for each pair.
    inverse_rest = reciprocals(np.where(x**2 < 1 - TIE, 1 - x**2, 0))
    rest = (found.value - 2 * x * product[support, None] + x**2 * C.diagonal[support, None]) * inverse_rest
    couplings = (product - x * rows) * np.sqrt(inverse_rest)
    half_gaps = (rest - C.diagonal) / 2
    values = np.maximum(rest - half_gaps + np.sqrt(half_gaps**2 + couplings**2), 0)
    values[:, support] = 0
    dropped, added = np.divmod(strongest(values.ravel(), N_STARTS), len(C))
    angles = np.arctan2(couplings[dropped, added], half_gaps[dropped, added]) / 2
    swaps = np.arange(len(dropped))
    starts = np.tile(found.vector, (len(swaps), 1))
    starts[swaps, support[dropped]] = 0
    starts *= np.cos(angles)[:, None] * np.sqrt(inverse_rest[dropped])
    starts[swaps, added] += np.sin(angles)
    return starts


def _choose_starts(C: Covariance, hints: np.ndarray, count: int) -> np.ndarray:
    """The most promising hints and columns of C, passing over any that resembles a better one."""
    responses = C.times(normalised(hints))
    n_columns = 2 * N_STARTS if C.has_entries else N_STARTS // 2
    by_variance = strongest(np.maximum(C.diagonal, 0), n_columns)
    by_norm = strongest(np.einsum("ij,ij->j", responses, responses), n_columns)  # of a column, within the hints' span
    candidates = truncated(np.vstack([responses, C.rows(np.union1d(by_variance, by_norm))]), count)
    values = np.maximum(dots(candidates, C.times(candidates)), 0)
    overlaps = np.abs(candidates @ candidates.T)
    chosen = []
    for _ in range(min(N_STARTS, len(candidates))):
        chosen.append(best := first_best(values))
        values *= np.maximum(1 - overlaps[best] ** 8, 0)
    return candidates[chosen]


def best_component(C: Covariance, hints: np.ndarray, count: int, max_iter: int) -> Component:
    """GRQI from several starts, then from the neighbours of the best. ``hints`` are directions of high variance."""
    if count == 1:
        return iterate(C, unit_vectors([first_best(C.diagonal)], len(C)), 1, 0)
    if count >= len(C):  # there is one local optimum, so one start will do: the best mixture
        is_small = len(C) <= LARGEST_SOLVE
        basis = np.eye(len(C)) if is_small else np.linalg.qr(_choose_starts(C, hints, count).T)[0].T
        start = leading_eigenvectors(C.times(basis) @ basis.T)[None] @ basis
        return iterate(C, start, count, max_iter, rayleigh=not is_small)
    found = iterate(C, _choose_starts(C, hints, count), count, max_iter)
    if is_cheap(C, count) and found.value > 0:
        for _ in range(max_iter):
            rival = iterate(C, _neighbours(C, found, count), count, max_iter)
            if rival.value <= found.value + TIE * found.value:
                break
            found = rival._replace(n_iter=max(rival.n_iter, found.n_iter))
    return found
