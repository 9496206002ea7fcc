"""The door through which every entry point takes its matrix."""

from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from dimfold._kernels.job import Job
from dimfold._matrix.by_columns import ByColumns, converted_bytes
from dimfold._matrix.checks import checked_block, dense_numbers, sound_columns, unwrap_sparse_frame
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
) -> Matrix:
    """Check ``X`` and bind it to ``job``. The rows of a source or a Dask array are checked as they are read.

    ``canonical=False`` lets sparse rows keep their duplicates. ``once`` says that one pass is likely. A caller
    that ``converts_late`` may do without the rows of a CSC matrix, and plans no memory before it asks for them.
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
    elif columns := sound_columns(X, job, allow_complex, canonical):
        matrix = ByColumns(columns, job, name)
        if not converts_late:
            matrix.block  # noqa: B018
    else:
        hold_conversion(X := unwrap_sparse_frame(X), job, name)
        matrix = InMemory(checked_block(X, job, name=name, allow_complex=allow_complex, canonical=canonical), job)
    check_size(matrix.shape, name, min_rows)
    return matrix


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
