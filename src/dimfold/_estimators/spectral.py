"""What ``PCA`` and ``TruncatedSVD`` share: the way from their parameters to singular triplets."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from dimfold._arguments import check_choice, check_integer
from dimfold._estimators.linear import LinearEstimator
from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.seam import LocalMatrix, Matrix, check_out
from dimfold._matrix.statistics import Moments
from dimfold._spectral.functions import convergence_error, make_goal
from dimfold._spectral.restarts import Goal
from dimfold._spectral.singular import Triplets, find_triplets
from dimfold._spectral.subject import Subject

_METHODS = {"auto": "auto", "lanczos": "lanczos", "covariance": "dense"}
# The search for a share of the variance starts with this many components.
_FIRST_GUESS = 16


class SpectralEstimator(LinearEstimator):
    n_components: Any
    solver: str
    tol: float
    max_iter: int | None
    random_state: Any

    def _read(self, X: Any, job: Job, *, fitting: bool) -> Matrix:
        # Values are checked by way of the column sums, or of the scores if those are far fewer.
        size = getattr(X, "size", None)
        is_late = fitting or (isinstance(size, int) and size > 50_000 and size > 4 * X.shape[0] * self.n_components_)
        return as_matrix(
            X, job, min_rows=int(fitting), canonical=fitting, converts_late=not fitting, checks_late=is_late
        )

    def _decompose(self, matrix: Matrix, goal: Goal, share: float | None) -> Triplets:
        """Fit, by way of ``_find``."""
        raise NotImplementedError

    def _goal(self, job: Job, shape: tuple[int, int]) -> tuple[Goal, float | None]:
        """Check the parameters. Also return the share of variance, if that is what ``n_components`` is."""
        check_choice("solver", self.solver, _METHODS)
        wanted, most, share = self.n_components, min(shape), None
        if isinstance(wanted, Real) and not isinstance(wanted, Integral):
            if not 0 < (share := float(wanted)) < 1:
                raise ValueError(f"n_components must be an integer, or a share of variance in (0, 1), not {wanted}.")
            wanted = min(most, _FIRST_GUESS)
        why = f"the lesser of n_samples={shape[0]} and n_features={shape[1]}"
        k = most if wanted is None else check_integer("n_components", wanted, 1, most, why)
        return make_goal(job, k, "largest", self.tol, self.max_iter, self.random_state, most), share

    def _find(
        self, matrix: Matrix, moments: Moments, center: Any, scale: Any, goal: Goal, enough: float | None
    ) -> Triplets:
        """Decompose ``(matrix - center) / scale``. The norm of the values must exceed ``enough``, if that is given."""
        subject = Subject.of_matrix(matrix, moments, center, scale, goal.k)
        goal.enough = None if enough is None else (enough * subject.unit) ** 2
        triplets = find_triplets(subject, goal, _METHODS[self.solver])
        for other in {subject.matrix, subject.columns and subject.columns.matrix}:
            if other and other is not matrix:
                matrix.n_passes += other.n_passes
        return triplets

    def _set_triplets(self, triplets: Triplets, dtype: np.dtype, n_passes: int, n_restarts: int) -> None:
        self.singular_values_, self.residuals_ = triplets.values.astype(dtype), triplets.residuals.astype(dtype)
        self.solver_ = "covariance" if triplets.is_dense else "lanczos"
        self.n_passes_, self.n_iter_ = n_passes, n_restarts + 1

    def _fit_triplets(self, matrix: Matrix, wants_scores: bool = False) -> Triplets:
        goal, share = self._goal(matrix.job, matrix.shape)
        goal.casts_result, goal.wants_scores = matrix.dtype == np.float32, wants_scores
        matrix.job.check_result((matrix.shape[1], goal.k), matrix.dtype)
        with np.errstate(over="ignore"):  # variances may overflow where singular values do not
            triplets = self._decompose(matrix, goal, share)
            self._set_triplets(triplets, matrix.dtype, matrix.n_passes, goal.n_restarts)
        if not triplets.converged:
            best = object.__new__(type(self))
            best.__dict__.update(self.__dict__, n_features_in_=matrix.shape[1])
            raise convergence_error(goal, best)
        return triplets

    def _fit(self, matrix: Matrix) -> None:
        self._fit_triplets(matrix)

    def _fit_transform(self, matrix: Matrix, out: np.ndarray | None) -> Any:
        if out is not None and isinstance(self.n_components, Integral):  # before the long wait
            check_out(out, (matrix.shape[0], int(self.n_components)), matrix.dtype)
        wants_scores = out is None and isinstance(matrix, LocalMatrix)
        scores = self._fit_triplets(matrix, wants_scores).scores
        if scores is None or not wants_scores:
            return self._transform(matrix, out)
        if self._whitening is not None:
            scores *= self._whitening
        return np.ascontiguousarray(scores, matrix.dtype)
