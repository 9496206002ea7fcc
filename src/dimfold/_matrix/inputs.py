"""The door through which every entry point takes its matrix."""

from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.checks import checked_block, unwrap_sparse_frame
from dimfold._matrix.seam import InMemory, Matrix


def as_matrix(
    X: Any,
    job: Job,
    *,
    name: str = "X",
    min_rows: int = 1,
    allow_complex: bool = False,
    allow_dask: bool = True,
    canonical: bool = True,
) -> Matrix:
    """Check ``X`` and bind it to ``job``. ``canonical=False`` lets sparse rows stay unsorted and hold duplicates."""
    block = checked_block(unwrap_sparse_frame(X), job, name=name, allow_complex=allow_complex, canonical=canonical)
    matrix = InMemory(block, job)
    check_size(matrix.shape, name, min_rows)
    return matrix


def check_size(shape: tuple[int, int], name: str = "X", min_rows: int = 1) -> None:
    for count, least, unit in ((shape[0], min_rows, "sample"), (shape[1], 1, "feature")):
        if count < least:
            raise ValueError(f"{name} has {count} {unit}(s) (shape={shape}) while a minimum of {least} is required.")


def column_names(X: Any) -> np.ndarray | None:
    """The names of the columns of a DataFrame or a source, if all of them are strings."""
    names = getattr(X, "columns", None)
    if names is None or not all(isinstance(name, str) for name in names):
        return None
    return np.asarray(names, dtype=object)
