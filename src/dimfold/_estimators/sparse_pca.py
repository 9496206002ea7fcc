"""``SparsePCA``."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dimfold._arguments import check_choice, check_flag, check_integer, make_generator
from dimfold._estimators.linear import LinearEstimator
from dimfold._kernels.job import Job
from dimfold._loadings.inputs import Input, Precomputed, precomputed_variances, varying_columns
from dimfold._loadings.search import DEFAULT_MAX_ITER, find_loadings, warn_if_stopped
from dimfold._loadings.variance import DEPENDENT
from dimfold._loadings.vectors import strongest
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.prepared import Prepared
from dimfold._matrix.seam import Matrix
from dimfold._matrix.statistics import Moments, column_moments
from dimfold._operators.standardised import resolve_center_and_scale
from dimfold._spectral.signs import fix_signs


def _unmixed(unmixing: np.ndarray, scores: Block) -> np.ndarray:
    return (scores.tocsr() if isinstance(scores, SparseBlock) else scores) @ unmixing


class SparsePCA(LinearEstimator):
    """Components of high variance that each weigh a few features only.

    ``nonzeros`` is the number of features in each component: one count, or one for each. ``solver`` is "grqi"
    (generalised Rayleigh quotient iteration), "rsvd" (Shen and Huang's method) or "auto", which maximises the total
    adjusted variance. All find local optima; one that reaches ``max_iter`` warns and keeps its fit. ``scale`` is True
    to divide each column by its standard deviation, or a vector of divisors. With ``precomputed=True``, ``fit`` takes a
    covariance matrix, and ``transform`` takes rows that are already centred.

    The rows of ``components_`` have unit length and are not orthogonal. ``explained_variance_`` and its ``_ratio_`` are
    adjusted: each leaves out what the earlier scores predict. ``projected_variance_ratio_[j]`` is the share of variance
    within the span of the first j + 1 components, which is what ``inverse_transform`` recovers.
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        nonzeros: int | Sequence[int] | np.ndarray = 10,
        solver: str = "auto",
        scale: Any = False,
        precomputed: bool = False,
        max_iter: int | None = None,
        random_state: Any = None,
        n_threads: int | None = None,
        max_memory: int | str | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.nonzeros = nonzeros
        self.solver = solver
        self.scale = scale
        self.precomputed = precomputed
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_threads = n_threads
        self.max_memory = max_memory
        self.progress = progress

    def _read(self, X: Any, job: Job, *, fitting: bool) -> Matrix:
        return as_matrix(X, job, min_rows=int(fitting), canonical=fitting, converts_late=not fitting, allow_dask=False)

    def _counts(self, n_rows: int, n_columns: int) -> np.ndarray:
        size = f"X has {n_rows} sample(s) and {n_columns} feature(s)"
        k = check_integer("n_components", self.n_components, 1, min(n_rows, n_columns), size)
        counts: Any = self.nonzeros if np.ndim(self.nonzeros) == 1 else [self.nonzeros] * k
        if len(counts) != k:
            raise ValueError(f"nonzeros has {len(counts)} counts for {k} components. Pass one count, or one for each.")
        return np.array([check_integer("nonzeros", n, 1, n_columns, f"X has {n_columns} feature(s)") for n in counts])

    def _fit(self, matrix: Matrix) -> None:
        (n_rows, n), dtype = matrix.shape, matrix.dtype
        check_choice("solver", self.solver, ("auto", "grqi", "rsvd"))
        max_iter = DEFAULT_MAX_ITER if self.max_iter is None else check_integer("max_iter", self.max_iter)
        counts, rng = self._counts(n_rows, n), make_generator(self.random_state)
        whole: Input
        if check_flag("precomputed", self.precomputed):
            variances = precomputed_variances(matrix)
            moments = Moments(np.zeros(n), np.sqrt(variances), np.ones(n))  # as of two rows, whose divisor is 1
            scale = resolve_center_and_scale(moments, (2, n), None, self.scale)[1]
            columns, whole = np.arange(n), Precomputed(matrix, variances, scale)
        else:
            moments = column_moments(matrix)
            scale = resolve_center_and_scale(moments, matrix.shape, None, self.scale)[1]
            columns, whole = varying_columns(matrix, moments, scale, len(counts))
        found = find_loadings(whole, counts, self.solver, max_iter, rng)
        total = whole.diagonal.sum() or np.inf
        if self.precomputed and found.adjusted.sum() > 1.001 * total:
            raise ValueError(
                "With precomputed=True, X must be a covariance matrix, but it is far from positive semidefinite: the "
                "components explain more than its trace. Clip its negative eigenvalues to zero."
            )
        warn_if_stopped(found.n_iter, max_iter, stacklevel=3)

        loadings = found.components.T.copy()
        fix_signs(loadings)
        vectors = matrix.job.new_result((n, len(counts)), dtype)
        vectors[:] = 0
        vectors[columns[found.features]] = loadings + 0.0  # which clears negative zeros
        self._set_components(matrix.job, vectors, dtype, n_rows, moments, scale)
        self._unmixing = np.linalg.pinv(loadings.T @ loadings, DEPENDENT, hermitian=True)
        self.mean_, self.n_iter_ = moments.mean.astype(dtype), max(1, found.n_iter)
        with np.errstate(over="ignore"):
            self.scale_ = None if scale is None else scale.astype(dtype)
            self.explained_variance_ = np.square(np.sqrt(found.adjusted) / whole.unit).astype(dtype)
        self.explained_variance_ratio_ = (found.adjusted / total).astype(dtype)
        self.projected_variance_ratio_ = (found.projected / total).astype(dtype)

    def _read_scores(self, Y: Any, job: Job) -> Matrix:
        """As coordinates along the components. Those are not orthogonal, so a score counts what they share."""
        return Prepared(super()._read_scores(Y, job), partial(_unmixed, self._unmixing), self.n_components_)

    def top_features(self, names: Iterable[Any] | None = None) -> list[list[tuple[Any, float]]]:
        """For each component, its ``(name, weight)`` pairs from the largest magnitude down.

        ``names`` has one entry for each feature. The default is the column names seen in ``fit``, or "x0", "x1", ...
        """
        self._check_fitted()
        labels = getattr(self, "feature_names_in_", None) if names is None else list(names)
        if labels is not None and len(labels) != self.n_features_in_:
            raise ValueError(
                f"names has {len(labels)} entries, but each of the {self.n_features_in_} features needs one."
            )
        listing = []
        for component in self.components_:
            support = np.flatnonzero(component)
            ranked = support[strongest(component[support], len(support))]
            listing.append([(f"x{j}" if labels is None else labels[j], float(component[j])) for j in ranked])
        return listing

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = bool(self.precomputed)
        return tags
