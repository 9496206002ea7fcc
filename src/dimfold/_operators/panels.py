"""``A A' V`` in single precision, for a wide matrix whose columns mostly hold a few entries, as in text.

Taken singly, such columns cost more than their entries, and meet the rows of V at random. So a copy is cut into panels
of adjacent columns. Each panel lists its entries by row, with their column within the panel. A product then needs no
loop over columns and reads V in order, while the panel's part of ``A' V`` stays in the cache.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel, read_only
from dimfold._kernels.threads import run_parallel
from dimfold._lazy import lazy_property
from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.transposing import plan_sort
from dimfold._operators.matrix import MatrixOperator, entry_cost
from dimfold._operators.products import STEP_WIDTHS
from dimfold._operators.rank_one import add_into

_LONG_COLUMN, _FEWEST_ROWS = 32, 10_000
_LONG_ROW = 400  # its sum would lose too many digits
_WIDEST_PANEL = 4096
# A row's entries in one panel wait for each other's sums, so there should be no more than this.
_ENTRIES_OF_A_ROW = 2


@kernel
def _place(rows: Any, first_row: int, weights: Any, shift: int, places: Any, panels: Any) -> None:
    (indptr, indices, data), (row_numbers, columns, values) = rows, panels
    for row in range(len(indptr) - 1):
        for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
            column = indices[entry]
            place = np.uintp(places[np.uintp(column >> shift)])
            row_numbers[place], columns[place] = first_row + row, column & ((1 << shift) - 1)
            values[place] = data[entry] if weights is None else data[entry] * weights[np.uintp(column)]
            places[np.uintp(column >> shift)] += 1


@kernel(inline=True)
def _add_entries(entries: Any, values: Any, source: Any, sources: Any, target: Any, targets: Any, like: Any) -> None:
    for entry in range(np.uintp(entries[0]), np.uintp(entries[1])):
        at, run = np.intp(targets[entry]) * len(like), simd.load(source, np.intp(sources[entry]) * len(like), like)
        simd.store(target, at, simd.multiply_add(values[entry], run, simd.load(target, at, like)))


@kernel
def _add_gram(starts: Any, rows: Any, values: Any, columns: Any, V: Any, W: Any, scores: Any, like: Any) -> None:
    # Rounding grows with the length of a sum, so a panel that has very long columns is summed in stretches.
    total, part, stretch = scores[0], scores[1], 8 * scores.shape[1]
    for panel in range(len(starts) - 1):
        first, end = starts[panel], starts[panel + 1]
        for at in range(0, total.size, len(like)):
            simd.store(total, at, simd.splat(0.0, like))
        for start in range(first, end, stretch):
            entries = (start, min(start + stretch, end))
            _add_entries(entries, values, V, rows, total if start == first else part, columns, like)
            for at in range(0, 0 if start == first else total.size, len(like)):
                simd.store(total, at, simd.load(total, at, like) + simd.load(part, at, like))
                simd.store(part, at, simd.splat(0.0, like))
        _add_entries((first, end), values, total, columns, W, rows, like)


def _add_panels(columns: np.ndarray, n_columns: int, V: np.ndarray, W: np.ndarray, panels: SparseBlock, _: int) -> None:
    scores = aligned_zeros((2, n_columns, V.shape[1]), V.dtype)
    _add_gram(*panels[:3], columns, V, W, scores, simd.lanes(V.shape[1]))


class PanelledColumns(MatrixOperator):
    """It makes its copy at the first product that can use it."""

    def __init__(self, columns: Matrix, rows: SparseBlock, weights: np.ndarray | None) -> None:
        super().__init__(columns, single=True)
        self._rows, self._weights = rows, weights
        suitable = _ENTRIES_OF_A_ROW * math.prod(rows.shape) // max(1, columns.n_entries)
        self._shift = min(max(suitable, 16), _WIDEST_PANEL).bit_length() - 1

    @lazy_property
    def _panels(self) -> tuple[InMemory, np.ndarray]:
        """As a matrix with a row for each panel, and the column of each of its entries."""
        parts, places, starts = plan_sort(self._rows, self.job, self._shift)
        rows, columns, values = copy = tuple(np.empty(starts[-1], t) for t in (starts.dtype, np.uint16, np.float32))

        def place(part: int) -> None:
            _place(parts[part][1][:3], parts[part][0], self._weights, self._shift, places[part], copy)

        run_parallel(place, len(parts))
        return InMemory(SparseBlock.of(starts, rows, values, self._rows.shape[0]), self.job), columns

    def gram(self, V: np.ndarray) -> np.ndarray:
        if V.dtype != np.float32 or V.shape[1] not in STEP_WIDTHS:
            return super().gram(V)
        panels, columns = self._panels
        self.matrix.n_passes += 1
        function = partial(_add_panels, columns, 1 << self._shift, read_only(self._working(V)))
        start, cost = partial(aligned_zeros, V.shape, V.dtype), 2 * entry_cost(self.matrix, V.shape[1])
        return panels.reduce(function, start, partial(add_into, self.job), cost=cost, memory=V.nbytes)


def single_precision_columns(columns: Matrix, rows: SparseBlock, weights: Any, k: int) -> MatrixOperator:
    """The operator of ``columns``, the transpose of ``rows * weights``: in panels, if they pay and leave room for k."""
    job, (n_rows, n_columns) = columns.job, rows.shape
    is_short = columns.n_entries < min(_LONG_COLUMN * n_columns, _LONG_ROW * n_rows)
    pays = is_short and n_rows >= _FEWEST_ROWS and columns.dtype.kind == "f"
    n_bytes = columns.n_entries * (rows.indices.itemsize + 6)
    if not (pays and job.fits(4 * n_bytes + 8 * (4 * k + 100) * n_rows + 8 * k * n_columns)):
        return MatrixOperator(columns, single=True)
    job.hold(n_bytes, "A copy in panels")
    return PanelledColumns(columns, rows, weights)
