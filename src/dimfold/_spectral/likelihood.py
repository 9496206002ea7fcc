"""The likelihood of rows under probabilistic PCA, with no N x N matrix."""

import math
from functools import partial
from typing import Any

import numpy as np

from dimfold._matrix.blocks import DENSE_BLOCK_ENTRIES, Block, SparseBlock
from dimfold._matrix.seam import Matrix
from dimfold._operators import products
from dimfold._operators.matrix import entry_cost
from dimfold._operators.standardised import add_squared_lengths


def _score_block(model: tuple[Any, ...], out: np.ndarray, block: Block, first_row: int) -> None:
    V, bias, center, weights, precisions, empty_length, constant = model
    scores = np.empty((block.shape[0], V.shape[1]))
    if isinstance(block, SparseBlock):
        products.multiply(V, bias, weights, None, scores, block, first_row)
        lengths = np.full(len(scores), empty_length)
        add_squared_lengths(*block[:3], center, weights, lengths)
    else:
        rows = (block - center) * weights
        np.matmul(rows, V, out=scores)
        lengths = np.einsum("ij,ij->i", rows, rows)
    distances = np.square(scores, out=scores) @ precisions
    out[:, 0] = constant - (distances + lengths if V.shape[1] < len(V) else distances) / 2


def log_likelihoods(matrix: Matrix, V: np.ndarray, deviations: np.ndarray, center: Any, weights: Any, bias: Any) -> Any:
    """For each row x, where ``(x - center) * weights`` is normal and its scores are ``x * weights @ V + bias``.

    ``deviations`` holds the standard deviation along each column of V, and then that in every other direction.
    """
    (n, k), noise = V.shape, deviations[-1]
    if not deviations[:-1].all() or (k < n and not noise):
        raise ValueError("The components leave no variance over, so there is no likelihood. Ask for fewer of them.")
    matrix.job.use_blas()
    center, weights = center.astype(np.float64), np.ones(n) if weights is None else weights
    noise = noise or deviations[0]
    log_volume = np.log(deviations[:-1]).sum() + (n - k) * math.log(noise) - np.log(weights).sum()
    # Work in units of the noise, in which the row's squared length is its distance but for the components.
    weights, precisions = weights / noise, (noise / deviations[:-1]) ** 2 - (k < n)
    constant = -log_volume - n / 2 * math.log(2 * math.pi)
    model = (V, bias / noise, center, weights, precisions, np.square(center * weights).sum(), constant)
    cost = entry_cost(matrix, k) + 1
    n_rows = max(16, DENSE_BLOCK_ENTRIES // (2 * k if matrix.is_sparse else n))  # that a block's scores or copies have
    max_entries = n_rows * (1 + matrix.n_entries // max(1, matrix.shape[0]))
    return matrix.map(partial(_score_block, model), 1, np.float64, cost=cost, max_entries=max_entries)[:, 0]
