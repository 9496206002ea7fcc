"""The matrices that the benchmarks run on: seeded, and kept on disk once made.

``DIMFOLD_DATA`` names the folder of real data. ``DIMFOLD_BENCH_SMALL=1`` shrinks every workload, to test the suite.
"""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import platformdirs
import scipy.sparse
from scipy.sparse import csr_array

SMALL = os.environ.get("DIMFOLD_BENCH_SMALL") == "1"
DATA = Path(os.environ.get("DIMFOLD_DATA", Path(__file__).parents[2] / "shared" / "data"))
# Named after this file's digest, so that an edit to a recipe never meets a matrix made by the old one.
STORE = (
    platformdirs.user_cache_path("dimfold-benchmarks")
    / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    / ("small" if SMALL else "full")
)


class Unavailable(NotImplementedError):
    """Data or a peer is missing. asv takes NotImplementedError in ``setup`` as a request to skip."""


def sized(full: int, small: int) -> int:
    return small if SMALL else full


def from_entries(lengths: np.ndarray, columns: np.ndarray, values: np.ndarray, n_columns: int) -> csr_array:
    """Canonical CSR with 32-bit indices, from the entries of each row in turn. Duplicates are summed."""
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    X = csr_array((values, columns.astype(np.int32), indptr), shape=(len(lengths), n_columns))
    X.sum_duplicates()
    return X


def uniform(n_rows: int, n_columns: int, shortest: int = 25, longest: int = 50) -> csr_array:
    """Entries at uniform columns, with values uniform in (0, 1). The spectrum is nearly flat."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(shortest, longest + 1, n_rows)
    n_entries = lengths.sum()
    return from_entries(lengths, rng.integers(n_columns, size=n_entries), rng.random(n_entries), n_columns)


def cells(n_cells: int, n_genes: int, n_programmes: int = 30) -> csr_array:
    """``log1p`` of Poisson counts. Programmes of falling strength each move the log rates of a tenth of the genes."""
    rng = np.random.default_rng(0)
    base = rng.normal(-3.4, 1.3, n_genes)
    programmes = rng.standard_normal((n_programmes, n_genes)) * (rng.random((n_programmes, n_genes)) < 0.1)
    programmes *= 0.6 / np.sqrt(np.arange(1, n_programmes + 1))[:, None]
    activities = rng.standard_normal((n_cells, n_programmes))
    batches = np.array_split(activities, 1 + n_cells // 1000)
    counts = scipy.sparse.vstack([csr_array(rng.poisson(np.exp(base + batch @ programmes))) for batch in batches])
    return counts.astype(np.float64).log1p()


def text(n_documents: int, n_terms: int, n_tokens: int = 200, dtype: type = np.float64) -> csr_array:
    """TF-IDF of Zipf-distributed tokens, 30% of them from the document's topic, which ranks the terms its own way."""
    rng = np.random.default_rng(0)
    n_topics = 300
    lengths = rng.poisson(n_tokens, n_documents)
    n_entries = lengths.sum()
    # A log-uniform rank r has probability close to 1 / (r + 1.5).
    ranks = np.expm1(rng.random(n_entries) * np.log(n_terms)).astype(np.int64)
    topic_sizes = 1 / np.sqrt(np.arange(1, n_topics + 1))
    topics = rng.choice(n_topics, n_documents, p=topic_sizes / topic_sizes.sum())
    offsets = np.repeat(rng.integers(n_terms, size=n_topics)[topics], lengths) * (rng.random(n_entries) < 0.3)
    columns = rng.permutation(n_terms)[(ranks + offsets) % n_terms]
    return tf_idf(from_entries(lengths, columns, np.ones(n_entries), n_terms)).astype(dtype)


def tf_idf(counts: csr_array) -> csr_array:
    """Smoothed TF-IDF with unit rows, as scikit-learn's ``TfidfTransformer`` computes by default."""
    X = counts.astype(np.float64)
    n_documents, n_terms = X.shape
    X.data *= (1 + np.log((1 + n_documents) / (1 + np.bincount(X.indices, minlength=n_terms))))[X.indices]
    X.data /= np.repeat(np.sqrt(X.power(2).sum(axis=1)), np.diff(X.indptr))
    return X


def data_file(name: str) -> Path:
    if not (DATA / name).exists():
        raise Unavailable(f"no {name} in {DATA}; set DIMFOLD_DATA")
    return DATA / name


def real(name: str) -> csr_array:
    X = csr_array(scipy.sparse.load_npz(data_file(f"{name}.npz")))
    return X.astype(np.result_type(X.dtype, np.float64))


def corner(X: csr_array) -> csr_array:
    return X[:600, :6000] if SMALL else X


def with_random_phases(A: csr_array) -> csr_array:
    """The same spectrum, still Hermitian, but with imaginary parts as large as the real ones."""
    phases = scipy.sparse.diags_array(np.exp(2j * np.pi * np.random.default_rng(0).random(A.shape[0])))
    return csr_array(phases @ A @ phases.conj()).sorted_indices()


def symmetrised(A: csr_array) -> csr_array:
    return csr_array(A + A.T)


RECIPES: dict[str, Callable[[], csr_array]] = {
    "tall": partial(uniform, sized(500_000, 5000), 100),
    "flat": partial(uniform, sized(500_000, 3000), sized(12_000, 400)),
    "cells": partial(cells, sized(100_000, 2000), sized(2000, 300)),
    "text": partial(text, sized(100_000, 600), sized(100_000, 2000)),
    "hashed": partial(text, sized(100_000, 500), sized(2**20, 2**14), dtype=np.float32),
    "gcide": lambda: tf_idf(corner(real("gcide_counts"))),
    "pbmc": lambda: corner(real("pbmc3k")).log1p(),
    "graph": lambda: symmetrised(text(sized(200_000, 1000), sized(200_000, 1000), n_tokens=25)),
    "sample": partial(text, 5000, 3000, n_tokens=50),
    "illc1850": partial(real, "illc1850"),
    "cora": partial(real, "cora_graph"),
    "wrld": partial(real, "wrld_1deg"),
    "mhd1280b": lambda: with_random_phases(real("mhd1280b")),
}


def stored(file_name: str, write: Callable[[Path], object]) -> Path:
    """A file in the store, which ``write(path)`` makes on first use. It appears only once it is whole."""
    target = STORE / file_name
    if not target.exists():
        STORE.mkdir(parents=True, exist_ok=True)
        draft = STORE / f"draft-{os.getpid()}-{file_name}"
        write(draft)
        draft.replace(target)
    return target


def path(name: str) -> Path:
    """The workload as an uncompressed ``.npz`` file."""
    return stored(f"{name}.npz", lambda draft: scipy.sparse.save_npz(draft, RECIPES[name](), compressed=False))


def load(name: str) -> csr_array:
    return csr_array(scipy.sparse.load_npz(path(name)))
