"""``PCA``."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from dimfold._arguments import check_flag
from dimfold._errors import NotFittedError
from dimfold._estimators.spectral import SpectralEstimator
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import DENSE_BLOCK_ENTRIES
from dimfold._matrix.inputs import as_matrix, check_size
from dimfold._matrix.prepared import with_offsets
from dimfold._matrix.seam import Matrix
from dimfold._matrix.statistics import Moments, column_moments
from dimfold._operators.standardised import LARGEST_IMPLICIT_CENTRE, resolve_center_and_scale, safe_norm
from dimfold._spectral.likelihood import log_likelihoods
from dimfold._spectral.restarts import Goal
from dimfold._spectral.running import RunningCovariance
from dimfold._spectral.singular import Triplets

_NO_CONTINUATION = "partial_fit does not continue a fit, which keeps no covariance. Start from a new PCA."
# What the decomposition sets, and so what partial_fit puts off.
_FITTED = frozenset({
    "components_", "n_components_", "mean_", "scale_", "singular_values_", "explained_variance_", "noise_variance_",
    "explained_variance_ratio_", "residuals_", "n_samples_", "solver_", "n_passes_", "n_iter_",
    "_offsets", "_weights", "_bias", "_whitening", "_deviations",
})  # fmt: skip


def _strips(vectors: np.ndarray) -> Iterator[slice]:
    """Runs of rows that are small enough to copy."""
    step = max(1, DENSE_BLOCK_ENTRIES // vectors.shape[1])
    return (slice(first, first + step) for first in range(0, len(vectors), step))


def _unexplained(triplets: Triplets, norms: np.ndarray) -> float:
    """The norm of what the components leave over, column by column, so that one huge column cannot drown the rest."""
    rests = []
    for rows in _strips(triplets.right):
        explained = triplets.right[rows] * triplets.values / np.where(norms[rows] > 0, norms[rows], 1)[:, None]
        shares = 1 - np.square(explained).sum(axis=1)
        rests.append(np.minimum(norms[rows] * np.sqrt(shares * (shares > 1e-11)), triplets.values[-1]))
    return safe_norm(np.concatenate(rests))


class PCA(SpectralEstimator):
    """Exact principal components of a sparse or dense matrix, which is centred and scaled implicitly.

    ``n_components`` is a count, a share of the variance in (0, 1), or None for all. ``scale`` is True to divide each
    column by its standard deviation, or a vector of divisors. ``whiten`` gives the scores unit variance. ``solver`` is
    "lanczos", "covariance" or "auto". Each component is found to the relative residual ``tol``, within ``max_iter``
    restarts, or ``ConvergenceError`` is raised. Without a ``random_state`` the solver starts from a fixed vector.

    The fitted attributes are those of scikit-learn's class, plus ``scale_``, ``residuals_``, ``solver_`` and
    ``n_passes_``.
    """

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        scale: Any = False,
        whiten: bool = False,
        solver: str = "auto",
        tol: float = 1e-6,
        max_iter: int | None = None,
        random_state: Any = None,
        n_threads: int | None = None,
        max_memory: int | str | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.scale = scale
        self.whiten = whiten
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_threads = n_threads
        self.max_memory = max_memory
        self.progress = progress

    def _scale_for(self, moments: Moments, n_rows: int) -> np.ndarray | None:
        check_flag("whiten", self.whiten)
        return resolve_center_and_scale(moments, (n_rows, len(moments.mean)), None, self.scale)[1]

    def _decompose(self, matrix: Matrix, goal: Goal, share: float | None) -> Triplets:
        moments = column_moments(matrix)
        scale = self._scale_for(moments, matrix.shape[0])
        enough = share and math.sqrt(share) * safe_norm(moments.scaled_spread(scale))
        triplets = self._find(matrix, moments, moments.mean, scale, goal, enough)
        self._set_model(matrix.job, triplets, moments, scale, matrix.shape[0], matrix.dtype)
        for name in [name for name in self.__dict__ if name.startswith("_batches") or name == "n_samples_seen_"]:
            del self.__dict__[name]
        return triplets

    def _set_model(
        self, job: Job, triplets: Triplets, moments: Moments, scale: Any, n_rows: int, dtype: np.dtype
    ) -> None:
        values, root = triplets.values, math.sqrt(max(1, n_rows - 1))
        total = safe_norm(norms := moments.scaled_spread(scale))
        ratios = (values / (total or math.inf)) ** 2
        n_left = min(n_rows, len(moments.mean)) - len(values)
        left_over = 1 - ratios.sum()
        rest = total * math.sqrt(left_over) if left_over > 1e-8 else _unexplained(triplets, norms)
        noise = rest / root / math.sqrt(n_left) if n_left else 0.0
        whitening = None
        if self.whiten:  # what the rounding of float32 data adds to its rank is not to be blown up either
            offset = math.sqrt(n_rows) * np.abs(moments.mean if scale is None else moments.mean / scale)
            sizes = sum(offset[rows] @ np.abs(triplets.right[rows]) for rows in _strips(triplets.right))
            whitening = root / np.where(values > np.finfo(dtype).eps * (values[0] + sizes), values, np.inf)
        self._set_components(job, triplets.right, dtype, n_rows, moments, scale, whitening)
        self._deviations = np.append(values / root, noise)
        """Along each component, and then of the noise. Unlike variances, they cannot overflow."""
        self.mean_, self.scale_ = moments.mean.astype(dtype), None if scale is None else scale.astype(dtype)
        variances = (self._deviations**2).astype(dtype)
        self.explained_variance_, self.noise_variance_ = variances[:-1], float(variances[-1])
        self.explained_variance_ratio_, self.n_samples_ = ratios.astype(dtype), n_rows

    @property
    def partial_fit(self) -> Callable[..., Self]:
        """Add a batch of rows of any size to a running N x N covariance, which is decomposed on first use.

        The result is what the covariance solver gives for all batches together. It does not continue a ``fit``.
        """
        if self.__sklearn_is_fitted__() and "_batches_correlation" not in self.__dict__:
            raise NotFittedError(_NO_CONTINUATION)  # an AttributeError, so that hasattr tells scikit-learn
        return self._partial_fit

    def _partial_fit(self, X: Any, y: Any = None) -> Self:
        is_first = "_batches_correlation" not in self.__dict__
        with self._job() as job, np.errstate(over="ignore"):
            self._check_names(X, job)
            matrix = as_matrix(X, job, min_rows=int(is_first))
            if not is_first:
                self._check_width(matrix)
            n = matrix.shape[1]
            self._goal(job, (n, n))
            running = RunningCovariance.empty(n, job) if is_first else self._running()
            self._scale_for(running.moments, running.n_rows)
            if matrix.shape[0]:
                running = running.including(matrix)
        if is_first:
            self._remember_features(X, matrix)
            self._batches_dtype = matrix.dtype.name
        self._batches_dtype = np.promote_types(self._batches_dtype, matrix.dtype).name
        self.n_samples_seen_, self._batches_correlation = running.n_rows, running.correlation
        self._batches_moments = tuple(running.moments)
        for name in _FITTED:
            self.__dict__.pop(name, None)
        return self

    def _running(self) -> RunningCovariance:
        return RunningCovariance(self.n_samples_seen_, Moments(*self._batches_moments), self._batches_correlation)

    def __getattr__(self, name: str) -> Any:
        """After ``partial_fit``, the first use of a fitted attribute decomposes the running covariance."""
        if name == "partial_fit":
            raise NotFittedError(_NO_CONTINUATION)
        if name not in _FITTED or "_batches_correlation" not in self.__dict__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)
        running, dtype = self._running(), np.dtype(self._batches_dtype)
        model = object.__new__(type(self))  # built aside, so that other threads never see half of it
        model.__dict__.update(self.__dict__)
        with self._job() as job, np.errstate(over="ignore"):
            try:
                goal, share = self._goal(job, (running.n_rows, self.n_features_in_))
            except ValueError as error:
                raise NotFittedError(f"{error} Give partial_fit more rows.") from None
            scale = self._scale_for(running.moments, running.n_rows)
            triplets = running.triplets(scale, goal, share)
            model._set_model(job, triplets, running.moments, scale, running.n_rows, dtype)
            model._set_triplets(triplets, dtype, 2, 0)
        self.__dict__.update(model.__dict__)
        return self.__dict__[name]

    def _saved_state(self) -> dict[str, Any]:
        self.components_  # noqa: B018 (decomposes after partial_fit)
        return super()._saved_state()

    def score_samples(self, X: Any) -> Any:
        """The log-likelihood of each row under probabilistic PCA, in the units of the data."""
        self._check_fitted()
        center = self.mean_.astype(np.float64)
        offsets = np.zeros(len(center)) if self._offsets is None else self._offsets.copy()
        # A large constant column has no loadings, so transform needs no offset for it. The length of a row does.
        weighted = np.abs(center if self._weights is None else center * self._weights)
        large = np.flatnonzero((weighted > LARGEST_IMPLICIT_CENTRE * self._deviations[-1]) & (offsets == 0))
        idle = large[~self.components_[:, large].any(axis=0)]
        offsets[idle] = center[idle]
        with self._job() as job:
            self._check_names(X, job)
            matrix = as_matrix(X, job, min_rows=0)
            self._check_width(matrix)
            model = (self.components_.T, self._deviations, np.where(offsets != 0, 0, center), self._weights, self._bias)
            return log_likelihoods(with_offsets(matrix, offsets), *model)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean of ``score_samples``. On held-out rows it peaks near the true number of components."""
        likelihoods = np.asarray(self.score_samples(X))
        check_size((len(likelihoods), self.n_features_in_))
        return float(likelihoods.mean())
