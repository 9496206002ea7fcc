"""Rows from a matrix that is stored in another order, by way of sorted runs on a scratch file."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.blocks import index_dtype
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.rows import Form, Reader, csr_rows, cuts, dense_cuts
from dimfold._matrix.sources.scratch import Scratch

Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Rows, columns and values."""

# Sorting a block takes about this many times its size.
_SORTING_ROOM = 6


@contextlib.contextmanager
def run_size(source: Source, job: Job, n_bytes: int) -> Iterator[int]:
    """The bytes of one run. Each block takes a read from each run, so a huge matrix gets longer ones if they fit."""
    own = n_bytes // 2
    wanted = math.isqrt(20_000 * source.n_entries * source.form.entry_bytes)
    extra = max(0, min(wanted - own, job.room(4 * _SORTING_ROOM * wanted) // (4 * _SORTING_ROOM)))
    with job.holding(_SORTING_ROOM * extra, "Sorting a file into rows"):
        yield own + extra


def _stable_order(keys: np.ndarray, limit: int) -> np.ndarray:
    return np.argsort(keys.astype(np.min_scalar_type(limit)), kind="stable")  # a radix sort, up to 16 bits


def rows_from_entries(chunks: Iterable[Entries], n_rows: int, form: Form, job: Job, n_bytes: int) -> Reader:
    """CSR blocks from entries in any order. A run is sorted into bins of rows, and says where each bin starts."""
    shift = (max(0, n_rows - 1) // min(65_535, max(64, n_bytes // 64))).bit_length()
    n_bins = (max(0, n_rows - 1) >> shift) + 1
    record = np.dtype([("row", index_dtype(n_rows)), ("column", index_dtype(form.n_columns)), ("value", form.dtype)])
    runs: list[tuple[int, int]] = []
    totals = np.zeros(n_bins + 1, np.int64)
    with contextlib.closing(Scratch(in_memory=2 * n_bytes)) as scratch:
        for chunk in chunks:
            bins = chunk[0].astype(record["row"], copy=False) >> shift
            starts = np.concatenate([[0], np.cumsum(np.bincount(bins, minlength=n_bins))])
            order = _stable_order(bins, n_bins)
            run = np.empty(len(order), record)
            for field, values in zip(("row", "column", "value"), chunk, strict=True):
                run[field] = values.take(order)
            runs.append((scratch.append(starts), scratch.append(run)))
            totals += starts
            del chunk, bins, order, run

        reached = [0] * len(runs)
        for low, high in cuts(totals * form.entry_bytes + (8 * np.arange(n_bins + 1) << shift), n_bytes):
            count = int(totals[high] - totals[low])
            job.require(_SORTING_ROOM * max(0, count * form.entry_bytes - n_bytes), "Sorting the longest rows")
            records, filled = np.empty(count, record), 0
            for number, (starts_at, records_at) in enumerate(runs):
                begin, end = reached[number], int(scratch.read_into(np.empty(1, np.int64), starts_at + 8 * high)[0])
                scratch.read_into(records[filled : filled + end - begin], records_at + begin * record.itemsize)
                reached[number], filled = end, filled + end - begin
            yield _by_rows(records, low << shift, min(high << shift, n_rows), form.n_columns)


def _by_rows(records: np.ndarray, first: int, end: int, n_columns: int) -> Any:
    rows = records["row"] - first
    order = _stable_order(rows, end - first)
    indptr = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=end - first))])
    return csr_rows(indptr, records["column"][order], records["value"][order], n_columns)


class Transposed(Source):
    """The matrix whose columns are the rows of ``stored``."""

    def __init__(self, stored: Source, columns: np.ndarray | None = None) -> None:
        self._stored, self._columns = stored, columns
        self.file = getattr(stored, "file", None)

    @property
    def n_rows(self) -> int:
        return self._stored.form.n_columns

    @property
    def form(self) -> Form:
        return self._stored.form._replace(n_columns=self._stored.n_rows)

    @property
    def n_entries(self) -> int:
        return self._stored.n_entries

    @property
    def columns(self) -> np.ndarray | None:
        return self._columns

    def overlaps(self, array: np.ndarray) -> bool:
        return self._stored.overlaps(array)

    def _entries(self, job: Job, n_bytes: int) -> Iterator[Entries]:
        first = 0
        for block in self._stored.read(job, n_bytes):
            numbers = np.arange(first, first + block.shape[0], dtype=index_dtype(self._stored.n_rows))
            yield block.indices, np.repeat(numbers, np.diff(block.indptr)), block.data
            first += block.shape[0]

    def _dense_rows(self, job: Job, n_bytes: int) -> Reader:
        form = self.form
        with contextlib.closing(Scratch(in_memory=2 * n_bytes)) as scratch:
            runs = [(scratch.append(block.T), len(block)) for block in self._stored.read(job, n_bytes)]
            for first, end in dense_cuts(self.n_rows, form, n_bytes):
                rows, column = np.empty((end - first, form.n_columns), form.dtype), 0
                for offset, width in runs:
                    tile = np.empty((end - first, width), form.dtype)
                    rows[:, column : column + width] = scratch.read_into(tile, offset + first * width * tile.itemsize)
                    column += width
                yield rows

    def stream(self, job: Job, n_bytes: int) -> Reader:
        with run_size(self, job, n_bytes) as size:
            if self.is_sparse:
                yield from rows_from_entries(self._entries(job, size), self.n_rows, self.form, job, size)
            else:
                yield from self._dense_rows(job, size)
