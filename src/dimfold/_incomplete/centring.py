"""The observations as the solvers see them: sparse, less their column's mean, at most 1 in size, in no empty column."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._incomplete.observed import block_options, flattened
from dimfold._kernels import simd
from dimfold._kernels.jit import kernel, read_only
from dimfold._matrix.blocks import Block, SparseBlock, index_dtype
from dimfold._matrix.prepared import Prepared
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.statistics import column_moments

_SUMS = simd.lanes(4)


class Frame(NamedTuple):
    """An entry x of column j becomes ``(x - means[j]) * unit`` in column ``places[j]``, or is dropped if that is -1."""

    means: np.ndarray
    unit: float
    places: np.ndarray


class Observations(NamedTuple):
    """A centred matrix. The arrays have one number for each of its columns."""

    matrix: Matrix
    frame: Frame
    n_rows: int
    """That hold an observation. The others play no part."""
    counts: np.ndarray
    squares: np.ndarray
    """Sums of squares."""
    levels: np.ndarray
    """The means that were subtracted, in the matrix's unit and from a common origin."""

    @property
    def variance(self) -> float:
        return float(self.squares.sum() / self.counts.sum())


@kernel
def _measure(indptr: np.ndarray, indices: Any, values: np.ndarray, sums: np.ndarray, row_counts: np.ndarray) -> None:
    """Each column has four ``sums``: its count, its total, its greatest value and minus its least."""
    is_total = simd.lane_numbers(_SUMS) < 2
    for row in range(len(indptr) - 1):
        first, count = np.uintp(indptr[row]), 0
        for entry in range(first, np.uintp(indptr[row + 1])):  # without a branch: NaN comes at random
            value = simd.splat(np.float64(values[entry]), _SUMS)
            at = 4 * np.intp(entry - first if indices is None else np.uintp(indices[entry]))
            old = simd.load(sums, at, _SUMS)
            terms = simd.with_lane(simd.with_lane(value, 0, 1.0), 3, -np.float64(values[entry]))
            totals = old + simd.select(value == value, terms, 0)
            simd.store(sums, at, simd.select(is_total, totals, simd.select(terms > old, terms, old)))
            count += values[entry] == values[entry]
        row_counts[row] = count


@kernel
def _centre(
    indptr: np.ndarray, indices: Any, values: np.ndarray, frame: Any, span: Any, columns: Any, out: np.ndarray
) -> None:
    """Write the known entries to that ``span`` of ``out``, and of ``columns`` unless it is None.

    ``indptr`` is overwritten with where each row has gone. To spare a branch, an unknown entry is written too, where
    the next will replace it.
    """
    means, unit, places = frame
    at, limit = np.uintp(span[0]), np.uintp(span[1])
    for row in range(len(indptr) - 1):
        first, end = np.uintp(indptr[row]), np.uintp(indptr[row + 1])
        indptr[row] = at
        for entry in range(first, end):
            if at < limit:
                column = entry - first if indices is None else np.uintp(indices[entry])
                value, place = values[entry], places[column]
                out[at] = (value - means[column]) * unit
                if columns is not None:
                    columns[at] = place
                at += np.uintp((value == value) & (place >= 0))
    indptr[len(indptr) - 1] = at


def _for_kernel(frame: Frame) -> tuple[np.ndarray, float, np.ndarray]:
    return read_only(frame.means), float(frame.unit), read_only(frame.places)


def centred_block(frame: Frame, n_columns: int, dtype: Any, block: Block) -> SparseBlock:
    indptr, indices, values = flattened(block)
    columns, out = np.empty(len(values), np.int32), np.empty(len(values), dtype)
    _centre(indptr, indices, values, _for_kernel(frame), (0, len(out)), columns, out)
    return SparseBlock.of(indptr.astype(np.int32), columns, out, n_columns)


def _no_sums(n_columns: int) -> np.ndarray:
    return np.tile([0, 0, -np.inf, -np.inf], (n_columns, 1))


def _merge_sums(sums: np.ndarray, more: np.ndarray) -> np.ndarray:
    sums[:, :2] += more[:, :2]
    np.maximum(sums[:, 2:], more[:, 2:], out=sums[:, 2:])
    return sums


