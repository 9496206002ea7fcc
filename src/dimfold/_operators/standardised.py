"""A matrix, centred and scaled implicitly and without loss of accuracy: the operator that PCA decomposes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimfold._kernels.jit import kernel
from dimfold._matrix.blocks import as_reals, result_dtype
from dimfold._matrix.prepared import with_offsets
from dimfold._matrix.seam import Matrix
from dimfold._matrix.statistics import Moments
from dimfold._operators.base import Centred, Demeaned, Operator, Weighted
from dimfold._operators.matrix import MatrixOperator

# Implicit centring loses the digits by which a column's centre exceeds its deviations. Beyond this factor the centre
# is subtracted from the stored entries instead, a block at a time.
LARGEST_IMPLICIT_CENTRE = 1e3
# In A'A the loss is squared. A product in float32 has about as few digits to spare.
LARGEST_CENTRE_IN_SQUARES = 30.0
_LEAST_DIVISOR = 1e-307


def safe_norm(values: np.ndarray) -> float:
    """The 2-norm, without overflow or underflow."""
    reals = as_reals(np.ravel(values)).astype(np.float64, copy=False)
    # For a long vector, BLAS would wake its threads.
    if 1e-200 < (squares := np.vdot(reals, reals) if len(reals) < 10_000 else np.einsum("i,i", reals, reals)) < 1e200:
        return math.sqrt(squares)
    sizes = np.abs(reals)
    largest = float(sizes.max(initial=0))
    return largest * math.sqrt(np.square(sizes / largest).sum()) if 0 < largest < math.inf else largest


def _hypot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy's own is not vectorised, unlike its complex modulus."""
    pairs = a.astype(np.complex128)
    pairs.imag = np.abs(b) if b.dtype.kind == "c" else b
    return np.abs(pairs)


@kernel
def add_squared_lengths(indptr: Any, indices: Any, data: Any, center: Any, weights: Any, lengths: Any) -> None:
    """From the squared length of an empty row, centred and weighted, to each row's: an entry replaces one term."""
    for row in range(len(lengths)):
        change = 0.0
        for entry in range(np.uintp(indptr[row]), np.uintp(indptr[row + 1])):
            column = np.uintp(indices[entry])
            value = data[entry] * weights[column]
            change += value * (value - 2 * center[column] * weights[column])
        lengths[row] += change


def unit_for(norm: float) -> float:
    """A power of two that brings ``norm`` where its fourth power is far from overflow and underflow; mostly 1."""
    if not math.isfinite(norm):
        raise ValueError("The norm of the matrix overflows float64. Divide the matrix by a large constant first.")
    return 1.0 if norm == 0 or 1e-25 < norm < 1e25 else math.ldexp(1.0, min(1000, -math.frexp(norm)[1]))


def standard_deviations(moments: Moments, n_rows: int) -> np.ndarray:
    """With divisor M - 1, and 1 for a constant column: what ``scale=True`` divides by."""
    deviations = np.where(moments.spread > 0, moments.spread / math.sqrt(max(1, n_rows - 1)), 1.0)
    if deviations[column := deviations.argmin()] <= _LEAST_DIVISOR:
        raise ValueError(
            f"Column {column} has a standard deviation of {deviations[column]:.1e}, which is too small to divide by. "
            "Multiply it by a large constant first."
        )
    return deviations


def column_vector(name: str, value: Any, n_columns: int, allow_complex: bool = False) -> np.ndarray:
    """Check an argument that has a number for each column."""
    vector = np.asarray(value)
    if vector.dtype.kind not in ("biufc" if allow_complex else "biuf"):
        raise TypeError(f"{name} must be a vector of {'' if allow_complex else 'real '}numbers, not {value!r:.60}.")
    if vector.shape not in ((n_columns,), (1, n_columns), (n_columns, 1)):
        raise ValueError(f"{name} must have one entry for each of the {n_columns} columns, not shape {vector.shape}.")
    if not np.isfinite(vector).all():
        raise ValueError(f"{name} has NaN or infinity at position {np.isfinite(vector).argmin()}.")
    return vector.ravel().astype(np.promote_types(result_dtype(vector.dtype), np.float64))


