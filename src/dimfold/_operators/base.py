"""The operator protocol, and the operators that are built from other operators."""

import abc
from typing import Any

import numpy as np

from dimfold._kernels.aligned import aligned_copy
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import Block
from dimfold._operators.rank_one import combine_rows, subtract_outer


class Operator(abc.ABC):
    """An M x N linear map A, known only by its products.

    Each product takes a 2-D block of column vectors, of any width and of type ``dtype`` (float64 or complex128). It
    leaves the block unchanged and returns a new one, which may be a strided view. It also takes a block of the matching
    single precision, which permits it to work, and answer, in that.
    """

    job: Job
    shape: tuple[int, int]
    dtype: np.dtype
    has_sums: bool = True
    """One of ``apply`` and ``adjoint`` may keep a copy of its result for each thread."""
    gains_by_single: bool = True
    """Its products with blocks in single precision may be faster."""

    @abc.abstractmethod
    def apply(self, V: np.ndarray) -> np.ndarray:
        """``A @ V``."""

    @abc.abstractmethod
    def adjoint(self, U: np.ndarray) -> np.ndarray:
        """``A' @ U``, with the conjugate transpose."""

    @abc.abstractmethod
    def cost(self, width: int) -> float:
        """Rough nanoseconds, on one thread, of ``apply`` on ``width`` vectors. ``gram`` takes about twice as long."""

    def gram(self, V: np.ndarray) -> np.ndarray:
        """``A' @ A @ V``."""
        return self.adjoint(self.apply(V))

    def outer_gram(self, U: np.ndarray) -> np.ndarray:
        """``A @ A' @ U``."""
        return self.apply(self.adjoint(U))

    def gram_with_bias(self, V: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With ``T = A @ V + bias``: ``A' @ T`` and the column sums of T. Centring needs both from one pass."""
        T = self.apply(V)
        T += bias
        return self.adjoint(T), np.ones(len(T)) @ T

    def rows_in_memory(self) -> Block | None:
        """The matrix that the operator is, if it is nothing else and lies in memory."""
        return None

    def gram_memory(self, width: int) -> int:
        """The least bytes that ``gram`` needs for ``width`` vectors, its result included."""
        return (self.shape[0] + 2 * self.shape[1]) * width * self.dtype.itemsize


class Wrapper(Operator):
    """An operator that costs what ``inner`` costs."""

    def __init__(self, inner: Operator) -> None:
        self.inner, self.job, self.shape, self.dtype = inner, inner.job, inner.shape, inner.dtype
        self.has_sums, self.gains_by_single = inner.has_sums, inner.gains_by_single

    def cost(self, width: int) -> float:
        return self.inner.cost(width)


class Adjoint(Wrapper):
    """``inner'``."""

    def __init__(self, inner: Operator) -> None:
        super().__init__(inner)
        self.shape = (inner.shape[1], inner.shape[0])

    def apply(self, V: np.ndarray) -> np.ndarray:
        return self.inner.adjoint(V)

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        return self.inner.apply(U)

    def gram(self, V: np.ndarray) -> np.ndarray:
        return self.inner.outer_gram(V)

    def outer_gram(self, U: np.ndarray) -> np.ndarray:
        return self.inner.gram(U)

    def gram_memory(self, width: int) -> int:
        return self.inner.gram_memory(width) + 2 * self.shape[1] * width * self.dtype.itemsize


class Shifted(Wrapper):
    """``inner + shift * I``, for a square ``inner``."""

    def __init__(self, inner: Operator, shift: complex) -> None:
        super().__init__(inner)
        self.shift = shift

    def apply(self, V: np.ndarray) -> np.ndarray:
        return self.inner.apply(V) + self.shift * V

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        return self.inner.adjoint(U) + np.conj(self.shift) * U


class Centred(Wrapper):
    """``inner`` with ``center`` subtracted from each row."""

    def __init__(self, inner: Operator, center: np.ndarray) -> None:
        super().__init__(inner)
        self.center = center.astype(inner.dtype)
        self._conjugate = self.center.conj()

    def apply(self, V: np.ndarray) -> np.ndarray:
        return subtract_outer(self.job, self.inner.apply(V), None, combine_rows(self.job, self.center, V))

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        return subtract_outer(self.job, self.inner.adjoint(U), self._conjugate, combine_rows(self.job, None, U))

    def gram(self, V: np.ndarray) -> np.ndarray:
        W, sums = self.inner.gram_with_bias(V, -combine_rows(self.job, self.center, V))
        return subtract_outer(self.job, W, self._conjugate, sums)

    def gram_memory(self, width: int) -> int:
        return self.inner.gram_memory(width)


class Demeaned(Wrapper):
    """``inner`` centred on its column means, by work on vectors of length M alone: the cheap way for a wide matrix."""

    def _demean(self, U: np.ndarray, copies: bool = False) -> np.ndarray:
        return subtract_outer(self.job, U, None, combine_rows(self.job, None, U) / len(U), copies)

    def apply(self, V: np.ndarray) -> np.ndarray:
        return self._demean(self.inner.apply(V))

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        return self.inner.adjoint(self._demean(U, copies=True))

    def outer_gram(self, U: np.ndarray) -> np.ndarray:
        return self._demean(self.inner.outer_gram(self._demean(U, copies=True)))

    def gram_memory(self, width: int) -> int:
        return self.inner.gram_memory(width)


class Weighted(Wrapper):
    """``inner @ diag(weights)``. One real number weights all columns alike."""

    def __init__(self, inner: Operator, weights: Any) -> None:
        super().__init__(inner)
        self._column = np.reshape(weights, (-1, 1))
        # Extreme weights stand for entries that float32 cannot hold. So may a zero.
        self._least_dtype = np.float32 if 1e-15 < self._column.min() <= self._column.max() < 1e15 else np.float64

    def _weigh(self, W: np.ndarray) -> np.ndarray:
        return np.multiply(W, self._column.astype(W.real.dtype, copy=False), out=W)

    def _weighted_copy(self, V: np.ndarray) -> np.ndarray:
        return self._weigh(aligned_copy(V, np.promote_types(V.dtype, self._least_dtype)))

    def apply(self, V: np.ndarray) -> np.ndarray:
        return self.inner.apply(self._weighted_copy(V))

    def adjoint(self, U: np.ndarray) -> np.ndarray:
        return self._weigh(self.inner.adjoint(U.astype(np.promote_types(U.dtype, self._least_dtype), copy=False)))

    def gram(self, V: np.ndarray) -> np.ndarray:
        return self._weigh(self.inner.gram(self._weighted_copy(V)))

    def gram_memory(self, width: int) -> int:
        return self.inner.gram_memory(width) + self.shape[1] * width * self.dtype.itemsize
