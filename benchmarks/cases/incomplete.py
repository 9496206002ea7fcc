"""IncompletePCA: the time to a held-out error, beside other libraries, and on a problem of Netflix's size.

The error is the held-out RMSE over the noise's standard deviation, so 1 is the least possible. Each peer runs for the
fewest iterations that bring it within 0.25% of our error, or for about ten seconds if that takes longer.
"""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

import dimfold
from benchmarks import workloads
from benchmarks.case import Case, Contender, megabytes, require, seconds, speedup
from benchmarks.workloads import sized

NOISE = 0.5
RANK = 10
N_HELD_OUT = sized(100_000, 2000)

# What a contender returns: predictions from rows and columns.
Predict = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Ratings(NamedTuple):
    known: scipy.sparse.csr_array
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    def dense(self) -> np.ndarray:
        known, table = self.known.tocoo(), np.full(self.known.shape, np.nan)
        table[known.row, known.col] = known.data
        return table


def write_planted(shape: tuple[int, int], n_entries: int, rank: int, skew: float, dtype: type, path: Path) -> None:
    """Components of falling strength, column means, and noise. Rows and columns are drawn with log-normal weights."""
    rng = np.random.default_rng(0)
    scores, loadings = rng.standard_normal((shape[0], rank)), rng.standard_normal((shape[1], rank))
    loadings *= np.linspace(1, 0.3, rank)
    means = rng.normal(3, 1, shape[1])
    activity, popularity = (np.exp(skew * rng.standard_normal(length)) for length in shape)
    activity *= n_entries / (activity.sum() * popularity.sum())
    known, held_out = [], []
    for first in range(0, shape[0], 1000):
        chances = np.outer(activity[first : first + 1000], popularity).astype(np.float32)
        rows, columns = np.divmod(np.flatnonzero(rng.random(chances.shape, np.float32) < chances), shape[1])
        values = np.einsum("ic,ic->i", scores[first + rows], loadings[columns]) + rng.normal(means[columns], NOISE)
        kept = rng.random(len(values)) > N_HELD_OUT / n_entries
        lengths = np.bincount(rows[kept], minlength=len(chances))
        known.append(workloads.from_entries(lengths, columns[kept], values[kept].astype(dtype), shape[1]))
        held_out.append((first + rows[~kept], columns[~kept], values[~kept]))
    X = scipy.sparse.vstack(known)
    np.savez(path, X.data, X.indices, X.indptr, *map(np.concatenate, zip(*held_out, strict=True)))


def planted(shape: tuple[int, int], n_entries: int, rank: int, skew: float, dtype: type) -> Ratings:
    name = f"ratings-{shape[0]}x{shape[1]}-{n_entries}-{rank}-{skew}.npz"
    with np.load(workloads.stored(name, partial(write_planted, shape, n_entries, rank, skew, dtype))) as file:
        arrays = list(file.values())
    return Ratings(scipy.sparse.csr_array(tuple(arrays[:3]), shape=shape), *arrays[3:])


five_percent = partial(planted, (sized(20_000, 600), sized(2000, 200)), sized(2_100_000, 62_000), RANK, 0, np.float64)
netflix_sized = partial(
    planted, (sized(480_000, 1000), sized(18_000, 300)), sized(101_000_000, 100_000), 15, sized(8, 2) / 10, np.float32
)


def held_out_error(ratings: Ratings, predict: Predict) -> float:
    return float(np.sqrt(np.mean((predict(ratings.rows, ratings.columns) - ratings.values) ** 2)) / NOISE)


def ours(k: int, **parameters: Any) -> Contender:
    def fit(known: Any) -> Predict:
        return partial(dimfold.IncompletePCA(k, **parameters).fit(known).predict_entries, known)

    return lambda ratings: partial(fit, ratings.known)


def entries_of(table: Callable[[], np.ndarray]) -> Predict:
    return lambda rows, columns: table()[rows, columns]


def cmfrec(ratings: Ratings) -> Callable[[], Predict]:
    """Cholesky solves in single precision, and a penalty tuned on the held-out entries."""
    options = {"use_cg": False, "user_bias": False, "precompute_for_predictions": False}
    model = require("cmfrec").CMF(k=RANK, lambda_=1.0, niter=5, **options)
    known = scipy.sparse.coo_matrix(ratings.known, dtype=np.float32)
    return lambda: model.fit(known).predict


def vbpca(ratings: Ratings) -> Callable[[], Predict]:
    model = require("vbpca_py").VBPCA(RANK, maxiters=8, random_state=0, return_diagnostics=False)

    def fit() -> Predict:
        with warnings.catch_warnings(action="ignore"):
            return entries_of(partial(model.inverse_transform, model.fit(ratings.known).scores_))

    return fit


def ppca_rs(ratings: Ratings) -> Callable[[], Predict]:
    library = require("ppca_rs")
    dataset = library.Dataset(ratings.dense())

    def fit() -> Predict:
        model = library.PPCATrainer(dataset).train(state_size=RANK, n_iters=12, quiet=True)
        return entries_of(lambda: model.smooth(dataset).numpy())

    return fit


def statsmodels(ratings: Ratings) -> Callable[[], Predict]:
    options = {"ncomp": RANK, "standardize": False, "method": "eig", "missing": "fill-em", "max_em_iter": 3}
    pca = partial(require("statsmodels.multivariate.pca").PCA, ratings.dense(), **options)
    return lambda: entries_of(partial(np.asarray, pca().projection))


def case(
    name: str, title: str, contender: Contender, load: Callable[[], Ratings] = five_percent, **fields: Any
) -> Case:
    return Case(f"incomplete/{name}", title, contender, load, error=held_out_error, **fields)


CASES = [
    case(
        "rank-10",
        "`IncompletePCA(10)` of 5% of 20,000 x 2,000",
        ours(RANK),
        peers={"cmfrec": cmfrec, "vbpca-py": vbpca, "ppca-rs": ppca_rs, "statsmodels": statsmodels},
        targets=[speedup(5, 10)],
        max_error=1.1,
    ),
    case("newton-10", "The same by diagonal Newton", ours(RANK, solver="newton"), max_error=1.1),
    case("em-40", "The same with 40 components, by EM", ours(40, solver="em"), max_error=1.15),
    case("newton-40", "The same with 40 components, by diagonal Newton", ours(40, solver="newton"), max_error=1.15),
    case(
        "100m",
        "`IncompletePCA(15)` of 100M entries of 480,000 x 18,000",
        ours(15),
        netflix_sized,
        targets=[seconds(180), megabytes(1600)],  # twice the input
        max_error=1.15,
    ),
]
