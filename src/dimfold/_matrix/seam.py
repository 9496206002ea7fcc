"""The one seam between methods and storage: ``map`` and ``reduce`` over row blocks."""

import abc
import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._lazy import lazy_property
from dimfold._matrix.blocks import (
    DENSE_BLOCK_ENTRIES,
    Block,
    SparseBlock,
    count_entries,
    result_dtype,
    split_rows,
    weight,
)
from dimfold._matrix.mapped import dropping_pages

T = TypeVar("T")
Visit = Callable[[int, Block, int, slice], object]
Share = Iterable[tuple[int, Block]]
"""The (first row, block) pairs that one thread works through."""

# Nanoseconds of work in one call of a block function: short enough for Ctrl-C and the progress bar.
_WORK_PER_BLOCK = 50_000_000
_LARGE_TOTAL, _TOTALS_OF_A_THREAD = 500_000, 2_000_000  # bytes
_LEAST_SHARE = 1_000_000  # nanoseconds
_LEAST_DENSE_ROWS = 256


class Matrix(abc.ABC):
    """Checked rows, bound to a job.

    Its blocks hold finite numbers, unless those are ``unchecked``. Sparse ones have indices in range, in any order but
    without duplicates (unless the method asked for less); dense ones have type ``dtype``. A function copies what it
    keeps: a block's memory is used again.

    Block functions run on several threads at once and may be sent to other processes, so each is a module-level
    Python function, or a ``functools.partial`` of one over plain data. ``cost`` is a function's rough time per stored
    entry in nanoseconds. ``memory`` is what each running call needs for itself, its accumulator included: fewer threads
    run if ``max_memory`` is short. ``max_entries`` bounds the size of a block (of more than one row), for a function
    whose needs grow with it; dense blocks are then made that large.
    """

    job: Job
    shape: tuple[int, int]
    dtype: np.dtype
    """Of results: float32 or float64, or their complex forms."""
    is_sparse: bool
    n_entries: int
    """Stored entries. A source may estimate it."""
    read_cost: float = 0.0
    """Nanoseconds per entry that each pass spends on fetching rows. Slow sources want fewer and wider passes."""
    sum_cost: float = 0.0
    """Nanoseconds for each byte of a total of ``reduce``, where every chunk makes one and sends it on."""
    n_passes: int = 0
    unchecked: tuple[Block, str, Any] | None = None
    """While its numbers are not yet known to be finite: them, the name of the input, and the input itself."""

    def small_block(self, cost: float) -> SparseBlock | None:
        """All rows as one block, if a pass over them is so quick that ``map`` would double its time."""
        return None

    @abc.abstractmethod
    def map(
        self,
        function: Callable[..., object],
        n_columns: int,
        dtype: Any,
        *,
        sides: Sequence[np.ndarray] = (),
        out: np.ndarray | None = None,
        cost: float = 1.0,
        memory: float = 0,
        max_entries: int | None = None,
    ) -> Any:
        """Return an M x ``n_columns`` array, filled by ``function(out_rows, block, first_row, *side_rows)``.

        ``out_rows`` is C-contiguous and holds rubbish. Without ``out``, the result of a Dask matrix is a lazy array.
        """

    @abc.abstractmethod
    def reduce(
        self,
        function: Callable[..., object],
        start: Callable[[], T],
        combine: Callable[[T, T], T] = operator.iadd,
        *,
        sides: Sequence[np.ndarray] = (),
        cost: float = 1.0,
        memory: float = 0,
        max_entries: int | None = None,
    ) -> T:
        """Let ``function(total, block, first_row, *side_rows)`` add each block into a ``total = start()``.

        Each fixed share of the rows has a total. They are combined in a fixed order, so reruns give the same bits.
        """


def deal(slab: Block, n_threads: int, block_entries: float, first_row: int = 0) -> list[Share]:
    """Cut ``slab`` into blocks of about ``block_entries``, and hand them to at most ``n_threads`` threads in turn."""
    n_turns = max(1, math.ceil(weight(slab) / (n_threads * block_entries)))
    blocks = [(first_row + row, block) for row, block in split_rows(slab, n_threads * n_turns)]
    return [blocks[thread::n_threads] for thread in range(min(n_threads, len(blocks)))]


