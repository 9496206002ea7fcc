"""The three problems that the solver takes. Each knows its factorisation, its tolerance and its true residuals."""

import abc
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dimfold._kernels.aligned import aligned_zeros
from dimfold._kernels.threads import run_interruptibly
from dimfold._operators.base import Operator
from dimfold._spectral import tall
from dimfold._spectral.basis import Basis, orthonormalised
from dimfold._spectral.eigensystem import eigensystem
from dimfold._spectral.factorisations import Bidiagonalisation, Factorisation, Lanczos, Product
from dimfold._spectral.planning import Plan, Work, choose_plan
from dimfold._spectral.restarts import Goal
from dimfold._spectral.tolerance import EPS, Tolerance, largest_size

# Each thread has a sum of its own for an adjoint product, and beyond this size they cost more than further passes.
_LARGEST_SUMS = 150e6
_POLISHING_STEPS = 3
TINY = float(np.finfo(np.float64).tiny)


@dataclass
class Pairs:
    """Eigenvalues or singular values, best first, with orthonormal vectors and true residuals."""

    values: np.ndarray
    vectors: tuple[np.ndarray, ...]
    """For each basis of the factorisation, as columns."""
    residuals: np.ndarray
    left: np.ndarray | None = None
    """The left singular vectors, where they were asked for."""
    images: np.ndarray | None = None
    """``A' @ left``, if that is at hand."""
    scores: np.ndarray | None = None
    """``A @ vectors[0]``, likewise."""

    def take(self, chosen: Any) -> "Pairs":
        others = (None if part is None else part[:, chosen] for part in (self.left, self.images, self.scores))
        vectors = tuple(part[:, chosen] for part in self.vectors)
        return Pairs(self.values[chosen], vectors, self.residuals[chosen], *others)


class Problem(abc.ABC):
    """``norm`` is a lower bound on the size that rounding errors follow. It rises as large values are seen."""

    work: Work

    def __init__(self, operator: Operator, goal: Goal, norm: float = 0.0) -> None:
        self.operator, self.goal, self.norm = operator, goal, norm
        self._plans: dict[tuple[int, np.dtype | None], Plan] = {}

    @property
    def is_slow(self) -> bool:
        """The smallest singular values are crowded together in A'A."""
        return self.goal.which == "smallest" and isinstance(self, Gram | Singular)

    def plan(self, dtype: np.dtype | None = None) -> Plan:
        goal = self.goal
        if (goal.k, dtype) not in self._plans:
            self._plans[goal.k, dtype] = self._new_plan(dtype)
        return self._plans[goal.k, dtype]

    def _new_plan(self, dtype: np.dtype | None) -> Plan:
        return choose_plan(self.work, self.goal.k, self.is_slow, self.goal.job, self.goal.work, dtype)

    @abc.abstractmethod
    def factorisation(self, plan: Plan) -> Factorisation: ...

    @abc.abstractmethod
    def verify(self, vectors: tuple[np.ndarray, ...]) -> Pairs:
        """The best pairs within the span of ``vectors``, which it may overwrite, measured against the operator."""

    def tolerance(self, largest: float) -> Tolerance:
        """The true residuals that keep the promise, once a value of size ``largest`` has been seen."""
        self.norm = max(self.norm, largest)
        return Tolerance(self.goal.tol, 0.0, self.goal.floor * self.norm + TINY)

    def reachable(self, largest: float) -> Tolerance:
        """What the iteration aims for."""
        return self.tolerance(largest)

    def limits(self, values: np.ndarray) -> np.ndarray:
        return self.tolerance(largest_size(values))(values)

    def accepts(self, pairs: Pairs) -> bool:
        return bool((pairs.residuals <= self.limits(pairs.values)).all())

    def can_improve(self, pairs: Pairs) -> bool:
        """Whether more iterations might cure residuals that are not accepted."""
        return True

    def suits_single_precision(self) -> bool:
        return False

    def _counted(self, product: Product, count: int = 1) -> Any:
        goal = self.goal  # a closure over self would be a cycle, which keeps the caller's matrix until a collection

        def multiply(block: np.ndarray) -> np.ndarray:
            goal.n_products += count * block.shape[1]
            return product(block)

        return multiply

    def _panel_cost(self, width: int) -> float:
        return self.operator.cost(width)

    def _in_panels(self, product: Product, block: np.ndarray, n_rows: int, most_bytes: float = math.inf) -> np.ndarray:
        """``product(block)``, in the panels of columns that suit the cache, the job's memory and ``most_bytes``."""
        operator, n_columns = self.operator, block.shape[1]

        def cost(width: int) -> float:
            copying = (len(block) + n_rows) * n_columns * (width < n_columns)
            return math.ceil(n_columns / width) * (self._panel_cost(width) + 20_000) + copying

        def fits(width: int) -> bool:
            n_bytes = self.work.product_memory(width)
            return (n_bytes <= most_bytes or width <= 8 or not operator.has_sums) and operator.job.fits(n_bytes)

        fitting = [width for width in (n_columns, 64, 32, 16, 8, 4) if width <= n_columns and fits(width)]
        if (width := min(fitting or [2], key=cost)) >= n_columns:
            return product(block)
        result = np.empty((n_rows, n_columns), operator.dtype)
        for first in range(0, n_columns, width):
            columns = slice(first, first + width)
            tall.copy(operator.job, result[:, columns], product(tall.compact(operator.job, block[:, columns])))
        return result


