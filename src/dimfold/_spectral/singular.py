"""Singular triplets of an operator: from A'A where that is accurate enough, else from A itself."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dimfold._kernels.threads import run_interruptibly
from dimfold._matrix.seam import InMemory, Matrix
from dimfold._operators.base import Adjoint
from dimfold._spectral import covariance
from dimfold._spectral.problems import Gram, Pairs, Singular
from dimfold._spectral.restarts import Goal
from dimfold._spectral.signs import fix_signs
from dimfold._spectral.solver import Solution, count_to_exceed, solve, solve_iteratively
from dimfold._spectral.subject import Subject
from dimfold._spectral.tolerance import EPS

_ROWS_PER_SAMPLE = 32
_FAR_BYTES = 30e6
# Left vectors A v / s overlap by the likely rounding in A'A over s squared. Beyond this they are made orthogonal.
_LEFT_OVERLAP = 1e-11


@dataclass
class Triplets:
    """Singular triplets, best first, with their vectors as columns and their signs fixed."""

    values: np.ndarray
    residuals: np.ndarray
    right: Any
    left: np.ndarray | None
    scores: np.ndarray | None
    """``A @ right``, where it came for free."""
    converged: bool
    is_dense: bool


def _verifies_apart(matrix: Matrix, k: int) -> bool:
    """Where V is far beyond the cache, A V and then A' of that take no longer than A'A V, and yield the scores too."""
    n_rows, n = matrix.shape
    is_far = isinstance(matrix, InMemory) and matrix.is_sparse and 8 * n * k > _FAR_BYTES
    # Panels of the scores are copied on the way, and those must not grow with the rows.
    return is_far and n_rows <= 5 * n and matrix.job.fits(4 * 8 * (n_rows + n) * k)


class _Covariance(Gram):
    """A'A of a tall, real matrix, which one pass can accumulate."""

    def __init__(self, subject: Subject, goal: Goal, wants_left: bool) -> None:
        super().__init__(subject.operator, goal, subject.norm, wants_left)
        assert subject.matrix is not None and subject.for_covariance is not None
        self._matrix, self._standardise = subject.matrix, subject.for_covariance
        self.keeps_scores = goal.wants_scores and not goal.casts_result and _verifies_apart(self._matrix, goal.k)

    def dense(self) -> np.ndarray:
        self._standardisation = self._standardise()
        return covariance.gram_matrix(self._matrix, self._standardisation)

    def dense_cost(self) -> float:
        return covariance.gram_matrix_cost(self._matrix)

    def dense_memory(self) -> int:
        return covariance.gram_matrix_memory(self._matrix)

    def miniature(self) -> Gram | None:
        """Of some dense rows. A sample of sparse ones would have a far noisier spectrum."""
        matrix, goal, (n_rows, n) = self._matrix, self.goal, self._matrix.shape
        n_taken = min(n_rows // _ROWS_PER_SAMPLE, 2 * n)
        is_enough = n_taken >= max(n / 2, 4 * goal.k)
        if matrix.is_sparse or not isinstance(matrix, InMemory) or not (is_enough and goal.job.fits(40 * n_taken * n)):
            return None
        rng = np.random.default_rng(0)
        rows = np.asarray(matrix.block)[np.sort(rng.integers(n_rows, size=n_taken))].astype(np.float64, "C", copy=False)
        own = replace(goal, rng=rng, verbose=False, n_products=0, n_restarts=0)
        return Gram(self._standardise().operator(InMemory(rows, goal.job)), own, 0.0, wants_left=False)

    def verify_formed(self, pairs: Pairs) -> Pairs:
        """Residuals need no pass if even the worst rounding in the sums leaves them within bounds."""
        (n_rows, n), trace = self._matrix.shape, self._standardisation.uncentred_norm**2
        bounded = replace(pairs, residuals=pairs.residuals + (n_rows + n + 10) * EPS * trace)
        is_open = bounded.residuals > self.limits(pairs.values)
        if not is_open.any():
            if not self.wants_left:
                return bounded
            if covariance.likely_rounding(n_rows) * trace < _LEFT_OVERLAP * pairs.values.min():
                return replace(bounded, left=self._applied(pairs.vectors[0] / np.sqrt(pairs.values)))
        self.noise = max(self.noise, 10 * EPS * trace)
        if not self.wants_left and 2 * is_open.sum() < len(is_open):  # as where a few columns repeat others
            mixed = self._verified_among(bounded, is_open)
            if self.accepts(mixed):
                return mixed
        return super().verify_formed(pairs)

    def _verified_among(self, pairs: Pairs, chosen: np.ndarray) -> Pairs:
        """The ``chosen`` pairs turn within their own span, so they stay orthogonal to the others."""
        some = self.verify((pairs.vectors[0].compress(chosen, axis=1),))
        values, residuals = pairs.values.copy(), pairs.residuals.copy()
        values[chosen], residuals[chosen], pairs.vectors[0][:, chosen] = some.values, some.residuals, some.vectors[0]
        return Pairs(values, pairs.vectors, residuals)

    def resolved(self, earlier: Solution) -> Pairs:
        """The wanted singular values and right vectors at any range, in two passes and with no vector of the long side.

        The eigenvectors V of A'A make the columns of A V nearly orthogonal. Their inner products then hold even the
        smallest values to the rounding of A itself.
        """
        V = earlier.pairs.vectors[0]
        if not earlier.is_dense or V.shape[1] < len(V):
            V = run_interruptibly(np.linalg.eigh, self.dense())[1]
        products = covariance.rotated_gram_matrix(self._matrix, self._standardisation, V)
        norms = np.sqrt(np.diag(products))
        divisors = np.where(norms > 0, norms, 1)
        squares, axes = run_interruptibly(np.linalg.eigh, products / divisors / divisors[:, None])
        _, values, right = run_interruptibly(np.linalg.svd, np.sqrt(np.maximum(squares, 0))[:, None] * axes.T * norms)
        chosen = self.goal.order(values)[: self.goal.k]
        rounding = np.full(len(chosen), 100 * EPS * max(self.norm, values[0]))
        return Pairs(values[chosen], (V @ right[chosen].T,), rounding)


class _OuterCovariance(Gram):
    """A A' of a wide, real matrix, which one pass over its columns can accumulate."""

    def __init__(self, subject: Subject, goal: Goal, wants_left: bool) -> None:
        super().__init__(Adjoint(subject.operator), goal, subject.norm, wants_left)
        assert subject.columns is not None
        self._columns = subject.columns

    def dense(self) -> np.ndarray:
        self.noise = 10 * EPS * self._columns.norm**2
        return covariance.outer_gram_matrix(self._columns.matrix, self._columns.is_centred)

    def dense_cost(self) -> float:
        return covariance.gram_matrix_cost(self._columns.matrix, self._columns.length)

    def dense_memory(self) -> int:
        return covariance.gram_matrix_memory(self._columns.matrix)


def _from_gram(gram: Gram, solution: Solution) -> Solution:
    values = np.sqrt(np.abs(solution.pairs.values))
    is_zero = values <= gram.goal.floor * gram.norm
    residuals = np.where(is_zero, 0, solution.pairs.residuals / np.where(is_zero, 1, values))
    return solution._replace(pairs=replace(solution.pairs, values=values, residuals=residuals))


def _by_bidiagonalisation(gram: Gram, method: str, right: np.ndarray, is_complete: bool) -> Solution:
    """Go on from the ``right`` vectors of A'A, which may lack a small value unless ``is_complete``."""
    goal, job, (n_rows, n) = gram.goal, gram.goal.job, gram.operator.shape
    singular, purpose = Singular(gram.operator, goal, gram.norm), "Resolving values too small for the covariance"
    with job.holding(singular.verify_memory(goal.k), purpose):
        pairs = singular.verify((right,))
    if is_complete and singular.accepts(pairs):
        return Solution(pairs, finished=True)

    def whole_fits() -> bool:
        return method != "lanczos" and job.fits(singular.verify_memory(n))

    whole_cost = (0.2 * n_rows + 0.5 * n) * n**2 + gram.dense_cost()
    if not (singular.is_slow and whole_cost < 50 * singular.plan().cost and whole_fits()):
        solution = solve_iteratively(singular, pairs, lambda spent: spent > whole_cost and whole_fits())
        if not solution.gave_up:
            return Solution(solution.pairs, solution.finished and singular.accepts(solution.pairs))
        del solution
    with job.holding(singular.verify_memory(n), purpose):
        pairs = singular.verify((np.eye(n, dtype=gram.operator.dtype),)).take(np.arange(goal.k))
    return Solution(pairs, singular.accepts(pairs))


def _tall_triplets(gram: Gram, method: str, start: np.ndarray | None) -> Solution:
    """Pairs that hold singular values. ``finished`` means that they are right."""
    goal, n = gram.goal, gram.operator.shape[1]
    solution = solve(gram, method, None if start is None else gram.verify((start,)))
    if not solution.finished or gram.accepts(solution.pairs):
        solution = _from_gram(gram, solution)
    elif (
        isinstance(gram, _Covariance)
        and not gram.wants_left
        and (solution.is_dense or not goal.job.fits(5 * 8 * gram.operator.shape[0] * (goal.k + 8)))
        and goal.job.fits(gram.dense_memory() + 8 * 8 * n * n)
    ):
        solution = Solution(gram.resolved(solution), finished=True, is_dense=True)
    else:
        right, is_complete, was_dense = (
            solution.pairs.vectors[0],
            gram.resolves(solution.pairs.values),
            solution.is_dense,
        )
        del solution
        solution = _by_bidiagonalisation(gram, method, right, is_complete)._replace(is_dense=was_dense)
    pairs = solution.pairs
    is_zero = pairs.values + pairs.residuals <= goal.floor * max(gram.norm, pairs.values.max())
    pairs.values, pairs.residuals = np.where(is_zero, 0, pairs.values), pairs.residuals + is_zero * pairs.values
    return solution


def _enough_triplets(gram: Gram, method: str, enough: float) -> Solution:
    """The fewest triplets whose squared values add up to more than ``enough``."""
    goal, n, start = gram.goal, gram.operator.shape[1], None
    while True:
        solution = _tall_triplets(gram, method, start)
        squares = solution.pairs.values**2
        missing = enough - squares.sum()
        if missing < 0 or not solution.finished or goal.k == n or not squares.all():
            count = min(count_to_exceed(squares, enough), int(np.count_nonzero(squares)) or 1)
            return solution._replace(pairs=solution.pairs.take(np.arange(count)))
        if solution.is_dense:  # its choice of k was spoilt by rounding
            goal.enough = None
        more = max(goal.k / 2, 1.5 * missing / squares.min())  # no value still to come exceeds the last one found
        start, goal.k = solution.pairs.vectors[0], int(min(goal.k + more + 1, n))


def find_triplets(
    subject: Subject,
    goal: Goal,
    method: str = "auto",
    *,
    wants_left: bool = False,
    wants_right: bool = True,
    start: np.ndarray | None = None,
) -> Triplets:
    """The triplets that ``goal`` asks for. ``start`` holds orthonormal guesses for the vectors of the short side."""
    operator = subject.operator
    goal.job.use_blas()
    is_wide = operator.shape[0] < operator.shape[1]
    wants_any = wants_left or wants_right  # the right vectors set the signs, so the left ones need them too
    gram: Gram
    if subject.columns is not None:
        gram = _OuterCovariance(subject, goal, wants_any)
    elif is_wide:
        gram = Gram(Adjoint(operator), goal, subject.norm, wants_any)
    elif subject.matrix is not None and operator.dtype.kind == "f":
        gram = _Covariance(subject, goal, wants_left)
    else:
        gram = Gram(operator, goal, subject.norm, wants_left)
    if subject.has_large_mean:
        # Rounding follows the largest value while the block leans its way: after the start, and until it is found.
        gram.precise_steps = range(1, 3)
    if gram.wants_left and (goal.casts_result or (is_wide and not wants_right)):
        goal.job.hold(max(operator.shape) * goal.k * operator.dtype.itemsize, "The long vectors in double precision")
    enough = goal.enough
    solution = _tall_triplets(gram, method, start) if enough is None else _enough_triplets(gram, method, enough)

    pairs = solution.pairs
    order = goal.order(pairs.values)
    if not np.array_equal(order, np.arange(len(pairs.values))):
        pairs = pairs.take(order)
    right, left, scores = (
        (pairs.left, pairs.vectors[0], pairs.images) if is_wide else (pairs.vectors[0], pairs.left, pairs.scores)
    )
    if right is not None:
        fix_signs(right, left, scores, job=goal.job)
        if subject.used is not None:
            right, compact = goal.job.new_result((len(subject.used), right.shape[1]), right.dtype), right
            right[~subject.used], right[subject.used] = 0, compact
    if scores is not None and subject.unit != 1:
        scores /= subject.unit
    values, residuals = pairs.values / subject.unit, pairs.residuals / subject.unit
    return Triplets(values, residuals, right, left, scores, solution.finished, solution.is_dense)
