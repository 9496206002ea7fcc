"""Random projection by a matrix that is generated on the fly and never stored."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np

from dimfold._arguments import check_choice, check_integer, check_real, make_generator
from dimfold._estimators.base import Estimator
from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._matrix.sources.base import Source
from dimfold._projection.dimension import check_eps, min_dim, nonzeros_for_one_hot_rows, usual_nonzeros
from dimfold._projection.inverse import check_invertible, least_norm_preimage
from dimfold._projection.matrix import (
    KINDS,
    LEAST_DENSITY,
    MOST_COMPONENTS,
    MOST_FEATURES,
    Identity,
    RandomMatrix,
    check_sweep,
    one_hot_rows,
    random_matrix,
)
from dimfold._projection.one_row import checked_features, row_projector
from dimfold._projection.products import project

# The fitted attributes, in the order of Identity's fields.
_FITTED = ("kind_", "n_features_in_", "n_components_", "nonzeros_", "density_", "seed_")


def _is_auto(name: str, value: Any) -> bool:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be a number or "auto", not {value!r}.')
    return isinstance(value, str)


def _seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return check_integer("random_state", random_state, 0, 2**64 - 1)
    generator = np.random.default_rng() if random_state is None else make_generator(random_state)
    return int(generator.integers(2**53))  # exact in JSON and in a spreadsheet's numbers


class _Implied:
    """A fitted attribute that, until ``fit`` puts one in ``__dict__``, is worked out from the parameters."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __get__(self, model: Any, _: Any = None) -> Any:
        return self if model is None else getattr(model._identity(), self._field)


