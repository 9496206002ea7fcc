"""Dask arrays give the answers of the same matrix in memory, in this process and on worker processes."""

import os

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal

import dimfold
from dimfold._matrix.sources import dask_arrays


@pytest.fixture(scope="module")
def dense():
    rng = np.random.default_rng(0)
    return rng.standard_normal((900, 60)) * (rng.random((900, 60)) < 0.15) * 0.85 ** np.arange(60)


def chunked(dense, kind):
    array = da.from_array(dense, ((300, 0, 1, 99, 250, 250), (25, 35) if "tiles" in kind else -1))
    if kind == "undeclared":
        return array.map_blocks(scipy.sparse.csc_matrix, meta=np.empty((0, 0)))
    return array.map_blocks(scipy.sparse.csr_array) if "sparse" in kind else array


def check_decompositions(array, dense):
    centred = dense - dense.mean(axis=0)
    for solver in ("lanczos", "covariance"):
        pca = dimfold.PCA(3, solver=solver, tol=1e-9)
        scores = pca.fit_transform(array)
        assert isinstance(scores, da.Array)
        assert_allclose(pca.singular_values_, np.linalg.svd(centred, compute_uv=False)[:3], rtol=1e-9)
        assert_allclose(scores.compute(), dimfold.PCA(3, tol=1e-9).fit_transform(dense), atol=1e-6)


@pytest.fixture
def never_gathered(monkeypatch):
    monkeypatch.setattr(dask_arrays, "_MOST_GATHERED_BYTES", 0)


@pytest.mark.parametrize("kind", ["dense", "sparse tiles"])
def test_a_small_array_in_this_process_is_computed_once(dense, kind):
    calls = []
    array = chunked(dense, kind)
    array = array.map_blocks(lambda chunk: calls.append(1) or chunk, meta=array._meta)
    dimfold.PCA(3, solver="lanczos").fit_transform(array).compute()
    assert len(calls) <= array.npartitions + 1
    check_decompositions(array, dense)
    out = np.empty((60, 3))
    assert dimfold.TruncatedSVD(3, solver="lanczos").fit_transform(array.T, out=out) is out
    u, s, _ = np.linalg.svd(dense.T, full_matrices=False)
    assert_allclose(abs(out), abs(u * s)[:, :3], atol=1e-4)


def test_an_array_that_would_fill_max_memory_is_not_kept(dense):
    calls = []
    array = da.from_array(dense, (300, -1)).map_blocks(lambda chunk: calls.append(1) or chunk, meta=dense[:0])
    pca = dimfold.PCA(3, max_memory=6 * dense.nbytes).fit(array)
    assert len(calls) >= 2 * array.npartitions
    assert_allclose(pca.singular_values_, np.linalg.svd(dense - dense.mean(axis=0), compute_uv=False)[:3])


@pytest.mark.parametrize("kind", ["dense", "dense tiles", "sparse", "sparse tiles", "undeclared"])
def test_chunks_of_each_kind(dense, kind, never_gathered):
    array = chunked(dense, kind)
    check_decompositions(array, dense)
    values = np.linalg.svd(dense, compute_uv=False)[:3]
    assert_allclose(dimfold.TruncatedSVD(3).fit(array).singular_values_, values, rtol=1e-8)
    u, s, vt = dimfold.svd(array, 3)
    assert_allclose(s, values, rtol=1e-8)
    assert_allclose(dense @ vt.T, u * s, atol=1e-5)
    assert_allclose(dimfold.covariance(array), np.cov(dense.T), atol=1e-14)
    assert_array_equal(dimfold.column_stats(array).count, np.count_nonzero(dense, axis=0))
    for family in ("sparse", "signs", "gaussian"):
        projection = dimfold.RandomProjection(16, kind=family, random_state=0)
        projected = projection.fit_transform(array).compute()
        expected = projection.transform(scipy.sparse.csr_array(dense))
        assert_allclose(projected, expected, rtol=0, atol=1e-12 if "dense" in kind else 0)


def test_wide_single_precision_array(dense, never_gathered):
    wide = dense.T.astype(np.float32)
    pca = dimfold.PCA(3).fit(da.from_array(wide, (20, 500)).map_blocks(scipy.sparse.csr_matrix))
    assert pca.components_.dtype == np.float32
    assert_allclose(pca.singular_values_, np.linalg.svd(wide - wide.mean(axis=0), compute_uv=False)[:3], rtol=1e-5)


