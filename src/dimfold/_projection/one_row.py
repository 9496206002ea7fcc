"""One row at a time, in microseconds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from dimfold._kernels.jit import read_only
from dimfold._matrix.blocks import SparseBlock, result_dtype
from dimfold._matrix.seam import check_out
from dimfold._projection.matrix import RandomMatrix
from dimfold._projection.row_checks import ONE_ROW


def _usual_indices(array: np.ndarray) -> np.ndarray:
    """Integers as contiguous int32 or int64, in which 2**63 and above turn negative. Anything else as it is."""
    if array.dtype.kind not in "iu":
        return array
    return array.astype(np.int32 if array.dtype == np.int32 else np.int64, order="C", copy=False)


def _usual_values(array: np.ndarray) -> np.ndarray:
    return array.astype(result_dtype(array.dtype), order="C", copy=False) if array.dtype.kind in "biuf" else array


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
    return np.require(_usual_indices(array), requirements="A")


def _checked_values(values: Any, n_entries: int) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"values must hold real numbers, not {array.dtype}.")
    if array.shape != (n_entries,):
        raise ValueError(f"values must have one number for each of the {n_entries} indices, not shape {array.shape}.")
    array = np.require(_usual_values(array), requirements="A")
    if not (finite := np.isfinite(array)).all():
        found = "NaN" if np.isnan(array[finite.argmin()]) else "infinity"
        raise ValueError(f"values contains {found} at position {finite.argmin()}. Replace it with a finite number.")
    return array


def _checked_out(out: Any, n_components: int, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    result = check_out(out, (n_components,), values.dtype)
    if np.may_share_memory(result, values) or np.may_share_memory(result, indices):
        raise ValueError("out shares memory with the input, which is only read. Pass a separate array.")
    return result


def row_projector(R: RandomMatrix) -> Callable[[Any, Any, Any], np.ndarray]:
    """Return ``project(indices, values, out)``.

    A kernel checks the row that it is given, so a tidy row goes straight to the compiled code, past even Numba's own
    look at the argument types. What the kernel turns down is sorted and tried again, and then examined in Python.
    """
    kernel, arguments = R.kernel_call()
    n_components, ndarray, empty = R.n_components, np.ndarray, np.empty
    compiled: dict[Any, Callable[..., bool]] = {}  # by the types and strides of contiguous indices and values

    def examine(indices: Any, values: Any, out: Any) -> np.ndarray:
        indices = checked_features(indices, R.n_features, "indices")
        values = _checked_values(values, len(indices))
        result = empty(n_components, values.dtype) if out is None else _checked_out(out, n_components, indices, values)
        R.project_sparse(
            SparseBlock.of(np.array([0, len(indices)], indices.dtype), indices, values, R.n_features), result
        )
        layout = indices.dtype, values.dtype, (indices.itemsize,), (values.itemsize,)
        if layout not in compiled:
            example = ONE_ROW[indices.dtype], read_only(indices), read_only(values), result, *arguments
            compiled[layout] = partial(kernel.compile(tuple(map(numba.typeof, example))), ONE_ROW[indices.dtype])
        return result if out is None else out

    def project(given_indices: Any, given_values: Any, out: Any) -> np.ndarray:
        indices, values = given_indices, given_values
        if type(indices) is not ndarray or type(values) is not ndarray:
            indices, values = np.asarray(indices), np.asarray(values)
        run = compiled.get((indices.dtype, values.dtype, indices.strides, values.strides))
        if run is None:
            indices, values = _usual_indices(indices), _usual_values(values)
            run = compiled.get((indices.dtype, values.dtype, indices.strides, values.strides))
        if run is None or len(indices) != len(values):
            return examine(given_indices, given_values, out)
        result = empty(n_components, values.dtype) if out is None else _checked_out(out, n_components, indices, values)
        if not run(indices, values, result, *arguments):
            order = indices.argsort()
            if not run(indices[order], values[order], result, *arguments):
                return examine(given_indices, given_values, out)
        return result if out is None else out

    return project
