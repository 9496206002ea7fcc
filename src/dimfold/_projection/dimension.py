"""How many dimensions, and how many non-zeros, keep distances. These formulas decide R, so they must never change."""

import bisect
import functools
import math
from typing import Any

import numpy as np

from dimfold._arguments import check_choice, check_integer, check_real

_RULES = ("exact", "dasgupta-gupta", "frankl-maehara")
_CONFIDENCE = 0.99
_LEAST_EPS = 1e-6


def check_eps(eps: Any) -> float:
    eps = check_real("eps", eps, 0, 1, strict=True)
    if eps < _LEAST_EPS:
        raise ValueError(f"eps must be at least {_LEAST_EPS:g}, which already takes 10**12 dimensions, not {eps:g}.")
    return eps


def _n_pairs(n_samples: int) -> int:
    return n_samples * (n_samples - 1) // 2


@functools.lru_cache(64)
def _least_dimension(eps: float, allowed: float) -> int:
    """The least D at which a Gaussian R moves a squared distance by more than ``eps`` with probability ``allowed``."""
    from scipy.special import chdtr, chdtrc

    def suffices(dimension: int) -> bool:
        return bool(chdtr(dimension, dimension * (1 - eps)) + chdtrc(dimension, dimension * (1 + eps)) <= allowed)

    enough = 1
    while not suffices(enough):
        enough *= 2
    return bisect.bisect_left(range(enough), True, enough // 2 + 1, key=suffices) if enough > 1 else 1


def min_dim(
    n_samples: int, eps: float = 0.1, *, rule: str = "exact", confidence: float = 0.99, share: float | None = None
) -> int:
    """The dimension at which a random projection keeps squared distances within a factor of ``1 - eps`` to ``1 + eps``.

    ``rule="exact"`` is the least for which the union bound keeps all pairs of ``n_samples`` points with probability
    ``confidence``. With ``share``, it is the least at which that share of the pairs is expected to fail, however many
    there are; ``confidence`` then plays no part. ``"dasgupta-gupta"`` and ``"frankl-maehara"`` are the classic bounds,
    which have no stated confidence. No rule involves the number of features: an answer that is not below it offers no
    reduction.
    """
    n_samples, eps = check_integer("n_samples", n_samples, 1, 2**128), check_eps(eps)
    check_choice("rule", rule, _RULES)
    confidence = check_real("confidence", confidence, 0, 1, strict=True)
    if rule != "exact" and (share is not None or confidence != _CONFIDENCE):
        raise ValueError(f'The rule "{rule}" has no share and no confidence. Leave them out, or use rule="exact".')
    if share is not None:
        return _least_dimension(eps, check_real("share", share, 0, 1, strict=True))
    if n_samples == 1:
        return 1
    if rule == "dasgupta-gupta":
        return math.ceil(4 * math.log(n_samples) / (eps**2 / 2 - eps**3 / 3))
    if rule == "frankl-maehara":
        return math.ceil(9 * math.log(n_samples) / (eps**2 - 2 * eps**3 / 3)) + 1
    return _least_dimension(eps, (1 - confidence) / _n_pairs(n_samples))


def usual_nonzeros(n_components: int) -> int:
    """``ceil(sqrt(D) / 2)``, at least 8 and at most D."""
    return min(n_components, max(8, math.isqrt(n_components - 1) // 2 + 1))


def _one_hot_failure(n_components: int, nonzeros: int, tolerated: int) -> float:
    """The chance that the clashes of two features, each of a random sign, add up to more than ``tolerated``."""
    from scipy.special import bdtrc

    clashes = np.arange(tolerated + 1, nonzeros + 1)
    at_least = bdtrc(np.arange(tolerated, nonzeros + 1), nonzeros, nonzeros / n_components)
    return 2 * float(-np.diff(at_least) @ bdtrc((clashes + tolerated) // 2, clashes, 0.5))


def nonzeros_for_one_hot_rows(n_samples: int, eps: float, n_components: int, least: int) -> int:
    """The first count from ``least`` on for which all pairs of one-hot rows are kept with the usual confidence."""
    last_tolerated = -1
    for nonzeros in range(least, n_components):
        tolerated = math.floor(eps * nonzeros + 1e-9)
        # More non-zeros only clash more often, until one more clash is tolerated.
        if tolerated > last_tolerated:
            if _n_pairs(n_samples) * _one_hot_failure(n_components, nonzeros, tolerated) <= 1 - _CONFIDENCE:
                return nonzeros
            last_tolerated = tolerated
    return n_components
