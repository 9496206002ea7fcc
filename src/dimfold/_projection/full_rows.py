"""Products with an R that takes a word or more for each entry: Gaussian, and signs at a middling density.

Making a row costs several times as much as adding it, so the rows of features that recur are kept for the length of a
batch. ``threshold`` is 0 for Gaussian entries, and the density in units of 2^-31 for signs.
"""

from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.jit import kernel
from dimfold._projection.generator import SIXTEEN, gaussians, key_of, thinned_signs
from dimfold._projection.row_checks import in_order, row_range, store_part

STRIP = 256
"""Columns are taken this many at a time, so that as many rows can be kept whatever their length."""
STEP = 64
_STEP, _PAIRS = simd.lanes(STEP), simd.lanes(STEP // 2)
CHUNK = 32
"""Entries are taken this many at a time. The table has as many rows beyond its places, for those not kept."""
_SCRATCH_SIZE = CHUNK * STRIP
_MOST_CREDIT = 7


@kernel(inline=True)
def _look_up(
    owners: np.ndarray,
    features: np.ndarray,
    stamp: int,
    rows: np.ndarray,
    new_features: np.ndarray,
    new_rows: np.ndarray,
) -> int:
    """Give each feature a row of the table. List those whose row must be made, and return their count.

    A feature has one possible place. Its owner earns credit with each use and loses some to each rival, who moves in
    when none is left. A place that this chunk uses carries its ``stamp``, and is safe. Nothing here branches.
    """
    n_places, n_new = len(owners), 0
    toll = np.intp(stamp & (7 * (_MOST_CREDIT + 1)) == 0)  # every eighth chunk: most rivals never come back
    for entry in range(len(features)):
        feature = np.intp(features[entry])
        row, is_kept = n_places + n_new, False
        if n_places:
            # Features below n_places, a power of two, never share a place.
            place = np.uintp((feature ^ (((feature & -n_places) * 0x2545F4914F6CDD1D) >> 40)) & (n_places - 1))
            owner, state = owners[place, 0], owners[place, 1]
            credit, is_kept = state & _MOST_CREDIT, owner == feature
            uses = -np.intp(is_kept | ((credit == 0) & (state != stamp)))  # all bits or none
            owners[place, 0] = owner ^ ((owner ^ feature) & uses)
            if_used, if_not = stamp + min(credit + 1, _MOST_CREDIT), state - min(credit, toll)
            owners[place, 1] = if_not ^ ((if_not ^ if_used) & uses)
            row ^= (row ^ np.intp(place)) & uses  # type: ignore[assignment]
        rows[entry] = row
        new_features[np.uintp(n_new)], new_rows[np.uintp(n_new)] = feature, row
        n_new += not is_kept
    return n_new


@kernel(inline=True)
def _make_row(table: np.ndarray, start: int, key: Any, first_column: int, width: int, threshold: int) -> None:
    if threshold:
        for column in range(0, width, STEP):
            simd.store(table, start + column, thinned_signs(key, first_column + column, threshold, _STEP))
        return
    for column in range(0, width - STEP, 2 * STEP):  # the formula is a long chain, so more lanes run faster
        simd.store(table, start + column, gaussians(key, first_column + column, _STEP))
    if width & STEP:
        simd.store(table, start + width - STEP, gaussians(key, first_column + width - STEP, _PAIRS))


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
    table: np.ndarray,
    owners: np.ndarray,
) -> bool:
    """``row_checks`` states the contract. ``scales`` has a factor for each column, or one for all.

    Scratch: the flat ``table`` has a strip of a row of R for each place in ``owners``, and ``CHUNK`` more. Both may be
    empty, and then nothing is kept.
    """
    sums, rows = stack_array(STRIP, out.dtype), stack_array(CHUNK, np.intp)
    new_features, new_rows = stack_array(CHUNK, np.intp), stack_array(CHUNK, np.intp)
    if len(owners) == 0:
        table = stack_array(_SCRATCH_SIZE, np.float32)
    faults = stamp = 0
    for strip in range(0, n_components, STRIP):
        n_columns = min(STRIP, n_components - strip)
        width = (n_columns + STEP - 1) & -STEP
        for place in range(len(owners)):
            owners[place, 0], owners[place, 1] = -1, 0
        for row in range(len(indptr) - 1):
            first, end = row_range(indptr, indices, row)
            if strip == 0 and not in_order(indices, first, end, n_features):
                return False
            for column in range(0, width, STEP):
                simd.store(sums, column, simd.splat(0.0, _STEP))
            for chunk in range(first, end, CHUNK):
                values = data[chunk : min(chunk + CHUNK, end)]
                stamp += _MOST_CREDIT + 1
                n_new = _look_up(owners, indices[chunk : chunk + len(values)], stamp, rows, new_features, new_rows)
                for new in range(n_new):
                    for entry in range(2 * new, min(2 * new + 2, len(values))):  # kept rows arrive meanwhile
                        for column in range(0, width, 16):
                            simd.prefetch(table, rows[entry] * width + column)
                    _make_row(table, new_rows[new] * width, key_of(stream, new_features[new]), strip, width, threshold)
                for column in range(0, width, STEP):
                    total = simd.load(sums, column, _STEP)
                    for entry in range(len(values)):
                        entries = simd.load(table, rows[entry] * width + column, _STEP)
                        total = simd.multiply_add(values[entry], entries, total)
                    simd.store(sums, column, total)
            for column in range(0, n_columns, 16):
                n = n_columns - column
                if len(scales) > 1:
                    factors = simd.load_first(scales, strip + column, n, SIXTEEN)
                else:
                    factors = simd.splat(scales[0], SIXTEEN)
                scaled = simd.load(sums, column, SIXTEEN) * simd.convert(factors, out.dtype)
                faults |= store_part(out, row * n_components + strip + column, n, scaled, n_components <= STRIP)
    return faults == 0


@kernel
def sum_gaussian_squares(stream: int, first: int, end: int, first_column: int, sums: np.ndarray) -> None:
    """Add the squares of the entries of features ``first`` to ``end``, in that order, to a whole number of steps."""
    for feature in range(first, end):
        key = key_of(stream, feature)
        for column in range(0, len(sums), STEP):
            entries = simd.convert(gaussians(key, first_column + column, _PAIRS), np.float64)
            simd.store(sums, column, simd.load(sums, column, _STEP) + entries * entries)
