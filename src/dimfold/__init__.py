"""Random projection, PCA and truncated SVD for large sparse matrices."""

from dimfold._errors import ConvergenceError, NotFittedError
from dimfold._estimators.incomplete_pca import IncompletePCA
from dimfold._estimators.random_projection import RandomProjection
from dimfold._matrix.formats.opening import open_matrix
from dimfold._matrix.sources.callbacks import from_blocks, from_columns
from dimfold._matrix.statistics import column_stats
from dimfold._projection.dimension import min_dim
from dimfold._projection.distortion import distortion

__version__ = "0.1.0"

__all__ = [
    "ConvergenceError",
    "IncompletePCA",
    "NotFittedError",
    "RandomProjection",
    "column_stats",
    "distortion",
    "from_blocks",
    "from_columns",
    "min_dim",
    "open_matrix",
]