def _combined_in_pairs(combine: Callable[[T, T], T], parts: list[T]) -> list[T]:
    """One level of a tree, in parallel, so that adding up the threads' totals does not grow with their number."""
    n_pairs = len(parts) // 2
    return run_parallel(lambda pair: combine(parts[2 * pair], parts[2 * pair + 1]), n_pairs) + parts[2 * n_pairs :]


class LocalMatrix(Matrix):
    """A matrix whose rows pass through this process."""

    @abc.abstractmethod
    def _rounds(self, n_threads: int, block_entries: float) -> Generator[Sequence[Share], None, None]:
        """All rows, as rounds in which each share runs on a thread of its own. The first runs on the calling thread."""

    def _pooled(self, shares: Sequence[Share]) -> Sequence[Share]:
        """Shares from which each thread takes the next block that is left, where blocks are not bound to a thread."""
        return shares

    def _shares_of_a_thread(self, work: float, memory: float) -> int:
        """For a sum, where a thread has ``work`` and each share needs ``memory``."""
        return 1

    def _sweep(self, visit: Visit, cost: float, memory: float, max_entries: int | None, pools: bool) -> None:
        """Call ``visit(share, block, first_row, rows)`` for each block.

        Each run gives a share the same blocks. Where that does not matter, ``pools`` spares waiting for a slow core.
        """
        job = self.job
        work = (self.n_entries + self.shape[0]) * cost
        n_threads = job.threads_for(work)
        if memory:
            n_threads = min(n_threads, max(2, int(4 * work / memory)))  # no more than are worth their own totals
            job.require(memory, "A pass over the matrix")
            n_threads = max(1, int(job.room(n_threads * memory) // memory))
        block_entries = min(max_entries or math.inf, max(1.0, _WORK_PER_BLOCK / cost))
        if not self.is_sparse:
            job.use_blas()
            tall_enough = min(_LEAST_DENSE_ROWS * self.shape[1], 16 * DENSE_BLOCK_ENTRIES)
            block_entries = max_entries or max(DENSE_BLOCK_ENTRIES, tall_enough)
        self.n_passes += 1
        job.start_pass(self.shape[0])
        stopped: list[bool] = []

        n_shares = n_threads
        if memory and n_threads > 1 and not pools:
            n_shares *= self._shares_of_a_thread(work / n_threads, memory)
            n_shares = n_shares if job.fits(n_shares * memory) else n_threads

        def visit_shares(shares: Sequence[Share], spare: Iterator[int], thread: int) -> None:
            for number in itertools.chain([thread], spare):
                for first, block in shares[number]:
                    if stopped:
                        return
                    visit(number, block, first, slice(first, first + block.shape[0]))
                    job.advance(block.shape[0])

        with contextlib.closing(self._rounds(n_shares, block_entries)) as rounds:
            for shares in map(self._pooled, rounds) if pools else rounds:
                count = len(shares) if n_shares == n_threads else min(n_threads, len(shares))
                task = functools.partial(visit_shares, shares, iter(range(count, len(shares))))
                run_parallel(task, count, on_error=lambda: stopped.append(True))

    def _in_one_call(self, cost: float, memory: float, max_entries: int | None) -> Block | None:
        """All rows, counted as a pass, if dealing out their blocks would take as long as the work."""
        return None

    @abc.abstractmethod
    def _overlaps(self, out: np.ndarray) -> bool:
        """Whether writing to ``out`` would change the rows."""

    def _prepared(self, block: Block) -> Block:
        return block if isinstance(block, SparseBlock) else block.astype(self.dtype, copy=False)

    def map(
        self,
        function: Callable[..., object],
        n_columns: int,
        dtype: Any,
        *,
        sides: Sequence[np.ndarray] = (),
        out: np.ndarray | None = None,
        cost: float = 1.0,
        memory: float = 0,
        max_entries: int | None = None,
    ) -> Any:
        shape = (self.shape[0], n_columns)
        result = self.job.new_result(shape, dtype) if out is None else check_out(out, shape, dtype)
        if out is not None:
            if self._overlaps(out):
                raise ValueError("out shares memory with the input, which is only read. Pass a separate array.")
            function = dropping_pages(function, out, self.job)
        if (whole := self._in_one_call(cost, memory, max_entries)) is not None:
            function(result, whole, 0, *sides)
            return result if out is None else out

        def visit(_: int, block: Block, first_row: int, rows: slice) -> None:
            function(result[rows], self._prepared(block), first_row, *[side[rows] for side in sides])

        self._sweep(visit, cost, memory, max_entries, pools=True)
        return result if out is None else out

    def reduce(
        self,
        function: Callable[..., object],
        start: Callable[[], T],
        combine: Callable[[T, T], T] = operator.iadd,
        *,
        sides: Sequence[np.ndarray] = (),
        cost: float = 1.0,
        memory: float = 0,
        max_entries: int | None = None,
    ) -> T:
        if (whole := self._in_one_call(cost, memory, max_entries)) is not None:
            function(total := start(), whole, 0, *sides)
            return total
        totals: dict[int, T] = {}

        def visit(share: int, block: Block, first_row: int, rows: slice) -> None:
            if share not in totals:
                totals[share] = start()
            function(totals[share], self._prepared(block), first_row, *[side[rows] for side in sides])

        self._sweep(visit, cost, memory, max_entries, pools=False)
        parts = [totals.pop(share) for share in sorted(totals)] or [start()]
        while len(parts) > 2 and memory > _LARGE_TOTAL:
            parts = _combined_in_pairs(combine, parts)
        return functools.reduce(combine, parts)


class InMemory(LocalMatrix):
    """A matrix that is one block, which has been checked."""

    def __init__(self, block: Block, job: Job) -> None:
        self.block, self.job = block, job
        self.shape = (block.shape[0], block.shape[1])
        self.is_sparse = isinstance(block, SparseBlock)
        self.dtype = result_dtype(block.data.dtype if isinstance(block, SparseBlock) else block.dtype)
        self.n_entries = count_entries(block)

    @lazy_property
    def _known_shares(self) -> dict[tuple[int, float], list[Share]]:
        return {}

    def _rounds(self, n_threads: int, block_entries: float) -> Generator[Sequence[Share], None, None]:
        if (n_threads, block_entries) not in self._known_shares:
            self._known_shares[n_threads, block_entries] = deal(self.block, n_threads, block_entries)
        if self.shape[0]:
            yield self._known_shares[n_threads, block_entries]

    def _pooled(self, shares: Sequence[Share]) -> Sequence[Share]:
        return [iter(sorted(itertools.chain(*shares), key=operator.itemgetter(0)))] * len(shares)

    def _shares_of_a_thread(self, work: float, memory: float) -> int:
        """Where totals are small there are several, so that a quick core can take over from a slow one."""
        return int(max(1, min(8, _TOTALS_OF_A_THREAD / memory, work / (_LEAST_SHARE + 5 * memory))))

    def _is_one_call(self, cost: float, memory: float = 0, max_entries: int | None = None) -> bool:
        job, size = self.job, self.n_entries + self.shape[0]
        is_small = 0 < size <= (max_entries or DENSE_BLOCK_ENTRIES) and size * cost < _WORK_PER_BLOCK
        return is_small and job.threads_for(size * cost) == 1 and not job.shows_progress and job.fits(memory)

    def _in_one_call(self, cost: float, memory: float, max_entries: int | None) -> Block | None:
        if not self._is_one_call(cost, memory, max_entries):
            return None
        if not self.is_sparse:
            self.job.use_blas()
        self.n_passes += 1
        return self._prepared(self.block)

    def small_block(self, cost: float) -> SparseBlock | None:
        return self.block if isinstance(self.block, SparseBlock) and self._is_one_call(cost) else None

    def _overlaps(self, out: np.ndarray) -> bool:
        return np.may_share_memory(out, self.block.data if isinstance(self.block, SparseBlock) else self.block)


def is_dense_in_place(matrix: Matrix) -> bool:
    """Whether kernels can read its blocks without a copy, so that large ones cost no memory."""
    rows = matrix.block if isinstance(matrix, InMemory) else None
    return isinstance(rows, np.ndarray) and rows.flags.c_contiguous and rows.dtype == matrix.dtype


def check_out(out: Any, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return the caller's ``out`` as a plain array that kernels can fill."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array or memory map, not {type(out).__name__}.")
    if out.shape != shape or out.dtype != dtype:
        raise ValueError(
            f"out must have shape {shape} and dtype {np.dtype(dtype)}, but it has shape {out.shape} and {out.dtype}."
        )
    if not (out.flags.c_contiguous and out.flags.writeable and out.flags.aligned):
        raise ValueError("out must be writable and C-contiguous, as np.empty and np.memmap make it.")
    return out.view(np.ndarray)
