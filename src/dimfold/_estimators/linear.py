"""What the estimators with a matrix of components share: scores from rows, and rows from scores."""

from functools import partial
from typing import Any

import numpy as np

from dimfold._estimators.base import Estimator
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import DENSE_BLOCK_ENTRIES, Block, SparseBlock
from dimfold._matrix.by_columns import ByColumns
from dimfold._matrix.inputs import check_values
from dimfold._matrix.prepared import with_offsets
from dimfold._matrix.seam import Matrix
from dimfold._matrix.statistics import Moments
from dimfold._operators import columns
from dimfold._operators.matrix import multiply
from dimfold._operators.rank_one import combine_rows
from dimfold._operators.standardised import LARGEST_CENTRE_IN_SQUARES, LARGEST_IMPLICIT_CENTRE


def _reconstruct(components: Any, factors: Any, scale: Any, mean: Any, out: np.ndarray, block: Block, _: int) -> None:
    scores = block.tocsr().toarray() if isinstance(block, SparseBlock) else block
    np.matmul(scores if factors is None else scores * factors, components, out=out)
    if scale is not None:
        out *= scale
    if mean is not None:
        out += mean


class LinearEstimator(Estimator):
    """Scores are ``((X - offsets) * weights @ components_.T + bias) * whitening``, each part but ``bias`` optional."""

    components_: np.ndarray
    """In Fortran order, so that the loadings of a feature are adjacent and ``transform`` needs no copy."""
    _offsets: np.ndarray | None
    _weights: np.ndarray | None
    _bias: np.ndarray
    _whitening: np.ndarray | None

    def _set_components(
        self,
        job: Job,
        vectors: np.ndarray,
        dtype: np.dtype,
        n_rows: int,
        moments: Moments | None = None,
        scale: np.ndarray | None = None,
        whitening: np.ndarray | None = None,
    ) -> None:
        """Keep the columns of ``vectors`` as the components. With ``moments``, rows are centred on their mean."""
        vectors = np.ascontiguousarray(vectors, dtype)
        self.components_, self.n_components_ = vectors.T, vectors.shape[1]
        self._offsets, self._weights, self._whitening = None, None if scale is None else 1 / scale, whitening
        self._bias = np.zeros(self.n_components_)
        if moments is None:
            return
        center = moments.mean
        largest_implicit = LARGEST_IMPLICIT_CENTRE if dtype == np.float64 else LARGEST_CENTRE_IN_SQUARES
        dwarfed = np.flatnonzero(np.abs(center) * (np.sqrt(n_rows) / largest_implicit) > moments.spread)
        # The loadings of a constant column are zero but for error, unless a component has no variance.
        is_idle = (moments.spread[dwarfed] == 0) & (np.abs(vectors[dwarfed]).max(axis=1) < 1e-5)
        vectors[dwarfed[is_idle]] = 0
        if len(dwarfed := dwarfed[~is_idle]):
            self._offsets = np.zeros(len(center))
            self._offsets[dwarfed] = center[dwarfed]
            center = center - self._offsets
        center = center if scale is None else center / scale
        self._bias -= combine_rows(job, center, vectors)

    def _stored(self, matrix: Matrix) -> Matrix:
        return matrix if self._offsets is None else with_offsets(matrix, self._offsets)

    def _transform(self, matrix: Matrix, out: np.ndarray | None) -> Any:
        V, stored = self.components_.T, self._stored(matrix)
        if out is None and isinstance(stored, ByColumns) and columns.pays(stored, V.shape[1]):
            check_values(matrix)
            return columns.multiply(stored, V, self._bias, self._weights, self._whitening)
        if out is not None:  # bad input must not overwrite it
            check_values(matrix)
        scores = multiply(stored, V, self._bias, self._weights, self._whitening, matrix.dtype, out)
        check_values(matrix, scores)
        return scores

    def inverse_transform(self, Y: Any, out: np.ndarray | None = None) -> Any:
        """The dense rows that the scores ``Y`` stand for, in the units of the data."""
        with self._job() as job:
            scores = self._read_scores(Y, job)
            job.use_blas()
            factors = self._whitening
            if factors is not None:
                factors = (1 / np.where(factors > 0, factors, np.inf)).astype(scores.dtype)
            scale, mean = getattr(self, "scale_", None), getattr(self, "mean_", None)
            k, n = self.components_.shape
            function = partial(_reconstruct, self.components_.astype(scores.dtype, copy=False), factors, scale, mean)
            n_rows = max(128, DENSE_BLOCK_ENTRIES // n)
            return scores.map(function, n, scores.dtype, out=out, cost=n * (0.02 + 0.5 / k), max_entries=k * n_rows)
