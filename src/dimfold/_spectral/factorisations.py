"""The two block Krylov factorisations. Each can step, give its Ritz pairs, and shrink to the best of them.

The first ``n_locked`` vectors of a basis have converged. New vectors are kept orthogonal to them, and that is all:
the small matrix covers only the ``size`` active vectors after them, and then the pending block.
"""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dimfold._kernels.threads import run_interruptibly
from dimfold._operators.base import Operator
from dimfold._operators.recurrence import Recurrence, by_products
from dimfold._spectral.basis import Basis, factorisation_bytes
from dimfold._spectral.eigensystem import eigensystem
from dimfold._spectral.filters import Chebyshev

Product: TypeAlias = Callable[[np.ndarray], np.ndarray]
Order: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""From values to the numbers of those that are wanted, best first."""


class Ritz(NamedTuple):
    """Approximate eigenvalues or singular values of the active part."""

    values: np.ndarray
    coupling: np.ndarray
    """The residual of pair i is the pending block times column i of this."""
    numbers: np.ndarray
    mixtures_of: Callable[[np.ndarray], tuple[np.ndarray, ...]]
    """By the pairs' ``numbers``. Most looks need none."""

    @property
    def residuals(self) -> np.ndarray:
        return np.sqrt(np.vecdot(self.coupling.T, self.coupling.T).real)

    def mixtures(self) -> tuple[np.ndarray, ...]:
        """For each basis, the coefficients of the Ritz vectors, as columns."""
        return self.mixtures_of(self.numbers)

    def take(self, chosen: Any) -> "Ritz":
        chosen = np.asarray(chosen, np.intp)
        return Ritz(self.values[chosen], self.coupling.take(chosen, axis=1), self.numbers[chosen], self.mixtures_of)


class Factorisation(abc.ABC):
    polynomial: Chebyshev | None = None
    """If set, this of the operator is factorised, and the values are its own. Only ``Lanczos`` takes one."""

    def __init__(self, bases: tuple[Basis, ...]) -> None:
        self.bases, self.capacity = bases, bases[0].capacity
        self.locked_values: list[float] = []
        self.n_locked = 0
        self.size = 0
        self._coupled = 0  # the first active vector that the next product can have a part of
        self._small = np.zeros((self.capacity,) * 2, np.promote_types(bases[0].dtype, np.float64))

    @property
    def n_pending(self) -> int:
        """The width of the next step. It is 0 once the basis spans the whole space."""
        return self.bases[0].count - self.n_locked - self.size

    @property
    def is_full(self) -> bool:
        return self.bases[0].count + self.n_pending > self.capacity

    @abc.abstractmethod
    def step(self) -> None:
        """Multiply the pending block, which becomes active, and leave a new one."""

    @abc.abstractmethod
    def ritz(self, order: Order) -> Ritz: ...

    def _append(self, basis: Basis, columns: np.ndarray, coupled: int) -> np.ndarray:
        return basis.append(columns, self.n_locked + coupled)[self.n_locked :]

    def begin(self, block: np.ndarray) -> None:
        """Start a Krylov space from ``block``. Nothing is active or pending."""
        self.bases[0].append(block)

    def start_again(self, polynomial: Chebyshev, block: np.ndarray) -> None:
        """Forget everything, and ``begin`` on a polynomial. Nothing is locked."""
        self.polynomial, self._small[:] = polynomial, 0
        self.size = self._coupled = self.bases[0].count = 0
        self.begin(block)

    def adopt(self, values: np.ndarray, vectors: tuple[np.ndarray, ...]) -> None:
        """Lock converged pairs from an earlier run, before ``begin``."""
        self.locked_values, self.n_locked = values.tolist(), len(values)
        for basis, columns in zip(self.bases, vectors, strict=True):
            basis.adopt(columns)

    def compress(self, kept: Ritz) -> None:
        """The thick restart: keep these Ritz pairs and the pending block."""
        n_kept = len(kept.values)
        for basis, mixture in zip(self.bases, kept.mixtures(), strict=True):
            basis.recombine(self.n_locked, mixture, keep_rest=True)
        self._small[:] = 0
        self._small.reshape(-1)[:: self.capacity + 1][:n_kept] = kept.values
        self._small[n_kept : n_kept + len(kept.coupling), :n_kept] = kept.coupling
        self.size, self._coupled = n_kept, 0

    def bytes_at(self, capacity: int) -> int:
        return factorisation_bytes((basis.length for basis in self.bases), capacity, self.bases[0].dtype)

    def grow(self, capacity: int) -> None:
        for basis in self.bases:
            basis.grow(capacity)
        self._small, self.capacity = np.pad(self._small, (0, capacity - self.capacity)), capacity

    def _whole_mixtures(self, locked: list[int], active: Ritz) -> list[np.ndarray]:
        """Coefficients over each whole basis: of the locked vectors with these numbers, then of the Ritz vectors."""
        if not self.n_locked:
            return list(active.mixtures())
        mixtures = []
        for part in active.mixtures():
            mixture = np.zeros((self.n_locked + self.size, len(locked) + part.shape[1]), part.dtype)
            mixture[locked, np.arange(len(locked))] = 1
            mixture[self.n_locked :, len(locked) :] = part
            mixtures.append(mixture)
        return mixtures

    def lock(self, locked: list[int], active: Ritz) -> None:
        """Keep only these pairs, all locked. ``begin`` comes next."""
        for basis, mixture in zip(self.bases, self._whole_mixtures(locked, active), strict=True):
            basis.recombine(0, mixture, keep_rest=False)
        self.locked_values = [self.locked_values[number] for number in locked] + active.values.tolist()
        self.n_locked = len(self.locked_values)
        self._small[:] = 0
        self.size = self._coupled = 0

    def locked_vectors(self) -> tuple[np.ndarray, ...]:
        return tuple(basis.combinations(np.eye(self.n_locked)) for basis in self.bases)

    def vectors(self, locked: list[int], active: Ritz) -> tuple[np.ndarray, ...]:
        mixtures = self._whole_mixtures(locked, active)
        return tuple(basis.combinations(mixture) for basis, mixture in zip(self.bases, mixtures, strict=True))