class Hermitian(Problem):
    """Eigenpairs of a Hermitian operator."""

    precise_steps = range(0)
    """A run in single precision makes these steps in double."""
    is_formed = False
    """The operator is a dense matrix already, so the dense route is its eigensystem alone."""

    def __init__(self, operator: Operator, goal: Goal, norm: float = 0.0) -> None:
        super().__init__(operator, goal, norm)
        self.product = self._counted(operator.apply)
        self.work = Work(operator.shape[1:], operator.dtype, operator.cost, operator.gram_memory)

    def factorisation(self, plan: Plan) -> Factorisation:
        return Lanczos(self._basis(plan), self.product, self.precise_steps)

    def _basis(self, plan: Plan) -> Basis:
        return Basis(self.operator.shape[1], plan.capacity, plan.dtype, self.goal.job, self.goal.rng)

    def suits_single_precision(self) -> bool:
        goal = self.goal
        return goal.tol >= 1e-6 and not self.is_slow and 1e-4 < self.norm < 1e7

    def dense(self) -> np.ndarray:
        n = self.operator.shape[1]
        return self._in_panels(self.product, np.eye(n, dtype=self.operator.dtype), n)

    def dense_cost(self) -> float:
        return self.work.product_cost(32) * math.ceil(self.operator.shape[1] / 32)

    def dense_memory(self) -> int:
        return 2 * self.operator.shape[1] ** 2 * self.operator.dtype.itemsize + self.work.product_memory(4)

    def miniature(self) -> "Hermitian | None":
        """A much cheaper problem with a like spectrum and a goal of its own, if there is one."""
        return None

    def _rayleigh_ritz(self, V: np.ndarray, GV: np.ndarray) -> tuple[Pairs, np.ndarray]:
        """Rotate both in place. V need only be nearly orthonormal. Also return the rotation."""
        job = self.goal.job
        whitener = np.linalg.inv(np.linalg.cholesky(tall.inner_products(job, V, V))).conj().T
        projected = whitener.conj().T @ tall.inner_products(job, V, GV) @ whitener
        system = eigensystem(projected, len(projected), len(projected), job)
        order = self.goal.order(system.values)
        values, rotation = system.values[order], whitener @ system.vectors(order)
        # Rayleigh quotients are accurate even where they are tiny, and no other values have smaller residuals.
        values, residuals = tall.rotate_and_measure(job, V, rotation, GV, rotation, values)
        return Pairs(values, (V,), residuals), rotation

    def _images(self, V: np.ndarray) -> tuple[np.ndarray, ...]:
        """The operator times V, and then whatever else the pairs need that is linear in V."""
        return (self._in_panels(self.product, V, len(V)),)

    def _completed(self, pairs: Pairs, images: tuple[np.ndarray, ...], rotation: np.ndarray) -> Pairs:
        """All but the first of the ``images`` still await the ``rotation``."""
        return pairs

    def _polish(self, pairs: Pairs, images: tuple[np.ndarray, ...], columns: np.ndarray) -> None:
        """Move these vectors along their residuals, as far as makes those least, and their images with them."""
        (V,), values, job = pairs.vectors, pairs.values[columns], self.goal.job
        span = slice(columns[0], columns[-1] + 1)
        picks = np.eye(V.shape[1], dtype=V.dtype)[columns, span]  # multiplying is faster than indexing the columns
        residuals = aligned_zeros((len(V), len(columns)), V.dtype)
        tall.add_product(job, residuals, images[0][:, span], picks.T)
        tall.add_product(job, residuals, V[:, span], -values * picks.T)
        changes = self._images(residuals)
        dots, slopes = tall.measure(job, residuals, changes[0], values)
        steps = (dots - values * pairs.residuals[columns] ** 2) / (slopes**2).clip(TINY)
        for array, change in zip((V, *images), (residuals, *changes), strict=True):
            tall.add_product(job, array[:, span], change, -steps[:, None] * picks)

    def verify(self, vectors: tuple[np.ndarray, ...], polishing_width: int = 0) -> Pairs:
        """With a ``polishing_width``, residuals that float32 left a little too large are cured, that many at a time.

        Their error is spread over the whole spectrum, so each step removes most of it.
        """
        (V,) = vectors
        images = self._images(V)
        pairs, rotation = self._rayleigh_ritz(V, images[0])
        for _ in range(_POLISHING_STEPS if polishing_width else 0):
            ratios = pairs.residuals / self.limits(pairs.values)
            if not 1 < ratios.max() < 10:
                break
            for image in images[1:]:
                tall.rotate(self.goal.job, image, rotation)
            poor = np.flatnonzero(ratios > 0.7)
            for columns in np.split(poor, range(polishing_width, len(poor), polishing_width)):
                self._polish(pairs, images, columns)
            pairs, rotation = self._rayleigh_ritz(V, images[0])
        return self._completed(pairs, images, rotation)

    def verify_formed(self, pairs: Pairs) -> Pairs:
        """True residuals for pairs of the ``dense`` matrix."""
        return pairs


