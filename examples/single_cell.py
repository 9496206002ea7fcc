"""PCA of raw single-cell counts: python examples/single_cell.py COUNTS [-o cells.png]

COUNTS is a cells x genes matrix that dimfold.open_matrix reads: .h5ad, 10x or .npz. It is streamed, never loaded whole.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import scipy.sparse

import dimfold


def log_normalise(counts):
    """log1p of each cell's counts per 10,000."""
    counts = scipy.sparse.csr_array(counts, dtype=np.float32)
    return counts.multiply(1e4 / np.maximum(counts.sum(axis=1), 1)[:, None]).tocsr().log1p()


def main(path, picture, n_genes=2_000, k=50):
    expression = dimfold.open_matrix(path).map_blocks(log_normalise)
    variance = dimfold.column_stats(expression).variance
    expression = expression[:, variance >= np.sort(variance)[-n_genes:][0]]
    print(f"{expression.shape[0]:,} cells, {expression.shape[1]:,} most variable genes")

    pca = dimfold.PCA(min(k, *expression.shape))
    scores = pca.fit_transform(expression)
    print(f"{pca.n_components_} components explain {pca.explained_variance_ratio_.sum():.1%} of the variance")

    # inverse_transform gives dense rows, so reconstruct a few cells only.
    cells = expression[:1_000, :].tocsr().toarray()
    rebuilt = pca.inverse_transform(scores[:1_000])
    left_over = np.sum((cells - rebuilt) ** 2) / np.sum((cells - pca.mean_) ** 2)
    print(f"reconstructing the first {len(cells):,} cells leaves {left_over:.1%} of their variance")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
    detected = np.concatenate([(block > 0).sum(axis=1) for block in expression.blocks()])
    dimfold.plot.scores(scores, detected, ax=left).set_title("Cells, by number of variable genes detected")
    dimfold.plot.scree(pca, ax=right)
    figure.savefig(picture, dpi=130)
    print(f"wrote {picture}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", metavar="COUNTS")
    parser.add_argument("-o", default="cells.png", help="the picture to write (default: cells.png)")
    arguments = parser.parse_args()
    main(arguments.counts, arguments.o)