def resolve_center_and_scale(
    moments: Moments | None, shape: tuple[int, int], center: Any, scale: Any
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """The vectors that ``center`` and ``scale`` stand for. True takes them from ``moments``."""

    def resolve(name: str, value: Any, measure: Callable[[Moments], np.ndarray]) -> np.ndarray | None:
        if value is None or isinstance(value, bool | np.bool_):
            if value and moments is None:
                raise ValueError(f"{name}=True needs the entries of the matrix. With an operator, pass a vector.")
            return measure(moments) if value and moments is not None else None
        return column_vector(name, value, shape[1], allow_complex=name == "center")

    center = resolve("center", center, lambda moments: moments.mean)
    scale = resolve("scale", scale, lambda moments: standard_deviations(moments, shape[0]))
    if scale is not None and not (is_usable := scale > _LEAST_DIVISOR).all():
        column = is_usable.argmin()
        raise ValueError(f"scale must be positive, but it is {scale[column]} for column {column}. Use 1 to leave it.")
    return center, scale


@dataclass(frozen=True)
class Standardisation:
    """How ``A = unit * (X - center) / scale`` is applied: as ``((X - offsets) - center) * weights``.

    ``unit`` is a power of two that keeps the squares of A's singular values within range.
    """

    offsets: np.ndarray | None
    """What is subtracted from the stored entries."""
    center: np.ndarray | None
    """What is left to subtract implicitly."""
    weights: np.ndarray | None
    """Zero for a column of A that is all zeros, so that it adds no rounding noise."""
    unit: float
    stored_mean: np.ndarray
    """The column means of ``X - offsets``."""
    column_norms: np.ndarray
    """Of A."""
    uncentred_norm: float
    """The Frobenius norm that A would have without the implicit centring. Rounding errors follow it."""

    @classmethod
    def of(
        cls,
        moments: Moments,
        n_rows: int,
        center: np.ndarray | None,
        scale: np.ndarray | None,
        largest_implicit: float = LARGEST_IMPLICIT_CENTRE,
    ) -> "Standardisation":
        root = math.sqrt(n_rows)
        norms = uncentred = _hypot(moments.spread, root * moments.mean)
        offsets, weights = None, None if scale is None else 1 / scale
        if center is not None:
            norms = moments.spread if center is moments.mean else _hypot(moments.spread, root * (moments.mean - center))
            if (dwarfed := uncentred / largest_implicit > norms).any():
                if (vanishing := dwarfed & (norms == 0)).any():
                    weights = np.where(vanishing, 0, 1 if weights is None else weights)
                if (moved := dwarfed & ~vanishing).any():
                    offsets, center = np.where(moved, center, 0), np.where(moved, 0, center)
                    uncentred = np.where(moved, norms, uncentred)
        if weights is not None:
            norms, uncentred = norms * weights, uncentred * weights
        unit = unit_for(safe_norm(norms))
        if unit != 1:
            weights = np.full(len(norms), unit) if weights is None else weights * unit
        stored_mean = moments.mean if offsets is None else moments.mean - offsets
        return cls(offsets, center, weights, unit, stored_mean, norms * unit, safe_norm(uncentred) * unit)

    def stored(self, matrix: Matrix) -> Matrix:
        """``X - offsets``."""
        return matrix if self.offsets is None else with_offsets(matrix, self.offsets)

    @property
    def removes_mean(self) -> bool:
        return self.center is not None and np.array_equal(self.center, self.stored_mean)

    def operator(self, matrix: Matrix, single: bool = False) -> Operator:
        """A. ``matrix`` has all the rows that were measured: a wide one is centred on its own mean."""
        is_complex = self.center is not None and self.center.dtype.kind == "c"
        result: Operator = MatrixOperator(self.stored(matrix), np.complex128 if is_complex else np.float64, single)
        if self.center is not None:
            is_wide = matrix.shape[0] < matrix.shape[1]
            result = Demeaned(result) if is_wide and self.removes_mean else Centred(result, self.center)
        return result if self.weights is None else Weighted(result, self.weights)
