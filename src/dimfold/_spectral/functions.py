"""``svd`` and ``eigh``."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from dimfold._arguments import check_choice, check_flag, check_integer, check_real, make_generator
from dimfold._errors import ConvergenceError
from dimfold._kernels.job import Job
from dimfold._matrix.inputs import as_matrix, check_size
from dimfold._matrix.statistics import column_moments
from dimfold._operators.base import Centred, Operator, Shifted, Weighted
from dimfold._operators.custom import CustomOperator, is_linear_operator
from dimfold._operators.matrix import MatrixOperator, suits_single_precision
from dimfold._operators.standardised import column_vector, resolve_center_and_scale, safe_norm, unit_for
from dimfold._spectral.basis import orthonormalised, random_block
from dimfold._spectral.in_memory import hermitian_problem
from dimfold._spectral.restarts import Goal
from dimfold._spectral.signs import fix_signs
from dimfold._spectral.singular import find_triplets
from dimfold._spectral.solver import solve
from dimfold._spectral.subject import Subject

# Products that may be rounded to float32 cannot give residuals below this share of the norm.
_SINGLE_PRECISION_FLOOR = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True, eq=False)
class SVDResult:
    """What ``svd`` returns. It unpacks as ``u, s, vt``; vectors that were not asked for are None."""

    u: Any
    s: np.ndarray
    vt: Any
    residuals: np.ndarray
    """For each triplet, the larger of ``||A v - s u||`` and ``||A' u - s v||``, or an upper bound on it."""
    n_products: int
    """How many vectors were multiplied by A or by A'."""
    n_restarts: int

    def __iter__(self) -> Iterator[Any]:
        return iter((self.u, self.s, self.vt))

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: Any) -> Any:
        return (self.u, self.s, self.vt)[index]


def make_goal(job: Job, k: int, which: str, tol: Any, max_iter: Any, seed: Any, n: int) -> Goal:
    """Check the arguments that every entry point to the solver has. ``n`` is the length of the short side."""
    max_restarts = max(1000, 10 * n) if max_iter is None else check_integer("max_iter", max_iter, 0)
    if check_real("tol", tol, 0) >= 1:
        raise ValueError(f"tol is relative to each value, so it must be below 1, not {tol}.")
    return Goal(k, which, float(tol), max_restarts, job, make_generator(seed))


def convergence_error(goal: Goal, result: Any) -> ConvergenceError:
    if goal.n_restarts >= goal.max_restarts:
        cause = f"within max_iter={goal.max_restarts} restarts. Raise max_iter, tol or the memory allowed"
    else:
        cause = "because rounding in the products is larger. Raise tol"
    message = f"The solver did not reach tol={goal.tol:g} {cause}. The best answer so far is this error's .result."
    return ConvergenceError(message, result)


def _method(goal: Goal, work: Any, verbose: Any, max_iter: Any, start: Any) -> str:
    """Whoever steers the iteration gets it, even where a dense solve would be cheaper."""
    goal.work = None if work is None else check_integer("work", work)
    goal.verbose = check_flag("verbose", verbose)
    return "auto" if work is None and max_iter is None and start is None else "lanczos"


def _in_range(
    operator: Operator, goal: Goal, is_hermitian: bool, hidden_norm: float = 0.0
) -> tuple[Operator, float, float]:
    """Try an operator of unknown size. Return it times a unit, the unit, and the size that its rounding follows.

    ``hidden_norm`` is the size of terms that cancel inside it.
    """
    goal.job.use_blas()
    (n_rows, n_columns), width = operator.shape, 2 if operator.dtype.kind == "c" else 4
    V = random_block(goal.rng, (n_columns, width), operator.dtype)
    V *= math.sqrt(12 / n_columns)
    AV = operator.apply(V)
    unit = unit_for(norm := safe_norm(AV))
    goal.n_products += width if is_hermitian else 2 * width
    if is_hermitian:
        forward = V.conj().T @ AV
        backward, largest = forward.conj().T, max(norm, hidden_norm)
    else:
        U = random_block(goal.rng, AV.shape, operator.dtype) * math.sqrt(12 / n_rows)
        back = operator.adjoint(U)
        forward, backward, largest = U.conj().T @ AV, back.conj().T @ V, max(norm, safe_norm(back), hidden_norm)
    if safe_norm(forward - backward) * math.sqrt(n_rows) > 30 * goal.floor * largest:
        raise ValueError(
            "A is not symmetric (or Hermitian), which eigh needs. Pass (A + A.conj().T) / 2, or use svd."
            if is_hermitian
            else "The operator's rmatvec is not the adjoint of its matvec: u'(A v) and (A'u)'v differ."
        )
    return operator if unit == 1 else Weighted(operator, unit), unit, unit * max(norm / safe_norm(V), hidden_norm / 2)


