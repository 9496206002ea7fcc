"""One fit from end to end: the start, the choice of solver, and the PCA basis."""

from functools import partial
from typing import NamedTuple

import numpy as np

from dimfold._incomplete import em, fold_in, newton, start
from dimfold._incomplete.calibration import calibrated_ridge
from dimfold._incomplete.centring import Observations
from dimfold._incomplete.iteration import Columns, Progress
from dimfold._incomplete.priors import Prior
from dimfold._matrix.blocks import SparseBlock
from dimfold._spectral.signs import fix_signs

# For each solver: the default limit on iterations, and how many of them must together gain less than tol.
_LIMITS = {"em": (500, 1), "newton": (5000, 10)}
# Newton takes about this many steps to get as far as a sweep of EM.
_STEPS_PER_SWEEP = 12
# For the smallest blocks that are centred or folded in on their way.
_LEAST_BLOCK_MEMORY = 1_000_000


class Basis(NamedTuple):
    """A fit as a PCA, in the terms of the centred matrix."""

    components: np.ndarray
    singular_values: np.ndarray
    mean: np.ndarray
    to_scores: np.ndarray
    """The scores of a row are ``z @ to_scores``."""


def _solver_memory(n_rows: int, n_columns: int, k: int) -> dict[str, int]:
    return {
        "em": em.working_memory(n_columns, k + 1) + _LEAST_BLOCK_MEMORY,
        "newton": newton.working_memory(n_rows, n_columns, k + 1) + _LEAST_BLOCK_MEMORY,
    }


def least_memory(solver: str, k: int, n_rows: int, n_columns: int) -> int:
    memory = _solver_memory(n_rows, n_columns, k)
    return max(memory.get(solver, min(memory.values())), start.working_memory(n_columns, k) + _LEAST_BLOCK_MEMORY)


def choose_solver(observations: Observations, k: int) -> str:
    """The faster, or the smaller if only one fits. The costs are fitted to timings, so that no clock is read here."""
    matrix, memory = observations.matrix, _solver_memory(*observations.matrix.shape, k)
    if not matrix.job.fits(max(memory.values())):
        return min(memory, key=memory.__getitem__)
    problem = (matrix.n_entries, *matrix.shape, k + 1)
    step = newton.step_cost(*problem) + matrix.n_entries * matrix.read_cost
    return "em" if em.sweep_cost(*problem) < _STEPS_PER_SWEEP * step else "newton"


def optimise(
    prior: Prior, k: int, solver: str, exponent: float, tol: float, max_iter: int | None, rng: np.random.Generator
) -> tuple[Columns, Progress]:
    """Iterate to a local optimum of at most k components.

    A prior may switch off a weak component that has not yet found its direction, and no update revives it. So while
    there is room, new ones start from the residuals, and stay if they lower the cost.
    """
    observations, (default_limit, window) = prior.observations, _LIMITS[solver]
    iterate = em.iterate if solver == "em" else partial(newton.iterate, exponent=exponent)
    k = min(k, observations.n_rows - 1, int(np.count_nonzero(observations.squares)))
    progress = Progress(prior, tol, max_iter or default_limit, window)
    columns = iterate(prior, start.first_components(prior, k, rng), progress)
    while prior.rows_vary and (room := k + 1 - columns.means.shape[1]) and (trial := progress.trial()):
        candidate = iterate(prior, start.more_components(prior, columns, min(room, start.MOST_REVIVED), rng), trial)
        if not progress.adopts(trial):
            break
        has_grown, columns = candidate.means.shape[1] > columns.means.shape[1], candidate
        if not has_grown:
            break
    if prior.name == "bayes":
        columns = columns._replace(weights=columns.weights._replace(rows=calibrated_ridge(observations, columns)))
    return columns, progress


def pca_basis(observations: Observations, columns: Columns, k: int) -> Basis:
    """Rotate so that the rows' scores, as ``transform`` gives them, are uncorrelated and in order of variance.

    The components that the fit has dropped get no variance. They may need more columns than the centred matrix has.
    """
    n_columns, size = columns.means.shape
    factors = fold_in.column_factors(columns.means, columns.variances)

    def add(total: np.ndarray, block: SparseBlock, _: int) -> None:
        z = fold_in.fold_in(factors, columns.weights.rows, block)
        total += z.T @ z

    matrix = observations.matrix
    moments = matrix.reduce(add, partial(np.zeros, (size, size)), **fold_in.pass_options(matrix, size))
    mean = moments[0] / moments[0, 0]
    spreads, axes = np.linalg.eigh((moments - np.outer(moments[0], mean))[1:, 1:])

    loadings = np.zeros((max(n_columns, k), k))
    loadings[:n_columns, : size - 1] = columns.means[:, 1:]
    Q, R = np.linalg.qr(loadings)
    live = slice(size - 1)
    singular_values, to_scores = np.zeros(k), np.zeros((size, k))
    rotation, singular_values[live], _ = np.linalg.svd(R[live, live] @ (axes * np.sqrt(np.maximum(spreads, 0))))
    Q[:, live] = Q[:, live] @ rotation
    to_scores[1:, live] = R[live, live].T @ rotation
    to_scores[0] = -mean[1:] @ to_scores[1:]
    fix_signs(Q, to_scores)
    return Basis(Q.T, singular_values, columns.means @ mean, to_scores)
