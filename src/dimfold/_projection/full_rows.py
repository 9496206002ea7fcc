"""Products with an R that takes a word or more for each entry: Gaussian, and signs at a middling density.

Making a row costs several times as much as adding it, so the rows of features that recur are kept for the length of a
batch. ``threshold`` is 0 for Gaussian entries, and the density in units of 2^-31 for signs.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import SIXTEEN, gaussians, key_of, thinned_signs
from dimfold._projection.intrinsics import stack_array
from dimfold._projection.row_checks import in_order, row_range, store_part

STRIP = 256
"""Columns are taken this many at a time, so that as many rows can be kept whatever their length."""
STEP = 64
_STEP, _PAIRS = simd.lanes(STEP), simd.lanes(STEP // 2)
_LOOKAHEAD = 4
_MOST_CREDIT = 7


@kernel(inline=True)
def _entries(key: Any, column: int, threshold: int) -> Any:
    return thinned_signs(key, column, threshold, _STEP) if threshold else gaussians(key, column, _PAIRS)


@kernel(inline=True)
def _place(feature: int, n_places: int) -> int:
    """Where a feature's row may be kept. Features below ``n_places``, a power of two, never share a place."""
    return np.intp((feature + (((feature & -n_places) * 0x2545F4914F6CDD1D) >> 40)) & (n_places - 1))


@kernel(inline=True)
def _add(sums: np.ndarray, column: int, value: Any, entries: Any) -> None:
    simd.store(sums, column, simd.multiply_add(value, entries, simd.load(sums, column, _STEP)))


@kernel(inline=True)
def _claims(owners: np.ndarray, place: int, feature: int) -> bool:
    """Let a feature take over a place whose credit has run out. Each hit earns credit, and each rival uses one up."""
    credit = owners[place, 1]
    owners[place, 0] = owners[place, 0] if credit else feature
    owners[place, 1] = abs(credit - 1)
    return credit == 0


@kernel
def project_full_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    out: np.ndarray,
    stream: int,
    n_features: int,
    n_components: int,
    scales: np.ndarray,
    threshold: int,
    kept: np.ndarray,
    owners: np.ndarray,
) -> bool:
    """``row_checks`` states the contract. ``scales`` has a factor for each column, or one for all.

    Scratch: ``kept[place]`` is a strip of the row of feature ``owners[place, 0]``. With no places, nothing is kept.
    """
    sums = stack_array(STRIP, out.dtype)
    n_places, kept_width = kept.shape
    last_entry = min(np.intp(indptr[-1]), len(indices)) - 1
    faults = 0
    for strip in range(0, n_components, STRIP):
        n_columns = min(STRIP, n_components - strip)
        for place in range(n_places):
            owners[place, 0], owners[place, 1] = -1, 0
        for row in range(len(indptr) - 1):
            first, end = row_range(indptr, indices, row)
            if strip == 0 and not in_order(indices, first, end, n_features):
                return False
            for column in range(0, n_columns, STEP):
                simd.store(sums, column, simd.splat(0.0, _STEP))
            for entry in range(first, end):
                feature, value = np.intp(indices[np.uintp(entry)]), data[np.uintp(entry)]
                place, keeps = 0, False
                if n_places:
                    coming = np.intp(indices[np.uintp(min(entry + _LOOKAHEAD, last_entry))])
                    place = _place(coming, n_places)
                    start = place * kept_width if owners[np.uintp(place), 0] == coming else 0
                    for column in range(0, n_columns, 16):
                        simd.prefetch(kept, start + column)
                    place = _place(feature, n_places)
                    if owners[np.uintp(place), 0] == feature:
                        owners[np.uintp(place), 1] = min(owners[np.uintp(place), 1] + 1, _MOST_CREDIT)
                        for column in range(0, n_columns, STEP):
                            _add(sums, column, value, simd.load(kept, place * kept_width + column, _STEP))
                        continue
                    keeps = _claims(owners, np.uintp(place), feature)
                key = key_of(stream, feature)
                for column in range(0, n_columns, STEP):
                    entries = _entries(key, strip + column, threshold)
                    _add(sums, column, value, entries)
                    if keeps:
                        simd.store(kept, place * kept_width + column, entries)
            for column in range(0, n_columns, 16):
                n = n_columns - column
                if len(scales) > 1:
                    factors = simd.load_first(scales, strip + column, n, SIXTEEN)
                else:
                    factors = simd.splat(scales[0], SIXTEEN)
                total = simd.load(sums, column, SIXTEEN) * simd.convert(factors, out.dtype)
                faults |= store_part(out, row * n_components + strip + column, n, total)
    return faults == 0


@kernel
def sum_gaussian_squares(stream: int, first: int, end: int, first_column: int, sums: np.ndarray) -> None:
    """Add the squares of the entries of features ``first`` to ``end``, in that order, to a whole number of steps."""
    for feature in range(first, end):
        key = key_of(stream, feature)
        for column in range(0, len(sums), STEP):
            entries = simd.convert(gaussians(key, first_column + column, _PAIRS), np.float64)
            _add(sums, column, entries, entries)  # the product is exact, so fusing it changes nothing
