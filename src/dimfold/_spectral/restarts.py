"""The restart loop that ``svd``, ``eigh`` and PCA share. It decides when to look, to restart, to probe and to stop."""

import math
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dimfold._kernels.job import Job
from dimfold._spectral.basis import random_block
from dimfold._spectral.factorisations import Factorisation, Lanczos, Ritz
from dimfold._spectral.filters import Chebyshev
from dimfold._spectral.planning import PYTHON_PER_PRODUCT, Plan, look_cost
from dimfold._spectral.tolerance import EPS, Tolerance

# The chance of missing a larger value that the safeguards below are set for.
_MISS_PROBABILITY = 1e-9
# A crowded spectrum can stall a small basis for good, so it doubles this often, up to a size, as memory allows.
_RESTARTS_PER_GROWTH, _LARGEST_GROWN_BASIS = 100, 1000
# A run on a polynomial takes dozens of products, so this many must first have been spent on everything else.
_PRODUCTS_BEFORE_POLYNOMIAL = 16


@dataclass
class Goal:
    """What is wanted of a solver, and what it has spent."""

    k: int
    which: str
    tol: float
    max_restarts: int
    job: Job
    rng: np.random.Generator
    work: int | None = None
    verbose: bool = False
    floor: float = 1000 * EPS
    """A residual of this share of the matrix's norm is rounding, and always allowed."""
    enough: float | None = None
    """If set, k is only a first guess: the fewest singular values whose squares add up to more than this are wanted."""
    casts_result: bool = False
    """The caller wants single precision, so the vectors in double precision are working memory."""
    wants_scores: bool = False
    """The caller has a use for ``A @ right``."""
    start: np.ndarray | None = None
    """A unit vector that the first block should lean towards."""
    n_restarts: int = 0
    n_products: int = 0

    def merit(self, values: Any) -> Any:
        """Higher for the values that are wanted more."""
        return abs(values) if self.which == "magnitude" else values if self.which == "largest" else -values

    def order(self, values: np.ndarray) -> np.ndarray:
        return (-self.merit(values)).argsort(kind="stable")

    def report(self, n_converged: int, residual: float) -> None:
        status = f"{n_converged}/{self.k} converged, residual {residual:.1e}"
        self.job.report(status)
        if self.verbose:
            print(f"dimfold: restart {self.n_restarts}, {self.n_products} products, {status}", file=sys.stderr)


class Outcome(NamedTuple):
    vectors: tuple[np.ndarray, ...]
    converged: bool
    gave_up: bool = False
    """It stopped for its cost, in favour of another method."""


Aim: TypeAlias = Callable[[list[float]], Tolerance]
"""The tolerance to iterate for, given all the Ritz values."""


class _Look(NamedTuple):
    """The state of a factorisation at one moment."""

    ritz: Ritz
    """Best first."""
    locked: list[int]
    """The numbers of the locked pairs that are among the best k. The others are the first of ``ritz``."""
    n_active: int
    shortfall: float
    """The worst ratio of a residual to what it may be."""
    may_hide_copies: bool

    @property
    def wanted(self) -> Ritz:
        return self.ritz.take(range(self.n_active))


