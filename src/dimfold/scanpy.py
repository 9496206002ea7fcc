"""A stand-in for ``scanpy.pp.pca``. It needs neither scanpy nor scikit-learn."""

import sys
from typing import Any

import numpy as np
import scipy.sparse

import dimfold

__all__ = ["pca"]

_HIGHLY_VARIABLE_IF_PRESENT: Any = ...
_DEFAULT_COMPONENTS = 50
_ROWS_PER_READ = 2_000


def _mask_argument(adata: Any, mask_var: Any, use_highly_variable: bool | None) -> Any:
    if mask_var is not _HIGHLY_VARIABLE_IF_PRESENT:
        if use_highly_variable is not None:
            raise ValueError("Pass mask_var or use_highly_variable, not both.")
        return mask_var
    if use_highly_variable is None:
        use_highly_variable = adata is not None and "highly_variable" in adata.var
    return "highly_variable" if use_highly_variable else None


def _gene_mask(adata: Any, mask_var: Any, n_genes: int) -> np.ndarray:
    if isinstance(mask_var, str):
        if adata is None or mask_var not in adata.var:
            raise ValueError(f"There is no adata.var[{mask_var!r}]. Add that column, or pass mask_var as an array.")
        mask_var = adata.var[mask_var]
    mask = np.asarray(mask_var)
    if mask.dtype != bool or mask.shape != (n_genes,):
        raise ValueError(f"mask_var must hold {n_genes} booleans, one for each gene, not {mask.dtype} {mask.shape}.")
    if not mask.any():
        raise ValueError("mask_var selects no gene. Pass mask_var=None to use them all.")
    return mask


def _expression(adata: Any, layer: str | None) -> Any:
    """The cells x genes matrix. One that is on disk stays there."""
    if layer is not None and layer not in adata.layers:
        raise ValueError(f"There is no layer {layer!r}. The layers are {list(adata.layers)}.")
    if layer is None and adata.isbacked and not adata.is_view:
        adata.file["/"].file.flush()
        return dimfold.open_matrix(adata.filename)
    X = adata.X if layer is None else adata.layers[layer]
    if X is None:
        raise ValueError(f"adata.X is empty. Name one of the layers {list(adata.layers)} with layer=.")
    if isinstance(X, np.ndarray) or scipy.sparse.issparse(X) or hasattr(X, "map_blocks"):
        return X
    firsts = range(0, X.shape[0], _ROWS_PER_READ)  # an HDF5 or Zarr dataset
    return dimfold.from_blocks(lambda: (X[first : first + _ROWS_PER_READ] for first in firsts))


def pca(
    data: Any,
    n_comps: int | None = None,
    *,
    layer: str | None = None,
    zero_center: bool = True,
    svd_solver: str | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    random_state: Any = 0,
    return_info: bool = False,
    mask_var: Any = _HIGHLY_VARIABLE_IF_PRESENT,
    use_highly_variable: bool | None = None,
    dtype: Any = "float32",
    key_added: str | None = None,
    copy: bool = False,
    tol: float = 1e-6,
    n_threads: int | None = None,
    max_memory: int | str | None = None,
    progress: bool = False,
) -> Any:
    """PCA of an AnnData, in memory, backed or on Dask, with the arguments and results of ``scanpy.pp.pca``.

    It fills ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]``, or ``key_added`` in all three. By default only the
    genes marked in ``var["highly_variable"]`` take part, if that column exists. For a plain matrix it returns the
    scores, and with ``return_info`` also the components, the shares of variance and the variances.

    ``svd_solver``, ``chunked`` and ``chunk_size`` have no effect: the answer is always exact to ``tol``, and a backed
    matrix is always streamed within ``max_memory``.
    """
    adata: Any = data if isinstance(data, getattr(sys.modules.get("anndata"), "AnnData", ())) else None
    if adata is None and layer is not None:
        raise TypeError(f"layer needs an AnnData, not a {type(data).__name__}.")
    if adata is not None and copy:
        adata = adata.copy()
    X: Any = _expression(adata, layer) if adata is not None else data if hasattr(data, "shape") else np.asarray(data)
    mask_var = _mask_argument(adata, mask_var, use_highly_variable)
    mask = None if mask_var is None else _gene_mask(adata, mask_var, X.shape[1])
    if mask is not None:
        X = X if getattr(X, "format", "csc") == "csc" else X.tocsr()  # other sparse formats cannot select columns
        X = getattr(X, "iloc", X)[:, mask]
    if n_comps is None:
        n_comps = max(1, min(_DEFAULT_COMPONENTS, min(X.shape) - 1))

    model = (dimfold.PCA if zero_center or zero_center is None else dimfold.TruncatedSVD)(
        n_comps, tol=tol, random_state=random_state, n_threads=n_threads, max_memory=max_memory, progress=progress
    )
    scores = model.set_output(transform="default").fit_transform(X).astype(dtype, copy=False)
    variance, ratio = model.explained_variance_, model.explained_variance_ratio_
    if adata is None:
        return (scores, model.components_, ratio, variance) if return_info else scores

    loadings = model.components_.T
    if mask is not None:
        loadings = np.zeros((len(mask), model.n_components_))
        loadings[mask] = model.components_.T
    by_variability = isinstance(mask_var, str) and mask_var == "highly_variable"
    params = {"zero_center": zero_center, "use_highly_variable": by_variability, "mask_var": mask_var}
    if layer is not None:
        params["layer"] = layer
    adata.obsm[key_added or "X_pca"] = scores
    adata.varm[key_added or "PCs"] = loadings
    adata.uns[key_added or "pca"] = {"params": params, "variance": variance, "variance_ratio": ratio}
    return adata if copy else None
