"""One row at a time, in microseconds."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from dimfold._kernels.jit import read_only
from dimfold._matrix.blocks import SparseBlock, result_dtype
from dimfold._matrix.seam import check_out
from dimfold._projection.matrix import RandomMatrix
from dimfold._projection.row_checks import ONE_ROW


def checked_features(features: Any, n_features: int, name: str) -> np.ndarray:
    """Feature numbers as a contiguous array of int32 or int64."""
    array = np.asarray(features)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a 1-D sequence of feature numbers, but it has shape {array.shape}.")
    if not len(array):
        return np.empty(0, np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers below 2**63, not {array.dtype}. For a mask, use np.flatnonzero.")
    if not 0 <= (low := int(array.min())) <= (high := int(array.max())) < n_features:
        raise ValueError(f"{name} holds {low if low < 0 else high}, but the features are 0 to {n_features - 1}.")
    return np.require(array, np.int32 if array.dtype == np.int32 else np.int64, "CA")


def _checked_values(values: Any, n_entries: int) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"values must hold real numbers, not {array.dtype}.")
    if array.shape != (n_entries,):
        raise ValueError(f"values must have one number for each of the {n_entries} indices, not shape {array.shape}.")
    array = np.require(array, result_dtype(array.dtype), "CA")
    if not (finite := np.isfinite(array)).all():
        found = "NaN" if np.isnan(array[finite.argmin()]) else "infinity"
        raise ValueError(f"values contains {found} at position {finite.argmin()}. Replace it with a finite number.")
    return array


def row_projector(R: RandomMatrix) -> Callable[[Any, Any, Any], np.ndarray]:
    """Return ``project(indices, values, out)``.

    A kernel checks the row that it is given, so a tidy row goes straight to the compiled code, past even Numba's own
    look at the argument types. Whatever the kernel turns down is examined in Python.
    """
    kernel, arguments = R.kernel_call()
    n_components, shape, ndarray, empty = R.n_components, (R.n_components,), np.ndarray, np.empty
    compiled: dict[Any, tuple[Any, np.ndarray]] = {}  # by the types and strides of contiguous indices and values

    def examine(indices: Any, values: Any, out: Any) -> np.ndarray:
        indices = checked_features(indices, R.n_features, "indices")
        values = _checked_values(values, len(indices))
        result = empty(n_components, values.dtype) if out is None else check_out(out, shape, values.dtype)
        if np.may_share_memory(result, values):
            raise ValueError("out shares memory with values, which are only read. Pass a separate array.")
        R.project_sparse(
            SparseBlock.of(np.array([0, len(indices)], indices.dtype), indices, values, R.n_features), result
        )
        layout = indices.dtype, values.dtype, (indices.itemsize,), (values.itemsize,)
        if layout not in compiled:
            example = ONE_ROW[indices.dtype], read_only(indices), read_only(values), result, *arguments
            compiled[layout] = kernel.compile(tuple(map(numba.typeof, example))), ONE_ROW[indices.dtype]
        return result if out is None else out

    def project(indices: Any, values: Any, out: Any) -> np.ndarray:
        if type(indices) is list and type(values) is list:
            indices, values = np.array(indices), np.array(values)
        if type(indices) is ndarray and type(values) is ndarray:
            dtype = values.dtype
            known = compiled.get((indices.dtype, dtype, indices.strides, values.strides))
            if known is not None and len(indices) == len(values):
                if out is None:
                    result = empty(n_components, dtype)
                elif np.may_share_memory(result := check_out(out, shape, dtype), values):
                    return examine(indices, values, out)
                if known[0](known[1], indices, values, result, *arguments):
                    return result if out is None else out
        return examine(indices, values, out)

    return project