def _look(factorisation: Factorisation, goal: Goal, aim: Aim, width: int) -> _Look:
    """It works on lists, because with so few numbers NumPy's calls would take longer than a step."""
    ritz = factorisation.ritz(goal.order)
    values, residuals = ritz.values.tolist(), ritz.residuals.tolist()
    held, polynomial, merit = factorisation.locked_values, factorisation.polynomial, goal.merit
    tolerance = aim([*map(polynomial.argument, held + values)] if polynomial else held + values)

    def limit(value: float) -> float:
        return polynomial.limits(tolerance, value)[0] if polynomial else tolerance(value)

    def blur(value: float) -> float:
        """The distance within which two values count as one."""
        return polynomial.limits(tolerance, value)[1] if polynomial else tolerance(value)

    locked, n_active = [], min(goal.k, len(values))
    if held:  # a new value displaces a locked one only if it is really better
        standing = [merit(value) + blur(value) for value in held] + [*map(merit, values)]
        best = sorted(range(len(standing)), key=standing.__getitem__, reverse=True)[: goal.k]
        locked = [number for number in best if number < len(held)]
        n_active = len(best) - len(locked)
    found, rest = values[:n_active], values[n_active:]
    least_merit = min(map(merit, found + [held[number] for number in locked]))
    ratios = [residual / limit(value) for value, residual in zip(found, residuals, strict=False)]
    shortfall = max(ratios, default=0.0)
    if found and (goal.verbose or goal.job.shows_progress):
        goal.report(goal.k - sum(ratio > 1 for ratio in ratios), goal.tol * shortfall)

    # Converged pairs show nothing of a part of the spectrum that none of them came from. There, the best unwanted
    # pair must have a residual well below its distance from the wanted ones. A larger value could hide behind that
    # only if each of the random start vectors had been nearly orthogonal to it.
    luck = _MISS_PROBABILITY ** (1 / width)
    sentinels = rest[:1] if held else []
    if rest and goal.which == "magnitude":
        sentinels = [max(rest), min(rest)] if held else [min(rest) if found[-1] > 0 else max(rest)]
    for value in sentinels:
        residual = residuals[n_active + rest.index(value)]
        shortfall = max(shortfall, residual / max(luck * (least_merit - merit(value)), limit(value)))
    if shortfall > 1:
        return _Look(ritz, locked, n_active, shortfall, may_hide_copies=True)

    # A block of b finds only b copies of a value, and cannot tell values apart that are close against the tolerance.
    found.sort()
    may_hide_copies = any(
        high - low <= blur(low) / luck and any(merit(end) > least_merit + blur(end) for end in (low, high))
        for low, high in zip(found, found[width - 1 :], strict=False)
    )
    return _Look(ritz, locked, n_active, shortfall, may_hide_copies)


def iterate(
    factorisation: Factorisation,
    goal: Goal,
    plan: Plan,
    aim: Aim,
    hints: np.ndarray | None,
    gives_up: Callable[[float], bool],
    held: ExitStack,
) -> Outcome:
    """Run until the best k pairs have residuals within what ``aim`` gives, and no better one can be hiding.

    The columns of ``hints`` are worth starting from. It stops short at ``goal.max_restarts``, or if ``gives_up(cost)``.
    ``held`` counts what the basis grows by.
    """
    basis, n_steps, spent = factorisation.bases[0], 0, 0.0
    farthest = -math.inf if goal.which == "smallest" else math.inf
    width = plan.width if hints is None else min(plan.widest, max(plan.width, 1 << (hints.shape[1] - 1).bit_length()))
    while True:
        width = min(width, basis.length - basis.count)
        if not width:
            return Outcome(factorisation.locked_vectors(), converged=True)
        block = random_block(goal.rng, (basis.length, width), basis.dtype)
        if goal.start is not None:
            block[:, 0] += goal.start * np.linalg.norm(block[:, 0])
        if is_biased := hints is not None:
            block, hints = _blend(block, hints, goal.rng), None
        factorisation.begin(block)
        next_look, last_look = _first_look(factorisation, plan, goal, n_steps)
        while True:
            factorisation.step()
            n_steps, spent = n_steps + 1, spent + plan.step_cost
            is_exact, has_enough = not factorisation.n_pending, factorisation.n_locked + factorisation.size >= goal.k
            if not (is_exact or factorisation.is_full or (has_enough and n_steps >= next_look)):
                continue
            look = _look(factorisation, goal, aim, width)
            spent += look_cost(factorisation.size, plan.dtype)
            if is_exact or look.shortfall <= 1:
                break
            if (gave_up := gives_up(spent)) or (factorisation.is_full and goal.n_restarts >= goal.max_restarts):
                return Outcome(factorisation.vectors(look.locked, look.wanted), converged=False, gave_up=gave_up)
            farthest = min(farthest, float(look.ritz.values[-1]), key=goal.merit)
            if not is_biased and (
                polynomial := _helpful_polynomial(factorisation, goal, plan, look.ritz, n_steps, farthest)
            ):
                factorisation.start_again(polynomial, block)
                plan = replace(plan, step_cost=plan.step_cost + (polynomial.degree - 1) * plan.product_cost)
                next_look, last_look = _first_look(factorisation, plan, goal, n_steps)
                continue
            next_look = n_steps + _steps_to_next_look(plan, factorisation.size, n_steps, look.shortfall, last_look)
            last_look = (n_steps, look.shortfall)
            if factorisation.is_full:
                goal.n_restarts += 1
                room = factorisation.capacity - factorisation.n_locked - 2 * width
                factorisation.compress(look.ritz.take(_kept(look, goal, room, width)))
                if goal.n_restarts % _RESTARTS_PER_GROWTH == 0 and goal.work is None:
                    _grow(factorisation, plan, goal.job, held)
            del look  # there is no room for two
        if is_exact or not (look.may_hide_copies or is_biased):
            return Outcome(factorisation.vectors(look.locked, look.wanted), converged=True)
        factorisation.lock(look.locked, look.wanted)
        width = max(width, min(2 * width, plan.widest))


