"""From a problem to verified pairs: by restarted Lanczos, or from the dense matrix where that is cheaper."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dimfold._matrix.blocks import single_dtype
from dimfold._matrix.seam import InMemory
from dimfold._operators.matrix import MatrixOperator
from dimfold._spectral import tall
from dimfold._spectral.eigensystem import eigensystem, eigh_cost
from dimfold._spectral.planning import LEAST_COST, Plan
from dimfold._spectral.problems import Hermitian, Pairs, Problem
from dimfold._spectral.restarts import iterate
from dimfold._spectral.tolerance import Tolerance, largest_size

# The shares of the tolerance that successive attempts aim for. The rest is left for rounding.
_MARGINS = (0.9, 0.3, 0.05)
_SINGLE_PRECISION_MARGIN = 0.5
_LEAST_COST_FOR_SINGLE = 2e6
_WIDEST_SINGLE_RANGE = 3e3
_RESTARTS_OF_A_STALL = 6
_LEAST_COST_FOR_MINIATURE = 14e6
_EFFORT_IF_SLOW = 12  # times the cost of a plan


class Solution(NamedTuple):
    pairs: Pairs
    finished: bool
    """The search ran to its end. The problem may still not accept the residuals."""
    is_dense: bool = False
    gave_up: bool = False


class _NeedsDouble(Exception):
    """Float32 cannot resolve the wanted values."""


def _aim(problem: Problem, plan: Plan, margin: float, values: list[float]) -> Tolerance:
    goal, k, largest = problem.goal, problem.goal.k, max(map(abs, values))
    if plan.is_single and len(values) >= 2 * k:  # fewer Ritz values say little of the k-th
        best = sorted(values, key=abs if goal.which == "magnitude" else None, reverse=goal.which != "smallest")
        least = largest / _WIDEST_SINGLE_RANGE
        may_be_passing_zero = not goal.n_restarts and min(values) < -least and max(values) > least
        if min(map(abs, best[:k])) < least and not may_be_passing_zero:
            raise _NeedsDouble
        if goal.n_restarts >= _RESTARTS_OF_A_STALL:
            # Rounding keeps bringing in further copies of a repeated value, and mixes them with the converged ones.
            is_copy = [abs(value - best[k - 1]) <= 1e-6 * abs(best[k - 1]) for value in best]
            if is_copy[k] and sum(is_copy) > plan.width:
                raise _NeedsDouble
    return problem.reachable(largest).times(margin)


def _run(
    problem: Problem, plan: Plan, margin: float, guess: Pairs | None, gives_up: Callable[[float], bool]
) -> Solution:
    goal, job = problem.goal, problem.goal.job
    purpose = f"Finding {goal.k} vectors of length {problem.work.lengths[-1]:,}"
    job.require(plan.n_bytes + problem.work.product_memory(plan.widest), purpose)
    with job.holding(plan.n_bytes, purpose), ExitStack() as held:
        factorisation, hints = problem.factorisation(plan), None
        if guess is not None:
            guess = guess.take(slice(goal.k))
            is_good = guess.residuals <= min(1, 2 * margin) * problem.reachable(largest_size(guess.values))(
                guess.values
            )
            factorisation.adopt(guess.values[is_good], guess.take(is_good).vectors)
            hints = None if is_good.all() else guess.vectors[0][:, ~is_good]
        job.is_iterating = True
        held.callback(setattr, job, "is_iterating", False)
        outcome = iterate(factorisation, goal, plan, partial(_aim, problem, plan, margin), hints, gives_up, held)
        del factorisation
    with job.holding(sum(vectors.nbytes for vectors in outcome.vectors), purpose):
        if plan.is_single and outcome.converged:
            assert isinstance(problem, Hermitian)
            return Solution(problem.verify(outcome.vectors, polishing_width=plan.widest), finished=True)
        return Solution(problem.verify(outcome.vectors), outcome.converged, gave_up=outcome.gave_up)


def _fits(problem: Problem, plan: Plan) -> bool:
    return problem.goal.job.fits(plan.n_bytes + problem.work.product_memory(plan.widest))


def _single_plan(problem: Problem) -> Plan | None:
    """For a first attempt in float32. That may be wasted, so it must save most of a step, or memory that is short."""
    if not problem.suits_single_precision():
        return None
    plan = problem.plan()
    is_faster = problem.operator.gains_by_single or plan.product_cost < 0.6 * plan.step_cost
    pays = plan.cost > _LEAST_COST_FOR_SINGLE and (is_faster or not _fits(problem, plan))
    return problem.plan(single_dtype(plan.dtype)) if pays else None


def solve_iteratively(
    problem: Problem, guess: Pairs | None = None, gives_up: Callable[[float], bool] = lambda spent: False
) -> Solution:
    """Iterate, verify, and iterate again on the pairs that fail, until it ``gives_up`` at the cost of an attempt."""
    plan = problem.plan()
    attempts = [(plan, margin) for margin in _MARGINS]
    if guess is None and (single := _single_plan(problem)):
        attempts.insert(0, (single, _SINGLE_PRECISION_MARGIN))
    for plan, margin in attempts:
        try:
            solution = _run(problem, plan, margin, guess, gives_up)
        except _NeedsDouble:
            continue
        guess = solution.pairs
        if not solution.finished or problem.accepts(guess) or not problem.can_improve(guess):
            break
    return solution


class _Formed(Hermitian):
    """The dense matrix of another problem, held to the same tolerance."""

    def __init__(self, matrix: np.ndarray, outer: Hermitian) -> None:
        goal = replace(outer.goal, work=None, verbose=False)
        super().__init__(MatrixOperator(InMemory(matrix, goal.job)), goal)
        self._outer = outer

    @property
    def is_slow(self) -> bool:
        return self._outer.is_slow

    def tolerance(self, largest: float) -> Tolerance:
        return self._outer.reachable(largest).times(0.5)


def _likely_count(problem: Hermitian) -> int:
    goal = problem.goal
    return goal.k if goal.enough is None else max(goal.k, problem.operator.shape[1] // 2)


def _eigh_cost(problem: Hermitian) -> float:
    return eigh_cost(problem.operator.shape[1], _likely_count(problem), problem.operator.dtype, problem.goal.job)


def _eigh_memory(problem: Hermitian) -> int:
    """The matrix, a copy, the vectors, and a record of rotations or LAPACK's workspace."""
    return 5 * problem.operator.shape[1] ** 2 * problem.operator.dtype.itemsize


