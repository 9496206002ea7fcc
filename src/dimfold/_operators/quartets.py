"""A copy of a square matrix with short rows, laid out so that a product takes four rows at a time.

In CSR, a row of a few entries costs less than finding its end does. A quartet is four rows of one length, their entries
interleaved. A long row, or one that is left over, fills a quartet by itself: its number stands four times, and its
entries are padded with zeros to a multiple of four.
"""

import itertools
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import CACHE_BYTES, aligned_empty
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import SparseBlock, as_reals, count_entries, split_rows, weight
from dimfold._operators.recurrence import Steps, in_type_of, next_term

_LONG_ROW = 32
_SLOTS = 4 * _LONG_ROW
_AHEAD = 128  # entries


@kernel
def _group(indptr: np.ndarray, members: np.ndarray) -> int:
    """Fill ``members`` with the rows of each quartet, and return how many there are."""
    waiting, counts, n_quartets = stack_array(_SLOTS, np.intp), stack_array(_LONG_ROW, np.intp), 0
    for length in range(_LONG_ROW):
        counts[length] = 0
    for row in range(len(indptr) - 1):
        length = indptr[row + 1] - indptr[row]
        if length < _LONG_ROW:
            waiting[4 * length + counts[length]] = row
            counts[length] = (counts[length] + 1) & 3
        if length >= _LONG_ROW or counts[length] == 0:
            for lane in range(4):
                members[n_quartets, lane] = row if length >= _LONG_ROW else waiting[4 * length + lane]
            n_quartets += 1
    for slot in range(_SLOTS):
        if slot & 3 < counts[slot >> 2]:
            for lane in range(4):
                members[n_quartets, lane] = waiting[slot]
            n_quartets += 1
    return n_quartets


@kernel
def _fill(indptr: Any, indices: Any, data: Any, members: Any, starts: Any, columns: Any, values: Any) -> None:
    for quartet in range(len(members)):
        length = np.uintp(indptr[members[quartet, 0] + 1] - indptr[members[quartet, 0]])
        n_rows = 1 if members[quartet, 0] == members[quartet, 1] else 4
        for lane in range(n_rows):
            first, place = np.uintp(indptr[members[quartet, lane]]), np.uintp(starts[quartet] + lane)
            for entry in range(first, first + length):
                columns[place], values[place] = indices[entry], data[entry]
                place += np.uintp(n_rows)
        starts[quartet + 1] = starts[quartet] + (n_rows * np.intp(length) + 3 & -4)


@kernel(inline=True)
def _add_entry(columns: Any, values: Any, entry: int, V: Any, total: Any, like: Any) -> Any:
    run = simd.load(V, np.intp(columns[np.uintp(entry)]) * len(like), like)
    return simd.multiply_add(values[np.uintp(entry)], run, total)


@kernel(inline=True)
def _store_term(row: int, image: Any, current: Any, previous: Any, factors: Any, out: Any, like: Any) -> None:
    at = row * len(like)
    simd.store(out, at, next_term(image, simd.load(current, at, image), simd.load(previous, at, image), factors))


@kernel
def _recur(part: Any, current: Any, previous: Any, factors: Any, out: Any, like: Any) -> None:
    """``out`` may be ``previous``."""
    first_row, members, starts, columns, values = part
    rounded, zero = in_type_of(out, factors), simd.zeros(out, like)
    is_far = current.size * current.itemsize > CACHE_BYTES
    for quartet in range(len(members)):
        a = b = c = d = zero
        entry = starts[quartet]
        while entry < starts[quartet + 1]:
            if is_far:
                for ahead in range(_AHEAD, _AHEAD + 4):
                    simd.prefetch(current, np.intp(columns[np.uintp(entry + ahead)]) * len(like))
            a = _add_entry(columns, values, entry, current, a, like)
            b = _add_entry(columns, values, entry + 1, current, b, like)
            c = _add_entry(columns, values, entry + 2, current, c, like)
            d = _add_entry(columns, values, entry + 3, current, d, like)
            entry += 4
        if members[quartet, 0] == members[quartet, 1]:
            _store_term(first_row + members[quartet, 0], (a + b) + (c + d), current, previous, rounded, out, like)
        else:
            for lane, image in enumerate((a, b, c, d)):
                _store_term(first_row + members[quartet, lane], image, current, previous, rounded, out, like)


def _sizes(rows: SparseBlock) -> tuple[int, int]:
    """The most quartets and entries that ``rows`` can take."""
    n_alone = min(rows.shape[0], count_entries(rows) // _LONG_ROW + _SLOTS)
    return n_alone + rows.shape[0] // 4, count_entries(rows) + 3 * n_alone + _AHEAD


def bytes_needed(rows: SparseBlock, dtype: np.dtype) -> int | None:
    """None if the rows are so long that the copy would not pay."""
    n_quartets, n_entries = _sizes(rows)
    if count_entries(rows) >= _LONG_ROW * rows.shape[0]:
        return None
    return n_quartets * (4 * rows.indices.itemsize + 8) + n_entries * (rows.indices.itemsize + dtype.itemsize)


class Quartets:
    """It multiplies contiguous blocks of type ``dtype`` and of one of the ``STEP_WIDTHS``."""

    def __init__(self, rows: SparseBlock, dtype: np.dtype, job: Job) -> None:
        def pack(number: int) -> tuple[Any, ...]:
            first_row, part = shares[number]
            n_quartets, n_entries = _sizes(part)
            members = np.empty((n_quartets, 4), rows.indices.dtype)
            members = members[: _group(part.indptr, members)]
            starts = np.zeros(len(members) + 1, np.intp)
            columns, values = np.zeros(n_entries, rows.indices.dtype), np.zeros(n_entries, dtype)
            _fill(*part[:3], members, starts, columns, values)
            return first_row, members, starts, columns, values

        shares: list[Any] = split_rows(rows, job.threads_for(weight(rows) / 2))
        self._parts = run_parallel(pack, len(shares))

    def recur(self, block: np.ndarray, steps: Steps) -> np.ndarray:
        def advance(number: int) -> None:
            _recur(self._parts[number], current, previous, factors, out, like)

        previous = current = as_reals(block)
        terms = [aligned_empty(current.shape, current.dtype) for _ in steps[:2]]
        like = simd.lanes(current.shape[1])
        for factors, out in zip(steps, itertools.cycle(terms)):  # noqa: B007
            run_parallel(advance, len(self._parts))
            previous, current = current, out
        return current.view(block.dtype)
