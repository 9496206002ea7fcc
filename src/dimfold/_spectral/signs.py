"""The rule that makes singular vectors and eigenvectors unique."""

import numpy as np

from dimfold._kernels.jit import kernel

# Entries this close to the largest count as tied, so that rounding cannot move the choice from one to another.
_TIE = 1e-3


@kernel
def _find_leaders(vectors: np.ndarray, thresholds: np.ndarray, leaders: np.ndarray) -> None:
    n_rows, n_columns = vectors.shape
    for row in range(n_rows):
        for column in range(n_columns):
            size = abs(vectors[row, column])
            thresholds[column] = size if size > thresholds[column] else thresholds[column]
    for row in range(n_rows - 1, -1, -1):
        for column in range(n_columns):
            leads = abs(vectors[row, column]) >= (1 - _TIE) * thresholds[column]
            leaders[column] = vectors[row, column] if leads else leaders[column]


def fix_signs(vectors: np.ndarray, *others: np.ndarray | None) -> None:
    """In place, make each column's first entry within a thousandth of its largest positive. ``others`` follow suit."""
    leaders = np.zeros(vectors.shape[1], vectors.dtype)
    _find_leaders(np.ascontiguousarray(vectors), np.zeros(len(leaders)), leaders)
    signs = np.where(leaders == 0, 1, np.sign(leaders).conj())
    for array in (vectors, *others):
        if array is not None:
            array *= signs
