"""What a fitted model says of rows with gaps: their scores, and their unknown entries."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._incomplete import fold_in
from dimfold._incomplete.centring import Frame, centred_block
from dimfold._incomplete.observed import flattened, row_numbers
from dimfold._kernels.jit import kernel, read_only
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.seam import Matrix

_HIDDEN_SHARE = 0.2


@kernel
def _dot_pairs(left: Any, right: Any, steps: Any, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """``right`` is flat, with the given steps from one row to the next and from one number to the next."""
    for pair in range(len(out)):
        row, start, total = np.uintp(rows[pair]), columns[pair] * steps[0], 0.0
        for c in range(left.shape[1]):
            total += left[row, c] * right[np.uintp(start + c * steps[1])]
        out[pair] = total


def dot_pairs(left: np.ndarray, right: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """``(left @ right.T)[rows, columns]``, without the product."""
    right, out = right if right.flags.forc else right.copy(), np.empty(len(rows))
    steps = tuple(stride // right.itemsize for stride in right.strides)
    rows, columns = (read_only(np.ascontiguousarray(positions, np.intp)) for positions in (rows, columns))
    _dot_pairs(left, read_only(right.ravel("K")), steps, rows, columns, out)
    return out


def _is_hidden(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A hash of the position alone, so that neither storage nor threads change which entries are hidden."""
    bits = (rows.astype(np.uint64) << np.uint64(32)) + columns.astype(np.uint64) + np.uint64(1)
    for _ in range(3):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
    return bits < np.uint64(_HIDDEN_SHARE * 2**64)


def _known_entries(block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if not isinstance(block, SparseBlock):
        rows, columns = np.nonzero(~np.isnan(block))
        return rows, columns, block[rows, columns]
    values = flattened(block)[2]
    known = np.flatnonzero(~np.isnan(values))
    return row_numbers(block)[known], block.indices[block.entries][known], values[known]


def split_entries(block: Block, first_row: int) -> tuple[SparseBlock, tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The block without a fixed share of its known entries, and the rows, columns and values of those."""
    rows, columns, values = _known_entries(block)
    is_hidden = _is_hidden(rows + first_row, columns)
    hidden, shown = np.flatnonzero(is_hidden), np.flatnonzero(~is_hidden)
    indptr = np.searchsorted(rows[shown], np.arange(block.shape[0] + 1))
    rest = SparseBlock.of(indptr, columns[shown], values[shown], block.shape[1])
    return rest, (rows[hidden], columns[hidden], values[hidden])


class Predictor(NamedTuple):
    """A view of a fitted model. Rows are folded in with ``factors``, the basis in which the priors hold."""

    frame: Frame
    factors: np.ndarray
    ridge: np.ndarray
    to_scores: np.ndarray
    components: np.ndarray
    mean: np.ndarray

    def _scores(self, block: Block) -> np.ndarray:
        rows = centred_block(self.frame, len(self.factors), np.float64, block)
        with np.errstate(over="ignore", invalid="ignore"):
            scores = fold_in.fold_in(self.factors, self.ridge, rows) @ self.to_scores
        if not np.isfinite(scores).all():
            raise ValueError("The scores of X overflow: its values are far beyond those seen in fit. Check its units.")
        return scores

    def _entries(self, block: Block, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return dot_pairs(self._scores(block), self.components.T, rows, columns) + self.mean[columns]

    def _options(self, matrix: Matrix, entry_bytes: int = 20) -> dict[str, Any]:
        matrix.job.use_blas()
        return fold_in.pass_options(matrix, len(self.components) + 1, entry_bytes)

    def transform(self, matrix: Matrix, out: np.ndarray | None) -> np.ndarray:
        def fill(scores: np.ndarray, block: Block, _: int) -> None:
            scores[:] = self._scores(block)

        return matrix.map(fill, len(self.components), matrix.dtype, out=out, **self._options(matrix))

    def impute(self, matrix: Matrix, out: np.ndarray | None) -> np.ndarray:
        def fill(filled: np.ndarray, block: Block, _: int) -> None:
            np.matmul(self._scores(block).astype(filled.dtype), components, out=filled)
            filled += self.mean
            if isinstance(block, SparseBlock):
                rows, columns, values = _known_entries(block)
                filled[rows, columns] = values
            else:
                np.copyto(filled, block, where=~np.isnan(block))

        components, options = self.components.astype(matrix.dtype, copy=False), self._options(matrix, 50)
        options["cost"] += math.prod(matrix.shape) / max(1, matrix.n_entries)
        return matrix.map(fill, matrix.shape[1], matrix.dtype, out=out, **options)

    def predict_entries(self, matrix: Matrix, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Only the rows that are asked about are folded in."""
        order = np.argsort(rows, kind="stable")
        sorted_rows, predictions = rows[order], np.empty(len(rows), matrix.dtype)

        def predict(_: object, block: Block, first_row: int) -> None:
            first, end = np.searchsorted(sorted_rows, [first_row, first_row + block.shape[0]])
            if first < end:
                wanted = sorted_rows[first:end] - first_row
                is_new = np.diff(wanted, prepend=-1) > 0
                if is_new.sum() < block.shape[0] / 2:
                    block, wanted = take_rows(block, wanted[is_new]), is_new.cumsum() - 1
                predictions[order[first:end]] = self._entries(block, wanted, columns[order[first:end]])

        matrix.reduce(predict, int, **self._options(matrix))
        return predictions

    def held_out_error(self, matrix: Matrix) -> float:
        """The RMSE on a fixed share of the entries, as predicted from the rest of their rows."""

        def add(sums: np.ndarray, block: Block, first_row: int) -> None:
            shown, (rows, columns, values) = split_entries(block, first_row)
            errors = (self._entries(shown, rows, columns) - values) * self.frame.unit
            sums += (errors @ errors, len(errors))

        squares, count = matrix.reduce(add, partial(np.zeros, 2), **self._options(matrix, 100))
        if not count:
            raise ValueError(f"X has too few observed entries for score to hide {_HIDDEN_SHARE:.0%}. Pass more rows.")
        return math.sqrt(squares / count) / self.frame.unit


def take_rows(block: Block, rows: np.ndarray) -> Block:
    if not isinstance(block, SparseBlock):
        return block[rows]
    starts, lengths = block.indptr[rows], block.indptr[rows + 1] - block.indptr[rows]
    indptr = np.concatenate([[0], lengths.cumsum()])
    entries = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], lengths)
    return SparseBlock.of(indptr, block.indices[entries], block.data[entries], block.shape[1])