class Gram(Hermitian):
    """Eigenpairs of A'A: the squared singular values of a tall A, and its right vectors. ``norm`` is of A."""

    def __init__(self, operator: Operator, goal: Goal, norm: float, wants_left: bool) -> None:
        super().__init__(operator, goal, norm)
        self.product, self.wants_left = self._counted(operator.gram, 2), wants_left
        self.work = replace(self.work, product_cost=lambda width: 2 * operator.cost(width))
        self.keeps_scores = False
        """Verifying keeps A V."""
        self.noise = 0.0
        """The rounding error in a formed A'A."""

    def tolerance(self, largest: float) -> Tolerance:
        of_singular_values = super().tolerance(math.sqrt(largest))
        return Tolerance(of_singular_values.relative, of_singular_values.absolute, TINY)

    def reachable(self, largest: float) -> Tolerance:
        return self.tolerance(largest)._replace(absolute=10 * EPS * largest + TINY)

    def resolves(self, values: np.ndarray) -> bool:
        """Whether rounding in A'A is too small to have changed which values were found."""
        if len(values) == self.operator.shape[1] or not self.norm:
            return True
        limit = self.tolerance(largest_size(values))(float(values[-1]))
        return max(self.noise, 100 * EPS * self.norm**2) <= limit

    def can_improve(self, pairs: Pairs) -> bool:
        limits = self.limits(pairs.values)
        return bool((pairs.residuals > limits).any() and limits.min() > 1000 * EPS * self.norm**2)

    def _gives_left(self, values: np.ndarray) -> bool:
        """Dividing A v by a small value would leave the left vectors less than orthogonal."""
        return bool(values.min() > 1e-6 * max(self.norm**2, values.max()))

    def verify_formed(self, pairs: Pairs) -> Pairs:
        """Pairs that cannot be accepted anyway are spared the passes."""
        return pairs if self.wants_left and not self._gives_left(pairs.values) else self.verify(pairs.vectors)

    def accepts(self, pairs: Pairs) -> bool:
        passes = pairs.residuals <= self.limits(pairs.values)
        if self.wants_left:
            passes &= self._gives_left(pairs.values)
        elif self.goal.which == "largest":  # A v is zero to rounding, and any left null vector completes the triplet
            passes |= np.abs(pairs.values) <= (self.goal.floor * self.norm) ** 2
        return bool(passes.all()) and self.resolves(pairs.values)

    def _panel_cost(self, width: int) -> float:
        """The rows of A'A V are padded to whole SIMD vectors."""
        return self.operator.cost(width if self.wants_left or self.keeps_scores or width <= 4 else width + -width % 8)

    def _applied(self, V: np.ndarray) -> np.ndarray:
        return self._in_panels(self._counted(self.operator.apply), V, self.operator.shape[0])

    def _images(self, V: np.ndarray) -> tuple[np.ndarray, ...]:
        if not (self.wants_left or self.keeps_scores):
            return super()._images(V)
        left = self._applied(V)
        return self._in_panels(self._counted(self.operator.adjoint), left, len(V), _LARGEST_SUMS), left

    def _completed(self, pairs: Pairs, images: tuple[np.ndarray, ...], rotation: np.ndarray) -> Pairs:
        if len(images) == 1:
            return pairs
        (GV, left), job = images, self.operator.job
        if not self.wants_left:
            tall.rotate(job, left, rotation)
            return replace(pairs, scores=left)
        reciprocals = 1 / np.sqrt(np.where(pairs.values > 0, pairs.values, np.inf))
        tall.rotate(job, left, rotation * reciprocals)
        if not self.goal.wants_scores:
            return replace(pairs, left=left)
        tall.multiply_columns(job, GV, reciprocals)
        return replace(pairs, left=left, images=GV)


