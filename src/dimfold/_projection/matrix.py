"""The random matrix R: what identifies it, and the kernels that multiply by it."""

import math
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.jit import read_only
from dimfold._kernels.job import Job
from dimfold._kernels.threads import run_parallel
from dimfold._matrix.blocks import SparseBlock, count_entries, index_dtype
from dimfold._matrix.sorting import as_floats, sorted_rows
from dimfold._projection import full_rows
from dimfold._projection.all_signs import project_all_signs
from dimfold._projection.few_columns import FEW_COLUMNS, project_few_columns
from dimfold._projection.few_features import SLACK, project_few_features
from dimfold._projection.generator import (
    FEATURES_PER_RUN,
    LEAST_FULL_DENSITY,
    WIDEST_NARROW_BLOCK,
    gap_factor,
    stream_of,
)
from dimfold._projection.narrow_blocks import project_narrow_blocks
from dimfold._projection.scattered import project_scattered

KINDS = ("sparse", "gaussian", "unit", "signs")
MOST_FEATURES, MOST_COMPONENTS, LEAST_DENSITY = 2**63 - 1, 2**30, 2.0**-32

# Of R, where all of it must be generated: some tens of seconds on one core.
_MOST_SWEPT_ENTRIES = 2**36
# Nanoseconds of work from which it pays to set up a table of rows.
_WORTH_A_TABLE = 30_000
# Signs are made faster than they are fetched from beyond the second-level cache.
_SIGN_TABLE_BYTES = 1 << 18
_NOTHING_KEPT = np.empty(0, np.float32), np.empty((0, 2), np.int64)


class Identity(NamedTuple):
    """All that R depends on. ``nonzeros`` belongs to the sparse kind; ``density`` is the share of non-zeros."""

    kind: str
    n_features: int
    n_components: int
    nonzeros: int | None
    density: float
    seed: int


