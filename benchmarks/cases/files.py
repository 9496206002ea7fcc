"""Matrices that stay on disk: the time against the same matrix in memory, and the memory of the whole process."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import dimfold
from benchmarks import workloads
from benchmarks.case import Case, Contender, Script, megabytes, require, slowdown, speedup
from benchmarks.decompositions import centred

BATCH_ROWS = 200

DECOMPOSE_AND_PROJECT = """
source = dimfold.open_matrix(data)
options = {"max_memory": "120MB", "progress": True}
with tempfile.TemporaryFile() as file:
    out = np.memmap(file, np.float64, "w+", shape=(source.shape[0], 50))
    dimfold.PCA(50, **options).fit_transform(source, out=out)
    dimfold.RandomProjection(50, random_state=0, **options).fit_transform(source, out=out)
"""

WRITERS: dict[str, Callable[[Path, Any], object]] = {
    "compressed.npz": scipy.sparse.save_npz,
    "csc.npz": lambda path, X: scipy.sparse.save_npz(path, X.tocsc(), compressed=False),
    "h5ad": lambda path, X: require("anndata").AnnData(X).write_h5ad(path),
    "nine-times.npz": lambda path, X: scipy.sparse.save_npz(path, scipy.sparse.vstack([X] * 9), compressed=False),
}


def flat_as(ending: str) -> Path:
    return workloads.stored(f"flat.{ending}", lambda draft: WRITERS[ending](draft, workloads.load("flat")))


def from_file(call: Callable[[Any], Any]) -> Contender:
    return lambda path: lambda: call(dimfold.open_matrix(path))


def in_memory(call: Callable[[Any], Any]) -> Contender:
    return lambda path: partial(call, dimfold.open_matrix(path).tocsr())


def fit_pca(X: Any) -> Any:
    return dimfold.PCA(50).fit(X)


def project(X: Any) -> Any:
    return dimfold.RandomProjection(256, random_state=0).fit_transform(X)


def incremental_pca(source: Any) -> Any:
    model = require("sklearn.decomposition").IncrementalPCA(50)
    for block in source.blocks():
        for rows in np.array_split(np.arange(block.shape[0]), max(1, block.shape[0] // BATCH_ROWS)):
            model.partial_fit(block[rows].toarray())
    return model


def model_error(path: Path, model: Any) -> float:
    """The largest true residual over its singular value, with ``u = Av / s``."""
    A, s, v = centred(dimfold.open_matrix(path).tocsr()), model.singular_values_, model.components_.T
    return np.max(np.linalg.norm(A.T @ (A @ v) - v * s**2, axis=0) / s**2)


def pca_case(name: str, title: str, load: Callable[[], Path], **options: Any) -> Case:
    checks = {"error": model_error, "max_error": 1e-6, "passes": lambda model: getattr(model, "n_passes_", None)}
    return Case(f"files/{name}", title, ours=from_file(fit_pca), load=load, **checks, **options)


CASES = [
    pca_case(
        "flat",
        "`PCA(50).fit` of `flat` from a `.npz` file",
        partial(workloads.path, "flat"),
        peers={"dimfold in memory": in_memory(fit_pca)},
        targets=[slowdown(2.5, 1.3)],
    ),
    Case(
        "files/flat-process",
        "The same in a new process",
        load=partial(workloads.path, "flat"),
        ours=Script("dimfold.PCA(50).fit(dimfold.open_matrix(data))", "import dimfold"),
        targets=[megabytes(400, 250)],
    ),
    pca_case("flat-compressed", "The same from a compressed `.npz` file", partial(flat_as, "compressed.npz")),
    pca_case("flat-csc", "The same from a `.npz` file stored by columns", partial(flat_as, "csc.npz")),
    pca_case("flat-h5ad", "The same from an `.h5ad` file", partial(flat_as, "h5ad")),
    pca_case(
        "cells",
        "`PCA(50).fit` of `cells` from a `.npz` file",
        partial(workloads.path, "cells"),
        peers={"scikit-learn IncrementalPCA": from_file(incremental_pca)},
        targets=[speedup(1, 3)],
    ),
    Case(
        "files/projection",
        "`RandomProjection(256)` of `hashed` from a `.npz` file",
        load=partial(workloads.path, "hashed"),
        ours=from_file(project),
        peers={"dimfold in memory": in_memory(project)},
        error=lambda path, result: abs(result - project(dimfold.open_matrix(path).tocsr())).max(),
        max_error=0,
    ),
    Case(
        "files/2gb",
        "`PCA(50)` and a projection of a 2 GB file into a memory map, empty compile cache",
        load=partial(flat_as, "nine-times.npz"),
        ours=Script(DECOMPOSE_AND_PROJECT, "import dimfold, numpy as np, tempfile", empty_cache=True),
        targets=[megabytes(400)],
    ),
]
