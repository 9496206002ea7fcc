"""Bare loops of the generator, whose formulas are a stored format: they make rows of R, and use them for nothing."""

import numpy as np

from benchmarks import machine
from dimfold._kernels import simd
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import COLUMNS_PER_SIGN_VECTOR, SIXTEEN, gaussians, key_of, words

PAIRS = simd.lanes(64)
N_KEPT = 16  # rows, so that the compiler cannot skip all but the last


@kernel
def make_signs(rows: np.ndarray, n_features: int, n_components: int) -> None:
    """Without the keys, which dimfold makes sixteen at a time."""
    for column in range(0, n_components, COLUMNS_PER_SIGN_VECTOR):
        for feature in range(n_features):
            key = (np.uint32(feature), np.uint32(n_features))
            simd.store(rows, (feature & (N_KEPT - 1)) * 16, words(key, column >> 5, 1, SIXTEEN))


@kernel
def make_gaussians(rows: np.ndarray, n_features: int, n_components: int) -> None:
    step = 2 * len(PAIRS)
    for feature in range(n_features):
        key = key_of(0, feature)
        for column in range(0, n_components - step + 1, step):
            simd.store(rows, (feature & (N_KEPT - 1)) * n_components + column, gaussians(key, column, PAIRS))


def generating_rate(family: str, n_components: int, n_threads: int) -> float:
    """Rows a second, of full signs or else of Gaussian entries."""
    make, dtype = (make_signs, np.uint32) if family == "signs" else (make_gaussians, np.float32)
    rows = [machine.ones(N_KEPT * max(16, n_components), dtype) for _ in range(n_threads)]
    n_rows = machine.N_ENTRIES // 8
    return n_threads * n_rows / machine.best_seconds(lambda i: make(rows[i], n_rows, n_components), n_threads)
