"""The contenders for PCA and SVD, and the errors of their answers."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import threadpoolctl
from scipy.sparse.linalg import LinearOperator, eigsh, svds

import dimfold
from benchmarks.case import Contender, require
from benchmarks.measure import SelfTimed, status_megabytes
from benchmarks.workloads import Unavailable

TOL = 1e-6
# svds squares its tol before ARPACK or PROPACK sees it, and scikit-learn passes its own on to svds.
SVDS_TOL = TOL**0.5


class Fit(NamedTuple):
    scores: np.ndarray
    s: np.ndarray
    vt: np.ndarray
    passes: int | None = None


def centred(X: Any) -> LinearOperator:
    """``X`` minus its column means, without forming it."""
    mean, transposed = np.asarray(X.mean(axis=0)).ravel(), X.T

    def apply(v: np.ndarray) -> np.ndarray:
        return X @ v - mean @ v

    def adjoint(u: np.ndarray) -> np.ndarray:
        return transposed @ u - np.multiply.outer(mean, u.sum(axis=0))

    return LinearOperator(X.shape, matvec=apply, rmatvec=adjoint, matmat=apply, rmatmat=adjoint, dtype=X.dtype)


def svd_error(A: Any, triplets: Any) -> float:
    """The largest true residual over its singular value."""
    u, s, vt = triplets
    v = vt.conj().T
    forward, backward = A @ v - u * s, (A.T @ u.conj()).conj() - v * s
    return np.max(np.maximum(np.linalg.norm(forward, axis=0), np.linalg.norm(backward, axis=0)) / s)


def eigh_error(A: Any, pairs: Any) -> float:
    values, vectors = pairs
    return np.max(np.linalg.norm(A @ vectors - vectors * values, axis=0) / abs(values))


def fit_error(A: Any, fit: Fit) -> float:
    return svd_error(A, (fit.scores / fit.s, fit.s, fit.vt))


def pca_error(X: Any, fit: Fit) -> float:
    return fit_error(centred(X), fit)


def fit_transform(make_estimator: Callable[[], Any]) -> Contender:
    def prepare(X: Any) -> Callable[[], Fit]:
        estimator = make_estimator()

        def call() -> Fit:
            scores = estimator.fit_transform(X)
            return Fit(scores, estimator.singular_values_, estimator.components_, getattr(estimator, "n_passes_", None))

        return call

    return prepare


def our_pca(k: float | None, **options: Any) -> Contender:
    return fit_transform(lambda: dimfold.PCA(k, **options))


def our_truncated_svd(k: int) -> Contender:
    return fit_transform(lambda: dimfold.TruncatedSVD(k))


def our_svd(k: int, which: str = "largest") -> Contender:
    return lambda A: lambda: dimfold.svd(A, k, which=which)


def our_eigh(k: int, which: str) -> Contender:
    return lambda A: lambda: dimfold.eigh(A, k, which=which)


def sklearn_pca(k: float | None, solver: str) -> Contender:
    options = {"svd_solver": solver, "tol": SVDS_TOL, "random_state": 0}
    return fit_transform(lambda: require("sklearn.decomposition").PCA(k, **options))


def sklearn_truncated_svd(k: int, algorithm: str = "randomized") -> Contender:
    options = {"algorithm": algorithm, "tol": SVDS_TOL, "random_state": 0}
    return fit_transform(lambda: require("sklearn.decomposition").TruncatedSVD(k, **options))


def scipy_svds(k: int, solver: str, which: str = "largest") -> Contender:
    # PROPACK gives up once its basis holds maxiter vectors. Its default, 10 k, is too few for a flat spectrum.
    maxiter = max(400, 20 * k) if solver == "propack" else None
    end = {"largest": "LM", "smallest": "SM"}[which]
    return lambda A: lambda: svds(A, k, which=end, solver=solver, tol=SVDS_TOL, maxiter=maxiter, rng=0)


def scipy_eigsh(k: int, which: str) -> Contender:
    def prepare(A: Any) -> Callable[[], Any]:
        start = np.random.default_rng(0).standard_normal(A.shape[0])
        return lambda: eigsh(
            A, k, which={"largest": "LA", "smallest": "SA", "magnitude": "LM"}[which], tol=TOL, v0=start
        )

    return prepare


def propack_pca(k: int) -> Contender:
    def call(X: Any) -> Fit:
        u, s, vt = scipy_svds(k, "propack")(centred(X))()
        return Fit(u * s, s, vt)

    return lambda X: lambda: call(X)


def r_pca(k: int, package: str) -> Contender:
    """irlba or RSpectra, given the matrix in R's own format, by columns."""

    def call(X: scipy.sparse.csc_array) -> SelfTimed:
        n_threads = min(pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas")
        with tempfile.TemporaryDirectory() as folder:
            for part in ("indptr", "indices", "data"):
                getattr(X, part).tofile(Path(folder, part))
            command = ["Rscript", Path(__file__).with_name("pca.R"), package, *map(str, (*X.shape, X.nnz, k, TOL))]
            environment = os.environ | {"OPENBLAS_NUM_THREADS": str(n_threads)}
            subprocess.run(command, cwd=folder, env=environment, check=True)
            seconds, s, vt, scores = np.split(np.fromfile(Path(folder, "result")), np.cumsum([1, k, k * X.shape[1]]))
            before, after = (Path(folder, name).read_text() for name in ("before", "after"))
        added = status_megabytes(after, "VmHWM") - status_megabytes(before, "VmRSS")
        return SelfTimed(Fit(scores.reshape(k, -1).T, s, vt.reshape(k, -1)), seconds[0], added)

    def prepare(X: Any) -> Callable[[], SelfTimed]:
        if not shutil.which("Rscript"):
            raise Unavailable("Rscript is not on the path")
        by_columns = X.tocsc()
        return lambda: call(by_columns)

    return prepare
