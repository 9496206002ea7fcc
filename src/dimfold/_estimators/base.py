"""What every estimator shares: scikit-learn's protocol, written once and without importing scikit-learn."""

import inspect
from typing import Any, Self

import numpy as np

from dimfold._errors import NotFittedError
from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix, column_names
from dimfold._matrix.seam import Matrix


class Estimator:
    """A subclass stores its constructor's arguments untouched, and supplies ``_fit`` and ``_transform``.

    Everything else in its ``__dict__`` is fitted state, made of arrays, numbers, strings and None only, so that it can
    be saved without pickle. ``_fit`` assigns that state last, so that a failed fit leaves the old model whole.
    """

    n_threads: int | None
    max_memory: int | str | None
    progress: bool
    n_features_in_: int
    n_components_: int
    feature_names_in_: np.ndarray

    def _read(self, X: Any, job: Job, *, fitting: bool) -> Matrix:
        """Check ``X``. A subclass overrides this to ask for more, or for less."""
        return as_matrix(X, job, min_rows=int(fitting), canonical=fitting)

    def _fit(self, matrix: Matrix) -> None:
        raise NotImplementedError

    def _transform(self, matrix: Matrix, out: np.ndarray | None) -> Any:
        raise NotImplementedError

    def _fit_transform(self, matrix: Matrix, out: np.ndarray | None) -> Any:
        self._fit(matrix)
        return self._transform(matrix, out)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to the rows of ``X``. ``y`` is ignored."""
        with self._job() as job:
            matrix = self._read(X, job, fitting=True)
            self._fit(matrix)
        self._remember_features(X, matrix)
        return self

    def transform(self, X: Any, out: np.ndarray | None = None) -> Any:
        """The rows of ``X`` in the reduced space, written to ``out`` (an array or a memory map) if it is given."""
        self._check_fitted()
        with self._job() as job:
            return self._transform(self._read_like_fitted(X, job), out)

    def fit_transform(self, X: Any, y: Any = None, *, out: np.ndarray | None = None) -> Any:
        """``fit(X).transform(X, out)``, checking ``X`` only once."""
        with self._job() as job:
            matrix = self._read(X, job, fitting=True)
            scores = self._fit_transform(matrix, out)
        self._remember_features(X, matrix)
        return scores

    def _job(self) -> Job:
        return Job(self.n_threads, self.max_memory, self.progress)

    def _remember_features(self, X: Any, matrix: Matrix) -> None:
        self.n_features_in_ = matrix.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if (names := column_names(X)) is not None:
            self.feature_names_in_ = names

    def _read_like_fitted(self, X: Any, job: Job) -> Matrix:
        matrix = self._read(X, job, fitting=False)
        self._check_features(X, matrix)
        return matrix

    def _check_features(self, X: Any, matrix: Matrix) -> None:
        if matrix.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {matrix.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input. Select the columns used in fit, in the same order, or fit again."
            )

    def _read_scores(self, Y: Any, job: Job) -> Matrix:
        """Check the argument of ``inverse_transform``."""
        self._check_fitted()
        scores = as_matrix(Y, job, name="Y", min_rows=0)
        if scores.shape[1] != self.n_components_:
            raise ValueError(
                f"Y has {scores.shape[1]} columns, but this {type(self).__name__} has {self.n_components_} components. "
                "Pass what transform returned."
            )
        return scores

    def __sklearn_is_fitted__(self) -> bool:
        return "n_features_in_" in self.__dict__

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        known = self.get_params()
        for name, value in params.items():
            if name not in known:
                raise ValueError(f"{type(self).__name__} has no parameter {name!r}. It has {', '.join(known)}.")
            setattr(self, name, value)
        return self
