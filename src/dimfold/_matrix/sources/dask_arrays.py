"""Dask arrays. A pass is a graph with one task for each chunk of rows, which runs the usual code on one thread."""

import copy
import functools
import itertools
import operator
import sys
import uuid
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import scipy.sparse

from dimfold._kernels.job import Job
from dimfold._lazy import lazy_property
from dimfold._matrix.blocks import Block, count_entries, result_dtype
from dimfold._matrix.checks import checked_block, dense_numbers
from dimfold._matrix.mapped import drop_pages, shared_map
from dimfold._matrix.seam import InMemory, Matrix, check_out
from dimfold._matrix.sources.foreign import changed
from dimfold._matrix.sources.rows import Form, Rows, as_rows, copy_as, stack

T = TypeVar("T")

_FAN_IN = 4
_MOST_GATHERED_BYTES = 32_000_000
# Nanoseconds to check an entry again; and, in this process or not, for a chunk's tasks and for a byte of its sum.
_ENTRY_COST = 0.7
_CHUNK_COSTS = {True: 1_000_000, False: 8_000_000}
_SUM_COSTS = {True: 2.0, False: 5.0}


def is_dask(X: Any) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(X)


def refuse_dask(name: str = "X") -> TypeError:
    return TypeError(
        f"{name} is a Dask array, which only RandomProjection, PCA, TruncatedSVD, svd, covariance and column_stats "
        f"take. Pass {name}.compute(), or write it to a file for dimfold.open_matrix."
    )


class _Keeper:
    """The (first row, checked chunk) pairs of a pass in this process, unless they exceed ``limit`` bytes."""

    def __init__(self, limit: int) -> None:
        self.chunks: list[tuple[int, Block]] = []
        self._room = limit

    def add(self, first: int, block: Block, n_bytes: int) -> None:
        self.chunks.append((first, block))
        self._room -= n_bytes
        if self._room < 0:
            self.chunks.clear()


class _Pass:
    """All that the tasks of one pass share. It is one node of the graph, so it reaches each worker once."""

    def __init__(self, matrix: "DaskMatrix", function: Any, options: dict[str, Any]) -> None:
        self.function, self.options, self.checks = function, options, matrix.checks
        self.form = Form(matrix.shape[1], matrix.dtype, True)
        self.max_memory = matrix.job.given_memory  # None is measured on the worker
        self.keeper: _Keeper | None = None

    def bind(self, job: Job, first: int, end: int, chunks: list[Any], is_sparse: bool | None) -> InMemory:
        name = f"The chunk of rows {first} to {end - 1}"
        rows = chunks[0]
        if len(chunks) > 1 or not _is_csr_of(rows, self.form):  # one that is needs only the checks at the end
            rows = _side_by_side([as_rows(chunk, name) for chunk in chunks])
        if rows.shape != (end - first, self.form.n_columns):
            raise ValueError(
                f"{name} has shape {rows.shape}, not the {(end - first, self.form.n_columns)} of its array."
            )
        if not np.can_cast(rows.dtype, self.form.dtype, "same_kind"):
            raise TypeError(f"{name} is {rows.dtype}, unlike its array. Declare that dtype to Dask.")
        if is_sparse is False and scipy.sparse.issparse(rows):
            raise TypeError(f"{name} is sparse, but the first is dense. Make all of them alike with map_blocks.")
        form = self.form._replace(is_sparse=is_sparse or scipy.sparse.issparse(rows))
        if Form.of(rows)._replace(dtype=result_dtype(rows.dtype)) != form:
            rows = copy_as(rows, form)
        job.use_blas()
        return InMemory(checked_block(rows, job, first_row=first, **self.checks), job)


def _is_csr_of(chunk: Any, form: Form) -> bool:
    return isinstance(chunk, scipy.sparse.csr_array | scipy.sparse.csr_matrix) and chunk.dtype == form.dtype


def _side_by_side(chunks: list[Rows]) -> Rows:
    if len(chunks) == 1:
        return chunks[0]
    if all(isinstance(chunk, np.ndarray) for chunk in chunks):
        return np.hstack(chunks)
    return scipy.sparse.hstack([scipy.sparse.csr_array(chunk) for chunk in chunks], format="csr")


def _from_row(first: int, function: Callable[..., object], target: Any, block: Any, row: int, *sides: Any) -> None:
    function(target, block, first + row, *sides)


def _map_chunk(n_columns: int, dtype: Any, first: int, end: int, sides: Any, shared: _Pass, chunks: list[Any]) -> Any:
    with Job(1, shared.max_memory) as job:
        matrix = shared.bind(job, first, end, chunks, None)
        return matrix.map(partial(_from_row, first, shared.function), n_columns, dtype, sides=sides, **shared.options)


