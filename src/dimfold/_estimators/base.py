"""What every estimator shares: scikit-learn's protocol, written once and without importing scikit-learn."""

import contextlib
import functools
import inspect
import os
import reprlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from dimfold._arguments import check_choice
from dimfold._errors import NotFittedError
from dimfold._estimators.frames import CONTAINERS, as_frame, check_same_names, global_container
from dimfold._estimators.model_file import write_model
from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix, column_names
from dimfold._matrix.seam import Matrix

# These describe the machine and the caller, not the model.
_JOB_PARAMETERS = ("n_threads", "max_memory", "progress")
_signature: Callable[[type], inspect.Signature] = functools.cache(inspect.signature)


def default_parameters(estimator: type) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in _signature(estimator).parameters.items()}


def _not_fitted_error(message: str) -> NotFittedError:
    """Ours, and also scikit-learn's wherever somebody could be catching that."""
    theirs = getattr(sys.modules.get("sklearn.exceptions"), "NotFittedError", None)
    if theirs is None:
        return NotFittedError(message)
    members = {"__module__": "dimfold", "__reduce__": lambda error: (_not_fitted_error, error.args)}
    return type("NotFittedError", (NotFittedError, theirs), members)(message)


def _short_repr(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return " ".join(f"array({np.array2string(value, threshold=6, edgeitems=2, separator=', ')})".split())
    return reprlib.repr(value) if isinstance(value, list | tuple) else repr(value)


class Estimator:
    """A subclass stores its constructor's arguments as given, and supplies ``_read``, ``_fit`` and ``_transform``.

    Everything else in its ``__dict__`` is fitted state, made of arrays, numbers, strings and None only, so that it can
    be saved without pickle. ``_fit`` assigns new arrays and alters no old ones, so that a failed fit can be undone.
    """

    n_threads: int | None
    max_memory: int | str | None
    progress: bool
    n_features_in_: int
    n_components_: int
    feature_names_in_: np.ndarray

    def _read(self, X: Any, job: Job, *, fitting: bool) -> Matrix:
        """Check ``X``, and bind it to ``job``."""
        raise NotImplementedError

    def _fit(self, matrix: Matrix) -> None:
        raise NotImplementedError

    def _transform(self, matrix: Matrix, out: np.ndarray | None) -> Any:
        raise NotImplementedError

    def _fit_transform(self, matrix: Matrix, out: np.ndarray | None) -> Any:
        self._fit(matrix)
        return self._transform(matrix, out)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to the rows of ``X``. ``y`` is ignored."""
        with self._fitting(X) as matrix:
            self._fit(matrix)
        return self

    def transform(self, X: Any, out: np.ndarray | None = None) -> Any:
        """The rows of ``X`` in the reduced space, written to ``out`` (an array or a memory map) if it is given."""
        self._check_fitted()
        with self._job() as job:
            scores = self._transform(self._read_like_fitted(X, job), out)
        return self._in_container(scores, X)

    def fit_transform(self, X: Any, y: Any = None, *, out: np.ndarray | None = None) -> Any:
        """``fit(X).transform(X, out)``, checking ``X`` only once."""
        with self._fitting(X) as matrix:
            scores = self._fit_transform(matrix, out)
        return self._in_container(scores, X)

    @contextlib.contextmanager
    def _fitting(self, X: Any) -> Iterator[Matrix]:
        """Yield the checked ``X``. An error or Ctrl-C leaves the old model whole."""
        before = self.__dict__.copy()
        try:
            with self._job() as job:
                matrix = self._read(X, job, fitting=True)
                yield matrix
            self._remember_features(X, matrix)
        except BaseException:
            self.__dict__ = before
            raise

    def _job(self) -> Job:
        return Job(self.n_threads, self.max_memory, self.progress)

    def _remember_features(self, X: Any, matrix: Matrix) -> None:
        self.n_features_in_ = matrix.shape[1]
        self.__dict__.pop("feature_names_in_", None)
        if (names := column_names(X)) is not None:
            self.feature_names_in_ = names

    def _read_like_fitted(self, X: Any, job: Job) -> Matrix:
        self._check_names(X, job)  # first, because selecting an absent name gives a column of NaN
        matrix = self._read(X, job, fitting=False)
        self._check_width(matrix)
        return matrix

    def _check_names(self, X: Any, job: Job) -> None:
        if "feature_names_in_" in self.__dict__:
            check_same_names(self.feature_names_in_, column_names(X, job))

    def _check_width(self, matrix: Matrix) -> None:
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
            raise _not_fitted_error(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, by name."""
        return {name: getattr(self, name) for name in default_parameters(type(self))}

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments. They are checked at the next ``fit``."""
        known = default_parameters(type(self))
        if unknown := params.keys() - known.keys():
            raise ValueError(f"{type(self).__name__} has no parameter {min(unknown)!r}. It has {', '.join(known)}.")
        for name, value in params.items():
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        defaults = default_parameters(type(self))
        texts = {name: _short_repr(value) for name, value in self.get_params().items()}
        changed = [f"{name}={text}" for name, text in texts.items() if text != repr(defaults[name])]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(sparse=True),
        )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns that ``transform`` returns: ``pca0``, ``pca1`` and so on."""
        self._check_fitted()
        if input_features is not None:
            if not np.array_equal(input_features, self.__dict__.get("feature_names_in_", input_features)):
                raise ValueError("input_features is not equal to feature_names_in_. Pass the names seen in fit.")
            if len(input_features) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to number of features ({self.n_features_in_}), "
                    f"not {len(input_features)}."
                )
        prefix = type(self).__name__.lower()
        return np.array([f"{prefix}{number}" for number in range(self.n_components_)], dtype=object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Have ``transform`` and ``fit_transform`` return ``"pandas"`` or ``"polars"`` frames, or ``"default"``."""
        if transform is not None:
            check_choice("transform", transform, CONTAINERS)
            self._sklearn_output_config = {"transform": transform}  # the one attribute that clone carries over
        return self

    def _in_container(self, scores: Any, X: Any) -> Any:
        chosen = self.__dict__.get("_sklearn_output_config")
        container = chosen["transform"] if chosen else global_container()
        if container == "default":
            return scores
        check_choice("transform_output", container, CONTAINERS)
        return as_frame(container, scores, self.get_feature_names_out(), X)

    def _saved_state(self) -> dict[str, Any]:
        """The attributes that ``load`` restores. Their names and meanings are part of the file format."""
        left_out = {*default_parameters(type(self)), "_sklearn_output_config"}
        return {name: value for name, value in self.__dict__.items() if name not in left_out}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, which ``dimfold.load`` reads in this release and every later one.

        The file appears whole or not at all. ``n_threads``, ``max_memory``, ``progress`` and ``set_output`` are not
        saved, and a ``random_state`` that is a generator becomes ``None``.
        """
        self._check_fitted()
        if not type(self).__module__.startswith("dimfold."):
            raise TypeError(f"load could not rebuild your subclass {type(self).__name__}. Store it with pickle.")
        parameters = {name: value for name, value in self.get_params().items() if name not in _JOB_PARAMETERS}
        if type(parameters["random_state"]).__module__.startswith("numpy.random"):
            parameters["random_state"] = None
        write_model(path, type(self).__name__, parameters, self._saved_state())
