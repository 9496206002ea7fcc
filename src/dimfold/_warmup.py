"""Compiling ahead, by running a small job of each kind that has kernels of its own."""

import contextlib
import copy
import itertools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._estimators.base import Estimator
from dimfold._estimators.incomplete_pca import IncompletePCA
from dimfold._estimators.pca import PCA
from dimfold._estimators.random_projection import RandomProjection
from dimfold._estimators.sparse_pca import SparsePCA
from dimfold._estimators.truncated_svd import TruncatedSVD
from dimfold._kernels.aligned import CACHE_LINE
from dimfold._kernels.job import Job
from dimfold._matrix.checks import sparse_rows
from dimfold._matrix.formats.opening import open_matrix
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.statistics import column_stats
from dimfold._operators import columns, interleaved
from dimfold._operators.matrix import MatrixOperator
from dimfold._operators.panels import PanelledColumns
from dimfold._operators.products import SHORT_ROW, STEP_WIDTHS
from dimfold._operators.quartets import Quartets
from dimfold._operators.rank_one import combine_rows, subtract_outer
from dimfold._operators.recurrence import ONE_PRODUCT, by_products
from dimfold._projection.distortion import distortion
from dimfold._spectral.functions import eigh, svd

_INPUT_TYPES: list[tuple[Any, Any]] = list(itertools.product((np.float64, np.float32), (np.int32, np.int64)))
# Products are compiled for each power of two that a number of components rounds up to.
_COMPONENT_COUNTS = (4, 8, 16, 32, 64)
# Dense kernels do not depend on the width, so a wider projection is rehearsed at this one.
_WIDEST_DENSE = 1_000


def _with_indices(X: Any, index_dtype: Any, layout: Any = scipy.sparse.csr_array) -> Any:
    X = layout(X)
    X.indptr, X.indices = X.indptr.astype(index_dtype), X.indices.astype(index_dtype)
    return X


def _rehearse_transform(model: Any, dtype: Any, index_dtype: Any) -> None:
    n_features = model.n_features_in_
    for indices in ([0], np.arange(min(SHORT_ROW, n_features))[::-1]):  # a short, tidy row, and one that is neither
        row = scipy.sparse.csr_array((np.ones(len(indices), dtype), indices, [0, len(indices)]), (1, n_features))
        model.transform(_with_indices(row, index_dtype))
    if isinstance(model, RandomProjection):
        model.transform_one(np.zeros(1, index_dtype), np.ones(1, dtype))
        if model.kind_ != "sparse":  # a batch with many entries for each feature makes a table of R
            small = RandomProjection(16, kind=model.kind_, density=model.density_, random_state=0)
            small.fit_transform(_with_indices(np.ones((2048, 16), dtype), index_dtype))
        model, n_features = copy.copy(model), min(n_features, _WIDEST_DENSE)
        model.__dict__.update(model._saved_state(), n_features_in_=n_features)
    by_rows, by_columns = np.ones((2, n_features), dtype), np.ones((3, n_features), dtype, order="F")
    for rows in (by_rows[:1], by_rows, by_columns, by_columns[:2]):  # each layout is a type of its own
        model.transform(rows)
    csc = _with_indices(np.eye(2, n_features, dtype=dtype), index_dtype, scipy.sparse.csc_array)
    model.transform(csc)
    if isinstance(model, PCA | TruncatedSVD | SparsePCA):  # a batch may go by its columns or by a copy
        with Job() as job:
            matrix: Any = as_matrix(csc, job)
            columns.multiply(matrix, model.components_.T, np.zeros(model.n_components_), None, None)


