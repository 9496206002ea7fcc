"""The variance that a set of components explains. Their scores are correlated, so a plain sum counts some twice."""

import numpy as np

from dimfold._kernels.jit import kernel
from dimfold._loadings.vectors import dots, reciprocals

# A vector with less than this share of its squared length left by the earlier ones depends on them.
DEPENDENT = 1e-12


@kernel
def _eliminate(grams: np.ndarray, remainders: np.ndarray, transforms: np.ndarray) -> None:
    k = grams.shape[1]
    for batch in range(len(grams)):
        gram, T = grams[batch], transforms[batch]
        for i in range(k):
            row, floor = gram[i], DEPENDENT * abs(gram[i, i])
            T[i, i] = 1
            for j in range(i):
                if remainders[batch, j] > 0:
                    factor = row[j] / remainders[batch, j]
                    for column in range(k):
                        row[column] -= factor * gram[j, column]
                    for column in range(j + 1):
                        T[i, column] -= factor * T[j, column]
            remainders[batch, i] = row[i] if row[i] > floor else 0


def decorrelate(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt on inner products: ``d`` and a unit lower triangular T with ``T @ gram @ T' = diag(d)``.

    Unlike Cholesky's method it takes dependent vectors, whose ``d`` is zero. Leading axes are batches.
    """
    k = gram.shape[-1]
    remainders, T = np.zeros(gram.shape[:-1]), np.zeros(gram.shape)
    _eliminate(gram.copy().reshape(-1, k, k), remainders.reshape(-1, k), T.reshape(-1, k, k))
    return remainders, T


def adjusted_variances(score_covariance: np.ndarray) -> np.ndarray:
    """Of each score, the variance that the earlier scores do not predict (Zou, Hastie and Tibshirani)."""
    return decorrelate(score_covariance)[0]


def projected_variances(components: np.ndarray, score_covariance: np.ndarray) -> np.ndarray:
    """For each j, the variance within the span of the first j components (Shen and Huang)."""
    squared_lengths, T = decorrelate(components @ components.T)
    return np.cumsum(np.maximum(dots(T @ score_covariance, T), 0) * reciprocals(squared_lengths))