def count_to_exceed(terms: np.ndarray, total: float) -> int:
    """How many leading ``terms`` add up to more than ``total``: all of them if they never do, and one for a zero."""
    return min(len(terms), int(np.searchsorted(np.cumsum(terms), total, "right")) + 1) if total else 1


def solve_formed(problem: Hermitian, matrix: np.ndarray, n_failed: int = 0) -> Pairs:
    """The wanted pairs of a dense matrix, with their residuals against it.

    ``n_failed`` products, two for each vector of A'A, have not been enough for Lanczos before.
    """
    goal, job = problem.goal, problem.goal.job
    purpose = f"Decomposing a dense {len(matrix):,} x {len(matrix):,} matrix"
    if goal.enough is None and len(matrix) > 150 and not problem.is_formed:
        formed, eigh, eigh_fits = _Formed(matrix, problem), _eigh_cost(problem), job.fits(_eigh_memory(problem))
        with job.holding(matrix.nbytes, purpose):
            plan = formed.plan()
            likely = plan.cost * (_EFFORT_IF_SLOW if problem.is_slow else 1)
            if max(likely, n_failed / (2 * plan.width) * plan.step_cost) < 0.4 * eigh or not eigh_fits:
                solution = solve_iteratively(formed, None, lambda spent: eigh_fits and spent > eigh)
                if solution.finished and formed.accepts(solution.pairs):
                    return solution.pairs
    job.require(_eigh_memory(problem), purpose)
    system = eigensystem(np.ascontiguousarray(matrix), len(matrix), _likely_count(problem), job)
    order = goal.order(system.values)
    if goal.enough is not None:
        goal.k = count_to_exceed(system.values[order], goal.enough)
    values, vectors = system.values[order[: goal.k]], system.vectors(order[: goal.k])
    del system
    return Pairs(values, (vectors,), tall.measure_product(job, matrix, vectors, values))


