"""Project and decompose a sparse matrix: python examples/main_job.py [FILE.npz]

FILE.npz is a matrix written by scipy.sparse.save_npz, with a row for each sample. Without one, a 500,000 x 100 matrix
with 16 million entries is generated.
"""

import argparse
import time

import numpy as np
import scipy.sparse

import dimfold


def generate(n_rows=500_000, n_columns=100):
    """25 to 50 entries a row at uniform columns, with duplicates summed."""
    rng = np.random.default_rng(0)
    indptr = np.concatenate([[0], rng.integers(25, 51, n_rows).cumsum()]).astype(np.int32)
    indices = rng.integers(n_columns, size=indptr[-1], dtype=np.int32)
    X = scipy.sparse.csr_array((rng.random(indptr[-1]), indices, indptr), shape=(n_rows, n_columns))
    X.sum_duplicates()
    return X


def run(model, X):
    """Call fit_transform twice, since the first call on a machine also compiles."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        Y = model.fit_transform(X)
        seconds.append(time.perf_counter() - start)
    print(f"\n{model}\n  time                {seconds[1]:.3f} s (the first call, with start-up: {seconds[0]:.1f} s)")
    return Y


def main(X, k):
    print(f"{X.shape[0]:,} x {X.shape[1]:,} matrix with {X.nnz:,} entries")
    k = min(k, *X.shape)

    Y = run(dimfold.RandomProjection(k, random_state=0), X)
    low, median, high = np.quantile(dimfold.distortion(X, Y).ratios, [0.05, 0.5, 0.95])
    print(f"  squared distances   times {median:.2f}; nine in ten between {low:.2f} and {high:.2f}")

    for model in (dimfold.PCA(k), dimfold.TruncatedSVD(k)):
        run(model, X)
        print(f"  variance explained  {model.explained_variance_ratio_.sum():.2%}")
        print(f"  singular values     {model.singular_values_[0]:.6g} down to {model.singular_values_[-1]:.6g}")
        found = model.singular_values_ > 0
        residual = (model.residuals_[found] / model.singular_values_[found]).max(initial=0)
        print(f"  largest residual    {residual:.1e} of its value ({model.solver_} solver, {model.n_passes_} passes)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", metavar="FILE.npz")
    parser.add_argument("-k", type=int, default=50, help="number of components (default: 50)")
    arguments = parser.parse_args()
    try:
        main(dimfold.open_matrix(arguments.file).tocsr() if arguments.file else generate(), arguments.k)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
