"""Three-term recurrences, ``next = scale * A @ current - shift * current - carry * previous``, for a square A."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._matrix.blocks import as_reals
from dimfold._operators.rank_one import in_parts

Steps: TypeAlias = Sequence[tuple[float, float, float]]
"""The scale, the shift and the carry of each step."""
ONE_PRODUCT: Steps = ((1.0, 0.0, 0.0),)
Recurrence: TypeAlias = Callable[[np.ndarray, Steps], np.ndarray]
"""The last term, as a new array. The contiguous block is the first term, and stands for the one before it too."""


@kernel(inline=True)
def in_type_of(array: Any, factors: Any) -> Any:
    return array.dtype.type(factors[0]), array.dtype.type(factors[1]), array.dtype.type(factors[2])


@kernel(inline=True)
def next_term(image: Any, current: Any, previous: Any, factors: Any) -> Any:
    """Of numbers or of SIMD vectors."""
    return image * factors[0] - current * factors[1] - previous * factors[2]


@kernel
def _finish(image: Any, current: Any, previous: Any, factors: Any) -> None:
    rounded = in_type_of(image, factors)
    for at in range(len(image)):
        image[at] = next_term(image[at], current[at], previous[at], rounded)


def by_products(product: Callable[[np.ndarray], np.ndarray], job: Job, block: np.ndarray, steps: Steps) -> np.ndarray:
    """The ``Recurrence`` of any operator."""

    def finish(factors: Any, part: slice) -> None:
        _finish(image[part], current[part], previous[part], factors)

    previous = current = as_reals(block).ravel()
    for factors in steps:
        block = np.ascontiguousarray(product(block), block.dtype)
        image = as_reals(block).ravel()
        in_parts(job, image, partial(finish, factors))
        previous, current = current, image
    return block
