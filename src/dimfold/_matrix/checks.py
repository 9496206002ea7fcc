"""From whatever the caller holds in memory to a checked block, which kernels can trust."""

import copy
import sys
from bisect import bisect_left
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np
import scipy.sparse

from dimfold._kernels import simd
from dimfold._kernels.jit import kernel, read_only
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import (
    DENSE_BLOCK_ENTRIES,
    IN_PLACE_BLOCK_ENTRIES,
    Block,
    SparseBlock,
    as_reals,
    count_entries,
    result_dtype,
    split_rows,
)
from dimfold._matrix.sorting import sorted_rows
from dimfold._matrix.transposing import transposed_rows

_LANES = simd.lanes(32)
_INT32 = np.dtype(np.int32)
_CSC = (scipy.sparse.csc_array, scipy.sparse.csc_matrix)
_NAN_ADVICE = (
    "If it marks an unknown value, use dimfold.IncompletePCA, which fits the observed entries only; "
    "otherwise fill it in or drop the row."
)


def checked_block(
    X: Any,
    job: Job,
    *,
    name: str = "X",
    first_row: int = 0,
    allow_complex: bool = False,
    canonical: bool = True,
    finite: bool = True,
) -> Block:
    """``X`` as a block of finite numbers, in place where possible. ``first_row`` numbers the rows in messages.

    With ``canonical=False``, sparse rows may keep their duplicates: a product does not mind. With
    ``finite=False``, NaN and infinity may get through.
    """
    if not scipy.sparse.issparse(X):
        array = dense_numbers(X, name, allow_complex)
        if finite:
            _check_dense_values(array, job, name, first_row)
        return array
    block = sparse_rows(X, name, allow_complex, job)
    if not _check_entries(block, job, name, first_row, finite) and canonical and _has_duplicates(block, job):
        job.require(count_entries(block) * (8 + block.indices.itemsize), f"Adding up the duplicate entries of {name}")
        block = sorted_rows(block)
        _check_entries(block, job, name, first_row)  # a sum of duplicates can overflow
    return block


def sound_columns(X: Any, job: Job, allow_complex: bool, canonical: bool, finite: bool) -> SparseBlock | None:
    """The transpose of a CSC matrix, in place. Anything else, duplicates and faults are for ``checked_block``."""
    if not isinstance(X, _CSC):
        return None
    try:
        columns = _as_stored(X, "X", allow_complex)
        is_tidy = _check_entries(columns, job, "X", 0, finite)
    except (TypeError, ValueError):
        return None
    return columns if is_tidy or not (canonical and _has_duplicates(columns, job)) else None


def _check_shape_and_type(X: Any, name: str, allow_complex: bool) -> None:
    kind = X.dtype.kind
    if X.ndim != 2:
        advice = " Reshape your data: reshape(1, -1) makes one sample, reshape(-1, 1) one feature." * (X.ndim < 2)
        raise ValueError(f"{name} must be a 2-D matrix with a row for each sample, but it has shape {X.shape}.{advice}")
    if kind == "c" and not allow_complex:
        raise ValueError(f"Complex data not supported here: {name} is {X.dtype}. dimfold.svd and dimfold.eigh take it.")
    if kind not in "biufc":
        raise TypeError(f"{name} must hold numbers, not {X.dtype}. Convert it, or drop the columns that hold labels.")


def dense_numbers(X: Any, name: str = "X", allow_complex: bool = False) -> np.ndarray:
    """``X`` as a read-only 2-D array of numbers, whose values are still unchecked. What is missing becomes NaN."""
    if isinstance(X, (str, bytes)) or hasattr(X, "__fspath__"):
        raise TypeError(f"{name} must be a matrix, not a path or text. Open a file with dimfold.open_matrix(path).")
    if isinstance(X, np.ma.MaskedArray) and np.ma.is_masked(X):
        X = np.ma.filled(X.astype(result_dtype(X.dtype)), np.nan)
    if is_pandas_frame(X) and not all(isinstance(dtype, np.dtype) for dtype in X.dtypes):
        X = X.astype(object).where(X.notna(), np.nan)
    array = np.asarray(X)
    if array.dtype.kind == "O":
        if array.ndim == 0:
            raise TypeError(f"{name} must be a sparse matrix, an array or a DataFrame, not {type(X).__name__}.")
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} must hold only numbers ({error}). Drop the columns that hold labels.") from None
    _check_shape_and_type(array, name, allow_complex)
    if array.dtype.itemsize > result_dtype(array.dtype).itemsize:  # a long double may overflow float64
        with np.errstate(over="ignore"):
            array = array.astype(result_dtype(array.dtype))
    return read_only(array if array.flags.aligned else array.copy())


def is_pandas_frame(X: Any) -> bool:
    return "pandas" in sys.modules and isinstance(X, sys.modules["pandas"].DataFrame)


