"""Each function and estimator on matrices in memory. A case is named ``operation/input``."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

import dimfold
from benchmarks import decompositions as contenders
from benchmarks.case import Case, Contender, require, slowdown, speedup
from benchmarks.sweep import inputs
from benchmarks.workloads import Unavailable

K = 10
ROUNDING = 1e-4  # of float32 results, with room to spare


def case(operation: str, name: str, ours: Contender, peers: dict[str, Contender], **fields: Any) -> Case:
    fields = {
        "load": partial(inputs.load, name),
        "targets": [speedup(0.8, 1.5) if name.startswith("dense") else speedup(1, 3)],
        "max_error": ROUNDING if "float32" in name else 1.001 * contenders.TOL,
    } | fields
    return Case(f"{operation}/{name}", f"{operation}/{name}", ours, peers=peers, **fields)


def only_if(suits: Callable[[Any], bool], contender: Contender) -> Contender:
    """Keeps a peer away from inputs that it refuses, or on which it is hopelessly slow."""

    def prepare(X: Any) -> Callable[[], Any]:
        if not suits(X):
            raise Unavailable
        return contender(X)

    return prepare


def is_narrow(X: Any) -> bool:
    return X.shape[1] <= 1000


def suits_lapack(X: Any) -> bool:
    return X.shape[0] * X.shape[1] * min(X.shape) <= 2e8


def to_dense(X: Any) -> np.ndarray:
    return X.toarray() if issparse(X) else np.asarray(X)


def to_double(X: Any) -> Any:
    return X.astype(np.float64) if issparse(X) else np.asarray(X, np.float64)


def in_double(error: Callable[[Any, Any], float]) -> Callable[[Any, Any], float]:
    return lambda X, result: error(to_double(X), result)


def on_floats(contender: Contender) -> Contender:
    """SciPy's solvers take neither integers nor DataFrames, so the conversion is part of their time."""

    def converted(X: Any) -> Any:
        return (X if X.dtype.kind == "f" else to_double(X)) if issparse(X) else np.asarray(X)

    return lambda X: lambda: contender(converted(X))()


def head(X: Any, n_rows: int) -> Any:
    return X.tocsr()[:n_rows] if issparse(X) else X[:n_rows]


def pca(name: str, k: float | None = K) -> Case:
    """``k`` may also be a share of the variance, or None for all components."""
    peers = {
        "covariance_eigh": only_if(is_narrow, contenders.sklearn_pca(k, "covariance_eigh")),
        "full": only_if(lambda X: not issparse(X) and suits_lapack(X), contenders.sklearn_pca(k, "full")),
    }
    if isinstance(k, int):
        peers |= {"PROPACK": on_floats(contenders.propack_pca(k)), "ARPACK": contenders.sklearn_pca(k, "arpack")}
    return case(f"pca-{k or 'all'}", name, contenders.our_pca(k), peers, error=in_double(contenders.pca_error))


def pca_fit(name: str) -> Case:
    def sklearn_fit(solver: str) -> Contender:
        return lambda X: partial(
            require("sklearn.decomposition").PCA(K, svd_solver=solver, tol=contenders.SVDS_TOL).fit, X
        )

    peers = {"covariance_eigh": only_if(is_narrow, sklearn_fit("covariance_eigh")), "ARPACK": sklearn_fit("arpack")}
    return case("pca-fit", name, lambda X: partial(dimfold.PCA(K).fit, X), peers)


def auto_solver(name: str, k: int = K) -> Case:
    peers = {
        "lanczos": contenders.our_pca(k, solver="lanczos"),
        "covariance": only_if(lambda X: min(X.shape) <= 2000, contenders.our_pca(k, solver="covariance")),
    }
    return case(f"auto-{k}", name, contenders.our_pca(k), peers, targets=[slowdown(1.25)])


def truncated_svd(name: str) -> Case:
    ours, peers = contenders.our_truncated_svd(K), {"ARPACK": contenders.sklearn_truncated_svd(K, "arpack")}
    return case(f"truncated-svd-{K}", name, ours, peers, error=in_double(contenders.fit_error))


def svd(name: str, k: int = K) -> Case:
    def lapack(A: Any) -> Any:
        u, s, vt = np.linalg.svd(to_dense(A), full_matrices=False)
        return u[:, :k], s[:k], vt[:k]

    peers = {
        "PROPACK": on_floats(contenders.scipy_svds(k, "propack")),
        "ARPACK": on_floats(contenders.scipy_svds(k, "arpack")),
        "LAPACK": only_if(lambda A: not issparse(A) and suits_lapack(A), lambda A: partial(lapack, A)),
    }
    return case(f"svd-{k}", name, contenders.our_svd(k), peers, error=in_double(contenders.svd_error))


def eigh(name: str, k: int = K, which: str = "largest") -> Case:
    def lapack(A: np.ndarray) -> Any:
        values, vectors = np.linalg.eigh(A)
        order = np.argsort({"largest": -values, "smallest": values, "magnitude": -abs(values)}[which])[:k]
        return values[order], vectors[:, order]

    peers = {
        "ARPACK": contenders.scipy_eigsh(k, which),
        "LAPACK": only_if(lambda A: not issparse(A), lambda A: partial(lapack, A)),
    }
    return case(f"eigh-{which}-{k}", name, contenders.our_eigh(k, which), peers, error=contenders.eigh_error)