class RandomMatrix(NamedTuple):
    """R, ready for products. It is plain data, and small."""

    n_features: int
    n_components: int
    stream: int
    scale: Any
    """The factor on the generator's entries: a number, or for ``"full"`` an array of one or of one for each column."""
    family: str
    """Which kernel serves sparse rows: ``"narrow"``, ``"scattered"``, ``"signs"`` or ``"full"``."""
    pattern: Any
    """Where R has non-zeros: the ``pattern`` of ``scattered``, which ``"narrow"`` shares, or the ``threshold`` of
    ``full_rows``."""
    cost: float
    """Rough nanoseconds for each stored entry of X."""

    @property
    def is_dense(self) -> bool:
        return self.family in ("signs", "full")

    @property
    def most_kept_bytes(self) -> int:
        """The most spare bytes that ``project_sparse`` can use."""
        return (2 * self.n_features + full_rows.CHUNK) * (4 * (self.n_components + full_rows.STEP) + 16)

    def kernel_call(self) -> tuple[Any, tuple[Any, ...]]:
        """The kernel for sparse rows, and its arguments after ``indptr, indices, data, out``."""
        common = self.stream, self.n_features, self.n_components, self.scale
        if self.family == "narrow":
            if self.pattern[0] == self.n_components <= FEW_COLUMNS:
                return project_few_columns, common
            return project_narrow_blocks, (*common, self.pattern[0])
        if self.family == "scattered":
            return project_scattered, (*common, self.pattern)
        if self.family == "signs":
            return project_all_signs, common
        return full_rows.project_full_rows, (*common[:-1], read_only(self.scale), self.pattern, *_NOTHING_KEPT)

    def project_sparse(self, block: SparseBlock, out: np.ndarray, spare_bytes: int = 0) -> None:
        """Overwrite ``out`` with ``block @ R``. Up to ``spare_bytes`` go to keeping rows of R that recur."""
        kernel, arguments = self.kernel_call()
        n_entries, n_cells = count_entries(block), self.n_features * self.n_components
        if self.is_dense and spare_bytes and n_entries * self.cost > _WORTH_A_TABLE:
            most_bytes = min(spare_bytes, _SIGN_TABLE_BYTES) if self.family == "signs" else spare_bytes
            if n_entries > 2 * self.n_features and 4 * n_cells + 12 * self.n_features < most_bytes:
                kernel, arguments = project_few_features, (self.n_features, self.n_components, *self._table(out.dtype))
            elif self.family == "full":
                arguments = (*arguments[:-2], *self._places(n_entries, spare_bytes))
        block, flat = as_floats(block), out.reshape(-1)
        if not kernel(*block[:3], flat, *arguments) and not kernel(*sorted_rows(block)[:3], flat, *arguments):
            refuse_overflow(out.dtype)

    def _table(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        scales, n_cells = np.zeros(self.n_components + SLACK, dtype), self.n_features * self.n_components
        scales[:-SLACK] = self.scale
        table = aligned_zeros((n_cells + SLACK,), np.float32)
        unscaled = self._replace(scale=np.ones(1) if self.family == "full" else 1.0)
        unscaled.rows(np.arange(self.n_features, dtype=np.int32), table[:n_cells])
        return scales, table

    def _places(self, n_entries: int, spare_bytes: int) -> tuple[np.ndarray, np.ndarray]:
        width = min(full_rows.STRIP, self.n_components + -self.n_components % full_rows.STEP)
        most = min(2 * self.n_features - 1, n_entries // 8, spare_bytes // (4 * width + 16) - full_rows.CHUNK)
        if most < 2:
            return _NOTHING_KEPT
        n_places = 1 << (most.bit_length() - 1)
        return aligned_zeros(((n_places + full_rows.CHUNK) * width,), np.float32), np.empty((n_places, 2), np.int64)

    def rows(self, features: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Overwrite ``out`` with those rows of R, rounded to its type, and return it."""
        self.project_sparse(one_hot_rows(features, out.dtype, self.n_features), out)
        return out


def one_hot_rows(features: np.ndarray, dtype: Any, n_features: int) -> SparseBlock:
    indptr = np.arange(len(features) + 1, dtype=index_dtype(max(n_features, len(features))))
    return SparseBlock.of(indptr, features.astype(indptr.dtype, copy=False), np.ones(len(features), dtype), n_features)


def refuse_overflow(dtype: np.dtype) -> NoReturn:
    remedy = "Convert the input to float64, or divide" if dtype == np.float32 else "Divide"
    raise ValueError(f"The result overflows {dtype}. {remedy} it by a large constant first.")


def check_sweep(n_features: int, n_components: int, purpose: str, remedy: str) -> None:
    if n_features * max(n_components, full_rows.STEP) > _MOST_SWEPT_ENTRIES:
        raise ValueError(
            f"{purpose} must generate all of R, so N x max(D, 64) may be at most 2**36, "
            f"but N is {n_features:,} and D is {n_components:,}. {remedy}"
        )


def _unit_scales(stream: int, n_features: int, n_components: int, job: Job) -> np.ndarray:
    """What brings each Gaussian column to the length ``sqrt(N / D)``. The order of the sums is part of the format."""
    n_threads = job.threads_for(n_features * n_components / 4)
    padded = n_components + -n_components % full_rows.STEP
    tasks = ((first, column) for first in range(0, n_features, FEATURES_PER_RUN) for column in range(0, padded, 1024))
    squares = np.zeros(padded)

    def sum_run(first: int, column: int) -> np.ndarray:
        sums = np.zeros(min(1024, padded - column))
        full_rows.sum_gaussian_squares(stream, first, min(first + FEATURES_PER_RUN, n_features), column, sums)
        return sums

    while wave := [task for _, task in zip(range(n_threads), tasks, strict=False)]:
        for (_, column), sums in zip(wave, run_parallel(lambda i: sum_run(*wave[i]), len(wave)), strict=True):
            squares[column : column + len(sums)] += sums
    squares = squares[:n_components]
    return np.sqrt(np.divide(n_features / n_components, squares, out=np.zeros(n_components), where=squares > 0))


def random_matrix(identity: Identity, job: Job) -> RandomMatrix:
    kind, n_features, n_components, nonzeros, density, seed = identity
    stream = stream_of(seed)
    common = n_features, n_components, stream
    if nonzeros is not None:
        family = "narrow" if n_components <= nonzeros * WIDEST_NARROW_BLOCK else "scattered"
        return RandomMatrix(*common, 1 / math.sqrt(nonzeros), family, (nonzeros, 0.0, 0), 0.5 + 0.35 * nonzeros)
    if kind == "unit":
        return RandomMatrix(
            *common, _unit_scales(stream, n_features, n_components, job), "full", 0, 4 + n_components / 6
        )
    scale = 1 / math.sqrt(density * n_components)
    if kind == "gaussian":
        return RandomMatrix(*common, np.array([scale]), "full", 0, 4 + n_components / 6)
    if density == 1:
        return RandomMatrix(*common, scale, "signs", None, 2 + n_components / 64)
    if density >= LEAST_FULL_DENSITY:
        return RandomMatrix(*common, np.array([scale]), "full", math.floor(density * 2**31), 4 + n_components / 14)
    # Below this word the first gap passes the last column. The margin covers the error of the generator's logarithm.
    least_word = math.floor(2**32 * math.exp(1.001 * n_components * math.log1p(-density)) * (1 - 1e-9))
    pattern = (0, gap_factor(density), least_word)
    return RandomMatrix(*common, scale, "scattered", pattern, 3 + 3 * density * n_components)
