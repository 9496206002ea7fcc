"""Rows as a source hands them on: a ``csr_array`` with sound indices, or a 2-D array. Values are as stored."""

import itertools
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from dimfold._matrix.blocks import csr_view, index_dtype, result_dtype
from dimfold._matrix.checks import check_range, dense_numbers, sparse_rows, unwrap_sparse_frame

Rows: TypeAlias = Any
Reader: TypeAlias = Generator[Rows, None, None]


class Form(NamedTuple):
    """What all blocks of a source have in common."""

    n_columns: int
    dtype: np.dtype
    is_sparse: bool

    @classmethod
    def of(cls, rows: Rows) -> "Form":
        return cls(int(rows.shape[1]), rows.dtype, is_sparse(rows))

    @property
    def entry_bytes(self) -> int:
        return self.dtype.itemsize + self.is_sparse * index_dtype(self.n_columns).itemsize

    def empty(self) -> Rows:
        make: Any = scipy.sparse.csr_array if self.is_sparse else np.empty
        return make((0, self.n_columns), dtype=self.dtype)


def is_sparse(matrix: Any) -> bool:
    return scipy.sparse.issparse(matrix)


def usable_dtype(stored: np.dtype) -> np.dtype:
    """The nearest type that SciPy and the kernels take."""
    if stored.kind not in "biufc":
        raise ValueError(f"it holds values of type {stored}, not numbers")
    return stored.newbyteorder("=") if stored.kind in "biu" else result_dtype(stored)


def size_in_bytes(rows: Rows) -> int:
    return rows.nbytes if isinstance(rows, np.ndarray) else rows.data.nbytes + rows.indices.nbytes + rows.indptr.nbytes


def count_stored(rows: Rows) -> int:
    return rows.size if isinstance(rows, np.ndarray) else len(rows.data)


def check_indices(indices: np.ndarray, limit: int) -> None:
    if indices.dtype == np.int32 and limit <= 2**31:  # seen as unsigned, a negative index is too large
        is_sound = indices.view(np.uint32).max(initial=0) < limit
    else:
        is_sound = indices.min(initial=0) >= 0 and indices.max(initial=0) < limit
    if len(indices) and not is_sound:
        raise ValueError(f"it has the index {indices[(indices < 0) | (indices >= limit)][0]}, outside 0 to {limit - 1}")


def csr_rows(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_columns: int) -> Rows:
    """Wrap arrays that are known to be sound. ``indptr`` may start anywhere; the others hold these rows only."""
    return csr_view(indptr - indptr[0], indices, data, n_columns, index_dtype(max(n_columns, len(data))))


def row_range(rows: Rows, first: int, end: int) -> Rows:
    """A view of some rows."""
    if isinstance(rows, np.ndarray):
        return rows[first:end]
    entries = slice(rows.indptr[first], rows.indptr[end])
    return csr_rows(rows.indptr[first : end + 1], rows.indices[entries], rows.data[entries], rows.shape[1])


def cuts(sizes: np.ndarray, limit: int) -> list[tuple[int, int]]:
    """(first, end) ranges over which the running total ``sizes`` grows by at most ``limit``, or of one item."""
    bounds = [0]
    while bounds[-1] < len(sizes) - 1:
        bounds.append(max(bounds[-1] + 1, int(np.searchsorted(sizes, sizes[bounds[-1]] + limit, side="right")) - 1))
    return list(itertools.pairwise(bounds))


def sparse_cuts(indptr: np.ndarray, form: Form, n_bytes: int) -> list[tuple[int, int]]:
    return cuts(indptr.astype(np.int64) * form.entry_bytes + 8 * np.arange(len(indptr)), n_bytes)


def even_cuts(n_rows: int, step: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*range(0, n_rows, max(1, step)), n_rows]))


