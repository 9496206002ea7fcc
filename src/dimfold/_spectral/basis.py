"""An orthonormal basis that grows a block at a time."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._spectral import tiles as kernels

STAT=[0,0]
import os
_TILE_BYTES = 4096
_WIDEST_BLOCK = 16


def _tiling(length: int, dtype: np.dtype) -> tuple[int, int]:
    """The number of tiles and their length."""
    n_tiles = math.ceil(length * dtype.itemsize / _TILE_BYTES)
    return n_tiles, 16 * math.ceil(length / n_tiles / 16)


def basis_bytes(length: int, capacity: int, dtype: Any) -> int:
    return math.prod(_tiling(length, np.dtype(dtype))) * capacity * np.dtype(dtype).itemsize


def random_block(rng: np.random.Generator, shape: tuple[int, int], dtype: Any) -> np.ndarray:
    block = rng.random(shape) - 0.5
    return block + 1j * (rng.random(shape) - 0.5) if np.dtype(dtype).kind == "c" else block


class Basis:
    """Up to ``capacity`` orthonormal vectors, of which ``count`` are in use. Sums over them are in double precision."""

    def __init__(self, length: int, capacity: int, dtype: Any, job: Job, rng: np.random.Generator) -> None:
        self.length, self.count, self.dtype = length, 0, np.dtype(dtype)
        self._job, self._rng = job, rng
        self._double = np.promote_types(dtype, np.float64)
        self._eps = float(np.finfo(dtype).eps)
        n_tiles, self._tile_length = _tiling(length, self.dtype)
        self._tiles = simd.aligned_zeros((n_tiles, capacity, self._tile_length), dtype)
        self._lanes = simd.lanes(simd.register_bytes() // self.dtype.itemsize)
        self._negligible = float(os.environ.get('X', 0.25)) * self._eps
        self._shares: dict[int, list[tuple[np.ndarray, slice, np.ndarray]]] = {}
        self.newest = np.empty((length, 0), dtype)
        """The block that was appended last, as columns."""

    def _in_parallel(self, function: Callable[[np.ndarray, slice, np.ndarray], Any], work: float) -> list[Any]:
        """Call ``function(tiles, their rows, scratch)`` on each thread. ``work`` is nanoseconds per row."""
        n_threads = min(self._job.threads_for(work * self.length), len(self._tiles))
        if n_threads not in self._shares:
            step = self._tile_length
            cuts = [len(self._tiles) * thread // n_threads for thread in range(n_threads + 1)]
            self._shares[n_threads] = [
                (self._tiles[a:b], slice(a * step, b * step), simd.aligned_zeros((_WIDEST_BLOCK, step), self.dtype))
                for a, b in itertools.pairwise(cuts)
            ]
        shares = self._shares[n_threads]
        if n_threads == 1:
            return [function(*shares[0])]
        return run_parallel(lambda thread: function(*shares[thread]), n_threads)

    def _put(self, first: int, columns: np.ndarray) -> None:
        columns = np.ascontiguousarray(columns)
        self._in_parallel(lambda tiles, rows, _: kernels.put_columns(tiles, first, columns[rows]), columns.shape[1] / 2)

    def _sweep(self, block: int, end: int, first: int, remove: Any = None, negligible: float = 0.0) -> np.ndarray:
        """One pass over the basis, for vectors ``block:end``. Return the inner products of all up to ``end`` with them.

        Those before ``first`` are left as zeros. Beforehand, the parts that an earlier sweep found are removed, except
        ``negligible`` ones, which are zeroed in ``remove``.
        """
        width, group = end - block, kernels.GROUP
        padded = (end + group, -(-width // group) * group)
        coefficients = np.zeros(padded, self.dtype)
        is_used = np.empty(0 if remove is None else -(-block // group), bool)
        n_used = len(is_used) and kernels.select_groups(remove, block, negligible, coefficients, is_used)

        def by_kernel(tiles: np.ndarray, _: slice, scratch: np.ndarray) -> np.ndarray:
            products = np.zeros(padded)
            kernels.sweep(tiles, block, end, is_used, coefficients, first, products, scratch[: padded[1]], self._lanes)
            return np.ascontiguousarray(products[:end, :width])

        def by_blas(tiles: np.ndarray, *_: Any) -> np.ndarray:
            products, used = np.zeros((end, width), self._double), slice(group * is_used.argmax() if n_used else 0, block)
            if n_used:
                tiles[:, block:end] -= coefficients[used, :width].T @ tiles[:, used]
            products[first:] = (tiles[:, first:end] @ tiles[:, block:end].conj().swapaxes(1, 2)).sum(axis=0).conj()
            return products

        function = by_blas if self.dtype.kind == "c" else by_kernel
        STAT[0] += n_used; STAT[1] += end - first
        first_part, *others = self._in_parallel(function, 0.03 * padded[1] * (end - first + n_used + 4))
        return sum(others, first_part)

    def _normalise(self, block: int, inverse: np.ndarray) -> None:
        inverse, columns = inverse.astype(self.dtype), simd.aligned_zeros((self.length, len(inverse)), self.dtype)
        self._in_parallel(lambda tiles, rows, _: kernels.normalise(tiles, block, inverse, columns[rows]), len(inverse))
        self.newest = columns

    def append(self, columns: np.ndarray, coupled: int = 0) -> np.ndarray:
        """Orthonormalise ``columns`` against the basis and add them. Return C with ``columns = vectors @ C``.

        In exact arithmetic they are orthogonal to the vectors before ``coupled``. A dependent column gives way to a
        random one, and fewer are added where the space is full.
        """
        block, width = self.count, columns.shape[1]
        end = block + width
        self._put(block, columns)
        coefficients = self._sweep(block, end, coupled)
        if not math.isfinite(coefficients[block:].trace().real):
            raise ValueError("A product with the matrix is not finite. Divide the matrix by a large constant first.")
        products = self._sweep(block, end, 0, coefficients)
        factor = np.eye(width, dtype=self._double)

        # Cholesky QR, repeated while it magnifies what is left of the old vectors.
        for attempt in range(3 if end <= self.length else 0):
            gram = self._sweep(block, end, block, products, self._negligible)[block:]
            coefficients[:block] += products[:block] @ factor if attempt else products[:block]
            step, inverse = np.zeros((2, width, width), self._double)
            growth = kernels.factorise(gram, products[block:], step, inverse)
            if growth**2 * self._eps > 0.01:
                break
            self._normalise(block, inverse)
            factor = step @ factor if attempt else step
            if growth**2 * self._eps < max(1e-13, 16 * self._eps):
                coefficients[block:], self.count = factor, end
                return coefficients
            products = self._sweep(block, end, 0)

        rest = self._append_singly(width) @ factor
        rest[:block] += coefficients[:block]
        return rest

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
        self._normalise(block, np.eye(self.count - block))
        return coefficients

    def _project_one(self, row: int) -> tuple[np.ndarray, float]:
        """Orthogonalise one vector against all before it. Return what was removed, and the norm left: 0 if dependent."""
        removed = np.zeros(row, self._double)
        products = self._sweep(row, row + 1, 0)
        negligible = max(products[row, 0].real * self._eps**2, float(np.finfo(self.dtype).tiny) / self._eps)
        while True:
            removed += products[:row, 0]
            before, products = products[row, 0].real, self._sweep(row, row + 1, 0, products)
            after = products[row, 0].real
            if after <= negligible or after > before / 2:
                return removed, math.sqrt(after) if after > negligible else 0.0

    def adopt(self, columns: np.ndarray) -> None:
        """Add vectors that are already orthonormal to the basis and to each other."""
        self._put(self.count, columns)
        self.count += columns.shape[1]

    def recombine(self, first: int, mixture: np.ndarray, keep_rest: bool) -> None:
        """Replace the ``len(mixture)`` vectors from ``first`` on by their combinations, its columns."""
        n_old, n_new = mixture.shape
        rest = slice(first + n_old, self.count if keep_rest else first + n_old)
        self.count = first + n_new + rest.stop - rest.start
        transposed = np.ascontiguousarray(mixture.T, self.dtype)

        def recombine_tiles(tiles: np.ndarray, *_: Any) -> None:
            combined = np.empty((n_new, self._tile_length), self.dtype)
            for tile in tiles:
                tile[first : first + n_new] = np.matmul(transposed, tile[first : first + n_old], out=combined)
                tile[first + n_new : self.count] = tile[rest]

        self._in_parallel(recombine_tiles, 0.03 * mixture.size)

    def combinations(self, mixture: np.ndarray) -> np.ndarray:
        """The first ``len(mixture)`` vectors times ``mixture``, as the columns of a double-precision array."""
        step, mixture = self._tile_length, mixture.astype(self.dtype)
        columns = np.empty((len(self._tiles) * step, mixture.shape[1]), self._double)

        def combine_tiles(tiles: np.ndarray, rows: slice, _: Any) -> None:
            for tile, out in zip(tiles, columns[rows].reshape(len(tiles), step, -1), strict=True):
                np.matmul(tile[: len(mixture)].T, mixture, out=out)

        self._in_parallel(combine_tiles, 0.03 * mixture.size)
        return columns[: self.length]


def orthonormalised(columns: np.ndarray, job: Job, rng: np.random.Generator) -> np.ndarray:
    """The Q of a QR factorisation, completed at random where the columns are dependent."""
    length, width = columns.shape
    basis = Basis(length, width, columns.dtype, job, rng)
    for first in range(0, width, _WIDEST_BLOCK):
        basis.append(columns[:, first : first + _WIDEST_BLOCK])
    return basis.combinations(np.eye(width))
