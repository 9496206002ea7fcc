"""Rows kept in arrays that are fetched a slice at a time: from a file, an HDF5 dataset or a memory map."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.mapped import drop_pages, shared_map
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.reorder import Transposed
from dimfold._matrix.sources.rows import (
    Form,
    Reader,
    Rows,
    check_indices,
    csr_rows,
    dense_cuts,
    even_cuts,
    is_sparse,
    pieces,
    sparse_cuts,
    usable_dtype,
)
from dimfold._matrix.sources.scratch import Buffer


def check_shape(shape: Any) -> tuple[int, int]:
    array = np.asarray(shape)
    lengths = array.tolist()
    if array.shape != (2,) or array.dtype.kind not in "iu" or min(lengths) < 0:
        raise ValueError(f"it has the shape {lengths}, not that of a 2-D matrix")
    return lengths[0], lengths[1]


def _require_block(job: Job, size: int, n_bytes: int) -> None:
    job.require(4 * max(0, size - n_bytes), "Reading the longest row")


class DenseArrays:
    def __init__(self, array: Any) -> None:
        self._array = array
        self.n_rows, n_columns = check_shape(array.shape)
        self.form = Form(n_columns, usable_dtype(array.dtype), False)
        self.n_entries = self.n_rows * n_columns

    def rows(self, first: int, end: int) -> Rows:
        return self._array[first:end].astype(self.form.dtype, copy=False)

    def stream(self, job: Job, n_bytes: int) -> Reader:
        row_bytes = self.form.n_columns * self.form.entry_bytes
        _require_block(job, row_bytes, n_bytes)
        # HDF5 decompresses whole tiles, so a band of them is read at once if there is room.
        band_bytes = row_bytes * self._array.chunks[0] if getattr(self._array, "compression", None) else 1
        extra = job.room(8 * band_bytes) // 8 if band_bytes > n_bytes else 0
        with job.holding(2 * extra, "Decompressing a band of rows"):
            at_once = max(n_bytes, extra) if band_bytes > n_bytes else n_bytes - n_bytes % max(1, band_bytes)
            for first, end in dense_cuts(self.n_rows, self.form, at_once):
                rows = self.rows(first, end)
                yield from pieces(rows, self.form, n_bytes) if extra else [rows]


class CsrArrays:
    """Nothing in the arrays is trusted: each slice is checked as it is fetched. ``stream`` reads them forwards only."""

    def __init__(self, indptr: Any, indices: Any, data: Any, shape: Any) -> None:
        self._indptr, self._indices, self._data = indptr, indices, data
        self.n_rows, n_columns = check_shape(shape)
        self.form = Form(n_columns, usable_dtype(data.dtype), True)
        if indptr.dtype.kind not in "iu" or indices.dtype.kind not in "iu":
            raise ValueError("its indptr and indices are not integers")
        if indptr.shape != (self.n_rows + 1,) or len(data.shape) != 1 or indices.shape != data.shape:
            raise ValueError(f"the lengths of its indptr, indices and data do not suit a matrix of {self.n_rows} lines")
        self.n_entries = data.shape[0]

    def _checked(self, pointers: np.ndarray) -> np.ndarray:
        pointers = pointers.astype(np.int64)
        if pointers[0] < 0 or pointers[-1] > self.n_entries or (pointers[1:] < pointers[:-1]).any():
            raise ValueError("its indptr decreases, or points past the end of its data")
        return pointers

    def _rows_at(self, pointers: np.ndarray, n_threads: int = 1) -> Rows:
        entries = slice(int(pointers[0]), int(pointers[-1]))

        def fetch(number: int) -> np.ndarray:
            if number == 0:
                return self._data[entries]
            check_indices(indices := self._indices[entries], self.form.n_columns)  # while the values are still read
            return indices

        # Decompressing, or the checksum alone, is most of the time.
        data, indices = run_parallel(fetch, 2) if n_threads > 1 else map(fetch, range(2))
        return csr_rows(pointers, indices, data.astype(self.form.dtype, copy=False), self.form.n_columns)

    def rows(self, first: int, end: int) -> Rows:
        return self._rows_at(self._checked(self._indptr[first : end + 1]))

    def stream(self, job: Job, n_bytes: int) -> Reader:
        # ``pointers`` runs from the next row to be handed on. Its last cut waits for more, so that blocks are full.
        pointers = self._indptr[0:1].astype(np.int64)
        if pointers[0] != 0:
            raise ValueError("its indptr does not start at 0")
        n_threads = job.threads_for(self.n_entries) if getattr(self._data, "is_unzipped", False) else 1
        for low, high in even_cuts(self.n_rows, n_bytes // 64):
            pointers = self._checked(np.concatenate([pointers, self._indptr[low + 1 : high + 1].astype(np.int64)]))
            ranges = sparse_cuts(pointers, self.form, n_bytes)
            kept = ranges.pop()[0] if high < self.n_rows else 0
            for first, end in ranges:
                _require_block(job, int(pointers[end] - pointers[first]) * self.form.entry_bytes, n_bytes)
                yield self._rows_at(pointers[first : end + 1], n_threads)
            pointers = pointers[kept:]


Opener = Callable[[], contextlib.AbstractContextManager[DenseArrays | CsrArrays]]


class Stored(Source):
    """``open_arrays`` serves a read from top to bottom; ``open_direct``, if there is one, serves any range of rows.

    A caller that has the arrays open passes them as ``opened``, to spare opening them again for their shape.
    """

    def __init__(
        self,
        open_arrays: Opener,
        open_direct: Opener | None = None,
        file: Any = None,
        columns: Any = None,
        opened: DenseArrays | CsrArrays | None = None,
    ) -> None:
        self._open_arrays, self._open_direct, self.file, self._columns = open_arrays, open_direct, file, columns
        with contextlib.nullcontext(opened) if opened else open_arrays() as arrays:
            self._n_rows, self._form, self._n_entries = arrays.n_rows, arrays.form, arrays.n_entries
        self.exact_bytes = self._n_entries * self._form.entry_bytes + 8 * self._n_rows

    @property
    def n_rows(self) -> int:
        return self._n_rows

    @property
    def form(self) -> Form:
        return self._form

    @property
    def n_entries(self) -> int:
        return self._n_entries

    @property
    def columns(self) -> np.ndarray | None:
        return self._columns

    def stream(self, job: Job, n_bytes: int) -> Reader:
        with self._open_arrays() as arrays:
            yield from arrays.stream(job, n_bytes)

    def direct(self) -> contextlib.AbstractContextManager[Callable[[int, int], Rows]] | None:
        return None if self._open_direct is None else _fetcher(self._open_direct)


@contextlib.contextmanager
def _fetcher(open_arrays: Opener) -> Iterator[Callable[[int, int], Rows]]:
    with open_arrays() as arrays:
        yield arrays.rows


class _CopiedOut:
    """An array whose slices are copied out of its memory map, so that their pages can be dropped at once."""

    def __init__(self, array: np.ndarray, direct: bool) -> None:
        self._array, self._mapping, self.shape, self.dtype = array, shared_map(array), array.shape, array.dtype
        self._allocate: Any = Buffer().array if direct else np.empty

    def __getitem__(self, rows: slice) -> np.ndarray:
        part = self._allocate(self._array[rows].shape, self.dtype)
        part[...] = self._array[rows]
        if self._mapping is not None:
            drop_pages(self._mapping, self._array[rows])
        return part


def _arrays_of(X: Any) -> list[np.ndarray]:
    if isinstance(X, np.ndarray):
        return [X] if X.ndim == 2 and not isinstance(X, np.ma.MaskedArray) else []
    return [X.indptr, X.indices, X.data] if is_sparse(X) and X.ndim == 2 and X.format in ("csr", "csc") else []


@contextlib.contextmanager
def _open_mapped(X: Any, name: str, direct: bool) -> Iterator[DenseArrays | CsrArrays]:
    arrays = [_CopiedOut(array, direct) for array in _arrays_of(X)]
    try:
        yield DenseArrays(*arrays) if len(arrays) == 1 else CsrArrays(arrays[0], arrays[1], arrays[2], X.shape)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid matrix: {error}.") from None


class _MemoryMap(Stored):
    def __init__(self, X: Any, name: str) -> None:
        super().__init__(partial(_open_mapped, X, name, False), partial(_open_mapped, X, name, True))
        self._values = _arrays_of(X)[-1]

    def overlaps(self, array: np.ndarray) -> bool:
        return np.may_share_memory(array, self._values)


def as_source_if_mapped(X: Any, job: Job, name: str) -> Any:
    """A source over ``X`` if it lies in memory maps that would take much of ``max_memory``; otherwise ``X``."""
    size = 0
    for array in _arrays_of(X):
        if shared_map(array) is not None:
            size += array.nbytes
    if not size:
        return X
    if job.fits(4 * size):
        job.hold(size, "The mapped input")
        return X
    by_columns = X.format == "csc" if is_sparse(X) else abs(X.strides[0]) < abs(X.strides[1])
    return Transposed(_MemoryMap(X.T, name)) if by_columns else _MemoryMap(X, name)