class Singular(Problem):
    """Singular triplets of a tall A, from A itself: accurate at any range, but it keeps vectors of the long side."""

    def __init__(self, operator: Operator, goal: Goal, norm: float) -> None:
        super().__init__(operator, goal, norm)
        self._apply, self._adjoint = self._counted(operator.apply), self._counted(operator.adjoint)
        self.work = Work(operator.shape[::-1], operator.dtype, lambda b: 2 * operator.cost(b), operator.gram_memory)

    def factorisation(self, plan: Plan) -> Factorisation:
        return Bidiagonalisation(self._apply, self._adjoint, self.operator, plan.capacity, self.goal.rng)

    def verify_memory(self, k: int) -> int:
        n_rows, n_columns = self.operator.shape
        return (3 * n_rows + 2 * n_columns + 6 * k) * k * self.operator.dtype.itemsize

    def verify(self, vectors: tuple[np.ndarray, ...]) -> Pairs:
        """Without left vectors, they come from the QR factorisation of ``A V``."""
        job, V = self.goal.job, vectors[0]
        AV = self._in_panels(self._apply, V, self.operator.shape[0])
        U = vectors[1] if len(vectors) > 1 else orthonormalised(AV, job, self.goal.rng)
        left, values, right = run_interruptibly(np.linalg.svd, tall.inner_products(job, U, AV))
        order = self.goal.order(values)
        values, right = values[order], right[order].conj().T
        _, left_residuals = tall.rotate_and_measure(job, U, left[:, order], AV, right, values)
        images = self._in_panels(self._adjoint, U, len(V), _LARGEST_SUMS)
        _, right_residuals = tall.rotate_and_measure(job, V, right, images, None, values)
        return Pairs(values, (V, U), np.maximum(left_residuals, right_residuals), U, images)