class RandomProjection(Estimator):
    """Project rows to ``n_components`` dimensions by a random matrix R, which roughly keeps their distances.

    R is generated from the seed wherever it is needed, and is the same on every CPU and in every release.

    Parameters
    ----------
    n_components
        The dimension D, or ``"auto"`` for ``min_dim(n_samples, eps)``.
    kind
        ``"sparse"`` has ``nonzeros`` signs for each feature, and drops none. ``"gaussian"`` has normal entries, and
        ``"unit"`` scales their columns to equal length. ``"signs"`` has independent signs at ``density``.
    nonzeros
        For ``"sparse"``. ``"auto"`` is ``ceil(sqrt(D) / 2)``, at least 8 and at most D. With ``n_components="auto"``
        it rises as far as one-hot rows need.
    density
        For ``"signs"``: 1 is Rademacher's matrix, 1/3 Achlioptas's, and ``"auto"`` Li's ``1 / sqrt(n_features)``.
    eps
        For ``n_components="auto"``: the tolerance on squared distances.
    n_features
        The width of the input. With it, an integer ``n_components`` and an integer seed, no ``fit`` is needed.
    random_state
        The seed, from 0 to ``2**64 - 1``. ``None`` draws a fresh one at each fit, and a generator gives one.

    Attributes
    ----------
    kind_, n_components_, nonzeros_, density_, seed_, n_features_in_
        These identify R. ``density_`` is its share of non-zeros; ``nonzeros_`` is None unless it is ``"sparse"``.
    """

    # What is derived from the attributes lives outside __dict__, so that it is never saved, copied or compared.
    __slots__ = ("_known_matrix", "_project_row")
    _known_matrix: RandomMatrix | None
    _project_row: Callable[[Any, Any, Any], np.ndarray] | None

    kind_: Any = _Implied("kind")
    n_features_in_: Any = _Implied("n_features")
    n_components_: Any = _Implied("n_components")
    nonzeros_: Any = _Implied("nonzeros")
    density_: Any = _Implied("density")
    seed_: Any = _Implied("seed")

    def __init__(
        self,
        n_components: int | str,
        *,
        kind: str = "sparse",
        nonzeros: int | str = "auto",
        density: float | str = 1.0,
        eps: float = 0.1,
        n_features: int | None = None,
        random_state: Any = None,
        n_threads: int | None = None,
        max_memory: int | str | None = None,
        progress: bool = False,
    ) -> None:
        self.n_components = n_components
        self.kind = kind
        self.nonzeros = nonzeros
        self.density = density
        self.eps = eps
        self.n_features = n_features
        self.random_state = random_state
        self.n_threads = n_threads
        self.max_memory = max_memory
        self.progress = progress

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        object.__setattr__(self, "_known_matrix", None)
        object.__setattr__(self, "_project_row", None)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = dict(state)

    def __sklearn_is_fitted__(self) -> bool:
        if "seed_" in self.__dict__:
            return True
        has_numbers = not isinstance(self.n_components, str) and isinstance(self.random_state, Integral)
        return has_numbers and self.n_features is not None

    def _identity(self) -> Identity:
        """From the fitted attributes or, if they say enough, from the parameters."""
        if "seed_" in self.__dict__:
            return Identity(*(self.__dict__[name] for name in _FITTED))
        self._check_fitted()
        return self._identify(self.n_features)

    def _identify(self, n_features: Any, n_samples: int = 0) -> Identity:
        n_features = check_integer("n_features", n_features, 1, MOST_FEATURES)
        check_choice("kind", self.kind, KINDS)
        eps, density = check_eps(self.eps), self._density(n_features)
        if is_auto := _is_auto("n_components", self.n_components):
            n_components = self._auto_dimension(n_samples, n_features, eps, density)
        else:
            n_components = check_integer("n_components", self.n_components, 1, MOST_COMPONENTS)
        nonzeros = None
        if self.kind == "sparse":
            if _is_auto("nonzeros", self.nonzeros):
                nonzeros = usual_nonzeros(n_components)
            else:
                nonzeros = check_integer("nonzeros", self.nonzeros, 1, n_components, "the number of components")
            if is_auto:
                nonzeros = nonzeros_for_one_hot_rows(n_samples, eps, n_components, nonzeros)
            density = nonzeros / n_components
        elif not _is_auto("nonzeros", self.nonzeros):
            raise ValueError(f'nonzeros is for kind="sparse", not for kind="{self.kind}". Leave it out.')
        if self.kind == "unit":
            check_sweep(n_features, n_components, 'kind="unit"', 'At such a width kind="gaussian" is all but the same.')
        return Identity(self.kind, n_features, n_components, nonzeros, density, _seed(self.random_state))

    def _density(self, n_features: int) -> float:
        is_auto = _is_auto("density", self.density)
        density = 1 / math.sqrt(n_features) if is_auto else check_real("density", self.density, LEAST_DENSITY, 1)
        if self.kind != "signs" and (is_auto or density != 1):
            raise ValueError(f'density is for kind="signs", not for kind="{self.kind}". Set that kind, or omit it.')
        return density

    @staticmethod
    def _auto_dimension(n_samples: int, n_features: int, eps: float, density: float) -> int:
        if density < 1 / 3:
            raise ValueError(
                f'n_components="auto" has no rule for a density under 1/3, such as {density:.3g}. Use kind="sparse", '
                "which is as fast, or give a number and check it with dimfold.distortion."
            )
        if n_samples < 2:
            raise ValueError('n_components="auto" keeps distances, but X has 1 sample. Use dimfold.min_dim instead.')
        n_components = min_dim(n_samples, eps)
        if n_components >= min(n_features, MOST_COMPONENTS):
            raise ValueError(
                f'n_components="auto" needs {n_components:,} dimensions to keep all distances among {n_samples:,} rows '
                f"within eps={eps:g}, which is no useful reduction of n_features={n_features}. Raise eps, or give a "
                f"number: min_dim(n_samples, eps, share=0.01) = {min_dim(n_samples, eps, share=0.01):,} keeps 99% of "
                "the distances, and dimfold.distortion shows what a smaller one does."
            )
        return n_components

    def _matrix(self, job: Job) -> RandomMatrix:
        if (R := self._known_matrix) is None:
            object.__setattr__(self, "_known_matrix", R := random_matrix(self._identity(), job))
        return R

    def _read(self, X: Any, job: Job, *, fitting: bool) -> Matrix:
        return as_matrix(X, job, min_rows=int(fitting), canonical=False, once=True)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Settle R for the shape of ``X``. A source is not read through, unless ``"auto"`` must count its rows."""
        if not isinstance(X, Source) or X.is_measured or _is_auto("n_components", self.n_components):
            return super().fit(X)
        with self._job() as job:
            X.load(job)
            no_rows = self._read(X.form.empty(), job, fitting=False)
            self._fit(no_rows)
        self._remember_features(X, no_rows)
        return self

    def _fit(self, matrix: Matrix) -> None:
        n_samples, n_features = matrix.shape
        if self.n_features is not None and check_integer("n_features", self.n_features) != n_features:
            raise ValueError(f"X has {n_features} features, but n_features is {self.n_features}. Make them agree.")
        self.__dict__ = self.__dict__ | dict(zip(_FITTED, self._identify(n_features, n_samples), strict=True))

    def _check_width(self, matrix: Matrix) -> None:
        if matrix.shape[1] != self._matrix(matrix.job).n_features:  # quicker than an unfitted n_features_in_
            super()._check_width(matrix)

    def _transform(self, matrix: Matrix, out: np.ndarray | None) -> Any:
        return project(self._matrix(matrix.job), matrix, out)

    def _saved_state(self) -> dict[str, Any]:
        return super()._saved_state() | dict(zip(_FITTED, self._identity(), strict=True))

    def transform_one(self, indices: Any, values: Any, out: np.ndarray | None = None) -> np.ndarray:
        """The projection of the one row that has ``values`` at the features ``indices``, with ``transform``'s bits.

        It is fastest for contiguous arrays of sorted int32 or int64 indices, and of float32 or float64 values.
        """
        if (project_row := self._project_row) is None:
            with self._job() as job:
                object.__setattr__(self, "_project_row", project_row := row_projector(self._matrix(job)))
        return project_row(indices, values, out)

    def rows(self, features: Any) -> np.ndarray:
        """Those rows of R, as a dense float64 array with a row for each of ``features``."""
        with self._job() as job:
            R = self._matrix(job)
            selector = one_hot_rows(checked_features(features, R.n_features, "features"), np.float64, R.n_features)
            return project(R, InMemory(selector, job))

    def inverse_transform(self, Y: Any) -> Any:
        """``Y @ pinv(R)``: for each row, the shortest vector whose projection is nearest to it. The result is dense."""
        check_invertible(self._identity())
        with self._job() as job:
            return least_norm_preimage(self._matrix(job), self._read_scores(Y, job))
