"""Block width and basis size, chosen by a model of their cost within the memory that the job has.

Costs are nanoseconds on one core of a recent server. Only their ratios matter, and no clock is read, so that a call
always takes the same path.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimfold._kernels.job import Job
from dimfold._operators.products import STEP_WIDTHS
from dimfold._spectral.basis import WIDEST_BLOCK, factorisation_bytes
from dimfold._spectral.eigensystem import values_cost

_PYTHON_PER_STEP, PYTHON_PER_PRODUCT, _PYTHON_PER_LOOK = 35_000, 12_000, 160_000
_USUAL_LOOKS = 4
LEAST_COST = _USUAL_LOOKS * _PYTHON_PER_LOOK
"""No plan costs less."""


def look_cost(size: int, dtype: np.dtype) -> float:
    """Of the Ritz values of a factorisation, and of their residuals."""
    return values_cost(size, dtype) + 10 * size**2 + _PYTHON_PER_LOOK


@dataclass(frozen=True)
class Work:
    """What a plan needs to know of a problem."""

    lengths: tuple[int, ...]
    """Of the vectors in each basis, the shortest first."""
    dtype: np.dtype
    product_cost: Callable[[int], float]
    """Of the products of one step, by block width."""
    product_memory: Callable[[int], int]


@dataclass(frozen=True)
class Plan:
    width: int
    widest: int
    """A probe for more copies of a value may widen the block to this."""
    capacity: int
    dtype: np.dtype
    n_bytes: int
    """For all but the products."""
    step_cost: float
    product_cost: float
    """The part of a step that goes to its products."""
    cost: float
    """A guess for the whole run."""
    has_quartets: bool = False
    """The steps multiply a copy of the matrix, which ``n_bytes`` counts."""

    @property
    def is_single(self) -> bool:
        return self.dtype.char in "fF"


def _plan(work: Work, k: int, width: int, capacity: int, dtype: np.dtype, job: Job) -> Plan:
    n = work.lengths[0]
    widest = max(width, min(WIDEST_BLOCK, 1 << (max(1, (capacity - k) // 6).bit_length() - 1)))
    capacity = n + widest if capacity >= n else capacity
    n_bytes = factorisation_bytes(work.lengths, capacity, dtype)
    n_bytes += sum(work.lengths) * (k + 3 * widest) * work.dtype.itemsize
    # A wider block needs fewer steps to gather k directions, but hardly fewer to refine them.
    n_steps = min(n / width, 2.6 * k / width + 30 / width**0.3)
    basis = sum(work.lengths) * dtype.itemsize * 0.7 * min(capacity, n_steps * width)
    # From main memory, narrow blocks wait for the basis.
    sweep = basis * max(width, 7 * (basis > 30e6)) * (0.03 if dtype.kind == "c" else 0.011)
    products = work.product_cost(width if dtype == work.dtype else width // 2)
    parallel = products + sweep + 3 * width * sum(work.lengths)
    speedup = min(job.threads_for(parallel), 1 + parallel / 2e6)
    step_cost = parallel / speedup + _PYTHON_PER_STEP * len(work.lengths)
    cost = n_steps * step_cost + _USUAL_LOOKS * look_cost(int(min(capacity, n_steps * width)), dtype)
    return Plan(width, widest, capacity, dtype, n_bytes, step_cost, products / speedup, cost)


def _capacity(work: Work, k: int, width: int, is_slow: bool) -> int:
    """A larger basis needs fewer products. Once those are costly, it stops growing, so that more rows need no more."""
    cost, vector_bytes = work.product_cost(8), 8 * sum(work.lengths)
    roomy = min(k + 320, 40e6 / vector_bytes)
    if cost < 2e6:  # orthogonalising and the small eigenproblems should cost less than the products
        roomy = min(roomy, 6 * cost / vector_bytes, (3 * cost) ** (1 / 3))
    return int(max(2 * k + 7 * width, roomy, 40 * width if is_slow else 0))


def choose_plan(work: Work, k: int, is_slow: bool, job: Job, basis_size: int | None, dtype: Any = None) -> Plan:
    """The cheapest plan that fits. If none does, the smallest, which the job will refuse with its size.

    ``is_slow`` says that convergence is known to be slow, which a larger basis helps.
    """
    dtype = np.dtype(dtype or work.dtype)
    fitting: list[tuple[float, Plan]] = []
    for width in (*STEP_WIDTHS, 2):
        if fitting and (width == 2 or fitting[0][1].cost < 8e6):  # small jobs never gain by wide blocks
            break
        least = k + 4 * width
        capacity = max(least, basis_size or _capacity(work, k, width, is_slow))
        if basis_size is not None and capacity > basis_size and width > 2:
            continue
        while True:
            plan = _plan(work, k, width, capacity, dtype, job)
            # Until the basis is small, each thread's products come first.
            copies = 1 if capacity <= 2 * least else job.threads_for(work.product_cost(width))
            if job.fits(plan.n_bytes + copies * work.product_memory(plan.widest)):
                fitting.append((plan.cost * (1 + least / capacity), plan))
                break
            if capacity == least:
                break
            capacity = max(least, int(0.85 * capacity))
    return min(fitting, key=lambda pair: pair[0])[1] if fitting else plan
