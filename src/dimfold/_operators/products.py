"""Products of one row block with a block of vectors: CSR kernels, and BLAS for dense rows.

Layout: a block of vectors is C-contiguous with one vector a column, so each stored entry meets one run of adjacent
numbers. Kernels see complex vectors as (real, imaginary) pairs, and take ``len(like)`` numbers of a run at a time.

These kernels wait on memory, not on arithmetic. The CPU stops reading ahead in the matrix while it scatters, so they
ask for the coming rows themselves. Where the vectors are too large for the cache (``far``), they also ask for the runs
that they will need next.

Rounding an entry to single precision costs as much as using it, unless four are rounded together (``rounds``). Where
nothing is rounded that argument is None, not False, so that Numba does not compile the loop.
"""

import functools
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import CACHE_BYTES
from dimfold._kernels.arrays import stack_array
from dimfold._kernels.jit import kernel, read_only
from dimfold._matrix.blocks import Block, SparseBlock, as_reals, count_entries
from dimfold._operators import dense

# In entries. On a loaded server a line takes several hundred nanoseconds to arrive, and an entry about one to use.
_ROWS_AHEAD, _RUNS_AHEAD = 1024, 160
SHORT_ROW, LONG_ROW = 20, 64
_GROUP_ENTRIES, _GROUP_NUMBERS = 100_000, 8192
_FEWEST_LANES = 4
# A few scores of a Fortran array are running sums, in the kernel and in OpenBLAS with AVX-512. Longer ones lose digits.
_MOST_SINGLE_COLUMNS = 1024
STEP_WIDTHS = (4, 8, 16)
"""The usual blocks of a Lanczos step. A row of one is a single SIMD vector."""


@kernel(inline=True)
def _fetch_rows(indices: Any, data: Any, first: int, end: int) -> None:
    for entry in range(max(first + _ROWS_AHEAD, end), end + _ROWS_AHEAD, 16):
        simd.prefetch(indices, entry)
        simd.prefetch(data, entry)
        simd.prefetch(data, entry + 8)


