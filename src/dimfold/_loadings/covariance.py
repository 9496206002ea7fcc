"""A covariance matrix C as the solvers see it: known by its products or by its entries, and deflated implicitly."""

import abc

import numpy as np

from dimfold._kernels.job import Job
from dimfold._loadings.vectors import dots, unit_vectors


class Covariance(abc.ABC):
    job: Job
    diagonal: np.ndarray
    has_entries = False
    """Whether ``blocks`` works, and ``rows`` costs no pass over the data."""

    def __len__(self) -> int:
        return len(self.diagonal)

    @abc.abstractmethod
    def times(self, X: np.ndarray) -> np.ndarray:
        """``X @ C`` for a 2-D ``X``."""

    def rows(self, features: np.ndarray) -> np.ndarray:
        return self.times(unit_vectors(features, len(self)))

    def blocks(self, supports: np.ndarray) -> np.ndarray:
        """``C[W, W]`` for each row W of ``supports``."""
        raise NotImplementedError

    def minus(self, left: np.ndarray, right: np.ndarray) -> "Covariance":
        """``C - left' @ right``, which must be symmetric."""
        return _Deflated(self, left, right)

    def damped(self, x: np.ndarray, product: np.ndarray, strength: float) -> "Covariance":
        """``B C B`` with ``B = I - strength x x'``, given ``product = C x``. At strength 1 it projects x out."""
        h = strength * product - strength**2 / 2 * dots(x, product) * x
        return self.minus(np.stack([x, h]), np.stack([h, x]))


class Explicit(Covariance):
    has_entries = True

    def __init__(self, entries: np.ndarray, job: Job) -> None:
        self.entries, self.job, self.diagonal = entries, job, entries.diagonal().copy()

    def times(self, X: np.ndarray) -> np.ndarray:
        if len(self) > 100 and 2 * len(used := np.flatnonzero(X.any(axis=0))) < len(self):
            return X[:, used] @ self.entries[used]
        return X @ self.entries

    def rows(self, features: np.ndarray) -> np.ndarray:
        return self.entries[features]

    def blocks(self, supports: np.ndarray) -> np.ndarray:
        return self.entries[supports[:, :, None], supports[:, None, :]]

    def minus(self, left: np.ndarray, right: np.ndarray) -> Covariance:
        if len(self) <= 100:  # so small that each later call would cost more than this arithmetic
            return Explicit(self.entries - left.T @ right, self.job)
        return super().minus(left, right)


class _Deflated(Covariance):
    def __init__(self, base: Covariance, left: np.ndarray, right: np.ndarray) -> None:
        self._base, self._left, self._right = base, left, right
        self.job, self.has_entries = base.job, base.has_entries
        self.diagonal = base.diagonal - np.einsum("ij,ij->j", left, right)

    def times(self, X: np.ndarray) -> np.ndarray:
        return self._base.times(X) - (X @ self._left.T) @ self._right

    def rows(self, features: np.ndarray) -> np.ndarray:
        return self._base.rows(features) - self._left.T[features] @ self._right

    def blocks(self, supports: np.ndarray) -> np.ndarray:
        return self._base.blocks(supports) - self._left.T[supports] @ self._right.T[supports].mT

    def minus(self, left: np.ndarray, right: np.ndarray) -> Covariance:
        return _Deflated(self._base, np.vstack([self._left, left]), np.vstack([self._right, right]))
