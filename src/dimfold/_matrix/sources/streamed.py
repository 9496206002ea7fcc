"""A source bound to a job.

The first pass reads the source in order, checks each block, and fetches the next while threads work on this one. In
later passes each thread fetches its own blocks: from a spool if the source is slow, else from the source itself.
"""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._kernels.memory import available_memory
from dimfold._matrix.blocks import Block, SparseBlock, count_entries, result_dtype
from dimfold._matrix.seam import InMemory, LocalMatrix, Share, deal
from dimfold._matrix.sources.base import Buffers, Source
from dimfold._matrix.sources.loaded import Loaded
from dimfold._matrix.sources.rows import Reader, Rows, size_in_bytes
from dimfold._matrix.sources.scratch import Spool

# Nanoseconds a byte: to map it, to copy it from the page cache, to read it from a solid-state disk, to decode it.
_MAP_COST, _COPY_COST, _DISK_COST, _DECODE_COST = 0.01, 0.1, 1.0, 3.0
# Writing a spool costs about what this many passes save by mapping it. The file itself is never mapped: another
# program could shorten it, which would kill this process, or change indices that have been checked.
_PASSES_BEFORE_COPYING = 8


def _lazily(action: Callable[[], object]) -> Share:
    """A share of a round that computes nothing, and runs ``action`` on its thread."""
    action()
    yield from ()


def _unchecked(rows: Rows) -> Block:
    if isinstance(rows, np.ndarray):
        rows.setflags(write=False)
        return rows
    return SparseBlock.of(rows.indptr, rows.indices, rows.data, rows.shape[1])


class StreamedMatrix(LocalMatrix):
    def __init__(self, source: Source, job: Job, n_bytes: int, check: Callable[..., Block], once: bool) -> None:
        self._source, self.job, self._n_bytes, self._check, self._once = source, job, n_bytes, check, once
        self._bounds: list[int] = []  # of the blocks, once all have been read
        self._spool: Spool | None = None
        self._is_direct = source.direct() is not None
        self._may_spool = True
        self._n_direct_passes, self._tried_copying = 0, False

    def describe(self) -> None:
        """Take the shape and the costs from the source, which knows them by now."""
        source = self._source
        self.shape, self.is_sparse, self.dtype = source.shape, source.is_sparse, result_dtype(source.dtype)
        if not self._bounds:
            self.n_entries = source.n_entries
        self._size = self.n_entries * source.form.entry_bytes
        free = available_memory()
        self._stays_cached = 4 * self._size < free
        if self._size > free:
            cost = _DISK_COST
        elif self._is_direct:
            cost = _MAP_COST if self._may_spool and self._stays_cached else _COPY_COST
        else:
            cost = _MAP_COST if self._may_spool else _DECODE_COST
        self.read_cost = cost * source.form.entry_bytes

    def _new_spool(self) -> Spool | None:
        if self._may_spool:
            try:
                return self.job.enter_context(contextlib.closing(Spool()))
            except OSError:  # no folder can be written, so each pass reads the source again
                self._may_spool = False
        return None

    def _checked(self, blocks: Iterable[Rows]) -> Generator[Block, None, None]:
        bounds, n_entries = [0], 0
        for rows in blocks:
            block = self._check(rows, first_row=bounds[-1])
            if isinstance(block, SparseBlock) and not np.may_share_memory(block.data, rows.data) and len(rows.data):
                self._is_direct = False  # it had to be tidied
            bounds.append(bounds[-1] + block.shape[0])
            n_entries += count_entries(block)
            del rows
            yield block
        self._bounds, self.n_entries = bounds, n_entries

    def spool_all(self, blocks: Iterable[Rows]) -> None:
        """Read ``blocks`` to their end, which tells the shape of the source."""
        spool = self._new_spool()
        for block in self._checked(blocks):
            if spool is not None:
                spool.add(block)
            self.job.report(f"reading, {(spool.size if spool else 0) // 10**6:,} MB so far")
        self._spool = spool and spool.finish()

    def _spool_for_speed(self) -> Spool | None:
        """One for this pass to fill, if many more are to come. It only saves time, so it is tried once, given room."""
        self._n_direct_passes += 1
        if self._tried_copying or not (self.job.is_iterating or self._n_direct_passes >= _PASSES_BEFORE_COPYING):
            return None
        self._tried_copying = True
        with contextlib.suppress(OSError):
            if self._stays_cached and 4 * self._size < shutil.disk_usage(tempfile.gettempdir()).free:
                return self._new_spool()
        return None

    def _fetched(
        self, tasks: list[tuple[int, int, int]], block_entries: float, copy: Spool | None
    ) -> Generator[tuple[int, Block], None, None]:
        """For each (number, part, count) in ``tasks``, that one of ``count`` parts of the block of that number."""
        with contextlib.ExitStack() as stack:
            direct = None if self._spool is not None else self._source.direct()
            fetch = None if direct is None else stack.enter_context(direct)
            for number, part, count in tasks:
                first, end = self._bounds[number : number + 2]
                slab = _unchecked(fetch(first, end)) if fetch else self._spool.block(number)  # type: ignore[union-attr]
                if copy is not None and part == 0:
                    with contextlib.suppress(OSError):
                        copy.add(slab, number)
                for share in deal(slab, count, block_entries, first)[part : part + 1]:
                    yield from share

    def _parallel_round(self, n_threads: int, block_entries: float) -> Generator[Sequence[Share], None, None]:
        n_blocks = len(self._bounds) - 1
        n_whole = n_blocks - n_blocks % n_threads  # the rest are shared, so that no thread waits for the others
        copy = self._spool_for_speed() if self._spool is None else None
        with contextlib.ExitStack() as stack:
            shares = []
            for thread in range(n_threads):
                tasks = [(number, 0, 1) for number in range(thread, n_whole, n_threads)]
                tasks += [(number, thread, n_threads) for number in range(n_whole, n_blocks)]
                shares.append(stack.enter_context(contextlib.closing(self._fetched(tasks, block_entries, copy))))
            yield shares
        if copy is not None and copy.finish().n_blocks == n_blocks:
            self._spool = copy
        elif copy is not None:
            copy.close()

    def _reading_rounds(self, n_threads: int, block_entries: float) -> Generator[Sequence[Share], None, None]:
        wanted = not self._is_direct and (bool(self._bounds) or not self._once)
        spool = self._new_spool() if wanted else None
        with contextlib.closing(self._source.read(self.job, self._n_bytes)) as reader:
            blocks, upcoming, first = self._checked(reader), list[Block](), 0

            def fetch() -> None:
                upcoming.extend(itertools.islice(blocks, 1))

            fetch()
            while upcoming:
                slab = upcoming.pop()
                shares = deal(slab, n_threads, block_entries, first)
                if spool is not None:
                    shares[-1] = itertools.chain(shares[-1], _lazily(partial(spool.add, slab)))
                # The first share runs on the calling thread, where the caller's cursors and connections belong.
                yield (
                    [_lazily(fetch), *shares] if self.job.n_threads > 1 else [itertools.chain(*shares, _lazily(fetch))]
                )
                first += slab.shape[0]
        self._spool = spool and spool.finish()
        self.describe()  # the count of entries may have been a guess

    def _rounds(self, n_threads: int, block_entries: float) -> Generator[Sequence[Share], None, None]:
        if self._spool is not None or (self._is_direct and self._bounds):
            return self._parallel_round(n_threads, block_entries)
        return self._reading_rounds(n_threads, block_entries)

    def _overlaps(self, out: np.ndarray) -> bool:
        return self._source.overlaps(out)

    def map(self, function: Callable[..., object], n_columns: int, dtype: Any, **options: Any) -> Any:
        self._once = True  # a job that starts with a map is nearly always a transform, which has no second pass
        return super().map(function, n_columns, dtype, **options)


