"""``load``: from a model file back to its estimator."""

import os
from typing import Any

import numpy as np

from dimfold._arguments import check_flag
from dimfold._estimators.base import default_parameters
from dimfold._estimators.incomplete_pca import IncompletePCA
from dimfold._estimators.model_file import damaged, read_model
from dimfold._estimators.pca import PCA
from dimfold._estimators.random_projection import RandomProjection
from dimfold._estimators.sparse_pca import SparsePCA
from dimfold._estimators.truncated_svd import TruncatedSVD

_ESTIMATORS = {cls.__name__: cls for cls in (RandomProjection, PCA, TruncatedSVD, IncompletePCA, SparsePCA)}


def _check_shapes(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Kernels index these arrays by the model's dimensions, without bounds checks."""
    k, n = state.get("n_components_"), state.get("n_features_in_")
    if not (isinstance(k, int | np.integer) and isinstance(n, int | np.integer)):
        raise damaged(path, "it does not give the model's dimensions")
    shapes = {
        "components_": (k, n),
        "_bias": (k,),
        "_whitening": (k,),
        "mean_": (n,),
        "_weights": (n,),
        "_offsets": (n,),
    }
    for name, shape in shapes.items():
        if state.get(name) is not None and np.shape(state[name]) != shape:
            raise damaged(path, f"{name} has shape {np.shape(state[name])} instead of {shape}")


def load(path: str | os.PathLike[str], *, mmap: bool = False) -> Any:
    """The estimator that ``save`` wrote to ``path``. No code in the file is run, and damage raises ``ValueError``.

    With ``mmap=True`` its arrays are read-only views of the file, which processes share.
    """
    name, parameters, state = read_model(path, check_flag("mmap", mmap))
    unknown = parameters.keys() - default_parameters(_ESTIMATORS[name]).keys() if name in _ESTIMATORS else {name}
    if unknown:
        raise ValueError(f"{path} uses {min(unknown)}, which this release does not have. Upgrade dimfold.")
    _check_shapes(path, state)
    model = _ESTIMATORS[name](**parameters)
    model.__dict__.update(state)
    return model