def covariance(name: str) -> Case:
    def by_product(X: Any) -> np.ndarray:
        if not issparse(X):
            return np.cov(X, rowvar=False)
        mean = X.mean(axis=0)
        return ((X.T @ X).toarray() - X.shape[0] * np.outer(mean, mean)) / (X.shape[0] - 1)

    def error(X: Any, result: np.ndarray) -> float:
        expected = by_product(X)
        return np.linalg.norm(result - expected) / np.linalg.norm(expected)

    peers = {"SciPy or NumPy": lambda X: partial(by_product, X)}
    return case("covariance", name, lambda X: partial(dimfold.covariance, X), peers, error=in_double(error))


def column_stats(name: str) -> Case:
    def peer(X: Any) -> Callable[[], Any]:
        if not issparse(X):
            return lambda: (np.mean(X, axis=0), np.var(X, axis=0), np.count_nonzero(X, axis=0))
        mean_variance_axis = require("sklearn.utils.sparsefuncs").mean_variance_axis
        return lambda: mean_variance_axis(X.tocsr() if X.format == "coo" else X, 0)

    return case("column-stats", name, lambda X: partial(dimfold.column_stats, X), {"scikit-learn or NumPy": peer})


def method_call(make: Callable[[Any], Any], method: str, n_rows: int | None = None) -> Contender:
    """``method`` of the estimator ``make(X)``, fitted beforehand to a few rows, on the first ``n_rows`` or all."""

    def prepare(X: Any) -> Callable[[], Any]:
        model = make(X) if method == "fit_transform" else make(X).fit(head(X, 300))
        rows = X if n_rows is None else head(X, n_rows)
        return partial(getattr(model, method), model.transform(rows) if method == "inverse_transform" else rows)

    return prepare


def pca_method(name: str, method: str, k: int = K, n_rows: int | None = None) -> Case:
    ours = method_call(lambda _: dimfold.PCA(k), method, n_rows)
    peer = method_call(lambda _: require("sklearn.decomposition").PCA(k), method, n_rows)
    return case(f"pca-{k}-{method}" + f"-{n_rows}-row" * bool(n_rows), name, ours, {"scikit-learn": peer})


def projection(name: str, kind: str, method: str, n_components: int = 64, n_rows: int | None = None) -> Case:
    def width(X: Any) -> int:
        return min(n_components, X.shape[1] // 2)

    def sklearn_model(X: Any) -> Any:
        module = require("sklearn.random_projection")
        if kind == "gaussian":
            return module.GaussianRandomProjection(width(X), random_state=0)
        density = min(1, 8 / width(X)) if kind == "sparse" else 1  # as many entries for each feature as ours
        return module.SparseRandomProjection(width(X), density=density, dense_output=True, random_state=0)

    ours = method_call(lambda X: dimfold.RandomProjection(width(X), kind=kind, random_state=0), method, n_rows)
    operation = f"projection-{kind}-{n_components}-{method}" + f"-{n_rows}-row" * bool(n_rows)
    return case(operation, name, ours, {"scikit-learn": method_call(sklearn_model, method, n_rows)})


def partial_fit(name: str) -> Case:
    def in_batches(make: Callable[[], Any]) -> Contender:
        def call(X: np.ndarray) -> np.ndarray:
            model = make()
            for batch in np.array_split(X, 10):
                model.partial_fit(batch)
            return model.components_

        return lambda X: partial(call, X)

    peer = in_batches(lambda: require("sklearn.decomposition").IncrementalPCA(K))
    return case("pca-partial_fit", name, in_batches(lambda: dimfold.PCA(K)), {"IncrementalPCA": peer})


def cases_of(name: str) -> Iterator[Case]:
    yield from (pca(name), svd(name), column_stats(name), pca_method(name, "transform"))
    yield from (projection(name, "sparse", method) for method in ("fit_transform", "transform"))
    if name not in inputs.FORMATS:
        yield auto_solver(name)
    if name in ("1k", "10k", "100k", "narrow", "tall", "wide", "csc", "float32", "dense-1k", "dense-tall"):
        yield from (pca_fit(name), truncated_svd(name), projection(name, "signs", "fit_transform"))
        yield from (projection(name, "gaussian", method) for method in ("fit_transform", "transform"))
    if name in ("1k", "10k", "100k", "base", "narrow", "tall", "dense-1k", "dense-narrow", "dense-tall"):
        yield from (covariance(name), pca_method(name, "inverse_transform"))
    if name in ("1k", "100k", "dense-100k"):
        yield from (projection(name, kind, "inverse_transform") for kind in ("sparse", "gaussian"))
    if name in ("1k", "base", "very-wide", "dense-wide"):
        yield pca_method(name, "transform", n_rows=1)
    if name in ("1k", "base", "very-wide"):
        yield from (projection(name, kind, "transform", n_rows=1) for kind in ("sparse", "gaussian"))
    if name in ("dense-100k", "dense-tall"):
        yield from (pca_method(name, "score"), partial_fit(name))
    if name in ("dense-100k", "dense-tall", "dense-wide"):
        yield pca(name, 0.95)
    if name in ("dense-100k", "dense-tall"):  # the last value of a wide matrix is zero, and has no relative error
        yield pca(name, None)
    if name == "dense-100k":
        yield svd(name, 100)
    if name in inputs.SYMMETRIC:
        yield from (eigh(name, k) for k in (1, K, 50))
        yield from (eigh(name, which=which) for which in ("smallest", "magnitude"))
    if name in ("100k", "base", "wide", "dense-square"):
        for k in (1, 2, 50, 300) if name in ("100k", "wide") else (1, 2, 50):
            yield from (pca(name, k), auto_solver(name, k))
        yield from (svd(name, 1), pca_method(name, "transform", 1), pca_method(name, "transform", 200))
        yield from (projection(name, "sparse", "transform", n_components) for n_components in (2, 300))