def _rehearse_products(X: Any, thin: Any) -> None:
    """A solver picks its block width and precision by the size of the job, so small fits meet only some of them."""
    with Job() as job:
        operators = [MatrixOperator(as_matrix(rows, job), single=True) for rows in (X, thin)]
        dense = MatrixOperator(as_matrix(X.toarray(), job), single=X.dtype == np.float32)
        square, wide = (sparse_rows(_with_indices(rows, X.indices.dtype)) for rows in (X[: X.shape[1]], X.T))
        for width, dtype in itertools.product(STEP_WIDTHS, (np.float32, np.float64)):
            V = np.ones((X.shape[1], width), dtype)
            for operator in operators:
                operator.adjoint(operator.apply(V))
                operator.gram(V)
                for stretch in (None, X.nnz) if V[0].nbytes <= CACHE_LINE else ():
                    interleaved.gram(operator.matrix, V, V[0], stretch, 1.0)
            dense.gram(V)
            by_products(np.copy, job, V, ONE_PRODUCT)
            for weights in (None, np.ones(X.shape[0])):
                PanelledColumns(operators[0].matrix, wide, weights).gram(V)
            Quartets(square, V.dtype, job).recur(V, ONE_PRODUCT)
            for factors in (None, np.ones(len(V))):
                subtract_outer(job, V, factors, combine_rows(job, factors, V))


def _rehearse_fits(dtype: Any, index_dtype: Any) -> None:
    rng = np.random.default_rng(0)
    values = (rng.random((400, 300)) * 0.97 ** np.arange(300)).astype(dtype)
    tall, thin = (_with_indices(values * (rng.random(values.shape) < share), index_dtype) for share in (0.5, 0.01))
    wide = _with_indices(tall.T, index_dtype)
    _rehearse_products(tall, thin)
    for k, X in itertools.product(_COMPONENT_COUNTS, (tall, wide)):
        for model in (PCA(k, solver="lanczos"), PCA(k, solver="lanczos", scale=True, whiten=True), TruncatedSVD(k)):
            model.fit_transform(X)
            for rows in (X, _with_indices(np.eye(1, X.shape[1], dtype=dtype), index_dtype)):  # long and short
                model.transform(rows)
        svd(X, k)
    for X in (tall, thin, wide, values):
        for solver in ("lanczos", "covariance"):
            _rehearse_transform(PCA(solver=solver, n_components=2).fit(X), dtype, index_dtype)
    column_stats(tall)
    column_stats(_with_indices(tall, index_dtype, scipy.sparse.csc_array))
    eigh(_with_indices(wide @ tall, index_dtype), 2)
    for options in (
        {"nonzeros": 8},
        {"nonzeros": 1},
        {"kind": "signs"},
        {"kind": "signs", "density": 0.01},
        {"kind": "unit"},
    ):
        projection = RandomProjection(2048, random_state=0, **options).fit(thin)
        _rehearse_transform(projection, dtype, index_dtype)
    _rehearse_transform(RandomProjection(2, random_state=0).fit(thin), dtype, index_dtype)
    distortion(thin, projection.transform(thin), n_pairs=10)
    # With more components, EM is long enough to work in single precision.
    fits = [IncompletePCA(k, solver=solver, tol=1) for k, solver in ((2, "em"), (32, "em"), (2, "newton"))]
    for other in (*fits, SparsePCA()):
        _rehearse_transform(other.fit(tall), dtype, index_dtype)


def _rehearse_files() -> None:
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory() as folder:  # no folder may be writable
        for text in ("%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 1\n", "1 1:1\n", "a,b\n1,2\n"):
            (path := Path(folder, "sample")).write_text(text)
            open_matrix(path).tocsr()


def warmup(model: Any = None) -> None:
    """Compile now, and fill the disk cache: what ``model.transform`` needs or, by default, what the usual fits need.

    This covers dense and sparse input in float32 and float64, with 32- and 64-bit indices.
    """
    if model is None:
        for types in _INPUT_TYPES:
            _rehearse_fits(*types)
        _rehearse_files()
        return
    if not isinstance(model, Estimator):
        raise TypeError(f"warmup takes one of dimfold's estimators, fitted or loaded, not a {type(model).__name__}.")
    model._check_fitted()
    for dtype, index_dtype in _INPUT_TYPES:
        if model.n_features_in_ <= np.iinfo(index_dtype).max:
            _rehearse_transform(model, dtype, index_dtype)