def unwrap_sparse_frame(X: Any) -> Any:
    """A DataFrame of sparse columns that omit zeros as a sparse matrix; anything else as it is."""
    if is_pandas_frame(X) and X.shape[1] and all(getattr(dtype, "fill_value", None) == 0 for dtype in X.dtypes):
        return X.sparse.to_coo()
    return X


def _broken(name: str, fault: str) -> NoReturn:
    raise ValueError(f"{name} is not a valid sparse matrix: {fault}. Build it again from its entries.")


def _check_pointers(X: Any, n_major: int, name: str) -> None:
    indptr, indices = X.indptr, X.indices
    if indptr.dtype.kind not in "iu" or indices.dtype.kind not in "iu":
        _broken(name, "indptr and indices must hold integers")
    if indptr.shape != (n_major + 1,) or indptr.item(0) != 0:
        _broken(name, f"indptr must have {n_major + 1} entries and start at 0")
    if 1 in (falls := indptr[1:] < indptr[:-1]).tobytes():  # any() is slow to start
        _broken(name, f"indptr decreases after position {falls.argmax()}")
    if indices.ndim != 1 or indptr.item(-1) > min(len(indices), len(X.data)):
        _broken(name, f"indptr ends at {indptr[-1]}, past the end of indices or data")


def check_range(indices: np.ndarray, limit: int, axis: str, name: str) -> None:
    if len(indices) and not 0 <= (low := indices.min()) <= (high := indices.max()) < limit:
        _broken(name, f"it has the {axis} index {low if low < 0 else high}, outside 0 to {limit - 1}")


