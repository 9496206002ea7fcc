"""What every kernel for sparse rows shares.

Most are called as ``project(indptr, indices, data, out, stream, n_features, n_components, scale, ...)``. Each
overwrites the flat array ``out``. ``indptr`` is cut off at ``len(indices)``, so that ``ONE_ROW`` fits a lone row of any
length.

Invariant: an output cell is the sum of its terms in the order of their features. So a row has the same bits whatever
is around it. A kernel returns False, and leaves ``out`` unfinished, if it meets a row that is not in that order, an
index out of range, or a result that is not finite. No index is used as an address before it is checked.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel, read_only
from dimfold._projection.generator import SIXTEEN

ONE_ROW = {np.dtype(dtype): read_only(np.array([0, np.iinfo(dtype).max], dtype)) for dtype in (np.int32, np.int64)}


@kernel(inline=True)
def row_range(indptr: np.ndarray, indices: np.ndarray, row: int) -> tuple[Any, Any]:
    return np.intp(indptr[np.uintp(row)]), min(np.intp(indptr[np.uintp(row + 1)]), len(indices))


@kernel(inline=True)
def lanes_where(condition: Any) -> Any:
    """Sixteen truth values as the bits of a number."""
    return np.int64(simd.lane(simd.reinterpret(condition, np.uint16), 0))


@kernel(inline=True)
def in_order(indices: np.ndarray, first: int, end: int, n_features: int) -> bool:
    """Whether these indices increase, from at least 0 to below ``n_features``."""
    if first == end:
        return True
    falls = 0
    for entry in range(first + 1, end, 16):
        n = min(16, end - entry)
        before, after = simd.load_first(indices, entry - 1, n, SIXTEEN), simd.load_first(indices, entry, n, SIXTEEN)
        falls |= lanes_where(before < after) ^ ((1 << n) - 1)
    return falls == 0 and indices[np.uintp(first)] >= 0 and indices[np.uintp(end - 1)] < n_features


@kernel(inline=True)
def store_part(out: np.ndarray, offset: int, n: int, values: Any, may_spill: bool) -> int:
    """Write the first ``n`` of sixteen values, or all. Return non-zero if one is not finite in the type of ``out``.

    ``may_spill`` says that the rest of ``out`` is yet to be written. A partial store costs as much as a short row does.
    """
    values = simd.convert(values, out.dtype)
    if n >= 16 or (may_spill and offset + 16 <= len(out)):
        simd.store(out, offset, values)
    else:
        simd.store_first(out, offset, n, values)
    return (lanes_where(values - values == 0) ^ 0xFFFF) & ((1 << min(n, 16)) - 1)


@kernel(inline=True)
def all_finite(values: np.ndarray, first: int, end: int) -> bool:
    finite = True
    for i in range(np.uintp(first), np.uintp(end)):
        finite &= values[i] - values[i] == 0
    return finite
