"""An orthonormal basis that grows a block at a time."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_empty, aligned_zeros
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import as_reals
from dimfold._spectral import tiles as kernels

# A block and its sums must fit in the half of the first-level cache that a busy core leaves to each of its threads.
_TILE_BYTES = 2048
WIDEST_BLOCK = 16
# Orthogonality is lost in proportion to the growth, and residuals of only 1000 eps must stay within reach.
_HARMLESS_GROWTH = 16


def _tiling(length: int, dtype: np.dtype) -> tuple[int, int]:
    """The number of tiles and their length."""
    n_tiles = math.ceil(length * dtype.itemsize / _TILE_BYTES)
    return n_tiles, 16 * math.ceil(length / n_tiles / 16)


def basis_bytes(length: int, capacity: int, dtype: Any) -> int:
    return math.prod(_tiling(length, np.dtype(dtype))) * capacity * np.dtype(dtype).itemsize


def factorisation_bytes(lengths: Iterable[int], capacity: int, dtype: np.dtype) -> int:
    """Of its bases, and of its small matrix with the copies that decomposing it takes."""
    small = 6 * capacity**2 * np.promote_types(dtype, np.float64).itemsize
    return small + sum(basis_bytes(length, capacity, dtype) for length in lengths)


def random_block(rng: np.random.Generator, shape: tuple[int, int], dtype: Any) -> np.ndarray:
    block = aligned_empty(shape, dtype)
    reals = as_reals(block)
    rng.random(dtype=reals.dtype, out=reals)
    reals -= 0.5
    return block


def _runs(tiles: np.ndarray, n_vectors: int) -> list[slice]:
    """As many tiles as leave that many vectors of each in the cache. Singly, threads would queue for the GIL."""
    step = 1 + 192 // max(1, n_vectors)
    return [slice(first, first + step) for first in range(0, len(tiles), step)]


class _Share(NamedTuple):
    """One thread's tiles."""

    rows: slice
    tiles: np.ndarray
    own: tuple[np.ndarray, ...]
    """The tiles and the scratch arrays, as the kernel takes them."""
    products: np.ndarray
    """Of all threads."""


