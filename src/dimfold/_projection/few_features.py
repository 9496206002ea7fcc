"""Sparse rows times a dense R so short that a batch can make all of it first. ``row_checks`` states the contract.

The arithmetic is that of ``full_rows`` and ``all_signs``, step for step, so the bits are theirs.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import SIXTEEN
from dimfold._projection.row_checks import in_order, row_range, store_part

SLACK = 64
"""The table and the scales are read up to this many elements past their ends."""
_WIDE = simd.lanes(SLACK)


@kernel(inline=True)
def _sum_rows(table: np.ndarray, width: int, indices: np.ndarray, values: np.ndarray, like: Any) -> Any:
    total = simd.zeros(values, like)
    for entry in range(len(values)):
        total = simd.multiply_add(values[entry], simd.load(table, indices[entry] * width, like), total)
    return total


@kernel
def project_few_features(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    n_features: int,
    n_components: int,
    scales: np.ndarray,
    table: np.ndarray,
) -> bool:
    """``table`` is R, flat and before its columns are multiplied by ``scales``."""
    sums = stack_array(SLACK, out.dtype)
    faults = 0
    for row in range(len(indptr) - 1):
        first, end = row_range(indptr, indices, row)
        if not in_order(indices, first, end, n_features):  # here the indices are addresses, so this comes first
            return False
        features, values = indices[first:end], data[first:end]
        strip = 0
        while n_components - strip > 16:
            simd.store(sums, 0, _sum_rows(table[strip:], n_components, features, values, _WIDE))
            for column in range(strip, min(strip + SLACK, n_components), 16):
                total = simd.load(sums, column - strip, SIXTEEN) * simd.load(scales, column, SIXTEEN)
                faults |= store_part(out, row * n_components + column, n_components - column, total, True)
            strip += SLACK
        if strip < n_components:
            total = _sum_rows(table[strip:], n_components, features, values, SIXTEEN)
            total *= simd.load(scales, strip, SIXTEEN)
            faults |= store_part(out, row * n_components + strip, n_components - strip, total, True)
    return faults == 0