def _dense_fits(problem: Hermitian) -> bool:
    return problem.goal.job.fits(max(problem.dense_memory(), _eigh_memory(problem)))


def _solve_densely(problem: Hermitian) -> Solution:
    n, n_failed = problem.operator.shape[1], problem.goal.n_products
    problem.goal.job.require(problem.dense_memory(), f"A dense {n:,} x {n:,} matrix")
    pairs = solve_formed(problem, problem.dense(), n_failed)
    return Solution(problem.verify_formed(pairs), finished=True, is_dense=True)


def _dense_route_cost(problem: Hermitian, spent: float = 0) -> float:
    """Of forming the matrix and decomposing it. Lanczos would need at least the steps that have cost ``spent``."""
    goal, n, plan = problem.goal, problem.operator.shape[1], problem.plan()
    forming, decomposing = problem.dense_cost(), _eigh_cost(problem)
    if not (problem.is_slow or problem.is_formed) and goal.enough is None:
        product = 0.04 * n * n
        restart = eigh_cost(2 * goal.k + 60, goal.k, problem.operator.dtype, goal.job)
        guess = product * (2.5 * goal.k + 150) + 4 * restart + 3e6
        same_steps = spent * (1 + (product * plan.width - plan.product_cost) / plan.step_cost)
        decomposing = min(decomposing, max(guess, same_steps))
    return forming / goal.job.threads_for(forming) + decomposing


def _lanczos_cost(problem: Hermitian, dense_cost: float) -> float:
    """Where a wrong choice would cost much, a run on a miniature tells how many products the spectrum needs."""
    goal, plan = problem.goal, problem.plan()
    is_close = max(plan.cost / 3, _LEAST_COST_FOR_MINIATURE) < dense_cost < 3 * plan.cost
    is_open = is_close and not problem.is_slow and goal.enough is None
    if not is_open or (small := problem.miniature()) is None or not _dense_fits(problem):
        return plan.cost
    best = _single_plan(problem) or plan

    def cost(chosen: Plan) -> float:
        n_steps = small.goal.n_products / (2 * plan.width)
        return n_steps * plan.step_cost * chosen.cost / plan.cost

    with goal.job.holding(8 * math.prod(small.operator.shape), "A sample of the rows"):
        solution = solve_iteratively(small, None, lambda _: cost(best) > dense_cost)
    if not (solution.finished and small.accepts(solution.pairs)):  # the dense route resolves small values more cheaply
        return math.inf
    first, last = solution.pairs.values[[0, -1]]
    return cost(best if first < _WIDEST_SINGLE_RANGE * last else plan)


def solve(problem: Hermitian, method: str = "auto", guess: Pairs | None = None) -> Solution:
    """By ``"lanczos"``, by ``"dense"``, or by whichever looks cheaper.

    How long Lanczos takes depends on the spectrum, which can only be guessed. So it stops once it has cost more than
    the dense route would, and at worst both are paid for.
    """
    problem.goal.job.use_blas()
    if method == "auto" and problem.dense_cost() + _eigh_cost(problem) < LEAST_COST and _dense_fits(problem):
        method = "dense"  # without planning, which would take as long
    dense_cost = _dense_route_cost(problem) if method == "auto" else math.inf
    if method == "auto":
        is_search = guess is not None and problem.goal.enough is not None  # k has proved too small, and may again
        effort = _EFFORT_IF_SLOW if problem.is_slow else 2 if is_search else 1
        is_cheaper = dense_cost < effort * _lanczos_cost(problem, dense_cost)
        if (is_cheaper or not _fits(problem, problem.plan())) and _dense_fits(problem):
            method = "dense"
    if method == "dense":
        solution = _solve_densely(problem)
        if problem.accepts(solution.pairs) or not problem.can_improve(solution.pairs):
            return solution
        return solve_iteratively(problem, solution.pairs)

    def gives_up(spent: float) -> bool:
        weighed = spent if problem.is_formed else spent / 1.5  # the other routes may prove dearer than their guess
        return weighed > dense_cost and weighed > _dense_route_cost(problem, spent) and _dense_fits(problem)

    solution = solve_iteratively(problem, guess, gives_up)
    return solve(problem, "dense") if solution.gave_up else solution
