"""Random projection, PCA and truncated SVD for large sparse matrices."""

import importlib
from typing import TYPE_CHECKING, Any

from dimfold._errors import ConvergenceError, NotFittedError
from dimfold._estimators.pca import PCA
from dimfold._estimators.random_projection import RandomProjection
from dimfold._estimators.truncated_svd import TruncatedSVD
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
    "SparsePCA",
    "TruncatedSVD",
    "column_stats",
    "covariance",
    "distortion",
    "eigh",
    "from_blocks",
    "from_columns",
    "load",
    "min_dim",
    "open_matrix",
    "sparse_svd",
    "svd",
    "warmup",
]

# Imported at first use, so that a program does not wait for what it never calls.
_HOMES = {
    "IncompletePCA": "dimfold._estimators.incomplete_pca",
    "load": "dimfold._estimators.loading",
    "SparsePCA": "dimfold._estimators.sparse_pca",
    "sparse_svd": "dimfold._loadings.functions",
    "open_matrix": "dimfold._matrix.formats.opening",
    "warmup": "dimfold._warmup",
}

if TYPE_CHECKING:
    from dimfold import plot as plot
    from dimfold import scanpy as scanpy
    from dimfold._estimators.incomplete_pca import IncompletePCA
    from dimfold._estimators.loading import load
    from dimfold._estimators.sparse_pca import SparsePCA
    from dimfold._loadings.functions import sparse_svd
    from dimfold._matrix.formats.opening import open_matrix
    from dimfold._warmup import warmup
else:

    def __getattr__(name: str) -> Any:
        if name in ("plot", "scanpy"):
            return importlib.import_module(f"dimfold.{name}")
        if name in _HOMES:
            return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))
        raise AttributeError(f"module 'dimfold' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
