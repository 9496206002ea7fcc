"""Random projection, PCA and truncated SVD for large sparse matrices."""

from dimfold._errors import ConvergenceError, NotFittedError
from dimfold._matrix.statistics import column_stats

__version__ = "0.1.0"

__all__ = [
    "ConvergenceError",
    "NotFittedError",
    "column_stats",
]
