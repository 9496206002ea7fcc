"""Lanczos on a Chebyshev polynomial of the operator, for products that cost less than the rest of a step.

A polynomial of degree d takes about d times fewer steps, each of d products. It damps an interval of the spectrum to
[-1, 1]. Its degree is odd, so outside that interval it keeps the eigenvalues in order, and at their own end: a wrong
guess at the far end costs time only. The near end lies short of the k-th Ritz value, and so of the k-th eigenvalue.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimfold._kernels.jit import kernel
from dimfold._kernels.job import Job
from dimfold._operators.products import as_reals
from dimfold._operators.rank_one import in_parts

LEAST_DEGREE, GREATEST_DEGREE = 3, 15
# Rounding follows the polynomial's largest value, so that may be only this many times its k-th.
_WIDEST_RANGE = 300.0


@kernel
def _recur(image: Any, current: Any, previous: Any, scale: float, shift: float, carry: float) -> None:
    for i in range(len(image)):
        image[i] = scale * image[i] - shift * current[i] - carry * previous[i]


@dataclass(frozen=True)
class Chebyshev:
    """``T((x - centre) / radius)``, with T the Chebyshev polynomial of this degree."""

    centre: float
    radius: float
    degree: int

    @classmethod
    def fitted(
        cls, values: np.ndarray, residuals: np.ndarray, k: int, which: str, most_degree: int
    ) -> "Chebyshev | None":
        """The highest that suits these Ritz values, which come best first. None if the wanted ones span too much."""
        first, kth = float(values[0]), float(values[k - 1])
        side = -1 if which == "smallest" else 1
        for degree in range(most_degree - 1 + most_degree % 2, LEAST_DEGREE - 1, -2):
            at_kth = 1 + 1 / degree**2  # where the polynomial is just over 2
            if which == "magnitude":
                centre, radius = 0.0, abs(kth) / at_kth
            else:
                far_end = float(values[-1] - side * residuals[-1])
                radius = abs(kth - far_end) / (1 + at_kth)
                centre = far_end + side * radius
            if radius <= 1e-3 * abs(centre):  # subtracting the centre would cancel too many digits
                return None
            at_first = max(1.0, abs(first - centre) / radius)
            if degree * (math.acosh(at_first) - math.acosh(at_kth)) <= math.log(_WIDEST_RANGE):
                return cls(centre, radius, degree)
        return None

    def apply(self, product: Callable[[np.ndarray], np.ndarray], job: Job, block: np.ndarray) -> np.ndarray:
        previous = current = block
        for carry in (0, *[1] * (self.degree - 1)):
            image = np.require(product(current), block.dtype, "CW")
            scale = (1 + carry) / self.radius
            _recur_in_parts(job, (image, current, previous), scale, scale * self.centre, float(carry))
            previous, current = current, image
        return current

    def limits(self, allowed: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What ``allowed`` means for Ritz values of the polynomial: as residuals, and as distances between values."""
        sizes = np.maximum(np.abs(values), 2)
        angles = np.arccosh(sizes) / self.degree
        places = np.cosh(angles)
        limits = allowed(self.centre + self.radius * np.where(sizes > 2, np.copysign(places, values), values / 2))
        limits /= self.radius
        # A residual is largest against the operator if it lies at the far end of the spectrum.
        return limits * (sizes - 1) / (places + 1), limits * self.degree * np.sqrt(sizes**2 - 1) / np.sinh(angles)


def _recur_in_parts(job: Job, blocks: tuple[np.ndarray, ...], *factors: float) -> None:
    image, current, previous = (as_reals(block).ravel() for block in blocks)
    in_parts(job, image, lambda part: _recur(image[part], current[part], previous[part], *factors))
