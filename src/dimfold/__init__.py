"""Random projection, PCA and truncated SVD for large sparse matrices."""

from dimfold._errors import ConvergenceError, NotFittedError
from dimfold._matrix.formats.opening import open_matrix
from dimfold._matrix.sources.callbacks import from_blocks, from_columns
from dimfold._matrix.statistics import column_stats

__version__ = "0.1.0"

__all__ = [
    "ConvergenceError",
    "NotFittedError",
    "column_stats",
    "from_blocks",
    "from_columns",
    "open_matrix",
]
