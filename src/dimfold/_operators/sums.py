"""Sums over sparse rows in two levels: stretches of entries in the type of the vectors, then the stretches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dimfold._kernels import simd
from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import Block, as_reals, count_entries
from dimfold._matrix.seam import InMemory, LocalMatrix, Matrix
from dimfold._operators.rank_one import add_into, in_parts

_LANES = simd.lanes(4)


@kernel
def _drain(part: np.ndarray, total: np.ndarray) -> None:
    n_rows, width = total.shape
    for row in range(n_rows):
        for column in range(0, width, len(_LANES)):
            source, target = row * part.shape[1] + column, row * width + column
            run = simd.convert(simd.load(part, source, _LANES), total.dtype)
            simd.store(total, target, simd.load(total, target, _LANES) + run)
            simd.store(part, source, simd.zeros(part, _LANES))


class Sums:
    """One thread's. ``function(part, block, ...)`` adds to the first columns of ``part``, which may have more."""

    def __init__(self, function: Callable[..., None], part: np.ndarray, width: int, dtype: np.dtype) -> None:
        self._function, self._part, self._n_entries = function, part, 0
        self.total = aligned_zeros((len(part), width), dtype)

    @classmethod
    def of(cls, function: Callable[..., None], shape: tuple[int, int], dtype: np.dtype, total_dtype: Any) -> "Sums":
        return cls(function, aligned_zeros(shape, dtype), shape[1], total_dtype)

    def add(self, block: Block, *arguments: Any, stretch: float) -> None:
        self._function(self._part, block, *arguments)
        self._n_entries += (n_entries := count_entries(block) + 1)
        if self._n_entries + n_entries > stretch:  # another such block would make it too long
            self.settled(Job(n_threads=1))

    def settled(self, job: Job) -> np.ndarray:
        if self._n_entries:
            in_parts(job, self.total, lambda rows: _drain(as_reals(self._part[rows]), as_reals(self.total[rows])), 2)
        self._n_entries = 0
        return self.total

    def __getstate__(self) -> dict[str, Any]:
        """A worker sends on only the total."""
        return {"total": self.settled(Job(n_threads=1)), "_n_entries": 0}


def local_job(matrix: Matrix) -> Job:
    """For adding up the totals of ``reduce``. Dask's workers get one of their own."""
    return matrix.job if isinstance(matrix, LocalMatrix) else Job(n_threads=1)


def _combined(job: Job, sums: Sums, more: Sums) -> Sums:
    add_into(job, sums.settled(job), more.settled(job))
    return sums


def add_up(matrix: Matrix, start: Callable[[], Sums], stretch: int | None, **options: Any) -> np.ndarray:
    """``matrix.reduce``, with at most ``stretch`` entries in each sum of the first level."""
    # In memory each block is a whole stretch, and what a Dask task returns must not change afterwards.
    longest = 0 if isinstance(matrix, InMemory) or matrix.sum_cost else stretch or np.inf
    add, job = partial(Sums.add, stretch=longest), local_job(matrix)
    return matrix.reduce(add, start, partial(_combined, job), max_entries=stretch, **options).settled(job)