def _resumed(head: list[Rows], rest: Reader) -> Iterator[Rows]:
    while head:
        yield head.pop(0)
    yield from rest


def bind(source: Source, job: Job, check: Callable[..., Block], once: bool = False) -> LocalMatrix:
    """``source`` as a matrix of this job, whose blocks are ``check(rows, first_row=...)``.

    ``once`` says that a second pass is unlikely. A source that fits in the buffers is simply read.
    """
    if isinstance(source, Loaded):
        return _in_memory(source.content(job).rows, job, check)
    source.load(job)
    total_bytes, n_bytes, share = Buffers.of(job, source.exact_bytes)
    if source.exact_bytes < 0.7 * total_bytes and source.direct() is not None and not once:
        n_bytes = total_bytes
    job.reserved, job.reserved_share = total_bytes, share
    matrix = StreamedMatrix(source, job, n_bytes, check, once)
    with contextlib.ExitStack() as held:
        held.enter_context(job.holding(total_bytes, "Reading the source"))
        if not source.is_measured or source.n_entries * source.form.entry_bytes + 8 * source.n_rows <= n_bytes:
            with contextlib.closing(source.read(job, n_bytes)) as reader:
                head = list(itertools.islice(reader, 2))
                if len(head) < 2:
                    held.close()
                    job.reserved, job.reserved_share = 0, 0.0
                    return _in_memory(head[0] if head else source.form.empty(), job, check)
                matrix.spool_all(_resumed(head, reader))
        job.enter_context(held.pop_all())
    matrix.describe()
    return matrix


def _in_memory(rows: Rows, job: Job, check: Callable[..., Block]) -> InMemory:
    job.hold(size_in_bytes(rows), "Holding the source")
    return InMemory(check(rows, first_row=0), job)
