"""What every source offers, and its two lazy views."""

import abc
import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from dimfold._kernels.job import Job
from dimfold._lazy import lazy_property
from dimfold._matrix.mapped import HUGE_PAGE
from dimfold._matrix.sources.foreign import ForeignBlocks, changed
from dimfold._matrix.sources.rows import Form, Reader, Rows, as_rows, merged, row_range, size_in_bytes, stack, tidy_copy

# A block, padded a little, fills whole huge pages of a scratch file. Those are mapped ten times faster than small ones.
_BLOCK_BYTES = 3 * HUGE_PAGE - 1024
_LEAST_BLOCK_BYTES = 16_000
_MOST_BUFFER_BYTES = 128_000_000
_SMALL_BYTES = 1_000_000
_BUFFER_SHARE = 0.25
_PROBE_ROWS = 16


class Buffers(NamedTuple):
    """The blocks that a job may hold at once."""

    total_bytes: int
    block_bytes: int
    share: float
    """Of ``max_memory``, or 0 once they have their full size."""

    @classmethod
    def of(cls, job: Job, size: float) -> "Buffers":
        """For a source of ``size`` bytes."""
        if size < _SMALL_BYTES and job.fits(16 * _SMALL_BYTES):  # without asking the system how much is free
            return cls(4 * _SMALL_BYTES, _SMALL_BYTES, 0)
        count = max(4, 2 * job.n_threads)
        full_size = min(count * _BLOCK_BYTES, _MOST_BUFFER_BYTES)
        total = int(job.room(full_size / _BUFFER_SHARE) * _BUFFER_SHARE)
        block_bytes = max(_LEAST_BLOCK_BYTES, total // count)
        return cls(count * block_bytes, block_bytes, _BUFFER_SHARE * (total < full_size))


class Source(abc.ABC):
    """A matrix that is read a block of rows at a time. Every estimator and function takes one in place of an array."""

    is_measured = True
    """Whether ``shape`` is known without reading every row."""
    exact_bytes = math.inf
    """The size of all rows, where it is known and they can be read as one block with no more memory than that."""
    may_stop_early = True
    """False if a change would show only at the end of a read."""

    @property
    @abc.abstractmethod
    def n_rows(self) -> int: ...

    @property
    @abc.abstractmethod
    def form(self) -> Form: ...

    @property
    @abc.abstractmethod
    def n_entries(self) -> int:
        """An estimate of the stored entries."""

    @abc.abstractmethod
    def stream(self, job: Job, n_bytes: int) -> Reader:
        """All rows in order, in blocks of at most about ``n_bytes``. The caller has allowed for four such blocks."""

    def direct(self) -> contextlib.AbstractContextManager[Callable[[int, int], Rows]] | None:
        """If any range of rows is cheap to fetch: a context, for one thread, that gives ``fetch(first, end)``.

        Each fetch may overwrite the last.
        """
        return None

    def load(self, job: Job) -> None:  # noqa: B027
        """Read what can only be read whole, within the job's memory. Asking for the shape would do so without one."""

    def overlaps(self, array: np.ndarray) -> bool:
        """Whether writing to ``array`` would change these rows."""
        return False

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.form.n_columns

    @property
    def dtype(self) -> np.dtype:
        return self.form.dtype

    @property
    def is_sparse(self) -> bool:
        return self.form.is_sparse

    @property
    def columns(self) -> np.ndarray | None:
        """The names of the columns, where the source has them."""
        return None

    def read(self, job: Job, n_bytes: int | None = None) -> Reader:
        """``stream``, with small blocks joined and never more rows than ``shape`` promised."""
        self.load(job)
        n_bytes = n_bytes or Buffers.of(job, self.exact_bytes).block_bytes
        expected = self.n_rows if self.is_measured else None
        n_rows = 0
        for rows in merged(self.stream(job, n_bytes), n_bytes):
            n_rows += rows.shape[0]
            if expected is not None and n_rows > expected:
                raise changed(f"it had {expected:,} rows and now has more")
            yield rows
        if expected not in (None, n_rows):
            raise changed(f"it had {expected:,} rows and now has {n_rows:,}")

    def blocks(self, *, max_memory: int | str | None = None) -> Iterator[Any]:
        """Yield the rows in order, a few megabytes at a time, as CSR or NumPy arrays that are the caller's to keep."""
        with Job(max_memory=max_memory) as job:
            for rows in self.read(job):
                yield tidy_copy(rows)

    def tocsr(self) -> Any:
        """Load the whole matrix as a ``csr_array``. NaN and stored zeros stay; the zeros of a dense source do not."""
        with Job() as job:
            at_once = self.is_measured and self.is_sparse and self.exact_bytes < math.inf
            if self.is_measured and self.is_sparse:  # refused here if it cannot fit
                job.check_result(((1 if at_once else 2) * self.n_entries * self.form.entry_bytes,), np.uint8)
            reader = self.read(job, int(self.exact_bytes) + _LEAST_BLOCK_BYTES if at_once else None)
            blocks = [rows if scipy.sparse.issparse(rows) else scipy.sparse.csr_array(rows) for rows in reader]
        return tidy_copy(stack(blocks or [self.form._replace(is_sparse=True).empty()]))

    def map_blocks(self, function: Callable[[Any], Any]) -> "Source":
        """A source whose blocks are ``function(block)``, computed when they are read.

        ``function`` gets a CSR or NumPy array, which it may change in place, and returns as many rows, sparse or dense
        and of any width. It must treat each row by itself, because where blocks are cut is not fixed.
        """
        if not callable(function):
            raise TypeError(f"map_blocks takes a function of one block, not {function!r}.")
        return _Mapped(self, function)

    def __getitem__(self, key: Any) -> "Source":
        """``source[rows, columns]``, selected when it is read. Each is a slice, a mask or an array of positions."""
        key = key if isinstance(key, tuple) else (key, slice(None))
        if len(key) != 2:
            raise IndexError(f"A source has rows and columns, so it takes two indices, not {len(key)}.")
        return _Selected(self, *key)

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError(
            "A source is not loaded implicitly. Call .tocsr() for the whole matrix, or .blocks() for parts."
        )

    __iter__ = None  # Python would otherwise iterate through __getitem__

    def __repr__(self) -> str:
        origin = getattr(self, "file", None)
        size = "not read yet" if not self.is_measured else "{:,} x {:,}, {}".format(*self.shape, self.dtype)
        return f"<dimfold source{f' {os.fspath(origin)!r}' if origin else ''}: {size}>"


class _View(Source):
    def __init__(self, parent: Source) -> None:
        self._parent, self.may_stop_early = parent, parent.may_stop_early

    @property
    def is_measured(self) -> bool:  # type: ignore[override]
        return self._parent.is_measured

    def load(self, job: Job) -> None:
        self._parent.load(job)


class _Mapped(_View):
    def __init__(self, parent: Source, function: Callable[[Any], Any]) -> None:
        super().__init__(parent)
        self._function, self._foreign = function, ForeignBlocks()

    @property
    def n_rows(self) -> int:
        return self._parent.n_rows

    @property
    def form(self) -> Form:
        if self._foreign.form is None:
            with Job() as job, contextlib.closing(self._results(job, _SMALL_BYTES)) as results:
                next(results, None)
        return self._foreign.form or self._parent.form

    @property
    def n_entries(self) -> int:
        return (
            min(self._parent.n_entries, self.n_rows * self.shape[1]) if self.is_sparse else self.n_rows * self.shape[1]
        )

    @property
    def columns(self) -> np.ndarray | None:
        names = self._parent.columns
        return names if names is not None and len(names) == self.form.n_columns else None

    def _results(self, job: Job, n_bytes: int) -> Reader:
        # The function may make its rows far larger, so the last result decides how many it gets next.
        step, done = _PROBE_ROWS, 0
        for rows in self._parent.read(job, n_bytes // 2):
            rows, first = tidy_copy(rows), 0
            while first < rows.shape[0]:
                count = min(step, rows.shape[0] - first)
                name = f"The block that map_blocks made from rows {done} to {done + count - 1}"
                result = as_rows(self._function(row_range(rows, first, first + count)), name)
                if result.shape[0] != count:
                    raise ValueError(f"{name} has {result.shape[0]} rows, not {count}. To drop rows, use source[mask].")
                step = max(1, min(64 * step, count * n_bytes // (2 * size_in_bytes(result) + 1)))
                first, done = first + count, done + count
                yield from self._foreign.conform(result, name, n_bytes)

    def stream(self, job: Job, n_bytes: int) -> Reader:
        # Blocks of another size may round differently.
        return self._foreign.unchanged(self._results(job, n_bytes), n_bytes, key=n_bytes)


def _positions(index: Any, length: int, axis: str) -> range | np.ndarray:
    if index is Ellipsis or isinstance(index, slice):
        return range(length)[slice(None) if index is Ellipsis else index]
    index = np.asarray(index)
    if index.ndim != 1 or (index.size and index.dtype.kind not in "biu"):
        raise IndexError(
            f"Select {axis}s with a slice, a 1-D mask or a list of positions; for one {axis}, write i:i+1."
        )
    if index.dtype.kind == "b":
        if len(index) != length:
            raise IndexError(f"The {axis} mask has {len(index):,} entries, but the source has {length:,} {axis}s.")
        return np.flatnonzero(index)
    if index.size and not -length <= index.min() <= index.max() < length:
        raise IndexError(f"A {axis} position is out of range: the source has {length:,} {axis}s.")
    return index.astype(np.int64) % max(1, length)


def _as_index(positions: range | np.ndarray) -> Any:
    if isinstance(positions, np.ndarray):
        return positions
    return (
        slice(positions[0], positions.stop if positions.stop >= 0 else None, positions.step) if positions else slice(0)
    )


def _within(positions: range | np.ndarray, first: int, end: int) -> range | np.ndarray:
    """The rising ``positions`` that fall in ``first:end``, counted from ``first``."""
    if isinstance(positions, np.ndarray):
        return positions[slice(*np.searchsorted(positions, [first, end]))] - first
    start = positions.start - first
    return range(start if start >= 0 else start % positions.step, min(positions.stop, end) - first, positions.step)


class _Selected(_View):
    def __init__(self, parent: Source, rows: Any, columns: Any) -> None:
        super().__init__(parent)
        self._key = rows, columns
        if parent.is_measured:
            self._selection  # noqa: B018 (a bad index is reported where it was written)

    @lazy_property
    def _selection(self) -> tuple[range | np.ndarray, range | np.ndarray]:
        rows = _positions(self._key[0], self._parent.shape[0], "row")
        if rows.step < 0 if isinstance(rows, range) else (np.diff(rows) <= 0).any():
            raise IndexError("A source is read from top to bottom, so row positions must rise. Sort them first.")
        return rows, _positions(self._key[1], self._parent.shape[1], "column")

    @property
    def n_rows(self) -> int:
        return len(self._selection[0])

    @property
    def form(self) -> Form:
        return self._parent.form._replace(n_columns=len(self._selection[1]))

    @property
    def n_entries(self) -> int:
        n_rows, n_columns = self._parent.shape
        return self._parent.n_entries * self.n_rows * self.form.n_columns // max(1, n_rows * n_columns)

    @property
    def columns(self) -> np.ndarray | None:
        names = self._parent.columns
        return None if names is None else names[_as_index(self._selection[1])]

    def stream(self, job: Job, n_bytes: int) -> Reader:
        wanted, columns = self._selection
        every_column = isinstance(columns, range) and columns == range(self._parent.shape[1])
        first = 0
        for rows in self._parent.read(job, n_bytes // 2):
            end = first + rows.shape[0]
            if len(here := _within(wanted, first, end)):
                rows = rows if len(here) == rows.shape[0] else rows[_as_index(here)]
                rows = rows if every_column else rows[:, _as_index(columns)]
                yield np.ascontiguousarray(rows) if isinstance(rows, np.ndarray) else rows
            if self.may_stop_early and end < self._parent.n_rows and (not len(wanted) or wanted[-1] < end):
                return
            first = end
