"""PCA with missing values."""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np

from dimfold._arguments import check_choice, check_integer, check_real, make_generator
from dimfold._estimators.linear import LinearEstimator
from dimfold._incomplete import fit
from dimfold._incomplete.centring import Frame, Observations, centred
from dimfold._incomplete.fold_in import column_factors
from dimfold._incomplete.iteration import Columns, Progress
from dimfold._incomplete.observed import as_observed
from dimfold._incomplete.predict import Predictor
from dimfold._incomplete.priors import PRIORS, Prior
from dimfold._kernels.job import Job
from dimfold._matrix.seam import Matrix


class IncompletePCA(LinearEstimator):
    """PCA of a matrix in which an absent entry is unknown, not zero.

    Unknown entries are NaN in an array or a DataFrame, and not stored in a sparse matrix, where a stored 0 is an
    observation. Time and memory follow the number of observations. The fit is a local optimum.

    Parameters
    ----------
    n_components : int
        Under the default prior, components that the data do not support get zero variance and zero scores.
    solver : {"auto", "em", "newton"}
        Alternating updates, or gradient steps scaled by the Hessian's diagonal. "auto" takes the cheaper one that fits
        in ``max_memory``: EM, unless there are very many components or columns.
    prior : {"bayes", "ppca", "ridge", None}
        Variational Bayes, probabilistic PCA, a fixed penalty, or plain least squares, which over-fits.
    penalty : float, optional
        For "ridge": the weight of the squared scores and loadings against the squared error, in the data's units.
        The default is ``sqrt(n_components)`` standard deviations of the centred observations.
    newton_exponent : float
        From 0, gradient descent, to 1, diagonal Newton.
    tol : float
        Stop when a sweep of EM, or ten Newton steps, lower the cost by less: nats for each observation under "bayes"
        and "ppca", otherwise a share of the cost.
    max_iter : int, optional
        Warn and keep the fit after this many sweeps (default 500) or steps (default 5,000).
    random_state : int, Generator or RandomState, optional
        Seeds the truncated SVD that the fit starts from. The default is a fixed seed.
    n_threads, max_memory, progress
        As for every estimator.

    Attributes
    ----------
    components_, mean_, singular_values_, explained_variance_, explained_variance_ratio_
        As in ``PCA``. Predictions are ``transform(X) @ components_ + mean_``. Empty rows do not count.
    noise_variance_ : float
    costs_ : ndarray
        For each iteration, the cost divided by the number of observations: minus the evidence bound under "bayes" and
        "ppca", otherwise the squared error plus any penalty.
    n_components_, n_samples_, n_iter_, solver_, penalty_
    """

    _whitening = None

    def __init__(
        self,
        n_components: int = 2,
        *,
        solver: str = "auto",
        prior: str | None = "bayes",
        penalty: float | None = None,
        newton_exponent: float = 2 / 3,
        tol: float = 1e-4,
        max_iter: int | None = None,
        random_state: Any = None,
        n_threads: int | None = None,
        max_memory: int | str | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.solver = solver
        self.prior = prior
        self.penalty = penalty
        self.newton_exponent = newton_exponent
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_threads = n_threads
        self.max_memory = max_memory
        self.progress = progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: Any, job: Job, *, fitting: bool) -> Matrix:
        return as_observed(X, job, min_rows=int(fitting))

    def _checked_penalty(self) -> float | None:
        if self.penalty is None:
            return None
        if self.prior != "ridge":
            raise ValueError(f'penalty applies to prior="ridge" only, not to prior={self.prior!r}. Leave one out.')
        return check_real("penalty", self.penalty, 0)

    def _fit(self, matrix: Matrix) -> None:
        why = "the lesser of n_samples={} and n_features={}".format(*matrix.shape)
        k = check_integer("n_components", self.n_components, 1, min(matrix.shape), why)
        check_choice("solver", self.solver, ("auto", "em", "newton"))
        check_choice("prior", self.prior, PRIORS)
        penalty = self._checked_penalty()
        exponent = check_real("newton_exponent", self.newton_exponent, 0, 1)
        tol = check_real("tol", self.tol, 0)
        max_iter = None if self.max_iter is None else check_integer("max_iter", self.max_iter)
        rng = make_generator(self.random_state)

        matrix.job.use_blas()
        observations = centred(matrix, partial(fit.least_memory, self.solver, k, matrix.shape[0]))
        unit = observations.frame.unit
        if penalty is None and self.prior == "ridge":
            penalty = math.sqrt(k * observations.variance) / unit
        prior = Prior(self.prior, observations, min((penalty or 0) * unit, 1e30))
        solver = fit.choose_solver(observations, k) if self.solver == "auto" else self.solver
        columns, progress = fit.optimise(prior, k, solver, exponent, tol, max_iter, rng)

        self._keep_basis(observations, columns, k, matrix)
        self._keep_history(prior, columns, progress)
        self.n_components_, self.n_samples_, self.solver_, self.penalty_ = k, matrix.shape[0], solver, penalty
        if not progress.converged:
            message = f"IncompletePCA has not converged after {self.n_iter_} iterations. Raise max_iter or tol."
            warnings.warn(message, stacklevel=3)

    def _keep_basis(self, observations: Observations, columns: Columns, k: int, matrix: Matrix) -> None:
        frame, dtype = observations.frame, matrix.dtype
        components = matrix.job.new_result((matrix.shape[1], k), dtype).T
        basis = fit.pca_basis(observations, columns, k)
        used = frame.places >= 0
        components[:] = 0
        components[:, np.argsort(~used, kind="stable")[: basis.components.shape[1]]] = basis.components
        mean = frame.means.copy()
        mean[used] += basis.mean / frame.unit
        mean[~used] = mean[used][0] + (mean[used] - mean[used][0]).mean()  # nothing else is known of an empty column

        variances = basis.singular_values**2 / max(1, observations.n_rows - 1)
        total = max((observations.squares / np.maximum(1, observations.counts - 1)).sum(), variances.sum())
        with np.errstate(over="ignore"):
            self.components_, self.mean_ = components, mean.astype(dtype)
            self.singular_values_ = (basis.singular_values / frame.unit).astype(dtype)
            self.explained_variance_ = (variances / frame.unit / frame.unit).astype(dtype)
            self.explained_variance_ratio_ = (variances / (total or 1)).astype(dtype)
        self._observed_means, self._unit, self._places = frame
        self._factors, self._ridge = column_factors(columns.means, columns.variances), columns.weights.rows
        self._to_scores = basis.to_scores / frame.unit

    def _keep_history(self, prior: Prior, columns: Columns, progress: Progress) -> None:
        with np.errstate(over="ignore"):
            self.noise_variance_ = float(prior.noise_in_data_units(columns.weights))
            self.costs_, self.n_iter_ = prior.costs_in_data_units(progress.costs), len(progress.costs)

    def _predictor(self) -> Predictor:
        frame = Frame(self._observed_means, self._unit, self._places)
        return Predictor(frame, self._factors, self._ridge, self._to_scores, self.components_, self.mean_)

    def _transform(self, matrix: Matrix, out: np.ndarray | None) -> np.ndarray:
        return self._predictor().transform(matrix, out)

    def impute(self, X: Any, out: np.ndarray | None = None) -> np.ndarray:
        """``X`` as a dense array, with predictions in its gaps. ``out`` may be an array or a memory map."""
        self._check_fitted()
        with self._job() as job:
            return self._predictor().impute(self._read_like_fitted(X, job), out)

    def predict_entries(self, X: Any, rows: Any, columns: Any) -> np.ndarray:
        """Predict ``X[rows, columns]``, observed or not, from the observed entries of those rows.

        ``rows`` and ``columns`` are integers or arrays of them, and broadcast as in NumPy's indexing.
        """
        self._check_fitted()
        with self._job() as job:
            matrix = self._read_like_fitted(X, job)
            rows, columns = _positions("rows", rows, matrix.shape[0]), _positions("columns", columns, matrix.shape[1])
            try:
                rows, columns = np.broadcast_arrays(rows, columns)
            except ValueError:
                raise ValueError(
                    f"rows and columns name entries in pairs, but have shapes {rows.shape} and {columns.shape}. "
                    "For every combination, pass rows[:, None]."
                ) from None
            return self._predictor().predict_entries(matrix, rows.ravel(), columns.ravel()).reshape(rows.shape)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the RMSE on a fixed fifth of the observed entries, which are hidden and predicted from the rest.

        Pass rows that ``fit`` has not seen, as cross-validation does. Models that differ only in switched-off
        components would tie, so having any costs 0.1%, and a search finds the rank. ``y`` is ignored.
        """
        self._check_fitted()
        with self._job() as job:
            error = self._predictor().held_out_error(self._read_like_fitted(X, job))
        return -error * (1 if self.singular_values_.all() else 1.001)


def _positions(name: str, values: Any, length: int) -> np.ndarray:
    positions = np.asarray(values)
    if positions.size and positions.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integer positions, not {positions.dtype}.")
    if positions.size and not 0 <= (low := positions.min()) <= (high := positions.max()) < length:
        raise ValueError(f"{name} must lie between 0 and {length - 1}, but it holds {low if low < 0 else high}.")
    return positions.astype(np.intp, copy=False)
