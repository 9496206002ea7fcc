"""Sources that call the user's code for their data. It always runs on the thread that called dimfold."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._arguments import check_integer
from dimfold._kernels.job import Job
from dimfold._matrix.checks import check_structure
from dimfold._matrix.inputs import column_names
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.foreign import ForeignBlocks, changed, checksums
from dimfold._matrix.sources.reorder import Transposed
from dimfold._matrix.sources.rows import Form, Reader, Rows, copy_as, count_stored, pieces, row_range

_OPENING_BYTES = 100_000


class _FromBlocks(Source):
    may_stop_early = False

    def __init__(self, make_blocks: Callable[[], Iterable[Any]]) -> None:
        self._make_blocks, self._foreign = make_blocks, ForeignBlocks()
        self._counts = (0, 0)
        self._columns: np.ndarray | None = None
        self._opening: Rows = None
        self.is_measured = False

    def _measured(self) -> "_FromBlocks":
        if not self.is_measured:
            for _ in self.blocks():
                pass
        return self

    @property
    def n_rows(self) -> int:
        return self._measured()._counts[0]

    @property
    def n_entries(self) -> int:
        return self._measured()._counts[1]

    @property
    def form(self) -> Form:
        if self._foreign.form is None and not self.is_measured:
            with contextlib.closing(self._conformed(_OPENING_BYTES)) as blocks:
                next(blocks, None)
        if self._foreign.form is None:
            raise ValueError("make_blocks() gave no rows. It must return a fresh iterator each time it is called.")
        return self._foreign.form

    @property
    def columns(self) -> np.ndarray | None:
        self.form  # noqa: B018 (reads the first block)
        return self._columns

    def _compare_opening(self, rows: Rows) -> None:
        """A look at the first block leaves no checksum, yet it would use up rows of an iterator that is not fresh."""
        if self._opening is None:
            self._opening = copy_as(next(pieces(rows, self.form, _OPENING_BYTES)), self.form)
        count = min(rows.shape[0], self._opening.shape[0])
        if checksums(row_range(rows, 0, count)) != checksums(row_range(self._opening, 0, count)):
            raise changed("it begins with other rows")

    def _conformed(self, n_bytes: int) -> Reader:
        blocks = self._make_blocks()
        if hasattr(blocks, "shape") or not isinstance(blocks, Iterable):
            raise TypeError(f"make_blocks() must return an iterator of row blocks, not {type(blocks).__name__}.")
        is_first = True
        for number, block in enumerate(blocks):
            names = column_names(block)
            if self._foreign.form is None:
                self._columns = names
            elif names is not None and self._columns is not None and not np.array_equal(names, self._columns):
                raise ValueError(f"Block {number} names its columns unlike the first. Give all of them the same order.")
            if not (isinstance(block, list | tuple) and not block):  # as a database cursor ends
                for rows in self._foreign.conform(block, f"Block {number}", n_bytes):
                    if is_first:
                        self._compare_opening(rows)
                    is_first = False
                    yield rows

    def stream(self, job: Job, n_bytes: int) -> Reader:
        n_rows = n_entries = 0
        for rows in self._foreign.unchanged(self._conformed(n_bytes), n_bytes):
            n_rows, n_entries = n_rows + rows.shape[0], n_entries + count_stored(rows)
            yield rows
        self._counts, self.is_measured = (n_rows, n_entries), True


def from_blocks(make_blocks: Callable[[], Iterable[Any]]) -> Source:
    """A source whose rows come from ``make_blocks()``, which returns a fresh iterator of row blocks at each call.

    A block is a sparse matrix, an array, a DataFrame or a list of rows, of any height. A fit reads the blocks once.
    """
    if not callable(make_blocks):
        raise TypeError(
            f"from_blocks takes a function that returns a fresh iterator, not a {type(make_blocks).__name__}, "
            "because the blocks may be needed again. For a list, pass lambda: blocks."
        )
    return _FromBlocks(make_blocks)


class _ColumnsAsRows(Source):
    def __init__(self, get_column: Callable[[int], Any], n_columns: int, length: int) -> None:
        self._get_column, self._n_columns, self._length = get_column, n_columns, length
        self._foreign = ForeignBlocks()
        self._first_count = 0

    def _fetch(self, number: int, n_bytes: int) -> Reader:
        column = self._get_column(number)
        sparse = scipy.sparse.issparse(column)
        column = column if sparse or np.ma.isMaskedArray(column) else np.asarray(column)
        if column.shape not in ((self._length,), (self._length, 1), (1, self._length)):
            raise ValueError(f"Column {number} has shape {column.shape}, but shape promised {self._length} rows.")
        if column.ndim == 1 and sparse:
            column = column.reshape(1, -1)
        elif column.shape != (1, self._length):
            if sparse:
                check_structure(column, f"Column {number}")
            column = column.T if sparse else column.reshape(1, -1)
        return self._foreign.conform(column, f"Column {number}", n_bytes)

    @property
    def n_rows(self) -> int:
        return self._n_columns

    @property
    def form(self) -> Form:
        if self._foreign.form is None:
            with contextlib.closing(self._fetch(0, 1)) as first:
                self._first_count = count_stored(next(first))
        assert self._foreign.form is not None
        return self._foreign.form

    @property
    def n_entries(self) -> int:
        return self._n_columns * (self._first_count if self.is_sparse else self._length)

    def stream(self, job: Job, n_bytes: int) -> Reader:
        job.require(4 * max(0, self.n_entries // self._n_columns * self.form.entry_bytes - n_bytes), "One column")
        columns = (rows for number in range(self._n_columns) for rows in self._fetch(number, n_bytes))
        return self._foreign.unchanged(columns, n_bytes)


def from_columns(get_column: Callable[[int], Any], shape: tuple[int, int]) -> Source:
    """A source of the given ``shape`` whose column j is ``get_column(j)``, a dense or sparse vector.

    A fit fetches each column once (column 0 twice, to learn the type), and sorts them into rows on a scratch file.
    """
    if not callable(get_column):
        raise TypeError(f"from_columns takes a function that returns column j, not a {type(get_column).__name__}.")
    if np.shape(shape) != (2,):
        raise TypeError(f"shape must be a pair (rows, columns), not {shape!r}.")
    n_rows, n_columns = check_integer("shape[0]", shape[0]), check_integer("shape[1]", shape[1])
    return Transposed(_ColumnsAsRows(get_column, n_columns, n_rows))