def _helpful_polynomial(
    factorisation: Factorisation, goal: Goal, plan: Plan, ritz: Ritz, n_steps: int, farthest: float
) -> Chebyshev | None:
    """One that is worth starting again for: the steps so far have cost much more than their products, for little."""
    if not isinstance(factorisation, Lanczos) or factorisation.polynomial or factorisation.n_locked:
        return None
    basis, rest = factorisation.bases[0], plan.step_cost - plan.product_cost
    if n_steps * rest < _PRODUCTS_BEFORE_POLYNOMIAL * plan.product_cost or not goal.job.fits(3 * basis.newest.nbytes):
        return None
    degree = int(3 + 3 * rest / (plan.product_cost + PYTHON_PER_PRODUCT))
    return Chebyshev.fitted(ritz.values, ritz.residuals, goal.k, factorisation.n_pending, goal.which, degree, farthest)


def _grow(factorisation: Factorisation, plan: Plan, job: Job, held: ExitStack) -> None:
    n, capacity = factorisation.bases[0].length, 2 * factorisation.capacity
    capacity = n + plan.widest if capacity >= n else capacity
    # Twice over: the old basis is copied, and the products need room too.
    if factorisation.capacity < capacity <= _LARGEST_GROWN_BASIS and job.fits(2 * factorisation.bytes_at(capacity)):
        more = factorisation.bytes_at(capacity) - factorisation.bytes_at(factorisation.capacity)
        held.enter_context(job.holding(more, "A larger basis"))
        factorisation.grow(capacity)


def _blend(block: np.ndarray, hints: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A start block made mostly of ``hints``. It may lack a wanted direction, so a probe must follow."""
    n_hints, width = hints.shape[1], block.shape[1]
    mixture = np.eye(n_hints, width) if n_hints <= width else rng.standard_normal((n_hints, width))
    block[:, :n_hints] *= 1e-10 / math.sqrt(len(block))
    return block + hints @ mixture


def _kept(look: _Look, goal: Goal, room: int, width: int) -> Any:
    """Ritz pairs beyond the wanted ones widen the gap that governs convergence, but each costs orthogonalisation."""
    n_wanted, values = look.n_active, look.ritz.values
    count = min(room, n_wanted + max((room - n_wanted) // 3, width))
    if goal.which != "magnitude":
        return range(count)
    # Both ends must make progress, though one be far from the wanted values.
    rest, half = n_wanted + np.argsort(values[n_wanted:]), (count - n_wanted + 1) // 2
    return np.unique(np.r_[:n_wanted, rest[:half], rest[::-1][: count - n_wanted - half]].astype(int))


def _first_look(factorisation: Factorisation, plan: Plan, goal: Goal, n_steps: int) -> tuple[int, tuple[int, float]]:
    """The step at which to look first, and the step and the shortfall from which to measure progress until then.

    Only an easy spectrum converges in fewer steps, so an early look must be cheap against the steps it may save.
    """
    n_wanted, width = goal.k - factorisation.n_locked, factorisation.n_pending
    blocks, cheapest = n_wanted / width, look_cost(n_wanted + 2 * width, plan.dtype)
    steps = int(min(1.7 * blocks + 6, blocks + 2 + 4 * cheapest / plan.step_cost))
    to_fill = (factorisation.capacity - factorisation.n_locked) // width - 1
    steps = steps if (to_fill - steps) * plan.step_cost > look_cost(steps * width, plan.dtype) else to_fill
    return n_steps + steps, (n_steps + steps // 2, 5 / (goal.tol + goal.floor))


def _steps_to_next_look(plan: Plan, size: int, n_steps: int, shortfall: float, last_look: tuple[int, float]) -> int:
    """Balance the cost of looking against that of steps past the end, and look sooner if the end is in sight."""
    steps = math.sqrt(4 * n_steps * look_cost(size, plan.dtype) / plan.step_cost)
    last_steps, last_shortfall = last_look
    if shortfall < last_shortfall:
        predicted = math.log(shortfall) / math.log(last_shortfall / shortfall) * (n_steps - last_steps)
        steps = min(0.9 * predicted + 0.7, max(steps, min(predicted / 2, n_steps / 3)))
    return max(1, round(steps))
