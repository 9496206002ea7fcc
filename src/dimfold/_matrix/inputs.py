"""The door through which every entry point takes its matrix."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._kernels.job import Job
from dimfold._matrix.blocks import SparseBlock
from dimfold._matrix.by_columns import ByColumns, converted_bytes
from dimfold._matrix.checks import checked_block, dense_numbers, is_finite_block, sound_columns, unwrap_sparse_frame
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.dask_arrays import DaskMatrix, is_dask, refuse_dask
from dimfold._matrix.sources.stored import as_source_if_mapped
from dimfold._matrix.sources.streamed import bind


def as_matrix(
    X: Any,
    job: Job,
    *,
    name: str = "X",
    min_rows: int = 1,
    allow_complex: bool = False,
    allow_dask: bool = True,
    canonical: bool = True,
    once: bool = False,
    converts_late: bool = False,
    checks_late: bool = False,
) -> Matrix:
    """Check ``X`` and bind it to ``job``. The rows of a source or a Dask array are checked as they are read.

    ``canonical=False`` lets sparse rows keep their duplicates. ``once`` says that one pass is likely. A caller
    that ``converts_late`` may do without the rows of a CSC matrix, and plans no memory before it asks for them. One
    that ``checks_late`` must call ``check_values``, as ``column_moments`` does, before it trusts a result.
    """
    matrix: Matrix
    if is_dask(X):
        if not allow_dask:
            raise refuse_dask(name)
        matrix = DaskMatrix(X, job, lazy=min_rows == 0, name=name, allow_complex=allow_complex, canonical=canonical)
    elif isinstance(X := as_source_if_mapped(X, job, name), Source):
        check = partial(checked_block, job=job, name=name, allow_complex=allow_complex, canonical=canonical)
        matrix = bind(X, job, check, once)
        dense_numbers(np.empty((0, 0), matrix.dtype), name, allow_complex)  # the type is refused before any pass
    elif columns := sound_columns(X, job, allow_complex, canonical, finite=not checks_late):
        matrix = ByColumns(columns, job, name)
        matrix.unchecked = (columns, name, X) if checks_late else None
        if not converts_late:
            matrix.block  # noqa: B018
    else:
        hold_conversion(X := unwrap_sparse_frame(X), job, name)
        block = checked_block(
            X, job, name=name, allow_complex=allow_complex, canonical=canonical, finite=not checks_late
        )
        matrix = InMemory(block, job)
        matrix.unchecked = (block, name, X) if checks_late else None
    check_size(matrix.shape, name, min_rows)
    return matrix


def check_values(matrix: Matrix, sums: np.ndarray | None = None) -> None:
    """Raise if ``matrix`` holds NaN or infinity. Finite ``sums``, in which every entry has a part, spare the pass."""
    if matrix.unchecked is not None:
        block, name, X = matrix.unchecked
        are_integers = (block.data if isinstance(block, SparseBlock) else block).dtype.kind in "biu"
        if not (are_integers or is_finite_block(block if sums is None else sums, matrix.job)):
            checked_block(X, matrix.job, name=name, allow_complex=True, canonical=False)  # to say where
        matrix.unchecked = None


def hold_conversion(X: Any, job: Job, name: str) -> None:
    is_sparse: bool = scipy.sparse.issparse(X)
    if is_sparse and X.format != "csr":
        job.hold(converted_bytes(X.nnz, X.shape, X.dtype), f"Converting {name} from {X.format.upper()} to CSR")


def check_size(shape: tuple[int, int], name: str = "X", min_rows: int = 1) -> None:
    for count, least, unit in ((shape[0], min_rows, "sample"), (shape[1], 1, "feature")):
        if count < least:
            raise ValueError(f"{name} has {count} {unit}(s) (shape={shape}) while a minimum of {least} is required.")


def column_names(X: Any, job: Job | None = None) -> np.ndarray | None:
    """The names of the columns of a DataFrame or a source, if all of them are strings. A table is read by ``job``."""
    if job is not None and isinstance(X, Source):
        X.load(job)
    names = getattr(X, "columns", None)
    if names is None or not all(isinstance(name, str) for name in names):
        return None
    return np.asarray(names, dtype=object)
