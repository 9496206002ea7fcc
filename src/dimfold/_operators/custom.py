"""The caller's own product, given as a SciPy ``LinearOperator``."""

import sys
from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.blocks import result_dtype
from dimfold._operators.base import Operator


def is_linear_operator(A: Any) -> bool:
    module = sys.modules.get("scipy.sparse.linalg")  # slow to import, and whoever has an operator has imported it
    return module is not None and isinstance(A, module.LinearOperator)


class CustomOperator(Operator):
    def __init__(self, linear_operator: Any, job: Job, dtype: Any = np.float64) -> None:
        self._operator, self.job = linear_operator, job
        self.shape = (int(linear_operator.shape[0]), int(linear_operator.shape[1]))
        self.result_dtype = result_dtype(np.dtype(linear_operator.dtype))
        self.dtype = np.promote_types(self.result_dtype, dtype)

    def cost(self, width: int) -> float:
        return width * (10_000 + 20 * sum(self.shape)) * self.job.n_threads

    def _takes_blocks(self, prefix: str) -> bool:
        """SciPy's stand-in for a missing matmat hands matvec N x 1 arrays, which many functions get wrong."""
        base = sys.modules["scipy.sparse.linalg"].LinearOperator
        is_given = getattr(self._operator, f"_CustomLinearOperator__{prefix}matmat_impl", True) is not None
        return is_given and type(self._operator)._matmat is not base._matmat

    def _product(self, prefix: str, block: np.ndarray) -> np.ndarray:
        block = np.array(block, self.dtype)  # the caller's function may change it, or return it
        if self._takes_blocks(prefix):
            result = np.array(getattr(self._operator, f"{prefix}matmat")(block))
        else:
            vectors = np.ascontiguousarray(block.T)
            result = np.array([np.array(getattr(self._operator, f"{prefix}matvec")(vector)) for vector in vectors]).T
        if result.shape != (expected := (self.shape[len(prefix)], block.shape[1])):
            raise ValueError(f"The operator returned a product of shape {result.shape}, not {expected}.")
        if result.dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError("The operator returned complex numbers, but its dtype is real. Give it a complex dtype.")
        if not np.isfinite(result).all():
            raise ValueError("The operator returned NaN or infinity for a finite vector. Check its data and its code.")
        return np.ascontiguousarray(result, self.dtype)

    def apply(self, V: np.ndarray) -> np.ndarray:
        return self._product("", V)

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        try:
            return self._product("r", U)
        except NotImplementedError:
            raise TypeError("svd needs products with the adjoint too. Give the LinearOperator an rmatvec.") from None