def dense_cuts(n_rows: int, form: Form, n_bytes: int) -> list[tuple[int, int]]:
    return even_cuts(n_rows, n_bytes // max(1, form.n_columns * form.entry_bytes))


def pieces(rows: Rows, form: Form, n_bytes: int) -> Reader:
    """Views of ``rows`` that each take at most ``n_bytes`` in the given form, or are one row."""
    if (
        count_stored(rows) * form.entry_bytes + 8 * rows.shape[0] <= n_bytes
        and Form.of(rows).is_sparse == form.is_sparse
    ):
        yield rows
        return
    sparse = form.is_sparse and is_sparse(rows)
    for first, end in sparse_cuts(rows.indptr, form, n_bytes) if sparse else dense_cuts(rows.shape[0], form, n_bytes):
        yield row_range(rows, first, end)


def stack(blocks: Sequence[Rows]) -> Rows:
    """Blocks of one form as one block. Duplicates and stored zeros stay."""
    if len(blocks) == 1:
        return blocks[0]
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks)
    starts = itertools.accumulate((len(rows.data) for rows in blocks), initial=0)
    ends = [np.add(rows.indptr[1:], start, dtype=np.int64) for rows, start in zip(blocks, starts, strict=False)]
    indices, data = np.concatenate([rows.indices for rows in blocks]), np.concatenate([rows.data for rows in blocks])
    return csr_rows(np.concatenate([[0], *ends]), indices, data, blocks[0].shape[1])


def merged(blocks: Iterable[Rows], n_bytes: int) -> Reader:
    """The same rows with small blocks joined, up to ``n_bytes``, and empty ones left out."""
    waiting: list[Rows] = []
    size = 0
    for rows in blocks:
        if not rows.shape[0]:
            continue
        own_size = size_in_bytes(rows) + 500  # with the objects around the arrays
        if waiting and size + own_size > n_bytes:
            waiting, size = [stack(waiting)], 0
            yield waiting.pop()
        waiting.append(rows)
        size += own_size
        if 8 * size > 7 * n_bytes:
            waiting, size = [stack(waiting)], 0
            yield waiting.pop()
    if waiting:
        waiting = [stack(waiting)]
        yield waiting.pop()


def as_rows(block: Any, name: str) -> Rows:
    """Whatever matrix a caller's function gave, as rows that may share its arrays."""
    block = unwrap_sparse_frame(block)
    if hasattr(block, "to_scipy_sparse"):  # the package `sparse`
        block = block.to_scipy_sparse()
    if not is_sparse(block):
        return dense_numbers(block, name, allow_complex=True)
    indptr, indices, data, (_, n_columns) = sparse_rows(block, name, allow_complex=True)
    if block.format == "coo" and indptr[-1] < block.nnz:  # SciPy has added duplicates, which IncompletePCA must see
        order = np.argsort(block.row, kind="stable")
        indptr = np.searchsorted(block.row[order], np.arange(block.shape[0] + 1))
        indices, data = block.col[order], block.data[order].astype(data.dtype)
    check_range(indices[: indptr[-1]], n_columns, "column", name)
    return csr_rows(indptr, indices[: indptr[-1]], data[: indptr[-1]], n_columns)


def copy_as(rows: Rows, form: Form) -> Rows:
    """A writable copy in the given form."""
    if isinstance(rows, np.ndarray):
        dense = np.array(rows, form.dtype, order="C")
        return scipy.sparse.csr_array(dense) if form.is_sparse else dense
    copied = csr_rows(rows.indptr, rows.indices.copy(), rows.data.astype(form.dtype), form.n_columns)
    return copied if form.is_sparse else copied.toarray()


def tidy_copy(rows: Rows) -> Rows:
    """Rows that a caller may change in place, sorted and with duplicates added up.

    A source marks as read-only whatever it keeps, so other arrays need no copy.
    """
    arrays = [rows] if isinstance(rows, np.ndarray) else [rows.indptr, rows.indices, rows.data]
    if not all(array.flags.writeable for array in arrays):
        rows = copy_as(rows, Form.of(rows))
    if isinstance(rows, np.ndarray) or rows.has_canonical_format:
        return rows
    dtype, rows.data = rows.dtype, rows.data.astype(result_dtype(rows.dtype), copy=False)
    rows.sum_duplicates()
    if dtype != rows.dtype and np.array_equal(narrowed := rows.data.astype(dtype), rows.data):  # no sum wraps around
        rows.data = narrowed
    return rows
