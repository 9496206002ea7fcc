"""Row blocks: the pieces of a matrix that functions are applied to."""

import functools
import itertools
from bisect import bisect_left
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse

from dimfold._kernels.jit import read_only

# Functions may copy a dense block, and often read it twice, so it should stay in the cache.
DENSE_BLOCK_ENTRIES = 1 << 17
# One that a kernel reads once and in place need only be brief.
IN_PLACE_BLOCK_ENTRIES = 1 << 23
# The CPU mostly fails to foresee where a sparse row ends, which costs as much as this many entries.
_ROW_WEIGHT = 6
_PARTS: dict[int, np.dtype] = {8: np.dtype(np.float32), 16: np.dtype(np.float64)}


class SparseBlock(NamedTuple):
    """Consecutive CSR rows, as read-only contiguous arrays.

    Row i is ``data[indptr[i]:indptr[i + 1]]``. ``indptr`` need not start at 0, so that slicing copies nothing.
    ``data`` keeps the caller's type, bool and integers included.
    """

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def of(cls, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_columns: int) -> "SparseBlock":
        indptr = read_only(np.ascontiguousarray(indptr))
        indices, data = read_only(np.ascontiguousarray(indices)), read_only(np.ascontiguousarray(data))
        return cls(indptr, indices, data, (len(indptr) - 1, int(n_columns)))

    @property
    def entries(self) -> slice:
        """The part of ``indices`` and ``data`` that belongs to these rows."""
        return slice(self.indptr.item(0), self.indptr.item(-1))

    def trimmed(self) -> "SparseBlock":
        """The same rows with nothing else in ``indices`` and ``data``."""
        entries = self.entries
        return SparseBlock.of(self.indptr - self.indptr[0], self.indices[entries], self.data[entries], self.shape[1])

    def tocsr(self) -> Any:
        """A ``csr_array`` that shares the read-only arrays."""
        indptr, indices, data, (_, n_columns) = self.trimmed()
        return csr_view(indptr, indices, data, n_columns, np.result_type(indptr, indices, index_dtype(max(self.shape))))


# A dense block is a 2-D array with any strides.
Block: TypeAlias = SparseBlock | np.ndarray


def csr_view(indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, n_columns: int, index_type: np.dtype) -> Any:
    """The arrays are assigned, because the constructor would copy a small view of a large array."""
    rows = scipy.sparse.csr_array((len(indptr) - 1, n_columns), dtype=data.dtype)
    rows.indptr, rows.indices = indptr.astype(index_type, copy=False), indices.astype(index_type, copy=False)
    rows.data = data
    return rows


@functools.lru_cache
def result_dtype(dtype: np.dtype) -> np.dtype:
    """The type of results for input of ``dtype``: single precision stays single, all else becomes double."""
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype.itemsize == 8 else np.complex128)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize == 4 else np.float64)


def index_dtype(largest: int) -> np.dtype:
    return np.dtype(np.int32 if largest < 2**31 else np.int64)


def single_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.complex64 if dtype.kind == "c" else np.float32)


def as_reals(array: np.ndarray) -> np.ndarray:
    """Complex numbers as pairs along the last axis, which is contiguous."""
    return array.view(_PARTS[array.itemsize]) if array.dtype.kind == "c" else array


def count_entries(block: Block) -> int:
    return block.indptr.item(-1) - block.indptr.item(0) if isinstance(block, SparseBlock) else block.size


def slice_rows(block: Block, first: int, end: int) -> Block:
    if isinstance(block, SparseBlock):
        return SparseBlock(block.indptr[first : end + 1], block.indices, block.data, (end - first, block.shape[1]))
    return block[first:end]


def weight(block: Block) -> int:
    """The time that a pass over ``block`` takes, in entries."""
    return count_entries(block) + block.shape[0] * (_ROW_WEIGHT if isinstance(block, SparseBlock) else 1)


def split_rows(block: Block, n_parts: int) -> list[tuple[int, Block]]:
    """Cut into at most ``n_parts`` (first row, block) pairs of about equal ``weight``."""
    n_rows = block.shape[0]
    if n_parts <= 1 or n_rows <= 1:
        return [(0, block)]
    if isinstance(block, SparseBlock):
        pointer, total = block.indptr.item, weight(block)
        targets = (pointer(0) + total * part // n_parts for part in range(1, n_parts))
        cuts = (bisect_left(range(n_rows), at, key=lambda row: pointer(row) + _ROW_WEIGHT * row) for at in targets)
    else:
        cuts = (n_rows * part // n_parts for part in range(1, n_parts))
    bounds = sorted({0, *cuts, n_rows})
    return [(first, slice_rows(block, first, end)) for first, end in itertools.pairwise(bounds)]