def test_transform_is_lazy_unless_it_is_given_out(dense, tmp_path):
    calls = []
    array = da.from_array(dense, (300, -1)).map_blocks(lambda chunk: calls.append(1) or chunk, meta=dense[:0])
    for model in (dimfold.PCA(3).fit(dense), dimfold.RandomProjection(3).fit(dense)):
        calls.clear()
        scores = model.transform(array)
        assert not calls
        assert_allclose(scores[300:310].compute(), model.transform(dense[300:310]), atol=1e-12)
        assert len(calls) == 1
        out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float64, (900, 3))
        assert model.transform(array, out=out) is out
        assert_allclose(out, model.transform(dense), atol=1e-12)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_matrix])
def test_projecting_a_small_array_does_not_ask_how_much_memory_is_free(kind, monkeypatch):
    X = np.random.default_rng(0).random((200, 50))
    model = dimfold.RandomProjection(16, random_state=0).fit(X)
    monkeypatch.setattr("dimfold._kernels.job.available_memory", None)
    result = model.transform(da.from_array(X, chunks=(30, -1)).map_blocks(kind))
    assert_allclose(result.compute(), model.transform(X), atol=1e-12)


def test_refusals(dense):
    array = da.from_array(dense, (300, -1))
    for call in (dimfold.IncompletePCA(2).fit, dimfold.SparsePCA(2).fit, lambda A: dimfold.eigh(A[:60], 2)):
        with pytest.raises(TypeError, match=r"Dask.*compute\(\)"):
            call(array)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dimfold.column_stats(array[array[:, 0] > 0])
    with pytest.raises(ValueError, match="2-D"):
        dimfold.column_stats(array[0])
    with pytest.raises(ValueError, match=r"rows \d+ to \d+ has shape \(299, 60\)"):
        dimfold.column_stats(array.map_blocks(lambda chunk: chunk[1:], meta=dense[:0]))
    spoilt = dense.copy()
    spoilt[-1, -1] = np.inf
    with pytest.raises(ValueError, match="infinity at row 899, column 59"):
        dimfold.PCA(2).fit(chunked(spoilt, "sparse"))


def test_chunks_that_change_between_passes_are_an_error(dense, never_gathered):
    rng = np.random.default_rng(0)
    noisy = da.from_array(dense, (300, -1)).map_blocks(lambda chunk: chunk * rng.random(), meta=dense[:0])
    with pytest.raises(ValueError, match="changed between passes"):
        dimfold.PCA(2).fit(noisy)


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        yield client


def test_on_worker_processes_one_of_which_is_lost(client, dense, tmp_path):
    def end_worker_once(chunk, block_id=None):
        if block_id == (4, 0):
            with open(tmp_path / "reads", "a") as reads:
                reads.write(f"{os.getpid()}\n")
            if len((tmp_path / "reads").read_text().split()) == 3:
                os._exit(1)
        return chunk

    array = chunked(dense, "sparse").persist()
    projection = dimfold.RandomProjection(16, random_state=0).fit(dense)
    assert_array_equal(projection.transform(array).compute(), projection.transform(scipy.sparse.csr_array(dense)))
    check_decompositions(array.map_blocks(end_worker_once, meta=array._meta), dense)
    readers = (tmp_path / "reads").read_text().split()
    assert str(os.getpid()) not in readers
    assert readers[2] not in readers[3:] and readers[3:]


def test_a_csr_chunk_with_an_index_out_of_range_is_refused():
    def broken(rows):
        chunk = scipy.sparse.csr_array(rows)
        chunk.indices[-1] = 10**6
        return chunk

    X = da.ones((40, 10), chunks=(10, 10)).map_blocks(broken, meta=scipy.sparse.csr_array((0, 0)))
    with pytest.raises(ValueError, match="column index 1000000, outside 0 to 9"):
        dimfold.column_stats(X)
    with pytest.raises(ValueError, match="column index 1000000, outside 0 to 9"):
        dimfold.RandomProjection(4).fit_transform(X).compute()