def check_structure(X: Any, name: str = "X") -> None:
    """Check the index arrays of a sparse matrix, which SciPy's own conversions trust. Not the column indices of CSR."""
    n_rows, n_columns = X.shape
    if X.format == "csr":
        _check_pointers(X, n_rows, name)
    elif X.format == "csc":
        _check_pointers(X, n_columns, name)
        check_range(X.indices[: X.indptr[-1]], n_rows, "row", name)
    elif X.format == "bsr":
        _check_pointers(X, n_rows // X.blocksize[0], name)
        check_range(X.indices[: X.indptr[-1]], n_columns // X.blocksize[1], "block column", name)
    elif X.format == "coo":
        if not len(X.row) == len(X.col) == len(X.data):
            _broken(name, "row, col and data differ in length")
        check_range(X.row, n_rows, "row", name)
        check_range(X.col, n_columns, "column", name)


def _as_stored(X: Any, name: str, allow_complex: bool) -> SparseBlock:
    """The columns of a CSC matrix, or the rows of any other."""
    _check_shape_and_type(X, name, allow_complex)
    check_structure(X, name)
    layout, dtype = X.format, X.dtype
    wide_enough = result_dtype(dtype)
    usable = dtype == wide_enough or (dtype.kind in "biu" and dtype.isnative)
    if layout not in ("csr", "csc"):
        # Converting adds duplicates, which must not wrap around in a small integer type.
        if layout in ("coo", "bsr") and dtype != wide_enough:
            X = copy.copy(X)
            X.data = X.data.astype(wide_enough)
        X = X.tocsr()
    data = X.data if usable else X.data.astype(wide_enough, copy=False)
    indptr, indices = X.indptr, X.indices
    if not indptr.dtype == indices.dtype == _INT32:
        indptr, indices = indptr.astype(np.int64, copy=False), indices.astype(np.int64, copy=False)
    return SparseBlock.of(indptr, indices, data, X.shape[layout != "csc"])


def sparse_rows(X: Any, name: str = "X", allow_complex: bool = False, job: Job | None = None) -> SparseBlock:
    """A SciPy matrix as CSR arrays with a sound ``indptr``. Column indices and values are still unchecked."""
    block = _as_stored(X, name, allow_complex)
    return transposed_rows(block, job or Job(n_threads=1)) if X.format == "csc" else block


@kernel
def scan_indices(indptr: np.ndarray, indices: np.ndarray) -> tuple[int, int, int]:
    """The least and the greatest index, and how often an index fails to exceed the one before it in its row."""
    first, end = np.uintp(indptr[0]), np.uintp(indptr[-1])
    low = high = indices[first]
    n_falls = 0
    for entry in range(first + np.uintp(1), end):
        low, high = min(low, indices[entry]), max(high, indices[entry])
        n_falls += indices[entry] <= indices[entry - np.uintp(1)]
    for row in range(1, len(indptr) - 1):  # a fall from one row to the next is in order
        start = np.uintp(indptr[row])
        if first < start < np.uintp(indptr[row + 1]):
            n_falls -= indices[start] <= indices[start - np.uintp(1)]
    return low, high, n_falls


@kernel
def _is_finite(values: np.ndarray) -> bool:
    """Sums ``0 * value``, which is zero for a finite value but NaN for NaN or infinity, so that no loop branches."""
    whole = len(values) - len(values) % len(_LANES)
    total = simd.load_first(values, whole, len(values) - whole, _LANES) * 0
    for at in range(0, whole, len(_LANES)):
        total = simd.multiply_add(0, simd.load(values, at, _LANES), total)
    return simd.total(total) == 0


def _is_plain(values: np.ndarray) -> bool:
    """The kernel reads these in place."""
    return values.flags.forc and values.dtype == result_dtype(values.dtype)


def all_finite(values: np.ndarray) -> bool:
    if values.dtype.kind in "biu":
        return True
    if _is_plain(values):
        return _is_finite(read_only(as_reals(values.ravel("K"))))
    return bool(np.isfinite(values).all())


def refuse_value(value: Any, row: int, column: int, name: str) -> NoReturn:
    found, advice = ("NaN", _NAN_ADVICE) if np.isnan(value) else ("infinity", "Replace it with a finite number.")
    raise ValueError(f"{name} contains {found} at row {row}, column {column}. {advice}")


def _check_entries(block: SparseBlock, job: Job, name: str, first_row: int, finite: bool = True) -> bool:
    """Raise for a bad index or value. Return whether every row is sorted and free of duplicates."""

    def check(offset: int, part: Any) -> bool:
        values = part.data[entries := part.entries]
        if not len(values):
            return True
        low, high, n_falls = scan_indices(part.indptr, part.indices)
        if low < 0 or high >= part.shape[1]:
            check_range(part.indices[entries], part.shape[1], "column", name)
        if finite and not all_finite(values):
            entry = entries.start + np.isfinite(values).argmin()
            row = np.searchsorted(part.indptr, entry, side="right") - 1
            refuse_value(part.data[entry], first_row + offset + int(row), part.indices[entry], name)
        return not n_falls

    if (n_threads := job.threads_for(count_entries(block) / 4)) == 1:
        return check(0, block)
    parts = split_rows(block, n_threads)
    return all(run_parallel(lambda number: check(*parts[number]), len(parts)))


def _first_row_not_finite(rows: np.ndarray) -> int:
    """By halving, because a mask of a large block would take memory."""
    return bisect_left(range(len(rows)), True, key=lambda last: not all_finite(rows[: last + 1]))


def _spoilt_part(rows: np.ndarray, job: Job) -> tuple[int, np.ndarray] | None:
    """The number of its first row, and a run of ``rows`` that is not all finite."""
    n_threads = job.threads_for(rows.size / 8)
    n_parts = max(n_threads, rows.size // (IN_PLACE_BLOCK_ENTRIES if _is_plain(rows) else DENSE_BLOCK_ENTRIES))
    if n_parts == 1:
        return None if all_finite(rows) else (0, rows)
    parts: list[Any] = split_rows(rows, n_parts)

    def search(thread: int) -> Any:
        return next((part for part in parts[thread::n_threads] if not all_finite(part[1])), None)

    return min(filter(None, run_parallel(search, n_threads)), key=itemgetter(0), default=None)


def is_finite_block(block: Block, job: Job) -> bool:
    if isinstance(block, SparseBlock):
        return _spoilt_part(block.data[block.entries, None], job) is None
    return _spoilt_part(block.T if block.flags.fnc else block, job) is None


def _check_dense_values(array: np.ndarray, job: Job, name: str, first_row: int) -> None:
    by_columns = array.flags.fnc
    if spoilt := _spoilt_part(array.T if by_columns else array, job):
        offset, part = spoilt
        major = _first_row_not_finite(part)
        minor = np.isfinite(part[major]).argmin()
        row, column = (minor, offset + major) if by_columns else (offset + major, minor)
        refuse_value(part[major, minor], first_row + row, column, name)


@kernel
def _find_duplicate(indptr: np.ndarray, indices: np.ndarray, last_seen: np.ndarray) -> bool:
    for row in range(1, len(indptr)):
        found = False
        for entry in range(np.uintp(indptr[row - 1]), np.uintp(indptr[row])):
            column = np.uintp(indices[entry])
            found |= last_seen[column] == row
            last_seen[column] = row
        if found:
            return True
    return False


def _has_duplicates(block: SparseBlock, job: Job) -> bool:
    """Whether it may have any. Rows that are only unsorted, as scikit-learn's vectorisers leave them, need no copy."""
    parts: list[Any] = split_rows(block, job.threads_for(count_entries(block) / 2))
    n_marks = len(parts) * block.shape[1]
    if n_marks > 4 * count_entries(block) or not job.fits(n_marks * block.indptr.itemsize):
        return True

    def search(number: int) -> bool:
        _, part = parts[number]
        return _find_duplicate(part.indptr, part.indices, np.zeros(part.shape[1], part.indptr.dtype))

    return any(run_parallel(search, len(parts)))