class Recomputed(Prepared):
    """A sparse matrix made at each pass from the blocks of ``inner``, with ``entry_bytes`` for each entry."""

    def __init__(self, inner: Matrix, make: Any, n_columns: int, n_entries: int, entry_bytes: int) -> None:
        super().__init__(inner, make, n_columns)
        self.is_sparse, self.n_entries, self._entry_bytes = True, n_entries, entry_bytes

    def _forward(self, function: Any, max_entries: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        options |= block_options(self._inner, self._entry_bytes, options.get("memory", 0), max_entries)
        return super()._forward(function, **options)


def _centred_matrix(raw: Matrix, frame: Frame, n_columns: int, indptr: np.ndarray, reserve: int) -> Matrix:
    """A copy if ``raw`` is in memory and ample room remains; otherwise each block is centred as it is read."""
    n_entries = int(indptr[-1])
    block: Any = raw.block if isinstance(raw, InMemory) else None
    keeps_places = isinstance(block, SparseBlock) and (raw.n_entries, raw.shape[1]) == (n_entries, n_columns)
    shares_indices = keeps_places and block.indices.dtype == np.int32
    n_bytes = n_entries * (raw.dtype.itemsize + (0 if shares_indices else 4))
    if block is None or not raw.job.fits(n_bytes + 2 * reserve):
        return Recomputed(raw, partial(centred_block, frame, n_columns, raw.dtype), n_columns, n_entries, 20)

    raw.job.hold(n_bytes, "Centring the observations")
    columns, values = None if shares_indices else np.empty(n_entries, np.int32), np.empty(n_entries, raw.dtype)

    def centre(_: object, rows: Block, first_row: int) -> None:
        span = (int(indptr[first_row]), int(indptr[first_row + rows.shape[0]]))
        _centre(*flattened(rows), _for_kernel(frame), span, columns, values)

    raw.reduce(centre, int, **block_options(raw, 8))
    indptr = indptr.astype(index_dtype(n_entries))
    return InMemory(SparseBlock.of(indptr, block.indices if columns is None else columns, values, n_columns), raw.job)


def centred(raw: Matrix, fit_memory: Callable[[int], int]) -> Observations:
    """``fit_memory(n)`` is the least that the fit will need if n columns hold observations."""
    (n_rows, n_columns), job = raw.shape, raw.job
    n_bytes, purpose = 12 * n_rows + 80 * n_columns, f"Fitting a {n_rows:,} x {n_columns:,} matrix"
    if not job.fits(n_bytes + (measuring := 32 * n_columns + 100_000)):  # name a figure that suffices to the end
        job.require(n_bytes + max(measuring, fit_memory(min(n_columns, raw.n_entries))), purpose)
    job.hold(n_bytes, purpose)
    indptr = np.zeros(n_rows + 1, np.int64)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = raw.reduce(
            lambda sums, block, _, row_counts: _measure(*flattened(block), sums, row_counts),
            partial(_no_sums, n_columns),
            _merge_sums,
            sides=(indptr[1:],),
            **block_options(raw, 8, 32 * n_columns),
        )
        used = np.flatnonzero(sums[:, 0])
        counts, totals, greatest, minus_least = sums[used].T
        widest = np.max(greatest + minus_least, initial=0)
        if not len(used):
            raise ValueError("X has no observed entries: all are NaN, or none is stored. There is nothing to fit.")
        if not (np.isfinite(widest) and np.isfinite(totals).all()):
            raise ValueError("The sum of a column overflows float64. Divide the matrix by a large constant first.")
        means, places = np.zeros(n_columns), np.full(n_columns, -1, np.int32)
        means[used] = np.clip(totals / counts, -minus_least, greatest)  # exact for a constant column
        places[used] = np.arange(len(used))
        frame = Frame(means, 1 / max(float(widest), 1e-300) if widest else 1.0, places)
        levels = np.clip((means[used] - np.median(means[used])) * frame.unit, -1e15, 1e15)

    job.require(reserve := fit_memory(len(used)), purpose)
    n_used_rows = np.count_nonzero(indptr)
    matrix = _centred_matrix(raw, frame, len(used), np.cumsum(indptr, out=indptr), reserve)
    return Observations(matrix, frame, int(n_used_rows), counts, column_moments(matrix).spread ** 2, levels)
