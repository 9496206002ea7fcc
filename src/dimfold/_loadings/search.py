"""Sparse PCA of a whole matrix, by way of a pool of likely features.

The solvers see only the pool's covariance, which is small enough to hold. One pass over all features then shows whether
any outsider would change a component. If so it joins the pool and they run again, so the answer is a fixed point on the
whole matrix.
"""

import warnings
from typing import NamedTuple

import numpy as np

from dimfold._loadings.covariance import Covariance
from dimfold._loadings.hints import rough_eigenpairs
from dimfold._loadings.inputs import Input
from dimfold._loadings.joint import count_rotations, maximise_adjusted
from dimfold._loadings.sequential import Solution, one_by_one
from dimfold._loadings.variance import adjusted_variances, projected_variances
from dimfold._loadings.vectors import TIE, TOLERANCE, dots, embedded, strongest
from dimfold._spectral.functions import convergence_error, make_goal

DEFAULT_MAX_ITER = 2000
# The pool starts with at least this many features, those of highest variance.
_LEAST_POOL = 256


class Loadings(NamedTuple):
    features: np.ndarray
    components: np.ndarray
    """Their weights on ``features``. All others are zero."""
    adjusted: np.ndarray
    projected: np.ndarray
    n_iter: int

    @classmethod
    def measured(cls, C: Covariance, features: np.ndarray, components: np.ndarray, n_iter: int) -> "Loadings":
        scores = C.times(components) @ components.T
        return cls(features, components, adjusted_variances(scores), projected_variances(components, scores), n_iter)


def warn_if_stopped(n_iter: int, max_iter: int, stacklevel: int) -> None:
    if n_iter >= max_iter:
        message = (
            f"The search stopped at max_iter={max_iter}, so its result may not be a local optimum. Raise max_iter."
        )
        warnings.warn(message, UserWarning, stacklevel=stacklevel + 1)


def _first_pool(whole: Input, hints: np.ndarray, counts: np.ndarray) -> np.ndarray:
    by_variance = strongest(whole.diagonal, max(_LEAST_POOL, len(counts), 2 * counts.max()))
    return np.unique(np.concatenate([by_variance, *map(strongest, hints, 2 * np.resize(counts, len(hints)))]))


def _outsiders(whole: Input, pool: np.ndarray, solution: Solution, most: np.ndarray) -> np.ndarray:
    """Nothing if no feature outside the pool passes a threshold. Otherwise those that come near one."""
    width = 16 if whole.job.fits(64 * 16 * len(whole)) else 2
    nearby, passes = [], False
    for first in range(0, len(most), width):
        batch = slice(first, first + width)
        pulls = np.abs(whole.times(embedded(solution.probes[batch], pool, len(whole))))
        thresholds = np.maximum(solution.thresholds[batch], 1e-12 * pulls.max(axis=1))
        pulls[:, pool] = 0
        for pull, threshold, count in zip(pulls, thresholds, most[batch], strict=True):
            if len(near := np.flatnonzero(pull > threshold / 2)):
                nearby.append(near[strongest(pull[near], count)])
                passes |= pull[near].max() > threshold * (1 + TIE)
    return np.concatenate(nearby) if passes else np.empty(0, np.intp)


def _solver_memory(k: int, n_features: int, is_joint: bool) -> int:
    """The starts for one component, the deflations, and copies of each set that ascends."""
    return 8 * n_features * (120 + 12 * k * (5 + count_rotations(k, n_features) if is_joint else 1))


def find_loadings(whole: Input, counts: np.ndarray, solver: str, max_iter: int, rng: np.random.Generator) -> Loadings:
    job, k, n = whole.job, len(counts), len(whole)
    job.use_blas()
    if (counts >= np.count_nonzero(whole.diagonal)).all() and k <= np.count_nonzero(whole.diagonal):  # this is PCA
        components, converged = whole.principal_components(
            goal := make_goal(job, k, "largest", TOLERANCE, None, rng, n)
        )
        if not converged:
            raise convergence_error(goal, components)
        if counts.min() < n:  # only rounding gives weight to a constant feature
            components = components * (whole.diagonal > 0)
        if np.allclose(dots(components, components), 1):  # unless the component is past the rank
            return Loadings.measured(whole, np.arange(n), components, 0)

    _, hints = rough_eigenpairs(whole.times_columns, n, k, job, rng)
    job.hold(hints.nbytes + 128 * n, f"Searching {n:,} features")
    pool, most, previous = _first_pool(whole, hints, counts), 2 * counts, None
    is_joint = solver == "auto" and k > 1
    while True:
        pool = pool if 2 * len(pool) < n else np.arange(n)
        purpose = f"Fitting {k} components on {len(pool):,} features"
        with job.holding(_solver_memory(k, len(pool), is_joint), purpose), whole.restricted(pool) as C:
            starts = previous and embedded(previous.components, pool.searchsorted(previous.features), len(pool))
            if is_joint:
                solution = maximise_adjusted(C, hints[:, pool], counts, max_iter, rng, starts)
            else:
                directions = hints[:, pool] if starts is None else np.vstack([hints[:, pool], starts])
                solution = one_by_one(C, directions, counts, max_iter, "rsvd" if solver == "rsvd" else "grqi")
            previous = Loadings.measured(C, pool, solution.components, solution.n_iter)
        del C  # before the next pool's is made
        if len(pool) == n or not len(outsiders := _outsiders(whole, pool, solution, most)):
            return previous
        pool, most = np.union1d(pool, outsiders), 2 * most
