"""RandomProjection: each kind against its peers, one row at a time, and on more threads."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

import dimfold
from benchmarks import workloads
from benchmarks.case import Case, Contender, Target, require, speedup


def hashed() -> csr_matrix:
    return csr_matrix(workloads.load("hashed"))


def spread(X: Any, Y: np.ndarray) -> float:
    """The root mean square of the relative error in squared distance. Theory gives sqrt(2 / D), and more for Li's."""
    return float(np.sqrt(np.mean((dimfold.distortion(X, Y).ratios - 1) ** 2)))


def ours(n_components: int, **options: Any) -> Contender:
    return lambda X: partial(dimfold.RandomProjection(n_components, random_state=0, **options).fit_transform, X)


def sklearn_model(n_components: int, density: float | str | None = "auto") -> Any:
    """Sparse at ``density``, or Gaussian if that is None."""
    module = require("sklearn.random_projection")
    if density is None:
        return module.GaussianRandomProjection(n_components, random_state=0)
    return module.SparseRandomProjection(n_components, density=density, dense_output=True, random_state=0)


def sklearn(n_components: int, density: float | str | None = "auto") -> dict[str, Contender]:
    return {"scikit-learn": lambda X: partial(sklearn_model(n_components, density).fit_transform, X)}


def sklearn_stored(X: Any) -> Callable[[], Any]:
    return partial(sklearn_model(256, 8 / 256).fit(X).transform, X)


def pocket_dimension(X: Any) -> Callable[[], Any]:
    model = require("pocket_dimension.random_projection").JustInTimeRandomProjection(256)
    model.fit_transform(X[:2])  # compiles
    return partial(model.fit_transform, X)


def mkl_stored(X: Any) -> Callable[[], Any]:
    for library in Path(sys.prefix, "lib").glob("libmkl_rt.so*"):  # where pip puts it, and the wrapper does not look
        os.environ.setdefault("MKL_RT", str(library))
    product = require("sparse_dot_mkl").dot_product_mkl
    R = np.random.default_rng(0).standard_normal((X.shape[1], 256), np.float32)
    R /= 16
    return partial(product, X, R)


def case(
    name: str, title: str, ours: Contender, peers: dict[str, Contender], *targets: Target, max_error: float = 0.1
) -> Case:
    return Case(f"projection/{name}", title, ours, hashed, peers, targets=targets, error=spread, max_error=max_error)


def one_row() -> csr_matrix:
    rng, n_features = np.random.default_rng(0), workloads.sized(2**20, 2**14)
    columns = np.sort(rng.choice(n_features, 200, replace=False)).astype(np.int32)
    return csr_matrix((rng.random(200, np.float32), columns, [0, 200]), shape=(1, n_features))


def our_one_row(row: csr_matrix) -> Callable[[], Any]:
    model = dimfold.RandomProjection(256, n_features=row.shape[1], random_state=0)
    return partial(model.transform_one, row.indices, row.data)


CASES = [
    case("sparse-256", "`RandomProjection(256)` of `hashed`", ours(256), sklearn(256), speedup(5, 10)),
    case(
        "sparse-256-stored",
        "The same, against a stored R of equal density",
        ours(256),
        {"scikit-learn, `transform` only": sklearn_stored},
        speedup(10, 25),
    ),
    case(
        "sparse-1024", "`RandomProjection(1024)` of `hashed`", ours(1024), sklearn(1024), speedup(8, 20), max_error=0.05
    ),
    case(
        "signs",
        '`RandomProjection(256, kind="signs")` of `hashed`',
        ours(256, kind="signs"),
        {"pocket-dimension": pocket_dimension},
        speedup(3, 8),
    ),
    case("achlioptas", "The same with `density=1/3`", ours(256, kind="signs", density=1 / 3), {}),
    case(
        "li",
        'The same with `density="auto"`',
        ours(256, kind="signs", density="auto"),
        sklearn(256),
        speedup(1, 3),
        max_error=0.25,
    ),
    case(
        "gaussian",
        '`RandomProjection(256, kind="gaussian")` of `hashed`',
        ours(256, kind="gaussian"),
        sklearn(256, None),
        speedup(8, 20),
    ),
    case(
        "gaussian-stored",
        "The same, against a stored R of 1 GB",
        ours(256, kind="gaussian"),
        {"MKL": mkl_stored},
        speedup(1, 2.5),
    ),
    case("unit", '`RandomProjection(256, kind="unit")` of `hashed`', ours(256, kind="unit"), {}),
    case(
        "threads",
        "`RandomProjection(256)` of `hashed` on two threads",
        ours(256, n_threads=2),
        {"one thread": ours(256, n_threads=1)},
        speedup(1.6, 1.9),
    ),
    Case(
        "projection/one-row",
        "`transform_one` of 200 entries, D = 256",
        our_one_row,
        one_row,
        {"scikit-learn": lambda row: partial(sklearn_model(256).fit(row).transform, row)},
        targets=[speedup(200, 1000)],
    ),
]
