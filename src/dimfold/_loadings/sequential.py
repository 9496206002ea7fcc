"""Sets of components found one at a time, each on what the earlier ones leave."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dimfold._loadings.covariance import Covariance
from dimfold._loadings.grqi import Component, best_component
from dimfold._loadings.variance import DEPENDENT
from dimfold._loadings.vectors import TIE, TOLERANCE, distances, dots, embedded, least_used, normalised, strongest

# Shen and Huang's iteration converges linearly, at times very slowly. It is extrapolated after this many steps.
_PLAIN_STEPS = 12


class Solution(NamedTuple):
    components: np.ndarray
    probes: np.ndarray
    """``C @ probes[j]`` is how hard component j pulls on each feature that no component has ever held."""
    thresholds: np.ndarray
    """The pull at which such a feature would change the component."""
    n_iter: int


class _Step(NamedTuple):
    found: Component
    threshold: float
    rest: Covariance
    removal: np.ndarray
    """The data A is deflated to ``A (I - vector removal')``, whose covariance is ``rest``."""


def entry_threshold(pulls: np.ndarray, count: int) -> float:
    return abs(pulls[strongest(pulls, count)[-1]])


def _projecting(C: Covariance, hints: np.ndarray, count: int, max_iter: int) -> _Step:
    found = best_component(C, hints, count, max_iter)
    return _Step(found, entry_threshold(found.product, count), C.damped(found.vector, found.product, 1), found.vector)


def _regressing(C: Covariance, hints: np.ndarray, count: int, max_iter: int) -> _Step:
    found = best_component(C, hints, count, max_iter)
    slopes = found.product / found.value if found.value > 0 else found.vector
    return _Step(found, entry_threshold(found.product, count), C.minus(found.product[None], slopes[None]), slopes)


def _shrunk(z: np.ndarray, count: int) -> np.ndarray:
    """``z`` moved toward zero by the most that leaves ``count`` entries. A tie does not shrink them to nothing."""
    kept, sizes = strongest(z, count), np.abs(z)
    penalty = sizes.max(initial=0, where=sizes < sizes[kept[-1]] * (1 - TIE))
    return embedded(z[kept] - np.copysign(penalty, z[kept]), kept, len(z))


def _rest_of_series(earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Where moves shrink geometrically along a line, the sum of those still to come (Aitken). Otherwise zero."""
    ratio = min(dots(earlier, later) / dots(earlier, earlier), 0.99)
    return later * (ratio / (1 - ratio) if distances(normalised(earlier), normalised(later)) < 0.02 else 0)


def _shrinking(C: Covariance, hints: np.ndarray, count: int, max_iter: int) -> _Step:
    """Shen and Huang's ``z = A'u, y = shrink(z), u = A y / |A y|``, written with ``C = A'A`` so that u never exists."""
    x, product, value, _ = best_component(C, hints, len(C), min(max_iter, 30))  # only a start
    y, n_iter, change, moves = x, 0, np.inf, (x, x)
    while value > 0 and change > TOLERANCE / 10 and n_iter < max_iter:
        if n_iter and n_iter % _PLAIN_STEPS == 0:
            x = normalised(x + _rest_of_series(*moves))
            product = C.times(x[None])[0]
            value = dots(x, product)
        y = _shrunk(product / np.sqrt(value), count)
        x, old = normalised(y), x
        product = C.times(x[None])[0]
        value, change, moves, n_iter = dots(x, product), float(distances(x, old)), (moves[1], x - old), n_iter + 1
    strength = np.sqrt(dots(y, y) / value) if value > 0 else 1  # A - u y' is A (I - strength x x')
    found = Component(x, product, value, n_iter)
    return _Step(found, entry_threshold(product, count + 1), C.damped(x, product, strength), strength * x)


_STEPS: dict[str, Callable[[Covariance, np.ndarray, int, int], _Step]] = {
    "grqi": _projecting,
    "rsvd": _shrinking,
    "greedy": _regressing,  # each component adds the most adjusted variance that it can
}


def one_by_one(C: Covariance, hints: np.ndarray, counts: np.ndarray, max_iter: int, method: str) -> Solution:
    components, probes, removals = np.zeros((3, len(counts), len(C)))
    thresholds, n_iter, rest = np.full(len(counts), np.inf), 1, C
    for j, count in enumerate(counts):
        C.job.report(f"{method}: component {j + 1} of {len(counts)}")
        if (rest.diagonal > DEPENDENT * C.diagonal).any():
            found, thresholds[j], rest, removals[j] = _STEPS[method](rest, hints, int(count), max_iter)
            components[j] = probes[j] = found.vector
            n_iter = max(n_iter, found.n_iter)
        if not components[j].any() or np.count_nonzero(components[j]) > count:  # no variance is left
            components[j], thresholds[j] = least_used(components[:j]), np.inf
    for j in reversed(range(len(counts) - 1)):
        probes[j + 1 :] -= np.outer(probes[j + 1 :] @ removals[j], components[j])
    return Solution(components, probes, thresholds, n_iter)
