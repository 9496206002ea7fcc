"""Lanczos on a Chebyshev polynomial of the operator, for products that cost less than the rest of a step.

A polynomial of degree d takes about d times fewer steps, each of d products. It damps an interval of the spectrum to
[-1, 1]. Its degree is odd, so outside that interval it keeps the eigenvalues in order, and at their own end: a guess
that falls a little short of the far end costs time only. The near end lies short of the k-th Ritz value, and so of the
k-th eigenvalue.
"""

import math
from dataclasses import dataclass

import numpy as np

from dimfold._operators.recurrence import Steps
from dimfold._spectral.tolerance import Tolerance

_DEGREES = (15, 13, 11, 9, 7, 5)
# Residuals below this share of the spectrum's width mean that the end is near.
_LEAST_RESIDUAL = 0.01
# Rounding follows the polynomial's largest value, so that may be only this many times its least at a wanted one.
_WIDEST_RANGE = 300.0


@dataclass(frozen=True)
class Chebyshev:
    """``T((x - centre) / radius)``, with T the Chebyshev polynomial of this degree."""

    centre: float
    radius: float
    degree: int

    @classmethod
    def fitted(
        cls,
        values: np.ndarray,
        residuals: np.ndarray,
        k: int,
        width: int,
        which: str,
        most_degree: int,
        farthest: float,
    ) -> "Chebyshev | None":
        """The highest that suits these Ritz values, which come best first. None if none would help.

        ``farthest`` is the worst Ritz value ever seen. A restart discards it, but it too must be damped.
        """
        first, kth = float(values[0]), float(values[k - 1])
        worst = max(residuals[:k].tolist())
        side = -1 if which == "smallest" else 1
        far_end = side * min(side * farthest, float(side * values[-1] - residuals[-1]))
        rival = float(values[min(k + width, len(values)) - 1])
        # A block converges against the rival, so a clear gap before that is worth magnifying. Early gaps look too wide.
        gap, rest = (abs(kth) - abs(rival), 2 * abs(rival)) if which == "magnitude" else (kth - rival, rival - far_end)
        in_gap = 1 + abs(gap / (2 * rest or math.inf))
        for degree in (degree for degree in _DEGREES if degree <= most_degree):
            at_two = 1 + 1 / degree**2  # where the polynomial is just over 2
            at_kth = max(at_two, in_gap)
            if which == "magnitude":
                centre, radius = 0.0, abs(kth) / at_kth
            else:
                radius = abs(kth - far_end) / (1 + at_kth)
                centre = far_end + side * radius
            # Subtracting a centre that dwarfs the radius would cancel too many digits.
            if radius <= 1e-3 * abs(centre) or worst < _LEAST_RESIDUAL * 2 * radius:
                return None
            at_first = max(1.0, abs(first - centre) / radius)
            if degree * (math.acosh(at_first) - math.acosh(at_two)) <= math.log(_WIDEST_RANGE):
                return cls(centre, radius, degree)
        return None

    @property
    def steps(self) -> Steps:
        scale, shift = 1 / self.radius, self.centre / self.radius
        return [(scale, shift, 0.0)] + [(2 * scale, 2 * shift, 1.0)] * (self.degree - 1)

    def argument(self, value: float) -> float:
        """The operator's eigenvalue at which the polynomial has this one. A damped one stands at the interval's end."""
        size = abs(value)
        place = math.cosh(math.acosh(size) / self.degree) if size > 1 else 1
        return self.centre + self.radius * (place if value >= 0 else -place)

    def limits(self, tolerance: Tolerance, value: float) -> tuple[float, float]:
        """What ``tolerance`` means at a Ritz value of the polynomial: as a residual, and as a distance from others."""
        size, limit = max(abs(value), 2), tolerance(self.argument(value)) / self.radius
        angle = math.acosh(size) / self.degree
        # A residual is largest against the operator if it lies at the far end of the spectrum.
        return limit * (size - 1) / (math.cosh(angle) + 1), limit * self.degree * math.sqrt(
            size * size - 1
        ) / math.sinh(angle)
