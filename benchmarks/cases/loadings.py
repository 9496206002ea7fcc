"""SparsePCA and sparse_svd: time, variance, and the iterations of GRQI beside those of the truncated power method."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np

import dimfold
from benchmarks import workloads
from benchmarks.case import Case, Contender, require, seconds, speedup
from dimfold._kernels.job import Job
from dimfold._loadings.covariance import Explicit
from dimfold._loadings.grqi import iterate

# scikit-learn takes a penalty, not counts. These are the non-zeros that `sklearn_fit(10)` leaves in all of `pbmc`,
# where it runs for minutes, and `sklearn_fit(5)` in its most variable genes.
PBMC_COUNTS = [225, 171, 52, 70, 127, 172, 18, 32, 137, 395]
VARIABLE_GENE_COUNTS = [318, 237, 56, 65, 174]


def variable_genes() -> Any:
    X = workloads.load("pbmc")
    return X[:, np.sort(np.argsort(-dimfold.column_stats(X).variance)[:500])]


def our_fit(k: int, nonzeros: Any, solver: str = "auto") -> Contender:
    return lambda X: lambda: dimfold.SparsePCA(k, nonzeros=nonzeros, solver=solver).fit(X)


def sklearn_fit(k: int) -> Contender:
    def prepare(X: Any) -> Callable[[], Any]:
        model, dense = require("sklearn.decomposition").SparsePCA(k, alpha=5, method="cd", random_state=0), X.toarray()
        return lambda: model.fit(dense)

    return prepare


def unexplained(X: Any, model: Any) -> float:
    """One less the share of adjusted variance."""
    scores = X @ model.components_.T
    explained = np.square(np.linalg.qr(scores - scores.mean(axis=0), mode="r").diagonal()).sum()
    return float(1 - explained / (X.shape[0] - 1) / dimfold.column_stats(X).variance.sum())


def words(solver: str) -> Case:
    return Case(
        f"sparse-pca/gcide-{solver}",
        f"`SparsePCA(10, nonzeros=20, solver={solver!r})` of `gcide`",
        load=partial(workloads.load, "gcide"),
        ours=our_fit(10, 20, solver),
        error=unexplained,
        targets=[seconds(5, 1)],
    )


FITS = [
    *map(words, ("auto", "grqi", "rsvd")),
    Case(
        "sparse-pca/pbmc",
        "`SparsePCA(10)` of `pbmc`, at scikit-learn's counts",
        load=partial(workloads.load, "pbmc"),
        ours=our_fit(10, workloads.sized(PBMC_COUNTS, 10)),
        error=unexplained,
    ),
    Case(
        "sparse-pca/variable-genes",
        "`SparsePCA(5)` of the 500 most variable genes of `pbmc`, at scikit-learn's counts",
        load=variable_genes,
        ours=our_fit(5, VARIABLE_GENE_COUNTS),
        peers={"scikit-learn": sklearn_fit(5)},
        error=unexplained,
        targets=[speedup(1, 20)],
    ),
]
CASES = [
    *FITS,
    Case(
        "sparse-svd/gcide",
        "`sparse_svd(10, nonzeros=(50, 20))` of `gcide`",
        load=partial(workloads.load, "gcide"),
        ours=lambda X: lambda: dimfold.sparse_svd(X, 10, nonzeros=(50, 20)),
    ),
]


class SparseVariance:
    params: ClassVar = [case.name for case in FITS]
    param_names: ClassVar = ["case"]
    unit = "% of variance"

    def setup(self, name: str) -> None:
        (case,) = (case for case in FITS if case.name == name)
        self.model = case.ours(case.load())()

    def track_adjusted(self, _: str) -> float:
        return float(100 * self.model.explained_variance_ratio_.sum())

    def track_projected(self, _: str) -> float:
        return float(100 * self.model.projected_variance_ratio_[-1])


class SparseIterations:
    """The mean over one component of each size, from the same start: the longest column of the covariance."""

    params: ClassVar = [["pitprops", "variable genes"], ["grqi", "truncated power"]]
    param_names: ClassVar = ["covariance", "method"]
    unit = "iterations"

    def setup(self, name: str, _: str) -> None:
        if name == "pitprops":
            self.C, self.counts = (
                np.loadtxt(workloads.data_file("pitprops.csv"), delimiter=",", skiprows=1),
                range(2, 13),
            )
        else:
            self.C, self.counts = dimfold.covariance(variable_genes()), range(5, 65, 5)

    def track_iterations(self, _: str, method: str) -> float:
        C, start = Explicit(self.C, Job()), self.C[[np.linalg.norm(self.C, axis=0).argmax()]]
        return float(
            np.mean([iterate(C, start, count, 1000, rayleigh=method == "grqi").n_iter for count in self.counts])
        )
