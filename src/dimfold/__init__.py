"""Random projection, PCA and truncated SVD for large sparse matrices."""

from dimfold._errors import ConvergenceError, NotFittedError
from dimfold._estimators.incomplete_pca import IncompletePCA
from dimfold._estimators.pca import PCA
from dimfold._estimators.random_projection import RandomProjection
from dimfold._estimators.truncated_svd import TruncatedSVD
from dimfold._matrix.formats.opening import open_matrix
from dimfold._matrix.sources.callbacks import from_blocks, from_columns
from dimfold._matrix.statistics import column_stats
from dimfold._projection.dimension import min_dim
from dimfold._projection.distortion import distortion
from dimfold._spectral.covariance import covariance
from dimfold._spectral.functions import SVDResult, eigh, svd

__version__ = "0.1.0"

__all__ = [
    "PCA",
    "ConvergenceError",
    "IncompletePCA",
    "NotFittedError",
    "RandomProjection",
    "SVDResult",
    "TruncatedSVD",
    "column_stats",
    "covariance",
    "distortion",
    "eigh",
    "from_blocks",
    "from_columns",
    "min_dim",
    "open_matrix",
    "svd",
]