class Basis:
    """Up to ``capacity`` orthonormal vectors, of which ``count`` are in use."""

    def __init__(self, length: int, capacity: int, dtype: Any, job: Job, rng: np.random.Generator) -> None:
        self.length, self.count, self.dtype = length, 0, np.dtype(dtype)
        self.job, self._rng = job, rng
        self._double = np.promote_types(dtype, np.float64)
        self._eps = float(np.finfo(dtype).eps)
        self._lanes = simd.lanes(simd.register_bytes() // np.finfo(dtype).dtype.itemsize)
        self._i = 1j if self.dtype.kind == "c" else None
        n_tiles, self._tile_length = _tiling(length, self.dtype)
        self._tiles = aligned_empty((n_tiles, capacity, self._tile_length), dtype)
        last, filled = divmod(length, self._tile_length)
        self._tiles[last : last + 1, :, filled:] = self._tiles[last + 1 :] = 0
        self._shares: dict[int, list[_Share]] = {}
        self._n_recombined = 0
        self.newest = np.empty((length, 0), dtype)
        """The block that was appended last, as columns. The next overwrites it."""

    @property
    def capacity(self) -> int:
        return int(self._tiles.shape[1])

    def _shares_for(self, work: float) -> list[_Share]:
        """``work`` is nanoseconds for each of the ``length`` entries."""
        n_tiles, capacity, step = self._tiles.shape
        n_threads = min(self.job.threads_for(work * self.length), n_tiles)
        if n_threads > 2 and n_threads != self.job.n_threads:  # each count has scratch arrays of its own
            n_threads = 1 << (n_threads.bit_length() - 1)
        if n_threads not in self._shares:
            small = (capacity + kernels.GROUP, WIDEST_BLOCK)
            products = np.zeros((3, n_threads, *small), self._double)
            self._shares[n_threads] = shares = []
            for thread in range(n_threads):
                first, end = n_tiles * thread // n_threads, n_tiles * (thread + 1) // n_threads
                tiles = self._tiles[first:end]
                removed, divider = np.zeros(small, self._double), np.zeros((WIDEST_BLOCK,) * 2, self._double)
                sums = as_reals(aligned_zeros((WIDEST_BLOCK, step), self.dtype))
                own = (as_reals(tiles), removed, np.zeros(small, self.dtype), divider, sums)
                shares.append(_Share(slice(first * step, end * step), tiles, own, products))
        return self._shares[n_threads]

    def _in_parallel(self, function: Callable[[_Share], Any], work: float) -> None:
        shares = self._shares_for(work)
        run_parallel(lambda thread: function(shares[thread]), len(shares))

    def _put(self, first: int, columns: np.ndarray) -> None:
        step = self._tile_length
        for number, tile in enumerate(self._tiles):
            stretch = columns[number * step : (number + 1) * step].T
            tile[first : first + len(stretch), : stretch.shape[1]] = stretch

    def _run(self, first: int, end: int, span: tuple[int, int, int], columns: np.ndarray) -> tuple[Any, Any, float]:
        """Run stages of the kernel. Return the block's coefficients, all threads' inner products, and the growth."""
        _, block, stop = span
        shares = self._shares_for(0.003 * (stop - block) * self.dtype.itemsize * (stop + 20))
        greatest, like, i = 0.01 / self._eps, self._lanes, self._i
        columns, newest = as_reals(columns), as_reals(self.newest)

        def run_stages(stages: tuple[int, int, float], thread: int) -> float:
            rows, _, own, products = shares[thread]
            return kernels.orthonormalise(stages, span, columns[rows], newest[rows], products, thread, own, like, i)

        if len(shares) == 1:
            growth = run_stages((first, end, greatest), 0)
        else:
            for stage in range(first, end):
                growth = run_parallel(partial(run_stages, (stage, stage + 1, greatest)), len(shares))[0]
        removed = shares[0].own[1][:stop, : stop - block].copy()
        return removed, shares[0].products, growth if growth <= greatest else math.inf

    def append(self, columns: np.ndarray, coupled: int = 0) -> np.ndarray:
        """Orthonormalise ``columns`` against the basis and add them. Return C with ``columns = vectors @ C``.

        In exact arithmetic they are orthogonal to the vectors before ``coupled``. A dependent column gives way to a
        random one, and fewer are added where the space is full.
        """
        block, width = self.count, columns.shape[1]
        end, columns = block + width, np.ascontiguousarray(columns)
        if self.newest.shape[1] != width:
            self.newest = aligned_zeros(columns.shape, self.dtype)
        last_stage = kernels.NORMALISE + (end <= self.length)
        coefficients, products, growth = self._run(kernels.PUT, last_stage, (coupled, block, end), columns)
        if end > self.length or growth == math.inf:
            if not np.isfinite(products[kernels.PUT, :, block:end, :width]).all():
                raise ValueError(
                    "A product with the matrix is not finite. Divide the matrix by a large constant first."
                )
            coefficients[block:], growth = np.eye(width), math.inf

        # Cholesky QR is repeated while it magnifies what is left of the old vectors.
        for attempt in itertools.count():
            if growth <= _HARMLESS_GROWTH:
                self.count = end
                return coefficients
            if growth == math.inf or attempt == 3:
                more = self._append_singly(width)
            else:
                more, _, growth = self._run(kernels.REMOVE_COUPLED, last_stage, (block, block, end), columns)
                if growth == math.inf:
                    more[block:] = np.eye(width)
            more = more @ coefficients[block:]
            more[:block] += coefficients[:block]
            coefficients = more
            if self.count > block or len(more) < end:
                break
        return coefficients

    def _append_singly(self, width: int) -> np.ndarray:
        """Finish ``append`` by Gram-Schmidt, a vector at a time: slow, but it copes with any rank."""
        block = self.count
        coefficients = np.zeros((min(block + width, self.length), width), self._double)
        for column in range(width):
            row = self.count
            self._tiles[:, row] = self._tiles[:, block + column]
            removed, norm = self._project_one(row)
            coefficients[:row, column] = removed
            if row < self.length:
                coefficients[row, column] = norm
                while norm == 0:
                    self._put(row, random_block(self._rng, (self.length, 1), self.dtype))
                    _, norm = self._project_one(row)
                self._tiles[:, row] /= norm
                self.count += 1
        added = self._tiles[:, block : self.count].swapaxes(1, 2)
        self.newest = added.reshape(len(added) * self._tile_length, self.count - block)[: self.length].copy()
        return coefficients

    def _project_one(self, row: int) -> tuple[np.ndarray, float]:
        """Orthogonalise one vector against all before it. Return what went, and the norm left: 0 if dependent."""
        removed, negligible = np.zeros(row, self._double), float(np.finfo(self.dtype).tiny) / self._eps
        while True:
            parts, products, _ = self._run(kernels.REMOVE_COUPLED, kernels.NORMALISE, (row, row, row + 1), self.newest)
            removed += parts[:row, 0]
            before, after = products[kernels.REMOVE_COUPLED :, :, row, 0].sum(axis=1).real
            negligible = max(negligible, before * self._eps**2)
            if after <= negligible or after > before / 2:
                return removed, math.sqrt(after) if after > negligible else 0.0

    def grow(self, capacity: int) -> None:
        old, self._tiles = self._tiles, aligned_zeros((len(self._tiles), capacity, self._tile_length), self.dtype)
        self._tiles[:, : self.count] = old[:, : self.count]
        self._shares.clear()

    def adopt(self, columns: np.ndarray) -> None:
        """Add vectors that are already orthonormal to the basis and to each other."""
        self._put(self.count, columns)
        self.count += columns.shape[1]

    def recombine(self, first: int, mixture: np.ndarray, keep_rest: bool) -> None:
        """Replace the ``len(mixture)`` vectors from ``first`` on by their combinations, its columns."""
        n_old, n_new = mixture.shape
        rest = slice(first + n_old, self.count if keep_rest else first + n_old)
        self.count = first + n_new + rest.stop - rest.start
        # Rounding in float32 sums builds up from one restart to the next, so only the first few may use them.
        self._n_recombined += 1
        transposed = np.ascontiguousarray(mixture.T, self.dtype if self._n_recombined <= 2 else self._double)

        def recombine_tiles(share: _Share) -> None:
            for run in _runs(share.tiles, n_new):
                tiles = share.tiles[run]
                tiles[:, first : first + n_new] = transposed @ tiles[:, first : first + n_old]
                tiles[:, first + n_new : self.count] = tiles[:, rest]

        self._in_parallel(recombine_tiles, 0.02 * mixture.size)

    def combinations(self, mixture: np.ndarray) -> np.ndarray:
        """The first ``len(mixture)`` vectors times ``mixture``, as the columns of a double-precision array."""
        step, mixture = self._tile_length, mixture.astype(self.dtype)
        columns = aligned_empty((len(self._tiles) * step, mixture.shape[1]), self._double)

        def combine_tiles(share: _Share) -> None:
            out = columns[share.rows].reshape(len(share.tiles), step, -1)
            for run in _runs(share.tiles, mixture.shape[1]):
                np.matmul(share.tiles[run, : len(mixture)].swapaxes(1, 2), mixture, out=out[run])

        self._in_parallel(combine_tiles, 0.02 * mixture.size)
        return columns[: self.length]


def orthonormalised(columns: np.ndarray, job: Job, rng: np.random.Generator) -> np.ndarray:
    """The Q of a QR factorisation, completed at random where the columns are dependent."""
    length, width = columns.shape
    basis = Basis(length, width, columns.dtype, job, rng)
    for first in range(0, width, WIDEST_BLOCK):
        basis.append(columns[:, first : first + WIDEST_BLOCK])
    return basis.combinations(np.eye(width))