def _unit_vector(start: Any, length: int, dtype: np.dtype) -> np.ndarray:
    vector = column_vector("start", start, length, allow_complex=dtype.kind == "c")
    if not vector.any():
        raise ValueError("start is all zeros. Pass a vector that has a direction, or None.")
    return vector / safe_norm(vector)


def _earlier_vectors(vectors: Any, length: int, operator: Operator, goal: Goal) -> np.ndarray:
    """Orthonormal columns from those of an earlier result."""
    vectors = np.asarray(vectors)
    if vectors.ndim != 2 or len(vectors) != length or not 1 <= vectors.shape[1] <= min(operator.shape):
        raise ValueError(f"start has vectors of shape {vectors.shape}, but this matrix needs {length} entries in each.")
    if not np.can_cast(vectors.dtype, operator.dtype) or not np.isfinite(vectors).all():
        raise ValueError("start must hold finite numbers, and real ones if the matrix is real.")
    return orthonormalised(vectors.astype(operator.dtype), goal.job, goal.rng)


def _svd_start(start: Any, operator: Operator, goal: Goal) -> np.ndarray | None:
    """Guesses for the vectors of the short side. A single vector goes to ``goal``."""
    n_rows, n_columns = operator.shape
    if not isinstance(start, SVDResult):
        vector = _unit_vector(start, n_columns, operator.dtype)
        if n_rows < n_columns:
            vector = operator.apply(vector[:, None].astype(operator.dtype))[:, 0]
        goal.start = vector / (safe_norm(vector) or 1)
        return None
    if start.u is None and start.vt is None:
        raise ValueError("start has no vectors. Compute it with vectors='both', 'left' or 'right'.")
    if start.vt is not None and (n_rows >= n_columns or start.u is None or len(start.u) != n_rows):
        right = _earlier_vectors(start.vt.conj().T, n_columns, operator, goal)
        return right if n_rows >= n_columns else orthonormalised(operator.apply(right), goal.job, goal.rng)
    left = _earlier_vectors(start.u, n_rows, operator, goal)
    return left if n_rows < n_columns else orthonormalised(operator.adjoint(left), goal.job, goal.rng)


def _composed(base: Operator, shift: Any, center: Any, scale: Any, goal: Goal) -> Subject:
    """``(base + shift I - center) / scale`` from general parts, for when column statistics do not describe it."""
    operator = Shifted(base, shift) if shift else base
    operator = operator if center is None else Centred(operator, center)
    operator = operator if scale is None else Weighted(operator, 1 / scale)
    weights = 1 if scale is None else 1 / scale
    removed = abs(shift) * np.max(weights) + (
        0 if center is None else math.sqrt(base.shape[0]) * safe_norm(center * weights)
    )
    return Subject(*_in_range(operator, goal, is_hermitian=False, hidden_norm=float(removed)))


