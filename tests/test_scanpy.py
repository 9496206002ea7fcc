import anndata
import dask.array
import numpy as np
import pytest
import scanpy
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import dimfold


@pytest.fixture
def adata():
    rng = np.random.default_rng(0)
    X = scipy.sparse.csr_matrix(np.log1p(rng.poisson(rng.gamma(0.5, 1, (150, 4)) @ rng.gamma(0.5, 0.5, (4, 40)))))
    result = anndata.AnnData(X, layers={"squared": X.power(2)})
    result.var["highly_variable"] = np.arange(40) % 4 > 0
    result.var["first_half"] = np.arange(40) < 20
    return result


def assert_same_slots(ours, theirs, keys=("X_pca", "PCs", "pca"), atol=1e-4):
    obsm, varm, uns = keys
    assert (set(ours.obsm), set(ours.varm), set(ours.uns)) == (set(theirs.obsm), set(theirs.varm), set(theirs.uns))
    assert ours.obsm[obsm].dtype == theirs.obsm[obsm].dtype
    assert_allclose(np.asarray(ours.obsm[obsm]), theirs.obsm[obsm], atol=10 * atol)
    assert_allclose(ours.varm[varm], theirs.varm[varm], atol=atol)
    assert set(ours.uns[uns]) == set(theirs.uns[uns])
    for name in ("variance", "variance_ratio"):
        assert_allclose(ours.uns[uns][name], theirs.uns[uns][name], rtol=atol)
    for name in {"zero_center", "mask_var", "layer"} & set(theirs.uns[uns]["params"]):
        assert_array_equal(ours.uns[uns]["params"][name], theirs.uns[uns]["params"][name])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_comps": 5, "dtype": "float64"},
        {"n_comps": 5, "mask_var": "first_half", "layer": "squared"},
        {"n_comps": 5, "mask_var": np.arange(40) > 10},
        {"n_comps": 5, "zero_center": False, "svd_solver": "arpack"},
        {"n_comps": 5, "key_added": "mine"},
    ],
    ids=str,
)
def test_fills_the_slots_as_scanpy_does(adata, options):
    ours, theirs = (module.pca(adata, copy=True, **options) for module in (dimfold.scanpy, scanpy.pp))
    assert_same_slots(ours, theirs, *([("mine",) * 3] if "key_added" in options else []))
    assert not adata.obsm


def test_no_mask_means_every_gene(adata):
    ours = dimfold.scanpy.pca(adata, 5, mask_var=None, copy=True)
    del adata.var["highly_variable"]
    assert_same_slots(ours, scanpy.pp.pca(adata, 5, copy=True))


def test_pbmc_through_to_neighbours(pbmc, tmp_path):
    theirs = anndata.AnnData(scipy.sparse.csr_matrix(pbmc, dtype=np.float32))
    scanpy.pp.highly_variable_genes(theirs, n_top_genes=1000)
    ours = theirs.copy()
    scanpy.pp.pca(theirs, 20)
    assert dimfold.scanpy.pca(ours, 20) is None
    assert_same_slots(ours, theirs, atol=2e-3)  # scanpy works in single precision
    for annotated in (ours, theirs):
        scanpy.pp.neighbors(annotated, method="gauss", transformer="sklearn")
    our_graph, their_graph = (annotated.obsp["distances"] > 0 for annotated in (ours, theirs))
    assert our_graph.multiply(their_graph).sum() > 0.999 * their_graph.sum()
    ours.write_h5ad(tmp_path / "result.h5ad")
    assert_array_equal(anndata.read_h5ad(tmp_path / "result.h5ad").varm["PCs"], ours.varm["PCs"])


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("storage", ["tocsr", "tocsc", "toarray"])
def test_backed(adata, tmp_path, storage, mode):
    expected = scanpy.pp.pca(adata, 5, copy=True)
    adata.X = getattr(adata.X, storage)()
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed=mode)
    dimfold.scanpy.pca(backed, 5)
    assert_same_slots(backed, expected)
    assert backed.isbacked
    assert backed.X[:3].shape == (3, 40)  # its file is still open


def test_a_dataset_in_a_zarr_store(adata, tmp_path):
    import zarr

    expected = scanpy.pp.pca(adata, 5, copy=True)
    adata.write_zarr(tmp_path / "cells.zarr")
    lazy = anndata.AnnData(anndata.io.sparse_dataset(zarr.open_group(tmp_path / "cells.zarr")["X"]), var=adata.var)
    dimfold.scanpy.pca(lazy, 5)
    assert_same_slots(lazy, expected)


@pytest.mark.parametrize("chunk_type", [np.asarray, scipy.sparse.csr_matrix])
def test_dask_gives_lazy_scores(adata, chunk_type):
    expected = scanpy.pp.pca(adata, 5, copy=True)
    adata.X = dask.array.from_array(adata.X.toarray(), chunks=(60, -1)).map_blocks(chunk_type)
    dimfold.scanpy.pca(adata, 5)
    assert isinstance(adata.obsm["X_pca"], dask.array.Array)
    assert_same_slots(adata, expected)


def test_a_view_leaves_its_parent_alone(adata):
    view = adata[:100]
    with pytest.warns(anndata.ImplicitModificationWarning):
        dimfold.scanpy.pca(view, 5)
    assert_same_slots(view, scanpy.pp.pca(adata[:100].copy(), 5, copy=True))
    assert not adata.obsm


def test_a_plain_matrix(adata):
    ours, theirs = (module.pca(adata.X, 5, return_info=True) for module in (dimfold.scanpy, scanpy.pp))
    for our_part, their_part in zip(ours, theirs, strict=True):
        assert_allclose(our_part, their_part, atol=1e-4)
    assert_array_equal(dimfold.scanpy.pca(adata.X, 5), ours[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_var": "absent"}, r"no adata.var\['absent'\]"),
        ({"mask_var": np.ones(40)}, "40 booleans"),
        ({"mask_var": np.ones(39, bool)}, "40 booleans"),
        ({"mask_var": np.zeros(40, bool)}, "selects no gene"),
        ({"mask_var": None, "use_highly_variable": True}, "not both"),
        ({"layer": "absent"}, "squared"),
        ({"n_comps": 31}, "30"),
    ],
)
def test_bad_arguments_change_nothing(adata, options, message):
    with pytest.raises(ValueError, match=message):
        dimfold.scanpy.pca(adata, **options)
    assert not (adata.obsm or adata.varm or adata.uns)
