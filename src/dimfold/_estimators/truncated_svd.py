"""``TruncatedSVD``."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from dimfold._estimators.spectral import SpectralEstimator
from dimfold._matrix.seam import Matrix
from dimfold._matrix.statistics import Moments, column_moments
from dimfold._operators.standardised import Standardisation, safe_norm
from dimfold._spectral.restarts import Goal
from dimfold._spectral.singular import Triplets
from dimfold._spectral.solver import count_to_exceed


def _score_spreads(matrix: Matrix, moments: Moments, triplets: Triplets) -> np.ndarray:
    """The norms of the columns of the scores, about their means."""
    values, vectors = triplets.values, triplets.right
    from_mean = np.abs(moments.mean @ vectors) * math.sqrt(matrix.shape[0])
    left_over = 1 - (from_mean / np.where(values > 0, values, np.inf)) ** 2
    spreads = values * np.sqrt(np.maximum(left_over, 0))
    if (cancelled := left_over < 1e-6).any():  # such a component is all mean
        centred = Standardisation.of(moments, matrix.shape[0], moments.mean, None)
        V = np.ascontiguousarray(vectors[:, cancelled])
        squares = np.einsum("ij,ij->j", V, centred.operator(matrix).gram(V))
        spreads[cancelled] = np.sqrt(np.maximum(squares, 0)) / centred.unit
    return spreads


class TruncatedSVD(SpectralEstimator):
    """The leading singular vectors of a matrix that is not centred, also known as latent semantic analysis.

    ``n_components`` is a count, a share of the variance in (0, 1), or None for all. ``solver`` is "lanczos",
    "covariance" or "auto". Each component is found to the relative residual ``tol``, within ``max_iter`` restarts, or
    ``ConvergenceError`` is raised. Without a ``random_state`` the solver starts from a fixed vector.

    The fitted attributes are those of scikit-learn's class, plus ``residuals_``, ``solver_`` and ``n_passes_``.
    """

    def __init__(
        self,
        n_components: int | float | None = 2,
        *,
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int | None = None,
        random_state: Any = None,
        n_threads: int | None = None,
        max_memory: int | str | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_threads = n_threads
        self.max_memory = max_memory
        self.progress = progress

    def _decompose(self, matrix: Matrix, goal: Goal, share: float | None) -> Triplets:
        n_rows, moments = matrix.shape[0], column_moments(matrix)
        total = safe_norm(moments.spread)
        # At most all of the mean is among the components, so this much leaves them the share of the variance.
        # The margin is for a mean so large that its rounding hides the variance.
        from_mean = math.sqrt(n_rows) * safe_norm(moments.mean) * (1 + 1e-12)
        enough = share and math.hypot(math.sqrt(share) * total, from_mean)
        triplets = self._find(matrix, moments, None, None, goal, enough)
        spreads = _score_spreads(matrix, moments, triplets)
        ratios = (spreads / (total or math.inf)) ** 2
        if share is not None:
            kept = slice(count_to_exceed(ratios, share))
            values, residuals, right = triplets.values[kept], triplets.residuals[kept], triplets.right[:, kept]
            triplets = replace(triplets, values=values, residuals=residuals, right=right, scores=None)
            spreads, ratios = spreads[kept], ratios[kept]
        self._set_components(matrix.job, triplets.right, matrix.dtype, n_rows)
        self.explained_variance_ = ((spreads / math.sqrt(n_rows)) ** 2).astype(matrix.dtype)
        self.explained_variance_ratio_ = ratios.astype(matrix.dtype)
        self.scale_ = None
        return triplets