def svd(
    A: Any,
    k: int,
    *,
    which: str = "largest",
    center: Any = None,
    scale: Any = None,
    shift: complex = 0,
    tol: float = 1e-6,
    max_iter: int | None = None,
    work: int | None = None,
    start: Any = None,
    vectors: str | None = "both",
    rng: Any = None,
    verbose: bool = False,
    n_threads: int | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
) -> SVDResult:
    """The ``k`` largest or smallest singular triplets of ``(A + shift * I - center) / scale``, in decreasing order.

    ``A`` is a matrix or a ``LinearOperator``, real or complex. ``center`` and ``scale`` have an entry for each column,
    or are True for the means and the standard deviations of ``A``. ``vectors`` is "both", "left", "right" or None.
    ``start`` is a vector of length N, or an earlier result to refine or extend. ``work`` is the size of the Lanczos
    basis, and ``max_iter`` limits its restarts.

    Each triplet has both residuals within ``tol * s`` plus rounding, or ``ConvergenceError`` is raised.
    """
    check_choice("which", which, ("largest", "smallest"))
    check_choice("vectors", vectors, ("both", "left", "right", None))
    if not isinstance(shift, Number) or not np.isfinite(shift):
        raise ValueError(f"shift must be a finite number, not {shift!r}.")
    with Job(n_threads, max_memory, progress) as job:
        least_dtype = np.complex128 if np.iscomplexobj(shift) or np.iscomplexobj(center) else np.float64
        matrix = None if is_linear_operator(A) else as_matrix(A, job, name="A", allow_complex=True, checks_late=True)
        base = CustomOperator(A, job, least_dtype) if matrix is None else MatrixOperator(matrix, least_dtype)
        check_size(base.shape, "A")
        n_rows, n_columns = base.shape
        k = check_integer("k", k, 1, min(base.shape), "the smaller side of A")
        goal = make_goal(job, k, which, tol, max_iter, rng, min(base.shape))
        method = _method(goal, work, verbose, max_iter, start)
        goal.casts_result = is_single = np.finfo(base.result_dtype).bits == 32
        if shift and n_rows != n_columns:
            raise ValueError(f"shift needs a square matrix, but A has shape {base.shape}.")

        if matrix is None:
            if center is True:
                center = base.adjoint(np.full((n_rows, 1), 1 / n_rows))[:, 0].conj()
            goal.floor = _SINGLE_PRECISION_FLOOR if is_single else goal.floor
            subject = _composed(base, shift, *resolve_center_and_scale(None, base.shape, center, scale), goal)
        else:
            moments = column_moments(matrix)
            center, scale = resolve_center_and_scale(moments, base.shape, center, scale)
            if shift:
                subject = _composed(base, shift, center, scale, goal)
            else:
                is_plain = which == "largest" and start is None
                subject = Subject.of_matrix(matrix, moments, center, scale, k, is_plain)
        guess = None if start is None else _svd_start(start, subject.operator, goal)
        wants_left, wants_right = vectors in ("both", "left"), vectors in ("both", "right")
        found = find_triplets(subject, goal, method, wants_left=wants_left, wants_right=wants_right, start=guess)

    real = np.float32 if is_single else np.float64
    dtype = np.promote_types(real, np.complex64) if subject.operator.dtype.kind == "c" else real
    order = slice(None, None, 1 if which == "largest" else -1)
    u = found.left[:, order].astype(dtype, copy=False) if wants_left and found.left is not None else None
    vt = found.right[:, order].T.conj().astype(dtype, copy=False) if wants_right and found.right is not None else None
    s, residuals = found.values[order].astype(real), found.residuals[order].astype(real)
    result = SVDResult(u, s, vt, residuals, goal.n_products, goal.n_restarts)
    if not found.converged:
        raise convergence_error(goal, result)
    return result


def eigh(
    A: Any,
    k: int,
    *,
    which: str = "largest",
    tol: float = 1e-6,
    max_iter: int | None = None,
    work: int | None = None,
    start: Any = None,
    rng: Any = None,
    verbose: bool = False,
    n_threads: int | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """``k`` eigenvalues of a symmetric or Hermitian matrix or ``LinearOperator``, and their vectors as columns.

    ``which`` is "largest" or "smallest" (both algebraic) or "magnitude". The values come in decreasing order, of
    magnitude for the last. ``start`` is a vector, or an earlier result to refine or extend. The rest is as for ``svd``.
    """
    check_choice("which", which, ("largest", "smallest", "magnitude"))
    with Job(n_threads, max_memory, progress) as job:
        matrix = None if is_linear_operator(A) else as_matrix(A, job, name="A", allow_complex=True, allow_dask=False)
        single = matrix is not None and suits_single_precision(matrix, 0)  # there are no sums down columns
        base = CustomOperator(A, job) if matrix is None else MatrixOperator(matrix, single=single)
        dtype = base.result_dtype
        check_size(base.shape, "A")
        if base.shape[0] != (n := base.shape[1]):
            raise ValueError(f"eigh needs a square matrix, but A has shape {base.shape}. Use svd for other shapes.")
        goal = make_goal(job, check_integer("k", k, 1, n, "the size of A"), which, tol, max_iter, rng, n)
        method = _method(goal, work, verbose, max_iter, start)
        if np.finfo(dtype).bits == 32:
            goal.floor = _SINGLE_PRECISION_FLOOR
        job.require(8 * n * base.dtype.itemsize, f"A product with {n:,} columns")
        operator, unit, norm = _in_range(base, goal, is_hermitian=True)
        problem, guess = hermitian_problem(operator, goal, norm), None
        if isinstance(start, tuple) and len(start) == 2 and np.ndim(start[1]) == 2:
            guess = problem.verify((_earlier_vectors(start[1], n, operator, goal),))
        elif start is not None:
            goal.start = _unit_vector(start, n, operator.dtype)
        solution = solve(problem, method, guess)
        pairs = solution.pairs
        converged = solution.finished and problem.accepts(pairs)

    order = np.argsort(-np.abs(pairs.values) if which == "magnitude" else -pairs.values, kind="stable")
    eigenvectors = pairs.vectors[0].take(order, axis=1)
    fix_signs(eigenvectors, job=job)
    result = (pairs.values[order] / unit).astype(np.finfo(dtype).dtype), eigenvectors.astype(dtype, copy=False)
    if not converged:
        raise convergence_error(goal, result)
    return result
