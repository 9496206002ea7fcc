"""The sweep's matrices, by name. None of them is a workload of the comparison."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from benchmarks.case import require
from benchmarks.workloads import cells, from_entries, symmetrised, text, uniform


def mesh(side: int) -> csr_array:
    """Neighbours on a square grid, with random weights."""
    rng = np.random.default_rng(0)
    n = side**2
    return symmetrised(scipy.sparse.diags_array([rng.random(n - 1), rng.random(n - side)], offsets=[1, side]))


def with_huge_rows(X: csr_array, count: int = 3) -> csr_array:
    full = csr_array(np.random.default_rng(0).random((count, X.shape[1])) / np.sqrt(X.shape[1]))
    return scipy.sparse.vstack([full, X], format="csr")


def dense(n_rows: int, n_columns: int) -> np.ndarray:
    """Twenty directions of falling strength, plus noise."""
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((n_rows, 20)) / np.arange(1, 21) @ rng.standard_normal((20, n_columns))
    return signal + rng.normal(1, 0.3, (n_rows, n_columns))


def unsorted(X: csr_array) -> csr_array:
    shuffled = np.random.default_rng(0).permutation(X.shape[1]).astype(X.indices.dtype)
    return csr_array((X.data, shuffled[X.indices], X.indptr), shape=X.shape)


def with_int64_indices(X: csr_array) -> csr_array:
    return csr_array((X.data, X.indices.astype(np.int64), X.indptr.astype(np.int64)), shape=X.shape)


def ratings(n_users: int, n_items: int, n_entries: int) -> csr_array:
    """Integers from 1 to 5, with both users and items very unequal in their counts."""
    rng = np.random.default_rng(0)
    activity = rng.lognormal(0, 1.2, n_users)
    lengths = rng.multinomial(n_entries, activity / activity.sum())
    X = from_entries(lengths, n_items * rng.random(n_entries) ** 3, np.ones(n_entries, np.int32), n_items)
    X.data = rng.integers(1, 6, X.nnz, np.int32)
    return X


base = partial(text, 10_000, 3000, n_tokens=40)

SPARSE: dict[str, Callable[[], Any]] = {
    "1k": partial(uniform, 100, 50, 5, 17),
    "1k-wide": partial(uniform, 30, 500, 20, 50),
    "10k": partial(cells, 500, 300),
    "100k": partial(text, 3000, 800, n_tokens=45),
    "base": base,
    "narrow": partial(uniform, 100_000, 24, 2, 10),
    "tall": partial(cells, 30_000, 400),
    "square": partial(text, 12_000, 12_000, n_tokens=60),
    "wide": partial(text, 600, 60_000, n_tokens=700),
    "very-wide": partial(text, 2000, 400_000, n_tokens=50),
    "rows-of-2": partial(text, 100_000, 5000, n_tokens=2),
    "rows-of-2000": partial(uniform, 300, 10_000, 2000, 2400),
    "huge-rows": lambda: with_huge_rows(text(5000, 40_000, n_tokens=10)),
    "huge-columns": lambda: with_huge_rows(text(5000, 40_000, n_tokens=10)).T.tocsr(),
    "ratings": partial(ratings, 10_000, 2000, 400_000),
}
SYMMETRIC: dict[str, Callable[[], Any]] = {
    "1k-graph": partial(mesh, 16),
    "mesh": partial(mesh, 120),
    "graph": lambda: symmetrised(text(20_000, 20_000, n_tokens=8)),
    "dense-symmetric": lambda: np.cov(dense(1200, 600), rowvar=False),
}
FORMATS: dict[str, Callable[[], Any]] = {
    "csc": lambda: base().tocsc(),
    "csc-wide": lambda: base().T,
    "coo": lambda: base().tocoo(),
    "unsorted": lambda: unsorted(base()),
    "float32": lambda: base().astype(np.float32),
    "int64": lambda: with_int64_indices(base()),
}
DENSE: dict[str, Callable[[], Any]] = {
    "dense-1k": partial(dense, 50, 20),
    "dense-100k": partial(dense, 1000, 100),
    "dense-narrow": partial(dense, 100_000, 20),
    "dense-tall": partial(dense, 10_000, 300),
    "dense-square": partial(dense, 1200, 1200),
    "dense-wide": partial(dense, 100, 10_000),
    "dense-float32": lambda: dense(10_000, 300).astype(np.float32),
    "dense-fortran": lambda: np.asfortranarray(dense(10_000, 300)),
    "dense-frame": lambda: require("pandas").DataFrame(dense(10_000, 50)),
}
USUAL = SPARSE | SYMMETRIC | FORMATS | DENSE
LARGE: dict[str, Callable[[], Any]] = {
    "10M-graph": lambda: symmetrised(text(1_000_000, 1_000_000, n_tokens=5)),
    "100M-tall": partial(uniform, 4_000_000, 300, 10, 42),
    "100M-text": partial(text, 1_000_000, 200_000, n_tokens=120),
    "dense-100M": partial(dense, 200_000, 500),
    "dense-noise": lambda: np.random.default_rng(0).standard_normal((30_000, 700)),
}


@lru_cache(maxsize=1)  # the cases of one input are consecutive
def _made(name: str) -> Any:
    return (USUAL | LARGE)[name]()


def load(name: str) -> Any:
    X = _made(name)
    return X.copy() if name == "unsorted" else X  # a peer may sort it in place