class Lanczos(Factorisation):
    """``G V = V T + V+ E`` for a Hermitian G. The small matrix is T over E, and only its lower triangle is read.

    The ``precise_steps``, counted from 0, multiply in double precision, whatever the type of the basis.
    """

    def __init__(
        self, basis: Basis, product: Product, precise_steps: range = range(0), recur: Recurrence | None = None
    ) -> None:
        super().__init__((basis,))
        self._product, self._precise_steps, self._n_steps = product, precise_steps, 0
        self._recur = recur or partial(by_products, product, basis.job)

    def step(self) -> None:
        (basis,) = self.bases
        first, end = self.size, self.size + self.n_pending
        block, polynomial = basis.newest, self.polynomial
        if self._n_steps in self._precise_steps:
            block = block.astype(self._small.dtype, copy=False)
        self._n_steps += 1
        image = self._recur(block, polynomial.steps) if polynomial else self._product(block)
        coefficients = self._append(basis, image, self._coupled)
        self._small[: len(coefficients), first:end] = coefficients
        self.size, self._coupled = end, first

    def ritz(self, order: Order) -> Ritz:
        values, coupling, vectors = eigensystem(self._small, self.size, 0, self.bases[0].job, self.n_pending)
        numbers = order(values)
        return Ritz(values[numbers], coupling.take(numbers, axis=1), numbers, lambda chosen: (vectors(chosen),))


class Bidiagonalisation(Factorisation):
    """``A V = U B`` and ``A' U = V B' + V+ E`` for a tall A. The small matrix is the triangular B over E."""

    def __init__(self, apply: Product, adjoint: Product, operator: Operator, capacity: int, rng: Any) -> None:
        lengths = operator.shape[::-1]
        super().__init__(tuple(Basis(n, capacity, operator.dtype, operator.job, rng) for n in lengths))
        self._apply, self._adjoint = apply, adjoint

    def step(self) -> None:
        right, left = self.bases
        first, end = self.size, self.size + self.n_pending
        self._small[first:end] = 0
        self._small[:end, first:end] = self._append(left, self._apply(right.newest), self._coupled)
        coupling = self._append(right, self._adjoint(left.newest), first)[end:]
        self._small[end : end + len(coupling), first:end] = coupling
        self.size, self._coupled = end, first

    def ritz(self, order: Order) -> Ritz:
        size = self.size
        left, values, right = run_interruptibly(np.linalg.svd, self._small[:size, :size])
        coupling = self._small[size : size + self.n_pending, :size] @ left
        ritz = Ritz(values, coupling, np.arange(size), lambda chosen: (right[chosen].conj().T, left[:, chosen]))
        return ritz.take(order(values))
