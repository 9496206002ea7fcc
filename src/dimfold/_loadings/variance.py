"""The variance that a set of components explains. Their scores are correlated, so a plain sum counts some twice."""

import numpy as np

from dimfold._loadings.vectors import dots, reciprocals

# A vector with less than this share of its squared length left by the earlier ones depends on them.
DEPENDENT = 1e-12


def decorrelate(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt on inner products: ``d`` and a unit lower triangular T with ``T @ gram @ T' = diag(d)``.

    Unlike Cholesky's method it takes dependent vectors, whose ``d`` is zero. Leading axes are batches.
    """
    k = gram.shape[-1]
    floors = DEPENDENT * np.abs(gram.diagonal(axis1=-2, axis2=-1))
    table = np.concatenate([gram, np.broadcast_to(np.eye(k), gram.shape)], axis=-1)
    for j in range(k - 1):
        pivots = table[..., j, j]
        factors = table[..., j + 1 :, j] / np.where(pivots > floors[..., j], pivots, np.inf)[..., None]
        table[..., j + 1 :, :] -= factors[..., None] * table[..., j, None, :]
    remainders = table.diagonal(axis1=-2, axis2=-1)
    return np.where(remainders > floors, remainders, 0), table[..., k:]


def adjusted_variances(score_covariance: np.ndarray) -> np.ndarray:
    """Of each score, the variance that the earlier scores do not predict (Zou, Hastie and Tibshirani)."""
    return decorrelate(score_covariance)[0]


def projected_variances(components: np.ndarray, score_covariance: np.ndarray) -> np.ndarray:
    """For each j, the variance within the span of the first j components (Shen and Huang)."""
    squared_lengths, T = decorrelate(components @ components.T)
    return np.cumsum(np.maximum(dots(T @ score_covariance, T), 0) * reciprocals(squared_lengths))