def _reduce_chunk(is_sparse: bool, first: int, end: int, sides: Any, shared: _Pass, chunks: list[Any]) -> Any:
    with Job(1, shared.max_memory) as job:
        matrix = shared.bind(job, first, end, chunks, is_sparse)
        total = matrix.reduce(partial(_from_row, first, shared.function), sides=sides, **shared.options)
    if shared.keeper is not None:
        shared.keeper.add(first, matrix.block, _size_in_bytes(matrix))
    return total, *_fingerprint(matrix.block, first)


def _size_in_bytes(matrix: Matrix) -> int:
    return matrix.n_entries * Form(matrix.shape[1], matrix.dtype, matrix.is_sparse).entry_bytes + 8 * matrix.shape[0]


def _fingerprint(block: Block, first: int) -> tuple[int, int]:
    """How many entries a chunk has, and a checksum of a sample of them."""
    values = block if isinstance(block, np.ndarray) else block.data[block.entries]
    sample = np.ascontiguousarray(values[:: 1 + values.size // 10_000])
    return count_entries(block), zlib.crc32(sample.data, first & 0xFFFFFFFF)


def _combine_parts(combine: Callable[[T, T], T], parts: list[tuple[T, int, int]]) -> tuple[T, int, int]:
    totals, counts, checksums = zip(*parts, strict=True)
    # A task that is run again, after a worker is lost, must find its inputs as they were.
    return functools.reduce(combine, totals[1:], copy.deepcopy(totals[0])), sum(counts), sum(checksums)


def _describe_chunk(chunk: Any) -> tuple[bool, float]:
    rows = as_rows(chunk, "The first chunk")
    return (True, rows.nnz / max(1, rows.shape[0] * rows.shape[1])) if Form.of(rows).is_sparse else (False, 1.0)


class DaskMatrix(Matrix):
    """With ``lazy``, nothing is computed until a result is, so what is known of the chunks is what Dask declares."""

    def __init__(self, X: Any, job: Job, *, lazy: bool, **checks: Any) -> None:
        name = checks["name"]
        if not hasattr(X, "numblocks"):
            raise TypeError(
                f"{name} must be a Dask array, not a {type(X).__name__}. Call .to_dask_array(lengths=True)."
            )
        if X.ndim != 2:
            raise ValueError(f"{name} must be a 2-D matrix with a row for each sample, but it has shape {X.shape}.")
        dense_numbers(np.empty((0, 0), X.dtype), name, checks["allow_complex"])
        if np.isnan(X.shape).any():
            raise ValueError(f"The chunks of {name} have unknown sizes. Call {name}.compute_chunk_sizes() first.")
        self._array, self.job, self.checks, self._lazy = X, job, checks, lazy
        self.shape, self.dtype = (int(X.shape[0]), int(X.shape[1])), result_dtype(X.dtype)
        self._bounds = [0, *itertools.accumulate(map(int, X.chunks[0]))]
        self._seen: tuple[int, int] | None = None  # the count of entries and the checksum of the last pass
        self._kept: list[Block] = []  # all chunks, if the first pass found them small

    @lazy_property
    def _first_chunk(self) -> tuple[bool, float]:
        """Whether it is sparse, and its density. A graph often declares dense chunks that are not."""
        import dask

        if self._lazy:
            return (False, 1.0) if isinstance(self._array._meta, np.ndarray) else (True, min(1.0, 100 / self.shape[1]))
        chunk = self._array.blocks[int(np.argmax(self._array.chunks[0])), 0].to_delayed().item()
        return self._compute(dask.delayed(_describe_chunk)(chunk))[0]

    @property
    def is_sparse(self) -> bool:  # type: ignore[override]
        return not isinstance(self._array._meta, np.ndarray) or self._first_chunk[0]

    @property
    def n_entries(self) -> int:  # type: ignore[override]
        return self._seen[0] if self._seen else int(self._first_chunk[1] * self.shape[0] * self.shape[1])

    @property
    def read_cost(self) -> float:  # type: ignore[override]
        if self._kept:
            return 0.0
        return _ENTRY_COST + _CHUNK_COSTS[self._runs_here] * (len(self._bounds) + 4) / max(1, self.n_entries)

    @property
    def sum_cost(self) -> float:  # type: ignore[override]
        return 0.0 if self._kept else _SUM_COSTS[self._runs_here] * (len(self._bounds) - 1)

    @lazy_property
    def _runs_here(self) -> bool:
        import dask.base
        import dask.threaded

        return dask.base.get_scheduler(collections=[self._array]) in (dask.threaded.get, dask.get)

    @lazy_property
    def _gathered(self) -> InMemory:
        """The kept chunks as one block, since scheduling them would take longer than using them."""
        rows = stack([block if isinstance(block, np.ndarray) else block.tocsr() for block in self._kept])
        matrix = InMemory(checked_block(rows, self.job, **self.checks), self.job)
        self._kept = [matrix.block]
        return matrix

    def _run(self, name: str, layer: dict[Any, Any], key: Any) -> Any:
        from dask.delayed import Delayed

        return self._compute(Delayed(key, self._graph(name, layer), layer=name))[0]

    def _compute(self, *collections: Any) -> tuple[Any, ...]:
        import dask

        return dask.compute(*collections, num_workers=self.job.n_threads)

    def _layer(self, task: Callable[..., object], shared: _Pass, sides: Sequence[np.ndarray]) -> tuple[str, dict]:
        """A name, and a graph in which ``(name, i, 0)`` is ``task`` for the i-th chunk of rows."""
        name = f"dimfold-{uuid.uuid4().hex}"
        layer: dict[Any, Any] = {f"shared-{name}": shared}
        for number, (chunks, (first, end)) in enumerate(
            zip(self._array.__dask_keys__(), itertools.pairwise(self._bounds), strict=True)
        ):
            call = partial(task, first, end, [side[first:end] for side in sides])
            layer[name, number, 0] = (call, f"shared-{name}", chunks)
        return name, layer

    def _graph(self, name: str, layer: dict[Any, Any]) -> Any:
        from dask.highlevelgraph import HighLevelGraph

        self.n_passes += 1
        return HighLevelGraph.from_collections(name, layer, dependencies=[self._array])

    def map(
        self,
        function: Callable[..., object],
        n_columns: int,
        dtype: Any,
        *,
        sides: Sequence[np.ndarray] = (),
        out: np.ndarray | None = None,
        **options: Any,
    ) -> Any:
        import dask.array

        chunks, n_bytes = (self._array.chunks[0], (n_columns,)), self.shape[0] * n_columns * np.dtype(dtype).itemsize
        if self._kept and (out is not None or n_bytes < _MOST_GATHERED_BYTES):
            self.n_passes += 1
            rows = self._gathered.map(function, n_columns, dtype, sides=sides, out=out, **options)
            return dask.array.from_array(rows, chunks, name=False) if out is None else out
        name, layer = self._layer(partial(_map_chunk, n_columns, dtype), _Pass(self, function, options), sides)
        result = dask.array.Array(self._graph(name, layer), name, chunks, meta=np.empty((0, 0), dtype))
        if out is not None:
            self._fill(check_out(out, result.shape, dtype), result, shared_map(out))
        return result if out is None else out

    def _fill(self, out: np.ndarray, result: Any, mapping: Any) -> None:
        """Fetch as many chunks at a time as memory allows."""
        chunks, bounds = result.to_delayed().ravel(), self._bounds
        chunk_bytes = max(1, max(result.chunks[0]) * out.shape[1] * out.itemsize)
        self.job.require(chunk_bytes, "One chunk of the result")
        step = max(1, self.job.room(max(256_000_000, 16 * chunk_bytes)) // (2 * chunk_bytes))
        self.job.start_pass(self.shape[0])
        for start in range(0, len(chunks), step):
            for number, values in enumerate(self._compute(*chunks[start : start + step]), start):
                rows = out[bounds[number] : bounds[number + 1]]
                rows[...] = values
                if mapping is not None:
                    drop_pages(mapping, rows)
                self.job.advance(len(rows))

    def reduce(
        self,
        function: Callable[..., object],
        start: Callable[[], T],
        combine: Callable[[T, T], T] = operator.iadd,
        *,
        sides: Sequence[np.ndarray] = (),
        **options: Any,
    ) -> T:
        if self._kept:
            self.n_passes += 1
            return self._gathered.reduce(function, start, combine, sides=sides, **options)
        shared = _Pass(self, function, {**options, "start": start, "combine": combine})
        if self._seen is None and self._runs_here:
            shared.keeper = _Keeper(self.job.room(8 * _MOST_GATHERED_BYTES) // 8)
        name, layer = self._layer(partial(_reduce_chunk, self.is_sparse), shared, sides)
        level: list[Any] = [(name, number, 0) for number in range(len(self._bounds) - 1)]
        while len(level) > 1:
            groups, level = [level[first : first + _FAN_IN] for first in range(0, len(level), _FAN_IN)], []
            for group in groups:
                level.append((f"sum-{name}", len(layer)))
                layer[level[-1]] = (partial(_combine_parts, combine), group)
        self.job.start_pass(self.shape[0])
        total, n_entries, checksum = self._run(name, layer, level[0])
        self.job.advance(self.shape[0])
        if self._seen not in (None, (n_entries, checksum)):
            raise changed("its chunks held other values")
        self._seen = n_entries, checksum
        if shared.keeper is not None and len(shared.keeper.chunks) == len(self._bounds) - 1:
            self.job.hold(_size_in_bytes(self), "Holding the Dask array")
            self._kept = [block for _, block in sorted(shared.keeper.chunks, key=operator.itemgetter(0))]
        return total
