"""A set of components that maximises the total adjusted variance.

With the components as rows of V and ``T (V C V') T' = diag(d)`` from ``decorrelate``, that total is ``sum(d)``, and
half its gradient is ``T'T V C``.
"""

from typing import NamedTuple

import numpy as np

from dimfold._loadings.covariance import Covariance
from dimfold._loadings.grqi import best_component, is_cheap
from dimfold._loadings.sequential import Solution, entry_threshold, one_by_one
from dimfold._loadings.variance import DEPENDENT, adjusted_variances, decorrelate
from dimfold._loadings.vectors import TOLERANCE, distances, dots, first_best, reciprocals, truncated

# Sets are compared once none of their components moves more than this in a step.
_ROUGH = 1e-3
# A smaller relative gain is not worth another round of replacements.
_WORTHWHILE = 1e-4
# Progress is judged over this many steps.
_STRETCH = 10


class _Set(NamedTuple):
    components: np.ndarray
    products: np.ndarray
    total: float
    n_iter: int


def _evaluate(C: Covariance, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    products = C.times(sets.reshape(-1, len(C))).reshape(sets.shape)
    return products, adjusted_variances(products @ sets.mT).sum(axis=1)


def _ascend(C: Covariance, sets: np.ndarray, counts: np.ndarray, max_iter: int, tolerance: float) -> _Set:
    """The best end of truncated gradient ascent, with Nesterov's momentum, from each set. A step costs one product.

    A step that loses is refused. The next has no momentum, or if this one had none, half the length.
    """
    X = truncated(sets, counts)
    products, totals = _evaluate(C, X)
    moves, product_moves = np.zeros((2, *X.shape))
    runs, lengths = np.zeros(len(X)), np.ones(len(X))
    active, earlier, n_iter = np.arange(len(X)), totals.copy(), 0
    while len(active) and n_iter < max_iter:
        n_iter += 1
        old, old_products, run = X[active], products[active], runs[active]
        momentum = (run / (run + 3))[:, None, None]
        ahead, ahead_products = old + momentum * moves[active], old_products + momentum * product_moves[active]
        variances, T = decorrelate(ahead_products @ ahead.mT)
        T = T * (variances > 0)[:, :, None]
        steps = lengths[active, None] * (variances > 0)
        rates = steps * dots(ahead, ahead) * reciprocals(variances)  # at length 1, a power step for each component
        new = truncated((1 - steps[:, :, None]) * ahead + (rates[:, :, None] * T.mT @ T) @ ahead_products, counts)
        new_products, new_totals = _evaluate(C, new)
        gains = new_totals - totals[active]
        rises = gains > 0
        moved = active[rises]
        moves[moved], product_moves[moved] = (new - old)[rises], (new_products - old_products)[rises]
        X[moved], products[moved], totals[moved] = new[rises], new_products[rises], new_totals[rises]
        lengths[active] = np.minimum(lengths[active] * np.where(rises, 1.2, np.where(run > 0, 1, 0.5)), 1)
        runs[active] = (run + 1) * rises
        unsettled = (distances(old, new).max(axis=1) > tolerance) & (lengths[active] > 1e-3)
        hopeful = ~rises | (totals[active] + 100 * gains >= totals.max())
        if n_iter % _STRETCH == 0:  # along a nearly level ridge, components can drift for ever
            unsettled &= (totals - earlier > tolerance / 50 * totals)[active]
            earlier = totals.copy()
        active = active[unsettled & hopeful]
    best = first_best(totals)
    return _Set(X[best], products[best], totals[best], n_iter)


def _best_order(components: np.ndarray, products: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Among components with equal counts, the one that adds the most variance comes next."""
    left, unplaced, order = products @ components.T, np.ones(len(counts), bool), []
    floors = DEPENDENT * np.abs(left.diagonal())
    for count in counts:
        eligible = np.flatnonzero(unplaced & (counts == count))
        order.append(j := eligible[first_best(left.diagonal()[eligible])])
        unplaced[j] = False
        if left[j, j] > floors[j]:
            left -= np.outer(left[j], left[j] / left[j, j])
    return np.array(order)


def _left_to(C: Covariance, current: _Set, j: int) -> Covariance:
    """A matrix whose quadratic form is, nearly, what a component adds to the total in place of component j.

    It loses what the earlier scores predict of it, and takes from each later score in proportion to its variance.
    """
    others, products = np.delete(current.components, j, axis=0), np.delete(current.products, j, axis=0)
    variances, T = decorrelate(products @ others.T)
    covariances = T @ products
    own = adjusted_variances(current.products @ current.components.T)[j]
    divisors = np.where(np.arange(len(others)) < j, variances, np.maximum(variances, own)) * (variances > 0)
    return C.minus(covariances, covariances * reciprocals(divisors)[:, None])


def _replacements(C: Covariance, current: _Set, hints: np.ndarray, counts: np.ndarray, max_iter: int) -> np.ndarray:
    """Sets that ascent cannot reach: each component in turn is sought afresh, with the others held."""
    sets = []
    for j, count in enumerate(counts):
        found = best_component(_left_to(C, current, j), np.vstack([hints, current.components[j]]), count, max_iter)
        if found.value > 0 and ((found.vector != 0) != (current.components[j] != 0)).any():
            components, products = current.components.copy(), current.products.copy()
            components[j], products[j] = found.vector, C.times(found.vector[None])[0]
            order = _best_order(components, products, counts)
            total = adjusted_variances(products[order] @ components[order].T).sum()
            if total > current.total:
                current = _Set(components[order], products[order], total, current.n_iter)
            else:
                sets.append(components[order])
    return np.array([current.components, *sets])


def count_rotations(k: int, n_features: int) -> int:
    """Random rotations of the principal components are the best starts, and nearly free for a small problem."""
    return min(5 * k * k, 100, 50_000 // (k * n_features))


def _first_sets(
    C: Covariance, hints: np.ndarray, counts: np.ndarray, max_iter: int, rng: np.random.Generator
) -> np.ndarray:
    k = len(counts)
    rotations = np.linalg.qr(rng.standard_normal((count_rotations(k, len(C)), k, k)))[0]
    sets = [hints[:k], *(rotations @ hints[:k])]
    # A component with more features often does best on a stronger direction, wherever it stands in the order.
    by_count = np.argsort(-counts, kind="stable")
    if (np.diff(counts) > 0).any():
        sets.append(hints[by_count.argsort()])
    if len(rotations) < 4 * k:
        greedy = one_by_one(C, hints, counts[by_count], max_iter if is_cheap(C, counts.max()) else 2, "greedy")
        sets.append(greedy.components[by_count.argsort()])
    if is_cheap(C, counts.max()):
        sets += [one_by_one(C, hints, counts, max_iter, method).components for method in ("grqi", "rsvd")]
    return np.array(sets)


def maximise_adjusted(
    C: Covariance,
    hints: np.ndarray,
    counts: np.ndarray,
    max_iter: int,
    rng: np.random.Generator,
    previous: np.ndarray | None = None,
) -> Solution:
    """Ascend from many sets, or from ``previous``, then replace single components for as long as that gains."""
    sets = _first_sets(C, hints, counts, max_iter, rng) if previous is None else previous[None]
    C.job.report("refining the components together")
    current = _ascend(C, sets, counts, max_iter, _ROUGH)
    for _ in range(max_iter):
        total = current.total
        if is_cheap(C, counts.max()):
            current = _ascend(C, _replacements(C, current, hints, counts, max_iter), counts, max_iter, _ROUGH)
        elif (np.diff(order := _best_order(current.components, current.products, counts)) < 0).any():
            current = _ascend(C, np.array([current.components, current.components[order]]), counts, max_iter, _ROUGH)
        if current.total <= total * (1 + _WORTHWHILE):
            break
    components, products, _, n_iter = _ascend(C, current.components[None], counts, max_iter, TOLERANCE)
    variances, T = decorrelate(products @ components.T)
    mixing = T.T @ (T * (variances > 0)[:, None])
    thresholds = np.array([entry_threshold(*pair) for pair in zip(mixing @ products, counts, strict=True)])
    return Solution(components, mixing @ components, np.where(variances > 0, thresholds, np.inf), n_iter)
