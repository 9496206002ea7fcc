"""Files, Dask, scanpy, the command line and the small functions, each against what a user would write without them."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

import dimfold
from benchmarks import workloads
from benchmarks.case import Case, Contender, require
from benchmarks.decompositions import SVDS_TOL
from benchmarks.sweep import inputs
from benchmarks.sweep.methods import K, case

SKLEARN_SCRIPT = f"""
import sys, numpy, scipy.sparse, sklearn.decomposition
pca = sklearn.decomposition.PCA({K}, tol={SVDS_TOL})
numpy.save(sys.argv[2], pca.fit_transform(scipy.sparse.load_npz(sys.argv[1])))
"""


class Format(NamedTuple):
    write: Callable[[Path, Any], object]
    read: Callable[[Path], Any]


FORMATS = {
    "npz": Format(scipy.sparse.save_npz, scipy.sparse.load_npz),
    "mtx": Format(scipy.io.mmwrite, lambda path: scipy.io.mmread(path).tocsr()),
    "svmlight": Format(
        lambda path, X: require("sklearn.datasets").dump_svmlight_file(
            X, np.ones(X.shape[0]), str(path), zero_based=False
        ),
        lambda path: require("sklearn.datasets").load_svmlight_file(path)[0],
    ),
    "h5ad": Format(
        lambda path, X: require("anndata").AnnData(X).write_h5ad(path),
        lambda path: require("anndata").read_h5ad(path).X,
    ),
    "npy": Format(np.save, np.load),
    "csv": Format(
        lambda path, X: require("pandas").DataFrame(X).add_prefix("x").to_csv(path, index=False),
        lambda path: require("pandas").read_csv(path),
    ),
}


def saved(name: str, suffix: str) -> Path:
    return workloads.stored(f"sweep-{name}.{suffix}", lambda path: FORMATS[suffix].write(path, inputs.load(name)))


def our_pca(X: Any) -> Any:
    return dimfold.PCA(K).fit_transform(X)


def our_projection(X: Any) -> Any:
    return dimfold.RandomProjection(16, random_state=0).fit_transform(X)


def sklearn_pca(X: Any) -> Any:
    solver = "covariance_eigh" if X.shape[1] <= 500 else "arpack"
    return require("sklearn.decomposition").PCA(K, svd_solver=solver, tol=SVDS_TOL).fit_transform(X)


def sklearn_projection(X: Any) -> Any:
    model = require("sklearn.random_projection").SparseRandomProjection(16, density=0.5, dense_output=True)
    return model.fit_transform(X)


JOBS = {"pca": (our_pca, sklearn_pca), "projection": (our_projection, sklearn_projection)}


def chained(first: Callable[[Any], Any], then: Callable[[Any], Any]) -> Contender:
    return lambda data: lambda: then(first(data))


def file_cases(name: str, suffix: str) -> Iterator[Case]:
    read, load = FORMATS[suffix].read, partial(saved, name, suffix)
    for job, (ours, theirs) in JOBS.items():
        peers = {"read, then scikit-learn": chained(read, theirs)}
        yield case(
            f"file-{suffix}-{job}", name, chained(lambda path: dimfold.open_matrix(path), ours), peers, load=load
        )
    if not name.startswith("dense"):
        peers = {"the usual reader": lambda path: partial(read, path)}
        yield case(
            f"file-{suffix}-tocsr", name, lambda path: lambda: dimfold.open_matrix(path).tocsr(), peers, load=load
        )


def dask_cases(name: str) -> Iterator[Case]:
    def load() -> Any:
        X = inputs.load(name)
        X = scipy.sparse.csr_matrix(X) if scipy.sparse.issparse(X) else X
        return require("dask.array").from_array(X, chunks=(X.shape[0] // 8, -1), asarray=False)

    for job, (ours, theirs) in JOBS.items():
        peers = {"compute, then scikit-learn": chained(lambda X: X.compute(), theirs)}
        yield case(f"dask-{job}", name, chained(ours, np.asarray), peers, load=load)


def scanpy_case(name: str) -> Case:
    return case(
        "scanpy",
        name,
        lambda adata: partial(require("dimfold.scanpy").pca, adata, 30),
        {"scanpy": lambda adata: partial(require("scanpy").pp.pca, adata, 30)},
        load=lambda: require("anndata").AnnData(inputs.load(name).astype(np.float32)),
    )


def command_line_case(name: str) -> Case:
    def running(*arguments: Any) -> Callable[[], Any]:
        command = [*map(str, arguments), workloads.STORE / "sweep-scores.npy"]
        return partial(subprocess.run, command, check=True, capture_output=True)

    return case(
        "command-line",
        name,
        lambda path: running(Path(sys.executable).with_name("dimfold"), "pca", path, "-k", K, "-o"),
        {"a scikit-learn script": lambda path: running(sys.executable, "-c", SKLEARN_SCRIPT, path)},
        load=partial(saved, name, "npz"),
    )


def min_dim_case() -> Case:
    peers = {"scikit-learn": lambda n: partial(require("sklearn.random_projection").johnson_lindenstrauss_min_dim, n)}
    return case(
        "min-dim", "1M", lambda n: partial(dimfold.min_dim, n, rule="dasgupta-gupta"), peers, load=lambda: 10**6
    )


def distortion_case(name: str) -> Case:
    def by_paired_distances(X: Any, Y: np.ndarray) -> np.ndarray:
        distances = require("sklearn.metrics.pairwise").paired_euclidean_distances
        i, j = np.random.default_rng(0).integers(X.shape[0], size=(2, 10_000))
        return (distances(Y[i], Y[j]) / distances(X[i], X[j])) ** 2

    peers = {"scikit-learn": lambda X: partial(by_paired_distances, X, our_projection(X))}
    return case("distortion", name, lambda X: partial(dimfold.distortion, X, our_projection(X), rng=0), peers)


def cases() -> Iterator[Case]:
    for name in ("1k", "tall"):
        for suffix in ("npz", "mtx", "svmlight", "h5ad"):
            yield from file_cases(name, suffix)
        yield from (scanpy_case(name), command_line_case(name), distortion_case(name))
    for name in ("dense-1k", "dense-narrow"):
        yield from (*file_cases(name, "npy"), *file_cases(name, "csv"))
    for name in ("10k", "base", "tall", "dense-tall"):
        yield from dask_cases(name)
    yield min_dim_case()