@kernel(inline=True)
def _fetch_run(array: Any, indices: Any, entry: int, column: int, n: Any, like: Any) -> None:
    """``n`` numbers, which may straddle cache lines, or for None a whole, aligned vector."""
    at, line = np.intp(indices[np.uintp(entry + _RUNS_AHEAD)]) * array.shape[1] + column, simd.per_cache_line(array)
    if n is None or len(like) <= line:
        for lane in range(0, len(like), line):
            simd.prefetch(array, at + lane)
    else:
        for lane in range(0, len(like) // 2, line):
            simd.prefetch(array, at + lane)
            simd.prefetch(array, at + n - len(like) // 2 + lane)
        simd.prefetch(array, at + n - 1)


@kernel(inline=True)
def _load_run(array: Any, at: int, n: int, like: Any) -> Any:
    """Only the narrowest vector can be less than half full, and needs a mask."""
    return simd.load_first(array, at, n, like) if len(like) == _FEWEST_LANES else simd.load_ends(array, at, n, like)


@kernel(inline=True)
def _store_run(array: Any, at: int, n: int, run: Any, like: Any) -> None:
    if len(like) == _FEWEST_LANES and n < len(like):
        simd.store_first(array, at, n, run)
    else:
        simd.store_ends(array, at, n, run)


@kernel(inline=True)
def _accumulate(data: Any, value: Any, run: Any, total: Any, other: Any, like: Any) -> Any:
    """Add ``value * run`` to two sums: by turns, so that neither waits for its last term, or by complex parts."""
    real, imaginary = simd.parts(value)
    if simd.is_complex(data):
        return simd.multiply_add(real, run, total), simd.multiply_add(imaginary, run, other)
    if len(like) > 16:
        return simd.multiply_add(real, run, total), other
    return other, simd.multiply_add(real, run, total)


@kernel(inline=True)
def _joined(data: Any, total: Any, other: Any) -> Any:
    return simd.multiply_add(1j, other, total) if simd.is_complex(data) else total + other


@kernel(inline=True)
def _next_four(row: Any, entry: int, array: Any, column: int, n: Any, like: Any, fetches: bool) -> Any:
    """The values of four entries, rounded. It also asks for as many coming runs of ``array``."""
    if fetches:
        for step in range(4):
            _fetch_run(array, row[0], entry + step, column, n, like)
    return simd.load_singles(row[1], entry)


@kernel(inline=True)
def _gather_entry(
    row: Any, entry: int, value: Any, weights: Any, V: Any, column: int, n: Any, sums: Any, like: Any
) -> Any:
    index = np.uintp(row[0][np.uintp(entry)])
    at = np.intp(index) * V.shape[1] + column
    run = simd.load(V, at, like) if n is None else _load_run(V, at, n, like)
    return _accumulate(row[1], value if weights is None else value * weights[index], run, sums[0], sums[1], like)


@kernel(inline=True)
def _gather(row: Any, weights: Any, V: Any, column: int, n: Any, total: Any, like: Any, rounds: Any, far: bool) -> Any:
    """``total`` plus a row times columns of ``V``, from ``column`` on: ``n`` of them, or for None a whole vector."""
    indices, data, first, end = row
    sums, fetches = (total, total - total), far & (end + _RUNS_AHEAD <= len(indices))
    middle = first if rounds is None else end - ((end - first) & 3)
    if rounds is not None:
        for entry in range(first, middle, 4):
            values = _next_four(row, entry, V, column, n, like, fetches)
            for step in range(4):
                sums = _gather_entry(row, entry + step, values[step], weights, V, column, n, sums, like)
    for entry in range(middle, end):
        if fetches:
            _fetch_run(V, indices, entry, column, n, like)
        sums = _gather_entry(row, entry, data[np.uintp(entry)], weights, V, column, n, sums, like)
    return _joined(data, *sums)


@kernel(inline=True)
def _scatter_entry(indices: Any, entry: int, value: Any, run: Any, W: Any, column: int) -> None:
    at = np.intp(indices[np.uintp(entry)]) * W.shape[1] + column
    simd.store(W, at, simd.multiply_add(simd.conjugate(value), run, simd.load(W, at, run)))


@kernel(inline=True)
def _scatter(row: Any, run: Any, W: Any, column: int, like: Any, rounds: Any, far: bool) -> None:
    """Add a row's conjugate transpose times ``run`` to ``W``, from ``column`` on."""
    indices, data, first, end = row
    fetches = far & (end + _RUNS_AHEAD <= len(indices))
    middle = first if rounds is None else end - ((end - first) & 3)
    if rounds is not None:
        for entry in range(first, middle, 4):
            values = _next_four(row, entry, W, column, None, like, fetches)
            for step in range(4):
                _scatter_entry(indices, entry + step, values[step], run, W, column)
    for entry in range(middle, end):
        if fetches:
            _fetch_run(W, indices, entry, column, None, like)
        _scatter_entry(indices, entry, data[np.uintp(entry)], run, W, column)


@kernel(inline=True)
def _gather_short(indptr: Any, indices: Any, data: Any, i: int, V: Any, bias: Any, like: Any) -> Any:
    """``_gather`` with the same bits, for a ``V`` of one run. LLVM does not unroll a loop that reads its own end."""
    entry, total = np.uintp(indptr[i]), simd.load(bias, 0, like)
    other = total - total
    while entry < np.uintp(indptr[i + 1]):
        run = simd.load(V, np.intp(indices[entry]) * V.shape[1], total)
        total, other = _accumulate(data, data[entry], run, total, other, like)
        entry += np.uintp(1)
    return _joined(data, total, other)


@kernel
def _multiply_short(indptr: Any, indices: Any, data: Any, V: Any, bias: Any, out: Any, like: Any) -> None:
    for i in range(len(indptr) - 1):
        simd.store(out, i * len(like), _gather_short(indptr, indices, data, i, V, bias, like))


@kernel
def _add_gram_short(indptr: Any, indices: Any, data: Any, V: Any, bias: Any, W: Any, like: Any) -> None:
    total = simd.load(W, V.size, like)
    for i in range(len(indptr) - 1):
        run = _gather_short(indptr, indices, data, i, V, bias, like)
        entry, total = np.uintp(indptr[i]), total + run
        while entry < np.uintp(indptr[i + 1]):
            at = np.intp(indices[entry]) * W.shape[1]
            simd.store(W, at, simd.multiply_add(simd.conjugate(data[entry]), run, simd.load(W, at, like)))
            entry += np.uintp(1)
    simd.store(W, V.size, total)


@kernel
def _csr_multiply(
    indptr: Any, indices: Any, data: Any, weights: Any, V: Any, bias: Any, out: Any, like: Any, rounds: Any, far: bool
) -> None:
    width = out.shape[1]
    for i in range(len(indptr) - 1):
        row = (indices, data, np.intp(indptr[i]), np.intp(indptr[i + 1]))
        _fetch_rows(*row)
        for start in range(0, width, len(like)):
            column = max(0, min(start, width - len(like) // 2))  # a short last run repeats some columns
            n = min(width - column, len(like))
            run = _gather(row, weights, V, column, n, _load_run(bias, column, n, like), like, rounds, far)
            _store_run(out, i * width + column, n, run, like)


@kernel
def _csr_add_adjoint(indptr: Any, indices: Any, data: Any, U: Any, W: Any, like: Any, rounds: Any, far: bool) -> None:
    width = U.shape[1]
    for i in range(len(indptr) - 1):
        row = (indices, data, np.intp(indptr[i]), np.intp(indptr[i + 1]))
        _fetch_rows(*row)
        for column in range(0, width, len(like)):
            run = simd.load_first(U, i * width + column, min(width - column, len(like)), like)
            _scatter(row, run, W, column, like, rounds, far)


@kernel
def _add_gram_of_run(
    indptr: Any, indices: Any, data: Any, V: Any, bias: Any, W: Any, like: Any, rounds: Any, far: bool
) -> None:
    total = simd.load(W, V.size, like)
    for i in range(len(indptr) - 1):
        row = (indices, data, np.intp(indptr[i]), np.intp(indptr[i + 1]))
        run = _gather(row, None, V, 0, None, simd.load(bias, 0, like), like, rounds, far)
        _fetch_rows(*row)
        _scatter(row, run, W, 0, like, rounds, far)
        total += run
    simd.store(W, V.size, total)


@kernel
def _add_gram_of_runs(
    indptr: Any, indices: Any, data: Any, V: Any, bias: Any, W: Any, like: Any, rounds: Any, far: bool
) -> None:
    # Long rows go in groups, so that V and W take turns in the cache. Short ones go singly: the CPU then foresees where
    # a row's second loop ends from its first.
    n_rows, sums, runs = len(indptr) - 1, V.size, stack_array(_GROUP_NUMBERS, V.dtype)
    length = (indptr[-1] - indptr[0]) // max(1, n_rows)
    group = 1 if length < LONG_ROW else max(1, min(_GROUP_ENTRIES // length, _GROUP_NUMBERS // len(like)))
    for top in range(0, n_rows, group):
        bottom = min(top + group, n_rows)
        for column in range(0, V.shape[1], len(like)):
            for i in range(top, bottom):
                row = (indices, data, np.intp(indptr[i]), np.intp(indptr[i + 1]))
                run = _gather(row, None, V, column, None, simd.load(bias, column, like), like, rounds, far)
                _fetch_rows(*row)
                simd.store(runs, (i - top) * len(like), run)
                simd.store(W, sums + column, simd.load(W, sums + column, like) + run)
            for i in range(top, bottom):
                row = (indices, data, np.intp(indptr[i]), np.intp(indptr[i + 1]))
                _scatter(row, simd.load(runs, (i - top) * len(like), like), W, column, like, rounds, far)


@functools.cache
def _lanes_for(n_reals: int, most: int = 16) -> tuple[None, ...]:
    return simd.lanes(min(most, max(_FEWEST_LANES, 1 << (n_reals - 1).bit_length())))


def _is_far(vectors: np.ndarray, run: np.ndarray) -> bool:
    return len(vectors) * run.nbytes > CACHE_BYTES


def _rounds(block: SparseBlock, sums: np.ndarray) -> bool | None:
    return (sums.itemsize == 4 and block.data.dtype.char == "d") or None


def _is_short(block: SparseBlock, V: np.ndarray, bias: np.ndarray, like: tuple[None, ...]) -> bool:
    """Whether the loops over runs and the fetching ahead would cost more than the entries do."""
    is_one_run = len(bias) == len(like) <= STEP_WIDTHS[-1]
    return is_one_run and count_entries(block) < SHORT_ROW * block.shape[0] and not _is_far(V, bias)


@functools.cache
def padded_width(n_vectors: int, dtype: np.dtype) -> int:
    """The columns that a sum over sparse rows must have for ``n_vectors``: a whole number of SIMD vectors."""
    reals = 2 if dtype.kind == "c" else 1
    step = len(_lanes_for(reals * n_vectors)) // reals
    return -(-n_vectors // step) * step


def _stacked(block: np.ndarray, side: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Dense rows and the matching ``side`` as stacks of runs, which NumPy multiplies without taking the GIL back.

    With few vectors, packing is half of BLAS's time, and OpenBLAS skips it for products of up to a million terms.
    """
    (n_rows, n_columns), width = block.shape, side.shape[1]
    run = max(12, min(120_000, 950_000 // width) // n_columns)
    whole = n_rows - n_rows % run if width <= dense.WIDEST else 0
    stacks = [(block[:whole].reshape(-1, run, n_columns), side[:whole].reshape(-1, run, width))] if whole else []
    return stacks + [(block[None, whole:], side[None, whole:])] * (whole < n_rows)


def _multiply_dense(V: np.ndarray, bias: np.ndarray, out: np.ndarray, block: np.ndarray) -> None:
    is_running_sum = V.shape[1] <= dense.WIDEST and not dense.is_by_rows(block)
    if is_running_sum and V.dtype == np.float32 and len(V) > _MOST_SINGLE_COLUMNS:
        out[:], part, no_bias = bias, np.empty_like(out), np.zeros_like(bias)
        for first in range(0, len(V), _MOST_SINGLE_COLUMNS):
            columns = slice(first, first + _MOST_SINGLE_COLUMNS)
            _multiply_dense(V[columns], no_bias, part, block[:, columns])
            out += part
    elif dense.suits(block, V) and out.dtype == V.dtype:
        dense.multiply(V, bias, out, block)
    else:
        for rows, scores in _stacked(block, out):
            np.matmul(rows, V, out=scores)
        if bias.any():
            out += bias.astype(out.dtype)


def multiply(
    V: np.ndarray, bias: np.ndarray, weights: Any, factors: Any, out: np.ndarray, block: Block, _: int
) -> None:
    """``out = (block * weights @ V + bias) * factors``, where ``weights`` and ``factors`` may be None.

    Sparse rows are summed in the type of ``bias``.
    """
    if isinstance(block, SparseBlock):
        V, bias, reals = read_only(as_reals(V)), read_only(as_reals(bias)), as_reals(out)
        like = _lanes_for(reals.shape[1], most=simd.register_bytes())  # eight registers of doubles
        if weights is None and _is_short(block, V, bias, like):
            _multiply_short(*block[:3], V, bias, reals, like)
        else:
            weights = None if weights is None else read_only(weights)
            _csr_multiply(*block[:3], weights, V, bias, reals, like, _rounds(block, bias), _is_far(V, bias))
    else:
        with np.errstate(invalid="ignore"):  # an infinite entry is yet to be reported
            block = block if weights is None else np.multiply(block, weights, out=np.empty(block.shape, block.dtype))
            _multiply_dense(V, bias, out, block)
    if factors is not None:
        with np.errstate(invalid="ignore"):
            out *= factors


def add_adjoint(W: np.ndarray, block: Block, _: int, U: np.ndarray) -> None:
    """``W += block' @ U``. For sparse rows ``W`` is padded."""
    if isinstance(block, SparseBlock):
        U = read_only(as_reals(U))
        _csr_add_adjoint(*block[:3], U, as_reals(W), _lanes_for(U.shape[1]), _rounds(block, U), _is_far(W, W[:1]))
    elif dense.suits(block, U):
        dense.add_adjoint(W, block, U)
    else:
        for rows, factors in _stacked(block, U):
            W += (factors.conj().swapaxes(1, 2) @ rows).sum(axis=0, dtype=W.dtype).conj().T


def add_gram(V: np.ndarray, bias: np.ndarray, W: np.ndarray, block: Block, first_row: int) -> None:
    """With ``T = block @ V + bias``, add ``block' @ T`` to ``W[:-1]`` and the column sums of T to ``W[-1]``.

    Each sparse row is read once, and T never exists. For sparse rows ``V``, ``bias`` and ``W`` are padded. If
    ``bias`` is one SIMD vector, the rows of ``V`` and ``W`` may be longer, and only their starts are used.
    """
    if isinstance(block, SparseBlock):
        V, bias, W = as_reals(V), as_reals(bias), as_reals(W)
        if _is_short(block, V, bias, like := _lanes_for(len(bias))):
            _add_gram_short(*block[:3], V, bias, W, like)
        else:
            is_wide = V.shape[1] == len(bias) >= STEP_WIDTHS[-1]  # and not interleaved
            (_add_gram_of_runs if is_wide else _add_gram_of_run)(
                *block[:3], V, bias, W, like, _rounds(block, V), _is_far(V, bias)
            )
    elif dense.suits(block, V) and dense.is_by_rows(block):
        dense.add_gram(V, bias, W, block)
    else:
        block = block.astype(V.dtype, copy=False)
        T = np.empty((len(block), V.shape[1]), V.dtype)
        multiply(V, bias, None, None, T, block, first_row)
        add_adjoint(W[:-1], block, first_row, T)
        W[-1] += np.ones(len(T), T.dtype) @ T
