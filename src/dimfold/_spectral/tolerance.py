"""How large a residual may be."""

from typing import Any, NamedTuple

import numpy as np

EPS = float(np.finfo(np.float64).eps)


class Tolerance(NamedTuple):
    """A function of the value that the residual belongs to, or of an array of values."""

    relative: float
    of_root: float
    """An eigenvalue of A'A is a square, so what is absolute for A goes with its root."""
    absolute: float

    def __call__(self, value: Any) -> Any:
        size = abs(value)
        return self.relative * size + self.of_root * size**0.5 + self.absolute

    def times(self, factor: float) -> "Tolerance":
        return Tolerance(factor * self.relative, factor * self.of_root, factor * self.absolute)


def largest_size(values: np.ndarray) -> float:
    return max(map(abs, values.tolist()))
