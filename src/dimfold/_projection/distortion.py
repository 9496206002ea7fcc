"""What a projection did to the distances between the caller's own rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimfold._arguments import check_integer, check_real, make_generator
from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import Block, SparseBlock
from dimfold._matrix.gathering import gathered
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.seam import InMemory, Matrix

# A sum of squares outside this range is taken again, in units that bring it inside.
_SAFE_SQUARES = (1e-250, 1e250)
_RESCALE = 2.0**600
_ENTRIES_PER_CALL = 20_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Distortion:
    """What ``distortion`` returns."""

    ratios: np.ndarray
    """For each pair, the squared distance in Y over that in X."""
    pairs: np.ndarray
    """The two row numbers behind each ratio."""
    n_equal: int
    """Pairs that were drawn but have no ratio, because their rows of X are equal."""

    def share_outside(self, eps: float) -> float:
        """The share of the ratios that lie outside ``1 - eps`` to ``1 + eps``."""
        return float(np.mean(np.abs(self.ratios - 1) > check_real("eps", eps, 0)))

    def __repr__(self) -> str:
        ratios = self.ratios
        half, most, nearly_all = np.quantile(np.abs(ratios - 1), [0.5, 0.95, 0.99], method="higher")
        equal = f" ({self.n_equal:,} pairs of equal rows left out)" if self.n_equal else ""
        return (
            f"Squared distances of {len(ratios):,} pairs, after over before{equal}:\n"
            f"  mean {ratios.mean():.3f}, standard deviation {ratios.std():.3f}, "
            f"from {ratios.min():.3f} to {ratios.max():.3f}\n"
            f"  half are within {half:.1%}, 95% within {most:.1%}, 99% within {nearly_all:.1%}"
        )


@kernel(inline=True)
def _sum_of_squares(indptr: Any, indices: Any, data: np.ndarray, a: int, b: int, unit: float) -> float:
    """Of the differences between rows ``a`` and ``b``, times ``unit``. NaN if either is out of order.

    Dense rows have no ``indptr``.
    """
    before, after = min(unit, 1.0), max(unit, 1.0)  # shrink before subtracting, but magnify after
    total = 0.0
    if data.ndim == 2:
        for column in range(data.shape[1]):
            total += ((data[a, column] * before - data[b, column] * before) * after) ** 2
    else:
        i, j, previous = np.intp(indptr[a]), np.intp(indptr[b]), -1
        while i < indptr[a + 1] or j < indptr[b + 1]:
            has_i, has_j = i < indptr[a + 1], j < indptr[b + 1]
            if has_i and has_j:
                has_i, has_j = indices[i] <= indices[j], indices[j] <= indices[i]
            column = indices[i if has_i else j]
            if column <= previous:
                return math.nan
            total += (((data[i] * before if has_i else 0.0) - (data[j] * before if has_j else 0.0)) * after) ** 2
            i, j, previous = i + has_i, j + has_j, column
    return total


@kernel
def _measure(indptr: Any, indices: Any, data: np.ndarray, pairs: np.ndarray, out: np.ndarray) -> None:
    """``out[pair]`` becomes the sum of squares, and the power of ``_RESCALE`` that the differences were taken times."""
    for pair in range(len(pairs)):
        a, b = pairs[pair, 0], pairs[pair, 1]
        total, power = _sum_of_squares(indptr, indices, data, a, b, 1.0), 0.0
        if not _SAFE_SQUARES[0] < total < _SAFE_SQUARES[1]:
            power = 1.0 if total < 1 else -1.0
            total = _sum_of_squares(indptr, indices, data, a, b, _RESCALE if total < 1 else 1 / _RESCALE)
        out[pair, 0], out[pair, 1] = total, power


def _measure_block(block: Block, pairs: np.ndarray, out: np.ndarray, row_entries: float, job: Job) -> None:
    arrays = block[:3] if isinstance(block, SparseBlock) else (None, None, block)
    n_threads = min(len(pairs), job.threads_for(4 * len(pairs) * row_entries))
    step = max(1, min(math.ceil(len(pairs) / n_threads), int(_ENTRIES_PER_CALL / (2 * row_entries))))
    for wave in range(0, len(pairs), n_threads * step):
        parts = [slice(first, first + step) for first in range(wave, min(wave + n_threads * step, len(pairs)), step)]
        run_parallel(lambda i, parts=parts: _measure(*arrays, pairs[parts[i]], out[parts[i]]), len(parts))  # type: ignore[misc]


def _squared_distances(matrix: Matrix, pairs: np.ndarray) -> np.ndarray:
    """For each pair, what ``_measure`` gives."""
    job, out = matrix.job, np.empty(pairs.shape)
    row_entries = 1 + matrix.n_entries / matrix.shape[0]
    if isinstance(matrix, InMemory) and (matrix.is_sparse or matrix.block.dtype == matrix.dtype):  # type: ignore[union-attr]
        _measure_block(matrix.block, pairs, out, row_entries, job)
        if not np.isnan(out).any():  # or some rows are unsorted, and are measured on a copy
            return out
    pair_bytes = 2 * 40 * row_entries  # two rows, as pieces and then joined
    step = max(1, int(job.room(2 * len(pairs) * pair_bytes) / (2 * pair_bytes)))
    with job.holding(step * pair_bytes, "distortion"):
        for first in range(0, len(pairs), step):
            wanted, places = np.unique(pairs[first : first + step].ravel(), return_inverse=True)
            _measure_block(gathered(matrix, wanted, sort=True), places.reshape(-1, 2), out[first:], row_entries, job)
    return out


def _draw_pairs(n_rows: int, n_pairs: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct pairs of distinct rows: all of them, if there are no more than asked for."""
    n_possible = min(n_rows * (n_rows - 1) // 2, 2**63 - 1)
    numbers = np.arange(n_possible) if n_possible <= n_pairs else rng.choice(n_possible, n_pairs, replace=False)
    offsets, rows = np.divmod(numbers, n_rows)  # each pair once: around a ring, at offsets up to half of it
    return np.sort(np.column_stack([rows, (rows + offsets + 1) % n_rows]), axis=1)


def distortion(
    X: Any,
    Y: Any,
    *,
    n_pairs: int = 10_000,
    rng: Any = None,
    n_threads: int | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
) -> Distortion:
    """Compare the squared distances between rows of ``Y`` with those between the same rows of ``X``.

    ``n_pairs`` random pairs are measured, or all if there are fewer. The result has ``.ratios``, and prints a summary.
    """
    n_pairs, generator = check_integer("n_pairs", n_pairs), make_generator(rng)
    with Job(n_threads, max_memory, progress) as job:
        before = as_matrix(X, job, min_rows=2, allow_dask=False, once=True)
        after = as_matrix(Y, job, name="Y", min_rows=2, allow_dask=False, once=True)
        n_rows = before.shape[0]
        if after.shape[0] != n_rows:
            raise ValueError(f"X has {n_rows} rows, but Y has {after.shape[0]}. Pass X and its projection.")
        n_pairs = min(n_pairs, n_rows * (n_rows - 1) // 2)
        job.hold(64 * n_pairs, f"Measuring {n_pairs:,} pairs")
        pairs = _draw_pairs(n_rows, n_pairs, generator)
        old, new = _squared_distances(before, pairs), _squared_distances(after, pairs)
    differ = old[:, 0] > 0
    if not differ.any():
        raise ValueError(f"The rows of X are equal in all {n_pairs:,} pairs drawn, so there is no distance to compare.")
    old, new = old[differ], new[differ]
    (old_fraction, old_power), (new_fraction, new_power) = np.frexp(old[:, 0]), np.frexp(new[:, 0])
    powers = new_power - old_power + (2 * math.log2(_RESCALE) * (old[:, 1] - new[:, 1])).astype(np.int32)
    with np.errstate(over="ignore"):
        return Distortion(np.ldexp(new_fraction / old_fraction, powers), pairs[differ], n_pairs - len(old))
