"""PCA and TruncatedSVD: against their peers, on more threads and on more rows."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import dimfold
from benchmarks import workloads
from benchmarks.case import Case, Contender, Target, speedup
from benchmarks.decompositions import (
    TOL,
    fit_error,
    our_pca,
    our_truncated_svd,
    pca_error,
    propack_pca,
    r_pca,
    sklearn_pca,
    sklearn_truncated_svd,
)

N_COMPONENTS = {"tall": 50, "flat": 50, "cells": 50, "text": 100, "gcide": 100, "pbmc": 50}


def fit_case(name: str, workload: str, title: str, error: Callable[..., float] = pca_error, **fields: Any) -> Case:
    return Case(
        f"{name}/{workload}",
        title,
        load=partial(workloads.load, workload),
        error=error,
        max_error=1.001 * TOL,
        passes=attrgetter("passes"),
        **fields,
    )


def pca(workload: str, target: Target, sklearn_solver: str) -> Case:
    """``sklearn_solver`` is the faster of scikit-learn's two exact solvers on that workload."""
    k = N_COMPONENTS[workload]
    peers = [("PROPACK", propack_pca(k)), ("scikit-learn", sklearn_pca(k, sklearn_solver))]
    return fit_case(
        "pca",
        workload,
        f"`PCA({k})` of `{workload}`",
        ours=our_pca(k),
        peers=dict(peers),
        r_peers={package: r_pca(k, package) for package in ("RSpectra", "irlba")},
        targets=[target],
    )


def truncated_svd(workload: str) -> Case:
    return fit_case(
        "truncated-svd",
        workload,
        f"`TruncatedSVD(100)` of `{workload}`",
        fit_error,
        ours=our_truncated_svd(100),
        peers={"scikit-learn, randomised": sklearn_truncated_svd(100)},
        targets=[speedup(3, 8)],
    )


def two_threads(workload: str) -> Case:
    k = N_COMPONENTS[workload]
    return fit_case(
        "threads",
        workload,
        f"`PCA({k})` of `{workload}` on two threads",
        ours=our_pca(k, n_threads=2),
        peers={"one thread": our_pca(k, n_threads=1)},
        targets=[speedup(1.6, 1.9)],
    )


def fit_rows(share: float) -> Contender:
    def prepare(X: Any) -> Callable[[], Any]:
        rows = X[: int(share * X.shape[0])]
        return lambda: dimfold.PCA(10, solver="lanczos").fit(rows)

    return prepare


CASES = [
    pca("tall", speedup(10, 20), "covariance_eigh"),
    pca("flat", speedup(7, 15), "arpack"),
    pca("cells", speedup(5, 10), "arpack"),
    pca("text", speedup(3, 6), "arpack"),
    pca("gcide", speedup(2.5, 6), "arpack"),
    pca("pbmc", speedup(3, 8), "arpack"),
    *map(truncated_svd, ("gcide", "text")),
    *map(two_threads, ("tall", "flat", "cells", "text", "gcide")),
    Case(
        "rows/flat",
        "Lanczos `PCA(10).fit` of `flat`, ten times the rows",
        load=partial(workloads.load, "flat"),
        ours=fit_rows(1),
        peers={"a tenth of the rows": fit_rows(0.1)},
        passes=attrgetter("n_passes_"),
        targets=[
            Target(lambda ours, tenth: ours.seconds / ours.passes / (tenth.seconds / tenth.passes), "x a pass", 12),
            # "Unchanged", to within what resident memory can tell: one float64 for each added row would be 3.6 MB.
            Target(lambda ours, tenth: ours.megabytes - tenth.megabytes, " MB more", 3),
        ],
    ),
]
